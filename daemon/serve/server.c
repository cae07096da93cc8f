/* The loop: when to tick, when to sleep, and when to leave.
 *
 * Neither a GPU nor a client on shared memory raises an event, so while either may soon have news
 * the loop spins, and only now and then looks at its descriptors. Otherwise it sleeps. */
#include "daemon/serve/server.h"

#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/exec/watchdog.h"
#include "daemon/serve/models.h"
#include "daemon/serve/sessions.h"

#define SPIN_BURST (100 * MICROSECOND) /* between looks at the descriptors */
#define DEVICE_SPIN (50 * MILLISECOND) /* for a GPU's answer */
#define TRIM_AFTER (2 * SECOND) /* unused for so long, freed memory goes back to the driver */
#define DRAIN_PATIENCE (10 * SECOND)
enum { ACCEPTS_AT_ONCE = 32, ACCEPT_PAUSE_MS = 100, ALIVE_MS = 1000 };

struct server {
    struct service service;
    int socket;
    uv_poll_t listener;
    uv_idle_t spinner; /* active while the loop ticks without sleeping */
    bool woken;        /* since this tick began */
    uv_timer_t alarm, alive, accept_pause;
    uv_async_t bell;
    uv_signal_t signals[2];
    uint64_t draining_since; /* 0 until it stops accepting */
};

static struct server *server_of(const uv_loop_t *loop) {
    return CONTAINER_OF(loop, struct server, service.loop);
}

/* Helper threads may be stuck in the driver for good, so nothing is unwound. */
static _Noreturn void abandon(struct service *service, struct error *error) {
    log_error("the device is lost: %s", error->text);
    error_locate(error, "the device is lost, and the daemon is restarting");
    error->status = UOPD_DEVICE;
    LIST_EACH (node, &service->sessions)
        session_end(CONTAINER_OF(node, struct session, node), error);
    _exit(SERVER_RESTART);
}

static void wake(struct service *service);

static void start_draining(struct server *server) {
    if (server->draining_since) return;
    server->draining_since = clock_ns();
    uv_poll_stop(&server->listener);
    uv_timer_stop(&server->accept_pause);
    wake(&server->service);
}

static void close_handle(uv_handle_t *handle, void *unused) {
    (void)unused;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

/* Ends each session once what it has sent is done, then lets go of the device and stops the loop.
 */
static void drain(struct server *server) {
    struct service *service = &server->service;
    bool late = service->engine.now > server->draining_since + DRAIN_PATIENCE;
    LIST_EACH (node, &service->sessions) {
        struct session *session = CONTAINER_OF(node, struct session, node);
        bool busy = session->stream.queue || session->blocked || session->peer.output.size ||
                    !session->peer.starving;
        if (late || !busy || session->loop.stage != LOOP_IDLE || service->tracer == session)
            session_end(session, &(struct error){UOPD_DISCONNECTED, "the daemon is shutting down"});
    }
    if (service->sessions.first) return;
    models_unload_all(service);
    if (engine_stop(&service->engine)) uv_stop(&service->loop);
}

static bool worth_spinning(const struct service *service) {
    const struct engine *engine = &service->engine;
    LIST_EACH (node, &service->sessions) {
        const struct session *session = CONTAINER_OF(node, struct session, node);
        if (session->awake && !session->peer.hung_up) return true;
    }
    bool awaited = engine->busy.first || engine->starved || engine->resident.chores.first;
    return awaited && !target_is_cpu(&engine->device.target) &&
           engine->now < service->active_at + DEVICE_SPIN;
}

static void on_alarm(uv_timer_t *alarm) {
    wake(&server_of(alarm->loop)->service);
}

/* Does what quiet calls for, and returns how many milliseconds to sleep, or 0 for no limit. */
static uint64_t rest(struct server *server) {
    struct service *service = &server->service;
    struct engine *engine = &service->engine;
    uint64_t quiet = engine->now - service->active_at;
    if (quiet > TRIM_AFTER && engine->pool.idle) {
        pool_trim(&engine->pool, &engine->trimming);
        malloc_trim(0);
    }
    /* Those who wait for the models are served once more after the last has come. */
    bool loading = !service->has_loaded;
    models_are_loading(service);
    uint64_t idle_seconds = service->settings->idle_seconds;
    bool may_exit = idle_seconds && !service->sessions.first && !service->models.first && !loading;
    if (may_exit && quiet / SECOND >= idle_seconds) start_draining(server);
    bool polled = !target_is_cpu(&engine->device.target); /* a CPU rings the bell */
    if (engine->starved || engine->waiting.first || server->draining_since ||
        (polled && (engine->busy.first || engine->resident.chores.first)))
        return 1;
    if (engine->resident.launched || engine->busy.first || service->tracer || loading ||
        library_backlog(&engine->library))
        return 20;
    return engine->pool.idle || may_exit ? 1000 : 0;
}

/* Does all that can be done now, and says whether there was anything. */
static bool tick(struct service *service) {
    struct engine *engine = &service->engine;
    struct error error;
    bool happened = false;
    unsigned spinners = DIVIDE_UP(engine->cores, 2);
    engine_begin_tick(engine);
    unsigned waiting = 0;
    LIST_EACH (node, &service->sessions) {
        struct session *session = CONTAINER_OF(node, struct session, node);
        /* Clients that spin on every core would starve the daemon that they wait for. */
        if (session->awake) link_set_crowded(&session->peer.link, ++waiting > spinners);
        happened |= session_tick(session);
    }
    if (happened) service->active_at = engine->now;
    if (engine->now > service->trimmed_at + TRIM_AFTER) {
        service->trimmed_at = engine->now;
        pool_trim_unused(&engine->pool, &engine->trimming);
    }
    if (!engine_end_tick(engine, &error) || !watchdog_check(engine, &error))
        abandon(service, &error);
    return happened;
}

static void on_spin(uv_idle_t *spinner) {
    struct server *server = server_of(spinner->loop);
    struct service *service = &server->service;
    uint64_t until = clock_ns() + (service->spin_ns ? SPIN_BURST : 0);
    bool spinning;
    do {
        server->woken = false;
        spinning = tick(service) || server->woken || worth_spinning(service);
    } while (spinning && service->engine.now < until);
    if (server->draining_since) drain(server);
    if (spinning) return;
    uv_idle_stop(spinner);
    uint64_t milliseconds = rest(server);
    uv_update_time(&service->loop);
    if (milliseconds)
        uv_timer_start(&server->alarm, on_alarm, milliseconds, 0);
    else
        uv_timer_stop(&server->alarm);
}

static void wake(struct service *service) {
    struct server *server = CONTAINER_OF(service, struct server, service);
    server->woken = true;
    uv_idle_start(&server->spinner, on_spin);
}

static void on_chore_done(struct resident *resident) {
    wake(CONTAINER_OF(resident, struct service, engine.resident));
}

static void on_connection(uv_poll_t *listener, int status, int events);

static void on_accept_again(uv_timer_t *timer) {
    uv_poll_start(&server_of(timer->loop)->listener, UV_READABLE, on_connection);
}

static void on_connection(uv_poll_t *listener, int status, int events) {
    (void)status, (void)events;
    struct server *server = server_of(listener->loop);
    wake(&server->service);
    for (unsigned i = 0; i < ACCEPTS_AT_ONCE; i++) {
        int socket = accept4(server->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket >= 0) {
            session_open(&server->service, socket);
        } else if (errno != EINTR && errno != ECONNABORTED) {
            if (errno == EAGAIN) return;
            log_warning("cannot accept a client: %s", strerror(errno));
            uv_poll_stop(listener); /* out of descriptors, most likely, until someone leaves */
            uv_timer_start(&server->accept_pause, on_accept_again, ACCEPT_PAUSE_MS, 0);
            return;
        }
    }
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    start_draining(server_of(handle->loop));
}

static void on_bell(uv_async_t *bell) {
    wake(&server_of(bell->loop)->service);
}

static void ring_bell(void *bell) {
    uv_async_send(bell);
}

static void on_alive(uv_timer_t *timer) {
    server_of(timer->loop)->service.settings->on_alive();
}

static bool open_handles(struct server *server, struct error *error) {
    uv_loop_t *loop = &server->service.loop;
    static const int signals[] = {SIGTERM, SIGINT};
    uv_idle_init(loop, &server->spinner);
    uv_timer_init(loop, &server->alarm);
    uv_timer_init(loop, &server->alive);
    uv_timer_init(loop, &server->accept_pause);
    int failure = uv_async_init(loop, &server->bell, on_bell);
    if (!failure) failure = uv_poll_init(loop, &server->listener, server->socket);
    if (!failure) failure = uv_poll_start(&server->listener, UV_READABLE, on_connection);
    for (unsigned i = 0; i < COUNT_OF(signals) && !failure; i++) {
        failure = uv_signal_init(loop, &server->signals[i]);
        if (!failure) failure = uv_signal_start(&server->signals[i], on_signal, signals[i]);
    }
    return !failure || fail(error, UOPD_DEVICE, "cannot start the loop: %s", uv_strerror(failure));
}

static bool serve(struct server *server, struct error *error) {
    struct service *service = &server->service;
    const struct settings *settings = service->settings;
    struct engine *engine = &service->engine;
    struct engine_options options = {settings->device, settings->workgroups, settings->tier,
                                     settings->without};
    service->wake = wake;
    service->started_at = clock_ns();
    if (getrandom(&service->next_seed, sizeof service->next_seed, GRND_NONBLOCK) < 0)
        service->next_seed = (uint32_t)service->started_at;
    if (!open_handles(server, error) || !engine_open(engine, &options, &service->loop, error))
        return false;
    engine->resident.on_chore_done = on_chore_done;
    engine->device.wake = ring_bell;
    engine->device.context = &server->bell;
    /* Spinning pays only on a core that no one else wants. */
    if (!target_is_cpu(&engine->device.target) && engine->cores >= 4)
        service->spin_ns = 3 * MILLISECOND;
    if (settings->on_ready) settings->on_ready(engine->device.info.name);
    if (settings->on_alive) uv_timer_start(&server->alive, on_alive, ALIVE_MS, ALIVE_MS);
    service->active_at = clock_ns();
    wake(service);
    uv_run(&service->loop, UV_RUN_DEFAULT);
    return true;
}

enum server_exit server_run(const struct settings *settings, int listener) {
    struct server *server = calloc(1, sizeof *server);
    int failure = server ? uv_loop_init(&server->service.loop) : UV_ENOMEM;
    if (failure) {
        log_error("cannot start the loop: %s", uv_strerror(failure));
        free(server);
        return SERVER_FAILED;
    }
    server->service.settings = settings;
    server->socket = listener;
    struct error error;
    bool served = serve(server, &error);
    if (!served) log_error("%s", error.text);
    engine_close(&server->service.engine); /* first: a CPU's threads ring the bell to their end */
    sigset_t all; /* closing the handles would let a second signal kill the process */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    uv_walk(&server->service.loop, close_handle, NULL);
    uv_run(&server->service.loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->service.loop);
    free(server);
    return served ? SERVER_DONE : SERVER_FAILED;
}

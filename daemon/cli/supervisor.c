#include "daemon/cli/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/cli/model_folder.h"
#include "daemon/cli/systemd.h"
#include "protocol/base/bytes.h"
#include "protocol/base/clock.h"

/* The server reports by signals, so that sigwaitinfo is the supervisor's whole event loop. Linux
 * delivers the lowest number first, so a server's readiness is seen before its SIGCHLD. */
enum { SIGNAL_READY = SIGUSR1, SIGNAL_ALIVE = SIGUSR2 };

/* The pause before a restart doubles for as long as servers die young. */
enum { FIRST_PAUSE_MILLISECONDS = 25, LONGEST_PAUSE_MILLISECONDS = 5000, HEALTHY_SECONDS = 10 };

struct supervisor {
    struct settings settings;
    struct listener *listener;
    const char *models;
    int ready;
    sigset_t stop_signals, all_signals;
    bool stopping;
    long pause_milliseconds;

    pid_t server, loader;
    int loading; /* the other end of the server's pipe, until a loader has it; else -1 */
    bool server_was_ready;
    uint64_t server_ready_at;
};

/* ---- In the server's process ---- */

static void report_ready(const char *device_name) {
    log_info("ready, on %s", device_name);
    kill(getppid(), SIGNAL_READY);
}

static void report_alive(void) {
    kill(getppid(), SIGNAL_ALIVE);
}

static void become_child(const struct supervisor *supervisor, pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(SERVER_FAILED);
    if (supervisor->listener->lock >= 0) close(supervisor->listener->lock);
    if (supervisor->ready >= 0) close(supervisor->ready);
    sigprocmask(SIG_UNBLOCK, &supervisor->all_signals, NULL);
}

static _Noreturn void become_server(const struct supervisor *supervisor, pid_t parent) {
    become_child(supervisor, parent);
    if (supervisor->loading >= 0) close(supervisor->loading);
    exit(server_run(&supervisor->settings, supervisor->listener->socket));
}

/* ---- In the supervisor's ---- */

static void block_signals(struct supervisor *supervisor) {
    sigemptyset(&supervisor->stop_signals);
    sigaddset(&supervisor->stop_signals, SIGTERM);
    sigaddset(&supervisor->stop_signals, SIGINT);
    struct sigaction hangup;
    sigaction(SIGHUP, NULL, &hangup);
    if (hangup.sa_handler != SIG_IGN) sigaddset(&supervisor->stop_signals, SIGHUP); /* not nohup */

    supervisor->all_signals = supervisor->stop_signals;
    sigaddset(&supervisor->all_signals, SIGCHLD);
    sigaddset(&supervisor->all_signals, SIGNAL_READY);
    sigaddset(&supervisor->all_signals, SIGNAL_ALIVE);
    sigprocmask(SIG_BLOCK, &supervisor->all_signals, NULL);
    signal(SIGCHLD, SIG_DFL); /* were it ignored, the server's status would be lost */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes is to act as a full disk does */
}

static void announce_ready(struct supervisor *supervisor) {
    systemd_notify("READY=1");
    if (supervisor->ready < 0) return;
    if (write(supervisor->ready, "", 1) != 1) log_warning("the daemon's starter has left");
    close(supervisor->ready);
    supervisor->ready = -1;
}

static void stop_loader(struct supervisor *supervisor) {
    if (supervisor->loader <= 0) return;
    kill(supervisor->loader, SIGKILL);
    waitpid(supervisor->loader, NULL, 0);
    supervisor->loader = 0;
}

static void close_loading(struct supervisor *supervisor) {
    if (supervisor->loading >= 0) close(supervisor->loading);
    supervisor->loading = -1;
}

static void on_server_ready(struct supervisor *supervisor) {
    pid_t self = getpid();
    supervisor->server_was_ready = true;
    supervisor->server_ready_at = clock_ns();
    if (supervisor->models && (supervisor->loader = fork()) == 0) {
        become_child(supervisor, self);
        close(supervisor->listener->socket);
        model_folder_load(supervisor->models, supervisor->listener->address.sun_path);
        _exit(EXIT_SUCCESS);
    }
    if (supervisor->loader < 0) log_error("cannot load the models: %s", strerror(errno));
    close_loading(supervisor);
    if (supervisor->loader > 0)
        systemd_notify("EXTEND_TIMEOUT_USEC=3600000000");
    else
        announce_ready(supervisor);
}

/* Returns whether the server is among the children that have ended. */
static bool reap(struct supervisor *supervisor, int *status) {
    if (supervisor->loader > 0 && waitpid(supervisor->loader, NULL, WNOHANG) > 0) {
        supervisor->loader = 0;
        announce_ready(supervisor);
    }
    if (waitpid(supervisor->server, status, WNOHANG) <= 0) return false;
    stop_loader(supervisor);
    return true;
}

static void stop_server(struct supervisor *supervisor) {
    if (!supervisor->stopping) systemd_notify("STOPPING=1");
    stop_loader(supervisor);
    listener_close(supervisor->listener); /* a new daemon may start while this one drains */
    kill(supervisor->server, supervisor->stopping ? SIGKILL : SIGTERM);
    supervisor->stopping = true;
}

/* Returns the server's status, as waitpid gives it. */
static int watch_server(struct supervisor *supervisor) {
    for (;;) {
        siginfo_t sender;
        int status, number = sigwaitinfo(&supervisor->all_signals, &sender);
        if (number < 0) continue;
        if (sigismember(&supervisor->stop_signals, number))
            stop_server(supervisor);
        else if (number == SIGNAL_READY && sender.si_pid == supervisor->server)
            on_server_ready(supervisor);
        else if (number == SIGNAL_ALIVE && sender.si_pid == supervisor->server)
            systemd_notify("WATCHDOG=1");
        else if (number == SIGCHLD && reap(supervisor, &status))
            return status;
    }
}

/* Returns false if told to stop meanwhile. */
static bool pause_before_restart(struct supervisor *supervisor) {
    long pause = MIN(2 * supervisor->pause_milliseconds, LONGEST_PAUSE_MILLISECONDS);
    if (!pause || clock_ns() - supervisor->server_ready_at >= HEALTHY_SECONDS * SECOND)
        pause = FIRST_PAUSE_MILLISECONDS;
    supervisor->pause_milliseconds = pause;
    log_warning("starting a new server in %ld ms", pause);
    struct timespec timeout = {.tv_sec = pause / 1000, .tv_nsec = pause % 1000 * 1000000};
    return sigtimedwait(&supervisor->stop_signals, NULL, &timeout) < 0;
}

/* The server learns that the loader has ended, however it did, from the closing of a pipe. */
static pid_t start_server(struct supervisor *supervisor) {
    pid_t self = getpid();
    int ends[2] = {0, -1};
    close_loading(supervisor);
    if (supervisor->models && pipe2(ends, O_CLOEXEC) != 0) return -1;
    supervisor->settings.loading = ends[0];
    supervisor->loading = ends[1];
    pid_t server = fork();
    if (server == 0) become_server(supervisor, self);
    if (supervisor->models) close(ends[0]);
    return server;
}

static bool run_servers(struct supervisor *supervisor) {
    for (;;) {
        supervisor->server_was_ready = false;
        supervisor->server = start_server(supervisor);
        if (supervisor->server < 0) {
            log_error("cannot start the server: %s", strerror(errno));
            return false;
        }
        int status = watch_server(supervisor);
        bool done = WIFEXITED(status) && WEXITSTATUS(status) == SERVER_DONE;
        /* A server that is still opening its device has no handler yet, and nothing to drain. */
        if (supervisor->stopping && !supervisor->server_was_ready) return true;
        if (WIFSIGNALED(status)) log_error("the server died: %s", strsignal(WTERMSIG(status)));
        if (supervisor->stopping || !supervisor->server_was_ready) return done;

        if (!done && !pause_before_restart(supervisor)) return true;
        if (done && !supervisor->settings.idle_seconds) return true;
        if (done && listener_close_if_unwanted(supervisor->listener)) return true;
    }
}

int supervise(const struct settings *settings, struct listener *listener, const char *models,
              int ready) {
    struct supervisor supervisor = {.settings = *settings,
                                    .listener = listener,
                                    .models = models,
                                    .ready = ready,
                                    .loading = -1};
    supervisor.settings.on_ready = report_ready;
    supervisor.settings.on_alive = systemd_has_watchdog() ? report_alive : NULL;
    block_signals(&supervisor);
    bool clean = run_servers(&supervisor);
    listener_close(listener);
    return clean ? EXIT_SUCCESS : EXIT_FAILURE;
}

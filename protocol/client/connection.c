#include "protocol/client/connection.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "protocol/base/clock.h"

enum {
    CHECK_MILLISECONDS = 100, /* between calls of the interrupt check */
    GREETING_SECONDS = 120,   /* a new daemon answers once it has compiled its worker */
    RECEIVE_SIZE = 16 << 10,
    KEPT_OUTBOX_SIZE = 64 << 20,
};

static int (*_Atomic interrupt_check)(void);
static _Thread_local bool checking; /* a wait inside the check does not call it again */
static unsigned forks;

void uopd_set_interrupt_check(int (*check)(void)) {
    interrupt_check = check;
}

static void count_fork(void) {
    forks++;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

/* Waking costs up to 130 us, a fifth of a small model's step. But spinning takes a core, which a
 * small machine's daemon needs, and a CPU device's workers too. */
void connection_choose_spin(struct connection *connection, bool on_cpu) {
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    connection->spin_time = (cores == 1 ? 0 : cores < 4 ? 20 : on_cpu ? 300 : 5000) * MICROSECOND;
}

bool connection_open(struct connection *connection, int socket, struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    *connection = (struct connection){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .moved = PTHREAD_COND_INITIALIZER,
        .link = {.socket = socket, .end = LINK_CLIENT},

        .forks = forks,
    };
    connection->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return connection->alarm >= 0 || fail(error, UOPD_LIMIT, "cannot create an eventfd: %m");
}

/* Forked children hold the socket too, so closing it would not tell the daemon. */
void connection_end(struct connection *connection) {
    struct error forked;
    if (!connection_lock(connection, &forked)) return;
    error_set(&connection->failure, UOPD_DISCONNECTED, "the session is closed");
    shutdown(connection->link.socket, SHUT_RDWR);
    connection_unlock(connection);
}

void connection_close(struct connection *connection) {
    link_close(&connection->link);
    if (connection->alarm >= 0) close(connection->alarm);
    bytes_free(&connection->inbox);
    bytes_free(&connection->outbox);
}

bool connection_lock(struct connection *connection, struct error *error) {
    if (connection->forks != forks)
        return fail(error, UOPD_DISCONNECTED,
                    "this session and its buffers belong to the process that forked this one; "
                    "connect again, or start the child by spawning it");
    pthread_mutex_lock(&connection->lock);
    return true;
}

void connection_unlock(struct connection *connection) {
    pthread_mutex_unlock(&connection->lock);
}

/* ---- Moving bytes ---- */

static short wanted_events(const struct connection *connection) {
    return connection->sent < connection->queued ? POLLIN | POLLOUT : POLLIN;
}

bool connection_queue(struct connection *connection, struct frame frame, struct cursor head,
                      struct cursor tail) {
    static const char padding[8];
    struct bytes *outbox = &connection->outbox;
    frame.size = (uint32_t)(head.size + tail.size);
    size_t length = frame_length(&frame);
    if (!bytes_reserve(outbox, length)) {
        outbox->failed = false; /* the frames before this one are whole */
        return false;
    }
    bytes_append(outbox, &frame, sizeof frame);
    bytes_append(outbox, head.data, head.size);
    bytes_append(outbox, tail.data, tail.size);
    bytes_append(outbox, padding, length - sizeof frame - frame.size);
    connection->queued += length;
    return true;
}

ssize_t connection_flush(struct connection *connection) {
    struct bytes *outbox = &connection->outbox;
    if (connection->sent == connection->queued) return 0;
    ssize_t moved = link_send(&connection->link, outbox->data + connection->outbox_start,
                              outbox->size - connection->outbox_start);
    if (moved > 0) {
        link_notify(&connection->link);
        connection->sent += (size_t)moved;
        connection->outbox_start += (size_t)moved;
        pthread_cond_broadcast(&connection->moved);
    }
    /* Moving the rest down only once it is the smaller half keeps the cost linear. */
    if (connection->outbox_start > outbox->size / 2) {
        outbox->size -= connection->outbox_start;
        memmove(outbox->data, outbox->data + connection->outbox_start, outbox->size);
        connection->outbox_start = 0;
        if (!outbox->size && outbox->capacity > KEPT_OUTBOX_SIZE) bytes_free(outbox);
    }
    if (connection->leader_sleeps_for && connection->leader_sleeps_for != wanted_events(connection))
        eventfd_write(connection->alarm, 1);
    return moved;
}

/* Hands on the inbox's whole frames. Returns how many bytes to ask the link for next: exactly the
 * rest of a long frame, so that no large remainder has to be moved down. */
static size_t deliver(struct connection *connection) {
    struct cursor rest = {connection->inbox.data, connection->inbox.size};
    size_t missing = 0;
    for (struct frame frame; !missing && rest.size >= sizeof frame;) {
        memcpy(&frame, rest.data, sizeof frame);
        if (frame.size > WIRE_MAX_BODY || frame.type < REPLY_DONE || frame.type > REPLY_NOTICE) {
            error_set(&connection->failure, UOPD_DISCONNECTED,
                      "what listens on the socket does not answer like a uopd daemon");
            return 0;
        }
        const char *whole = cursor_take(&rest, frame_length(&frame), 1);
        if (whole)
            connection->on_reply(connection, &frame, whole + sizeof frame);
        else
            missing = frame_length(&frame) - rest.size;
    }
    if (rest.size < connection->inbox.size) {
        memmove(connection->inbox.data, rest.data, rest.size);
        connection->inbox.size = rest.size;
        pthread_cond_broadcast(&connection->moved);
    }
    return MAX(missing, RECEIVE_SIZE);
}

/* Returns how many bytes came, or -1 at the end of the link. */
static ssize_t receive(struct connection *connection) {
    size_t wanted = deliver(connection);
    if (connection->failure.status) return -1;
    char *room = bytes_reserve(&connection->inbox, wanted);
    if (!room) {
        (void)fail_memory(&connection->failure);
        return -1;
    }
    ssize_t moved = link_receive(&connection->link, room, wanted);
    if (moved <= 0) return moved;
    link_notify(&connection->link);
    connection->inbox.size += (size_t)moved;
    deliver(connection);
    return moved;
}

/* The daemon's last words may say why it left. */
static void hang_up(struct connection *connection) {
    while (receive(connection) > 0) continue;
    if (!connection->failure.status)
        error_set(&connection->failure, UOPD_DISCONNECTED,
                  "the daemon went away, and this session's buffers with it; "
                  "see its log for the cause, and connect again");
}

void connection_look(struct connection *connection) {
    struct pollfd socket = {.fd = connection->link.socket, .events = POLLRDHUP};
    if (connection->led || connection->failure.status) return; /* a leader is looking already */
    if (receive(connection) < 0 || poll(&socket, 1, 0) > 0) hang_up(connection);
}

/* ---- Waiting ---- */

struct wait {
    struct connection *connection;
    bool leads;
    uint64_t moved_at, check_at;
};

static bool may_be_interrupted(void) {
    return interrupt_check && !checking && gettid() == getpid();
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns soon even without input, because nothing can be watched for room to send. */
static void spin(struct connection *connection) {
    pthread_mutex_unlock(&connection->lock);
    for (int i = 0; i < 128 && !link_has_input(&connection->link); i++) relax();
    pthread_mutex_lock(&connection->lock);
}

static void sleep_on_link(struct wait *wait) {
    struct connection *connection = wait->connection;
    short wanted = wanted_events(connection);
    struct pollfd watched[] = {
        {.fd = connection->link.socket, .events = link_sleep(&connection->link, wanted)},
        {.fd = connection->alarm, .events = POLLIN},
    };
    if (watched[0].events) {
        connection->leader_sleeps_for = wanted;
        pthread_mutex_unlock(&connection->lock);
        if (poll(watched, 2, may_be_interrupted() ? CHECK_MILLISECONDS : -1) < 0)
            wait->check_at = 0;
        pthread_mutex_lock(&connection->lock);
        connection->leader_sleeps_for = 0;
    }
    if (watched[1].revents) eventfd_read(connection->alarm, &(eventfd_t){0});
    if (!link_wake(&connection->link, watched[0].revents) || (watched[0].revents & POLLNVAL))
        hang_up(connection);
}

static void lead(struct wait *wait, uint64_t time) {
    struct connection *connection = wait->connection;
    ssize_t sent = connection_flush(connection), received = receive(connection);
    if (sent < 0 || received < 0)
        hang_up(connection);
    else if (sent || received)
        wait->moved_at = time;
    else if (connection->link.shared && time - wait->moved_at < connection->spin_time &&
             !link_is_crowded(&connection->link))
        spin(connection);
    else
        sleep_on_link(wait);
}

static void follow(struct connection *connection) {
    uint64_t until = clock_ns() + CHECK_MILLISECONDS * MILLISECOND;
    struct timespec deadline = {(time_t)(until / SECOND), (long)(until % SECOND)};
    pthread_cond_clockwait(&connection->moved, &connection->lock, CLOCK_MONOTONIC, &deadline);
}

static void step_down(struct wait *wait) {
    if (!wait->leads) return;
    wait->leads = wait->connection->led = false;
    pthread_cond_broadcast(&wait->connection->moved);
}

/* The check may call the library itself, so it runs with neither the lock nor the lead. */
static bool carry_on(struct wait *wait, struct error *error) {
    int (*check)(void) = interrupt_check;
    wait->check_at = clock_ns() + CHECK_MILLISECONDS * MILLISECOND;
    if (!check || !may_be_interrupted()) return true;
    step_down(wait);
    pthread_mutex_unlock(&wait->connection->lock);
    checking = true;
    bool interrupted = check();
    checking = false;
    pthread_mutex_lock(&wait->connection->lock);
    return !interrupted || fail(error, UOPD_INTERRUPTED, "the wait for the daemon was interrupted");
}

bool connection_wait(struct connection *connection, bool (*ready)(const void *context),
                     const void *context, struct error *error) {
    connection_flush(connection); /* if the link is broken, the leader finds out why */
    if (ready(context)) return true;
    uint64_t start = clock_ns();
    struct wait wait = {connection, false, start, start + CHECK_MILLISECONDS * MILLISECOND};
    bool ok = true;
    while (ok && !ready(context)) {
        uint64_t time = clock_ns();
        if (connection->failure.status) {
            *error = connection->failure;
            ok = false;
        } else if (time >= wait.check_at) {
            ok = carry_on(&wait, error);
        } else if (wait.leads || !connection->led) {
            wait.leads = connection->led = true;
            lead(&wait, time);
        } else {
            follow(connection);
        }
    }
    step_down(&wait);
    return ok;
}

bool connection_await_thread(struct connection *connection, bool (*ready)(const void *context),
                             const void *context, struct error *error) {
    struct wait wait = {connection, .check_at = clock_ns() + CHECK_MILLISECONDS * MILLISECOND};
    while (!ready(context)) {
        if (clock_ns() < wait.check_at)
            follow(connection);
        else if (!carry_on(&wait, error))
            return false;
    }
    return true;
}

void connection_wake_threads(struct connection *connection) {
    pthread_cond_broadcast(&connection->moved);
}

/* A plain recv would drop the descriptor, which arrives with the first byte. */
static void receive_first_byte(struct connection *connection) {
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    if (recvmsg(connection->link.socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != 1) return;
    bytes_append(&connection->inbox, &byte, 1);
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (!header || header->cmsg_type != SCM_RIGHTS || header->cmsg_len != CMSG_LEN(sizeof(int)))
        return;
    int descriptor;
    memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    link_map(&connection->link, descriptor);
    close(descriptor);
}

bool connection_await_greeting(struct connection *connection, struct error *error) {
    connection_flush(connection);
    struct wait wait = {.connection = connection};
    struct pollfd socket = {.fd = connection->link.socket, .events = POLLIN};
    uint64_t deadline = clock_ns() + GREETING_SECONDS * SECOND;
    while (poll(&socket, 1, CHECK_MILLISECONDS) <= 0) {
        if (!carry_on(&wait, error)) return false;
        if (clock_ns() > deadline)
            return fail(error, UOPD_DISCONNECTED,
                        "the daemon has not answered for %d seconds; see its log, or restart it",
                        GREETING_SECONDS);
    }
    receive_first_byte(connection);
    return true;
}

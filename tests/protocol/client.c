/* The client against a scripted daemon, for what a real one does only by accident. Each test runs
 * over the plain stream and over shared memory. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "protocol/wire/link.h"
#include "protocol/wire/wire.h"
#include "tests/protocol/expect.h"

enum { MEMORY_SIZE = 24 << 20 };

/* The script is chosen by the batch that a test replays. */
enum script { FAIL = 1, HANG, STALL, DIE, EVICT, BABBLE };

static struct {
    struct link link;
    int listener;
    bool shares, refuses, hangs;
    pthread_t thread;
    uint64_t held; /* the serial of the answer that a hang holds back */
    _Atomic bool holds, resumes;
    char memory[MEMORY_SIZE]; /* the bytes of every buffer */
    _Alignas(8) char body[2 * WIRE_MAX_DATA];
} fake;

static uopd_session *session;

/* Like the daemon, it reads nothing while it waits to send. */
static bool move(void *data, size_t size, short direction) {
    for (bool alive = true; size;) {
        ssize_t moved = direction == POLLOUT ? link_send(&fake.link, data, size)
                                             : link_receive(&fake.link, data, size);
        if (moved < 0 || (!moved && !alive)) return false;
        data = (char *)data + moved;
        size -= (size_t)moved;
        if (moved) {
            link_notify(&fake.link);
            continue;
        }
        struct pollfd socket = {fake.link.socket, link_sleep(&fake.link, direction), 0};
        if (socket.events) poll(&socket, 1, -1);
        alive = link_wake(&fake.link, socket.revents);
    }
    return true;
}

static void reply(enum reply type, uint64_t serial, void *body, size_t size) {
    struct frame frame = {(uint32_t)size, type, 0, serial};
    move(&frame, sizeof frame, POLLOUT);
    move(body, size, POLLOUT);
    move(&(uint64_t){0}, ROUND_UP(size, 8) - size, POLLOUT);
}

static void reply_error(uint64_t serial, uint32_t status, const char *text) {
    struct bytes body = {0};
    bytes_append(&body, &status, sizeof status);
    bytes_print(&body, "%s", text);
    reply(REPLY_ERROR, serial, body.data, body.size);
    bytes_free(&body);
}

static void greet(uint64_t serial) {
    struct {
        struct frame frame;
        struct uopd_device device;
    } answer = {{sizeof answer.device, REPLY_DONE, 0, serial}, {"fake", "", "", 1, 1, MEMORY_SIZE}};
    int memory = link_create_memory();
    link_map(&fake.link, memory);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof memory)] = {0};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){CMSG_LEN(sizeof memory), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &(struct iovec){&answer, sizeof answer},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = fake.shares ? sizeof control : 0};
    sendmsg(fake.link.socket, &message, 0);
    close(memory);
}

static bool play(enum script script, uint64_t serial) {
    if (script == FAIL) reply_error(serial, UOPD_FAULT, "out of bounds");
    if (script == HANG) fake.hangs = true;
    while (script == STALL && !fake.resumes) usleep(1000);
    if (script == EVICT) reply_error(0, UOPD_DEVICE, "the card fell out");
    if (script == BABBLE) move("HTTP/1.1 400 Bad Request", 24, POLLOUT);
    return script != DIE && script != EVICT;
}

static bool serve_request(const struct frame *frame) {
    const struct uopd_view *view = (const struct uopd_view *)fake.body;
    switch (frame->type) {
    case REQUEST_HELLO:
        if (fake.refuses) reply_error(frame->serial, UOPD_INVALID, "restart the daemon");
        if (!fake.refuses) greet(frame->serial);
        return !fake.refuses;
    case REQUEST_SHARE: link_share(&fake.link); break;
    case REQUEST_WRITE: memcpy(fake.memory + view->offset, view + 1, view->size); break;
    case REQUEST_READ:
        reply(REPLY_DONE, frame->serial, fake.memory + view->offset, view->size);
        break;
    case REQUEST_REPLAY: return play(((struct wire_replay *)fake.body)->batch, frame->serial);
    case REQUEST_CANCEL:
        if (fake.holds) reply_error(fake.held, UOPD_CANCELLED, "cancelled");
        fake.hangs = false, fake.holds = false;
        break;
    default:
        if (frame->type == REQUEST_SYNCHRONIZE && fake.hangs) {
            fake.held = frame->serial;
            fake.holds = true;
        } else if (frame->flags & FRAME_ANSWER) {
            reply(REPLY_DONE, frame->serial, NULL, 0);
        }
    }
    return true;
}

static void *serve(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    fake.link = (struct link){.socket = accept(fake.listener, NULL, NULL), .end = LINK_DAEMON};
    for (struct frame frame; move(&frame, sizeof frame, POLLIN);)
        if (!move(fake.body, ROUND_UP(frame.size, 8), POLLIN) || !serve_request(&frame)) break;
    link_close(&fake.link);
    return unused;
}

static enum uopd_status connect_to_fake(bool shares) {
    char folder[] = "/tmp/uopd-client-XXXXXX";
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", mkdtemp(folder));
    fake.shares = shares;
    fake.listener = socket(AF_UNIX, SOCK_STREAM, 0);
    cr_assert_eq(bind(fake.listener, (struct sockaddr *)&address, sizeof address), 0);
    cr_assert_eq(listen(fake.listener, 1), 0);
    pthread_create(&fake.thread, NULL, serve, NULL);
    enum uopd_status status = uopd_connect(address.sun_path, &session);
    unlink(address.sun_path);
    rmdir(folder);
    return status;
}

static void disconnect(void) {
    uopd_disconnect(session);
    pthread_join(fake.thread, NULL);
}

static void replay(enum script script) {
    cr_assert_eq(uopd_batch_run(session, script, NULL, NULL), UOPD_OK, "%s", uopd_error());
}

#define expect_status(call, status, part)                                                          \
    do {                                                                                           \
        cr_expect_eq(call, status, "%s", uopd_error());                                            \
        expect_text(uopd_error(), part);                                                           \
    } while (0)

#define CLIENT_TEST(name)                                                                          \
    static void name(void);                                                                        \
    Test(client, name##_on_the_stream, .fini = disconnect) {                                       \
        cr_assert_eq(connect_to_fake(false), UOPD_OK, "%s", uopd_error());                         \
        name();                                                                                    \
    }                                                                                              \
    Test(client, name##_in_shared_memory, .fini = disconnect) {                                    \
        cr_assert_eq(connect_to_fake(true), UOPD_OK, "%s", uopd_error());                          \
        name();                                                                                    \
    }                                                                                              \
    static void name(void)

/* Writes and reads a part of the memory, of which `part` is the offset. Returns NULL if it held. */
static void *echo(void *part) {
    enum { SIZE = 3 * WIRE_MAX_DATA * 2 + 5 };
    unsigned char *sent = malloc(SIZE), *received = malloc(SIZE);
    struct uopd_view view = {1, 0, (uintptr_t)part, 0};
    bool same = true;
    for (size_t round = 0; same && round < 60; round++) {
        view.size = round % 10 ? round - 1 : SIZE;
        for (size_t i = 0; i < view.size; i++) sent[i] = (i + round + view.offset) % 251;
        same = !uopd_write(session, &view, sent) && !uopd_read(session, &view, received) &&
               memcmp(sent, received, view.size) == 0;
    }
    free(sent);
    free(received);
    return same ? NULL : &fake;
}

CLIENT_TEST(threads_get_their_own_answers) {
    pthread_t threads[6];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_create(&threads[i], NULL, echo, (void *)(i * (MEMORY_SIZE / COUNT_OF(threads))));
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        cr_expect_null(failed);
    }
    cr_expect_eq(fake.link.shared, fake.shares);
}

CLIENT_TEST(an_error_waits_for_the_next_result) {
    uint32_t buffer;
    replay(FAIL);
    cr_expect_eq(uopd_buffer_create(session, 8, &buffer), UOPD_OK);
    expect_status(uopd_read(session, &(struct uopd_view){buffer, 0, 0, 1}, &(char){0}), UOPD_FAULT,
                  "out of bounds");
    cr_expect_eq(uopd_synchronize(session), UOPD_OK);
}

CLIENT_TEST(a_flood_of_errors_does_not_block_the_sender) {
    for (int i = 0; i < 80000; i++)
        if (uopd_batch_run(session, FAIL, NULL, NULL)) cr_assert_fail("%s", uopd_error());
    expect_status(uopd_synchronize(session), UOPD_FAULT, "out of bounds");
}

static void *synchronize(void *status) {
    *(enum uopd_status *)status = uopd_synchronize(session);
    return NULL;
}

CLIENT_TEST(a_waiting_thread_lets_others_work_and_cancel) {
    pthread_t waiter;
    enum uopd_status status;
    replay(HANG);
    pthread_create(&waiter, NULL, synchronize, &status);
    while (!fake.holds) usleep(1000);
    cr_expect_null(echo(NULL));
    cr_expect_eq(uopd_cancel(session), UOPD_OK);
    pthread_join(waiter, NULL);
    cr_expect_eq(status, UOPD_CANCELLED);
}

CLIENT_TEST(a_dead_daemon_is_an_error) {
    replay(DIE);
    expect_status(uopd_write(session, &(struct uopd_view){1, 0, 0, MEMORY_SIZE}, fake.memory),
                  UOPD_DISCONNECTED, "went away");
    expect_status(uopd_synchronize(session), UOPD_DISCONNECTED, "went away");
}

CLIENT_TEST(the_reason_for_an_end_is_reported) {
    replay(EVICT);
    expect_status(uopd_synchronize(session), UOPD_DEVICE, "the card fell out");
    expect_status(uopd_synchronize(session), UOPD_DISCONNECTED, "the card fell out");
}

CLIENT_TEST(rubbish_ends_the_session) {
    replay(BABBLE);
    expect_status(uopd_synchronize(session), UOPD_DISCONNECTED, "like a uopd daemon");
}

static void resume_in_the_end(int signal) {
    static _Atomic int count;
    if (signal == SIGALRM && ++count == 100) fake.resumes = true;
}

CLIENT_TEST(signals_do_not_end_a_wait) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = resume_in_the_end}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    replay(STALL);
    cr_expect_null(echo(NULL));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static int give_up(void) {
    return 1;
}

CLIENT_TEST(an_interrupted_call_leaves_the_stream_whole) {
    static char data[MEMORY_SIZE / 2];
    struct uopd_view view = {1, 0, 0, sizeof data};
    uopd_set_interrupt_check(give_up);
    replay(STALL);
    expect_status(uopd_write(session, &view, data), UOPD_INTERRUPTED, "interrupted");
    data[0] = 7;
    expect_status(uopd_read(session, &view, data), UOPD_INTERRUPTED, "interrupted");
    uopd_set_interrupt_check(NULL);
    fake.resumes = true;
    cr_expect_null(echo(NULL));
    cr_expect_eq(data[0], 7, "an abandoned read wrote to its memory");
}

CLIENT_TEST(a_fork_cannot_harm_its_parent) {
    pid_t child = fork();
    if (!child) {
        bool refused = uopd_synchronize(session) == UOPD_DISCONNECTED;
        uopd_disconnect(session);
        _exit(refused && strstr(uopd_error(), "forked") ? 0 : 1);
    }
    int status;
    cr_expect(waitpid(child, &status, 0) == child && status == 0);
    cr_expect_null(echo(NULL));
}

CLIENT_TEST(an_id_is_reused_only_once_it_is_free) {
    uint32_t first, second, third;
    uopd_buffer_create(session, 1, &first);
    cr_expect_eq(uopd_buffer_destroy(session, first), UOPD_OK);
    expect_status(uopd_buffer_destroy(session, first), UOPD_INVALID, "has no buffer 1");
    uopd_buffer_create(session, 1, &second);
    uopd_buffer_create(session, 1, &third);
    cr_expect(first == 1 && second == 1 && third == 2);
}

Test(client, sharing_can_be_turned_off, .fini = disconnect) {
    setenv("UOPD_SHARE", "0", true);
    cr_assert_eq(connect_to_fake(true), UOPD_OK);
    cr_expect_null(echo(NULL));
    cr_expect_not(fake.link.shared);
}

Test(client, a_refused_greeting_says_why, .fini = disconnect) {
    fake.refuses = true;
    expect_status(connect_to_fake(true), UOPD_INVALID, "restart the daemon");
    cr_expect_null(session);
}

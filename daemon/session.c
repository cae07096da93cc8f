#include "daemon/session.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/service.h"

enum {
    READ_AHEAD = 64 << 10,
    KEPT_CAPACITY = 4 << 20,
    BACKLOG_BYTES = 1 << 20,
};

/* So that one client cannot starve the rest, with many requests or with costly ones. */
enum { REQUESTS_A_TICK = 64 };
#define TIME_A_TICK (200 * MICROSECOND)

void session_send(struct session *session, enum reply type, uint64_t serial, const void *body,
                  size_t size) {
    static const char padding[8];
    if (session->ending) return;
    struct frame frame = {.size = (uint32_t)size, .type = type, .serial = serial};
    bytes_append(&session->output, &frame, sizeof frame);
    bytes_append(&session->output, body, size);
    bytes_append(&session->output, padding, ROUND_UP(size, 8) - size);
}

void session_answer(struct session *session, const struct frame *request, const void *body,
                    size_t size) {
    if (request->flags & FRAME_ANSWER)
        session_send(session, REPLY_DONE, request->serial, body, size);
}

void session_refuse(struct session *session, const struct frame *request,
                    const struct error *error) {
    _Static_assert(offsetof(struct error, text) == sizeof(uint32_t),
                   "an error is its own wire form");
    session_send(session, REPLY_ERROR, request->serial, error,
                 sizeof(uint32_t) + strlen(error->text));
}

bool session_is_backed_up(const struct session *session) {
    return session->output.size - session->output_start > BACKLOG_BYTES;
}

bool session_may_see(const struct session *viewer, const struct session *subject) {
    uid_t user = viewer->owner.account->user;
    return user == subject->owner.account->user || user == 0 || user == geteuid();
}

/* Drops the first `*start` bytes. */
static void compact(struct bytes *bytes, size_t *start) {
    if (!*start) return;
    bytes->size -= *start;
    memmove(bytes->data, bytes->data + *start, bytes->size);
    *start = 0;
    if (!bytes->size && bytes->capacity > KEPT_CAPACITY) bytes_free(bytes);
}

/* Returns whether any bytes moved. */
static bool flush(struct session *session) {
    struct bytes *output = &session->output;
    if (output->size == session->output_start && !output->failed) return false;
    ssize_t sent = output->failed ? -1
                                  : link_send(&session->link, output->data + session->output_start,
                                              output->size - session->output_start);
    if (sent < 0) session_end(session, NULL);
    session->output_start += (size_t)MAX(sent, 0);
    if (session->output_start >= output->size / 2) compact(output, &session->output_start);
    return sent > 0;
}

void session_end(struct session *session, const struct error *why) {
    if (session->ending) return;
    if (why) {
        session_refuse(session, &(struct frame){0}, why);
        if (!session->output.failed)
            link_send(&session->link, session->output.data + session->output_start,
                      session->output.size - session->output_start);
    }
    session->ending = session->awake = true;
    uv_poll_stop(&session->poll);
    shutdown(session->link.socket, SHUT_RDWR);
    list_remove(&session->waiting);
    trace_abandon(session);
    queue_cancel(session, &(struct error){UOPD_CANCELLED, "the session ended"});
}

/* Receives until `wanted` bytes are there to be read. Returns whether they are. */
static bool fill(struct session *session, size_t wanted, bool *moved) {
    struct bytes *input = &session->input;
    while (input->size - session->input_start < wanted) {
        if (session->link.shared ? !link_has_input(&session->link) : !session->readable)
            return false;
        compact(input, &session->input_start);
        /* No more is set aside than has come, so a header alone cannot take much memory. */
        size_t size = MAX(MIN(wanted - input->size, MAX(input->size, WIRE_MAX_DATA)), READ_AHEAD);
        char *room = bytes_reserve(input, size);
        ssize_t received = room ? link_receive(&session->link, room, size) : -1;
        if (received < 0)
            session_end(session,
                        room ? NULL : &(struct error){UOPD_NO_MEMORY, "out of host memory"});
        if (received <= 0) return session->readable = false;
        input->size += (size_t)received;
        *moved = true;
    }
    return true;
}

static struct frame frame_at(const struct session *session, size_t offset) {
    struct frame frame;
    memcpy(&frame, session->input.data + session->input_start + offset, sizeof frame);
    return frame;
}

static bool check_frame(const struct session *session, const struct frame *frame,
                        struct error *error) {
    if (!session->greeted && (frame->type != REQUEST_HELLO || frame->size > READ_AHEAD))
        return fail(error, UOPD_INVALID,
                    "this is a uopd socket, and a session starts with a hello");
    return frame->size <= WIRE_MAX_BODY ||
           fail(error, UOPD_LIMIT, "a frame of %u bytes, but the limit is %d", frame->size,
                WIRE_MAX_BODY);
}

/* Looks past a blocked request for a CANCEL. */
static void look_ahead(struct session *session, size_t length, bool *moved) {
    session->starving = !fill(session, length + sizeof(struct frame), moved);
    if (session->starving || session->cancel_seen ||
        frame_at(session, length).type != REQUEST_CANCEL)
        return;
    session->cancel_seen = session->eager = true;
    if (session->loop.stage != LOOP_IDLE)
        session->loop.cancelled_at = session->service->now;
    else
        queue_cancel(session, &CANCELLED_BY_CLIENT);
}

/* Returns whether to go on to the next. */
static bool serve_next(struct session *session, bool *moved) {
    struct error error;
    session->starving = !fill(session, sizeof(struct frame), moved);
    if (session->starving) return false;
    struct frame frame = frame_at(session, 0);
    if (!check_frame(session, &frame, &error)) return session_end(session, &error), false;
    session->starving = !fill(session, frame_length(&frame), moved);
    if (session->starving) return false;

    struct cursor body = {session->input.data + session->input_start + sizeof frame, frame.size};
    bool held = !session->blocked && session_is_backed_up(session);
    enum progress progress = held ? BLOCKED : request_serve(session, &frame, body, &error);
    session->blocked = progress == BLOCKED && !held;
    if (progress == BLOCKED) return look_ahead(session, frame_length(&frame), moved), false;
    if (progress == FAILED) session_refuse(session, &frame, &error);
    if (progress == FAILED && !session->greeted) session_end(session, &error);
    session->input_start += frame_length(&frame);
    session->cancel_seen = false;
    *moved = true;
    return !session->ending;
}

static void serve_some(struct session *session, bool *moved) {
    uint64_t until = clock_ns() + TIME_A_TICK;
    for (unsigned served = 1; !session->ending && serve_next(session, moved); served++)
        if (served == REQUESTS_A_TICK || clock_ns() > until) break;
}

static void on_closed(uv_handle_t *handle) {
    struct session *session = CONTAINER_OF(handle, struct session, poll);
    link_close(&session->link);
    bytes_free(&session->input);
    bytes_free(&session->output);
    free(session);
}

/* Frees the session once neither the device nor a helper thread has anything of its. */
static bool wind_up(struct session *session) {
    struct error ignored;
    if (session->run.batch) run_advance(session, &ignored);
    if (session->queue) queue_yield(session);
    if (session->queue || session->owner.growth.pending) return false;
    loop_close(&session->loop);
    owner_clear(&session->owner);
    service_remove(session->service, session);
    uv_close((uv_handle_t *)&session->poll, on_closed);
    return true;
}

static void on_socket(uv_poll_t *poll, int status, int events) {
    struct session *session = CONTAINER_OF(poll, struct session, poll);
    session->readable |= (events & UV_READABLE) != 0;
    session->awake = true;
    session->active_at = clock_ns();
    bool hung_up = (events & UV_DISCONNECT) && !(events & UV_READABLE);
    if (status < 0 || hung_up || !link_wake(&session->link, events & UV_READABLE))
        session_end(session, NULL);
    service_wake(session->service);
}

/* Arranges to hear of what the session waits for, and lets it sleep once it has long been quiet. */
static void watch(struct session *session, bool moved) {
    struct service *service = session->service;
    short wanted = (short)((session->starving ? POLLIN : 0) | (session->output.size ? POLLOUT : 0));
    if (moved || session->eager) {
        if (!session->awake) link_wake(&session->link, false);
        session->awake = true;
        session->active_at = service->now;
    } else if (!session->awake || !session->link.shared ||
               service->now >= session->active_at + service->spin_ns) {
        session->awake = !link_sleep(&session->link, wanted) && session->link.shared;
    }
    if (session->link.shared) wanted = POLLIN;
    int events =
        UV_DISCONNECT | (wanted & POLLIN ? UV_READABLE : 0) | (wanted & POLLOUT ? UV_WRITABLE : 0);
    if (events != session->events) uv_poll_start(&session->poll, events, on_socket);
    session->events = events;
}

bool session_tick(struct session *session) {
    if (!session->awake && !session->blocked && !session->queue) return false;
    bool retired = session->queue && queue_retire(session), moved = false;
    if (session->ending) return wind_up(session) || retired;
    session->eager = session->wants_queue = false;
    moved = flush(session); /* answers first: someone waits for them */
    serve_some(session, &moved);
    if (!session->wants_queue) list_remove(&session->waiting);
    if (session->queue) {
        queue_seal(session->queue);
        channel_ring(&session->queue->channel);
        queue_yield(session);
    }
    if (session->ending) return true;
    moved |= flush(session);
    if (moved) link_notify(&session->link);
    if (!session->ending) watch(session, moved || retired);
    return moved || retired || session->eager;
}

void session_open(struct service *service, int socket) {
    struct ucred peer;
    struct session *session = calloc(1, sizeof *session);
    if (!session ||
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0 ||
        !service_add(service, session, peer.uid)) {
        log_warning("cannot open a session");
        free(session);
        close(socket);
        return;
    }
    session->pid = peer.pid;
    session->link = (struct link){.socket = socket, .end = LINK_DAEMON};
    session->awake = session->readable = true;
    if (uv_poll_init(&service->loop, &session->poll, socket) != 0) {
        service_remove(service, session);
        on_closed((uv_handle_t *)&session->poll);
        return;
    }
    const struct account *account = session->owner.account;
    if (account->limits.sessions && account->sessions > account->limits.sessions) {
        struct error error;
        error_set(&error, UOPD_LIMIT, "the limit is %lu sessions for each user",
                  account->limits.sessions);
        session_end(session, &error);
    }
}

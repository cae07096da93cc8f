#include "daemon/serve/sessions.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/serve/models.h"
#include "daemon/serve/requests.h"

/* So that one client cannot starve the rest, with many requests or with costly ones. */
enum { REQUESTS_A_TICK = 64 };
#define TIME_A_TICK (200 * MICROSECOND)

#define WAKING_GAP (2 * MILLISECOND) /* for a client whose loop runs in company */

/* ---- What the stream tells ---- */

static void on_end(struct stream *stream, struct ticket ticket, const struct error *failure,
                   struct cursor result) {
    struct peer *peer = &CONTAINER_OF(stream, struct session, stream)->peer;
    if (failure)
        peer_send_error(peer, ticket.number, failure);
    else
        peer_send(peer, REPLY_DONE, ticket.number, result.data, result.size);
}

static void on_round(struct loop *loop, struct cursor outputs) {
    struct session *session = CONTAINER_OF(loop, struct session, loop);
    peer_send(&session->peer, REPLY_ROUND, session->serial, outputs.data, outputs.size);
    loop->paused = peer_is_backed_up(&session->peer);
}

static void give_notice(struct session *session) {
    struct error notice = session->stream.uncompiled;
    error_locate(&notice, "programs are interpreted, which is slow, since they do not compile");
    peer_send(&session->peer, REPLY_NOTICE, 0, notice.text, strlen(notice.text));
    session->notified = true;
}

/* ---- Taking requests ---- */

static bool check_frame(const struct session *session, const struct frame *frame,
                        struct error *error) {
    if (!session->greeted && (frame->type != REQUEST_HELLO || frame->size > PEER_READ_AHEAD))
        return fail(error, UOPD_INVALID,
                    "this is a uopd socket, and a session starts with a hello");
    if (session->onlooker && session->greeted && frame->type != REQUEST_STATUS &&
        frame->type != REQUEST_SHARE)
        return fail(error, UOPD_INVALID, "an onlooker may only ask for the status");
    return frame->size <= (session->onlooker ? PEER_READ_AHEAD : WIRE_MAX_BODY) ||
           fail(error, UOPD_LIMIT, "a frame of %u bytes, but the limit is %d", frame->size,
                session->onlooker ? PEER_READ_AHEAD : WIRE_MAX_BODY);
}

/* Whether a CANCEL is the frame at `start`, or unless it must come `at_once`, one soon after. */
static bool cancel_follows(struct peer *peer, size_t start, bool at_once) {
    for (size_t at = start;
         at - start < PEER_READ_AHEAD && peer_fill(peer, at + sizeof(struct frame));) {
        struct frame frame = peer_frame(peer, at);
        if (frame.type == REQUEST_CANCEL || at_once) return frame.type == REQUEST_CANCEL;
        at += frame_length(&frame);
    }
    return false;
}

/* Looks past a blocked request: for a CANCEL, and for anything that waits for a loop. */
static void look_ahead(struct session *session, size_t length) {
    bool loops = session->loop.stage != LOOP_IDLE;
    if (!peer_fill(&session->peer, length + sizeof(struct frame))) return;
    if (loops && !session->loop.yields) session->loop.yields = session->eager = true;
    /* These two stay blocked for as long as they run, with other requests piling up behind them. */
    bool lingers = loops || (session->run.binding && session->run.tentative);
    if (session->cancel_seen || !cancel_follows(&session->peer, length, !lingers)) return;
    session->cancel_seen = session->eager = true;
    if (loops)
        session->loop.cancelled_at = session->service->engine.now;
    else
        stream_cancel(&session->stream, &CANCELLED_BY_CLIENT);
}

/* Returns whether to go on to the next. */
static bool serve_next(struct session *session) {
    struct peer *peer = &session->peer;
    struct error error;
    if (!peer_fill(peer, sizeof(struct frame))) return false;
    struct frame frame = peer_frame(peer, 0);
    if (!check_frame(session, &frame, &error)) return session_end(session, &error), false;
    if (!peer_fill(peer, frame_length(&frame))) return false;

    bool held = !session->blocked && peer_is_backed_up(peer);
    struct serving request = {session, &frame, peer_body(peer), &error};
    session->serial = frame.serial;
    enum progress progress = held ? BLOCKED : request_serve(&request);
    session->blocked = progress == BLOCKED && !held;
    if (!session->notified && session->stream.uncompiled.status) give_notice(session);
    if (progress == BLOCKED) return look_ahead(session, frame_length(&frame)), false;
    if (progress == FAILED) peer_send_error(peer, frame.serial, &error);
    if (progress == FAILED && !session->greeted) session_end(session, &error);
    peer_consume(peer, &frame);
    session->cancel_seen = false;
    return !peer->hung_up;
}

static void serve_some(struct session *session) {
    uint64_t until = clock_ns() + TIME_A_TICK;
    for (unsigned served = 1; !session->peer.broken && serve_next(session); served++)
        if (served == REQUESTS_A_TICK || clock_ns() > until) break;
}

/* ---- Ending ---- */

void session_end(struct session *session, const struct error *why) {
    if (session->peer.hung_up) return;
    peer_hang_up(&session->peer, why);
    session->awake = true;
    request_stop_tracing(session);
    stream_cancel(&session->stream, &(struct error){UOPD_CANCELLED, "the session ended"});
}

static void on_closed(uv_handle_t *handle) {
    struct session *session = CONTAINER_OF(handle, struct session, peer.poll);
    peer_free(&session->peer);
    free(session);
}

static void leave(struct session *session) {
    struct service *service = session->service;
    --*(session->onlooker ? &session->account->onlookers : &session->account->sessions);
    list_remove(&session->node);
    models_sweep(service);
    accounts_sweep(&service->accounts);
    service->active_at = service->engine.now;
}

/* Frees the session once neither the device nor a helper thread has anything of its. */
static bool wind_up(struct session *session) {
    struct error ignored;
    if (session->run.binding && rider_run(&session->rider, &session->run, &ignored) != BLOCKED)
        rider_leave(&session->rider);
    if (session->loop.stage != LOOP_IDLE) loop_advance(&session->loop, &ignored);
    stream_flush(&session->stream);
    if (!stream_is_at_rest(&session->stream) || session->run.binding ||
        session->loop.stage != LOOP_IDLE)
        return false;
    ids_clear(&session->ids);
    if (!owner_is_clear(&session->owner)) return false;
    leave(session);
    uv_close((uv_handle_t *)&session->peer.poll, on_closed);
    return true;
}

/* ---- Ticking ---- */

static void on_socket(uv_poll_t *poll, int status, int events) {
    struct session *session = CONTAINER_OF(poll, struct session, peer.poll);
    session->peer.readable |= (events & UV_READABLE) != 0;
    session->awake = true;
    session->active_at = clock_ns();
    bool hung_up = (events & UV_DISCONNECT) && !(events & UV_READABLE);
    if (status < 0 || hung_up || !link_wake(&session->peer.link, events & UV_READABLE))
        session_end(session, NULL);
    session->service->wake(session->service);
}

/* Arranges to hear of what the session waits for, and lets it sleep once it has long been quiet. */
static void watch(struct session *session, bool busy) {
    struct link *link = &session->peer.link;
    uint64_t now = session->service->engine.now;
    if (busy) {
        if (!session->awake) link_wake(link, false);
        session->awake = true;
        session->active_at = now;
    } else if (!session->awake || !link->shared ||
               now >= session->active_at + session->service->spin_ns) {
        session->awake = !link_sleep(link, peer_wants(&session->peer)) && link->shared;
    }
    peer_watch(&session->peer, on_socket);
}

/* Waking a client takes the daemon longer than a small model's row takes the device. So a loop's
 * results are told of only once its next shared run has left, and a few at a time if they come
 * quickly. */
static bool may_sleep_on(const struct session *session) {
    const struct rider *rider = &session->loop.rider;
    bool was_just_woken = session->service->engine.now < session->woken_at + WAKING_GAP;
    return rider_is_boarding(rider) || (was_just_woken && rider_has_company(rider));
}

bool session_tick(struct session *session) {
    struct peer *peer = &session->peer;
    if (!session->awake && !session->blocked && stream_is_at_rest(&session->stream)) return false;
    bool retired = stream_retire(&session->stream);
    if (peer->hung_up) return wind_up(session) || retired;
    session->eager = peer->moved = false;
    peer_flush(peer); /* answers first: someone waits for them */
    serve_some(session);
    stream_flush(&session->stream);
    if (!peer->hung_up) peer_flush(peer);
    if (peer->broken)
        session_end(session, peer->input.failed
                                 ? &(struct error){UOPD_NO_MEMORY, "out of host memory"}
                                 : NULL);
    if (peer->hung_up) return true;
    session->owes_waking |= peer->moved;
    if (session->owes_waking && !may_sleep_on(session)) {
        link_notify(&peer->link);
        session->owes_waking = false;
        session->woken_at = session->service->engine.now;
    }
    bool busy = peer->moved || retired || session->eager || session->owes_waking;
    watch(session, busy);
    return busy;
}

/* ---- Opening ---- */

/* A session beyond its user's limit may stay as an onlooker, if its hello asks for no more. */
static void enter(struct session *session, struct service *service, struct account *account) {
    enum { MAX_ONLOOKERS = 8 };
    uint64_t limit = account->limits.sessions;
    session->service = service;
    session->account = account;
    session->onlooker = limit && account->sessions >= limit;
    ++*(session->onlooker ? &account->onlookers : &account->sessions);
    list_append(&service->sessions, &session->node);

    session->owner = owner_below(&account->owner);
    stream_open(&session->stream, &service->engine, &session->owner);
    snprintf(session->stream.label, sizeof session->stream.label, "pid %d of user %u", session->pid,
             account->user);
    session->stream.on_end = on_end;
    session->loop.on_round = on_round;

    struct error error;
    if (session->onlooker && account->onlookers > MAX_ONLOOKERS)
        request_fail_for_sessions(session, &error), session_end(session, &error);
}

void session_open(struct service *service, int socket) {
    struct ucred client;
    struct account *account = NULL;
    struct session *session = calloc(1, sizeof *session);
    if (session &&
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client, &(socklen_t){sizeof client}) == 0)
        account =
            account_of(&service->accounts, service->settings, &service->engine.store, client.uid);
    if (!account || uv_poll_init(&service->loop, &session->peer.poll, socket) != 0) {
        log_warning("cannot open a session");
        accounts_sweep(&service->accounts);
        free(session);
        close(socket);
        return;
    }
    session->pid = client.pid;
    session->peer.link = (struct link){.socket = socket, .end = LINK_DAEMON};
    session->awake = session->peer.readable = true;
    enter(session, service, account);
}

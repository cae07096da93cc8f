#include "protocol/client/exchange.h"

#include <stdio.h>
#include <string.h>

static _Thread_local struct error last_error;

const char *uopd_error(void) {
    return last_error.text;
}

enum uopd_status conclude(bool ok, const struct error *error) {
    if (ok) return UOPD_OK;
    last_error = *error;
    return error->status;
}

bool succeeded(enum uopd_status status, struct error *error) {
    if (status) *error = last_error;
    return !status;
}

/* ---- Replies ---- */

static void keep_first_error(struct error *error, struct cursor body) {
    uint32_t status = UOPD_OK;
    if (error->status) return;
    cursor_read(&body, &status, sizeof status);
    if (status == UOPD_OK || status >= UOPD_INTERRUPTED) status = UOPD_DEVICE;
    error_set(error, status, "%.*s", (int)body.size, body.data);
}

static size_t piece_size(const struct uopd_view *view, uint64_t start) {
    return MIN(view->size - start, WIRE_MAX_DATA);
}

static void fill_target(struct exchange *exchange, struct cursor body) {
    size_t expected = piece_size(exchange->views, exchange->filled);
    if (body.size != expected) {
        error_set(&exchange->error, UOPD_DEVICE, "the daemon sent %zu bytes for a read of %zu",
                  body.size, expected);
        return;
    }
    if (body.size) memcpy((char *)*exchange->targets + exchange->filled, body.data, body.size);
    exchange->filled += body.size;
    if (exchange->filled < exchange->views->size) return;
    exchange->filled = 0;
    exchange->views++;
    exchange->targets++;
    exchange->view_count--;
}

static void accept_body(struct exchange *exchange, enum reply type, struct cursor body) {
    if (exchange->view_count) {
        fill_target(exchange, body);
    } else if (type == REPLY_ROUND || body.size) {
        bytes_append(&exchange->replies.bytes, body.data, body.size);
        if (exchange->replies.bytes.failed)
            (void)fail_memory(&exchange->error);
        else
            exchange->replies.count++;
    }
}

/* An earlier failure makes this exchange's results doubtful, and is the likelier cause of its own.
 */
static void take_deferred_error(struct exchange *exchange) {
    struct error *deferred = &exchange->session->deferred;
    if (!exchange->waits_for_device || !deferred->status) return;
    exchange->error = *deferred;
    deferred->status = UOPD_OK;
}

/* Whether the error may have stopped a run part of the way. */
static bool is_cut(struct cursor body) {
    uint32_t status = UOPD_OK;
    cursor_read(&body, &status, sizeof status);
    return status == UOPD_FAULT || status == UOPD_CANCELLED;
}

void exchange_on_reply(struct connection *connection, const struct frame *frame, const char *body) {
    uopd_session *session = (uopd_session *)connection;
    struct cursor content = {body, frame->size};
    struct exchange *exchange = session->waiting;
    while (exchange && (frame->serial < exchange->first || frame->serial > exchange->last))
        exchange = exchange->next;
    if (frame->type == REPLY_NOTICE) {
        struct error notice;
        error_set(&notice, UOPD_OK, "%.*s", (int)content.size, content.data);
        fprintf(stderr, "uopd: warning: %s\n", notice.text);
        return;
    }
    if (frame->type == REPLY_ERROR && is_cut(content)) {
        session->last_cut = MAX(session->last_cut, frame->serial);
        if (exchange && exchange->tears) ++*exchange->tears;
    }
    if (!exchange) {
        if (frame->type == REPLY_ERROR)
            keep_first_error(frame->serial ? &session->deferred : &connection->failure, content);
        return;
    }
    if (frame->serial == exchange->last) take_deferred_error(exchange);
    if (frame->type == REPLY_ERROR)
        keep_first_error(&exchange->error, content);
    else if (!exchange->error.status)
        accept_body(exchange, frame->type, content);
    exchange->streams |= frame->type == REPLY_ROUND;
    exchange->done |= frame->serial == exchange->last && frame->type != REPLY_ROUND;
}

/* ---- Taking the session ---- */

static bool is_free(const void *context) {
    const uopd_session *session = context;
    return !session->keeps || pthread_equal(session->keeper, pthread_self());
}

/* Those who were kept out go first, or a thread that keeps it again and again would starve them. */
static bool may_be_kept(const void *context) {
    const uopd_session *session = context;
    return is_free(session) && (session->keeps || !session->kept_out);
}

static bool lock(uopd_session *session, struct error *error) {
    return session ? connection_lock(&session->connection, error)
                   : fail(error, UOPD_DISCONNECTED, "the session is closed");
}

bool session_keep(uopd_session *session, struct error *error) {
    if (!lock(session, error)) return false;
    bool ok = connection_await_thread(&session->connection, may_be_kept, session, error);
    if (ok) session->keeper = pthread_self(), session->keeps++;
    connection_unlock(&session->connection);
    return ok;
}

void session_release(uopd_session *session) {
    if (!lock(session, &(struct error){0})) return;
    session->keeps--;
    connection_wake_threads(&session->connection);
    connection_unlock(&session->connection);
}

static bool await_keeper(uopd_session *session, struct error *error) {
    session->kept_out++;
    bool ok = connection_await_thread(&session->connection, is_free, session, error);
    session->kept_out--;
    connection_wake_threads(&session->connection);
    if (!ok) connection_unlock(&session->connection);
    return ok;
}

static bool begin(struct exchange *exchange, uopd_session *session, struct error *error) {
    *exchange = (struct exchange){.session = session, .first = session->serial + 1};
    if (!session->connection.failure.status) return true;
    /* Whatever ended the session, from now on it is gone. */
    error_set(error, UOPD_DISCONNECTED, "%s", session->connection.failure.text);
    connection_unlock(&session->connection);
    return false;
}

bool exchange_begin(struct exchange *exchange, uopd_session *session, struct error *error) {
    return lock(session, error) && (is_free(session) || await_keeper(session, error)) &&
           begin(exchange, session, error);
}

bool exchange_begin_at_once(struct exchange *exchange, uopd_session *session, struct error *error) {
    return lock(session, error) && begin(exchange, session, error);
}

/* ---- Requests ---- */

static bool waits_for_device(enum request type) {
    return type == REQUEST_SYNCHRONIZE || type == REQUEST_READ || type == REQUEST_RUN ||
           type == REQUEST_REPLAY || type == REQUEST_LOOP;
}

void exchange_request(struct exchange *exchange, enum request type, uint16_t flags,
                      struct cursor head, struct cursor tail) {
    uopd_session *session = exchange->session;
    if (exchange->error.status) return;
    if (head.size + tail.size > WIRE_MAX_BODY) {
        error_set(&exchange->error, UOPD_LIMIT, "a request of %zu bytes passes the limit of %d",
                  head.size + tail.size, WIRE_MAX_BODY);
        return;
    }
    struct frame frame = {
        .type = type, .flags = flags | exchange->first_flags, .serial = session->serial + 1};
    exchange->first_flags = 0;
    if (!connection_queue(&session->connection, frame, head, tail)) {
        (void)fail_memory(&exchange->error);
        return;
    }
    exchange->last = ++session->serial;
    exchange->end = session->connection.queued;
    exchange->waits_for_device = waits_for_device(type);
    if (!(flags & FRAME_ANSWER) || exchange->expects) return;
    exchange->expects = true;
    exchange->next = session->waiting;
    session->waiting = exchange;
}

/* An empty view is one piece too, so that the daemon still checks it. */
static void request_pieces(struct exchange *exchange, enum request type, struct uopd_view view,
                           const char *data) {
    if (view.size > exchange->session->device.memory || view.offset + view.size < view.offset)
        error_set(&exchange->error, UOPD_INVALID, "%lu bytes at offset %lu fit in no buffer",
                  view.size, view.offset);
    for (uint64_t start = 0; !exchange->error.status;) {
        struct uopd_view piece = {view.buffer, view.input, view.offset + start,
                                  piece_size(&view, start)};
        exchange_request(exchange, type, type == REQUEST_READ ? FRAME_ANSWER : 0, BODY_OF(piece),
                         data ? (struct cursor){data + start, piece.size} : NO_BODY);
        start += piece.size;
        if (start == view.size) break;
        if (data) connection_flush(&exchange->session->connection); /* the daemon can start */
    }
}

void exchange_write(struct exchange *exchange, struct uopd_view view, const void *data) {
    request_pieces(exchange, REQUEST_WRITE, view, data);
}

void exchange_read(struct exchange *exchange, const struct uopd_view *views, void *const *targets,
                   size_t count) {
    exchange->views = views;
    exchange->targets = targets;
    exchange->view_count = count;
    for (size_t i = 0; i < count; i++) request_pieces(exchange, REQUEST_READ, views[i], NULL);
}

/* ---- Waiting ---- */

static bool is_over(const void *context) {
    const struct exchange *exchange = context;
    return exchange->expects ? exchange->done : exchange->session->connection.sent >= exchange->end;
}

static bool has_rounds(const void *context) {
    const struct exchange *exchange = context;
    return exchange->replies.count || is_over(exchange);
}

static bool has_started(const void *context) {
    const struct exchange *exchange = context;
    return exchange->streams || is_over(exchange);
}

static bool wait_until(struct exchange *exchange, bool (*ready)(const void *context)) {
    return connection_wait(&exchange->session->connection, ready, exchange, &exchange->error);
}

bool exchange_wait(struct exchange *exchange) {
    return !exchange->error.status && wait_until(exchange, is_over) && !exchange->error.status;
}

/* Replies that come after this are dropped, and errors deferred. */
static void leave(struct exchange *exchange) {
    struct exchange **place = &exchange->session->waiting;
    while (*place && *place != exchange) place = &(*place)->next;
    if (*place) *place = exchange->next;
    connection_unlock(&exchange->session->connection);
}

bool exchange_finish(struct exchange *exchange, struct error *error) {
    bool ok = exchange_wait(exchange);
    leave(exchange);
    if (ok) return true;
    bytes_free(&exchange->replies.bytes);
    *error = exchange->error;
    return false;
}

void exchange_detach(struct exchange *exchange) {
    connection_flush(&exchange->session->connection);
    connection_unlock(&exchange->session->connection);
}

bool exchange_take(struct exchange *exchange, struct replies *rounds, struct error *error) {
    struct connection *connection = &exchange->session->connection;
    if (!connection_lock(connection, error)) return false;
    if (!exchange->error.status) wait_until(exchange, has_rounds);
    struct bytes spent = rounds->bytes;
    spent.size = 0;
    *rounds = exchange->replies;
    exchange->replies = (struct replies){.bytes = spent};
    /* The rounds that came before a failure are good, and are handed out first. */
    bool ok = rounds->count || !exchange->error.status;
    if (!ok) *error = exchange->error;
    connection_unlock(connection);
    return ok;
}

/* CANCEL stops all of the session's work. It is safe only once the requests before the stream have
 * finished, as a ROUND proves, and if none follows it. A loop ends for any request that follows it.
 */
static void interrupt(struct exchange *exchange, enum request how) {
    uopd_session *session = exchange->session;
    if (exchange->done || session->serial != exchange->last) return;
    struct frame frame = {.type = how, .serial = session->serial + 1};
    if (connection_queue(&session->connection, frame, NO_BODY, NO_BODY)) session->serial++;
}

void exchange_stop(struct exchange *exchange, enum request how) {
    struct error forked;
    if (connection_lock(&exchange->session->connection, &forked)) {
        bool started =
            exchange->streams || (!exchange->error.status && wait_until(exchange, has_started));
        if (started) {
            interrupt(exchange, how);
            wait_until(exchange, is_over);
        }
        leave(exchange);
    }
    bytes_free(&exchange->replies.bytes);
}

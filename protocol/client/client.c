/* The calls of uopd.h for sessions, buffers, programs and batches. */
#include "protocol/client/client.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/client/dial.h"
#include "protocol/wire/program.h"

bool session_ask(uopd_session *session, enum request type, uint16_t flags, struct cursor body,
                 struct bytes *answer, struct error *error) {
    struct exchange exchange;
    bool is_urgent = type == REQUEST_CANCEL || type == REQUEST_STATUS;
    if (!(is_urgent ? exchange_begin_at_once : exchange_begin)(&exchange, session, error))
        return false;
    session->cancels += type == REQUEST_CANCEL;
    exchange_request(&exchange, type, flags, body, NO_BODY);
    if (!exchange_finish(&exchange, error)) return false;
    if (answer)
        *answer = exchange.replies.bytes;
    else
        bytes_free(&exchange.replies.bytes);
    return true;
}

/* Copies an answer of a known size out, and frees it. */
static bool unpack(struct bytes *answer, void *value, size_t size, struct error *error) {
    bool ok = answer->size == size ||
              fail(error, UOPD_DEVICE, "the daemon answered with %zu bytes where %zu were due",
                   answer->size, size);
    if (ok) memcpy(value, answer->data, size);
    bytes_free(answer);
    return ok;
}

/* ---- Sessions ---- */

static bool greet(uopd_session *session, uint16_t flags, struct error *error) {
    struct uopd_device *device = &session->device;
    struct wire_hello hello = {WIRE_MAGIC, WIRE_VERSION};
    struct exchange exchange;
    if (!exchange_begin(&exchange, session, error)) return false;
    exchange_request(&exchange, REQUEST_HELLO, FRAME_ANSWER | flags, BODY_OF(hello), NO_BODY);
    if (!exchange.error.status) connection_await_greeting(&session->connection, &exchange.error);
    if (!exchange_finish(&exchange, error) ||
        !unpack(&exchange.replies.bytes, device, sizeof *device, error))
        return false;
    device->name[sizeof device->name - 1] = '\0';
    device->driver[sizeof device->driver - 1] = '\0';
    device->architecture[sizeof device->architecture - 1] = '\0';
    connection_choose_spin(&session->connection, strcmp(device->driver, "cpu") == 0);
    return true;
}

static bool share_memory(uopd_session *session, struct error *error) {
    const char *wish = getenv("UOPD_SHARE");
    if (!session->connection.link.memory || (wish && strcmp(wish, "0") == 0)) return true;
    if (!session_ask(session, REQUEST_SHARE, 0, NO_BODY, NULL, error)) return false;
    link_share(&session->connection.link);
    return true;
}

bool session_connect(const char *socket, uint16_t flags, uopd_session **connected,
                     struct error *error) {
    int descriptor;
    *connected = NULL;
    uopd_session *session = calloc(1, sizeof *session);
    if (!(session ? dial(socket, &descriptor, error) : fail_memory(error))) {
        free(session);
        return false;
    }
    bool ok = connection_open(&session->connection, descriptor, error);
    session->holders = 1;
    session->connection.on_reply = exchange_on_reply;
    ok = ok && greet(session, flags, error) && share_memory(session, error);
    if (ok)
        *connected = session;
    else
        uopd_disconnect(session);
    return ok;
}

enum uopd_status uopd_connect(const char *socket, uopd_session **connected) {
    struct error error;
    return conclude(session_connect(socket, 0, connected, &error), &error);
}

void uopd_disconnect(uopd_session *session) {
    if (!session) return;
    connection_end(&session->connection);
    session_let_go(session);
}

void session_let_go(uopd_session *session) {
    if (--session->holders) return;
    connection_close(&session->connection);
    for (int kind = 0; kind < OBJECT_KIND_COUNT; kind++) {
        bytes_free(&session->ids[kind].in_use);
        bytes_free(&session->ids[kind].spare);
    }
    free(session);
}

enum uopd_status uopd_check(uopd_session *session) {
    struct error error;
    struct exchange exchange;
    if (!exchange_begin_at_once(&exchange, session, &error)) return conclude(false, &error);
    connection_look(&session->connection);
    if (session->connection.failure.status)
        error_set(&exchange.error, UOPD_DISCONNECTED, "%s", session->connection.failure.text);
    return conclude(exchange_finish(&exchange, &error), &error);
}

const struct uopd_device *uopd_device(const uopd_session *session) {
    return &session->device;
}

enum uopd_status uopd_synchronize(uopd_session *session) {
    struct error error;
    return conclude(session_ask(session, REQUEST_SYNCHRONIZE, FRAME_ANSWER, NO_BODY, NULL, &error),
                    &error);
}

enum uopd_status uopd_cancel(uopd_session *session) {
    struct error error;
    return conclude(session_ask(session, REQUEST_CANCEL, 0, NO_BODY, NULL, &error), &error);
}

enum uopd_status uopd_status_json(uopd_session *session, char **json) {
    struct error error;
    struct bytes text = {0};
    bool ok = session_ask(session, REQUEST_STATUS, FRAME_ANSWER, NO_BODY, &text, &error) &&
              (text.data || fail(&error, UOPD_DEVICE, "the daemon's status is empty"));
    *json = text.data;
    return conclude(ok, &error);
}

enum uopd_status uopd_trace(uopd_session *session, uint64_t milliseconds,
                            void (*on_text)(void *context, const char *text, size_t size),
                            void *context) {
    struct error error;
    struct wire_trace trace = {milliseconds};
    struct exchange exchange;
    if (!exchange_begin(&exchange, session, &error)) return conclude(false, &error);
    exchange_request(&exchange, REQUEST_TRACE, FRAME_ANSWER, BODY_OF(trace), NO_BODY);
    exchange_detach(&exchange);
    struct replies pieces = {0};
    bool ok;
    while ((ok = exchange_take(&exchange, &pieces, &error)) && pieces.count)
        on_text(context, pieces.bytes.data, pieces.bytes.size);
    exchange_stop(&exchange, REQUEST_CANCEL);
    bytes_free(&pieces.bytes);
    return conclude(ok, &error);
}

/* ---- Objects ---- */

static const struct {
    const char *name;
    enum request create, destroy;
} kinds[OBJECT_KIND_COUNT] = {
    [OBJECT_BUFFER] = {"buffer", REQUEST_BUFFER_CREATE, REQUEST_BUFFER_DESTROY},
    [OBJECT_PROGRAM] = {"program", REQUEST_PROGRAM_CREATE, REQUEST_PROGRAM_DESTROY},
    [OBJECT_BATCH] = {"batch", REQUEST_BATCH_CREATE, REQUEST_BATCH_DESTROY},
    [OBJECT_ATTACHMENT] = {"attachment", REQUEST_MODEL_ATTACH, REQUEST_MODEL_DETACH},
};

static bool take_id(struct id_pool *ids, const char *name, uint32_t *id, struct error *error) {
    if (ids->spare.size) {
        ids->spare.size -= sizeof *id;
        memcpy(id, ids->spare.data + ids->spare.size, sizeof *id);
        ids->in_use.data[*id - 1] = true;
        return true;
    }
    if (ids->in_use.size == WIRE_MAX_ID - 1)
        return fail(error, UOPD_LIMIT, "no %s id is free: a session has %d; destroy some", name,
                    WIRE_MAX_ID - 1);
    bytes_append(&ids->in_use, &(bool){true}, 1);
    *id = (uint32_t)ids->in_use.size;
    return !ids->in_use.failed || fail_memory(error);
}

static bool return_id(struct id_pool *ids, uint32_t id) {
    if (id < 1 || id > ids->in_use.size || !ids->in_use.data[id - 1]) return false;
    ids->in_use.data[id - 1] = false;
    bytes_append(&ids->spare, &id, sizeof id);
    return true;
}

bool session_create(uopd_session *session, struct creation creation, uint32_t *created,
                    struct error *error) {
    struct exchange exchange;
    uint32_t id = *created = 0;
    if (!exchange_begin(&exchange, session, error)) return false;
    struct id_pool *ids = &session->ids[creation.kind];
    if (take_id(ids, kinds[creation.kind].name, &id, &exchange.error)) {
        memcpy(creation.head, &(uint64_t){id}, sizeof(uint64_t));
        exchange_request(&exchange, creation.type, FRAME_ANSWER,
                         (struct cursor){creation.head, creation.head_size}, creation.tail);
        /* After an interruption the object may yet come to be, so its id stays taken. */
        if (!exchange_wait(&exchange) && exchange.error.status != UOPD_INTERRUPTED)
            return_id(ids, id);
    }
    if (!exchange_finish(&exchange, error)) return false;
    if (creation.answer)
        *creation.answer = exchange.replies.bytes;
    else
        bytes_free(&exchange.replies.bytes);
    *created = id;
    return true;
}

static bool create(uopd_session *session, enum object_kind kind, uint64_t size,
                   const struct bytes *encoded, uint32_t *created, struct error *error) {
    struct wire_object object = {.size = size};
    struct creation creation = {kind, kinds[kind].create, &object, sizeof object,
                                .tail = BODY_IN(*encoded)};
    *created = 0;
    return encoded->failed ? fail_memory(error) : session_create(session, creation, created, error);
}

enum uopd_status session_destroy(uopd_session *session, enum object_kind kind, uint32_t id) {
    struct error error;
    struct exchange exchange;
    struct wire_object object = {.id = id};
    if (!exchange_begin_at_once(&exchange, session, &error)) return conclude(false, &error);
    if (!return_id(&session->ids[kind], id))
        error_set(&exchange.error, UOPD_INVALID, "this session has no %s %u", kinds[kind].name, id);
    exchange_request(&exchange, kinds[kind].destroy, 0, BODY_OF(object), NO_BODY);
    return conclude(exchange_finish(&exchange, &error), &error);
}

/* ---- Buffers ---- */

enum uopd_status uopd_buffer_create(uopd_session *session, uint64_t size, uint32_t *buffer) {
    struct error error;
    return conclude(create(session, OBJECT_BUFFER, size, &(struct bytes){0}, buffer, &error),
                    &error);
}

enum uopd_status uopd_buffer_destroy(uopd_session *session, uint32_t buffer) {
    return session_destroy(session, OBJECT_BUFFER, buffer);
}

enum uopd_status uopd_buffer_seal(uopd_session *session, uint32_t buffer) {
    struct error error;
    struct wire_object object = {.id = buffer};
    return conclude(
        session_ask(session, REQUEST_BUFFER_SEAL, FRAME_ANSWER, BODY_OF(object), NULL, &error),
        &error);
}

/* Each piece is an exchange of its own. So the data is never copied whole, and other threads'
 * requests pass between the pieces. */
enum uopd_status uopd_write(uopd_session *session, const struct uopd_view *view, const void *data) {
    struct error error;
    struct uopd_view piece = *view;
    for (uint64_t left = view->size;; data = (const char *)data + piece.size) {
        struct exchange exchange;
        piece.size = MIN(left, WIRE_MAX_DATA);
        if (!exchange_begin(&exchange, session, &error)) return conclude(false, &error);
        exchange_write(&exchange, piece, data);
        if (!exchange_finish(&exchange, &error)) return conclude(false, &error);
        piece.offset += piece.size;
        left -= piece.size;
        if (!left) return UOPD_OK;
    }
}

enum uopd_status uopd_read(uopd_session *session, const struct uopd_view *view, void *data) {
    struct error error;
    struct exchange exchange;
    if (!exchange_begin(&exchange, session, &error)) return conclude(false, &error);
    exchange_read(&exchange, view, &data, 1);
    return conclude(exchange_finish(&exchange, &error), &error);
}

/* ---- Programs ---- */

enum uopd_status uopd_program_create(uopd_session *session, const char *text, uint32_t *created) {
    struct error error;
    struct program program;
    struct bytes encoded = {0};
    *created = 0;
    if (!program_parse(text, strlen(text), &program, &error)) return conclude(false, &error);
    program_encode(&program, &encoded);
    program_free(&program);
    bool ok = create(session, OBJECT_PROGRAM, 0, &encoded, created, &error);
    bytes_free(&encoded);
    return conclude(ok, &error);
}

enum uopd_status uopd_program_destroy(uopd_session *session, uint32_t program) {
    return session_destroy(session, OBJECT_PROGRAM, program);
}

/* ---- Batches ---- */

/* Sends a RUN or a REPLAY, and frees its body. */
static enum uopd_status run(uopd_session *session, enum request type, struct bytes *body,
                            double *seconds) {
    struct error error;
    struct bytes answer = {0};
    uint64_t nanoseconds = 0;
    uint16_t flags = seconds ? FRAME_ANSWER | FRAME_TIMED : 0;
    bool ok = (!body->failed || fail_memory(&error)) &&
              session_ask(session, type, flags, BODY_IN(*body), &answer, &error) &&
              (!seconds || unpack(&answer, &nanoseconds, sizeof nanoseconds, &error));
    if (seconds) *seconds = (double)nanoseconds * 1e-9;
    bytes_free(body);
    return conclude(ok, &error);
}

enum uopd_status uopd_run(uopd_session *session, const struct uopd_batch *batch, double *seconds) {
    struct bytes body = {0};
    batch_encode(batch, &body);
    return run(session, REQUEST_RUN, &body, seconds);
}

enum uopd_status uopd_batch_create(uopd_session *session, const struct uopd_batch *description,
                                   uint32_t *batch) {
    struct error error;
    struct bytes encoded = {0};
    batch_encode(description, &encoded);
    bool ok = create(session, OBJECT_BATCH, 0, &encoded, batch, &error);
    bytes_free(&encoded);
    return conclude(ok, &error);
}

enum uopd_status uopd_batch_destroy(uopd_session *session, uint32_t batch) {
    return session_destroy(session, OBJECT_BATCH, batch);
}

enum uopd_status uopd_batch_run(uopd_session *session, uint32_t batch,
                                const struct uopd_arguments *arguments, double *seconds) {
    static const struct uopd_arguments none;
    if (!arguments) arguments = &none;
    struct wire_replay replay = {batch, arguments->input_count, arguments->variable_count};
    struct bytes body = {0};
    bytes_append(&body, &replay, sizeof replay);
    bytes_append(&body, arguments->inputs, replay.input_count * sizeof *arguments->inputs);
    bytes_append(&body, arguments->variables, replay.variable_count * sizeof(int64_t));
    return run(session, REQUEST_REPLAY, &body, seconds);
}

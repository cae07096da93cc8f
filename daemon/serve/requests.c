#include "daemon/serve/requests.h"

#include <string.h>

#include "daemon/serve/attachments.h"
#include "daemon/serve/models.h"
#include "daemon/serve/status.h"

static struct ticket ticket_of(const struct serving *request) {
    const struct frame *frame = request->frame;
    bool runs = frame->type == REQUEST_RUN || frame->type == REQUEST_REPLAY;
    return (struct ticket){frame->serial, frame->flags & FRAME_ANSWER,
                           runs && (frame->flags & FRAME_TIMED)};
}

static enum progress finished_if(bool queued) {
    return queued ? FINISHED : BLOCKED;
}

/* ---- The session ---- */

bool request_fail_for_sessions(const struct session *session, struct error *error) {
    return fail(error, UOPD_LIMIT, "the limit is %lu sessions for each user",
                session->account->limits.sessions);
}

static enum progress serve_hello(struct serving *request) {
    struct session *session = request->session;
    struct wire_hello hello;
    if (!request_take(request, &hello, sizeof hello)) return FAILED;
    if (session->greeted || hello.magic != WIRE_MAGIC)
        return fail(request->error, UOPD_INVALID,
                    "this is a uopd socket, and a session starts with one hello");
    if (hello.version != WIRE_VERSION)
        return fail(request->error, UOPD_INVALID,
                    "the client speaks protocol %u and the daemon %d: %s", hello.version,
                    WIRE_VERSION,
                    hello.version > WIRE_VERSION ? "restart the daemon with the newer uopd"
                                                 : "upgrade the client");
    if (session->onlooker && !(request->frame->flags & FRAME_ONLOOKER))
        return request_fail_for_sessions(session, request->error);
    session->greeted =
        peer_welcome(&session->peer, request->frame->serial, &session->service->engine.device.info);
    return session->greeted || fail(request->error, UOPD_DISCONNECTED, "cannot answer the hello");
}

static enum progress serve_share(struct serving *request) {
    return peer_share(&request->session->peer, request->frame, request->error);
}

static enum progress serve_synchronize(struct serving *request) {
    return finished_if(stream_synchronize(&request->session->stream, ticket_of(request)));
}

static enum progress serve_cancel(struct serving *request) {
    stream_cancel(&request->session->stream, &CANCELLED_BY_CLIENT);
    return request_done(request);
}

/* ---- Objects ---- */

/* Where the request's new object goes, or NULL. */
static void **take_vacancy(struct serving *request, enum id_kind kind, struct wire_object *wire) {
    if (!request_take(request, wire, sizeof *wire)) return NULL;
    return ids_vacancy(&request->session->ids, kind, wire->id, request->error);
}

static enum progress serve_buffer_create(struct serving *request) {
    struct wire_object wire;
    struct buffer *buffer;
    void **vacancy = take_vacancy(request, ID_BUFFER, &wire);
    if (!vacancy) return FAILED;
    enum progress progress =
        stream_create_buffer(&request->session->stream, wire.size, 0, &buffer, request->error);
    if (progress != FINISHED) return progress;
    *vacancy = buffer;
    return request_done(request);
}

static enum progress serve_scratch_create(struct serving *request) {
    struct wire_object wire;
    void **vacancy = take_vacancy(request, ID_BUFFER, &wire);
    if (!vacancy) return FAILED;
    *vacancy = buffer_create_scratch(&request->session->owner, wire.size, request->error);
    return *vacancy ? request_done(request) : FAILED;
}

static enum progress serve_buffer_seal(struct serving *request) {
    struct wire_object wire;
    struct buffer *buffer;
    if (!request_take(request, &wire, sizeof wire) ||
        !(buffer = ids_find(&request->session->ids, ID_BUFFER, wire.id, request->error)))
        return FAILED;
    buffer_seal(buffer);
    return request_done(request);
}

static enum progress serve_program_create(struct serving *request) {
    struct wire_object wire;
    void **vacancy = take_vacancy(request, ID_PROGRAM, &wire);
    if (!vacancy) return FAILED;
    *vacancy = stored_program_create(&request->session->owner, request->body, request->error);
    if (!*vacancy) return FAILED;
    tiers_anticipate(&request->session->stream, *vacancy);
    return request_done(request);
}

static struct binding *take_batch(struct serving *request) {
    struct session *session = request->session;
    struct uopd_batch description;
    if (!batch_decode(request->body, &description, request->error)) return NULL;
    return binding_of_description(&session->owner, &session->ids, &description, request->error);
}

static enum progress serve_batch_create(struct serving *request) {
    struct wire_object wire;
    void **vacancy = take_vacancy(request, ID_BATCH, &wire);
    if (!vacancy) return FAILED;
    *vacancy = take_batch(request);
    return *vacancy ? request_done(request) : FAILED;
}

/* The stream takes over the reference, since what is on the device may still use the object. */
static enum progress destroy(struct serving *request, enum id_kind kind) {
    struct session *session = request->session;
    struct wire_object wire;
    void *object;
    if (!request_take(request, &wire, sizeof wire) ||
        !(object = ids_find(&session->ids, kind, wire.id, request->error)))
        return FAILED;
    if (!stream_release(&session->stream, object)) return BLOCKED;
    ids_replace(&session->ids, kind, wire.id, NULL);
    return request_done(request);
}

static enum progress serve_buffer_destroy(struct serving *request) {
    return destroy(request, ID_BUFFER);
}

static enum progress serve_program_destroy(struct serving *request) {
    return destroy(request, ID_PROGRAM);
}

static enum progress serve_batch_destroy(struct serving *request) {
    return destroy(request, ID_BATCH);
}

static enum progress serve_model_detach(struct serving *request) {
    return destroy(request, ID_ATTACHMENT);
}

/* ---- Data ---- */

static enum progress take_view(struct serving *request, struct uopd_view *view) {
    if (!request_take(request, view, sizeof *view)) return FAILED;
    if (view->size > WIRE_MAX_DATA)
        return fail(request->error, UOPD_LIMIT, "%lu bytes in one frame, but the limit is %d",
                    view->size, WIRE_MAX_DATA);
    return attachments_catch_up(request, view->buffer);
}

static enum progress locate(struct serving *request, struct uopd_view view, enum use use,
                            uint64_t *address) {
    enum progress progress = attachments_provide_views(request, &view, 1);
    if (progress != FINISHED) return progress;
    const struct buffer *buffer =
        buffer_of_view(&request->session->ids, &view, use, request->error);
    if (buffer) *address = buffer->block.address + view.offset;
    return buffer != NULL;
}

static enum progress write_pages(struct serving *request, const struct paged_view *view) {
    struct stream *stream = &request->session->stream;
    uint64_t positions = pages_reach_of_write(view, request->body.data);
    enum progress progress =
        attached_provide_pages(stream, view->attachment, positions, request->error);
    if (progress != FINISHED) return progress;
    return finished_if(pages_write(stream, view, request->body.data, ticket_of(request)));
}

static enum progress serve_write(struct serving *request) {
    struct uopd_view view;
    struct paged_view paged;
    uint64_t address = 0;
    struct ticket ticket = ticket_of(request);
    enum progress progress = take_view(request, &view);
    if (progress != FINISHED) return progress;
    if (request->body.size != view.size)
        return fail(request->error, UOPD_INVALID, "%zu bytes came for a view of %lu",
                    request->body.size, view.size);
    if (attachments_find_paged(request, view, &paged)) return write_pages(request, &paged);
    if ((progress = locate(request, view, USE_WRITE, &address)) != FINISHED) return progress;
    return finished_if(stream_write(&request->session->stream, address, request->body.data,
                                    (uint32_t)view.size, &ticket));
}

static enum progress serve_read(struct serving *request) {
    struct stream *stream = &request->session->stream;
    struct uopd_view view;
    struct paged_view paged;
    uint64_t address = 0;
    enum progress progress = take_view(request, &view);
    if (progress != FINISHED) return progress;
    if (attachments_find_paged(request, view, &paged))
        return finished_if(pages_read(stream, &paged, ticket_of(request)));
    if ((progress = locate(request, view, USE_READ, &address)) != FINISHED) return progress;
    return finished_if(stream_read(stream, address, (uint32_t)view.size, ticket_of(request)));
}

/* ---- Runs ---- */

static void start_run(struct serving *request, struct binding *binding) {
    struct session *session = request->session;
    struct ticket ticket = ticket_of(request);
    run_start(&session->run, &session->stream, binding, request->frame->type == REQUEST_REPLAY,
              &ticket);
}

static enum progress serve_run(struct serving *request) {
    struct run *run = &request->session->run;
    if (!run->binding) {
        struct binding *binding = take_batch(request);
        bool is_bound = binding && binding_bind(binding, &request->session->ids,
                                                &(struct uopd_arguments){0}, request->error);
        if (is_bound) start_run(request, binding);
        object_release(binding);
        if (!is_bound) return FAILED;
    }
    return run_advance(run, request->error);
}

static enum progress take_replay(struct serving *request, struct callee *callee,
                                 struct binding **binding, struct uopd_arguments *arguments) {
    struct cursor *body = &request->body;
    struct wire_replay replay = {0};
    bool whole = cursor_read(body, &replay, sizeof replay);
    *arguments = (struct uopd_arguments){.input_count = replay.input_count,
                                         .variable_count = replay.variable_count};
    arguments->inputs = cursor_take(body, replay.input_count, sizeof *arguments->inputs);
    arguments->variables = cursor_take(body, replay.variable_count, sizeof *arguments->variables);
    if (!whole || !arguments->inputs || !arguments->variables)
        return fail(request->error, UOPD_INVALID,
                    "the request ends inside its inputs and variables");
    if ((uint32_t)replay.batch > WIRE_MAX_ID)
        return attachments_provide_entry(request, replay.batch, callee, binding);
    *binding = ids_find(&request->session->ids, ID_BATCH, replay.batch, request->error);
    return *binding != NULL;
}

static enum progress start_replay(struct serving *request) {
    struct session *session = request->session;
    struct uopd_arguments arguments;
    struct callee callee = {0};
    struct binding *binding = NULL;
    enum progress progress = take_replay(request, &callee, &binding, &arguments);
    if (progress != FINISHED) return progress;
    if (!binding_bind(binding, &session->ids, &arguments, request->error)) return FAILED;
    progress = attached_provide_room(&session->stream, callee, binding, request->error);
    if (progress != FINISHED) return progress;
    start_run(request, binding);
    rider_join(&session->rider, &session->run,
               ticket_of(request).timed ? (struct callee){0} : callee);
    return FINISHED;
}

static enum progress serve_replay(struct serving *request) {
    struct session *session = request->session;
    enum progress progress = session->run.binding ? FINISHED : start_replay(request);
    if (progress != FINISHED) return progress;
    progress = rider_run(&session->rider, &session->run, request->error);
    if (progress == BLOCKED) return BLOCKED;
    rider_leave(&session->rider);
    return session->rider.ride == RIDE_DONE ? request_done(request) : progress;
}

static enum progress start_loop(struct serving *request) {
    struct session *session = request->session;
    struct cursor *body = &request->body;
    struct loop_description loop = {0};
    struct binding *binding = NULL;
    bool whole = cursor_read(body, &loop.shape, sizeof loop.shape);
    if (!loop_check_shape(&loop.shape, request->error)) return FAILED;
    loop.outputs = cursor_take(body, loop.shape.output_count, sizeof *loop.outputs);
    loop.feeds = cursor_take(body, loop.shape.feed_count, 2 * sizeof *loop.feeds);
    loop.stops = cursor_take(body, loop.shape.stop_count, sizeof *loop.stops);
    if (!whole || !loop.outputs || !loop.feeds || !loop.stops)
        return fail(request->error, UOPD_INVALID,
                    "the request ends inside its outputs, feeds and stop values");
    enum progress progress = take_replay(request, &loop.callee, &binding, &loop.arguments);
    struct uopd_view views[2 * LOOP_MAX_COPIES]; /* the feeds follow the outputs */
    uint32_t view_count = loop.shape.output_count + 2 * loop.shape.feed_count;
    loop.outputs = memcpy(views, loop.outputs, view_count * sizeof *views);
    loop.feeds = views + loop.shape.output_count;
    if (progress == FINISHED) progress = attachments_provide_views(request, views, view_count);
    if (progress != FINISHED) return progress;
    loop.steps = cursor_take(body, loop.arguments.variable_count, sizeof *loop.steps);
    if (!loop.steps || body->size)
        return fail(request->error, UOPD_INVALID, "the request needs one step for each variable");
    if (session->cancel_seen) return *request->error = CANCELLED_BY_CLIENT, FAILED;
    return loop_start(&session->loop, &session->stream, &session->ids, binding, &loop,
                      request->error);
}

static enum progress serve_loop(struct serving *request) {
    struct session *session = request->session;
    enum progress progress = session->loop.stage == LOOP_IDLE ? start_loop(request) : FINISHED;
    if (progress != FINISHED) return progress;
    session->loop.paused = peer_is_backed_up(&session->peer);
    progress = loop_advance(&session->loop, request->error);
    return progress == FINISHED ? request_done(request) : progress;
}

/* ---- Traces ---- */

void request_stop_tracing(const struct session *session) {
    if (session->service->tracer != session) return;
    trace_stop(&session->service->engine.trace);
    session->service->tracer = NULL;
}

static bool start_tracing(struct serving *request) {
    const struct session *session = request->session;
    struct engine *engine = &session->service->engine;
    struct wire_trace wire = {UINT64_MAX};
    cursor_read(&request->body, &wire, sizeof wire);
    if (!trace_start(&engine->trace, wire.milliseconds, request->error)) return false;
    engine->traced = account_is_operator(session->account) ? NULL : &session->account->owner;
    session->service->tracer = session;
    return true;
}

static enum progress serve_trace(struct serving *request) {
    struct session *session = request->session;
    struct engine *engine = &session->service->engine;
    if (session->service->tracer != session && !start_tracing(request)) return FAILED;
    struct bytes text = {0};
    enum progress progress = BLOCKED;
    if (session->cancel_seen)
        progress = (*request->error = CANCELLED_BY_CLIENT, FAILED);
    else if (!peer_is_backed_up(&session->peer))
        progress = trace_advance(&engine->trace, engine->now, &text, request->error);
    if (text.size && progress != FAILED) {
        peer_send(&session->peer, REPLY_ROUND, session->serial, text.data, text.size);
        session->eager = true;
    }
    bytes_free(&text);
    if (progress != BLOCKED) request_stop_tracing(session);
    return progress == FINISHED ? request_done(request) : progress;
}

enum progress request_serve(struct serving *request) {
#define HANDLER(NAME, name) serve_##name,
    static enum progress (*const handlers[])(struct serving *) = {REQUESTS(HANDLER)};
    if (request->frame->type >= COUNT_OF(handlers))
        return fail(request->error, UOPD_INVALID, "unknown request %u", request->frame->type);
    return handlers[request->frame->type](request);
}

/* What each request does. protocol/wire/wire.h has their bodies. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/service.h"

/* A request being served. */
struct serving {
    struct session *session;
    const struct frame *frame;
    struct cursor body;
    struct error *error;
};

static bool take(struct serving *request, void *out, size_t size) {
    return cursor_read(&request->body, out, size) ||
           fail(request->error, UOPD_INVALID, "the request is cut short: it has %u bytes",
                request->frame->size);
}

static enum progress done(struct serving *request) {
    session_answer(request->session, request->frame, NULL, 0);
    return FINISHED;
}

/* The answer is the first thing sent, so the socket has room for it. */
static bool welcome(struct session *session, const struct frame *request, int descriptor) {
    struct {
        struct frame frame;
        struct uopd_device device;
    } answer = {{sizeof answer.device, REPLY_DONE, 0, request->serial},
                session->owner.device->info};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof descriptor)];
    } control = {{CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct msghdr message = {.msg_iov = &(struct iovec){&answer, sizeof answer}, .msg_iovlen = 1};
    if (descriptor >= 0) message.msg_control = &control, message.msg_controllen = sizeof control;
    return sendmsg(session->link.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof answer;
}

static enum progress serve_hello(struct serving *request) {
    struct session *session = request->session;
    struct wire_hello hello;
    if (!take(request, &hello, sizeof hello)) return FAILED;
    if (session->greeted || hello.magic != WIRE_MAGIC)
        return fail(request->error, UOPD_INVALID,
                    "this is a uopd socket, and a session starts with one hello");
    if (hello.version != WIRE_VERSION)
        return fail(request->error, UOPD_INVALID,
                    "the client speaks protocol %u and the daemon %d: %s", hello.version,
                    WIRE_VERSION,
                    hello.version > WIRE_VERSION ? "restart the daemon with the newer uopd"
                                                 : "upgrade the client");
    int descriptor = link_create_memory();
    bool mapped = descriptor >= 0 && link_map(&session->link, descriptor);
    session->greeted = (mapped && welcome(session, request->frame, descriptor)) ||
                       welcome(session, request->frame, -1);
    if (descriptor >= 0) close(descriptor);
    return session->greeted || fail(request->error, UOPD_DISCONNECTED, "cannot answer the hello");
}

static enum progress serve_share(struct serving *request) {
    struct session *session = request->session;
    if (!session->link.memory || session->link.shared || session->output.size)
        return fail(request->error, UOPD_INVALID,
                    "a share must follow the hello that offered memory");
    link_share(&session->link);
    session->input.size =
        session->input_start + frame_length(request->frame); /* the rest only wakes */
    return FINISHED;
}

static enum progress serve_status(struct serving *request) {
    return status_send(request->session, request->frame) || fail_memory(request->error);
}

static enum progress serve_synchronize(struct serving *request) {
    struct session *session = request->session;
    if (!session->queue || queue_is_empty(session->queue)) return done(request);
    if (!queue_reserve(session, 0)) return BLOCKED;
    queue_push(session, (struct operation){.request = *request->frame, .concludes = true});
    return FINISHED;
}

static enum progress serve_cancel(struct serving *request) {
    queue_cancel(request->session, &CANCELLED_BY_CLIENT);
    return done(request);
}

static enum progress serve_buffer_create(struct serving *request) {
    struct session *session = request->session;
    struct wire_object wire;
    struct object **slot;
    if (!take(request, &wire, sizeof wire) ||
        !(slot = owner_vacancy(&session->owner, OBJECT_BUFFER, wire.id, request->error)))
        return FAILED;
    if (!queue_reserve(session, COPY_CELLS)) return BLOCKED;
    struct buffer *buffer;
    enum progress progress = buffer_create(&session->owner, wire.size, &buffer, request->error);
    /* Buffers that the session has destroyed may still be waiting for the device. */
    if (progress == FAILED && !queue_is_empty(session->queue)) return BLOCKED;
    if (progress != FINISHED) return progress;
    *slot = &buffer->object;
    if (!buffer->block.zeroed) {
        channel_copy(&session->queue->channel, session->owner.device, buffer->block.address, 0,
                     buffer->size);
        queue_push(session, (struct operation){0});
    }
    return done(request);
}

/* The queue takes over the reference, since what is on the device may still use the object. */
static enum progress destroy(struct serving *request, enum object_kind kind) {
    struct session *session = request->session;
    struct wire_object wire;
    struct object **slot;
    if (!take(request, &wire, sizeof wire) ||
        !(slot = owner_slot(&session->owner, kind, wire.id, request->error)))
        return FAILED;
    if (!session->queue || queue_is_empty(session->queue))
        object_release(*slot);
    else if (queue_reserve(session, 0))
        queue_push(session, (struct operation){.object = *slot});
    else
        return BLOCKED;
    *slot = NULL;
    return done(request);
}

static enum progress serve_buffer_destroy(struct serving *request) {
    return destroy(request, OBJECT_BUFFER);
}

static enum progress serve_program_destroy(struct serving *request) {
    return destroy(request, OBJECT_PROGRAM);
}

static enum progress serve_batch_destroy(struct serving *request) {
    return destroy(request, OBJECT_BATCH);
}

static bool take_view(struct serving *request, uint64_t *address, uint32_t *size) {
    struct uopd_view view;
    const struct buffer *buffer;
    if (!take(request, &view, sizeof view) ||
        !(buffer = buffer_of_view(&request->session->owner, &view, request->error)))
        return false;
    *address = buffer->block.address + view.offset;
    *size = (uint32_t)view.size;
    return view.size <= WIRE_MAX_DATA ||
           fail(request->error, UOPD_LIMIT, "%lu bytes in one frame, but the limit is %d",
                view.size, WIRE_MAX_DATA);
}

static enum progress serve_write(struct serving *request) {
    uint64_t address;
    uint32_t size;
    if (!take_view(request, &address, &size)) return FAILED;
    if (request->body.size != size)
        return fail(request->error, UOPD_INVALID, "%zu bytes came for a view of %u",
                    request->body.size, size);
    return transfer_in(request->session, address, request->body.data, size, request->frame)
               ? FINISHED
               : BLOCKED;
}

static enum progress serve_read(struct serving *request) {
    uint64_t address;
    uint32_t size;
    if (!take_view(request, &address, &size)) return FAILED;
    return transfer_out(request->session, address, size, request->frame) ? FINISHED : BLOCKED;
}

static enum progress serve_program_create(struct serving *request) {
    struct owner *owner = &request->session->owner;
    struct wire_object wire;
    struct object **slot;
    if (!take(request, &wire, sizeof wire) ||
        !(slot = owner_vacancy(owner, OBJECT_PROGRAM, wire.id, request->error)))
        return FAILED;
    *slot = (struct object *)stored_program_create(owner, request->body, request->error);
    return *slot ? done(request) : FAILED;
}

static struct batch *take_batch(struct serving *request) {
    struct uopd_batch description;
    if (!batch_decode(request->body, &description, request->error)) return NULL;
    return batch_create(&request->session->owner, &description, request->error);
}

static enum progress serve_batch_create(struct serving *request) {
    struct wire_object wire;
    struct object **slot;
    if (!take(request, &wire, sizeof wire) ||
        !(slot = owner_vacancy(&request->session->owner, OBJECT_BATCH, wire.id, request->error)))
        return FAILED;
    *slot = (struct object *)take_batch(request);
    return *slot ? done(request) : FAILED;
}

static enum progress serve_run(struct serving *request) {
    struct session *session = request->session;
    if (!session->run.batch) {
        struct batch *batch = take_batch(request);
        if (batch && batch_bind(batch, &(struct uopd_arguments){0}, request->error))
            run_start(session, batch, request->frame, true);
        object_release((struct object *)batch);
    }
    return session->run.batch ? run_advance(session, request->error) : FAILED;
}

static enum progress serve_replay(struct serving *request) {
    struct session *session = request->session;
    if (!session->run.batch) {
        struct uopd_arguments arguments;
        struct batch *batch = replay_decode(session, &request->body, &arguments, request->error);
        if (!batch || !batch_bind(batch, &arguments, request->error)) return FAILED;
        run_start(session, batch, request->frame, true);
    }
    return run_advance(session, request->error);
}

static enum progress serve_loop(struct serving *request) {
    return loop_serve(request->session, request->frame, request->body, request->error);
}

static enum progress serve_trace(struct serving *request) {
    return trace_serve(request->session, request->frame, request->body, request->error);
}

enum progress request_serve(struct session *session, const struct frame *request,
                            struct cursor body, struct error *error) {
#define HANDLER(NAME, name) serve_##name,
    static enum progress (*const handlers[])(struct serving *) = {REQUESTS(HANDLER)};
    if (request->type >= COUNT_OF(handlers))
        return fail(error, UOPD_INVALID, "unknown request %u: restart the daemon with a newer uopd",
                    request->type);
    return handlers[request->type](&(struct serving){session, request, body, error});
}

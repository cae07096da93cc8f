#include "daemon/exec/stream.h"

#include <string.h>

#include "daemon/worker/cost.h"
#include "protocol/base/clock.h"

enum { AT_ONCE = 4 }; /* operations after one reserve */
enum { LONG_WRITE = STAGING_BYTES / 4 };
#define LOAN (5 * MILLISECOND) /* of a queue, while other streams wait for one */
#define LATELY (100 * MILLISECOND)

void stream_open(struct stream *stream, struct engine *engine, struct owner *owner) {
    *stream = (struct stream){.engine = engine, .owner = owner, .id = ++engine->streams};
}

static void note_activity(const struct stream *stream) {
    struct engine *engine = stream->engine;
    if (engine->latest[0].stream != stream->id) engine->latest[1] = engine->latest[0];
    engine->latest[0].stream = stream->id;
    engine->latest[0].at = engine->now;
}

bool stream_is_traced(const struct stream *stream) {
    const struct engine *engine = stream->engine;
    return engine->trace.stage == TRACE_RECORDING &&
           (!engine->traced || engine->traced == owner_root(stream->owner));
}

bool stream_has_company(const struct stream *stream) {
    const struct engine *engine = stream->engine;
    unsigned other = engine->latest[0].stream == stream->id;
    return engine->busy.count > (stream->queue != NULL) ||
           (engine->latest[other].stream && engine->latest[other].at + LATELY > engine->now);
}

/* ---- Borrowing a queue ---- */

static bool borrow(struct stream *stream) {
    struct engine *engine = stream->engine;
    stream->wants_queue = true;
    if (!stream->node.list) list_append(&engine->waiting, &stream->node);
    if (!lending_is_next(stream)) return false;
    stream->is_guest = !lending_is_within_share(stream);
    struct queue *queue = engine->queues;
    while (queue->lent) queue++;
    queue->lent = true;
    queue->lent_at = engine->now;
    queue->local_bytes = 0;
    queue->channel.turn_ns = cost_of_turn(&engine->device.target, stream->owner->limits->priority);
    stream->queue = queue;
    list_append(&engine->busy, &stream->node);
    return true;
}

bool stream_reserve(struct stream *stream, uint32_t cells) {
    struct engine *engine = stream->engine;
    if (!stream->queue && !borrow(stream)) return false;
    struct queue *queue = stream->queue;
    uint64_t limit = stream->owner->limits->queued;
    if (!limit || limit > QUEUE_OPERATIONS - AT_ONCE) limit = QUEUE_OPERATIONS - AT_ONCE;
    if (queue->channel.cancelled || queue->tail - queue->head >= limit ||
        (engine->waiting.first && engine->now > queue->lent_at + LOAN))
        return false;
    if (channel_room(&queue->channel) >= cells + AT_ONCE * COMPLETION_CELLS) return true;
    engine->starved = true; /* room comes only while the worker runs */
    return false;
}

bool stream_reserve_local(struct stream *stream, uint32_t bytes) {
    if (bytes <= stream->queue->local_bytes) return true;
    if (!resident_claim_local(&stream->engine->resident, bytes)) {
        stream->engine->starved = true;
        return false;
    }
    stream->queue->local_bytes = bytes;
    return true;
}

static void hand_back(struct stream *stream) {
    channel_reset(&stream->queue->channel);
    object_release(stream->scratch);
    stream->scratch = NULL;
    stream->device_ns += stream->engine->now - stream->queue->lent_at;
    stream->queue->lent = false;
    stream->queue = NULL;
    stream->is_guest = stream->is_preempted = false;
}

void stream_flush(struct stream *stream) {
    struct queue *queue = stream->queue;
    if (queue) {
        queue_complete(queue);
        channel_ring(&queue->channel);
        if (queue_is_empty(queue) && !stream->keeps_queue) hand_back(stream);
    }
    if (queue ? !stream->queue : !stream->wants_queue) list_remove(&stream->node);
    stream->wants_queue = false;
}

/* ---- Ends ---- */

static void fail_all(struct stream *stream, const struct error *why) {
    stream->failures++;
    stream->failure = *why;
    if (stream->queue) queue_fail(stream->queue, why);
}

static void stop_programs(struct stream *stream) {
    stream->queue->channel.cancelled = true;
    stream->queue->cancelled_at = stream->engine->now;
    channel_ring(&stream->queue->channel);
}

void stream_preempt(struct stream *stream) {
    stream->is_preempted = true;
    stream->preemptions++;
    stop_programs(stream);
}

void stream_cancel(struct stream *stream, const struct error *why) {
    struct queue *queue = stream->queue;
    stream->cancels++;
    if (queue && queue->channel.cancelled && !stream->is_preempted) {
        stream->failures++; /* for the reason that it already has */
        return;
    }
    fail_all(stream, why);
    stream->is_preempted = false;
    if (queue) stop_programs(stream);
}

static void tell(struct stream *stream, const struct operation *operation, uint64_t time) {
    struct queue *queue = stream->queue;
    uint64_t took = time - stream->timed_from;
    struct cursor result = {queue->channel.memory->staging + operation->offset, operation->size};
    if (operation->ticket.timed && operation->plan)
        result = (struct cursor){(const char *)&took, sizeof took};
    if (!operation->failed) {
        if (operation->ticket.awaited) stream->on_end(stream, operation->ticket, NULL, result);
    } else if (operation->ticket.awaited || (operation->end_step && !queue->failure_told)) {
        stream->on_end(stream, operation->ticket, &queue->failure, (struct cursor){0});
        queue->failure_told = true;
    }
}

static void retire(struct stream *stream, const struct operation *operation, uint64_t time) {
    struct queue *queue = stream->queue;
    if (operation->on_done && !operation->failed)
        operation->on_done(operation->context, operation, time);
    if (operation->concludes) tell(stream, operation, time);
    if (operation->concludes || !operation->end_step) queue->head_since = stream->engine->now;
    queue->channel.unstaged = operation->staged;
    queue->last_time = time;
    object_release(operation->plan);
    object_release(operation->object);
}

bool stream_retire(struct stream *stream) {
    struct queue *queue = stream->queue;
    uint64_t before = stream->retired;
    while (!stream_is_drained(stream)) {
        struct operation *operation = queue_at(queue, queue->head);
        uint64_t time = channel_completion(&queue->channel, operation->completion);
        if (!time) break;
        /* A later fault may have overwritten an earlier, so nothing not yet told is trusted. */
        uint64_t fault = channel_take_fault(&queue->channel);
        if (fault && !stream->is_preempted) { /* a run that is half skipped may fault in vain */
            struct error error;
            queue_describe_fault(queue, fault, &error);
            fail_all(stream, &error);
        }
        retire(stream, operation, time);
        queue->head++;
        stream->retired++;
    }
    if (stream->retired != before) note_activity(stream);
    return stream->retired != before;
}

/* ---- Requests ---- */

bool stream_write(struct stream *stream, uint64_t address, const void *data, uint32_t size,
                  const struct ticket *ticket) {
    uint32_t offset;
    if (!stream_reserve(stream, WRITE_CELLS) ||
        !channel_stage(&stream->queue->channel, size, &offset))
        return false;
    struct channel *channel = &stream->queue->channel;
    if (!channel_write(channel, address, data, size)) {
        memcpy(channel->memory->staging + offset, data, size);
        channel_copy(channel, &stream->engine->device, address, staging_address(channel, offset),
                     size);
    }
    stream_push(stream, (struct operation){.ticket = ticket ? *ticket : (struct ticket){0},
                                           .concludes = ticket != NULL});
    if (size >= LONG_WRITE) { /* more is coming: let the device start on this meanwhile */
        queue_complete(stream->queue);
        channel_ring(channel);
    }
    return true;
}

bool stream_read(struct stream *stream, uint64_t address, uint32_t size, struct ticket ticket) {
    uint32_t offset;
    if (!stream_reserve(stream, COPY_CELLS) ||
        !channel_stage(&stream->queue->channel, size, &offset))
        return false;
    struct channel *channel = &stream->queue->channel;
    channel_copy(channel, &stream->engine->device, staging_address(channel, offset), address, size);
    stream_push(stream, (struct operation){
                            .ticket = ticket, .concludes = true, .offset = offset, .size = size});
    return true;
}

bool stream_synchronize(struct stream *stream, struct ticket ticket) {
    if (stream_is_drained(stream)) {
        if (ticket.awaited) stream->on_end(stream, ticket, NULL, (struct cursor){0});
        return true;
    }
    if (!stream_reserve(stream, 0)) return false;
    stream_push(stream, (struct operation){.ticket = ticket, .concludes = true});
    return true;
}

void stream_push_copy(struct stream *stream, struct copy copy) {
    channel_copy(&stream->queue->channel, &stream->engine->device, copy.target, copy.source,
                 copy.size);
    stream_push(stream, (struct operation){0});
}

/* Leaves room for one copy. */
static enum progress take_buffer(struct stream *stream, uint64_t size, uint64_t tenant,
                                 struct buffer **buffer, struct error *error) {
    if (!stream_reserve(stream, COPY_CELLS)) return BLOCKED;
    enum progress progress = buffer_create(stream->owner, size, tenant, buffer, error);
    /* Buffers that were released may still be waiting for the device. */
    return progress == FAILED && !stream_is_drained(stream) ? BLOCKED : progress;
}

enum progress stream_clone_buffer(struct stream *stream, const struct buffer *original,
                                  struct buffer **buffer, struct error *error) {
    enum progress progress = take_buffer(stream, original->size, 0, buffer, error);
    if (progress == FINISHED)
        stream_push_copy(stream, (struct copy){(*buffer)->block.address, original->block.address,
                                               original->size});
    return progress;
}

enum progress stream_create_buffer(struct stream *stream, uint64_t size, uint64_t tenant,
                                   struct buffer **buffer, struct error *error) {
    enum progress progress = take_buffer(stream, size, tenant, buffer, error);
    if (progress != FINISHED) return progress;
    /* A tenant may come back to the block for more of it than it asks for now. */
    const struct block *block = &(*buffer)->block;
    if (!block->clean)
        stream_push_copy(stream, (struct copy){block->address, 0, tenant ? block->size : size});
    return FINISHED;
}

bool stream_release(struct stream *stream, void *object) {
    if (!object || stream_is_drained(stream))
        object_release(object);
    else if (stream_reserve(stream, 0))
        stream_push(stream, (struct operation){.object = object});
    else
        return false;
    return true;
}

#include "daemon/exec/loop.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/base/clock.h"

/* After a cancel, so that state is left as a round leaves it. */
#define LAST_ROUND (250 * MILLISECOND)

static bool locate(const struct loop *loop, const struct uopd_view *view, enum use use,
                   uint64_t *address, struct error *error) {
    const struct buffer *buffer = buffer_of_view(loop->ids, view, use, error);
    if (buffer) *address = buffer->block.address + view->offset;
    return buffer;
}

static bool read_outputs(struct loop *loop, const struct uopd_view *views, struct error *error) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < loop->shape.output_count; i++) {
        loop->outputs[i] = (struct copy){.target = total, .size = views[i].size};
        if (!locate(loop, &views[i], USE_READ, &loop->outputs[i].source, error))
            return fail_at(error, "output %u", i);
        total += views[i].size;
    }
    if (total > WIRE_MAX_DATA)
        return fail(error, UOPD_LIMIT, "a round gives %lu bytes, but the limit is %d", total,
                    WIRE_MAX_DATA);
    loop->output_size = (uint32_t)total;
    return !loop->shape.stop_count ||
           (loop->shape.stop_size <= sizeof(uint64_t) &&
            (uint64_t)loop->shape.stop_offset + loop->shape.stop_size <= total) ||
           fail(error, UOPD_INVALID, "the stop value must be at most 8 bytes within the outputs");
}

/* Whether copying the feeds in turn would differ from copying them all at once. */
static bool feeds_interfere(const struct loop *loop) {
    const struct copy *end = loop->feeds + loop->shape.feed_count;
    for (const struct copy *feed = loop->feeds; feed < end; feed++)
        for (const struct copy *later = feed; later < end; later++)
            if (feed->target < later->source + later->size &&
                later->source < feed->target + feed->size &&
                (later != feed || feed->target != feed->source))
                return true;
    return false;
}

static bool read_feeds(struct loop *loop, const struct uopd_view *views, struct error *error) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < loop->shape.feed_count; i++) {
        const struct uopd_view *target = &views[2UL * i], *source = target + 1;
        struct copy *feed = &loop->feeds[i];
        if (!locate(loop, target, USE_WRITE, &feed->target, error) ||
            !locate(loop, source, USE_READ, &feed->source, error))
            return fail_at(error, "feed %u", i);
        if (target->size != source->size)
            return fail(error, UOPD_INVALID, "feed %u: its views must be of one size", i);
        feed->size = source->size;
        total += ROUND_UP(feed->size, sizeof(struct cell));
    }
    loop->saved_size = feeds_interfere(loop) ? total : 0;
    return true;
}

static void *keep(char **end, const void *array, size_t size) {
    *end += size;
    return size ? memcpy(*end - size, array, size) : *end;
}

static bool copy_arrays(struct loop *loop, const struct loop_description *description) {
    const struct uopd_arguments *arguments = &description->arguments;
    size_t copies = (size_t)loop->shape.output_count + loop->shape.feed_count;
    size_t stops = loop->shape.stop_count * sizeof *loop->stops;
    size_t inputs = arguments->input_count * sizeof *arguments->inputs;
    size_t variables = arguments->variable_count * sizeof *loop->variables;
    loop->outputs = malloc(copies * sizeof(struct copy) + stops + inputs + 2 * variables + 1);
    if (!loop->outputs) return false;
    loop->feeds = loop->outputs + loop->shape.output_count;
    char *end = (char *)(loop->outputs + copies);
    loop->stops = keep(&end, description->stops, stops);
    loop->steps = keep(&end, description->steps, variables);
    loop->arguments = *arguments;
    loop->arguments.variables = loop->variables = keep(&end, arguments->variables, variables);
    loop->arguments.inputs = keep(&end, arguments->inputs, inputs);
    return true;
}

static void close_loop(struct loop *loop) {
    free(loop->outputs);
    rider_leave(&loop->rider);
    object_release(loop->saved);
    object_release(loop->binding);
    *loop = (struct loop){.on_round = loop->on_round};
}

bool loop_check_shape(const struct wire_loop *shape, struct error *error) {
    return ((uint64_t)shape->output_count + shape->feed_count <= LOOP_MAX_COPIES &&
            shape->stop_count <= LOOP_MAX_STOPS) ||
           fail(error, UOPD_LIMIT, "a loop has at most %d outputs and feeds, and %d stop values",
                LOOP_MAX_COPIES, LOOP_MAX_STOPS);
}

bool loop_start(struct loop *loop, struct stream *stream, const struct ids *ids,
                struct binding *binding, const struct loop_description *description,
                struct error *error) {
    const struct wire_loop *shape = &description->shape;
    if (!loop_check_shape(shape, error)) return false;
    loop->stage = LOOP_OPENING;
    loop->stream = stream, loop->ids = ids, loop->shape = *shape;
    loop->binding = object_hold(binding);
    loop->callee = description->callee;
    loop->rider.returns = true;
    loop->failures = stream->failures;
    bool ok = (copy_arrays(loop, description) || fail_memory(error)) &&
              read_outputs(loop, description->outputs, error) &&
              read_feeds(loop, description->feeds, error);
    if (!ok) close_loop(loop);
    return ok;
}

static void on_round_done(void *context, const struct operation *operation, uint64_t time) {
    (void)time;
    struct loop *loop = context;
    const char *outputs = loop->stream->queue->channel.memory->staging + operation->offset;
    loop->on_round(loop, (struct cursor){outputs, operation->size});
    for (uint32_t i = 0; i < loop->shape.stop_count; i++)
        loop->stopped |=
            memcmp(outputs + loop->shape.stop_offset, &loop->stops[i], loop->shape.stop_size) == 0;
    loop->delivered = true;
}

/* Copies each feed to its target, or if `saving` to the place where it waits for that. */
static void append_feeds(const struct loop *loop, bool saving) {
    uint64_t saved = loop->saved ? loop->saved->block.address : 0;
    for (const struct copy *feed = loop->feeds; feed < loop->feeds + loop->shape.feed_count;
         feed++) {
        uint64_t target = saving ? saved : feed->target;
        uint64_t source = loop->saved && !saving ? saved : feed->source;
        if (target != source)
            channel_copy(&loop->stream->queue->channel, &loop->stream->engine->device, target,
                         source, feed->size);
        saved += ROUND_UP(feed->size, sizeof(struct cell));
    }
}

static bool save_feeds(const struct loop *loop) {
    if (!stream_reserve(loop->stream, loop->shape.feed_count * COPY_CELLS)) return false;
    append_feeds(loop, true);
    stream_push(loop->stream, (struct operation){0});
    return true;
}

static bool collect(struct loop *loop) {
    struct stream *stream = loop->stream;
    struct operation operation = {
        .on_done = on_round_done, .context = loop, .size = loop->output_size};
    if (!stream_reserve(stream, (loop->shape.output_count + loop->shape.feed_count) * COPY_CELLS) ||
        !channel_stage(&stream->queue->channel, operation.size, &operation.offset))
        return false;
    struct channel *channel = &stream->queue->channel;
    for (const struct copy *output = loop->outputs; output < loop->feeds; output++)
        channel_copy(channel, &stream->engine->device,
                     staging_address(channel, operation.offset) + output->target, output->source,
                     output->size);
    append_feeds(loop, false);
    stream_push(stream, operation);
    return true;
}

static enum progress start_round(struct loop *loop, struct error *error) {
    if (loop->paused) return rider_leave(&loop->rider), BLOCKED;
    return binding_bind(loop->binding, loop->ids, &loop->arguments, error) ||
           fail_at(error, "round %lu", loop->rounds_done);
}

/* Others wait for a loop that is between rounds, but would leave without one that is not ready. */
static enum progress join(struct loop *loop, struct error *error) {
    enum progress progress =
        attached_provide_room(loop->stream, loop->callee, loop->binding, error);
    if (progress == FAILED) return fail_at(error, "round %lu", loop->rounds_done);
    if (progress == BLOCKED || (loop->rider.gathering && !stream_is_drained(loop->stream)))
        return BLOCKED;
    run_start(&loop->run, loop->stream, loop->binding, true, NULL);
    rider_join(&loop->rider, &loop->run, loop->callee);
    return FINISHED;
}

static void end_round(struct loop *loop) {
    for (uint32_t i = 0; i < loop->arguments.variable_count; i++)
        loop->variables[i] = (int64_t)((uint64_t)loop->variables[i] + (uint64_t)loop->steps[i]);
    loop->rounds_done++;
    loop->delivered = false;
}

/* Does the work of one stage. */
static enum progress advance_stage(struct loop *loop, struct error *error) {
    switch (loop->stage) {
    case LOOP_OPENING:
        if (!loop->saved_size) return FINISHED;
        /* It need not be clean, since each round writes all that it reads. */
        return buffer_create(loop->stream->owner, loop->saved_size, 0, &loop->saved, error);
    case LOOP_STARTING: return start_round(loop, error);
    case LOOP_JOINING: return join(loop, error);
    case LOOP_RUNNING: return rider_run(&loop->rider, &loop->run, error);
    case LOOP_SAVING: return !loop->saved || save_feeds(loop) ? FINISHED : BLOCKED;
    case LOOP_COLLECTING: return collect(loop) ? FINISHED : BLOCKED;
    default: return loop->delivered ? (end_round(loop), FINISHED) : BLOCKED;
    }
}

/* It does one round before it yields, so that its client always gets on. */
static bool is_over(const struct loop *loop) {
    return loop->stopped || loop->rounds_done == loop->shape.rounds || loop->cancelled_at ||
           (loop->yields && loop->rounds_done);
}

static enum progress advance(struct loop *loop, struct error *error) {
    struct stream *stream = loop->stream;
    if (loop->cancelled_at && stream->engine->now > loop->cancelled_at + LAST_ROUND)
        stream_cancel(stream, &CANCELLED_BY_CLIENT);
    for (;;) {
        if (stream->failures != loop->failures && loop->stage != LOOP_RUNNING) {
            *error = stream->failure; /* after its operations, which call back into the loop */
            return stream_is_drained(stream) ? FAILED : BLOCKED;
        }
        if (loop->stage == LOOP_STARTING && is_over(loop)) return FINISHED;
        enum progress progress = advance_stage(loop, error);
        if (progress != FINISHED) return progress;
        loop->stage = loop->stage == LOOP_AWAITING ? LOOP_STARTING : loop->stage + 1;
    }
}

enum progress loop_advance(struct loop *loop, struct error *error) {
    enum progress progress = advance(loop, error);
    if (progress != BLOCKED) close_loop(loop);
    return progress;
}

#include "daemon/loop.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/service.h"

enum { MAX_COPIES = 1024, MAX_STOPS = 1024 };
#define LAST_ROUND                                                                                 \
    (250 * MILLISECOND) /* after a cancel, so that state is left as a round leaves it */

struct batch *replay_decode(struct session *session, struct cursor *body,
                            struct uopd_arguments *arguments, struct error *error) {
    struct wire_replay replay = {0};
    bool whole = cursor_read(body, &replay, sizeof replay);
    *arguments = (struct uopd_arguments){.input_count = replay.input_count,
                                         .variable_count = replay.variable_count};
    arguments->inputs = cursor_take(body, replay.input_count, sizeof *arguments->inputs);
    arguments->variables = cursor_take(body, replay.variable_count, sizeof *arguments->variables);
    if (!whole || !arguments->inputs || !arguments->variables)
        return error_set(error, UOPD_INVALID, "the request ends inside its inputs and variables"),
               NULL;
    struct object **slot = owner_slot(&session->owner, OBJECT_BATCH, replay.batch, error);
    return slot ? (struct batch *)*slot : NULL;
}

/* The view was checked, and the session cannot destroy a buffer while its loop runs. */
static uint64_t address_of(const struct session *session, const struct uopd_view *view) {
    struct error unused;
    return buffer_of_view(&session->owner, view, &unused)->block.address + view->offset;
}

static bool check_views(struct session *session, struct error *error) {
    struct loop *loop = &session->loop;
    uint64_t total = 0;
    for (uint32_t i = 0; i < loop->shape.output_count; i++) {
        if (!buffer_of_view(&session->owner, &loop->outputs[i], error))
            return fail_at(error, "output %u", i);
        total += loop->outputs[i].size;
    }
    if (total > WIRE_MAX_DATA)
        return fail(error, UOPD_LIMIT, "a round gives %lu bytes, but the limit is %d", total,
                    WIRE_MAX_DATA);
    loop->output_size = (uint32_t)total;
    for (uint32_t i = 0; i < loop->shape.feed_count; i++) {
        const struct uopd_view *target = &loop->feeds[2UL * i], *source = target + 1;
        if (!buffer_of_view(&session->owner, target, error) ||
            !buffer_of_view(&session->owner, source, error))
            return fail_at(error, "feed %u", i);
        uint64_t distance =
            MAX(target->offset, source->offset) - MIN(target->offset, source->offset);
        if (target->size != source->size ||
            (target->buffer == source->buffer && distance && distance < source->size))
            return fail(error, UOPD_INVALID,
                        "feed %u: its views must be of one size, and not overlap", i);
    }
    return !loop->shape.stop_count ||
           (loop->shape.stop_size <= sizeof(uint64_t) &&
            (uint64_t)loop->shape.stop_offset + loop->shape.stop_size <= total) ||
           fail(error, UOPD_INVALID, "the stop value must be at most 8 bytes within the outputs");
}

static bool open_loop(struct session *session, const struct frame *request, struct cursor body,
                      struct error *error) {
    struct loop *loop = &session->loop;
    *loop =
        (struct loop){.stage = LOOP_STARTING, .request = *request, .body = malloc(body.size + 1)};
    if (!loop->body) return fail_memory(error);
    body.data = memcpy(loop->body, body.data, body.size);
    bool whole = cursor_read(&body, &loop->shape, sizeof loop->shape);
    if ((uint64_t)loop->shape.output_count + loop->shape.feed_count > MAX_COPIES ||
        loop->shape.stop_count > MAX_STOPS)
        return fail(error, UOPD_LIMIT,
                    "a loop has at most %d outputs and feeds, and %d stop values", MAX_COPIES,
                    MAX_STOPS);
    loop->outputs = cursor_take(&body, loop->shape.output_count, sizeof *loop->outputs);
    loop->feeds = cursor_take(&body, loop->shape.feed_count, 2 * sizeof *loop->feeds);
    loop->stops = cursor_take(&body, loop->shape.stop_count, sizeof *loop->stops);
    if (!whole || !loop->outputs || !loop->feeds || !loop->stops)
        return fail(error, UOPD_INVALID,
                    "the request ends inside its outputs, feeds and stop values");
    if (!(loop->batch = replay_decode(session, &body, &loop->arguments, error))) return false;
    loop->variables = (int64_t *)loop->arguments.variables;
    loop->steps = cursor_take(&body, loop->arguments.variable_count, sizeof *loop->steps);
    if (!loop->steps || body.size)
        return fail(error, UOPD_INVALID, "the request needs one step for each variable");
    return check_views(session, error);
}

static void on_round_done(struct session *session, const struct operation *operation,
                          uint64_t time) {
    (void)time;
    struct loop *loop = &session->loop;
    const char *outputs = session->queue->channel.memory->staging + operation->offset;
    session_send(session, REPLY_ROUND, operation->request.serial, outputs, operation->size);
    for (uint32_t i = 0; i < loop->shape.stop_count; i++)
        loop->stopped |=
            memcmp(outputs + loop->shape.stop_offset, &loop->stops[i], loop->shape.stop_size) == 0;
    loop->delivered = true;
}

static bool collect(struct session *session) {
    struct loop *loop = &session->loop;
    struct operation operation = {
        .request = loop->request, .on_done = on_round_done, .size = loop->output_size};
    if (!queue_reserve(session, (loop->shape.output_count + loop->shape.feed_count) * COPY_CELLS) ||
        !channel_stage(&session->queue->channel, operation.size, &operation.offset))
        return false;
    struct channel *channel = &session->queue->channel;
    uint64_t staged = staging_address(channel, operation.offset);
    for (const struct uopd_view *view = loop->outputs;
         view < loop->outputs + loop->shape.output_count; view++) {
        channel_copy(channel, session->owner.device, staged, address_of(session, view), view->size);
        staged += view->size;
    }
    for (const struct uopd_view *feed = loop->feeds;
         feed < loop->feeds + 2UL * loop->shape.feed_count; feed += 2) {
        uint64_t target = address_of(session, &feed[0]), source = address_of(session, &feed[1]);
        if (target != source)
            channel_copy(channel, session->owner.device, target, source, feed->size);
    }
    queue_push(session, operation);
    return true;
}

static enum progress advance(struct session *session, struct error *error) {
    struct loop *loop = &session->loop;
    if (loop->cancelled_at && session->service->now > loop->cancelled_at + LAST_ROUND)
        queue_cancel(session, &CANCELLED_BY_CLIENT);
    if (loop->failure.status != UOPD_OK && loop->stage != LOOP_RUNNING) {
        *error = loop->failure; /* after its operations, which call back into the loop */
        return session->queue && !queue_is_empty(session->queue) ? BLOCKED : FAILED;
    }
    if (loop->stage == LOOP_AWAITING) {
        if (!loop->delivered) return BLOCKED;
        for (uint32_t i = 0; i < loop->arguments.variable_count; i++)
            loop->variables[i] = (int64_t)((uint64_t)loop->variables[i] + (uint64_t)loop->steps[i]);
        loop->rounds_done++;
        loop->stage = LOOP_STARTING;
    }
    if (loop->stage == LOOP_STARTING) {
        if (loop->stopped || loop->rounds_done == loop->shape.rounds) return FINISHED;
        if (loop->cancelled_at) return *error = CANCELLED_BY_CLIENT, FAILED;
        if (session_is_backed_up(session)) return BLOCKED;
        if (!batch_bind(loop->batch, &loop->arguments, error))
            return fail_at(error, "round %lu", loop->rounds_done);
        run_start(session, loop->batch, &loop->request, false);
        loop->stage = LOOP_RUNNING;
    }
    if (loop->stage == LOOP_RUNNING) {
        enum progress progress = run_advance(session, error);
        if (progress != FINISHED) return progress;
        loop->stage = LOOP_COLLECTING;
    }
    if (collect(session)) loop->stage = LOOP_AWAITING, loop->delivered = false;
    return BLOCKED;
}

enum progress loop_serve(struct session *session, const struct frame *request, struct cursor body,
                         struct error *error) {
    struct loop *loop = &session->loop;
    bool open = loop->stage != LOOP_IDLE || open_loop(session, request, body, error);
    enum progress progress = open ? advance(session, error) : FAILED;
    if (progress == FINISHED) session_answer(session, request, NULL, 0);
    if (progress != BLOCKED) loop_close(loop);
    return progress;
}

void loop_abort(struct loop *loop, const struct error *why) {
    if (loop->stage != LOOP_IDLE && loop->failure.status == UOPD_OK) loop->failure = *why;
}

void loop_close(struct loop *loop) {
    free(loop->body);
    loop->body = NULL;
    loop->stage = LOOP_IDLE;
}

#include "daemon/exec/run.h"

#include "protocol/base/clock.h"

enum { RING_EVERY = 16 }; /* items, so that the worker is busy while the rest are written */
enum { LONE_CHUNKS = 4 };
enum { PATIENT_RUNS = 2 }; /* a binding that runs more often is worth waiting for */
#define LONG_SEGMENT (1.0 * MILLISECOND)

void run_start(struct run *run, struct stream *stream, struct binding *binding, bool stored,
               const struct ticket *ticket) {
    run->binding = object_hold(binding);
    run->stream = stream;
    run->ticket = ticket ? *ticket : (struct ticket){0};
    run->concludes = ticket != NULL;
    run->demand = ++binding->runs > PATIENT_RUNS || run->ticket.timed ? DEMAND_NOW
                  : stored                                            ? DEMAND_SOON
                                                                      : DEMAND_IF_HOT;
    if (binding->tally) ++*binding->tally;
    run->preparation = (struct preparation){0};
    run->stage = RUN_PREPARING;
    run->alone = !stream_has_company(stream);
    run->cancels = stream->cancels;
    run->next = 0;
}

/* Runs on one stream follow each other, so they can all have the same. */
static enum progress borrow_scratch(struct run *run, struct error *error) {
    struct stream *stream = run->stream;
    uint64_t size = run->binding->batch->scratch_size;
    if (!size) return FINISHED;
    if (!stream->scratch || stream->scratch->size < size) {
        if (!stream_release(stream, stream->scratch)) return BLOCKED;
        stream->scratch = NULL;
        enum progress progress =
            stream_create_buffer(stream, size, stream->id, &stream->scratch, error);
        if (progress == FAILED) return fail_at(error, "scratch");
        if (progress == BLOCKED) return BLOCKED;
    }
    run->scratch = object_hold(stream->scratch);
    binding_lend_scratch(run->binding, run->scratch->block.address);
    return FINISHED;
}

static void count_item(struct engine *engine, const struct step *step, struct kernel *kernel) {
    struct stored_program *program = step->call->program;
    if (kernel) {
        kernel->used_at = engine->now;
        engine->items.compiled++;
    } else if (program) {
        program->runs++;
        program->interpreted_ns += (uint64_t)MIN(step->ns[TIER_INTERPRETED], SECOND);
        engine->items.interpreted++;
    }
}

/* Returns about how many nanoseconds the step will take. */
static float append_step(struct run *run, const struct step *step, uint32_t segment_start) {
    struct stream *stream = run->stream;
    struct channel *channel = &stream->queue->channel;
    struct kernel *kernel = ready_kernel(run->binding, step->call);
    struct cell cells[WINDOW_CELLS];
    struct item *item = (struct item *)cells;
    item_of_step(run->binding, step, kernel, item);
    item_add_prefetches(run->binding, step, item);
    if (step->last_needed <= segment_start) {
        channel_join(channel, item);
    } else if (step->wait.last > segment_start) { /* else it follows a step that joined */
        const struct step *awaited = &binding_plan(run->binding)->steps[step->wait.last - 1];
        channel_await(channel, item, channel->tail - step->offset + awaited->offset);
    }
    if (run->alone && item->chunk < item->share) { /* no one is waiting for a turn */
        item->chunk = (uint32_t)MIN((uint64_t)item->chunk * LONE_CHUNKS, item->share);
        item->chunk_ns = (uint32_t)MIN((uint64_t)item->chunk_ns * LONE_CHUNKS, SECOND);
    }
    if (stream_is_traced(stream) && step->call->program)
        trace_note(&stream->engine->trace, &step->call->program->verified, item);
    channel_append(channel, item);
    count_item(stream->engine, step, kernel);
    return step->ns[kernel ? TIER_COMPILED : TIER_INTERPRETED];
}

static void on_trial_done(void *queue, const struct operation *operation, uint64_t time) {
    uint64_t start = ((const struct queue *)queue)->last_time;
    if (time > start) native_note_trial(operation->trial, time - start, operation->trial_blocks);
}

/* Records steps [first, run->next) as one operation. */
static void push_segment(struct run *run, uint32_t first, uint32_t position, enum course course) {
    struct binding *binding = run->binding;
    struct operation operation = {
        .ticket = run->ticket,
        .concludes = run->concludes && !run->tentative && run->next == binding->batch->call_count,
        .object = object_hold(binding),
        .plan = object_hold(binding_plan(binding)),
        .first_step = first,
        .end_step = run->next,
        .position = position,
    };
    if (course == COURSE_TRIAL) {
        const struct call *call = operation.plan->steps[first].call;
        operation.on_done = on_trial_done;
        operation.context = run->stream->queue;
        operation.trial = native_record(ready_kernel(binding, call), binding, call);
        operation.trial_blocks = binding_shape(binding, call)->grid.blocks;
    }
    stream_push(run->stream, operation);
}

static void on_timing_start(void *stream, const struct operation *operation, uint64_t time) {
    (void)operation;
    ((struct stream *)stream)->timed_from = time;
}

/* Gets the device's time at this point in the queue. */
static void push_timestamp(struct stream *stream, bool starts_timing) {
    stream_push(stream, (struct operation){.on_done = starts_timing ? on_timing_start : NULL,
                                           .context = stream});
    queue_complete(stream->queue);
}

/* A native launch cannot be stopped, and a run that is stopped would spoil a trial. */
static enum course course_of(const struct run *run, const struct step *step) {
    return run->tentative ? COURSE_RESIDENT : native_course(run->stream, run->binding, step);
}

static bool reserve_local(const struct run *run, const struct step *step) {
    const struct kernel *kernel = ready_kernel(run->binding, step->call);
    return !kernel || stream_reserve_local(run->stream, kernel->local_bytes);
}

static void append_segment(struct run *run, enum course course) {
    struct stream *stream = run->stream;
    const struct plan *plan = binding_plan(run->binding);
    struct channel *channel = &stream->queue->channel;
    if (course == COURSE_TRIAL) push_timestamp(stream, false);
    channel_begin(channel, plan->end_place);
    uint32_t first = run->next, position = channel->tail, room = channel_room(channel);
    float ns = 0;
    do {
        ns += append_step(run, &plan->steps[run->next++], first);
        if ((run->next - first) % RING_EVERY == 0) channel_ring(channel);
    } while (course == COURSE_RESIDENT && run->next < plan->batch->call_count &&
             channel->tail - position + plan->steps[run->next].cells <= room &&
             course_of(run, &plan->steps[run->next]) == COURSE_RESIDENT &&
             reserve_local(run, &plan->steps[run->next]));
    push_segment(run, first, position, course);
    /* A long one gets a completion of its own, so that the time limit is counted from its start. */
    if (course == COURSE_TRIAL || ns > LONG_SEGMENT) queue_complete(stream->queue);
}

/* The stream may have handed back its queue since the last segment, and its scratch with that. */
static bool reserve(struct run *run, uint32_t cells) {
    struct stream *stream = run->stream;
    if (!stream_reserve(stream, cells)) return false;
    if (!stream->scratch) stream->scratch = object_hold(run->scratch);
    if (run->stage == RUN_STARTED) return true;
    run->stage = RUN_STARTED;
    run->failures = stream->failures;
    stream->running_since = stream->engine->now;
    if (run->ticket.timed) push_timestamp(stream, true);
    return true;
}

static enum progress feed(struct run *run) {
    const struct plan *plan = binding_plan(run->binding);
    uint32_t count = plan->batch->call_count;
    do {
        const struct step *step = &plan->steps[run->next];
        uint32_t rest = run->next < count ? plan->cells - step->offset : 0;
        bool slicing = run->slicing.blocks_done;
        if (!slicing && !reserve(run, MIN(rest, RING_CELLS / 4))) return BLOCKED;
        enum course course = !rest     ? COURSE_RESIDENT
                             : slicing ? COURSE_NATIVE
                                       : course_of(run, step);
        if (!rest) {
            push_segment(run, 0, 0, course);
        } else if (course != COURSE_NATIVE) {
            if (!reserve_local(run, step)) return BLOCKED;
            append_segment(run, course);
        } else if (native_advance(&run->slicing, run->stream, run->binding, step) == FINISHED) {
            run->next++;
            push_segment(run, run->next - 1, run->slicing.launch.position, course);
        } else {
            return BLOCKED;
        }
    } while (run->next < count);
    return FINISHED;
}

/* ---- Tentative runs ---- */

/* Gets a queue, and if that is a guest's, a backup. With no memory for one it waits for a share. */
static enum progress get_ready(struct run *run) {
    struct stream *stream = run->stream;
    if (run->stage == RUN_PREPARED) {
        stream->needs_share |= run->binding->writes_pool;
        if (!stream_reserve(stream, 0) || (stream->is_guest && stream->needs_share)) return BLOCKED;
        run->stage = stream->is_guest ? RUN_BACKING_UP : RUN_READY;
        run->tentative = stream->is_guest;
        stream->needs_share = !run->tentative;
        if (!run->tentative) return FINISHED;
    }
    struct error no_room;
    enum progress progress = run->stage == RUN_RESTORING
                                 ? backup_restore(&run->backup, stream, run->binding)
                                 : backup_save(&run->backup, stream, run->binding, &no_room);
    if (progress == FAILED) run->stage = RUN_PREPARED, stream->needs_share = true;
    if (progress != FINISHED) return BLOCKED;
    run->stage = RUN_READY;
    return FINISHED;
}

static void preempt_if_wanted(struct run *run) {
    struct stream *stream = run->stream;
    if (!stream->is_guest || stream_is_drained(stream)) return;
    if (lending_is_within_share(stream)) {
        stream->is_guest = false;
    } else if (lending_is_wanted_back(stream, stream->engine->now - stream->queue->lent_at)) {
        stream_preempt(stream);
        run->stage = RUN_RESTORING;
        run->next = 0;
    }
}

/* Its ticket ends only once it can no longer be undone. */
static enum progress advance_tentatively(struct run *run) {
    struct stream *stream = run->stream;
    if (run->stage != RUN_FED && feed(run) == FINISHED) run->stage = RUN_FED;
    if (run->stage != RUN_FED || !stream_is_drained(stream) || !stream_reserve(stream, 0)) {
        if (run->stage >= RUN_STARTED) preempt_if_wanted(run);
        return BLOCKED;
    }
    run->tentative = false;
    push_segment(run, run->next, 0, COURSE_RESIDENT);
    return FINISHED;
}

/* ---- All runs ---- */

static enum progress advance(struct run *run, struct error *error) {
    struct stream *stream = run->stream;
    if (stream->cancels != run->cancels ||
        (run->stage >= RUN_STARTED && stream->failures != run->failures))
        return *error = stream->failure, FAILED;
    if (run->stage == RUN_PREPARING) {
        enum progress progress =
            tiers_prepare(&run->preparation, stream, run->binding, run->demand, error);
        if (progress == FINISHED) progress = borrow_scratch(run, error);
        if (progress != FINISHED) return progress;
        run->stage = RUN_PREPARED;
    }
    if (run->stage < RUN_READY && get_ready(run) == BLOCKED) return BLOCKED;
    return run->tentative ? advance_tentatively(run) : feed(run);
}

void run_drop(struct run *run) {
    object_release(run->binding);
    object_release(run->scratch);
    object_release(run->backup.buffer);
    run->backup = (struct backup){0};
    run->binding = NULL;
    run->scratch = NULL;
    run->slicing.blocks_done = 0;
    run->slicing.ns = 0;
    run->stream->keeps_queue = run->stream->needs_share = false;
    run->stream->preemptions = 0;
    run->stream->running_since = 0;
}

enum progress run_advance(struct run *run, struct error *error) {
    enum progress progress = run->slicing.launching ? BLOCKED : advance(run, error);
    if (progress != BLOCKED) run_drop(run);
    return progress;
}

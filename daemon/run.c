#include "daemon/run.h"

#include "daemon/service.h"
#include "protocol/base/clock.h"

enum { HEAD_START = 16 }; /* items that the worker gets before the rest are written */
enum { LONE_STRIDES = 4 };
#define LONG_SEGMENT (1.0 * MILLISECOND)

void run_start(struct session *session, struct batch *batch, const struct frame *request,
               bool concludes) {
    struct run *run = &session->run;
    batch->object.references++;
    batch->runs++;
    run->batch = batch;
    run->alone = !service_is_shared(session);
    run->request = *request;
    run->concludes = concludes;
    run->prepared = run->started = run->aborted = false;
    run->next = 0;
    run->native_ns = 0;
}

void run_abort(struct run *run, const struct error *why) {
    if (!run->aborted) run->why = *why;
    run->aborted = true;
}

void item_of_step(const struct batch *batch, const struct step *step, struct item *item) {
    const struct kernel *kernel = ready_kernel(step);
    enum tier tier = kernel || !step->program ? TIER_COMPILED : TIER_INTERPRETED;
    *item = (struct item){
        .cells = step_cells(step),
        .kind = kernel          ? ITEM_COMPILED
                : step->program ? ITEM_INTERPRETED
                                : ITEM_COPY,
        .flags = ITEM_CANCELLABLE,
        .gate_place = step->gate.place,
        .gate_places = step->gate.end_place - step->gate.place,
        .place = step->place,
        .places = step->places,
        .blocks = step->grid.blocks,
        .share = DIVIDE_UP(step->grid.blocks, step->places),
        .stride = step->stride[tier],
        .stride_ns = step->stride_ns[tier],
        .grid_x = step->grid.x,
        .grid_y = step->grid.y,
        .code = kernel          ? kernel->code
                : step->program ? step->program->code.address
                                : 0,
    };
    if (kernel && item->share <= item->stride) item->flags |= ITEM_QUICK;
    if (step->prefetch.cells) {
        item->prefetch = (batch->addresses[step->prefetch.view] + step->prefetch.offset) / 16 * 16;
        item->prefetch_pitch = step->prefetch.pitch;
        item->prefetch_cells = step->prefetch.cells;
    }
    uint64_t *argument = (uint64_t *)(item + 1);
    for (uint32_t i = 0; i < step->view_count; i++)
        *argument++ = batch->addresses[step->first_view + i] +
                      (kernel ? step->program->verified.buffers[i].bias : 0);
    for (uint32_t i = 0; i < step->scalar_count; i++)
        *argument++ = (uint64_t)batch->values[step->first_scalar + i];
    if (!step->program) *argument = batch->views[step->first_view].size;
}

static void count_item(struct service *service, const struct step *step) {
    struct kernel *kernel = ready_kernel(step);
    if (kernel) {
        kernel->used_at = service->now;
        service->items.compiled++;
    } else if (step->program) {
        step->program->runs++;
        step->program->interpreted_ns += (uint64_t)MIN(step->ns[TIER_INTERPRETED], SECOND);
        service->items.interpreted++;
    }
}

static void append_step(struct session *session, const struct step *step, uint32_t segment_start) {
    const struct batch *batch = session->run.batch;
    struct channel *channel = &session->queue->channel;
    struct cell cells[WINDOW_CELLS];
    struct item *item = (struct item *)cells;
    item_of_step(batch, step, item);
    if (step->last_needed <= segment_start) {
        channel_join(channel, item);
    } else if (step->wait.last > segment_start) { /* else it follows a step that joined */
        channel_await(channel, item,
                      channel->tail - step->offset + batch->steps[step->wait.last - 1].offset);
    }
    if (session->run.alone && item->stride < item->share) { /* no one is waiting for a turn */
        item->stride = (uint32_t)MIN((uint64_t)item->stride * LONE_STRIDES, item->share);
        item->stride_ns = (uint32_t)MIN((uint64_t)item->stride_ns * LONE_STRIDES, SECOND);
    }
    if (session->service->trace.recording) trace_note(session, step, item);
    channel_append(channel, item);
    count_item(session->service, step);
}

static void on_segment_done(struct session *session, const struct operation *operation,
                            uint64_t time) {
    struct queue *queue = session->queue;
    if (operation->trial && time > queue->last_time)
        native_note_trial(&operation->trial->record, time - queue->last_time, operation->size);
    if (!operation->concludes) return;
    uint64_t took = time - session->timed_from;
    session_answer(session, &operation->request, &took,
                   operation->request.flags & FRAME_TIMED ? sizeof took : 0);
}

/* Records steps [first, run.next) as one operation. */
static void push_segment(struct session *session, uint32_t first, uint32_t position,
                         struct kernel *trial) {
    struct run *run = &session->run;
    run->batch->object.references++;
    queue_push(session, (struct operation){
                            .request = run->request,
                            .concludes = run->concludes && run->next == run->batch->step_count,
                            .on_done = on_segment_done,
                            .object = &run->batch->object,
                            .first_step = first,
                            .end_step = run->next,
                            .position = position,
                            .size = trial ? run->batch->steps[first].grid.blocks : 0,
                            .trial = trial,
                        });
}

/* Gets the device's time at this point in the queue. */
static void push_timestamp(struct session *session,
                           void (*on_done)(struct session *, const struct operation *, uint64_t)) {
    queue_push(session, (struct operation){.on_done = on_done});
    queue_seal(session->queue);
}

static void append_segment(struct session *session, enum course course) {
    struct run *run = &session->run;
    const struct batch *batch = run->batch;
    struct channel *channel = &session->queue->channel;
    if (course == COURSE_TRIAL) push_timestamp(session, NULL);
    channel_begin(channel, batch->end_place);
    uint32_t first = run->next, position = channel->tail, room = channel_room(channel);
    float ns = 0;
    do {
        const struct step *step = &batch->steps[run->next++];
        append_step(session, step, first);
        ns += step->ns[ready_kernel(step) ? TIER_COMPILED : TIER_INTERPRETED];
        if (run->next - first == HEAD_START) channel_ring(channel);
    } while (course == COURSE_RESIDENT && run->next < batch->step_count &&
             channel->tail - position + step_cells(&batch->steps[run->next]) <= room &&
             native_course(session, &batch->steps[run->next]) == COURSE_RESIDENT);
    push_segment(session, first, position,
                 course == COURSE_TRIAL ? ready_kernel(&batch->steps[first]) : NULL);
    /* A long one gets a receipt of its own, so that the time limit is counted from its start. */
    if (course == COURSE_TRIAL || ns > LONG_SEGMENT) queue_seal(session->queue);
}

static void on_timing_start(struct session *session, const struct operation *operation,
                            uint64_t time) {
    (void)operation;
    session->timed_from = time;
}

static enum progress feed(struct session *session) {
    struct run *run = &session->run;
    const struct batch *batch = run->batch;
    do {
        const struct step *step = &batch->steps[run->next];
        uint32_t rest = run->next < batch->step_count ? batch->cells - step->offset : 0;
        /* A native step keeps its queue, in which its faults are reported, from slice to slice. */
        if (!run->blocks_done && !queue_reserve(session, MIN(rest, RING_CELLS / 4))) return BLOCKED;
        if (!run->started) {
            run->started = true;
            run->started_at = session->service->now;
            if (run->request.flags & FRAME_TIMED) push_timestamp(session, on_timing_start);
        }
        enum course course = !rest              ? COURSE_RESIDENT
                             : run->blocks_done ? COURSE_NATIVE
                                                : native_course(session, step);
        if (!rest) {
            push_segment(session, 0, 0, NULL);
        } else if (course != COURSE_NATIVE) {
            append_segment(session, course);
        } else if (native_advance(session, step) == FINISHED) {
            run->next++;
            push_segment(session, run->next - 1, run->launch.position, NULL);
        } else {
            return BLOCKED;
        }
    } while (run->next < batch->step_count);
    return FINISHED;
}

enum progress run_advance(struct session *session, struct error *error) {
    struct run *run = &session->run;
    if (run->launching) return BLOCKED;
    enum progress progress = FINISHED;
    if (run->aborted) {
        *error = run->why;
        progress = FAILED;
    } else if (!run->prepared) {
        progress = tiers_prepare(session, error);
        run->prepared = progress == FINISHED;
    }
    if (progress == FINISHED) progress = feed(session);
    if (progress != BLOCKED) {
        object_release(&run->batch->object);
        run->batch = NULL;
        run->blocks_done = 0;
    }
    return progress;
}

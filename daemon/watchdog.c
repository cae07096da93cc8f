/* Time limits. A batch has its user's. A single block cannot be paused, so one that keeps other
 * sessions waiting has a far shorter one. What does not stop when it is told to is a stall. */
#include "daemon/service.h"

#define PERIOD (250 * MILLISECOND)
enum { BLOCK_SECONDS = 10, STALL_SECONDS = 60 };

static uint64_t running_since(const struct queue *queue) {
    const struct run *run = &queue->session->run;
    if (!queue_is_empty(queue)) return queue->head_since;
    return run->batch && run->started ? run->started_at : queue->session->service->now;
}

static void describe_stall(const struct queue *queue, struct error *error) {
    const struct operation *oldest = &queue->operations[queue->head % QUEUE_OPERATIONS];
    const struct channel *channel = &queue->channel;
    uint32_t position =
        __atomic_load_n(&channel->mailbox->reports[channel->index].consumed, __ATOMIC_RELAXED);
    error_set(error, UOPD_DEVICE, "the worker stalled on channel %u, %u cells before its end",
              channel->index, channel->tail - position);
    if (queue_is_empty(queue)) return;
    for (uint32_t i = oldest->first_step; i < oldest->end_step; i++) {
        const struct step *steps = ((const struct batch *)oldest->object)->steps, *step = &steps[i];
        if (oldest->position + step->offset - steps[oldest->first_step].offset == position)
            error_set(error, UOPD_DEVICE,
                      "the worker stalled at call %u (%s), which waits for %s on places %u to %u",
                      step->call, step_name(step),
                      step->wait.last ? step_name(&steps[step->wait.last - 1]) : "earlier work",
                      step->wait.place, step->wait.end_place);
    }
}

/* Returns whether some block is in a long loop that may yet be cancelled, or end. */
static bool check_blocks(struct service *service, uint64_t overdue) {
    bool others_wait = false, excused = false;
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++) {
        if (channel_take_lingering(&queue->channel)) queue->lingered_at = service->now;
        queue->lingers =
            queue->session && queue->lingered_at + BLOCK_SECONDS * SECOND / 2 > service->now;
        others_wait |= queue->session && !queue->lingers;
        excused |= queue->lingers && !queue->channel.cancelled;
    }
    if (overdue < BLOCK_SECONDS * SECOND || !others_wait) return excused;
    struct error why;
    error_set(&why, UOPD_CANCELLED,
              "one block ran for over %d s while other sessions waited: split it into more blocks",
              BLOCK_SECONDS);
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++)
        if (queue->lingers) queue_cancel(queue->session, &why);
    return excused;
}

bool watchdog_check(struct service *service, struct error *error) {
    uint64_t now = service->now;
    if (now < service->watched_at + PERIOD) return true;
    service->watched_at = now;
    const struct resident *resident = &service->resident;
    uint64_t overdue =
        resident->launched && now > resident->launched_at ? now - resident->launched_at : 0;
    if (check_blocks(service, overdue)) service->excused_at = now;
    bool stuck = MIN(overdue, now - service->excused_at) > STALL_SECONDS * SECOND;
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++) {
        if (!queue->session) continue;
        uint64_t seconds = queue->session->owner.account->limits.run_seconds;
        if (seconds && (now - running_since(queue)) / SECOND >= seconds) {
            struct error why;
            error_set(&why, UOPD_CANCELLED, "the batch ran past the limit of %lu s", seconds);
            queue_cancel(queue->session, &why);
        }
        if (stuck || (queue->channel.cancelled &&
                      now - MAX(queue->cancelled_at, service->excused_at) > STALL_SECONDS * SECOND))
            return describe_stall(queue, error), false;
    }
    return true;
}

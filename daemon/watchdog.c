/* Time limits. A batch has its user's. A single block cannot be paused, so one that keeps other
 * sessions waiting has a far shorter one. What does not stop when it is told to is a stall. */
#include "daemon/log.h"
#include "daemon/service.h"

#define PERIOD (250 * MILLISECOND)
#define LONGEST_SILENCE (5 * SECOND) /* of a block in a long loop */
enum { STALL_SECONDS = 60 };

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

/* A launch starts no block after its lifetime, so one that still runs has run at least this long.
 */
static uint64_t overtime(const struct service *service) {
    const struct resident *resident = &service->resident;
    uint64_t end = resident->launched_at + resident->launch.lifetime_ns;
    return resident->launched && service->now > end ? service->now - end : 0;
}

/* The operator hears of it too, since others may have waited. */
static void stop_overdue(struct queue *queue, const struct error *why) {
    struct session *session = queue->session;
    if (!queue->channel.cancelled)
        log_warning("pid %d of user %u: %s", session->pid, session->owner.account->user, why->text);
    queue_cancel(session, why);
}

static void check_block(struct queue *queue) {
    uint64_t seconds = queue->session->owner.account->limits.block_seconds;
    if (!seconds || overtime(queue->session->service) / SECOND < seconds) return;
    struct error why;
    error_set(&why, UOPD_CANCELLED,
              "one block ran past the limit of %lu s while other sessions waited: split it into "
              "more blocks",
              seconds);
    stop_overdue(queue, &why);
}

/* Returns whether some block is in a long loop that may yet be cancelled, or end. */
static bool check_blocks(struct service *service) {
    bool others_wait = false, excused = false;
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++) {
        if (channel_take_lingering(&queue->channel)) queue->lingered_at = service->now;
        queue->lingers = queue->session && queue->lingered_at > queue->lent_at &&
                         queue->lingered_at + LONGEST_SILENCE > service->now;
        others_wait |= queue->session && !queue->lingers;
        excused |= queue->lingers && !queue->channel.cancelled;
    }
    /* Only a block that has just spoken is known to be running still. */
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++)
        if (others_wait && queue->lingers && queue->lingered_at == service->now) check_block(queue);
    return excused;
}

bool watchdog_check(struct service *service, struct error *error) {
    uint64_t now = service->now;
    if (now < service->watched_at + PERIOD) return true;
    service->watched_at = now;
    if (check_blocks(service)) service->excused_at = now;
    bool stuck = MIN(overtime(service), now - service->excused_at) > STALL_SECONDS * SECOND;
    for (struct queue *queue = service->queues; queue < service->queues + CHANNELS; queue++) {
        if (!queue->session) continue;
        uint64_t seconds = queue->session->owner.account->limits.run_seconds;
        if (seconds && (now - running_since(queue)) / SECOND >= seconds) {
            struct error why;
            error_set(&why, UOPD_CANCELLED, "the batch ran past the limit of %lu s", seconds);
            stop_overdue(queue, &why);
        }
        if (stuck || (queue->channel.cancelled &&
                      now - MAX(queue->cancelled_at, service->excused_at) > STALL_SECONDS * SECOND))
            return describe_stall(queue, error), false;
    }
    return true;
}

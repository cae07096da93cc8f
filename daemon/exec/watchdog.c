#include "daemon/exec/watchdog.h"

#include "daemon/base/log.h"
#include "daemon/exec/stream.h"
#include "protocol/base/clock.h"

#define PERIOD (250 * MILLISECOND)
#define LONGEST_SILENCE (5 * SECOND) /* of a block in a long loop */
enum { STALL_SECONDS = 60 };

static uint64_t running_since(const struct stream *stream) {
    if (!stream_is_drained(stream)) return stream->queue->head_since;
    return stream->running_since ? stream->running_since : stream->engine->now;
}

/* A launch starts no block after its lifetime, so one that still runs has run at least this long.
 */
static uint64_t overtime(const struct engine *engine) {
    const struct resident *resident = &engine->resident;
    uint64_t end = resident->launched_at + resident->launch.lifetime_ns;
    return resident->launched && engine->now > end ? engine->now - end : 0;
}

/* The operator hears of it too, since others may have waited. */
static void stop_overdue(struct stream *stream, const struct error *why) {
    if (!stream->queue->channel.cancelled) log_warning("%s: %s", stream->label, why->text);
    stream_cancel(stream, why);
}

static void check_block(struct stream *stream) {
    uint64_t seconds = stream->owner->limits->block_seconds;
    if (!seconds || overtime(stream->engine) / SECOND < seconds) return;
    struct error why;
    error_set(&why, UOPD_CANCELLED,
              "one block ran past the limit of %lu s while other sessions waited: split it into "
              "more blocks",
              seconds);
    stop_overdue(stream, &why);
}

/* Returns whether some block is in a long loop that may yet be cancelled, or end. */
static bool check_blocks(struct engine *engine) {
    bool others_wait = false, excused = false;
    for (struct queue *queue = engine->queues; queue < engine->queues + CHANNELS; queue++) {
        if (channel_take_lingering(&queue->channel)) queue->lingered_at = engine->now;
        queue->lingers = queue->lent && queue->lingered_at > queue->lent_at &&
                         queue->lingered_at + LONGEST_SILENCE > engine->now;
        others_wait |= queue->lent && !queue->lingers;
        excused |= queue->lingers && !queue->channel.cancelled;
    }
    /* Only a block that has just spoken is known to be running still. */
    LIST_EACH (node, &engine->busy) {
        struct stream *stream = CONTAINER_OF(node, struct stream, node);
        if (others_wait && stream->queue->lingers && stream->queue->lingered_at == engine->now)
            check_block(stream);
    }
    return excused;
}

bool watchdog_check(struct engine *engine, struct error *error) {
    uint64_t now = engine->now;
    if (now < engine->watched_at + PERIOD) return true;
    engine->watched_at = now;
    if (check_blocks(engine)) engine->excused_at = now;
    bool stuck = MIN(overtime(engine), now - engine->excused_at) > STALL_SECONDS * SECOND;
    LIST_EACH (node, &engine->busy) {
        struct stream *stream = CONTAINER_OF(node, struct stream, node);
        struct queue *queue = stream->queue;
        uint64_t seconds = stream->owner->limits->run_seconds;
        if (seconds && (now - running_since(stream)) / SECOND >= seconds) {
            struct error why;
            error_set(&why, UOPD_CANCELLED, "the batch ran past the limit of %lu s", seconds);
            stop_overdue(stream, &why);
        }
        if (stuck || (queue->channel.cancelled &&
                      now - MAX(queue->cancelled_at, engine->excused_at) > STALL_SECONDS * SECOND))
            return queue_describe_stall(queue, error), false;
    }
    return true;
}

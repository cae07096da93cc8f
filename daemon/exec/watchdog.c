#include "daemon/exec/watchdog.h"

#include "daemon/base/log.h"
#include "daemon/exec/stream.h"
#include "protocol/base/clock.h"

#define PERIOD (250 * MILLISECOND)
#define LONGEST_STALL (60 * SECOND)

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

/* The operator hears of it too. */
static void stop_overdue(struct stream *stream, uint64_t seconds) {
    struct error why;
    error_set(&why, UOPD_CANCELLED, "the batch ran past the limit of %lu s", seconds);
    if (!stream->queue->channel.cancelled) log_warning("%s: %s", stream->label, why.text);
    stream_cancel(stream, &why);
}

bool watchdog_check(struct engine *engine, struct error *error) {
    uint64_t now = engine->now;
    if (now < engine->watched_at + PERIOD) return true;
    engine->watched_at = now;
    bool stuck = overtime(engine) > LONGEST_STALL;
    LIST_EACH (node, &engine->busy) {
        struct stream *stream = CONTAINER_OF(node, struct stream, node);
        struct queue *queue = stream->queue;
        uint64_t seconds = stream->owner->limits->run_seconds;
        if (seconds && (now - running_since(stream)) / SECOND >= seconds)
            stop_overdue(stream, seconds);
        if (stuck || (queue->channel.cancelled && now - queue->cancelled_at > LONGEST_STALL))
            return queue_describe_stall(queue, error), false;
    }
    return true;
}

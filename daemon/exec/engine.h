/* The engine: a device, with all that its streams share. It knows no client, and never waits. Its
 * user calls it from one libuv loop, a tick at a time:
 *
 *     engine_begin_tick(engine);
 *     for each stream:
 *         stream_retire(stream);      callbacks hear of what has ended
 *         run_advance(run, &error);   or any other request of the stream
 *         stream_flush(stream);
 *     engine_end_tick(engine, &error);
 */
#ifndef UOPD_ENGINE_H
#define UOPD_ENGINE_H

#include "daemon/exec/queue.h"
#include "daemon/worker/trace.h"

struct engine {
    uint64_t now; /* as of this tick */
    enum tier_policy tier;
    unsigned cores; /* of the host */

    struct device device;
    struct resident resident;
    struct pool pool;
    struct growth trimming;
    struct library library;
    struct store store;
    struct trace trace;
    const struct owner *traced; /* the topmost owner whose streams a trace shows; NULL for all */

    struct queue queues[CHANNELS];
    struct channel_memory *channel_memory;
    uint64_t channel_address;

    struct list busy, waiting; /* streams that have a queue, and that want one */
    bool starved;              /* one waits for room in a ring, or for local memory */
    uint64_t streams;          /* how many were ever opened */
    struct {
        uint64_t stream, at;
    } latest[2]; /* the last two streams to have had work on the device */

    uint64_t watched_at; /* by the watchdog */
    struct {
        uint64_t interpreted, compiled, native;
    } items;
    uint64_t shared_calls; /* those that ran as part of a larger one */
};

struct engine_options {
    const char *device; /* as for device_open */
    uint64_t workgroups;
    enum tier_policy tier;
    const char *without; /* techniques, with commas between; may be NULL */
};

/* `engine` starts as zeros. It is closed even if opening fails, and only once it is at rest. */
bool engine_open(struct engine *engine, const struct engine_options *options, uv_loop_t *loop,
                 struct error *error);
void engine_close(struct engine *engine);

void engine_begin_tick(struct engine *engine);
/* Launches and parks the worker, and starts compilers. It fails if the device is lost. */
bool engine_end_tick(struct engine *engine, struct error *error);

/* Lets go of the device, a little on each tick once no object is left. Says if it is at rest. */
bool engine_stop(struct engine *engine);

#endif

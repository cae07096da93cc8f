#include "daemon/exec/engine.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/clock.h"

static bool parse_without(const char *list, struct without *without, struct error *error) {
#define TECHNIQUE_ROW(name) {#name, &without->name},
#define TECHNIQUE_NAME(name) " " #name
    const struct {
        const char *name;
        bool *off;
    } techniques[] = {TECHNIQUES(TECHNIQUE_ROW)};
    for (size_t length; list && *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        size_t i = 0;
        while (i < COUNT_OF(techniques) && (strlen(techniques[i].name) != length ||
                                            strncmp(techniques[i].name, list, length) != 0))
            i++;
        if (i == COUNT_OF(techniques))
            return fail(error, UOPD_INVALID,
                        "unknown technique \"%.*s\": there are" TECHNIQUES(TECHNIQUE_NAME),
                        (int)length, list);
        *techniques[i].off = true;
    }
    return true;
}

static bool open_queues(struct engine *engine, struct error *error) {
    struct device *device = &engine->device;
    if (!device->driver->allocate(device, CHANNELS * sizeof(struct channel_memory),
                                  (void **)&engine->channel_memory, &engine->channel_address,
                                  error))
        return false;
    for (unsigned i = 0; i < CHANNELS; i++)
        engine->queues[i].channel = (struct channel){
            .mailbox = engine->resident.mailbox,
            .mailbox_address = engine->resident.launch.mailbox,
            .board_address = engine->resident.launch.board,
            .memory = &engine->channel_memory[i],
            .memory_address = engine->channel_address + i * sizeof(struct channel_memory),
            .index = i,
        };
    return true;
}

bool engine_open(struct engine *engine, const struct engine_options *options, uv_loop_t *loop,
                 struct error *error) {
    cpu_set_t allowed;
    engine->cores =
        sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : (unsigned)CPU_COUNT(&allowed);
    unsigned compilers = MIN(engine->cores, MAX_COMPILERS);
    char helpers[16]; /* a thread for each compiler, and a few for linker, planner and driver */
    snprintf(helpers, sizeof helpers, "%u", compilers + 4);
    setenv("UV_THREADPOOL_SIZE", helpers, true);

    engine->now = clock_ns();
    engine->tier = options->tier;
    engine->pool.resident = engine->trace.resident = &engine->resident;
    engine->store = (struct store){
        .device = &engine->device, .pool = &engine->pool, .library = &engine->library};
    return parse_without(options->without, &engine->store.without, error) &&
           device_open(&engine->device, options->device,
                       (uint32_t)MIN(options->workgroups, MAX_PLACES), error) &&
           resident_open(&engine->resident, &engine->device, loop, error) &&
           open_queues(engine, error) &&
           library_open(&engine->library, &engine->resident, compilers, error);
}

void engine_close(struct engine *engine) {
    struct device *device = &engine->device;
    library_close(&engine->library);
    if (!device->state) return;
    trace_close(&engine->trace);
    if (engine->channel_memory)
        device->driver->release(device, CHANNELS * sizeof(struct channel_memory),
                                engine->channel_memory, engine->channel_address);
    resident_close(&engine->resident);
    device_close(device);
}

void engine_begin_tick(struct engine *engine) {
    engine->now = clock_ns();
    engine->starved = false;
}

bool engine_end_tick(struct engine *engine, struct error *error) {
    bool wanted = engine->starved;
    for (size_t i = 0, seen = 0; seen < engine->busy.count; i++) {
        const struct queue *queue = &engine->queues[i];
        if (!queue->lent) continue;
        seen++;
        wanted |= !queue_is_empty(queue);
        resident_claim_local(&engine->resident, queue->local_bytes);
    }
    library_poll(&engine->library, engine->now);
    return resident_poll(&engine->resident, wanted, engine->now, error);
}

bool engine_stop(struct engine *engine) {
    library_stop(&engine->library);
    pool_trim(&engine->pool, &engine->trimming);
    resident_park(&engine->resident);
    return resident_at_rest(&engine->resident);
}

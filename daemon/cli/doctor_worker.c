/* The doctor's checks of what the worker assumes of a device. They drive one channel by hand, and
 * never relaunch unasked, so that what a kernel boundary would hide shows. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cli/doctor.h"
#include "daemon/exec/engine.h"
#include "protocol/base/clock.h"

enum { TRIPS = 100, COPY_ROUNDS = 4, PARKS = 5, WORDS = STAGING_BYTES / 4 / sizeof(uint32_t) };
#define LONGEST_LAUNCH (4 * SECOND)

/* A process makes one check. */
static struct engine engine;
static struct device *const device = &engine.device;
static struct resident *const resident = &engine.resident;
static struct channel *const channel = &engine.queues[0].channel;

static bool open_engine(struct examination *examination) {
    struct engine_options options = {.device = examination->device};
    if (!engine_open(&engine, &options, uv_default_loop(), &examination->said)) return false;
    channel->turn_ns = 100 * MICROSECOND;
    return true;
}

/* The worker then stays until it is parked, for as long as a launch can. */
static bool launch(struct error *error) {
    resident->launch.idle_ns = resident->launch.lifetime_ns = LONGEST_LAUNCH;
    return resident_poll(resident, true, clock_ns(), error);
}

static bool watch(struct error *error) {
    sched_yield();
    return resident_poll(resident, false, clock_ns(), error);
}

static bool await_leaving(struct error *error) {
    while (resident->launched)
        if (!watch(error)) return false;
    return true;
}

static bool park(struct error *error) {
    resident_park(resident);
    return await_leaving(error);
}

/* Waits for all that the channel holds, and stores the device's time then. */
static bool finish(uint64_t *time, struct error *error) {
    channel_add_completion(channel);
    channel_ring(channel);
    for (bool present = true; !(*time = channel_completion(channel, channel->completions - 1));) {
        if (!present) return fail(error, UOPD_DEVICE, "the worker left without having answered");
        if (!watch(error)) return false;
        present = resident->launched;
    }
    return true;
}

static bool settle(struct error *error) {
    return finish(&(uint64_t){0}, error);
}

static bool start(struct examination *examination) {
    return open_engine(examination) && launch(&examination->said) && settle(&examination->said);
}

bool check_worker(struct examination *examination) {
    uint64_t started = clock_ns();
    struct error *error = &examination->said;
    if (!open_engine(examination)) return false;
    uint64_t ready = clock_ns();
    channel_add_completion(channel); /* before the launch, so that this needs no coherence */
    channel_ring(channel);
    if (!resident_poll(resident, true, ready, error) || !await_leaving(error)) return false;
    if (!channel_completion(channel, 0)) return fail(error, UOPD_DEVICE, "it ran, but did no work");
    return pass(examination, "ready in %lu ms; it ran an item, and left when idle after %lu ms",
                (ready - started) / MILLISECOND, (clock_ns() - ready) / MILLISECOND);
}

bool check_coherence(struct examination *examination) {
    if (!start(examination)) return false;
    uint64_t started = clock_ns();
    unsigned trips = 0;
    for (; trips < TRIPS && clock_ns() - started < LONGEST_LAUNCH / 8; trips++)
        if (!settle(&examination->said)) return false;
    double each = (double)(clock_ns() - started) / trips / MICROSECOND;
    return park(&examination->said) &&
           pass(examination, "%u round trips within one launch, %.1f us each", trips, each);
}

/* The data goes from the host to the device, along it by half its length, and back. So each
 * workgroup reads what another wrote, at addresses that held other values a moment ago. */
static bool copy_round(uint64_t memory, uint32_t round, struct error *error) {
    uint32_t *sent = (uint32_t *)channel->memory->staging, *received = sent + WORDS;
    const uint32_t size = WORDS * sizeof *sent, half = size / 2;
    for (uint32_t i = 0; i < WORDS; i++) sent[i] = i * 2654435761U + round;
    channel_copy(channel, device, memory, staging_address(channel, 0), size);
    channel_copy(channel, device, memory + size, memory + half, half);
    channel_copy(channel, device, memory + size + half, memory, half);
    channel_copy(channel, device, staging_address(channel, size), memory + size, size);
    if (!settle(error)) return false;
    for (uint32_t i = 0; i < WORDS; i++)
        if (received[i] != sent[(i + WORDS / 2) % WORDS])
            return fail(error, UOPD_DEVICE, "in round %u, word %u came back as %#x and not %#x",
                        round, i, received[i], sent[(i + WORDS / 2) % WORDS]);
    return true;
}

bool check_copies(struct examination *examination) {
    struct error *error = &examination->said;
    uint64_t memory;
    if (!open_engine(examination) ||
        !device->driver->allocate(device, STAGING_BYTES, NULL, &memory, error) || !launch(error))
        return false;
    for (uint32_t round = 0; round < COPY_ROUNDS; round++)
        if (!copy_round(memory, round, error)) return false;
    return park(error) &&
           pass(examination, "%d rounds through device memory, within one launch", COPY_ROUNDS);
}

bool check_allocation(struct examination *examination) {
    struct error *error = &examination->said;
    const uint64_t size = 64 << 20;
    uint64_t memory, pinned;
    void *host;
    if (!start(examination)) return false;
    uint64_t started = clock_ns();
    if (!device->driver->allocate(device, size, NULL, &memory, error) ||
        !device->driver->allocate(device, STAGING_BYTES, &host, &pinned, error))
        return false;
    uint64_t took = clock_ns() - started;
    if (!copy_round(memory, 0, error))
        return fail_at(error, "after allocating for %lu ms", took / MILLISECOND);
    if (!park(error)) return false;
    device->driver->release(device, size, NULL, memory);
    device->driver->release(device, STAGING_BYTES, host, pinned);
    return pass(examination, "%lu us beside the worker, which then used the memory",
                took / MICROSECOND);
}

bool check_parking(struct examination *examination) {
    struct error *error = &examination->said;
    uint64_t quickest = UINT64_MAX;
    if (!start(examination)) return false;
    for (int i = 0; i < PARKS; i++) {
        uint64_t started = clock_ns();
        if (!park(error) || !launch(error) || !settle(error)) return false;
        quickest = MIN(quickest, clock_ns() - started);
    }
    if (quickest > LONGEST_LAUNCH / 2)
        return fail(error, UOPD_DEVICE, "the worker did not leave when it was asked to");
    return park(error) && pass(examination, "%d times; leaving and coming back takes %lu us", PARKS,
                               quickest / MICROSECOND);
}

/* Each of the device's two readings lies between two of the host's. */
bool check_residence(struct examination *examination) {
    struct error *error = &examination->said;
    uint64_t first, last;
    if (!start(examination)) return false;
    uint64_t before_first = clock_ns();
    if (!finish(&first, error)) return false;
    uint64_t after_first = clock_ns();
    sleep(2);
    uint64_t before_last = clock_ns();
    if (!finish(&last, error)) return fail_at(error, "after 2 s, twice as long as it must stay");
    double counted = (double)(last - first);
    if (counted < 0.95 * (double)(before_last - after_first) ||
        counted > 1.05 * (double)(clock_ns() - before_first))
        return fail(error, UOPD_DEVICE, "the device's clock counted %.3f s in 2 s",
                    counted / SECOND);
    return await_leaving(error) &&
           pass(examination, "it stayed %.1f s and left unasked; its clock counted 2 s as %.3f",
                (double)(clock_ns() - resident->launched_at) / SECOND, counted / SECOND);
}

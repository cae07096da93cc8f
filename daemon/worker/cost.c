#include "daemon/worker/cost.h"

/* Rough figures for one workgroup. All times are in nanoseconds. */
struct pace {
    double op[RESIDENT_TIERS]; /* one op of a thread that has the workgroup to itself */
    double threads_per_op;     /* how many threads run at that pace together */
    double byte, trip;         /* moving a byte, and one wait for memory */
    double round;
    double crossing; /* a wait for another workgroup, unless the device has its own figure */
    double chunk;    /* how long to run between looks at other streams */
};

enum { USUAL_PRIORITY = 4 }; /* whose turn is one chunk */
enum { TRIPS_AT_ONCE = 4 };  /* loops are unrolled */
enum { SLOW_TO_INTERPRET_NS = 100000 };

static const struct pace gpu = {{1.5, 100}, 320, 1 / 100.0, 300, 200, 1000, 40000};
static const struct pace cpu = {{0.15, 8}, 1, 1 / 30.0, 0, 5, 10000, 100000};

static const struct pace *pace_of(const struct target *target) {
    return target_is_cpu(target) ? &cpu : &gpu;
}

static double cost_of_round(const struct pace *pace, const struct verified *verified,
                            enum tier tier, uint32_t blocks) {
    const struct effort *effort = &verified->effort;
    double threads = (double)blocks * verified->threads;
    double computing = effort->ops * pace->op[tier] * MAX(threads / pace->threads_per_op, 1);
    return pace->round + (1 + effort->trips / TRIPS_AT_ONCE) * pace->trip +
           MAX(computing, threads * effort->bytes * pace->byte);
}

double cost_of_blocks(const struct target *target, const struct verified *program, enum tier tier,
                      uint32_t blocks) {
    const struct pace *pace = pace_of(target);
    if (!program) return pace->trip + 4.0 * blocks * COPY_BLOCK_BYTES * pace->byte;
    uint32_t groups = target_groups(target, program, target->threads);
    uint32_t whole = blocks / groups, rest = blocks % groups;
    return whole * cost_of_round(pace, program, tier, groups) +
           (rest ? cost_of_round(pace, program, tier, rest) : 0);
}

/* A CPU's compiler would take cores from its worker, and a slow link would hold up urgent ones. */
bool cost_favours_compiling_ahead(const struct device *device, double interpreted_ns) {
    return interpreted_ns > SLOW_TO_INTERPRET_NS && !target_is_cpu(&device->target) &&
           !device->driver->toolchain->links_slowly;
}

static double cost_of_crossing(const struct device *device) {
    if (device->figures.wait_ns) return (double)device->figures.wait_ns;
    return device->info.wave_size > 1 ? gpu.crossing : cpu.crossing; /* a posing CPU is a GPU */
}

uint32_t cost_choose_places(const struct device *device, const struct verified *program,
                            uint32_t blocks, bool narrow) {
    if (blocks <= 1) return 1;
    const struct target *target = &device->target;
    double crossing = cost_of_crossing(device);
    uint32_t share = DIVIDE_UP(blocks, device->info.workgroups);
    double least = cost_of_blocks(target, program, TIER_COMPILED, share);
    if (narrow && cost_of_blocks(target, program, TIER_COMPILED, blocks) < least + crossing)
        return 1;
    /* What it leaves free, independent items can take. */
    while (narrow && share < blocks &&
           cost_of_blocks(target, program, TIER_COMPILED, 2 * share) < least + crossing / 8)
        share *= 2;
    return DIVIDE_UP(blocks, share);
}

uint32_t cost_of_turn(const struct target *target, uint64_t priority) {
    return (uint32_t)pace_of(target)->chunk / USUAL_PRIORITY *
           (uint32_t)(priority ? MIN(priority, 16) : USUAL_PRIORITY);
}

uint32_t cost_choose_chunk(const struct target *target, const struct verified *program,
                           enum tier tier, uint64_t priority) {
    uint32_t groups = program ? target_groups(target, program, target->threads) : 1;
    double ns = MIN(pace_of(target)->chunk, cost_of_turn(target, priority));
    double rounds = ns / cost_of_blocks(target, program, tier, groups);
    return groups * (uint32_t)MAX(rounds, 1);
}

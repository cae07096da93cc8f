/* The planner: finds a batch's dependencies from the bytes that each call reads and writes, orders
 * the calls so that independent ones come together, and gives each its places and its wait.
 *
 * Since every place takes items in order, "wait until these places have passed that step" covers
 * any number of dependencies at once. So a step has one wait, and planning takes n log n. */
#ifndef UOPD_PLANNER_H
#define UOPD_PLANNER_H

#include "daemon/store/batch.h"
#include "daemon/worker/cost.h"

/* Some steps, summed up: the last of them, and a range that holds all their places. */
struct mark {
    uint32_t last; /* counted from 1 in their planned order, so that {0} is none */
    uint16_t place, end_place;
};

/* A call as it is planned. It becomes one work item. */
struct step {
    const struct call *call;
    uint32_t level; /* one more than the highest of the steps that it depends on */
    uint16_t place, places;
    struct mark wait;     /* for steps on other places */
    uint32_t last_needed; /* the last of all the steps that it depends on, from 1 */
    struct mark counter;  /* the places that add to its counter */
    uint32_t offset;      /* cells from the first step's item to its own */
    uint16_t cells, prefetch_count;
    uint32_t prefetch_slots[ITEM_PREFETCHES];
    struct prefetch prefetches[ITEM_PREFETCHES]; /* each address is an offset in its slot */
    uint32_t chunk[RESIDENT_TIERS], chunk_ns[RESIDENT_TIERS];
    float ns[RESIDENT_TIERS]; /* for the most blocks that it may have */
};

/* Fills in a step of zeros for each call. Slots are taken to overlap only as `addresses` do, or
 * with NULL not at all. It reads only what never changes, so any thread may call it. It fails only
 * for lack of memory. */
bool plan_steps(const struct owner *owner, const struct batch *batch, const uint64_t *addresses,
                struct step *steps);

#endif

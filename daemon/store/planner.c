#include "daemon/store/planner.h"

#include <stdlib.h>
#include <string.h>

/* Memory is cut into segments at every address where some step's bytes begin or end. A step that
 * spans more than this many is not tracked, but stands alone between all before and all after. */
enum { WIDEST_ACCESS = 256 };

enum { LOOKAHEAD = 4 }; /* how many steps' weights one wait may prefetch */
enum { SHORT_LEVEL_NS = 12000 };

struct touch {
    uint64_t start, end; /* addresses at first, and then segments */
    bool writes;
    bool cold; /* it can be prefetched, and the cache is not likely to hold it */
};

struct segment {
    struct mark writer, readers; /* the readers since that writer */
    uint64_t read_at; /* how many bytes of weights had been read when a read last began here */
};

struct place_state {
    uint32_t level_taken; /* the latest level to have a narrow step there, from 1 */
    struct mark waited;   /* what it has already waited for */
};

struct planner {
    const struct device *device;
    const struct without *without;
    uint64_t priority;
    const struct batch *batch;
    struct step *steps, *end;
    struct touch *touches; /* two for each view: what is read, and what is written */
    struct segment *segments;
    size_t segment_count;
    struct mark all, fence; /* every step so far; the last that stood alone */
    struct place_state *places;
    uint16_t next_place;
};

static struct mark merge(struct mark a, struct mark b) {
    if (!a.last || !b.last) return a.last ? a : b;
    return (struct mark){MAX(a.last, b.last), MIN(a.place, b.place), MAX(a.end_place, b.end_place)};
}

static struct touch *touches_of(const struct planner *planner, const struct call *call) {
    return planner->touches + 2 * (call->views - planner->batch->views);
}

static void find_touches(struct planner *planner, const struct call *call,
                         const uint64_t *addresses) {
    struct touch *touch = touches_of(planner, call);
    for (uint32_t i = 0; i < call->view_count; i++) {
        const struct view *view = &call->views[i];
        const struct slot *slot = &planner->batch->slots[view->slot];
        uint64_t start = (addresses ? addresses[view->slot] : slot->origin) + view->offset;
        struct span spans[2] = {{0}};
        if (call->program) {
            spans[0] = call->program->verified.buffers[i].reads;
            spans[1] = call->program->verified.buffers[i].writes;
        } else {
            spans[i == 0].end = view->size;
        }
        for (unsigned writes = 0; writes < 2; writes++)
            *touch++ = (struct touch){start + spans[writes].start, start + spans[writes].end,
                                      .writes = writes};
    }
}

static int by_address(const void *a, const void *b) {
    uint64_t first = **(uint64_t *const *)a, second = **(uint64_t *const *)b;
    return (first > second) - (first < second);
}

static bool cut_segments(struct planner *planner) {
    size_t touches = 2UL * planner->batch->view_count, count = 0;
    uint64_t **ends = calloc(2 * touches + 1, sizeof *ends);
    if (!ends) return false;
    for (struct touch *touch = planner->touches; touch < planner->touches + touches; touch++)
        if (touch->start != touch->end) ends[count++] = &touch->start, ends[count++] = &touch->end;
    qsort(ends, count, sizeof *ends, by_address);
    uint64_t previous = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        planner->segment_count += *ends[i] != previous;
        previous = *ends[i];
        *ends[i] = planner->segment_count;
    }
    free(ends);
    planner->segments = calloc(planner->segment_count + 1, sizeof *planner->segments);
    return planner->segments;
}

#define EACH_TOUCH(touch, planner, step)                                                           \
    for (const struct touch *touch = touches_of(planner, (step)->call),                            \
                            *end = touch + 2UL * (step)->call->view_count;                         \
         touch < end; touch++)

static bool stands_alone(const struct planner *planner, const struct step *step) {
    EACH_TOUCH (touch, planner, step)
        if (touch->end - touch->start > WIDEST_ACCESS) return true;
    return planner->without->overlap;
}

/* Leaves out a mark that lies wholly on `place`, unless that is -1. */
static struct mark elsewhere(struct mark mark, int place) {
    return mark.place == place && mark.end_place == place + 1 ? (struct mark){0} : mark;
}

static struct mark conflicts(const struct planner *planner, const struct step *step, int place) {
    if (stands_alone(planner, step)) return elsewhere(planner->all, place);
    struct mark found = elsewhere(planner->fence, place);
    EACH_TOUCH (touch, planner, step)
        for (uint64_t i = touch->start; i < touch->end; i++) {
            found = merge(found, elsewhere(planner->segments[i].writer, place));
            if (touch->writes) found = merge(found, elsewhere(planner->segments[i].readers, place));
        }
    return found;
}

static void record(struct planner *planner, const struct step *step, struct mark mark) {
    planner->all = merge(planner->all, mark);
    if (stands_alone(planner, step)) {
        planner->fence = mark;
        return;
    }
    EACH_TOUCH (touch, planner, step)
        for (uint64_t i = touch->start; i < touch->end; i++) {
            struct segment *segment = &planner->segments[i];
            if (touch->writes)
                *segment = (struct segment){.writer = mark};
            else
                segment->readers = merge(segment->readers, mark);
        }
}

static int by_level(const void *a, const void *b) {
    const struct step *first = a, *second = b;
    if (first->level != second->level) return first->level > second->level ? 1 : -1;
    return (first->call > second->call) - (first->call < second->call);
}

static void order_by_level(struct planner *planner) {
    for (struct step *step = planner->steps; step < planner->end; step++) {
        step->level = conflicts(planner, step, -1).last + 1;
        record(planner, step, (struct mark){step->level, 0, 1});
    }
    qsort(planner->steps, planner->batch->call_count, sizeof *planner->steps, by_level);
    memset(planner->segments, 0, (planner->segment_count + 1) * sizeof *planner->segments);
    planner->all = planner->fence = (struct mark){0};
}

static const struct verified *program_of(const struct step *step) {
    return step->call->program ? &step->call->program->verified : NULL;
}

static uint32_t most_blocks(const struct step *step) {
    const struct call *call = step->call;
    if (!call->program) return (uint32_t)DIVIDE_UP(call->views->size, COPY_BLOCK_BYTES);
    return call->has_variables ? most_blocks_of(program_of(step)) : call->shape.grid.blocks;
}

static double cost_on(const struct device *device, const struct step *step, uint32_t places) {
    return cost_of_blocks(&device->target, program_of(step), TIER_COMPILED,
                          DIVIDE_UP(most_blocks(step), places));
}

/* A step's fair part of the chip, if its level's steps would together take `work` on one place. */
static uint32_t fair_places(const struct device *device, const struct step *step, double work) {
    uint32_t places = (uint32_t)(device->info.workgroups * cost_on(device, step, 1) / work);
    return MAX(MIN(places, step->places), 1);
}

/* The steps of a level each take the places they want, in turn, or else all share the chip. */
static void size_level(const struct planner *planner, struct step *first, const struct step *end) {
    const struct device *device = planner->device;
    double work = 1, in_turn = 0, together = 0;
    uint32_t wanted = 0;
    for (struct step *step = first; step < end; step++) {
        bool narrow = !step->call->program || !planner->without->narrow;
        step->places =
            (uint16_t)cost_choose_places(device, program_of(step), most_blocks(step), narrow);
        wanted += step->places;
        work += cost_on(device, step, 1);
        if (step->places > 1) in_turn += cost_on(device, step, step->places);
    }
    if (wanted <= device->info.workgroups) return;
    for (const struct step *step = first; step < end; step++)
        together = MAX(together, cost_on(device, step, fair_places(device, step, work)));
    /* Estimates are too rough to balance long steps by, and those lose little by taking turns. */
    for (struct step *step = first; step < end && together < MIN(in_turn, SHORT_LEVEL_NS); step++)
        step->places = (uint16_t)fair_places(device, step, work);
}

static void estimate(const struct planner *planner, struct step *step) {
    const struct target *target = &planner->device->target;
    const struct verified *program = program_of(step);
    uint32_t share = DIVIDE_UP(most_blocks(step), step->places);
    for (enum tier tier = 0; tier < RESIDENT_TIERS; tier++) {
        step->chunk[tier] = cost_choose_chunk(target, program, tier, planner->priority);
        double ns = cost_of_blocks(target, program, tier, MIN(step->chunk[tier], share));
        step->chunk_ns[tier] = (uint32_t)MIN(ns, 1e9);
        step->ns[tier] = (float)MIN(cost_of_blocks(target, program, tier, share), 1e30);
    }
    size_t arguments = program ? (size_t)step->call->view_count + step->call->scalar_count : 3;
    step->cells = (uint16_t)DIVIDE_UP(sizeof(struct item) + arguments * sizeof(uint64_t),
                                      sizeof(struct cell));
    step->cells += program && program->pauses;
}

/* A narrow step follows what it depends on, and then needs no wait. Others of a level are laid
 * side by side, for as long as they fit. */
static void choose_place(struct planner *planner, struct step *step) {
    const struct step *needed = step->last_needed ? &planner->steps[step->last_needed - 1] : NULL;

    if (step->places == 1 && needed && needed->places == 1 &&
        planner->places[needed->place].level_taken != step->level) {
        step->place = needed->place;
    } else {
        uint32_t places = planner->device->info.workgroups;
        while (step->places == 1 && planner->next_place < places &&
               planner->places[planner->next_place].level_taken == step->level)
            planner->next_place++;
        step->place = planner->next_place + step->places <= places ? planner->next_place : 0;
        planner->next_place = step->place + step->places;
    }
    if (step->places == 1) planner->places[step->place].level_taken = step->level;
}

static void choose_wait(struct planner *planner, struct step *step) {
    struct mark wait = conflicts(planner, step, step->places == 1 ? step->place : -1);
    bool known = true;
    for (uint32_t place = step->place; place < step->place + step->places; place++) {
        struct mark *waited = &planner->places[place].waited;
        if (waited->last >= wait.last && waited->place <= wait.place &&
            waited->end_place >= wait.end_place)
            continue;
        known = false;
        if (wait.last) *waited = wait;
    }
    step->wait = known || !wait.last ? (struct mark){0} : wait;
    struct step *awaited = step->wait.last ? &planner->steps[wait.last - 1] : NULL;
    if (awaited) awaited->counter = merge(awaited->counter, wait);
}

static void place_steps(struct planner *planner) {
    for (struct step *step = planner->steps; step < planner->end; step++) {
        uint32_t before = (uint32_t)(step - planner->steps);
        if (!before || step[-1].level != step->level) {
            const struct step *end = step;
            while (end < planner->end && end->level == step->level) end++;
            size_level(planner, step, end);
            planner->next_place = 0;
        }
        step->last_needed = conflicts(planner, step, -1).last;
        estimate(planner, step);
        choose_place(planner, step);
        choose_wait(planner, step);
        record(planner, step, (struct mark){before + 1, step->place, step->place + step->places});
    }
}

/* The bytes of a call's view that can be prefetched, if any. They must be in a large buffer that
 * the call reads through and no step writes, which most often holds weights. */
static struct span prefetchable_span(const struct planner *planner, const struct call *call,
                                     uint32_t index) {
    const struct touch *touch = &touches_of(planner, call)[2UL * index];
    if (!call->program || index >= 64 || !(call->program->prefetchable >> index & 1))
        return (struct span){0};
    for (uint64_t i = touch->start; i < MIN(touch->end, touch->start + WIDEST_ACCESS); i++)
        if (planner->segments[i].writer.last) return (struct span){0};
    return call->program->verified.buffers[index].reads;
}

/* Marks the reads that are worth a prefetch. Weights that were read a moment ago, as a recurrent
 * network's are, are still in the cache. */
static void find_cold_reads(const struct planner *planner) {
    uint64_t cache = (uint64_t)MAX_PREFETCH_BYTES * planner->device->info.workgroups;
    uint64_t bytes_read = cache;
    for (const struct step *step = planner->steps; step < planner->end; step++)
        for (uint32_t i = 0; i < step->call->view_count; i++) {
            struct span span = prefetchable_span(planner, step->call, i);
            if (!span.end) continue;
            struct touch *touch = &touches_of(planner, step->call)[2UL * i];
            uint64_t *last = &planner->segments[touch->start].read_at;
            touch->cold = bytes_read + (span.end - span.start) - *last > cache;
            *last = bytes_read;
            bytes_read += span.end - span.start;
        }
}

/* A narrow step has too few places to keep memory busy. */
static bool is_wide(const struct planner *planner, const struct step *step) {
    return step->call->program && step->places >= planner->device->info.workgroups / 8;
}

/* Has `step` prefetch the cold weights of `reader`. They are divided evenly among the reader's
 * places, which is about how those will read them. `planned` counts the bytes for one place. */
static void add_prefetches(const struct planner *planner, struct step *step,
                           const struct step *reader, uint64_t *planned) {
    for (uint32_t i = 0; i < reader->call->view_count; i++) {
        if (step->prefetch_count == ITEM_PREFETCHES || *planned >= MAX_PREFETCH_BYTES) return;
        if (!touches_of(planner, reader->call)[2UL * i].cold) continue;
        const struct view *view = &reader->call->views[i];
        struct span span = reader->call->program->verified.buffers[i].reads;
        uint32_t pitch = MIN((span.end - span.start) / reader->places, UINT32_MAX) / 128 * 128;
        if (!pitch) continue;
        step->prefetch_slots[step->prefetch_count] = view->slot;
        step->prefetches[step->prefetch_count++] =
            (struct prefetch){view->offset + span.start, pitch, reader->place, reader->places};
        step->cells++;
        *planned += pitch;
    }
}

/* Memory is idle while workgroups wait for one another, so each prefetches what it reads next. */
static void plan_prefetches(const struct planner *planner) {
    find_cold_reads(planner);
    for (struct step *step = planner->steps; step < planner->end; step++) {
        if (!step->wait.last || !is_wide(planner, step) || program_of(step)->pauses) continue;
        uint64_t planned = 0;
        for (const struct step *next = step; next < planner->end && next - step < LOOKAHEAD; next++)
            if (is_wide(planner, next) && next->place < step->place + step->places &&
                step->place < next->place + next->places)
                add_prefetches(planner, step, next, &planned);
    }
}

static bool plan_many(struct planner *planner, const uint64_t *addresses) {
    const struct batch *batch = planner->batch;
    planner->touches = calloc(2UL * batch->view_count + 1, sizeof *planner->touches);
    planner->places = calloc(planner->device->info.workgroups, sizeof *planner->places);
    for (uint32_t i = 0; planner->touches && i < batch->call_count; i++)
        find_touches(planner, &batch->calls[i], addresses);
    bool ok = planner->touches && planner->places && cut_segments(planner);
    if (ok) {
        order_by_level(planner);
        place_steps(planner);
        if (!planner->without->prefetch) plan_prefetches(planner);
        for (struct step *step = planner->steps + 1; step < planner->end; step++)
            step->offset = step[-1].offset + step[-1].cells;
    }
    free(planner->touches);
    free(planner->places);
    free(planner->segments);
    return ok;
}

bool plan_steps(const struct owner *owner, const struct batch *batch, const uint64_t *addresses,
                struct step *steps) {
    struct planner planner = {.device = owner->store->device,
                              .without = &owner->store->without,
                              .priority = owner->limits->priority,
                              .batch = batch,
                              .steps = steps,
                              .end = steps + batch->call_count};
    for (uint32_t i = 0; i < batch->call_count; i++) steps[i].call = &batch->calls[i];
    if (batch->call_count != 1) return plan_many(&planner, addresses);
    size_level(&planner, steps, planner.end); /* one call depends on nothing */
    estimate(&planner, steps);
    return true;
}

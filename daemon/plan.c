#include "daemon/plan.h"

#include <stdlib.h>
#include <string.h>

/* Memory is cut into segments at every address where some step's bytes begin or end. A step that
 * spans more than this many is not tracked, but stands alone between all before and all after. */
enum { WIDEST_ACCESS = 256 };

/* How many steps ahead to fetch, and how much: about what a wait has time for. */
enum { LOOKAHEAD = 4, PREFETCH_BYTES = 4 << 20 };
enum { SHORT_LEVEL_NS = 12000 };

struct touch {
    uint64_t start, end; /* addresses at first, and then segments */
    bool writes;
};

struct segment {
    struct mark writer, readers; /* the readers since that writer */
};

struct planner {
    struct batch *batch;
    struct touch *touches; /* two for each view: what is read, and what is written */
    struct segment *segments;
    size_t segment_count;
    struct mark all, fence;            /* every step so far; the last that stood alone */
    uint32_t levels_taken[MAX_PLACES]; /* the latest level to have a narrow step there, from 1 */
    struct mark waited[MAX_PLACES];    /* what each place has already waited for */
    uint16_t next_place;
};

static struct mark merge(struct mark a, struct mark b) {
    if (!a.last || !b.last) return a.last ? a : b;
    return (struct mark){MAX(a.last, b.last), MIN(a.place, b.place), MAX(a.end_place, b.end_place)};
}

static void find_touches(struct planner *planner, const struct step *step) {
    const struct batch *batch = planner->batch;
    for (uint32_t i = 0; i < step->view_count; i++) {
        size_t view = step->first_view + i;
        struct span spans[2] = {{0}};
        if (step->program) {
            spans[0] = step->program->verified.buffers[i].reads;
            spans[1] = step->program->verified.buffers[i].writes;
        } else {
            spans[i == 0].end = batch->views[view].size;
        }
        for (unsigned writes = 0; writes < 2; writes++)
            planner->touches[2 * view + writes] =
                (struct touch){batch->addresses[view] + spans[writes].start,
                               batch->addresses[view] + spans[writes].end, writes};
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
    uint64_t previous = 0;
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
    for (const struct touch *touch = (planner)->touches + 2UL * (step)->first_view,                \
                            *end = touch + 2UL * (step)->view_count;                               \
         touch < end; touch++)

static bool stands_alone(const struct planner *planner, const struct step *step) {
    EACH_TOUCH (touch, planner, step)
        if (touch->end - touch->start > WIDEST_ACCESS) return true;
    return planner->batch->object.owner->without->overlap;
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

static int by_call(const void *a, const void *b) {
    const struct step *first = a, *second = b;
    return (first->call > second->call) - (first->call < second->call);
}

static int by_level(const void *a, const void *b) {
    const struct step *first = a, *second = b;
    return first->level == second->level ? by_call(a, b) : first->level > second->level ? 1 : -1;
}

/* A step's level is one more than the highest of those that it depends on. */
static void order_by_level(struct planner *planner) {
    struct batch *batch = planner->batch;
    qsort(batch->steps, batch->step_count, sizeof *batch->steps, by_call);
    for (struct step *step = batch->steps; step < batch->steps + batch->step_count; step++) {
        step->level = conflicts(planner, step, -1).last + 1;
        record(planner, step, (struct mark){step->level, 0, 1});
    }
    qsort(batch->steps, batch->step_count, sizeof *batch->steps, by_level);
    memset(planner->segments, 0, (planner->segment_count + 1) * sizeof *planner->segments);
    planner->all = planner->fence = (struct mark){0};
}

static uint32_t most_blocks(const struct step *step) {
    return step->has_variables ? stored_program_most_blocks(step->program) : step->grid.blocks;
}

static double cost_on(const struct device *device, const struct step *step, uint32_t places) {
    return cost_of_blocks(&device->target, step->program, TIER_COMPILED,
                          DIVIDE_UP(most_blocks(step), places));
}

/* Its part of the chip, in a level whose steps would together take `work` on one place. */
static uint32_t fair_places(const struct device *device, const struct step *step, double work) {
    uint32_t places = (uint32_t)(device->info.workgroups * cost_on(device, step, 1) / work);
    return MAX(MIN(places, step->places), 1);
}

/* The steps of a level each take the places they want, in turn, or else all share the chip. */
static void size_level(const struct device *device, struct step *first, const struct step *end) {
    double work = 1, in_turn = 0, together = 0;
    uint32_t wanted = 0;
    for (struct step *step = first; step < end; step++) {
        step->places = (uint16_t)cost_choose_places(device, step->program, most_blocks(step));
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

static void estimate(const struct device *device, struct step *step) {
    uint32_t share = DIVIDE_UP(most_blocks(step), step->places);
    for (enum tier tier = 0; tier < RESIDENT_TIERS; tier++) {
        step->stride[tier] = cost_choose_stride(&device->target, step->program, tier);
        double ns =
            cost_of_blocks(&device->target, step->program, tier, MIN(step->stride[tier], share));
        step->stride_ns[tier] = (uint32_t)MIN(ns, 1e9);
        step->ns[tier] =
            (float)MIN(cost_of_blocks(&device->target, step->program, tier, share), 1e30);
    }
}

/* A narrow step follows what it depends on, and then needs no wait. Others of a level are laid
 * side by side, for as long as they fit. */
static void choose_place(struct planner *planner, struct step *step) {
    const struct batch *batch = planner->batch;
    const struct step *needed = step->last_needed ? &batch->steps[step->last_needed - 1] : NULL;

    if (step->places == 1 && needed && needed->places == 1 &&
        planner->levels_taken[needed->place] != step->level) {
        step->place = needed->place;
    } else {
        uint32_t places = batch->object.owner->device->info.workgroups;
        while (step->places == 1 && planner->next_place < places &&
               planner->levels_taken[planner->next_place] == step->level)
            planner->next_place++;
        step->place = planner->next_place + step->places <= places ? planner->next_place : 0;
        planner->next_place = step->place + step->places;
    }
    if (step->places == 1) planner->levels_taken[step->place] = step->level;
}

static void choose_wait(struct planner *planner, struct step *step) {
    struct mark wait = conflicts(planner, step, step->places == 1 ? step->place : -1);
    bool known = true;
    for (struct mark *waited = planner->waited + step->place;
         waited < planner->waited + step->place + step->places; waited++) {
        if (waited->last >= wait.last && waited->place <= wait.place &&
            waited->end_place >= wait.end_place)
            continue;
        known = false;
        if (wait.last) *waited = wait;
    }
    step->wait = known || !wait.last ? (struct mark){0} : wait;
    struct step *awaited = step->wait.last ? &planner->batch->steps[wait.last - 1] : NULL;
    if (awaited) awaited->gate = merge(awaited->gate, wait);
}

static void place_steps(struct planner *planner) {
    struct batch *batch = planner->batch;
    batch->cells = 0;
    for (uint32_t i = 0; i < batch->step_count; i++) {
        struct step *step = &batch->steps[i];
        if (i == 0 || step[-1].level != step->level) {
            const struct step *end = step;
            while (end < batch->steps + batch->step_count && end->level == step->level) end++;
            size_level(batch->object.owner->device, step, end);
            planner->next_place = 0;
        }
        step->gate = (struct mark){0};
        step->prefetch.cells = 0;
        step->offset = batch->cells;
        batch->cells += step_cells(step);
        step->last_needed = conflicts(planner, step, -1).last;
        estimate(batch->object.owner->device, step);
        choose_place(planner, step);
        choose_wait(planner, step);
        record(planner, step, (struct mark){i + 1, step->place, step->place + step->places});
    }
    batch->end_place = planner->all.end_place;
}

/* A large buffer that a step reads through, and no step writes: weights, most often. */
static struct span stream_of(const struct planner *planner, const struct step *step,
                             uint32_t index) {
    const struct touch *touch = &planner->touches[2UL * (step->first_view + index)];
    if (!step->program || index >= 64 || !(step->program->streams >> index & 1))
        return (struct span){0};
    for (uint64_t i = touch->start; i < MIN(touch->end, touch->start + WIDEST_ACCESS); i++)
        if (planner->segments[i].writer.last) return (struct span){0};
    return step->program->verified.buffers[index].reads;
}

/* While workgroups wait for one another memory is idle, so each wait fetches what comes next. A
 * stream is cut as the fetching step's places are, which for its own stream is about its shares. */
static void plan_prefetches(const struct planner *planner) {
    struct batch *batch = planner->batch;
    const struct step *reader = batch->steps, *end = batch->steps + batch->step_count;
    uint32_t index = 0;
    double covered = 0; /* the part of the reader's stream that earlier steps fetch */
    for (struct step *step = batch->steps; step < end; step++) {
        if (!step->wait.last || step->places < batch->object.owner->device->info.workgroups / 8)
            continue;
        if (reader < step) reader = step, index = 0, covered = 0;
        struct span stream = {0};
        while (reader < end && reader < step + LOOKAHEAD) {
            if (index == reader->view_count)
                reader++, index = 0;
            else if (stream = stream_of(planner, reader, index), stream.end)
                break;
            else
                index++;
        }
        uint64_t pitch = MIN((stream.end - stream.start) / step->places, UINT32_MAX) / 16 * 16;
        uint64_t skipped = (uint64_t)(covered * (double)pitch) / 16 * 16;
        uint64_t size =
            MIN(pitch - skipped, MIN(PREFETCH_BYTES / step->places / 16, UINT16_MAX) * 16);
        if (!size) continue;
        step->prefetch.view = reader->first_view + index;
        step->prefetch.offset = stream.start + skipped;
        step->prefetch.pitch = (uint32_t)pitch;
        step->prefetch.cells = (uint16_t)(size / sizeof(struct cell));
        covered = (double)(skipped + size) / (double)pitch;
        if (covered >= 1) index++, covered = 0;
    }
}

bool plan(struct batch *batch, struct error *error) {
    struct planner planner = {.batch = batch};
    planner.touches = calloc(2UL * batch->view_count + 1, sizeof *planner.touches);
    for (uint32_t i = 0; planner.touches && i < batch->step_count; i++)
        find_touches(&planner, &batch->steps[i]);
    bool ok = planner.touches && cut_segments(&planner);
    if (ok) {
        order_by_level(&planner);
        place_steps(&planner);
        if (!batch->object.owner->without->prefetch) plan_prefetches(&planner);
    }
    free(planner.touches);
    free(planner.segments);
    return ok || fail_memory(error);
}

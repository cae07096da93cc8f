/* A batch as the daemon holds it: checked against the session's objects, bound to addresses and
 * scalars, and planned. A batch that runs once is simply one that is not stored. */
#ifndef UOPD_BATCH_H
#define UOPD_BATCH_H

#include "daemon/cost.h"

/* Some steps, summed up: the last of them, and a range that holds all their places. */
struct mark {
    uint32_t last; /* counted from 1, so that {0} is none */
    uint16_t place, end_place;
};

/* A call, and the work item that it becomes. */
struct step {
    struct stored_program *program; /* NULL for a copy */
    uint32_t call, first_view, first_scalar, block_limit;
    uint16_t view_count, scalar_count;
    bool has_inputs, has_variables;

    /* From binding. */
    bool misaligned;
    struct grid grid;

    /* From planning. Marks count steps in their planned order. */
    uint32_t level;
    uint16_t place, places;
    struct mark wait;     /* for steps on other places */
    uint32_t last_needed; /* the last of all the steps that it depends on, from 1 */
    struct mark gate;     /* the places that count at its gate */
    struct {
        uint32_t view, pitch;
        uint64_t offset;
        uint16_t cells;
    } prefetch;
    uint32_t offset; /* cells from the first step's item to its own */
    uint32_t stride[RESIDENT_TIERS], stride_ns[RESIDENT_TIERS];
    float ns[RESIDENT_TIERS]; /* for the most blocks that it may have */

    struct kernel *pinned[2]; /* as the program's kernels */
};

struct batch {
    struct object object;
    struct step *steps; /* in planned order */
    uint32_t step_count, view_count, input_count, variable_count;
    uint16_t end_place; /* no step is placed at or beyond it */
    uint32_t cells;
    uint64_t runs;

    struct uopd_view *views;
    struct uopd_scalar *scalars;
    uint64_t *addresses;     /* of the views */
    int64_t *values;         /* of the scalars */
    struct buffer **buffers; /* those that views name, sorted */
    uint32_t buffer_count;

    struct span *inputs; /* as last bound */
    bool bound, planned;
    bool isolated; /* the plan takes it that no input shares a buffer with anything else */
};

/* Returns NULL if the batch is refused. */
struct batch *batch_create(struct owner *owner, const struct uopd_batch *description,
                           struct error *error);

/* Checks a run's inputs and variables, and plans again if they alias in a new way. */
bool batch_bind(struct batch *batch, const struct uopd_arguments *arguments, struct error *error);

static inline uint16_t step_cells(const struct step *step) {
    size_t arguments = step->program ? (size_t)step->view_count + step->scalar_count : 3;
    return (uint16_t)DIVIDE_UP(sizeof(struct item) + arguments * sizeof(uint64_t),
                               sizeof(struct cell));
}

static inline const char *step_name(const struct step *step) {
    return step->program ? step->program->verified.program.name : "copy";
}

#endif

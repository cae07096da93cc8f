/* A batch: what was asked for, checked and immutable. It names no buffer. Its views lie in slots,
 * one for each input and each buffer of its description, and a binding fills those.
 *
 *     batch      copy(slot 1 <- slot 0), scale(slot 2, slot 1)        what
 *     plan       step 0 on place 0, then step 1 on places 0 to 7      when and where
 *     binding    slot 0 = my input, slot 1 = scratch, slot 2 = ...    on which bytes
 */
#ifndef UOPD_BATCH_H
#define UOPD_BATCH_H

#include "daemon/store/buffer.h"
#include "daemon/store/stored_program.h"

struct slot {
    uint64_t size;   /* of its buffer, or as far as views reach into an input */
    uint64_t origin; /* where it starts if all lie end to end; for scratch, all scratch */
    uint32_t id;     /* of the buffer in the description; 0 for an input */
    uint32_t writer; /* the first call that may write to it, from 1; 0 for none */
    bool scratch;
};

struct view {
    uint32_t slot;
    uint64_t offset, size;
};

/* What the arguments decide about a call. */
struct shape {
    struct grid grid;
    bool misaligned;
};

struct call {
    struct stored_program *program; /* NULL for a copy, whose views are its target and source */
    const struct view *views;
    const struct uopd_scalar *scalars;
    uint16_t view_count, scalar_count;
    bool has_inputs, has_variables;
    uint32_t block_limit;
    uint32_t varying;   /* if it has either: its index among the batch's calls that do */
    struct shape shape; /* as far as that is known without them */
};

struct batch {
    struct object object;
    struct call *calls;
    struct view *views;
    struct uopd_scalar *scalars;
    struct slot *slots; /* the inputs come first */
    uint32_t *varying;  /* the calls that have inputs or variables */
    uint32_t call_count, view_count, slot_count, varying_count;
    uint32_t input_count, variable_count;
    uint64_t scratch_size;
    uint64_t pause_bytes; /* scratch starts with this many for each place, for paused blocks */
};

/* Returns NULL if the batch is refused. It keeps its programs alive. */
struct batch *batch_create(struct owner *owner, const struct ids *ids,
                           const struct uopd_batch *description, struct error *error);

/* Each checks one half of a call's arguments, and updates `shape`. `addresses` are the slots'. */
bool call_check_views(const struct call *call, const uint64_t *addresses, struct shape *shape,
                      struct error *error);
bool call_check_scalars(const struct call *call, const int64_t *variables, struct shape *shape,
                        struct error *error);

/* Puts "call N (NAME): " before the error's text, and returns false. */
bool batch_fail_at(const struct batch *batch, const struct call *call, struct error *error);

static inline int64_t scalar_value(const struct uopd_scalar *scalar, const int64_t *variables) {
    return scalar->variable ? variables[scalar->variable - 1] : scalar->value;
}

static inline const char *call_name(const struct call *call) {
    return call->program ? call->program->verified.program.name : "copy";
}

#endif

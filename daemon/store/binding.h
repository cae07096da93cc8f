/* A binding: the buffers and scalars that a plan runs with. Its buffers are fixed when it is made,
 * and each run gives it inputs, variables and scratch. Work items copy what they need of it, so it
 * may be bound again as soon as a run has been queued. */
#ifndef UOPD_BINDING_H
#define UOPD_BINDING_H

#include "daemon/store/plan.h"

struct binding {
    struct object object;
    const struct batch *batch;
    struct plan *plan;       /* for inputs that share a buffer with nothing else */
    struct plan *aliased;    /* for the present inputs, if they do; else NULL */
    struct buffer **buffers; /* by slot; NULL for inputs and scratch */
    uint64_t *addresses;     /* by slot */
    int64_t *variables;
    struct shape *shapes; /* of the batch's varying calls */

    bool bound;       /* the inputs' addresses have been checked */
    bool compiled;    /* with these shapes, every call has a kernel that is ready */
    bool writes_pool; /* which others write too, so that a run cannot be undone */
    uint64_t seals;   /* the store's, when the buffers were last checked */
    uint64_t scratch; /* the address that it was last lent */
    uint64_t runs;
    uint64_t *tally; /* NULL, or another count of its runs */
};

/* The caller then fills each slot that is neither an input nor scratch, with a buffer of its own
 * that has the slot's size. */
struct binding *binding_create(struct owner *owner, struct plan *plan, struct error *error);
void binding_fill(struct binding *binding, uint32_t slot, struct buffer *buffer);

/* Makes a batch and a plan, and binds them to the very buffers that the description names. */
struct binding *binding_of_description(struct owner *owner, const struct ids *ids,
                                       const struct uopd_batch *description, struct error *error);

/* Checks a run's arguments, and that it writes to nothing that is sealed. */
bool binding_bind(struct binding *binding, const struct ids *ids,
                  const struct uopd_arguments *arguments, struct error *error);

/* `address` has the batch's scratch_size bytes. */
void binding_lend_scratch(struct binding *binding, uint64_t address);

static inline struct plan *binding_plan(const struct binding *binding) {
    return binding->aliased ? binding->aliased : binding->plan;
}

static inline const struct shape *binding_shape(const struct binding *binding,
                                                const struct call *call) {
    return call->has_inputs || call->has_variables ? &binding->shapes[call->varying] : &call->shape;
}

#endif

/* Whether a step is interpreted or compiled. */
#ifndef UOPD_TIERS_H
#define UOPD_TIERS_H

#include "daemon/exec/stream.h"
#include "daemon/store/binding.h"

/* How much a run cares for compiled code. */
enum demand {
    DEMAND_IF_HOT, /* it runs once, but its programs may have run often */
    DEMAND_SOON,   /* it will run again */
    DEMAND_NOW,    /* it waits for the compiler */
};

/* How far tiers_prepare has come. Starts as {0}. */
struct preparation {
    bool asked;     /* every kernel that is wanted is on its way */
    uint32_t ready; /* so many steps can run */
};

/* Starts to compile a new program at once, if it is too large to interpret, or slow to. */
void tiers_anticipate(struct stream *stream, struct stored_program *program);

/* Sees to it that the plan is made, and that each step has a kernel, or bytecode on the device. */
enum progress tiers_prepare(struct preparation *preparation, struct stream *stream,
                            struct binding *binding, enum demand demand, struct error *error);

#endif

/* A plan: a batch with its dependencies and its placement. Once it is ready it never changes, and
 * any number of bindings may run it at once. */
#ifndef UOPD_PLAN_H
#define UOPD_PLAN_H

#include "daemon/store/planner.h"

struct plan {
    struct object object;
    struct batch *batch;
    struct step *steps; /* one for each call, in planned order */
    uint32_t cells;     /* of all their items */
    uint16_t end_place; /* no step is placed at or beyond it */

    /* While it is being made. */
    enum { PLAN_WANTED, PLAN_UNDER_WAY, PLAN_FAILED, PLAN_READY } state;
    uint64_t *addresses; /* may be NULL */
    struct chore chore;
    bool succeeded;
};

/* A plan for slots that lie apart, or unless that is NULL, for slots at just these `addresses`. */
struct plan *plan_create(struct owner *owner, struct batch *batch, const uint64_t *addresses,
                         struct error *error);

/* Makes it ready: at once if it is small, and otherwise on a helper thread. */
enum progress plan_prepare(struct plan *plan, struct error *error);

#endif

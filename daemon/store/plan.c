#include "daemon/store/plan.h"

#include <string.h>

/* Up to about 100 microseconds' worth, which is what the trip to a helper thread would take. */
enum { VIEWS_ON_THE_LOOP = 400 };

static void destroy(struct object *object) {
    object_release(((struct plan *)object)->batch);
}

static size_t lay_out(struct plan *plan, const struct batch *batch, bool has_addresses) {
    size_t size = sizeof *plan;
    LAY_OUT(plan, steps, batch->call_count, size);
    if (has_addresses) LAY_OUT(plan, addresses, batch->slot_count, size);
    return size;
}

struct plan *plan_create(struct owner *owner, struct batch *batch, const uint64_t *addresses,
                         struct error *error) {
    struct plan *plan =
        object_create(owner, lay_out(NULL, batch, addresses), (struct usage){0}, destroy, error);
    if (!plan) return NULL;
    lay_out(plan, batch, addresses);
    plan->batch = object_hold(batch);
    if (addresses) memcpy(plan->addresses, addresses, batch->slot_count * sizeof *addresses);
    return plan;
}

static void work(struct chore *chore) {
    struct plan *plan = CONTAINER_OF(chore, struct plan, chore);
    plan->succeeded = plan_steps(plan->object.owner, plan->batch, plan->addresses, plan->steps);
    for (uint32_t i = 0; plan->succeeded && i < plan->batch->call_count; i++) {
        const struct step *step = &plan->steps[i];
        plan->cells += step->cells;
        plan->end_place = MAX(plan->end_place, step->place + step->places);
    }
}

static void done(struct chore *chore) {
    struct plan *plan = CONTAINER_OF(chore, struct plan, chore);
    plan->state = plan->succeeded ? PLAN_READY : PLAN_FAILED;
    object_release(plan);
}

enum progress plan_prepare(struct plan *plan, struct error *error) {
    const struct batch *batch = plan->batch;
    if (plan->state == PLAN_WANTED && batch->view_count + batch->call_count <= VIEWS_ON_THE_LOOP) {
        work(&plan->chore);
        plan->state = plan->succeeded ? PLAN_READY : PLAN_FAILED;
    } else if (plan->state == PLAN_WANTED) {
        object_hold(plan);
        plan->state = PLAN_UNDER_WAY;
        plan->chore = (struct chore){.work = work, .done = done};
        resident_add_chore(plan->object.owner->store->pool->resident, &plan->chore);
    }
    if (plan->state != PLAN_FAILED) return plan->state == PLAN_READY ? FINISHED : BLOCKED;
    plan->state = PLAN_WANTED; /* for the next run */
    return fail_memory(error);
}

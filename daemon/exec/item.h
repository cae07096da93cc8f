/* From a step of a plan, and a binding, to the work item that the worker reads. */
#ifndef UOPD_ITEM_H
#define UOPD_ITEM_H

#include "daemon/store/binding.h"

/* The call's kernel, if it is to run compiled. */
static inline struct kernel *ready_kernel(const struct binding *binding, const struct call *call) {
    if (!call->program) return NULL;
    struct kernel *kernel = call->program->kernels[binding_shape(binding, call)->misaligned];
    return kernel && kernel->state == KERNEL_READY ? kernel : NULL;
}

/* Writes the item, and after it its arguments; all but its wait. `kernel` is from ready_kernel. */
void item_of_step(const struct binding *binding, const struct step *step,
                  const struct kernel *kernel, struct item *item);

/* Writes the step's prefetches into the item's last cells, which only the worker reads. */
void item_add_prefetches(const struct binding *binding, const struct step *step, struct item *item);

#endif

/* What Linux shows of a vendor's cards. To a process that cannot reach its card, a vendor's library
 * says that there is none. This tells that from a machine which has none. */
#ifndef UOPD_KERNEL_DRIVER_H
#define UOPD_KERNEL_DRIVER_H

#include "protocol/base/error.h"

struct kernel_driver {
    const char *module, *node;
    unsigned long pci_vendor;
    const char *const *filters; /* the variables that choose among its cards, up to a NULL */
};
extern const struct kernel_driver amdgpu_module, nvidia_module;

/* Whether there is a card for it, which no other driver has taken and the user has not hidden. */
bool kernel_driver_has_card(const struct kernel_driver *driver);

/* Fails if it has yet to take up such a card, or if this process cannot open its node. */
bool kernel_driver_check(const struct kernel_driver *driver, struct error *error);

#endif

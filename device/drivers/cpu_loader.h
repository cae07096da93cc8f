/* Puts a compiled program, which is a small shared library, into memory.
 *
 * dlopen takes five of a process's 65,530 maps for each library, and searches all the others as it
 * adds one. Here a program is one anonymous read-only map, which the kernel joins to its
 * neighbours. So it may have no variables of its own, and no constructors. */
#ifndef UOPD_CPU_LOADER_H
#define UOPD_CPU_LOADER_H

#include "device/drivers/device.h"

/* `image` is the toolchain's output, and is trusted as the code in it is. */
bool cpu_load(struct device *device, const struct bytes *image, const char *function,
              struct module *module, struct error *error);
void cpu_unload(struct device *device, struct module *module);

#endif

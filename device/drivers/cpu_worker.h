/* The worker, built for the CPU. */
#ifndef UOPD_CPU_WORKER_H
#define UOPD_CPU_WORKER_H

#include "device/drivers/device.h"

/* How much memory a workgroup needs to itself. */
size_t cpu_memory_size(void);

/* Plays one workgroup, to the end of the launch. Returns false if it came too late to join. */
bool cpu_work(const struct device *device, void *memory, const struct launch *launch);

#endif

#include "device/cpu_worker.h"

#include <sched.h>

#include "device/kernel/target_cpu.h"
#include "protocol/clock.h"

static _Thread_local const struct device *this_device;
static _Thread_local u64 *this_register_file;

DEVICE u64 *register_file(void) {
    return this_register_file;
}

/* The awaited thread may need this very core. */
DEVICE void relax(void) {
    sched_yield();
}

DEVICE void wake_host(void) {
    if (this_device->wake) this_device->wake(this_device->context);
}

#include "device/kernel/worker.h"

struct cpu_memory {
    struct workgroup workgroup;
    u8 local[CPU_LOCAL_BYTES];
    u64 registers[CPU_REGISTERS];
};

/* Each program is a library of its own, so an item's code is simply an address. */
u32 run_compiled(PROGRAM_PARAMETERS) {
    return ((u32(*)(PROGRAM_PARAMETERS))item->code)(PROGRAM_ARGUMENTS);
}

size_t cpu_memory_size(void) {
    return sizeof(struct cpu_memory);
}

void cpu_work(const struct device *device, void *memory, const struct launch *launch) {
    this_device = device;
    this_register_file = ((struct cpu_memory *)memory)->registers;
    work(memory, launch);
}

#include "device/drivers/cpu_worker.h"

#include <sched.h>
#include <sys/resource.h>
#include <time.h>

#include "device/kernel/target_cpu.h"
#include "protocol/base/clock.h"

static _Thread_local const struct device *this_device;
static _Thread_local const struct board *this_board;
static _Thread_local u64 *this_register_file;

DEVICE u64 *register_file(void) {
    return this_register_file;
}

#define SPIN_NS (10 * MICROSECOND)     /* most waits for another core are shorter */
#define SAME_WAIT_NS (2 * MICROSECOND) /* between two calls of relax */
#define TIME_SLICE_NS MILLISECOND
#define CROWDED_NS (100 * MILLISECOND)
#define NAP_NS (20 * MICROSECOND)

static bool work_is_under_way(void) {
    return (u32)load_relaxed(&this_board->doorbells[ATTENTION]) != 0;
}

static long times_displaced(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nivcsw : 0;
}

/* Returns whether another thread then kept the core for long. A hypervisor that does is no reason
 * to nap: it is slower still to wake a core that has gone idle. */
static bool yield_is_costly(u64 now) {
    long before = times_displaced();
    sched_yield();
    return clock_ns() - now > TIME_SLICE_NS && times_displaced() != before;
}

/* The awaited thread may need this very core, so a long wait yields it. But a busy stranger then
 * keeps it for a whole time slice, while it must give way to a thread that wakes. So once that has
 * held up work, waits are naps for a while. */
DEVICE void relax(void) {
    static _Thread_local u64 began, left, crowded_until;
    u64 now = clock_ns();
    bool working = work_is_under_way();
    if (now - left > SAME_WAIT_NS) began = now;
    left = now;
    if (working && now - began < SPIN_NS) return;
    if (now < crowded_until)
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    else if (yield_is_costly(now) && working && work_is_under_way())
        crowded_until = now + CROWDED_NS;
    left = clock_ns();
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

bool cpu_work(const struct device *device, void *memory, const struct launch *launch) {
    this_device = device;
    this_board = global_at(struct board, launch->board);
    this_register_file = ((struct cpu_memory *)memory)->registers;
    work(memory, launch);
    return ((struct workgroup *)memory)->arrival < ROLL_CLOSED;
}

/* Without the emulator, the stand-in runs the worker's own source in place of the code object, as
 * the one workgroup that is resident. Rings, copies and parking are real, and so are interpreted
 * programs of one block and no shuffle or wmma. Compiled and native programs do nothing. */
#include <unistd.h>

#include "device/kernel/target_cpu.h"
#include "protocol/base/clock.h"
#include "tests/hip/stand_in.h"

DEVICE u64 *register_file(void) {
    static u64 registers[CPU_REGISTERS];
    return registers;
}

DEVICE void relax(void) {
    usleep(50);
}

DEVICE void wake_host(void) {}

#include "device/kernel/worker.h"

u32 run_compiled(PROGRAM_PARAMETERS) {
    (void)item, (void)local, (void)first, (void)end, (void)pause;
    return 0;
}

bool run_on_host(const struct job *job) {
    static struct {
        struct workgroup workgroup;
        u8 local[CPU_LOCAL_BYTES];
    } memory;
    if (job->is_worker) work(&memory.workgroup, &job->argument.worker);
    return true;
}

/* How a block in a long loop is set aside for other work, and taken up again, in either tier.
 *
 * At the top of such a loop a thread counts its ops, and after each slice of them looks whether its
 * workgroup is wanted elsewhere. If so, the threads write what they hold to device memory, and the
 * program returns. The worker later calls it for the same blocks, with `resumes` set. */
#ifndef UOPD_PAUSE_H
#define UOPD_PAUSE_H

#include "device/kernel/arithmetic.h"

/* Once it has said yes, it does so for the rest of the call. */
DEVICE flag must_pause(const LOCAL struct pause *pause, u32 *fuel, u32 ops) {
    if ((*fuel += ops) < pause->slice_ops) return 0;
    flag wanted = (load_relaxed(global_at(u64, pause->attention)) & pause->others) != 0;
    *fuel = wanted ? pause->slice_ops : 0;
    return wanted;
}

DEVICE void keep_local(const LOCAL struct pause *pause, LOCAL u8 *local, u32 bytes, flag saving) {
    GLOBAL u64 *kept = global_at(u64, pause->memory);
    barrier();
    for (u32 i = thread_index(); i < bytes / 8; i += WORKGROUP_THREADS)
        if (saving)
            kept[i] = ((LOCAL u64 *)local)[i];
        else
            ((LOCAL u64 *)local)[i] = kept[i];
    barrier();
}

/* Moves a thread's value to or from its word in a row. `words` is its word in the first. */
#define KEEP(type, value, row)                                                                     \
    (saving ? (void)(*(GLOBAL type *)(words + (u64)(row)*pitch) = (value))                         \
            : (void)((value) = *(GLOBAL type *)(words + (u64)(row)*pitch)))

#endif

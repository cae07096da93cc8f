/* Copies and fills. The worker does them all, to and from host memory too, so that they are ordered
 * with programs by the same means, and nothing depends on the driver's own queues. */
#ifndef UOPD_COPY_H
#define UOPD_COPY_H

#include "device/kernel/block.h"

#ifdef TARGET_CPU
DEVICE void copy_bytes(u64 target, u64 source, u32 size) {
    if (source)
        __builtin_memcpy(global_at(u8, target), global_at(u8, source), size);
    else
        __builtin_memset(global_at(u8, target), 0, size);
}
#else
enum { LOADS_IN_FLIGHT = 4 };

DEVICE void copy_bytes(u64 target, u64 source, u32 size) {
    u32 cells = (target | source) % sizeof(struct cell) ? 0 : size / sizeof(struct cell);
    for (u32 start = thread_index(); start < cells; start += LOADS_IN_FLIGHT * WORKGROUP_THREADS) {
        struct cell held[LOADS_IN_FLIGHT] = {};
        for (u32 n = 0, i = start; n < LOADS_IN_FLIGHT; n++, i += WORKGROUP_THREADS)
            if (source && i < cells) copy_cell(&held[n], global_at(struct cell, source) + i);
        for (u32 n = 0, i = start; n < LOADS_IN_FLIGHT; n++, i += WORKGROUP_THREADS)
            if (i < cells) copy_cell(global_at(struct cell, target) + i, &held[n]);
    }
    u32 done = cells * sizeof(struct cell);
    EACH_INDEX (i, size - done)
        global_at(u8, target)[done + i] = source ? global_at(u8, source)[done + i] : 0;
}
#endif

DEVICE void copy_blocks(const LOCAL struct item *item, u32 first, u32 end) {
    u64 start = (u64)first * COPY_BLOCK_BYTES, stop = (u64)end * COPY_BLOCK_BYTES;
    u64 source = argument(item, 1), size = argument(item, 2);
    copy_bytes(argument(item, 0) + start, source ? source + start : 0,
               (u32)((stop < size ? stop : size) - start));
}

#endif

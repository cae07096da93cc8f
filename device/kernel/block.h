/* How a workgroup runs blocks, in either tier.
 *
 * A GPU workgroup splits into groups of threads, each the size of a block, and runs one block on
 * each in a round. There are no barriers for part of a workgroup on AMD, so every barrier is met by
 * all of it, and threads without a block go through the motions. Code between barriers stands under
 * EACH_THREAD, which on a GPU leaves out those threads, and on a CPU loops over the block's. */
#ifndef UOPD_BLOCK_H
#define UOPD_BLOCK_H

#include "device/kernel/pause.h"

/* Shares the indices below `count` among the workgroup's threads. */
#define EACH_INDEX(index, count)                                                                   \
    for (u32 index = thread_index(); index < (count); index += WORKGROUP_THREADS)

/* A value that lives across a barrier has COPIES(threads) copies, of which COPY is this thread's.
 */
#ifdef TARGET_CPU
#define EACH_THREAD(threads, active) for (u32 thread = 0; thread < (threads); thread++)
#define COPIES(threads) (threads)
#define COPY thread
#define UNROLLED _Pragma("GCC unroll 128")
#else
#define EACH_THREAD(threads, active) if (u32 thread = thread_index() % (threads); active)
#define COPIES(threads) 1
#define COPY 0
#define UNROLLED _Pragma("unroll")
#endif

#ifndef CONVERGE
#define CONVERGE() (void)0
#endif
#ifndef LIGHT_CALL
#define LIGHT_CALL
#endif
#ifdef NATIVE /* the program is launched on its own, and its item is the kernel's argument */
#define ITEM_SPACE
#else
#define ITEM_SPACE LOCAL
#endif

/* A program runs blocks [first, end) of an item. It returns 0, or one more than the index of a uop
 * whose access failed its check, and was left out. */
#define PROGRAM_PARAMETERS                                                                         \
    const ITEM_SPACE struct item *item, LOCAL u8 *local, u32 first, u32 end,                       \
        LOCAL struct pause *pause
#define PROGRAM_ARGUMENTS item, local, first, end, pause

typedef u32 (*program_entry)(PROGRAM_PARAMETERS);

DEVICE u64 argument(const ITEM_SPACE struct item *item, u32 index) {
    return ((const ITEM_SPACE u64 *)(item + 1))[index];
}

/* C++ cannot assign a struct between address spaces. */
#define copy_cell(target, source)                                                                  \
    do {                                                                                           \
        u64 low = (source)->low, high = (source)->high;                                            \
        (target)->low = low, (target)->high = high;                                                \
    } while (0)

#ifndef TARGET_CPU
DEVICE u64 shuffle_wide(u64 bits, u32 mask) {
    return (u64)shuffle((u32)(bits >> 32), mask) << 32 | shuffle((u32)bits, mask);
}

/* One at a time: NVRTC 13.0 can loop for ever on copies of whole vectors of 16-bit lanes. */
DEVICE void copy_words(u32 *words, const void *vector, u32 bytes) {
#pragma unroll
    for (u32 i = 0; i < bytes / 4; i++) copy_bits(&words[i], (const u32 *)vector + i, 4);
}

/* c += a @ b, on vectors. Matrix instructions take their fragments as 32-bit words. */
#define WMMA(multiply, a, b, c)                                                                    \
    do {                                                                                           \
        u32 words[3][8];                                                                           \
        copy_words(words[0], &(a), sizeof(a));                                                     \
        copy_words(words[1], &(b), sizeof(b));                                                     \
        copy_words(words[2], &(c), sizeof(c));                                                     \
        multiply(words[0], words[1], words[2]);                                                    \
        copy_bits(&(c), words[2], sizeof(c));                                                      \
    } while (0)
#endif

/* The bits of a vector, which move in one access. */
#define WORDS(count)                                                                               \
    typedef struct __attribute__((aligned(4 * (count)))) {                                         \
        u32 word[count];                                                                           \
    } words##count
WORDS(1);
WORDS(2);
WORDS(4);

/* From a buffer that is aligned only to a narrower dtype. */
DEVICE u64 load_bytes(const GLOBAL u8 *bytes, u32 count) {
    u64 bits = 0;
    while (count--) bits = bits << 8 | bytes[count];
    return bits;
}

/* Blocks are numbered with axis 0 varying fastest. */
DEVICE u32 block_index(u32 block, u32 axis, u32 grid_x, u32 grid_y) {
    return axis == 0   ? block % grid_x
           : axis == 1 ? block / grid_x % grid_y
                       : block / grid_x / grid_y;
}

/* So that no program sees what another left there. */
DEVICE void clear_local(LOCAL u8 *local, u32 bytes, u32 threads) {
    for (u32 i = thread_index(); i < bytes / 8; i += threads) ((LOCAL u64 *)local)[i] = 0;
    barrier();
}

DEVICE void report_fault(u64 address, u32 position, u32 fault) {
    if (fault) host_store_release(global_at(u64, address), (u64)position << 32 | fault);
}

/* Generated source defines run_blocks, and then names its entry point with one of these. */
#define RESIDENT_ENTRY(name)                                                                       \
    LIGHT_CALL EXPORT u32 name(PROGRAM_PARAMETERS) {                                               \
        assume_local(item);                                                                        \
        assume_local(local);                                                                       \
        assume_local(pause);                                                                       \
        return run_blocks(PROGRAM_ARGUMENTS);                                                      \
    }
#define NATIVE_ENTRY(name)                                                                         \
    KERNEL(WORKGROUP_THREADS) void name(const struct native_launch launch) {                       \
        u32 first = launch.first + workgroup_index() * GROUPS;                                     \
        u32 end = launch.end - first < GROUPS ? launch.end : first + GROUPS;                       \
        report_fault(launch.fault, launch.position,                                                \
                     run_blocks(&launch.item, local_memory(), first, end, 0));                     \
    }

#endif

/* What the shared device source needs of a target, for AMD's gfx11, gfx12, gfx90a, gfx942 and
 * gfx950. The compiler's process defines COUNTER_KILOHERTZ ahead of it. */
#ifndef UOPD_TARGET_H
#define UOPD_TARGET_H

#include "device/kernel/abi.h"

#define TARGET_HIP 1
#define DEVICE static __device__ inline __attribute__((always_inline))
/* Left to the compiler to inline, since a call makes pointers to the stack flat ones. */
#define DEVICE_CALL static __device__
#ifdef ALONE /* a program compiled on trial, with no kernel to call it */
#define EXPORT extern "C" __device__ __attribute__((used))
#else
#define EXPORT extern "C" __device__ __attribute__((noinline))
#endif
#define KERNEL(threads)                                                                            \
    extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(threads, threads)))
#define GLOBAL __attribute__((address_space(1)))
#define LOCAL __attribute__((address_space(3)))
#define WORKGROUP_THREADS ((u32)GPU_THREADS)
#define LOCAL_BYTES GPU_LOCAL_BYTES
#define VECTOR(name, type, lanes, alignment)                                                       \
    typedef type name __attribute__((ext_vector_type(lanes), aligned(alignment)))
#define LANE(vector, lane) (vector)[lane]

#ifdef __GFX9__
#define WAVE_THREADS 64U
#define wave_ballot __builtin_amdgcn_ballot_w64
#elif defined(__GFX11__) || defined(__GFX12__)
#define WAVE_THREADS 32U
#define wave_ballot __builtin_amdgcn_ballot_w32
#else
#error "the worker knows gfx11, gfx12, gfx90a, gfx942 and gfx950"
#endif

typedef bool flag;

#define global_at(type, address) ((GLOBAL type *)(address))

/* On gfx942 a kernel needs the most vector registers of any of its functions plus the most
 * accumulators, which must come to 256 or fewer. Naming the 128th accumulator has a function keep
 * to half of each: LLVM up to 21 splits them evenly if any is named, and later releases set aside
 * as many as are. Every function of a generation does so, through assume_local or local_memory. */
#if defined(__GFX9__) && !defined(NATIVE) && !defined(ALONE)
#define halve_registers() ({ asm volatile("" ::: "a127"); })
#else
#define halve_registers() (void)0
#endif

/* The compiler takes a function's arguments to differ from thread to thread. What it knows to be
 * the same it keeps in scalar registers, and branches on without masking. */
#define uniform(word) ((u32)__builtin_amdgcn_readfirstlane((int)(word)))
#define assume_local(pointer)                                                                      \
    (halve_registers(), pointer = (decltype(pointer))(u64)uniform((u64)(pointer)))

/* All of the workgroup's local memory, whose size the launch gives. */
extern "C" __shared__ __attribute__((aligned(128))) u8 local_cells[];
DEVICE LOCAL u8 *local_memory(void) {
    /* If the compiler knew the address, programs would fetch it from a table on every call. */
    LOCAL u8 *start = (LOCAL u8 *)local_cells;
    asm("" : "+s"(start));
    halve_registers();
    return start;
}
DEVICE u32 thread_index(void) {
    return __builtin_amdgcn_workitem_id_x();
}
DEVICE u32 workgroup_index(void) {
    return __builtin_amdgcn_workgroup_id_x();
}

/* s_barrier alone orders no memory. The fences also carry one thread's acquire, and the others'
 * stores, across the workgroup. */
DEVICE void barrier(void) {
#ifdef __GFX9__
    /* Here the fence leaves stores in flight, where another wave's release might pass them. */
    enum { NO_VECTOR_ACCESS_PENDING = 0x0f70 };
    __builtin_amdgcn_s_waitcnt(NO_VECTOR_ACCESS_PENDING);
#endif
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/* A barrier cannot vote here, so each wave writes its vote down. */
DEVICE flag any_wave(flag vote, u32 waves) {
    static __shared__ __attribute__((aligned(16))) u8 votes[1024 / WAVE_THREADS];
    u32 any = 0;
    votes[thread_index() / WAVE_THREADS] = wave_ballot(vote) != 0;
    barrier();
    for (u32 wave = 0; wave < waves; wave++) any |= votes[wave];
    barrier();
    return uniform(any);
}
#define any_thread(vote) any_wave(vote, (WORKGROUP_THREADS + WAVE_THREADS - 1) / WAVE_THREADS)

DEVICE u32 shuffle(u32 bits, u32 mask) {
    return __builtin_amdgcn_ds_bpermute((thread_index() % WAVE_THREADS ^ mask) * 4, bits);
}

/* The real-time counter keeps the rate that the runtime reports, whatever the core's clock does. */
DEVICE u64 clock_ns(void) {
#ifdef __GFX9__
    u64 ticks = __builtin_amdgcn_s_memrealtime();
#else
    enum { MESSAGE_GET_REALTIME = 0x83 };
    u64 ticks = __builtin_amdgcn_s_sendmsg_rtnl(MESSAGE_GET_REALTIME);
#endif
    /* A tick lasts some whole nanoseconds, and a fraction of one that has 32 bits. */
    constexpr u64 TICK = (1000000UL << 32) / COUNTER_KILOHERTZ, FRACTION = (u32)TICK;
    return ticks * (TICK >> 32) + (ticks >> 32) * FRACTION + ((u32)ticks * FRACTION >> 32);
}
DEVICE void relax(void) {
    __builtin_amdgcn_s_sleep(1); /* 64 cycles for the other waves */
}
DEVICE void wake_host(void) {} /* the host polls */

/* Agent scope reaches every die of the card. Host memory gets only loads and stores, since
 * read-modify-write over PCIe depends on the motherboard. */
#if __has_builtin(__scoped_atomic_load_n)
#define AGENT __MEMORY_SCOPE_DEVICE
#define SYSTEM __MEMORY_SCOPE_SYSTEM
#define WORKGROUP __MEMORY_SCOPE_WRKGRP
#define scoped_load __scoped_atomic_load_n
#define scoped_store __scoped_atomic_store_n
#define scoped_fetch(op) __scoped_atomic_fetch_##op
#else /* before LLVM 18; later releases deprecate these */
#define AGENT __HIP_MEMORY_SCOPE_AGENT
#define SYSTEM __HIP_MEMORY_SCOPE_SYSTEM
#define WORKGROUP __HIP_MEMORY_SCOPE_WORKGROUP
#define scoped_load __hip_atomic_load
#define scoped_store __hip_atomic_store
#define scoped_fetch(op) __hip_atomic_fetch_##op
#endif
#define load_relaxed(pointer) scoped_load(pointer, __ATOMIC_RELAXED, AGENT)
#define store_release(pointer, value) scoped_store(pointer, value, __ATOMIC_RELEASE, AGENT)
#define host_store_release(pointer, value) scoped_store(pointer, value, __ATOMIC_RELEASE, SYSTEM)
#define host_store_relaxed(pointer, value) scoped_store(pointer, value, __ATOMIC_RELAXED, SYSTEM)
#define fetch_add(pointer, value) scoped_fetch(add)(pointer, value, __ATOMIC_RELAXED, AGENT)
#define add_release(pointer, value) scoped_fetch(add)(pointer, value, __ATOMIC_RELEASE, AGENT)
#define local_or(pointer, value) scoped_fetch(or)(pointer, value, __ATOMIC_RELAXED, WORKGROUP)
#define local_max(pointer, value) scoped_fetch(max)(pointer, value, __ATOMIC_RELAXED, WORKGROUP)

/* An acquire invalidates caches that working workgroups share, on gfx942 a die's whole L2. So polls
 * are relaxed, and a fence follows the one that succeeds. */
#define load_polled load_relaxed
#define acquire_polled() __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent")
#define host_load_polled(pointer) scoped_load(pointer, __ATOMIC_RELAXED, SYSTEM)
#define host_acquire_polled() __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "")

#define prefetch_bytes(address, size) (void)0
#define LOAD_ONCE(cell) (cell)

#define FLOAT_FUNCTION(name) name
#define copy_bits __builtin_memcpy
#define lowest_bit(mask) ((u32)__builtin_ctz(mask))

#define TARGET_HAS_F16 1
DEVICE f32 widen_f16(u16 bits) {
    return __builtin_bit_cast(_Float16, bits);
}
DEVICE u16 narrow_f16(f32 wide) {
    /* Merged with the op that made it, the conversion might round unlike the interpreter's. */
    asm("" : "+v"(wide));
    return __builtin_bit_cast(u16, (_Float16)wide);
}

/* A matrix instruction works on the bits of its fragments, packed in 32-bit words. It pays no heed
 * to the mask of active lanes, so a wave with none must jump over it: the first empty asm sees to
 * that. The second keeps it from sinking into a branch that only some lanes take to use its sum. */
#define MATRIX(form, builtin, element, lanes, sums, ...)                                           \
    DEVICE void wmma_##form(const u32 *a, const u32 *b, u32 *c) {                                  \
        VECTOR(factor, element, lanes, 4);                                                         \
        VECTOR(product, f32, sums, 4);                                                             \
        factor left, right;                                                                        \
        product sum;                                                                               \
        copy_bits(&left, a, sizeof left);                                                          \
        copy_bits(&right, b, sizeof right);                                                        \
        copy_bits(&sum, c, sizeof sum);                                                            \
        asm("" : "+v"(sum));                                                                       \
        sum = __builtin_amdgcn_##builtin(left, right, sum, ##__VA_ARGS__);                         \
        asm volatile("" : "+v"(sum));                                                              \
        copy_bits(c, &sum, sizeof sum);                                                            \
    }
#ifdef __GFX11__
#define MATRIX_FORMS FORMS_RDNA3
MATRIX(RDNA3_F16_F32, wmma_f32_16x16x16_f16_w32, _Float16, 16, 8)
MATRIX(RDNA3_BF16_F32, wmma_f32_16x16x16_bf16_w32, i16, 16, 8)
#elif defined(__GFX12__)
#define MATRIX_FORMS FORMS_RDNA4
MATRIX(RDNA4_F16_F32, wmma_f32_16x16x16_f16_w32_gfx12, _Float16, 8, 8)
MATRIX(RDNA4_BF16_F32, wmma_f32_16x16x16_bf16_w32_gfx12, i16, 8, 8)
#else
#define MATRIX_FORMS FORMS_CDNA3
MATRIX(CDNA_K16_F16_F32, mfma_f32_16x16x16f16, _Float16, 4, 4, 0, 0, 0)
MATRIX(CDNA_K16_BF16_F32, mfma_f32_16x16x16bf16_1k, i16, 4, 4, 0, 0, 0)
#endif

#endif

/* What the shared device source needs of a target, for the CPU. A workgroup is one host thread,
 * which plays a block's threads one after another, from barrier to barrier. */
#ifndef UOPD_TARGET_H
#define UOPD_TARGET_H

#include "device/kernel/abi.h"

#define TARGET_CPU 1
#define DEVICE static inline __attribute__((always_inline, unused))
#define DEVICE_CALL static __attribute__((noinline, unused))
#define EXPORT __attribute__((visibility("default")))
#define GLOBAL
#define LOCAL
#define WORKGROUP_THREADS 1U
#define LOCAL_BYTES CPU_LOCAL_BYTES
#define VECTOR(name, type, lanes, alignment)                                                       \
    typedef type name __attribute__((vector_size(sizeof(type) * (lanes)), aligned(alignment)))
#define LANE(vector, lane) (vector)[lane]
#define MATRIX_FORMS(X)

typedef _Bool flag;

#define global_at(type, address) ((type *)(address))
#define assume_local(pointer) (void)(pointer)

DEVICE u32 thread_index(void) {
    return 0;
}
DEVICE void barrier(void) {}
DEVICE flag any_thread(flag vote) {
    return vote;
}

#define load_relaxed(pointer) __atomic_load_n(pointer, __ATOMIC_RELAXED)
#define load_acquire(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define store_release(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define host_load_acquire load_acquire
#define host_store_release store_release
#define host_store_relaxed store_release
#define fetch_add(pointer, value) __atomic_fetch_add(pointer, value, __ATOMIC_ACQ_REL)
#define local_or(pointer, value) (*(pointer) |= (value))
#define local_max(pointer, value) (*(pointer) = *(pointer) > (value) ? *(pointer) : (value))

#define FLOAT_FUNCTION(name) __builtin_##name
#define copy_bits __builtin_memcpy
#define lowest_bit(mask) ((u32)__builtin_ctz(mask))

#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
#define TARGET_HAS_F16 1
DEVICE f32 widen_f16(u16 bits) {
    __fp16 value;
    copy_bits(&value, &bits, sizeof bits);
    return value;
}
DEVICE u16 narrow_f16(f32 wide) {
    __fp16 value = wide;
    u16 bits;
    copy_bits(&bits, &value, sizeof bits);
    return bits;
}
#endif

#endif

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
/* Each poll acquires, which costs little here. ThreadSanitizer would not follow a fence. */
#define load_polled(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define acquire_polled() (void)0
#define store_release(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define host_load_polled load_polled
#define host_acquire_polled acquire_polled
#define host_store_release store_release
#define host_store_relaxed store_release
#define fetch_add(pointer, value) __atomic_fetch_add(pointer, value, __ATOMIC_ACQ_REL)
#define add_release fetch_add
#define prefetch_bytes(address, size) (void)0
#define LOAD_ONCE(cell) (cell)
#define local_or(pointer, value) (*(pointer) |= (value))
#define local_max(pointer, value) (*(pointer) = *(pointer) > (value) ? *(pointer) : (value))

#define FLOAT_FUNCTION(name) __builtin_##name
#define copy_bits __builtin_memcpy
#define lowest_bit(mask) ((u32)__builtin_ctz(mask))

#if defined(__F16C__) && !defined(__clang__)
#define TARGET_HAS_F16 1
typedef i16 f16_register __attribute__((vector_size(16)));
typedef f32 f32_register __attribute__((vector_size(16)));
DEVICE f32 widen_f16(u16 bits) {
    return __builtin_ia32_vcvtph2ps((f16_register){(i16)bits})[0];
}
DEVICE u16 narrow_f16(f32 wide) {
    return (u16)__builtin_ia32_vcvtps2ph((f32_register){wide}, 0)[0];
}
#elif defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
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

/* ---- SIMD groups (see cpu_simd.h). Each program has its own width, so these are macros. ---- */

#ifdef __AVX512F__
#define SIMD_WIDTH THREADS
#else
#define SIMD_WIDTH 8
#endif

#define SIMD_TYPE(type)                                                                            \
    typedef type type##_simd __attribute__((vector_size(sizeof(type) * SIMD_WIDTH), aligned(1)));
#define SIMD_PAIR(width) SIMD_TYPE(i##width) SIMD_TYPE(u##width)
#define SIMD_TYPES                                                                                 \
    SIMD_PAIR(8) SIMD_PAIR(16) SIMD_PAIR(32) SIMD_PAIR(64) SIMD_TYPE(f32) SIMD_TYPE(f64)

#define EACH_MEMBER(member)                                                                        \
    _Pragma("GCC unroll 16") for (u32 member = 0; member < SIMD_WIDTH; member++)

/* Builds a vector by evaluating `expression` for each `member` of the group. */
#define GATHER(type, expression)                                                                   \
    ({                                                                                             \
        type gathered = {0};                                                                       \
        EACH_MEMBER (member) gathered[member] = (expression);                                      \
        gathered;                                                                                  \
    })

#define SPLAT(type, scalar) ((scalar) - (type){0}) /* adding zero would lose the sign of -0 */
#define CONVERT(type, vector) __builtin_convertvector(vector, type)
#define SELECT(bits, mask, a, b)                                                                   \
    (((bits)(a)&CONVERT(bits, mask)) | ((bits)(b) & ~CONVERT(bits, mask)))

#define simd_members()                                                                             \
    (*(const i32_simd *)(const i32[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define simd_adjacent(index, mask)                                                                 \
    !simd_any(                                                                                     \
        CONVERT(i32_simd, (index) != (index)[0] + CONVERT(__typeof__(index), simd_members())) &    \
        (mask))
#define simd_fits(first, limit) ((first) < (limit) && (first) + SIMD_WIDTH <= (limit))

#define simd_i32_of_f32(x)                                                                         \
    SELECT(                                                                                        \
        i32_simd, (x) >= 0x1p31F, SPLAT(i32_simd, 0x7fffffff),                                     \
        SELECT(i32_simd, (x) <= -0x1p31F, SPLAT(i32_simd, -0x7fffffff - 1),                        \
               CONVERT(i32_simd, (f32_simd)((i32_simd)(x) & ((x) > -0x1p31F) & ((x) < 0x1p31F)))))

#define simd_widen_bf16(x) ((f32_simd)((u32_simd)simd_widen_u16(x) << 16))
#define simd_narrow_bf16(x)                                                                        \
    ({                                                                                             \
        f32_simd wide = (x);                                                                       \
        u32_simd bits = (u32_simd)wide;                                                            \
        bits = SELECT(u32_simd, wide != wide, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1));  \
        CONVERT(u16_simd, bits >> 16);                                                             \
    })

#ifdef __clang__
#define simd_widen_i8(x) CONVERT(i32_simd, x)
#else /* gcc would widen that by halves, or one by one */
#define simd_widen_i8(x) GATHER(i32_simd, (x)[member])
#endif
#define simd_widen_u8 simd_widen_i8
#define simd_widen_i16 simd_widen_i8
#define simd_widen_u16 simd_widen_i8

/* These move the 32-bit elements that a mask lets through, and touch no other's bytes. Intrinsics
 * differ with the width and the compiler, and their header takes long to read. */
#ifdef __AVX512VL__
#define simd_load_some(vector, at, mask)                                                           \
    __asm__("vptestmd %2, %2, %%k1\nvmovups %1, %0%{%%k1%}"                                        \
            : "+v"(vector)                                                                         \
            : "m"(*(const u32_simd *)(at)), "v"(mask)                                              \
            : "k1")
#define simd_store_some(vector, at, mask)                                                          \
    __asm__("vptestmd %2, %2, %%k1\nvmovups %1, %0%{%%k1%}"                                        \
            : "+m"(*(u32_simd *)(at))                                                              \
            : "v"(vector), "v"(mask)                                                               \
            : "k1")
#define simd_gather(vector, at, index, mask)                                                       \
    __asm__("vptestmd %3, %3, %%k1\nvgatherdps (%1, %2, 4), %0%{%%k1%}"                            \
            : "+&v"(vector)                                                                        \
            : "r"(at), "v"(index), "v"(mask)                                                       \
            : "k1", "memory")
#elif defined(__AVX__) && !defined(__AVX512F__)
#define simd_load_some(vector, at, mask)                                                           \
    ({                                                                                             \
        u32_simd some;                                                                             \
        __asm__("vmaskmovps %1, %2, %0" : "=x"(some) : "m"(*(const u32_simd *)(at)), "x"(mask));   \
        (vector) = (__typeof__(vector))SELECT(u32_simd, mask, some, vector);                       \
    })
#define simd_store_some(vector, at, mask)                                                          \
    __asm__("vmaskmovps %1, %2, %0" : "+m"(*(u32_simd *)(at)) : "x"(vector), "x"(mask))
#else
#define simd_load_some(vector, at, mask)                                                           \
    EACH_MEMBER (member) (vector)[member] = (mask)[member] ? (at)[member] : (vector)[member]
#define simd_store_some(vector, at, mask)                                                          \
    EACH_MEMBER (member) (void)((mask)[member] && ((at)[member] = (vector)[member]))
#endif
#ifndef simd_gather
#define simd_gather(vector, at, index, mask)                                                       \
    EACH_MEMBER (member)                                                                           \
    (vector)[member] = (mask)[member] ? (at)[(index)[member]] : (vector)[member]
#endif

/* Picks among the 16 elements of 32 bits from `at` on. A permutation is far quicker than a gather.
 */
#ifdef __AVX2__
#define simd_permute(at, index)                                                                    \
    ({                                                                                             \
        u32_simd picked;                                                                           \
        __asm__("vpermps %2, %1, %0" : "=v"(picked) : "v"(index), "v"(*(const u32_simd *)(at)));   \
        picked;                                                                                    \
    })
#define simd_look_up(vector, at, index)                                                            \
    (vector) = (__typeof__(vector))(SIMD_WIDTH == 16                                               \
                                        ? simd_permute(at, index)                                  \
                                        : SELECT(u32_simd, (index) < 8, simd_permute(at, index),   \
                                                 simd_permute((at) + 8, index)))
#else
#define simd_look_up(vector, at, index) simd_gather(vector, at, index, SPLAT(i32_simd, -1))
#endif

#if defined(__F16C__) && defined(__FMA__)
#define INSTRUCTION(text, type, input)                                                             \
    ({                                                                                             \
        type output;                                                                               \
        __asm__(text " %1, %0" : "=v"(output) : "v"(input));                                       \
        output;                                                                                    \
    })
#define simd_widen_f16(x) INSTRUCTION("vcvtph2ps", f32_simd, x)
#define simd_narrow_f16(x) INSTRUCTION("vcvtps2ph $0,", u16_simd, x)
#define simd_sqrt(x) INSTRUCTION("vsqrtps", f32_simd, x)
#define simd_fma(a, b, c)                                                                          \
    ({                                                                                             \
        f32_simd sum = (c);                                                                        \
        __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));                            \
        sum;                                                                                       \
    })
typedef f32 eight_floats __attribute__((vector_size(32), aligned(1)));
#define simd_any(mask)                                                                             \
    ({                                                                                             \
        i32_simd all = CONVERT(i32_simd, mask);                                                    \
        const eight_floats *halves = (const eight_floats *)&all;                                   \
        __builtin_ia32_movmskps256(halves[0]) |                                                    \
            __builtin_ia32_movmskps256(halves[SIMD_WIDTH / 8 - 1]);                                \
    })
#else
#define simd_any(mask)                                                                             \
    ({                                                                                             \
        i32 any = 0;                                                                               \
        EACH_MEMBER (member) any |= (mask)[member];                                                \
        any;                                                                                       \
    })
#define simd_widen_f16(x) GATHER(f32_simd, widen_f16((x)[member]))
#define simd_narrow_f16(x) GATHER(u16_simd, narrow_f16((x)[member]))
#define simd_sqrt(x) GATHER(f32_simd, __builtin_sqrtf((x)[member]))
#define simd_fma(a, b, c) GATHER(f32_simd, __builtin_fmaf((a)[member], (b)[member], (c)[member]))
#endif

#endif

/* What the shared device source needs of a target, for NVIDIA GPUs from sm_70 on. */
#include "device/kernel/abi.h"

#define DEVICE static __device__ __forceinline__
#define DEVICE_CALL static __device__ __noinline__
#define EXPORT extern "C" __device__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define GLOBAL
#define LOCAL
#define WORKGROUP_THREADS ((u32)GPU_THREADS)
#define LOCAL_BYTES GPU_LOCAL_BYTES
#define VECTOR(name, type, lanes, alignment)                                                       \
    struct __align__(alignment) name {                                                             \
        type lane[lanes];                                                                          \
    }
#define LANE(vector, index) (vector).lane[index]

/* By default a function saves most registers that it uses, in memory, on every call. The worker
 * has few live values, so it is far cheaper to have it save those. */
#if __CUDACC_VER_MAJOR__ >= 13 && __CUDA_ARCH__ >= 800
#define LIGHT_CALL _Pragma("nv_abi preserve_n_data(28) preserve_n_control(2)")
#endif

#define CALL_BY_TABLE /* one call, where a switch would take two */

typedef bool flag;

/* These tell the compiler a pointer's address space, which it cannot see through a call. */
#define global_at(type, address) ((type *)__cvta_global_to_generic(address))
#define local_at(type, address) ((type *)__cvta_shared_to_generic(address))
#define assume_local(pointer) __builtin_assume(__isShared(pointer))

/* All of the workgroup's local memory, whose size the launch gives. */
DEVICE u8 *local_memory(void) {
    extern __shared__ struct cell cells[];
    /* The shuffle hides where the address came from. Else it is read from a slow special register
     * again at every use. */
    return (u8 *)__cvta_shared_to_generic(
        __shfl_sync(__activemask(), (u32)__cvta_generic_to_shared(cells), 0));
}
DEVICE u32 thread_index(void) {
    __builtin_assume(threadIdx.x < GPU_THREADS);
    return threadIdx.x;
}
DEVICE u32 workgroup_index(void) {
    return blockIdx.x;
}
DEVICE void barrier(void) {
    __syncthreads();
}
DEVICE flag any_thread(flag vote) {
    return __syncthreads_or(vote);
}
DEVICE u32 shuffle(u32 bits, u32 mask) {
    return __shfl_xor_sync(~0U, bits, mask);
}
DEVICE u32 uniform(u32 value) { /* tells the compiler that a whole wave has this value */
    return __shfl_sync(~0U, value, 0);
}
#ifndef NATIVE
/* A program is called as a function, whose arguments NVRTC takes to differ between threads. It then
 * keeps nothing in uniform registers, which costs two more instructions for each access. */
#define CONVERGE()                                                                                 \
    (barrier(), first = uniform(first), end = uniform(end), converge(item), converge(local),       \
     converge(pause))
template <class T> DEVICE void converge(T *&pointer) {
    pointer = local_at(T, uniform((u32)__cvta_generic_to_shared(pointer)));
}
#endif
DEVICE u64 clock_ns(void) {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
DEVICE void relax(void) {}
DEVICE void wake_host(void) {} /* the host polls */

#define LOAD(name, order, type, kind)                                                              \
    DEVICE type name(const type *pointer) {                                                        \
        type value;                                                                                \
        asm volatile("ld." order ".global." #type " %0, [%1];"                                     \
                     : "=" kind(value)                                                             \
                     : "l"(pointer)                                                                \
                     : "memory");                                                                  \
        return value;                                                                              \
    }
#define STORE(name, order, type, kind)                                                             \
    DEVICE void name(type *pointer, type value) {                                                  \
        asm volatile("st." order ".global." #type " [%0], %1;" ::"l"(pointer), kind(value)         \
                     : "memory");                                                                  \
    }
#define ATOMICS(type, kind)                                                                        \
    LOAD(load_relaxed, "relaxed.gpu", type, kind)                                                  \
    LOAD(load_polled, "acquire.gpu", type, kind)                                                   \
    LOAD(host_load_polled, "acquire.sys", type, kind)                                              \
    STORE(store_release, "release.gpu", type, kind)                                                \
    STORE(host_store_release, "release.sys", type, kind)                                           \
    STORE(host_store_relaxed, "relaxed.sys", type, kind)
ATOMICS(u32, "r")
ATOMICS(u64, "l")
/* Each poll acquires, which empties only this multiprocessor's cache. A fence afterwards would put
 * another trip to memory between two items. */
#define acquire_polled() (void)0
#define host_acquire_polled() (void)0
DEVICE void add_release(u32 *pointer, u32 value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(pointer), "r"(value) : "memory");
}
DEVICE void prefetch_bytes(u64 address, u32 size) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(size));
#endif
}
/* What this loads is the first to leave the caches. That slows a native launch by about 3%. */
#ifdef NATIVE
#define LOAD_ONCE(cell) (cell)
#else
#define LOAD_ONCE(cell) load_once(&(cell))
#endif
#define STREAMED(what, ...)                                                                        \
    asm volatile("ld.global.cs." what:__VA_ARGS__ : "l"(__cvta_generic_to_global(at)) : "memory")
template <class T> DEVICE T load_once(const T *at) {
    T value;
    u32 w[4];
    if constexpr (alignof(T) == 16 && sizeof(T) == 16)
        STREAMED("v4.u32 {%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
    else if constexpr (alignof(T) == 8 && sizeof(T) == 8)
        STREAMED("v2.u32 {%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
    else if constexpr (alignof(T) == 4 && sizeof(T) == 4)
        STREAMED("u32 %0, [%1];", "=r"(w[0]));
    else
        return *at;
    memcpy(&value, w, sizeof value);
    return value;
}
#define fetch_add atomicAdd
#define local_or atomicOr
#define local_max atomicMax

#define FLOAT_FUNCTION(name) name
#define copy_bits memcpy
#define lowest_bit(mask) ((u32)__ffs((int)(mask)) - 1)

#define TARGET_HAS_F16 1
DEVICE f32 widen_f16(u16 bits) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
}
DEVICE u16 narrow_f16(f32 wide) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return bits;
}

#define TARGET_HAS_F16_OPS 1
#define F16_OP(name)                                                                               \
    DEVICE u16 name##_f16(u16 a, u16 b) {                                                          \
        asm(#name ".rn.f16 %0, %0, %1;" : "+h"(a) : "h"(b));                                       \
        return a;                                                                                  \
    }
F16_OP(add)
F16_OP(sub)
F16_OP(mul)
DEVICE u16 recip_f16(u16 a) { /* near enough to round as the exact one does, for every f16 */
    f32 wide = widen_f16(a);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(wide));
    return narrow_f16(wide);
}

#if __CUDA_ARCH__ >= 800
#define TARGET_HAS_BF16 1
DEVICE u16 narrow_bf16(f32 wide) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return bits;
}

/* Rounding one f32 alone takes as long as a reciprocal does. */
#define TARGET_NARROWS_TWICE 1
#define NARROW_TWICE(name)                                                                         \
    DEVICE void narrow_##name##_twice(u16 *results, f32 a, f32 b) {                                \
        asm("{ .reg .b32 x; cvt.rn." #name "x2.f32 x, %3, %2; mov.b32 {%0, %1}, x; }"              \
            : "=h"(results[0]), "=h"(results[1])                                                   \
            : "f"(a), "f"(b));                                                                     \
    }
NARROW_TWICE(f16)
NARROW_TWICE(bf16)
#endif

#define TARGET_HAS_SOFTMAX_OPS 1
DEVICE f32 max_f32(f32 a, f32 b) {
    return fmaxf(a, b);
}
DEVICE f32 exp2_ftz_f32(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* NVRTC's own forms call a function for their rare cases, and in a program that makes any call it
 * waits after every wgmma. These refine the same estimates by the same step, with no branch. */
#define TARGET_HAS_NORM_OPS 1
DEVICE f32 recip_f32(f32 x) {
    f32 near;
    asm("rcp.approx.f32 %0, %1;" : "=f"(near) : "f"(x));
    f32 error = fmaf(-x, near, 1);
    if (fabsf(x) > 0x1p126f) error = fmaf(error, error, error); /* a subnormal has fewer bits */
    return fabsf(error) < 1 ? fmaf(near, error, near) : near;   /* else it is 0 or not finite */
}
DEVICE f32 sqrt_f32(f32 x) {
    flag tiny = x < 0x1p-100f; /* so that the remainder would underflow */
    f32 square = tiny ? x * 0x1p64f : x, inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(square));
    f32 near = square * inverse, root = fmaf(fmaf(-near, near, square), inverse * 0.5f, near);
    if (tiny) root *= 0x1p-32f;
    return x == 0 || x > 0x1.fffffep127f ? x : root; /* 0 and infinity are their own */
}

/* A matrix instruction works on the bits of its fragments, packed in 32-bit words. */
#define MATRIX(layout, in, out, shape, types, operands, ...)                                       \
    DEVICE void wmma_##layout##_##in##_##out(const u32 *a, const u32 *b, u32 *c) {                 \
        asm volatile("mma.sync.aligned." shape ".row.col." types " " operands : __VA_ARGS__);      \
    }
#define A2_B1 "r"(a[0]), "r"(a[1]), "r"(b[0])
#define A4_B2 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define C2 "+r"(c[0]), "+r"(c[1])
#define C4 C2, "+r"(c[2]), "+r"(c[3])
#define A4_B2_C4 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};", C4 : A4_B2
#define A4_B2_C2 "{%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};", C2 : A4_B2
#define A2_B1_C4 "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};", C4 : A2_B1
#define A2_B1_C2 "{%0,%1}, {%2,%3}, {%4}, {%0,%1};", C2 : A2_B1
#define MMA(...) MATRIX(__VA_ARGS__)
MMA(NV_K8, F16, F32, "m16n8k8", "f32.f16.f16.f32", A2_B1_C4)
MMA(NV_K8, F16, F16, "m16n8k8", "f16.f16.f16.f16", A2_B1_C2)
MMA(NV_K16, F16, F32, "m16n8k16", "f32.f16.f16.f32", A4_B2_C4)
MMA(NV_K16, F16, F16, "m16n8k16", "f16.f16.f16.f16", A4_B2_C2)
MMA(NV_K16, BF16, F32, "m16n8k16", "f32.bf16.bf16.f32", A4_B2_C4)
MMA(NV_TF32, F32, F32, "m16n8k8", "f32.tf32.tf32.f32", A4_B2_C4)
MMA(NV_K32, E4M3, F32, "m16n8k32", "f32.e4m3.e4m3.f32", A4_B2_C4)
MMA(NV_K32, E5M2, F32, "m16n8k32", "f32.e5m2.e5m2.f32", A4_B2_C4)

#if __CUDA_ARCH__ >= 890
#define MATRIX_FORMS FORMS_SM89
#elif __CUDA_ARCH__ >= 800
#define MATRIX_FORMS FORMS_SM80
#elif __CUDA_ARCH__ >= 750
#define MATRIX_FORMS FORMS_SM75
#else
#define MATRIX_FORMS FORMS_NONE
#endif

/* The calls and numbers that CUDA and HIP share. tests/hip checks them against AMD's headers. */
#ifndef UOPD_GPU_CALLS_H
#define UOPD_GPU_CALLS_H

#include <stddef.h>
#include <stdint.h>

enum { GPU_OUT_OF_MEMORY = 2, GPU_NO_DEVICE = 100, GPU_NOT_READY = 600 };
enum { GPU_STREAM_NON_BLOCKING = 1, GPU_PRIORITY_HIGH = -1 };

/* X(field, CUDA's number, HIP's number, HIP's name) */
#define GPU_ATTRIBUTES(X)                                                                          \
    X(multiprocessors, 16, 63, MultiprocessorCount)                                                \
    X(wave_size, 10, 87, WarpSize)                                                                 \
    X(integrated, 18, 16, Integrated)                                                              \
    X(kilohertz, 13, 5, ClockRate)                                                                 \
    X(memory_kilohertz, 36, 60, MemoryClockRate)                                                   \
    X(memory_bits, 37, 59, MemoryBusWidth)                                                         \
    X(cache_bytes, 38, 19, L2CacheSize)                                                            \
    X(local_bytes, 97, 74, MaxSharedMemoryPerBlock)

/* X(field, CUDA's name, HIP's name, parameters). All return 0 or an error code. */
#define GPU_CALLS(X)                                                                               \
    X(init, cuInit, hipInit, (unsigned flags))                                                     \
    X(version, cuDriverGetVersion, hipRuntimeGetVersion, (int *version))                           \
    X(count, cuDeviceGetCount, hipGetDeviceCount, (int *count))                                    \
    X(name, cuDeviceGetName, hipDeviceGetName, (char *name, int size, int card))                   \
    X(attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, (int *value, int which, int card))   \
    X(memory, cuMemGetInfo_v2, hipMemGetInfo, (size_t * available, size_t * total))                \
    X(allocate, cuMemAlloc_v2, hipMalloc, (uint64_t * address, size_t size))                       \
    X(release, cuMemFree_v2, hipFree, (uint64_t address))                                          \
    X(allocate_host, cuMemHostAlloc, hipHostMalloc, (void **host, size_t size, unsigned flags))    \
    X(host_address, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer,                         \
      (uint64_t * address, void *host, unsigned flags))                                            \
    X(release_host, cuMemFreeHost, hipHostFree, (void *host))                                      \
    X(fill, cuMemsetD8Async, hipMemsetD8Async,                                                     \
      (uint64_t address, unsigned char value, size_t size, void *stream))                          \
    X(create_stream, cuStreamCreateWithPriority, hipStreamCreateWithPriority,                      \
      (void **stream, unsigned flags, int priority))                                               \
    X(destroy_stream, cuStreamDestroy_v2, hipStreamDestroy, (void *stream))                        \
    X(query, cuStreamQuery, hipStreamQuery, (void *stream))                                        \
    X(synchronize, cuStreamSynchronize, hipStreamSynchronize, (void *stream))                      \
    X(load, cuModuleLoadData, hipModuleLoadData, (void **module, const void *image))               \
    X(unload, cuModuleUnload, hipModuleUnload, (void *module))                                     \
    X(function, cuModuleGetFunction, hipModuleGetFunction,                                         \
      (void **function, void *module, const char *name))                                           \
    X(launch, cuLaunchKernel, hipModuleLaunchKernel,                                               \
      (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned threads_x,      \
       unsigned threads_y, unsigned threads_z, unsigned local_bytes, void *stream,                 \
       void **arguments, void **extra))

#endif

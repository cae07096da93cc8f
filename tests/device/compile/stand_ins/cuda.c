/* A stand-in for NVIDIA's driver that can be opened and asked about its cards, and no more. Built
 * with VERSION as 12040, and CARDS as a list such as 61,90. Its figures are an H100's. */
#include <stdio.h>

#include "device/drivers/gpu_calls.h"

static const int cards[] = {CARDS};

#define CUDA_NUMBER(field, cuda, ...) ATTRIBUTE_##field = (cuda),
enum { GPU_ATTRIBUTES(CUDA_NUMBER) ATTRIBUTE_major = 75, ATTRIBUTE_minor = 76 };

int cuDriverGetVersion(int *version) {
    return *version = VERSION, 0;
}

int cuDeviceGetCount(int *count) {
    return *count = sizeof cards / sizeof *cards, 0;
}

int cuDeviceGetName(char *name, int size, int card) {
    return snprintf(name, (size_t)size, "stand-in %d", card), 0;
}

int cuDeviceGetAttribute(int *value, int which, int card) {
    const int values[] = {
        [ATTRIBUTE_multiprocessors] = 132,      [ATTRIBUTE_wave_size] = 32,
        [ATTRIBUTE_kilohertz] = 1980000,        [ATTRIBUTE_memory_bits] = 5120,
        [ATTRIBUTE_memory_kilohertz] = 2619000, [ATTRIBUTE_cache_bytes] = 50 << 20,
        [ATTRIBUTE_local_bytes] = 227 << 10,    [ATTRIBUTE_major] = cards[card] / 10,
        [ATTRIBUTE_minor] = cards[card] % 10};
    return *value = values[which], 0;
}

/* The test has the linker give this the name of every other call. */
int succeed(void) {
    return 0;
}

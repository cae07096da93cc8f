/* What uopd declares of AMD's runtime beyond gpu.h, so that building it needs no ROCm. The numbers
 * and layouts hold for ROCm 6 and 7; tests/hip checks them against AMD's headers. */
#ifndef UOPD_HIP_H
#define UOPD_HIP_H

#include <stdint.h>

enum { HIP_INVALID_DEVICE = 101, HIP_WALL_CLOCK_RATE = 10017 };
enum { HIP_HOST_MAPPED = 0x2, HIP_HOST_COHERENT = 0x40000000 };

/* hipDeviceProp_tR0600, which alone names the architecture: "gfx942:sramecc+:xnack-". */
struct hip_properties {
    uint64_t before[145];
    char architecture[256];
    uint64_t after[7];
};

/* X(field, name, result, parameters) */
#define HIP_CALLS(X)                                                                               \
    X(error_name, hipGetErrorName, const char *, (int code))                                       \
    X(properties, hipGetDevicePropertiesR0600, int, (struct hip_properties * out, int card))       \
    X(set_card, hipSetDevice, int, (int card))

#endif

/* Where ROCm's libraries are. */
#ifndef UOPD_ROCM_H
#define UOPD_ROCM_H

#include "device/compile/symbols.h"

/* Tries each copy of a library of ROCm 6 or 7, such as "libhiprtc": in $ROCM_PATH, on the system's
 * library path, in /opt/rocm, and in the environments of pip and conda. */
void rocm_open(struct opening *opening, const char *library);

#endif

/* The checks of `uopd doctor`. Each runs in a process of its own, which is killed if it runs late,
 * so a check may block or crash, and frees nothing. */
#ifndef UOPD_DOCTOR_H
#define UOPD_DOCTOR_H

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

#define REPORT "report it, with this page"

/* X(name, seconds, whether the later checks rest on it, what to do if it fails) */
#define CHECKS(X)                                                                                  \
    X(permissions, 5, false, "change the permissions, as said above")                              \
    X(driver, 15, true, "install the vendor's driver and runtime, or choose another --device")     \
    X(compiler, 90, true, "install hiprtc and comgr, NVRTC and nvJitLink, or clang for a CPU")     \
    X(worker, 90, true, "see that the compiler is no newer than the driver; else " REPORT)         \
    X(coherence, 30, true, "the worker does not see the host's writes, or the reverse: " REPORT)   \
    X(copies, 30, false, "try `uopd serve --workgroups 1`, and " REPORT)                           \
    X(allocation, 30, false, "the driver waits for the worker where it should not: " REPORT)       \
    X(parking, 30, false, REPORT)                                                                  \
    X(residence, 30, false, "look for a GPU reset in `dmesg`, and " REPORT)                        \
    X(interpreted, 60, false, "try `uopd serve --tier compile`, and " REPORT)                      \
    X(compiled, 120, false, "try `uopd serve --tier interpret`, and " REPORT)                      \
    X(native, 120, false, "try `uopd serve --without native`, and " REPORT)                        \
    X(matrices, 120, false, "set TC=0 for tinygrad, and " REPORT)

struct examination {
    const char *device; /* as for `uopd serve` */
    const char *folder; /* a private one, for sockets */
    uint64_t patience;  /* what to multiply time limits by */
    struct error said;  /* what the check found, or why it failed */
    struct bytes notes; /* lines to print under that */
};

#define DECLARE_CHECK(name, ...) bool check_##name(struct examination *examination);
CHECKS(DECLARE_CHECK)

#define pass(examination, ...) (error_set(&(examination)->said, UOPD_OK, __VA_ARGS__), true)

#endif

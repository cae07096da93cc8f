/* Toolchains: each driver's compiler and linker. They run only in the compiler's child process, so
 * that one that crashes or hangs costs nothing but time. */
#ifndef UOPD_TOOLCHAIN_H
#define UOPD_TOOLCHAIN_H

#include <limits.h>

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

enum unit_kind {
    UNIT_WORKER,  /* the worker itself, to be linked */
    UNIT_PROGRAM, /* code for the worker to call: to be linked, or on a CPU loaded as it is */
    UNIT_TABLE,   /* a generation's run_compiled, to be linked */
    UNIT_NATIVE,  /* a kernel to be loaded as it is */
    UNIT_LINK,    /* not source, but objects to link into a generation */
};

/* A toolchain's libraries, where a machine can have several copies. */
struct toolchain_files {
    char compiler[PATH_MAX], linker[PATH_MAX];
};

/* What code is compiled for. */
struct platform {
    char driver[16], architecture[16]; /* as in struct uopd_device */
    int version;                       /* of the vendor's driver, or 0 */
    int counter_kilohertz; /* of the device's real-time counter, or 0 if that counts nanoseconds */
    struct toolchain_files chosen; /* when the device was opened, or empty */
};

struct toolchain {
    const char *driver;        /* the name of the one that it compiles for */
    const char *target_header; /* kernel/target_NAME.h */

    /* Picks the compiler that `open` will take: the platform's if that is still there. Otherwise it
     * searches, and appends a line on each that it considered. NULL if there is no choice. */
    bool (*choose)(const struct platform *platform, struct bytes *reasons, struct error *error);
    /* Finds the compiler, and appends all else that its output depends on, such as its version. */
    bool (*open)(struct bytes *identity, struct error *error);
    bool (*compile)(const char *architecture, enum unit_kind kind, const struct bytes *source,
                    struct bytes *object, struct error *error);
    /* NULL if programs are loaded one by one. */
    bool (*link)(const char *architecture, const struct cursor *objects, size_t count,
                 struct bytes *image, struct error *error);
    bool links_slowly; /* a link compiles all of its objects anew */
};

extern const struct toolchain cpu_toolchain, cuda_toolchain, hip_toolchain;

/* The files of kernel/, which the build embeds. */
extern const char embedded_base[], embedded_block[], embedded_worker[];
extern const char embedded_target_cpu[], embedded_target_cuda[], embedded_target_hip[];

#endif

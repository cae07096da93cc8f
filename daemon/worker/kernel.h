/* A kernel: the compiled form of all the programs, whoever made them, that translate to one source.
 * library.h makes kernels and brings them to readiness. */
#ifndef UOPD_KERNEL_H
#define UOPD_KERNEL_H

#include "daemon/base/list.h"
#include "device/drivers/device.h"

enum kernel_state {
    KERNEL_SOURCE, /* no one has asked for it to be compiled */
    KERNEL_QUEUED,
    KERNEL_WORKING,  /* being compiled, linked or loaded */
    KERNEL_COMPILED, /* in no generation */
    KERNEL_READY,
    KERNEL_FAILED,
};

/* How fast a kernel has been: the best of a few trials, in nanoseconds a block. */
struct record {
    float ns;
    unsigned trials;
};

enum { RECORDS = 32 }; /* for scalars of different sizes, on which a block's work may depend */

struct kernel {
    enum kernel_state state;
    uint64_t code; /* for its items, once it is ready */
    unsigned references;
    unsigned pins; /* while a batch may run it, it stays in the generation */
    uint64_t used_at;
    uint32_t local_bytes; /* that a workgroup needs for it */
    struct record records[RECORDS];
    struct kernel *native; /* the same programs' native kernel, once one is called for */

    struct library *library;
    uint64_t name;
    uint32_t native_threads; /* not 0 in a native kernel */
    struct bytes body, object;
    struct module module;
    struct errand *errand; /* that loaded it, and is kept so that unloading cannot fail */
    struct node bucket, queue, unused;
    uint64_t seconds, failed_at;
    struct error *error;
};

#endif

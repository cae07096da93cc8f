/* What the operator chose, as plain data that every layer may read. */
#ifndef UOPD_POLICY_H
#define UOPD_POLICY_H

#include <stdbool.h>
#include <stdint.h>

enum tier_policy { TIER_AUTO, TIER_INTERPRET, TIER_COMPILE };

/* What all of one user's sessions may take together. 0 means no limit. */
struct limits {
    uint64_t sessions;
    uint64_t memory;          /* bytes of device memory */
    uint64_t programs;        /* how many exist at once */
    uint64_t host_memory;     /* bytes that the daemon holds for programs and stored batches */
    uint64_t queued;          /* requests on the device at once, for each session */
    uint64_t compile_seconds; /* for one program */
    uint64_t run_seconds;     /* for one batch */
    uint64_t priority;        /* 1 to 16: the length of a turn on the worker, against others' */
};

/* What `uopd serve --without` turns off, so that its worth can be measured. */
#define TECHNIQUES(X)                                                                              \
    X(narrow)   /* keeping small items on one workgroup */                                         \
    X(overlap)  /* waiting only for what an item depends on */                                     \
    X(prefetch) /* prefetching weights during waits */                                             \
    X(native)   /* the native tier */                                                              \
    X(checks)   /* run-time checks in compiled code; unsafe */

#define TECHNIQUE_FIELD(name) bool name;
struct without {
    TECHNIQUES(TECHNIQUE_FIELD)
};

#endif

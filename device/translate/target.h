/* A target: what a translator needs to know of the device that it translates for. */
#ifndef UOPD_TARGET_DESCRIPTION_H
#define UOPD_TARGET_DESCRIPTION_H

#include "device/kernel/abi.h"
#include "device/translate/verified.h"

struct matrix_form {
    uint8_t layout, in, out;
};
#define MATRIX_FORM_ROW(LAYOUT, IN, OUT) {LAYOUT_##LAYOUT, DTYPE_##IN, DTYPE_##OUT},

struct target {
    uint32_t threads;                /* in a workgroup: 1 on a CPU */
    uint32_t local_bytes;            /* a workgroup's, for programs */
    uint32_t registers;              /* the interpreter's */
    const struct matrix_form *forms; /* its matrix instructions, up to one with void dtypes */
    uint32_t staging_bytes;          /* local memory for stages; 0 if it emulates them */
};

static inline bool target_is_cpu(const struct target *target) {
    return target->threads == 1;
}

/* How many blocks a workgroup of `threads` runs at once. */
static inline uint32_t target_groups(const struct target *target, const struct verified *verified,
                                     uint32_t threads) {
    uint32_t groups = verified->solitary ? 1 : threads / verified->threads;
    if (verified->local_bytes) groups = MIN(groups, target->local_bytes / verified->local_bytes);
    return MAX(groups, 1);
}

/* The local memory that a workgroup of `threads` needs for a program. */
static inline uint32_t target_local_bytes(const struct target *target,
                                          const struct verified *verified, uint32_t threads) {
    uint32_t stages = verified->stages ? STAGE_CONTROL_BYTES + verified->stage_bytes : 0;
    return target_groups(target, verified, threads) * verified->local_bytes + stages;
}

#endif

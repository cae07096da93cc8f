/* The verifier's other half. What it proved of a program holds only for arguments that pass these
 * checks, which are made before every run. */
#ifndef UOPD_ARGUMENTS_H
#define UOPD_ARGUMENTS_H

#include "device/translate/verified.h"

/* Whether `size` bytes at `address` may be the program's `index`th buffer. Only the low bits of the
 * address matter. Sets `misaligned` if vectors cannot move whole there. */
bool verify_view(const struct verified *verified, uint32_t index, uint64_t address, uint64_t size,
                 bool *misaligned, struct error *error);

bool verify_scalars(const struct verified *verified, const int64_t *scalars, struct error *error);

/* Whether the program may write to its `index`th buffer, which then must not be sealed. */
static inline bool verified_writes(const struct verified *verified, uint32_t index) {
    return verified->buffers[index].writes.start != verified->buffers[index].writes.end;
}

#endif

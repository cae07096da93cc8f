/* Which of a machine's copies of NVRTC and nvJitLink to compile with.
 *
 * A pair fits if NVRTC is of CUDA 12.4 or later, knows the card, and has no later major version
 * than the driver; and if nvJitLink has the same major version, and is no older. Of the pairs that
 * fit, the choice is the one in $CUDA_PATH; else the newest that is no newer than the driver; else
 * the oldest. On Hopper, one from before 12.5 comes after the others that are not in $CUDA_PATH. */
#ifndef UOPD_CUDA_CHOICE_H
#define UOPD_CUDA_CHOICE_H

#include "device/compile/toolchain.h"

struct cuda_choice {
    struct toolchain_files files;
    bool lacks_tma; /* the card has it, but this NVRTC cannot write its tensor maps */
};

/* Appends to `reasons` a line for each copy: that it was chosen, or why it was not. */
bool cuda_choose(const struct platform *platform, struct cuda_choice *choice, struct bytes *reasons,
                 struct error *error);

#endif

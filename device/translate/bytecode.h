/* Translates a program for the interpreter. kernel/abi.h has the layout. */
#ifndef UOPD_BYTECODE_H
#define UOPD_BYTECODE_H

#include "device/translate/target.h"

/* Appends the bytecode to `out`. It fails with UOPD_LIMIT if the program keeps more values alive
 * than the target's interpreter has registers, or needs a wave to gather again without a barrier.
 */
bool bytecode_translate(const struct target *target, const struct verified *verified,
                        struct bytes *out, struct error *error);

#endif

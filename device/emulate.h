/* Rewrites the shuffles and wmmas that a target lacks as plain uops on local memory, so that every
 * program runs on every device. */
#ifndef UOPD_EMULATE_H
#define UOPD_EMULATE_H

#include "device/target.h"

bool needs_emulation(const struct target *target, const struct program *program);

/* On success the caller owns `emulated`, which is to be verified like any program. */
bool emulate(const struct target *target, const struct verified *verified, struct program *emulated,
             struct error *error);

#endif

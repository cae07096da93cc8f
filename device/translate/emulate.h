/* Rewrites the shuffles, wmmas and tile ops that a target lacks as plain uops, so that every
 * program runs on every device. */
#ifndef UOPD_EMULATE_H
#define UOPD_EMULATE_H

#include "device/translate/target.h"

bool needs_emulation(const struct target *target, const struct verified *verified);

/* On success the caller owns `emulated`, which is to be verified like any program.
 * `moved` gets each uop's place in it. */
bool emulate(const struct target *target, const struct verified *verified, struct program *emulated,
             uint32_t *moved, struct error *error);

#endif

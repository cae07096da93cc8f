/* Estimates of how long work takes. They only steer choices: no result depends on them. */
#ifndef UOPD_COST_H
#define UOPD_COST_H

#include "daemon/stored_program.h"

enum tier { TIER_COMPILED, TIER_INTERPRETED, RESIDENT_TIERS };

/* Nanoseconds for one workgroup to run `blocks` of a program, or with NULL of a copy. */
double cost_of_blocks(const struct target *target, const struct stored_program *program,
                      enum tier tier, uint32_t blocks);

/* Over how many places to spread the blocks: as few as come close to the least time. */
uint32_t cost_choose_places(const struct device *device, const struct stored_program *program,
                            uint32_t blocks);

/* Nanoseconds that a session keeps a workgroup for, while others want it. */
uint32_t cost_of_turn(const struct target *target, uint64_t priority);

/* How many blocks run between one look at other clients and the next. */
uint32_t cost_choose_stride(const struct target *target, const struct stored_program *program,
                            enum tier tier);

#endif

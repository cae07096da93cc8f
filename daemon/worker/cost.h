/* Estimates of how long work takes. They only steer choices: no result depends on them.
 * A `program` of NULL stands for a copy. */
#ifndef UOPD_COST_H
#define UOPD_COST_H

#include "device/drivers/device.h"

enum tier { TIER_COMPILED, TIER_INTERPRETED, RESIDENT_TIERS };

/* Nanoseconds for one workgroup to run `blocks`. */
double cost_of_blocks(const struct target *target, const struct verified *program, enum tier tier,
                      uint32_t blocks);

/* Whether to compile a program that has not run yet, and that would take so long to interpret. */
bool cost_favours_compiling_ahead(const struct device *device, double interpreted_ns);

/* Over how many places to spread the blocks: if `narrow`, as few as come close to the least time,
 * and otherwise as many as can be used. */
uint32_t cost_choose_places(const struct device *device, const struct verified *program,
                            uint32_t blocks, bool narrow);

/* Nanoseconds that a stream keeps a workgroup for, while others want it. 0 is the usual priority.
 */
uint32_t cost_of_turn(const struct target *target, uint64_t priority);

/* How many blocks run between one look at other streams and the next. */
uint32_t cost_choose_chunk(const struct target *target, const struct verified *program,
                           enum tier tier, uint64_t priority);

#endif

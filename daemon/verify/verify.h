/* The verifier. A program that it accepts touches only its own buffers and local memory, reaches
 * its barriers with all its threads, and can be interrupted. docs/programs.md lists the rules. */
#ifndef UOPD_VERIFY_H
#define UOPD_VERIFY_H

#include "device/translate/target.h"
#include "device/translate/tiles.h"

/* Takes `program`, whether it succeeds or not. On success the caller owns `verified`. */
bool verify(struct program *program, uint32_t local_limit, struct verified *verified,
            struct error *error);
void verified_free(struct verified *verified);

/* The same, for a program that is to run on `target`: what that lacks is emulated. */
bool admit(const struct target *target, struct program *program, struct verified *verified,
           struct error *error);

/* Words such as `a store to buffer 2 (1024 f32)`. */
void describe_access(const struct verified *verified, uint32_t index, char *text, size_t size);

/* ---- The parts of the verifier. Each takes the uops in order. ---- */

/* Checks the dtypes and immediates of a uop and its sources. */
bool check_types(const struct program *program, const struct uop *uop, struct error *error);

/* Finds an interval that holds the uop's value, whatever the data. */
void bound_value(struct verified *verified, uint32_t index);

struct interval {
    wide least, most;
};

struct interval interval_of_dtype(unsigned dtype);

/* An interval that holds the integer `index` whenever the bool `gate` is true. It may be empty. */
struct interval bound_under_gate(const struct verified *verified, uint32_t index, uint32_t gate);

/* Proves an access in bounds or marks it to be checked, and notes the bytes that it may touch. */
bool bound_access(struct verified *verified, uint32_t index, struct error *error);

/* Proves that a tile op stays within its buffers and stages, and that the threads which take it
 * together agree on its sources. */
bool bound_tile_op(struct verified *verified, uint32_t index, struct error *error);

struct effort effort_of_tile_op(const struct verified *verified, const struct uop *uop);

#endif

/* A trial: one program, admitted as the daemon does it, with arguments to run it on in three ways.
 * The reference runs it uop by uop, and holds the verifier to each of its claims. The interpreter
 * and compiled code must then do the same as the reference. */
#ifndef UOPD_TESTS_TRIAL_H
#define UOPD_TESTS_TRIAL_H

#include "daemon/store/stored_program.h"
#include "tests/fuzz/generate.h"

enum { TRIAL_ARGUMENTS = 64, TRIAL_CHOICES = 600 }; /* bytes of choices, from a seed */

struct trial {
    struct device device;
    struct store store;
    struct owner owner;
    struct bytes wire;
    struct stored_program *program;
    const struct verified *verified;
    struct verified sent; /* before any emulation */

    uint64_t seed; /* of the buffers' bytes */
    int64_t scalars[TRIAL_ARGUMENTS];
    struct grid grid;

    /* From the reference. */
    uint8_t *expected[TRIAL_ARGUMENTS];
    bool faults;
    bool unspecified; /* it races, or shows a NaN's bits, so that its results may differ */
};

/* Generates a program, and returns whether it was accepted and is small enough to run. Either way
 * the caller closes the trial. */
bool trial_open(struct trial *trial, const struct target *target, struct cursor choices,
                bool portable);
void trial_close(struct trial *trial);

void trial_fill(const struct trial *trial, uint32_t buffer, uint8_t *bytes);

/* In reference.c. Returns false if the program runs too long to be tried. */
bool trial_run_reference(struct trial *trial);

/* Runs the bytecode, with each memory allocated at exactly its size. */
void trial_interpret(const struct trial *trial);

/* A program's entry point, as in kernel/block.h. */
typedef u32 trial_entry(const struct item *item, u8 *local, u32 first, u32 end,
                        struct pause *pause);

/* Runs `entry` on `buffers`, which it fills first, and compares what it did with the reference.
 * Blocks that can pause do so often, and then find rubbish in local memory. */
void trial_run(const struct trial *trial, trial_entry *entry, const void *bytecode,
               uint8_t *const *buffers, uint8_t *local);

static inline bool has_tile_ops(const struct verified *verified) {
    return verified->products || verified->stages;
}

extern const struct target trial_cpu;

#endif

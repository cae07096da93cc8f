/* What the parts of the translator share: source*.c and cpu_simd.c. */
#ifndef UOPD_WRITER_H
#define UOPD_WRITER_H

#include "device/translate/target.h"
#include "device/translate/tiles.h"

struct source_options {
    uint32_t threads; /* in a workgroup */
    bool misaligned;  /* its buffers may not be aligned for moving vectors whole */
    bool unchecked;   /* leave out run-time checks, to measure what they cost */
};

struct writer {
    const struct verified *verified;
    const struct source_options *options;
    struct bytes *out;
    bool *lasting; /* by uop: its value crosses a barrier, and so has a copy for each thread */
    bool *kept;    /* by uop: its value outlives a pause, and so is declared ahead */
    uint32_t *run_firsts; /* by uop: if it ends a run of copies or wgmmas, the first; else 0 */
    bool *in_vector;      /* by uop: its value is the vector gN. NULL outside a SIMD group */
};

struct word {
    char text[96];
};
struct word word(const char *format, ...) __attribute__((format(printf, 1, 2)));
struct word name_of(const struct writer *writer, uint32_t index);
struct word type_of(unsigned dtype, unsigned lanes);

/* C's operator for each op that has one. */
extern const char *const OPERATORS[OP_COUNT];

/* Declares `at`, which points where an access begins. Returns the name of its address space. */
const char *write_pointer(const struct writer *writer, const struct access *access);

void write_uop(const struct writer *writer, uint32_t index);

/* Writes the statements of a uop that neither opens nor closes a loop. */
void write_statement(const struct writer *writer, uint32_t index);

/* In source_pauses.c, for a program that pauses. What lies between the first two is in braces. */
void write_resuming(const struct writer *writer);
void write_pausing(const struct writer *writer);
void find_kept(const struct verified *verified, bool *kept);
void open_long_loop(const struct writer *writer, uint32_t index);
void close_long_loop(const struct writer *writer, uint32_t index);

/* In source_tiles.c, for a target that holds stages. */
bool is_short_of_registers(const struct verified *verified);
void find_runs(const struct verified *verified, uint32_t *firsts);
void write_tile_op(const struct writer *writer, uint32_t index);

#endif

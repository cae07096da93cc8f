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
struct word lane_of(const struct writer *writer, uint32_t index, unsigned lane);
struct word type_of(unsigned dtype, unsigned lanes);

/* The type that holds a dtype in memory and in vectors. */
const char *storage_of(unsigned dtype);

/* The value of `dtype` with these bits. */
struct word of_bits(unsigned dtype, struct word bits);

/* Starts the statement that gives a uop its value. */
void define(const struct writer *writer, uint32_t index);
void define_zero(const struct writer *writer, uint32_t index);

/* C's operator for each op that has one. */
extern const char *const OPERATORS[OP_COUNT];

void write_uop(const struct writer *writer, uint32_t index);

/* Writes the statements of a uop that neither opens nor closes a loop. */
void write_statement(const struct writer *writer, uint32_t index);

/* Writes this uop and the next together, if both round an f32 to the same float of 16 bits. Returns
 * whether it did. */
bool write_two_roundings(const struct writer *writer, uint32_t index);

/* In source_access.c. The second declares `at`, which points where an access begins, and returns
 * the name of its address space. */
void write_access(const struct writer *writer, uint32_t index);
const char *write_pointer(const struct writer *writer, const struct access *access);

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

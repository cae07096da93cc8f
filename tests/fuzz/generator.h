/* What the parts of the generator share: generate.c and generate_tiles.c. */
#ifndef UOPD_TESTS_GENERATOR_H
#define UOPD_TESTS_GENERATOR_H

#include "tests/fuzz/generate.h"

enum { MAX_VALUES = 256, MAX_MEMORIES = 6, MAX_LOOPS = 4, MAX_EXTENT = 3 };

struct generator {
    struct cursor *choices;
    bool portable;
    bool in_step;    /* its few threads loop alike, so that a CPU runs them as a SIMD group */
    bool tiled;      /* its blocks are whole workgroups, whose threads loop alike */
    bool multiplies; /* and it has products, rather than stages */
    struct builder builder;
    uint32_t values[MAX_VALUES], value_count; /* those in scope */
    uint32_t memories[MAX_MEMORIES], memory_count;
    struct {
        uint32_t opener, first_value;
        uint32_t counter; /* an open loop's private memory */
    } loops[MAX_LOOPS];
    unsigned depth;
    uint32_t zero, digest;
    uint32_t thread, threads; /* its number in its block, and how many there are */
    uint32_t place, places;   /* the same in the whole grid */
    uint32_t warpgroup;
    struct generated_stage {
        uint32_t uop, slots, rows, columns, shifts;
        unsigned dtype, unit; /* starts, strides and shifts are multiples of `unit` */
    } stages[PROGRAM_MAX_STAGES];
    unsigned stage_count;
};

#define CHOOSE(count) choose(generator->choices, count)
#define ONE_IN(count) one_in(generator->choices, count)
#define ONE_OF(...) CHOOSE_FROM(generator->choices, __VA_ARGS__)

/* EMIT(op, dtype, immediate, sources...) */
#define EMIT(op, dtype, immediate, ...)                                                            \
    emit(generator, (struct uop){op, dtype, 1, 0, 0, {immediate}},                                 \
         (const uint32_t[]){0, __VA_ARGS__} + 1,                                                   \
         COUNT_OF(((const uint32_t[]){0, __VA_ARGS__})) - 1)
#define CONSTANT(dtype, value) EMIT(OP_CONST, dtype, value)

static inline uint32_t emit(struct generator *generator, struct uop uop, const uint32_t *sources,
                            size_t count) {
    uop.source_count = (uint8_t)count;
    return builder_add(&generator->builder, uop, sources);
}

static inline struct uop uop_at(const struct generator *generator, uint32_t index) {
    return ((const struct uop *)generator->builder.uops.data)[index];
}

static inline uint32_t keep(struct generator *generator, uint32_t value) {
    if (generator->value_count < MAX_VALUES) generator->values[generator->value_count++] = value;
    return value;
}

uint32_t value_of(struct generator *generator, unsigned dtype);

/* A product, a stage, a copy or a wgmma, in a program that is `tiled`. */
void add_tile_op(struct generator *generator);

#endif

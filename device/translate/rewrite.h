/* What the parts of the emulation share: emulate.c and emulate_tiles.c. */
#ifndef UOPD_REWRITE_H
#define UOPD_REWRITE_H

#include "device/translate/target.h"
#include "device/translate/tiles.h"

struct rewrite {
    struct builder builder;
    const struct target *target;
    const struct program *program;
    uint32_t *moved;   /* where each of the program's uops now is */
    uint32_t thread;   /* a thread's index in its block */
    uint32_t exchange; /* the local memory through which threads pass values */
    uint32_t sums[2];  /* private memory that all wmmas share: of integers, and of floats */
};

/* EMIT(op, dtype, immediate, sources...) */
#define EMIT(op, dtype, immediate, ...)                                                            \
    emit(rewrite, op, dtype, immediate, (const uint32_t[]){0, __VA_ARGS__} + 1,                    \
         sizeof((const uint32_t[]){0, __VA_ARGS__}) / sizeof(uint32_t) - 1)
#define NUMBER(value) EMIT(OP_CONST, DTYPE_I32, value)
#define INTEGER(op, a, b) EMIT(op, DTYPE_I32, 0, a, b)

static inline uint32_t emit(struct rewrite *rewrite, unsigned op, unsigned dtype, int64_t immediate,
                            const uint32_t *sources, size_t count) {
    struct uop uop = {.op = (uint8_t)op,
                      .dtype = (uint8_t)dtype,
                      .lanes = (uint8_t)(op == OP_STACK ? count : 1),
                      .source_count = (uint8_t)count,
                      .immediate = {immediate}};
    return builder_add(&rewrite->builder, uop, sources);
}

/* The wmma `uop` of these three `matrices`, by the target's own instruction if it has one. */
uint32_t emit_wmma(struct rewrite *rewrite, const struct uop *uop, unsigned in,
                   const uint32_t *matrices);

/* One coordinate (m, n or k) of a matrix element, times `scale`, is the sum of a part that depends
 * on the thread and one that depends on the lane. A layout's map gives both. */
uint32_t thread_part(struct rewrite *rewrite, const char *map, unsigned threads, char axis,
                     int64_t scale);
int64_t lane_part(const char *map, unsigned threads, unsigned lane, char axis);

uint32_t emulate_tile_op(struct rewrite *rewrite, uint32_t index);

#endif

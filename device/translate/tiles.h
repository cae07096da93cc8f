/* The tile ops by their parts. docs/programs.md says what each means.
 *
 *     matrix ── product                       a whole tile of a matmul, in one op
 *        └───── stage ── copy                 fills a slot of the stage from the matrix
 *                 └───── tile ── wgmma        multiplies by a part of a slot
 *
 * A field of type uint32_t is a uop. These take uops whose types have been checked. */
#ifndef UOPD_TILES_H
#define UOPD_TILES_H

#include "device/translate/verified.h"

enum {
    WARPGROUP_THREADS = 128,
    WARPGROUPS = PROGRAM_MAX_THREADS / WARPGROUP_THREADS,
    CHUNK_BYTES = 16,  /* that move together, if they are aligned */
    BAND_ROWS = 8,     /* a stage is made of bands of these rows, */
    PANEL_BYTES = 128, /* and panels that are so wide */
    WGMMA_ROWS = 64,
    SLICE_BYTES = 32, /* a wgmma goes along k by these */
    /* A thread's sums of a product are runs of this many neighbours in a row. The block's threads
     * take one each, row by row, and then the next. */
    PRODUCT_RUN = 8,
};

static inline int64_t slice_depth(unsigned dtype) {
    return SLICE_BYTES / dtype_info[dtype].size;
}

static inline int64_t panel_columns(unsigned dtype) {
    return PANEL_BYTES / dtype_info[dtype].size;
}

/* Each wave holds a slice by a band as a wmma of this layout does. */
static inline int64_t slice_layout(unsigned dtype) {
    return dtype == DTYPE_F32 ? LAYOUT_NV_TF32 : LAYOUT_NV_K16;
}

static inline bool uop_is_tile_op(const struct uop *uop) {
    return uop->op == OP_MATRIX || uop->op == OP_PRODUCT || uop->op == OP_STAGE ||
           uop->op == OP_COPY || uop->op == OP_TILE || uop->op == OP_WGMMA;
}

/* Element (i, k) is at start + i * stride + k * k_stride in its buffer. */
struct matrix {
    uint32_t uop, buffer, start, length, depth;
    unsigned dtype;
    int64_t stride, k_stride;
};

static inline struct matrix matrix_of(const struct program *program, uint32_t index) {
    const struct uop *uop = &program->uops[index];
    const uint32_t *sources = uop_sources(program, uop);
    return (struct matrix){.uop = index,
                           .buffer = sources[0],
                           .start = sources[1],
                           .length = sources[2],
                           .depth = sources[3],
                           .dtype = program->uops[sources[0]].dtype,
                           .stride = uop->immediate[0],
                           .k_stride = uop->immediate[1]};
}

/* Of a matrix's tiles of `side` lines, a product takes number `tile`. */
struct factor {
    struct matrix matrix;
    uint32_t tile;
    int64_t side;
};

/* `which` is 0 for A and 1 for B. */
static inline struct factor factor_of(const struct program *program, const struct uop *product,
                                      unsigned which) {
    const uint32_t *sources = uop_sources(program, product);
    return (struct factor){matrix_of(program, sources[1 + which]), sources[3 + which],
                           product->immediate[which]};
}

struct stage {
    uint32_t uop;
    struct matrix matrix;
    int64_t slots, rows, columns;
};

static inline struct stage stage_of(const struct program *program, uint32_t index) {
    const struct uop *uop = &program->uops[index];
    const uint32_t *sources = uop_sources(program, uop);
    return (struct stage){index, matrix_of(program, sources[0]),
                          program->uops[sources[1]].immediate[0], uop->immediate[0],
                          uop->immediate[1]};
}

static inline uint32_t stage_bytes(struct stage stage) {
    return (uint32_t)(stage.slots * stage.rows * stage.columns) *
           dtype_info[stage.matrix.dtype].size;
}

struct tile_copy {
    struct stage stage;
    uint32_t slot, shift, row, column, gate; /* the gate may be NO_UOP */
};

static inline struct tile_copy copy_of(const struct program *program, const struct uop *uop) {
    const uint32_t *sources = uop_sources(program, uop);
    return (struct tile_copy){stage_of(program, sources[0]),
                              sources[1],
                              sources[2],
                              sources[3],
                              sources[4],
                              uop->source_count == 6 ? sources[5] : NO_UOP};
}

struct tile {
    struct stage stage;
    uint32_t slot, row, column;
    bool transposed; /* k runs down the rows */
};

static inline struct tile tile_of(const struct program *program, uint32_t index) {
    const struct uop *uop = &program->uops[index];
    const uint32_t *sources = uop_sources(program, uop);
    return (struct tile){stage_of(program, sources[0]), sources[1], sources[2], sources[3],
                         uop->immediate[0] != 0};
}

struct wgmma {
    uint32_t sums, a, b;
    unsigned dtype; /* of the factors */
    int64_t columns, depth;
    bool a_is_private, adds;
};

static inline struct wgmma wgmma_of(const struct program *program, const struct uop *uop) {
    const uint32_t *sources = uop_sources(program, uop);
    return (struct wgmma){.sums = sources[0],
                          .a = sources[1],
                          .b = sources[2],
                          .dtype = tile_of(program, sources[2]).stage.matrix.dtype,
                          .columns = 2 * program->uops[sources[0]].immediate[0],
                          .depth = uop->immediate[0],
                          .a_is_private = program->uops[sources[1]].op == OP_PRIVATE,
                          .adds = uop->immediate[1] != 0};
}

#endif

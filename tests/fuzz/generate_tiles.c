/* Generates the tile ops. Most fit their buffers and stages exactly, and a few overstep by one. */
#include "device/translate/tiles.h"
#include "tests/fuzz/generator.h"

enum {
    PANEL_COLUMNS = PANEL_BYTES / 2,
    SLICE_DEPTH = SLICE_BYTES / 2,
    CHUNK_ELEMENTS = CHUNK_BYTES / 2
};

#define NUMBER(value) CONSTANT(DTYPE_I32, value)

static uint32_t emit_sized(struct generator *generator, unsigned op, int64_t first, int64_t second,
                           const uint32_t *sources, size_t count) {
    return emit(generator, (struct uop){op, DTYPE_VOID, 1, 0, 0, {first, second}}, sources, count);
}
#define TILE_OP(op, first, second, ...)                                                            \
    emit_sized(generator, op, first, second, (const uint32_t[]){__VA_ARGS__},                      \
               COUNT_OF(((const uint32_t[]){__VA_ARGS__})))

static uint32_t overstep(struct generator *generator) {
    return !generator->portable && ONE_IN(32);
}

static uint32_t multiple_below(struct generator *generator, uint32_t value, uint32_t count,
                               uint32_t unit) {
    value =
        EMIT(OP_MOD, DTYPE_U32, 0, EMIT(OP_CAST, DTYPE_U32, 0, value), CONSTANT(DTYPE_U32, count));
    return EMIT(OP_MUL, DTYPE_I32, 0, EMIT(OP_CAST, DTYPE_I32, 0, value), NUMBER(unit));
}

/* One of the first `count` multiples of `unit`, the same for a whole block. */
static uint32_t uniform_below(struct generator *generator, uint32_t count, uint32_t unit) {
    count += overstep(generator);
    if (generator->depth && ONE_IN(2))
        return multiple_below(generator, generator->loops[generator->depth - 1].opener, count,
                              unit);
    if (!ONE_IN(6)) return NUMBER((int64_t)(ONE_IN(2) ? CHOOSE(count) : count - 1) * unit);
    uint32_t value = value_of(generator, DTYPE_I32);
    if (!overstep(generator)) value = EMIT(OP_BROADCAST, DTYPE_I32, 0, value);
    return multiple_below(generator, value, count, unit);
}

/* A matrix in a buffer of its own, which has `room` to shift it in. `depth` is at most `deepest`.
 */
static uint32_t add_matrix(struct generator *generator, unsigned dtype, unsigned unit,
                           uint32_t depth, uint32_t deepest, uint32_t room) {
    uint32_t longest = 1 + CHOOSE(150), starts = 1 + CHOOSE(3);
    int64_t stride = (int64_t)unit * CHOOSE(12), k_stride = ONE_IN(8) ? CHOOSE(4) : 1;
    if (ONE_IN(4)) k_stride = stride, stride = 1;
    int64_t last = (starts - 1) * unit + room + (longest - 1) * stride + (deepest - 1) * k_stride;
    uint32_t buffer = EMIT(OP_BUFFER, dtype, last + 1 - overstep(generator));
    uint32_t start = uniform_below(generator, starts, unit);
    uint32_t length = uniform_below(generator, longest + 1, 1);
    return TILE_OP(OP_MATRIX, stride, k_stride, buffer, start, length, depth);
}

static void keep_sums(struct generator *generator, uint32_t sums, uint32_t count) {
    for (unsigned i = 0; i < 2; i++) {
        struct uop load = {OP_LOAD, DTYPE_F32, 4, 0, 0, {4L * CHOOSE(count / 4)}};
        keep(generator, emit(generator, load, (const uint32_t[]){sums, generator->zero}, 2));
    }
}

static void add_product(struct generator *generator, unsigned dtype, unsigned unit) {
    uint32_t rows = ONE_IN(4) ? 128 : 64, columns = ONE_IN(4) ? 256 : 128, deepest = 1 + CHOOSE(12);
    uint32_t count = rows * columns / PROGRAM_MAX_THREADS, sources[5];
    uint32_t depth = uniform_below(generator, deepest + 1, 1);
    sources[0] = EMIT(OP_PRIVATE, DTYPE_F32, count);
    for (unsigned side = 0; side < 2; side++) {
        sources[1 + side] = add_matrix(generator, dtype, unit, depth, deepest, 0);
        sources[3 + side] = uniform_below(generator, 1 + ONE_IN(4), 1);
    }
    emit_sized(generator, OP_PRODUCT, rows, columns, sources, COUNT_OF(sources));
    keep_sums(generator, sources[0], count);
}

static void add_copy(struct generator *generator, const struct generated_stage *stage) {
    uint32_t sources[6] = {stage->uop, uniform_below(generator, stage->slots, 1)};
    sources[2] = uniform_below(generator, stage->shifts, stage->unit);
    for (unsigned i = 3; i < 5; i++) {
        uint32_t before = NUMBER(-3L * stage->unit);
        sources[i] = EMIT(OP_ADD, DTYPE_I32, 0,
                          uniform_below(generator, 4 + CHOOSE(2), stage->unit), before);
    }
    bool gated = ONE_IN(4);
    if (gated) sources[5] = EMIT(OP_CAST, DTYPE_BOOL, 0, uniform_below(generator, 2, 1));
    emit_sized(generator, OP_COPY, 0, 0, sources, 5 + gated);
}

static void add_stage(struct generator *generator, unsigned dtype, unsigned unit) {
    if (generator->depth || generator->stage_count == PROGRAM_MAX_STAGES) return;
    struct generated_stage *stage = &generator->stages[generator->stage_count++];
    *stage = (struct generated_stage){.dtype = dtype, .unit = unit, .slots = 1 + CHOOSE(2)};
    stage->rows = WGMMA_ROWS + BAND_ROWS * CHOOSE(4);
    stage->columns = PANEL_COLUMNS << ONE_IN(3);
    stage->shifts = 1 + CHOOSE(4);
    uint32_t deepest = 1 + CHOOSE(100), depth = uniform_below(generator, deepest + 1, 1);
    uint32_t matrix =
        add_matrix(generator, dtype, unit, depth, deepest, (stage->shifts - 1) * unit);
    stage->uop = TILE_OP(OP_STAGE, stage->rows, stage->columns, matrix, NUMBER(stage->slots));
    add_copy(generator, stage);
}

static uint32_t tile_in(struct generator *generator, const struct generated_stage *stage,
                        uint32_t lines, uint32_t depth) {
    bool transposed = ONE_IN(2);
    uint32_t bands = (stage->rows - (transposed ? depth : lines)) / BAND_ROWS + 1;
    uint32_t slot = uniform_below(generator, stage->slots, 1);
    uint32_t row = ONE_IN(2) ? multiple_below(generator, generator->warpgroup, bands, BAND_ROWS)
                             : uniform_below(generator, bands, BAND_ROWS);
    uint32_t unit = MAX(transposed ? lines : depth, SLICE_DEPTH);
    uint32_t column = uniform_below(generator, stage->columns / unit, unit);
    return TILE_OP(OP_TILE, transposed, 0, stage->uop, slot, row, column);
}

/* Small whole numbers that differ between threads, so that any order of summing is exact. */
static uint32_t private_numbers(struct generator *generator, unsigned dtype, uint32_t count) {
    uint32_t memory = EMIT(OP_PRIVATE, dtype, count);
    for (uint32_t i = CHOOSE(3); i < count; i += 3) {
        uint32_t number = multiple_below(generator, generator->thread, 5 + 2 * i, 1);
        EMIT(OP_STORE, DTYPE_VOID, i, memory, generator->zero, EMIT(OP_CAST, dtype, 0, number));
    }
    return memory;
}

static void add_wgmma(struct generator *generator, const struct generated_stage *stage) {
    const struct generated_stage *other = &generator->stages[CHOOSE(generator->stage_count)];
    uint32_t columns = BAND_ROWS << ONE_IN(4), depth = SLICE_DEPTH << ONE_IN(4);
    uint32_t sums = private_numbers(generator, DTYPE_F32, columns / 2);
    uint32_t a = other->dtype == stage->dtype && ONE_IN(2)
                     ? tile_in(generator, other, WGMMA_ROWS, depth)
                     : private_numbers(generator, stage->dtype, depth / 2);
    uint32_t b = tile_in(generator, stage, columns, depth);
    TILE_OP(OP_WGMMA, depth, ONE_IN(2), sums, a, b);
    keep_sums(generator, sums, columns / 2);
}

void add_tile_op(struct generator *generator) {
    unsigned dtype = ONE_IN(4) ? DTYPE_BF16 : DTYPE_F16, unit = ONE_IN(4) ? 1 : CHUNK_ELEMENTS;
    /* A device's own schedule takes no product beside a stage, so those mix rarely. */
    if (generator->multiplies || ONE_IN(32)) {
        if (ONE_IN(3)) add_product(generator, dtype, unit);
    } else if (!generator->stage_count || ONE_IN(6)) {
        add_stage(generator, dtype, unit);
    } else {
        const struct generated_stage *stage = &generator->stages[CHOOSE(generator->stage_count)];
        (ONE_IN(2) ? add_copy : add_wgmma)(generator, stage);
    }
}

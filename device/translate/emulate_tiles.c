/* The tile ops as plain uops. Stages take no local memory here, since few targets have enough: a
 * slot only remembers what was copied to it, and a wgmma reads its fragments from the buffer. */
#include "device/translate/rewrite.h"

/* What each thread keeps of a slot. */
enum { SLOT_FILLED, SLOT_SHIFT, SLOT_ROW, SLOT_COLUMN, SLOT_FIELDS };

#define WIDE(value) EMIT(OP_CAST, DTYPE_I64, 0, value)
#define BOTH(a, b) EMIT(OP_AND, DTYPE_BOOL, 0, a, b)

/* Element `k` of a matrix's line, `shift` further on, or zero if the gate is false. */
static uint32_t read_element(struct rewrite *rewrite, struct matrix matrix, uint32_t shift,
                             uint32_t line, uint32_t k, uint32_t gate) {
    const uint32_t terms[] = {shift, line, k};
    const int64_t strides[] = {1, matrix.stride, matrix.k_stride};
    uint32_t at = WIDE(rewrite->moved[matrix.start]);
    for (unsigned i = 0; i < COUNT_OF(terms); i++) {
        uint32_t term = WIDE(terms[i]);
        term = EMIT(OP_MUL, DTYPE_I64, 0, term, EMIT(OP_CONST, DTYPE_I64, strides[i]));
        at = EMIT(OP_ADD, DTYPE_I64, 0, at, term);
    }
    uint32_t zero = EMIT(OP_CONST, matrix.dtype, 0);
    return EMIT(OP_LOAD, matrix.dtype, 0, rewrite->moved[matrix.buffer], at, gate, zero);
}

/* The element of a factor at `k`, on its tile's line `line`, in f32. */
static uint32_t read_factor(struct rewrite *rewrite, struct factor factor, uint32_t line,
                            uint32_t k) {
    const uint32_t *moved = rewrite->moved;
    line = INTEGER(OP_ADD, INTEGER(OP_MUL, moved[factor.tile], NUMBER(factor.side)), line);
    uint32_t inside = EMIT(OP_LT, DTYPE_BOOL, 0, line, moved[factor.matrix.length]);
    return EMIT(OP_CAST, DTYPE_F32, 0,
                read_element(rewrite, factor.matrix, NUMBER(0), line, k, inside));
}

static void clear_sums(struct rewrite *rewrite, uint32_t sums, int64_t count) {
    uint32_t first = NUMBER(0), zero = EMIT(OP_CONST, DTYPE_F32, 0);
    for (int64_t i = 0; i < count; i++) EMIT(OP_STORE, DTYPE_VOID, i, sums, first, zero);
}

static uint32_t emulate_product(struct rewrite *rewrite, const struct uop *uop) {
    struct factor a = factor_of(rewrite->program, uop, 0), b = factor_of(rewrite->program, uop, 1);
    uint32_t sums = rewrite->moved[uop_sources(rewrite->program, uop)[0]];
    int64_t across = b.side / PRODUCT_RUN, down = PROGRAM_MAX_THREADS / across;
    uint32_t zero = NUMBER(0), row = INTEGER(OP_DIV, rewrite->thread, NUMBER(across));
    uint32_t column =
        INTEGER(OP_MUL, INTEGER(OP_MOD, rewrite->thread, NUMBER(across)), NUMBER(PRODUCT_RUN));
    clear_sums(rewrite, sums, a.side / down * PRODUCT_RUN);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    uint32_t k = EMIT(OP_RANGE, DTYPE_I32, 0, rewrite->moved[a.matrix.depth]), right[PRODUCT_RUN];
    for (unsigned j = 0; j < PRODUCT_RUN; j++)
        right[j] = read_factor(rewrite, b, INTEGER(OP_ADD, column, NUMBER(j)), k);
    for (int64_t i = 0; i < a.side / down; i++) {
        uint32_t left = read_factor(rewrite, a, INTEGER(OP_ADD, row, NUMBER(i * down)), k);
        for (int64_t j = 0, at = i * PRODUCT_RUN; j < PRODUCT_RUN; j++, at++) {
            uint32_t sum = EMIT(OP_LOAD, DTYPE_F32, at, sums, zero);
            EMIT(OP_STORE, DTYPE_VOID, at, sums, zero,
                 EMIT(OP_FMA, DTYPE_F32, 0, left, right[j], sum));
        }
    }
    EMIT(OP_END, DTYPE_VOID, 0, k);
    return EMIT(OP_BARRIER, DTYPE_VOID, 0);
}

static uint32_t emulate_copy(struct rewrite *rewrite, struct tile_copy copy) {
    const uint32_t *moved = rewrite->moved;
    uint32_t at = INTEGER(OP_MUL, moved[copy.slot], NUMBER(SLOT_FIELDS)), last = 0;
    uint32_t gate = copy.gate == NO_UOP ? EMIT(OP_CONST, DTYPE_BOOL, 1) : moved[copy.gate];
    const uint32_t fields[SLOT_FIELDS] = {NUMBER(1), moved[copy.shift], moved[copy.row],
                                          moved[copy.column]};
    for (unsigned i = 0; i < SLOT_FIELDS; i++)
        last = EMIT(OP_STORE, DTYPE_VOID, i, moved[copy.stage.uop], at, fields[i], gate);
    return last;
}

/* A tile, by where it starts in its matrix. */
struct window {
    struct tile tile;
    uint32_t filled, shift, row, column;
};

static struct window window_of(struct rewrite *rewrite, uint32_t index) {
    const uint32_t *moved = rewrite->moved;
    struct tile tile = tile_of(rewrite->program, index);
    uint32_t at = INTEGER(OP_MUL, moved[tile.slot], NUMBER(SLOT_FIELDS)), fields[SLOT_FIELDS];
    for (unsigned i = 0; i < SLOT_FIELDS; i++)
        fields[i] = EMIT(OP_LOAD, DTYPE_I32, i, moved[tile.stage.uop], at);
    struct window window = {.tile = tile, .shift = fields[SLOT_SHIFT]};
    window.filled = EMIT(OP_CAST, DTYPE_BOOL, 0, fields[SLOT_FILLED]);
    window.row = INTEGER(OP_ADD, fields[SLOT_ROW], moved[tile.row]);
    window.column = INTEGER(OP_ADD, fields[SLOT_COLUMN], moved[tile.column]);
    return window;
}

static uint32_t is_below(struct rewrite *rewrite, uint32_t index, uint32_t extent) {
    index = EMIT(OP_CAST, DTYPE_U32, 0, index); /* so that a negative one is not */
    return EMIT(OP_LT, DTYPE_BOOL, 0, index, EMIT(OP_CAST, DTYPE_U32, 0, extent));
}

/* A wave's fragment of A (`side` 0) or B (1), from a line and a k of the tile on. */
static uint32_t read_fragment(struct rewrite *rewrite, const struct window *window, unsigned side,
                              uint32_t line, uint32_t k) {
    struct matrix matrix = window->tile.stage.matrix;
    const struct layout_info *layout = &layout_info[slice_layout(matrix.dtype)];
    const char *map = layout->map[side];
    bool transposed = window->tile.transposed;
    const char axes[] = {"mn"[side], 'k'}, down = axes[transposed], across = axes[!transposed];
    uint32_t top = INTEGER(OP_ADD, window->row, transposed ? k : line);
    uint32_t left = INTEGER(OP_ADD, window->column, transposed ? line : k);
    top = INTEGER(OP_ADD, top, thread_part(rewrite, map, layout->threads, down, 1));
    left = INTEGER(OP_ADD, left, thread_part(rewrite, map, layout->threads, across, 1));
    uint32_t lanes[PROGRAM_MAX_LANES];
    for (unsigned lane = 0; lane < layout->lanes[side]; lane++) {
        uint32_t row = INTEGER(OP_ADD, top, NUMBER(lane_part(map, layout->threads, lane, down)));
        uint32_t column =
            INTEGER(OP_ADD, left, NUMBER(lane_part(map, layout->threads, lane, across)));
        uint32_t inside =
            BOTH(window->filled, is_below(rewrite, row, rewrite->moved[matrix.length]));
        inside = BOTH(inside, is_below(rewrite, column, rewrite->moved[matrix.depth]));
        lanes[lane] = read_element(rewrite, matrix, window->shift, row, column, inside);
    }
    return emit(rewrite, OP_STACK, matrix.dtype, 0, lanes, layout->lanes[side]);
}

static uint32_t load_vector(struct rewrite *rewrite, uint32_t memory, unsigned dtype,
                            unsigned lanes, uint32_t at) {
    struct uop load = {
        .op = OP_LOAD, .dtype = (uint8_t)dtype, .lanes = (uint8_t)lanes, .source_count = 2};
    return builder_add(&rewrite->builder, load, (const uint32_t[]){rewrite->moved[memory], at});
}

static uint32_t emulate_wgmma(struct rewrite *rewrite, struct wgmma wgmma) {
    const int64_t form = slice_layout(wgmma.dtype), depth = slice_depth(wgmma.dtype);
    const struct layout_info *layout = &layout_info[form];
    const int64_t waves = WARPGROUP_THREADS / layout->threads;
    const struct uop wmma = {OP_WMMA, DTYPE_F32, (uint8_t)layout->lanes[2], 3, 0, {form}};
    if (!wgmma.adds) clear_sums(rewrite, rewrite->moved[wgmma.sums], wgmma.columns / 2);
    struct window b = window_of(rewrite, wgmma.b);
    uint32_t slice = EMIT(OP_RANGE, DTYPE_I32, 0, NUMBER(wgmma.depth / depth));
    uint32_t k = INTEGER(OP_MUL, slice, NUMBER(depth)), matrices[3];
    if (wgmma.a_is_private) {
        uint32_t at = INTEGER(OP_MUL, slice, NUMBER(layout->lanes[0]));
        matrices[0] = load_vector(rewrite, wgmma.a, wgmma.dtype, layout->lanes[0], at);
    } else {
        struct window a = window_of(rewrite, wgmma.a);
        uint32_t wave = INTEGER(OP_DIV, rewrite->thread, NUMBER(layout->threads));
        wave = INTEGER(OP_MOD, wave, NUMBER(waves));
        matrices[0] =
            read_fragment(rewrite, &a, 0, INTEGER(OP_MUL, wave, NUMBER(WGMMA_ROWS / waves)), k);
    }
    uint32_t band = EMIT(OP_RANGE, DTYPE_I32, 0, NUMBER(wgmma.columns / BAND_ROWS));
    uint32_t at = INTEGER(OP_MUL, band, NUMBER(wmma.lanes));
    matrices[1] = read_fragment(rewrite, &b, 1, INTEGER(OP_MUL, band, NUMBER(BAND_ROWS)), k);
    matrices[2] = load_vector(rewrite, wgmma.sums, DTYPE_F32, wmma.lanes, at);
    EMIT(OP_STORE, DTYPE_VOID, 0, rewrite->moved[wgmma.sums], at,
         emit_wmma(rewrite, &wmma, wgmma.dtype, matrices));
    EMIT(OP_END, DTYPE_VOID, 0, band);
    return EMIT(OP_END, DTYPE_VOID, 0, slice);
}

uint32_t emulate_tile_op(struct rewrite *rewrite, uint32_t index) {
    const struct program *program = rewrite->program;
    const struct uop *uop = &program->uops[index];
    switch (uop->op) {
    case OP_PRODUCT: return emulate_product(rewrite, uop);
    case OP_STAGE: return EMIT(OP_PRIVATE, DTYPE_I32, stage_of(program, index).slots * SLOT_FIELDS);
    case OP_COPY: return emulate_copy(rewrite, copy_of(program, uop));
    case OP_WGMMA: return emulate_wgmma(rewrite, wgmma_of(program, uop));
    default: return NUMBER(0); /* a matrix or a tile, which only the others read */
    }
}

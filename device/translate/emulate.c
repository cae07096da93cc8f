#include "device/translate/emulate.h"

#include "device/kernel/abi.h"
#include "device/translate/rewrite.h"

static bool has_form(const struct target *target, int64_t layout, unsigned in, unsigned out) {
    for (const struct matrix_form *form = target->forms; form->in; form++)
        if (form->layout == layout && form->in == in && form->out == out) return true;
    return false;
}

static bool is_foreign(const struct target *target, const struct verified *verified,
                       const struct uop *uop) {
    const struct program *program = &verified->program;
    if (uop_is_tile_op(uop))
        return uop->op == OP_PRODUCT || !verified->stages || !target->staging_bytes;
    if (uop->op == OP_SHUFFLE) return target_is_cpu(target);
    return uop->op == OP_WMMA &&
           !has_form(target, uop->immediate[0], program->uops[uop_sources(program, uop)[0]].dtype,
                     uop->dtype);
}

bool needs_emulation(const struct target *target, const struct verified *verified) {
    const struct program *program = &verified->program;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++)
        if (is_foreign(target, verified, uop)) return true;
    return false;
}

static uint32_t emulate_shuffle(struct rewrite *rewrite, const struct uop *uop, uint32_t value) {
    EMIT(OP_STORE, DTYPE_VOID, 0, rewrite->exchange, rewrite->thread, value);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    uint32_t partner = INTEGER(OP_XOR, rewrite->thread, NUMBER(uop->immediate[0]));
    uint32_t result = EMIT(OP_LOAD, uop->dtype, 0, rewrite->exchange, partner);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    return result;
}

uint32_t thread_part(struct rewrite *rewrite, const char *map, unsigned threads, char axis,
                     int64_t scale) {
    uint32_t sum = NUMBER(0);
    for (unsigned bit = 0; 1U << bit < threads; bit++, map += 2) {
        if (map[0] != axis) continue;
        uint32_t set = INTEGER(OP_AND, INTEGER(OP_SHR, rewrite->thread, NUMBER(bit)), NUMBER(1));
        sum = INTEGER(OP_ADD, sum, INTEGER(OP_MUL, set, NUMBER(scale << (map[1] - '0'))));
    }
    return sum;
}

int64_t lane_part(const char *map, unsigned threads, unsigned lane, char axis) {
    int64_t sum = 0;
    for (map += 2 * (size_t)__builtin_ctz(threads); lane; lane /= 2, map += 2)
        if (map[0] == axis && lane % 2) sum += 1 << (map[1] - '0');
    return sum;
}

static int64_t extent_of(const char *map, char axis) {
    int64_t extent = 1;
    for (; *map; map++) extent *= *map == axis ? 2 : 1;
    return extent;
}

/* A wave's part of the exchange holds A by rows and then B by columns. */
static int64_t wave_elements(const struct layout_info *layout) {
    return (extent_of(layout->map[2], 'm') + extent_of(layout->map[2], 'n')) *
           extent_of(layout->map[0], 'k');
}

static uint32_t sums_of(struct rewrite *rewrite, unsigned dtype) {
    uint32_t *sums = &rewrite->sums[dtype_is_float(dtype)];
    if (!*sums) *sums = EMIT(OP_PRIVATE, dtype, WMMA_REGISTERS - WMMA_C);
    return *sums;
}

/* A lane as the matrix unit takes it: TF32 has 13 bits fewer than an f32. */
static uint32_t lane_as_taken(struct rewrite *rewrite, const struct uop *wmma, unsigned in,
                              uint32_t matrix, unsigned lane) {
    uint32_t factor = EMIT(OP_LANE, in, lane, matrix);
    if (wmma->immediate[0] != LAYOUT_NV_TF32) return factor;
    uint32_t bits = INTEGER(OP_AND, EMIT(OP_BITCAST, DTYPE_I32, 0, factor), NUMBER(-(1 << 13)));
    return EMIT(OP_BITCAST, in, 0, bits);
}

uint32_t emit_wmma(struct rewrite *rewrite, const struct uop *uop, unsigned in,
                   const uint32_t *matrices) {
    if (has_form(rewrite->target, uop->immediate[0], in, uop->dtype))
        return builder_add(&rewrite->builder, *uop, matrices);
    const struct layout_info *layout = &layout_info[uop->immediate[0]];
    const char *const *map = layout->map;
    unsigned threads = layout->threads, sum_dtype = dtype_is_float(in) ? DTYPE_F32 : DTYPE_I32;
    int64_t depth = extent_of(map[0], 'k'), starts[] = {0, extent_of(map[2], 'm') * depth};
    uint32_t wave = INTEGER(OP_MUL, INTEGER(OP_DIV, rewrite->thread, NUMBER(threads)),
                            NUMBER(wave_elements(layout)));
    uint32_t rows[2], lanes[PROGRAM_MAX_LANES];
    for (unsigned side = 0; side < 2; side++) {
        char axis = "mn"[side];
        uint32_t row = INTEGER(OP_ADD, wave, thread_part(rewrite, map[side], threads, axis, depth));
        uint32_t at = INTEGER(OP_ADD, row, thread_part(rewrite, map[side], threads, 'k', 1));
        for (unsigned lane = 0; lane < layout->lanes[side]; lane++)
            EMIT(OP_STORE, DTYPE_VOID,
                 starts[side] + lane_part(map[side], threads, lane, axis) * depth +
                     lane_part(map[side], threads, lane, 'k'),
                 rewrite->exchange, at, lane_as_taken(rewrite, uop, in, matrices[side], lane));
        rows[side] = INTEGER(OP_ADD, wave, thread_part(rewrite, map[2], threads, axis, depth));
    }
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    uint32_t sums = sums_of(rewrite, sum_dtype), zero = NUMBER(0);
    for (unsigned lane = 0; lane < layout->lanes[2]; lane++)
        EMIT(OP_STORE, DTYPE_VOID, lane, sums, zero,
             EMIT(OP_CAST, sum_dtype, 0, EMIT(OP_LANE, uop->dtype, lane, matrices[2])));
    uint32_t k = EMIT(OP_RANGE, DTYPE_I32, 0, NUMBER(depth));
    uint32_t at[] = {INTEGER(OP_ADD, rows[0], k), INTEGER(OP_ADD, rows[1], k)};
    for (unsigned lane = 0; lane < layout->lanes[2]; lane++) {
        uint32_t factors[2];
        for (unsigned side = 0; side < 2; side++) {
            int64_t offset = starts[side] + lane_part(map[2], threads, lane, "mn"[side]) * depth;
            uint32_t element = EMIT(OP_LOAD, in, offset, rewrite->exchange, at[side]);
            factors[side] = EMIT(OP_CAST, sum_dtype, 0, element);
        }
        uint32_t product = EMIT(OP_MUL, sum_dtype, 0, factors[0], factors[1]);
        uint32_t sum = EMIT(OP_LOAD, sum_dtype, lane, sums, zero);
        EMIT(OP_STORE, DTYPE_VOID, lane, sums, zero, EMIT(OP_ADD, sum_dtype, 0, sum, product));
    }
    EMIT(OP_END, DTYPE_VOID, 0, k);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    for (unsigned lane = 0; lane < layout->lanes[2]; lane++)
        lanes[lane] = EMIT(OP_CAST, uop->dtype, 0, EMIT(OP_LOAD, sum_dtype, lane, sums, zero));
    return emit(rewrite, OP_STACK, uop->dtype, 0, lanes, layout->lanes[2]);
}

static int64_t exchange_bytes(const struct target *target, const struct verified *verified) {
    const struct program *program = &verified->program;
    int64_t most = 0;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++) {
        if (!is_foreign(target, verified, uop) || (uop_is_tile_op(uop) && uop->op != OP_WGMMA))
            continue;
        int64_t elements = verified->threads, layout = uop->immediate[0];
        unsigned dtype = program->uops[uop_sources(program, uop)[0]].dtype;
        if (uop->op == OP_WGMMA) {
            dtype = wgmma_of(program, uop).dtype, layout = slice_layout(dtype);
            if (has_form(target, layout, dtype, DTYPE_F32)) continue;
        }
        if (uop->op != OP_SHUFFLE)
            elements = elements / layout_info[layout].threads * wave_elements(&layout_info[layout]);
        most = MAX(most, elements * dtype_info[dtype].size);
    }
    return most;
}

/* Moves the thread indices to the front, and numbers the threads of a block. */
static void number_threads(struct rewrite *rewrite, const struct verified *verified) {
    rewrite->thread = NUMBER(0);
    for (uint32_t i = 0; i < rewrite->program->count; i++) {
        const struct uop *uop = &rewrite->program->uops[i];
        if (uop->op != OP_THREAD) continue;
        int64_t stride = 1;
        for (int64_t axis = 0; axis < uop->immediate[0]; axis++)
            stride *= verified->thread_extents[axis];
        rewrite->moved[i] = builder_add(&rewrite->builder, *uop, NULL);
        uint32_t index = EMIT(OP_CAST, DTYPE_I32, 0, rewrite->moved[i]);
        rewrite->thread = INTEGER(OP_ADD, rewrite->thread, INTEGER(OP_MUL, index, NUMBER(stride)));
    }
}

bool emulate(const struct target *target, const struct verified *verified, struct program *emulated,
             uint32_t *moved, struct error *error) {
    const struct program *program = &verified->program;
    struct rewrite state = {.target = target, .program = program, .moved = moved};
    struct rewrite *rewrite = &state;
    number_threads(rewrite, verified);
    state.exchange = EMIT(OP_LOCAL, DTYPE_U8, exchange_bytes(target, verified));
    for (uint32_t i = 0; i < program->count && state.builder.count <= PROGRAM_MAX_UOPS; i++) {
        const struct uop *uop = &program->uops[i];
        uint32_t sources[PROGRAM_MAX_LANES] = {0};
        for (unsigned j = 0; j < uop->source_count; j++)
            sources[j] = state.moved[uop_sources(program, uop)[j]];
        if (uop->op == OP_THREAD) continue;
        if (!is_foreign(target, verified, uop))
            state.moved[i] = builder_add(&state.builder, *uop, sources);
        else if (uop_is_tile_op(uop))
            state.moved[i] = emulate_tile_op(rewrite, i);
        else if (uop->op == OP_SHUFFLE)
            state.moved[i] = emulate_shuffle(rewrite, uop, sources[0]);
        else
            state.moved[i] =
                emit_wmma(rewrite, uop, program->uops[uop_sources(program, uop)[0]].dtype, sources);
    }
    return builder_finish(&state.builder, program->name, emulated, error);
}

#include "device/translate/emulate.h"

#include "device/kernel/abi.h"

struct rewrite {
    struct builder builder;
    const struct program *program;
    uint32_t *moved;   /* where each of the program's uops now is */
    uint32_t thread;   /* a thread's index in its block */
    uint32_t exchange; /* the local memory through which threads pass values */
    uint32_t sums[2];  /* private memory that all wmmas share: of integers, and of floats */
};

static bool is_foreign(const struct target *target, const struct program *program,
                       const struct uop *uop) {
    if (uop->op == OP_SHUFFLE) return target_is_cpu(target);
    if (uop->op != OP_WMMA) return false;
    unsigned in = program->uops[uop_sources(program, uop)[0]].dtype;
    for (const struct matrix_form *form = target->forms; form->in; form++)
        if (form->layout == uop->immediate[0] && form->in == in && form->out == uop->dtype)
            return false;
    return true;
}

bool needs_emulation(const struct target *target, const struct verified *verified) {
    const struct program *program = &verified->program;
    /* A product's staging takes all local memory. So if anything else is emulated, it is too. */
    bool staged = verified->products && target->staging_bytes && !verified->local_bytes;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++)
        if (uop->op == OP_MATRIX ? !staged : is_foreign(target, program, uop)) return true;
    return false;
}

/* EMIT(op, dtype, immediate, sources...) */
#define EMIT(op, dtype, immediate, ...)                                                            \
    emit(rewrite, op, dtype, immediate, (const uint32_t[]){0, __VA_ARGS__} + 1,                    \
         sizeof((const uint32_t[]){0, __VA_ARGS__}) / sizeof(uint32_t) - 1)
#define NUMBER(value) EMIT(OP_CONST, DTYPE_I32, value)
#define INTEGER(op, a, b) EMIT(op, DTYPE_I32, 0, a, b)

static uint32_t emit(struct rewrite *rewrite, unsigned op, unsigned dtype, int64_t immediate,
                     const uint32_t *sources, size_t count) {
    struct uop uop = {.op = (uint8_t)op,
                      .dtype = (uint8_t)dtype,
                      .lanes = (uint8_t)(op == OP_STACK ? count : 1),
                      .source_count = (uint8_t)count,
                      .immediate = {immediate}};
    return builder_add(&rewrite->builder, uop, sources);
}

static uint32_t emulate_shuffle(struct rewrite *rewrite, const struct uop *uop, uint32_t value) {
    EMIT(OP_STORE, DTYPE_VOID, 0, rewrite->exchange, rewrite->thread, value);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    uint32_t partner = INTEGER(OP_XOR, rewrite->thread, NUMBER(uop->immediate[0]));
    uint32_t result = EMIT(OP_LOAD, uop->dtype, 0, rewrite->exchange, partner);
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    return result;
}

/* One coordinate (m, n or k) of a matrix element, times `scale`, is the sum of a part that depends
 * on the thread and one that depends on the lane. A layout's map gives both. */
static uint32_t thread_part(struct rewrite *rewrite, const char *map, unsigned threads, char axis,
                            int64_t scale) {
    uint32_t sum = NUMBER(0);
    for (unsigned bit = 0; 1U << bit < threads; bit++, map += 2) {
        if (map[0] != axis) continue;
        uint32_t set = INTEGER(OP_AND, INTEGER(OP_SHR, rewrite->thread, NUMBER(bit)), NUMBER(1));
        sum = INTEGER(OP_ADD, sum, INTEGER(OP_MUL, set, NUMBER(scale << (map[1] - '0'))));
    }
    return sum;
}

static int64_t lane_part(const char *map, unsigned threads, unsigned lane, char axis) {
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

static uint32_t emulate_wmma(struct rewrite *rewrite, const struct uop *uop, unsigned in,
                             const uint32_t *matrices) {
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
                 rewrite->exchange, at, EMIT(OP_LANE, in, lane, matrices[side]));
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

/* The element of a factor at `k`, on its tile's line `line`, in f32. */
static uint32_t read_factor(struct rewrite *rewrite, struct factor factor, uint32_t line,
                            uint32_t k) {
    const uint32_t *moved = rewrite->moved;
    line = INTEGER(OP_ADD, INTEGER(OP_MUL, moved[factor.tile], NUMBER(factor.side)), line);
    uint32_t inside = EMIT(OP_LT, DTYPE_BOOL, 0, line, moved[factor.length]);
    const uint32_t terms[] = {line, k};
    const int64_t strides[] = {factor.stride, factor.k_stride};
    uint32_t at = EMIT(OP_CAST, DTYPE_I64, 0, moved[factor.start]);
    for (unsigned i = 0; i < COUNT_OF(terms); i++) {
        uint32_t term = EMIT(OP_CAST, DTYPE_I64, 0, terms[i]);
        term = EMIT(OP_MUL, DTYPE_I64, 0, term, EMIT(OP_CONST, DTYPE_I64, strides[i]));
        at = EMIT(OP_ADD, DTYPE_I64, 0, at, term);
    }
    uint32_t zero = EMIT(OP_CONST, factor.dtype, 0);
    return EMIT(OP_CAST, DTYPE_F32, 0,
                EMIT(OP_LOAD, factor.dtype, 0, moved[factor.buffer], at, inside, zero));
}

static uint32_t emulate_product(struct rewrite *rewrite, const struct uop *uop, uint32_t sums) {
    struct factor a = factor_of(rewrite->program, uop, 0), b = factor_of(rewrite->program, uop, 1);
    int64_t across = b.side / PRODUCT_RUN, down = PROGRAM_MAX_THREADS / across;
    uint32_t zero = NUMBER(0), row = INTEGER(OP_DIV, rewrite->thread, NUMBER(across));
    uint32_t column =
        INTEGER(OP_MUL, INTEGER(OP_MOD, rewrite->thread, NUMBER(across)), NUMBER(PRODUCT_RUN));
    for (int64_t i = 0; i < a.side / down * PRODUCT_RUN; i++)
        EMIT(OP_STORE, DTYPE_VOID, i, sums, zero, EMIT(OP_CONST, DTYPE_F32, 0));
    EMIT(OP_BARRIER, DTYPE_VOID, 0);
    uint32_t k = EMIT(OP_RANGE, DTYPE_I32, 0, rewrite->moved[a.depth]), right[PRODUCT_RUN];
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

static int64_t exchange_bytes(const struct target *target, const struct verified *verified) {
    const struct program *program = &verified->program;
    int64_t most = 0;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++) {
        if (!is_foreign(target, program, uop)) continue;
        int64_t elements = verified->threads;
        if (uop->op == OP_WMMA) {
            const struct layout_info *layout = &layout_info[uop->immediate[0]];
            elements = elements / layout->threads * wave_elements(layout);
        }
        unsigned dtype = program->uops[uop_sources(program, uop)[0]].dtype;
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
    struct rewrite state = {.program = program, .moved = moved};
    struct rewrite *rewrite = &state;
    number_threads(rewrite, verified);
    state.exchange = EMIT(OP_LOCAL, DTYPE_U8, exchange_bytes(target, verified));
    for (uint32_t i = 0; i < program->count && state.builder.count <= PROGRAM_MAX_UOPS; i++) {
        const struct uop *uop = &program->uops[i];
        uint32_t sources[PROGRAM_MAX_LANES] = {0};
        for (unsigned j = 0; j < uop->source_count; j++)
            sources[j] = state.moved[uop_sources(program, uop)[j]];
        if (uop->op == OP_THREAD) continue;
        if (uop->op == OP_PRODUCT)
            state.moved[i] = emulate_product(rewrite, uop, sources[0]);
        else if (uop->op == OP_MATRIX)
            state.moved[i] = NUMBER(0); /* only products read it */
        else if (!is_foreign(target, program, uop))
            state.moved[i] = builder_add(&state.builder, *uop, sources);
        else if (uop->op == OP_SHUFFLE)
            state.moved[i] = emulate_shuffle(rewrite, uop, sources[0]);
        else
            state.moved[i] = emulate_wmma(
                rewrite, uop, program->uops[uop_sources(program, uop)[0]].dtype, sources);
    }
    return builder_finish(&state.builder, program->name, emulated, error);
}

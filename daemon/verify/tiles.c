/* The rules of the tile ops. None is checked as it runs, so what cannot be proved is refused. */
#include "daemon/verify/typing.h"

enum { MAX_STAGE_SIDE = 256, MAX_STAGE_COLUMNS = 1024, MAX_COORDINATE = 1 << 30 };

/* A thread must hold a wgmma's sums and factors in registers, all at once. */
enum { MAX_WGMMA_COLUMNS = 128, MAX_PRIVATE_DEPTH = 128 };

/* What these count as, in ops of each thread. */
enum { START_OPS = 1024, COPY_OPS = 16, TERMS_PER_OP = 8192 };

/* ---- Types ---- */

static bool check_matrix(const struct typing *typing) {
    const struct uop *buffer = source_at(typing, 0);
    return require(typing,
                   buffer->op == OP_BUFFER &&
                       (buffer->dtype == DTYPE_F16 || buffer->dtype == DTYPE_BF16 ||
                        buffer->dtype == DTYPE_F32),
                   "source 0 must be a buffer of f16, bf16 or f32") &&
           sources_are(typing, 1, DTYPE_I32) &&
           immediate_within(typing, 0, "stride", 0, INT32_MAX) &&
           immediate_within(typing, 1, "stride along k", 0, INT32_MAX);
}

static bool check_product(const struct typing *typing) {
    const struct uop *sums = source_at(typing, 0);
    int64_t rows = typing->uop->immediate[0], columns = typing->uop->immediate[1];
    if (!require(typing,
                 source_at(typing, 1)->op == OP_MATRIX && source_at(typing, 2)->op == OP_MATRIX,
                 "sources 1 and 2 must be matrices"))
        return false;
    struct matrix a = factor_of(typing->program, typing->uop, 0).matrix;
    struct matrix b = factor_of(typing->program, typing->uop, 1).matrix;
    return require(typing, a.dtype == b.dtype && a.depth == b.depth,
                   "its matrices must have the same dtype, and the same uop as their depth") &&
           sources_are(typing, 3, DTYPE_I32) &&
           require(typing,
                   (rows == 64 || rows == 128 || rows == 256) &&
                       (columns == 128 || (columns == 256 && rows < 256)),
                   "its tile must be 64 or 128 by 128 or 256, or 256 by 128") &&
           require(typing,
                   sums->op == OP_PRIVATE && sums->dtype == DTYPE_F32 &&
                       sums->immediate[0] == rows * columns / PROGRAM_MAX_THREADS,
                   "source 0 must be private f32 memory, with a 512th of the tile's elements");
}

static bool is_multiple(const struct typing *typing, const char *name, int64_t value, int64_t step,
                        int64_t most) {
    return (value > 0 && value <= most && value % step == 0) ||
           fail(typing->error, UOPD_INVALID, "its %s must be a multiple of %ld up to %ld, not %ld",
                name, step, most, value);
}

static bool check_stage(const struct typing *typing) {
    uint32_t matrix = uop_sources(typing->program, typing->uop)[0];
    const struct uop *slots = source_at(typing, 1);
    return require(typing, source_at(typing, 0)->op == OP_MATRIX, "source 0 must be a matrix") &&
           source_is(typing, 1, DTYPE_I32, 1) &&
           require(typing, slots->op == OP_CONST, "its slots must be a const") &&
           is_multiple(typing, "slots", slots->immediate[0], 1, PROGRAM_MAX_SLOTS) &&
           is_multiple(typing, "rows", typing->uop->immediate[0], BAND_ROWS, MAX_STAGE_SIDE) &&
           is_multiple(typing, "columns", typing->uop->immediate[1],
                       panel_columns(matrix_of(typing->program, matrix).dtype), MAX_STAGE_COLUMNS);
}

/* A stage, and then so many i32s. */
static bool names_stage(const struct typing *typing, unsigned integers) {
    bool ok = require(typing, source_at(typing, 0)->op == OP_STAGE, "source 0 must be a stage");
    for (unsigned i = 1; ok && i <= integers; i++) ok = source_is(typing, i, DTYPE_I32, 1);
    return ok;
}

static bool is_transposed(const struct program *program, uint32_t factor) {
    return program->uops[factor].op == OP_TILE && tile_of(program, factor).transposed;
}

static bool check_wgmma(const struct typing *typing) {
    const struct uop *sums = source_at(typing, 0), *a = source_at(typing, 1);
    if (!require(typing, sums->op == OP_PRIVATE && sums->dtype == DTYPE_F32,
                 "source 0 must be private f32 memory") ||
        !require(typing, a->op == OP_TILE || a->op == OP_PRIVATE,
                 "source 1 must be a tile, or private memory") ||
        !require(typing, source_at(typing, 2)->op == OP_TILE, "source 2 must be a tile"))
        return false;
    struct wgmma wgmma = wgmma_of(typing->program, typing->uop);
    unsigned dtype =
        wgmma.a_is_private ? a->dtype : tile_of(typing->program, wgmma.a).stage.matrix.dtype;
    return require(typing, dtype == wgmma.dtype, "its factors must have the same dtype") &&
           require(typing,
                   dtype != DTYPE_F32 || !(is_transposed(typing->program, wgmma.a) ||
                                           is_transposed(typing->program, wgmma.b)),
                   "a tile of f32 cannot be transposed") &&
           is_multiple(typing, "columns, twice a thread's sums,", wgmma.columns, BAND_ROWS,
                       MAX_WGMMA_COLUMNS) &&
           is_multiple(typing, "depth", wgmma.depth, slice_depth(dtype),
                       wgmma.a_is_private ? MAX_PRIVATE_DEPTH : MAX_STAGE_SIDE) &&
           require(typing, !wgmma.a_is_private || 2 * a->immediate[0] == wgmma.depth,
                   "source 1 must have half as many elements as the depth") &&
           immediate_within(typing, 1, "flag for adding", 0, 1);
}

bool check_tile_types(const struct typing *typing) {
    switch (typing->uop->op) {
    case OP_MATRIX: return check_matrix(typing);
    case OP_PRODUCT: return check_product(typing);
    case OP_STAGE: return check_stage(typing);
    case OP_COPY: return names_stage(typing, 4) && sources_are(typing, 5, DTYPE_BOOL);
    case OP_TILE:
        return names_stage(typing, 3) && immediate_within(typing, 0, "flag for transposing", 0, 1);
    default: return check_wgmma(typing);
    }
}

/* ---- Bounds ---- */

static bool divides(int64_t power_of_two, const struct fact *fact) {
    return fact->zeros >= __builtin_ctzl((uint64_t)power_of_two);
}

static bool lies_within(const struct fact *fact, const char *name, int64_t least, int64_t most,
                        struct error *error) {
    return (fact->least >= least && fact->most <= most) ||
           fail(error, UOPD_INVALID, "its %s may be %ld, outside %ld to %ld", name,
                (int64_t)(fact->least < least ? fact->least : fact->most), least, most);
}

static bool may_be_negative(const struct fact *facts, struct matrix matrix) {
    return facts[matrix.start].least < 0 || facts[matrix.length].least < 0 ||
           facts[matrix.depth].least < 0;
}

static int64_t chunk_elements(struct matrix matrix) {
    return CHUNK_BYTES / dtype_info[matrix.dtype].size;
}

/* Notes that a matrix is read, `shift` elements further on. */
static bool read_matrix(struct verified *verified, struct matrix matrix, struct interval shift,
                        bool aligned, struct error *error) {
    const struct fact *facts = verified->facts;
    uint32_t slot = facts[matrix.buffer].slot;
    struct parameter *buffer = &verified->buffers[slot];
    unsigned size = dtype_info[matrix.dtype].size;
    wide first = facts[matrix.start].least + shift.least;
    wide end = facts[matrix.start].most + shift.most +
               MAX(facts[matrix.length].most - 1, 0) * matrix.stride +
               MAX(facts[matrix.depth].most - 1, 0) * matrix.k_stride + 1;
    if (end * size > buffer->size)
        return fail(error, UOPD_INVALID, "it may reach element %ld of buffer %u, which has %lu",
                    (int64_t)end - 1, slot, buffer->size / size);
    span_extend(&buffer->reads, (struct span){(uint64_t)first * size, (uint64_t)end * size});
    buffer->alignment = MAX(buffer->alignment, size);
    buffer->vector_alignment = MAX(buffer->vector_alignment, aligned ? CHUNK_BYTES : size);
    buffer->bias = 0;
    return true;
}

static bool bound_factor(struct verified *verified, struct factor factor, struct error *error) {
    struct fact *facts = verified->facts;
    struct matrix matrix = factor.matrix;
    if (may_be_negative(facts, matrix) || facts[factor.tile].least < 0)
        return fail(error, UOPD_INVALID, "its start, length, depth or tile may be negative");
    if (facts[matrix.depth].most > PROGRAM_MAX_PRODUCT_DEPTH ||
        (facts[factor.tile].most + 1) * factor.side > INT32_MAX)
        return fail(error, UOPD_LIMIT, "its depth may exceed %d, or its tile end past line %d",
                    PROGRAM_MAX_PRODUCT_DEPTH, INT32_MAX);
    return read_matrix(verified, matrix, (struct interval){0}, false, error);
}

static bool bound_product(struct verified *verified, const struct uop *uop, struct error *error) {
    if (++verified->products > PROGRAM_MAX_PRODUCTS)
        return fail(error, UOPD_LIMIT, "more than %d products", PROGRAM_MAX_PRODUCTS);
    for (unsigned which = 0; which < 2; which++)
        if (!bound_factor(verified, factor_of(&verified->program, uop, which), error))
            return fail_at(error, "matrix %c", "AB"[which]);
    return true;
}

static bool declare_stage(struct verified *verified, struct stage stage, struct error *error) {
    struct fact *fact = &verified->facts[stage.uop];
    if (fact->loop != NO_UOP) return fail(error, UOPD_INVALID, "it may not stand in a loop");
    if (verified->stages == PROGRAM_MAX_STAGES)
        return fail(error, UOPD_LIMIT, "more than %d stages", PROGRAM_MAX_STAGES);
    if (may_be_negative(verified->facts, stage.matrix))
        return fail(error, UOPD_INVALID, "its matrix's start, length or depth may be negative");
    fact->slot = verified->stages++;
    int64_t chunk = chunk_elements(stage.matrix);
    fact->aligned = stage.matrix.k_stride == 1 && stage.matrix.stride % chunk == 0 &&
                    divides(chunk, &verified->facts[stage.matrix.start]);
    verified->stage_bytes += stage_bytes(stage);
    return read_matrix(verified, stage.matrix, (struct interval){0}, fact->aligned, error);
}

static bool bound_copy(struct verified *verified, struct tile_copy copy, struct error *error) {
    struct fact *facts = verified->facts, *shift = &facts[copy.shift];
    int64_t chunk = chunk_elements(copy.stage.matrix);
    facts[copy.stage.uop].aligned &= divides(chunk, shift) && divides(chunk, &facts[copy.column]);
    return lies_within(&facts[copy.slot], "slot", 0, copy.stage.slots - 1, error) &&
           lies_within(shift, "shift", 0, INT32_MAX, error) &&
           lies_within(&facts[copy.row], "row", -MAX_COORDINATE, MAX_COORDINATE, error) &&
           lies_within(&facts[copy.column], "column", -MAX_COORDINATE, MAX_COORDINATE, error) &&
           read_matrix(verified, copy.stage.matrix, (struct interval){shift->least, shift->most},
                       false, error);
}

static bool bound_tile(const struct verified *verified, uint32_t index, int64_t lines,
                       int64_t depth, struct error *error) {
    struct tile tile = tile_of(&verified->program, index);
    const struct fact *row = &verified->facts[tile.row], *column = &verified->facts[tile.column];
    int64_t rows = tile.transposed ? depth : lines, columns = tile.transposed ? lines : depth;
    if (rows > tile.stage.rows || columns > tile.stage.columns)
        return fail(error, UOPD_INVALID, "it is %ld by %ld, and its stage only %ld by %ld", rows,
                    columns, tile.stage.rows, tile.stage.columns);
    int64_t unit = panel_columns(tile.stage.matrix.dtype); /* a narrower tile lies within one */
    while (unit / 2 >= MAX(columns, slice_depth(tile.stage.matrix.dtype))) unit /= 2;
    if (!divides(BAND_ROWS, row) || !divides(unit, column))
        return fail(error, UOPD_INVALID, "its row must be a multiple of %d, and its column of %ld",
                    BAND_ROWS, unit);
    return lies_within(&verified->facts[tile.slot], "slot", 0, tile.stage.slots - 1, error) &&
           lies_within(row, "row", 0, tile.stage.rows - rows, error) &&
           lies_within(column, "column", 0, tile.stage.columns - columns, error);
}

static bool bound_wgmma(const struct verified *verified, struct wgmma wgmma, struct error *error) {
    if (!wgmma.a_is_private && !bound_tile(verified, wgmma.a, WGMMA_ROWS, wgmma.depth, error))
        return fail_at(error, "tile A");
    return bound_tile(verified, wgmma.b, wgmma.columns, wgmma.depth, error) ||
           fail_at(error, "tile B");
}

bool bound_tile_op(struct verified *verified, uint32_t index, struct error *error) {
    const struct program *program = &verified->program;
    const struct uop *uop = &program->uops[index];
    const struct fact *fact = &verified->facts[index];
    if (!uop_is_meeting(uop)) return true; /* what uses it checks it */
    if (uop->op == OP_WGMMA)
        return fact->variance <= VARIES_WARPGROUPS
                   ? bound_wgmma(verified, wgmma_of(program, uop), error)
                   : fail(error, UOPD_INVALID, "its tiles must be the same for a whole warpgroup");
    if (!is_block_uniform(fact))
        return fail(
            error, UOPD_INVALID,
            "its matrices and its tile may not depend on a thread's index or on loaded data "
            "that was not broadcast");
    if (uop->op == OP_PRODUCT) return bound_product(verified, uop, error);
    if (uop->op == OP_STAGE) return declare_stage(verified, stage_of(program, index), error);
    return bound_copy(verified, copy_of(program, uop), error);
}

struct effort effort_of_tile_op(const struct verified *verified, const struct uop *uop) {
    const struct program *program = &verified->program;
    const double bytes = 2.0 / PROGRAM_MAX_THREADS; /* a thread's share of an element */
    if (uop->op == OP_PRODUCT) {
        double depth = (double)verified->facts[factor_of(program, uop, 0).matrix.depth].most;
        double rows = (double)uop->immediate[0], columns = (double)uop->immediate[1];
        return (struct effort){.ops = START_OPS + depth * rows * columns / TERMS_PER_OP,
                               .bytes = depth * (rows + columns) * bytes};
    }
    if (uop->op == OP_WGMMA) {
        struct wgmma wgmma = wgmma_of(program, uop);
        int64_t terms = WARPGROUPS * (WGMMA_ROWS * wgmma.columns * wgmma.depth) *
                        dtype_info[wgmma.dtype].size / 2;
        return (struct effort){.ops = (double)terms / TERMS_PER_OP};
    }
    if (uop->op == OP_STAGE) return (struct effort){.ops = (double)START_OPS / PROGRAM_MAX_STAGES};
    struct stage stage = copy_of(program, uop).stage;
    return (struct effort){.ops = COPY_OPS,
                           .bytes = (double)stage_bytes(stage) / (double)stage.slots /
                                    PROGRAM_MAX_THREADS};
}

#include "tests/fuzz/generate.h"

#include <math.h>
#include <string.h>

#include "device/translate/tiles.h"
#include "tests/fuzz/generator.h"

static unsigned any_dtype(struct generator *generator) {
    return ONE_IN(2) ? DTYPE_BOOL + CHOOSE(DTYPE_COUNT - DTYPE_BOOL) : DTYPE_I32;
}

static unsigned integer_dtype(struct generator *generator) {
    return ONE_IN(2) ? DTYPE_I8 + CHOOSE(DTYPE_F16 - DTYPE_I8) : DTYPE_I32;
}

static unsigned float_dtype(struct generator *generator) {
    return DTYPE_F16 + CHOOSE(DTYPE_COUNT - DTYPE_F16);
}

static uint32_t any_constant(struct generator *generator, unsigned dtype) {
    int64_t bits = choose_number(generator->choices);
    if (dtype_is_float(dtype) && !ONE_IN(4)) {
        static const double scales[] = {1, 0.1, -0.5, 1e-7, 1e-40, INFINITY};
        double number = (double)bits * scales[CHOOSE(COUNT_OF(scales))];
        memcpy(&bits, &number, sizeof bits);
    }
    return CONSTANT(dtype, bits);
}

/* Recent values are the likeliest, so that expressions grow deep. */
static uint32_t any_value(struct generator *generator) {
    uint32_t count = generator->value_count;
    uint32_t value = generator->values[count - 1 - CHOOSE(ONE_IN(2) ? count : MIN(count, 4))];
    struct uop uop = uop_at(generator, value);
    return uop.lanes == 1 ? value : EMIT(OP_LANE, uop.dtype, CHOOSE(uop.lanes), value);
}

static uint32_t cast(struct generator *generator, unsigned dtype, uint32_t value) {
    return uop_at(generator, value).dtype == dtype ? value : EMIT(OP_CAST, dtype, 0, value);
}

uint32_t value_of(struct generator *generator, unsigned dtype) {
    return ONE_IN(3) ? any_constant(generator, dtype)
                     : cast(generator, dtype, any_value(generator));
}

/* A NaN's bits are not defined, so it turns into a number before they can show. */
static uint32_t settle(struct generator *generator, uint32_t value) {
    unsigned dtype = uop_at(generator, value).dtype;
    if (!dtype_is_float(dtype)) return value;
    uint32_t is_nan = EMIT(OP_NE, DTYPE_BOOL, 0, value, value);
    return EMIT(OP_WHERE, dtype, 0, is_nan, CONSTANT(dtype, 0x4014000000000000), value);
}

static uint32_t vector_of(struct generator *generator, unsigned dtype, unsigned lanes) {
    uint32_t sources[PROGRAM_MAX_LANES];
    for (unsigned i = 0; i < lanes; i++)
        sources[i] = i < 3 ? settle(generator, value_of(generator, dtype)) : sources[i % 3];
    if (lanes == 1) return sources[0];
    return emit(generator, (struct uop){.op = OP_STACK, .dtype = dtype, .lanes = lanes}, sources,
                lanes);
}

static unsigned unsigned_like(unsigned dtype) {
    return DTYPE_U8 + 2 * (unsigned)__builtin_ctz(dtype_info[dtype].size);
}

/* Digests the values from `first` on, and takes them out of scope. */
static void digest_values(struct generator *generator, uint32_t first) {
    uint32_t sum = EMIT(OP_LOAD, DTYPE_U64, 0, generator->digest, generator->zero);
    uint32_t prime = CONSTANT(DTYPE_U64, 0x100000001b3);
    for (uint32_t *value = generator->values + first;
         value < generator->values + generator->value_count; value++) {
        struct uop uop = uop_at(generator, *value);
        for (unsigned lane = 0; lane < uop.lanes; lane++) {
            uint32_t bits = uop.lanes == 1 ? *value : EMIT(OP_LANE, uop.dtype, lane, *value);
            if (dtype_is_float(uop.dtype))
                bits = EMIT(OP_BITCAST, unsigned_like(uop.dtype), 0, settle(generator, bits));
            bits = cast(generator, DTYPE_U64, bits);
            sum = EMIT(OP_ADD, DTYPE_U64, 0, EMIT(OP_MUL, DTYPE_U64, 0, sum, prime), bits);
        }
    }
    EMIT(OP_STORE, DTYPE_VOID, 0, generator->digest, generator->zero, sum);
    generator->value_count = first;
}

/* Lets some values die early, so that their registers are used again. */
static void forget_values(struct generator *generator) {
    for (uint32_t i = CHOOSE(4); i < generator->value_count; i += 2)
        generator->values[i] = generator->zero;
}

static void add_conversion(struct generator *generator, unsigned op, uint32_t value) {
    unsigned to = any_dtype(generator), size = dtype_info[uop_at(generator, value).dtype].size;
    while (op == OP_BITCAST && dtype_info[to].size != size) to = (to + 1) % DTYPE_COUNT;
    keep(generator, EMIT(op, to, 0, op == OP_BITCAST ? settle(generator, value) : value));
}

static void add_arithmetic(struct generator *generator) {
    unsigned op = CHOOSE(OP_COUNT);
    if (op_info[op].form < FORM_NUMBER) op = (unsigned)ONE_OF(OP_ADD, OP_SUB, OP_MUL, OP_CAST);
    if (generator->portable &&
        (op == OP_EXP2 || op == OP_EXP2_FTZ || op == OP_LOG2 || op == OP_SIN))
        op = OP_SQRT;
    enum op_form form = op_info[op].form;
    uint32_t first = any_value(generator), sources[3];
    if (form == FORM_CONVERT) {
        add_conversion(generator, op, first);
        return;
    }
    unsigned dtype = uop_at(generator, first).dtype;
    if (form == FORM_FLOAT && !dtype_is_float(dtype)) dtype = float_dtype(generator);
    if (form == FORM_BITS ? dtype_is_float(dtype) : form == FORM_SHIFT && !dtype_is_integer(dtype))
        dtype = integer_dtype(generator);
    unsigned count = op_info[op].fewest_sources;
    sources[0] = cast(generator, form == FORM_SELECT ? DTYPE_BOOL : dtype, first);
    for (unsigned i = 1; i < count; i++)
        sources[i] = value_of(generator, form == FORM_SHIFT ? integer_dtype(generator) : dtype);
    struct uop uop = {.op = op, .dtype = form == FORM_COMPARE ? DTYPE_BOOL : dtype, .lanes = 1};
    keep(generator, emit(generator, uop, sources, count));
}

/* Compares a part of an index with a bound, in the ways that tinygrad writes such tests. */
static uint32_t bound_test(struct generator *generator, uint32_t part) {
    unsigned dtype = uop_at(generator, part).dtype;
    uint32_t bound = value_of(generator, dtype);
    uint32_t test = ONE_IN(2) ? EMIT(OP_LT, DTYPE_BOOL, 0, part, bound)
                              : EMIT(ONE_IN(4) ? OP_EQ : OP_LT, DTYPE_BOOL, 0, bound, part);
    if (ONE_IN(2)) return test;
    unsigned op = (unsigned)ONE_OF(OP_NE, OP_NE, OP_XOR, OP_EQ);
    return EMIT(op, DTYPE_BOOL, 0, test, CONSTANT(DTYPE_BOOL, !ONE_IN(4)));
}

/* A sum of scaled values, and a gate that bounds some of the partial sums. */
static uint32_t padded_index(struct generator *generator, uint32_t *gate) {
    unsigned dtype = integer_dtype(generator);
    uint32_t index = value_of(generator, dtype);
    *gate = bound_test(generator, index);
    for (unsigned terms = CHOOSE(4); terms--;) {
        uint32_t part = value_of(generator, dtype);
        unsigned scaling = ONE_IN(4) ? OP_SHL : OP_MUL;
        uint32_t scaled = part;
        if (ONE_IN(4)) {
            unsigned op = ONE_IN(2) ? OP_SHR : OP_DIV;
            scaled = EMIT(op, dtype, 0, part, CONSTANT(dtype, CHOOSE(4)));
        }
        scaled = EMIT(scaling, dtype, 0, scaled, CONSTANT(dtype, ONE_OF(1, 2, 3, 4, -1)));
        index = EMIT(ONE_IN(4) ? OP_SUB : OP_ADD, dtype, 0, index, scaled);
        uint32_t test = bound_test(generator, ONE_IN(2) ? index : part);
        if (ONE_IN(2)) test = EMIT(OP_AND, DTYPE_BOOL, 0, test, bound_test(generator, part));
        *gate = EMIT(ONE_IN(8) ? OP_OR : OP_AND, DTYPE_BOOL, 0, *gate, test);
    }
    return index;
}

/* `gate` is left alone, unless the index comes with one. */
static uint32_t any_index(struct generator *generator, unsigned lanes, uint32_t *gate) {
    unsigned dtype = integer_dtype(generator);
    uint32_t index;
    switch (CHOOSE(6)) {
    case 0: index = cast(generator, dtype, generator->place); break;
    case 1: index = cast(generator, dtype, generator->thread); break;
    case 2: return padded_index(generator, gate);
    case 3: return value_of(generator, dtype);
    default:
        index = value_of(generator, dtype);
        unsigned op = ONE_IN(2) ? OP_AND : OP_MOD;
        index = EMIT(op, dtype, 0, index, CONSTANT(dtype, CHOOSE(16)));
    }
    return ONE_IN(4) ? index : EMIT(OP_MUL, dtype, 0, index, CONSTANT(dtype, lanes));
}

static void add_access(struct generator *generator, bool store) {
    uint32_t sources[4] = {generator->memories[CHOOSE(generator->memory_count)]}, gate = 0;
    struct uop memory = uop_at(generator, sources[0]);
    unsigned dtype = memory.op != OP_PRIVATE && ONE_IN(4) ? any_dtype(generator) : memory.dtype;
    unsigned lanes = (unsigned)ONE_OF(1, 1, 1, 1, 2, 4, 8, 16);
    sources[1] = any_index(generator, lanes, &gate);
    if (!gate && (uop_at(generator, sources[1]).op == OP_CONST || ONE_IN(3)))
        gate = value_of(generator, DTYPE_BOOL);
    int64_t offset = ONE_IN(3) ? choose_number(generator->choices) % (1L << 48) : 0;
    sources[store ? 3 : 2] = gate;
    if (store || gate) sources[store ? 2 : 3] = vector_of(generator, dtype, lanes);
    if (store)
        emit(generator, (struct uop){OP_STORE, DTYPE_VOID, 1, 0, 0, {offset}}, sources,
             gate ? 4 : 3);
    else
        keep(generator, emit(generator, (struct uop){OP_LOAD, dtype, lanes, 0, 0, {offset}},
                             sources, gate ? 4 : 2));
}

static void add_memory(struct generator *generator, unsigned op) {
    if (generator->memory_count == MAX_MEMORIES || (op == OP_PRIVATE && generator->in_step)) return;
    unsigned dtype = any_dtype(generator);
    int64_t size = ONE_IN(2) ? CHOOSE(40) : op == OP_PRIVATE ? 32 : 16L * generator->places;
    generator->memories[generator->memory_count++] =
        EMIT(op, dtype, op == OP_LOCAL ? MIN(size, 1024) : size);
}

static uint32_t add_scalar(struct generator *generator) {
    struct uop uop = {.op = OP_SCALAR, .lanes = 1};
    uop.dtype = (uint8_t)(ONE_IN(8) ? DTYPE_BOOL : integer_dtype(generator));
    uop.immediate[0] = choose_number(generator->choices);
    uop.immediate[1] = (int64_t)((uint64_t)uop.immediate[0] + choose_number(generator->choices));
    return keep(generator, emit(generator, uop, NULL, 0));
}

/* The same number, of which the verifier no longer knows that it is small. So blocks can pause. */
static uint32_t disguised(struct generator *generator, unsigned dtype, uint32_t count) {
    uint32_t blur = cast(generator, dtype, cast(generator, DTYPE_F32, count));
    return EMIT(OP_XOR, dtype, 0, EMIT(OP_XOR, dtype, 0, count, blur), blur);
}

static void open_loop(struct generator *generator) {
    if (generator->depth == MAX_LOOPS) return;
    uint32_t first_value = generator->value_count, opener, counter = 0;
    if (!generator->in_step && !generator->tiled && ONE_IN(6)) {
        counter = EMIT(OP_PRIVATE, DTYPE_U8, 1);
        opener = EMIT(OP_LOOP, DTYPE_VOID, 0);
    } else {
        unsigned dtype = integer_dtype(generator);
        bool computed = !generator->in_step && ONE_IN(3);
        uint32_t count = computed ? value_of(generator, dtype) : CONSTANT(dtype, CHOOSE(6));
        if (computed && (generator->tiled || ONE_IN(4)))
            count = EMIT(OP_BROADCAST, dtype, 0, count);
        if (!ONE_IN(16)) count = EMIT(OP_MOD, dtype, 0, count, CONSTANT(dtype, 7));
        if (ONE_IN(5)) count = disguised(generator, dtype, count);
        opener = keep(generator, EMIT(OP_RANGE, dtype, 0, count));
    }
    generator->loops[generator->depth].opener = opener;
    generator->loops[generator->depth].first_value = first_value;
    generator->loops[generator->depth++].counter = counter;
}

static void close_loop(struct generator *generator) {
    if (!generator->depth) return;
    uint32_t opener = generator->loops[--generator->depth].opener;
    uint32_t counter = generator->loops[generator->depth].counter, again = 0;
    if (counter) {
        uint32_t rounds = EMIT(OP_LOAD, DTYPE_U8, 0, counter, generator->zero);
        rounds = EMIT(OP_ADD, DTYPE_U8, 0, rounds, CONSTANT(DTYPE_U8, 64));
        EMIT(OP_STORE, DTYPE_VOID, 0, counter, generator->zero, rounds);
        again = value_of(generator, DTYPE_BOOL);
        again = EMIT(OP_AND, DTYPE_BOOL, 0, again, cast(generator, DTYPE_BOOL, rounds));
    }
    digest_values(generator, generator->loops[generator->depth].first_value);
    counter ? EMIT(OP_END, DTYPE_VOID, 0, opener, again) : EMIT(OP_END, DTYPE_VOID, 0, opener);
    if (!ONE_IN(3)) forget_values(generator);
}

static void add_wave_op(struct generator *generator) {
    if (generator->threads % 32) return;
    if (generator->portable || !ONE_IN(4)) {
        uint32_t value = any_value(generator);
        keep(generator, EMIT(OP_SHUFFLE, uop_at(generator, value).dtype, CHOOSE(32), value));
        return;
    }
    unsigned layout = CHOOSE(LAYOUT_COUNT), in = ONE_IN(2) ? any_dtype(generator) : DTYPE_F16;
    unsigned out = !dtype_is_float(in) ? DTYPE_I32 : ONE_IN(4) ? DTYPE_F16 : DTYPE_F32;
    const unsigned *lanes = layout_info[layout].lanes;
    if (generator->threads % layout_info[layout].threads) return;
    uint32_t sources[3];
    for (unsigned i = 0; i < 3; i++) sources[i] = vector_of(generator, i < 2 ? in : out, lanes[i]);
    keep(generator,
         emit(generator, (struct uop){OP_WMMA, out, lanes[2], 0, 0, {layout}}, sources, 3));
}

static void add_broadcast(struct generator *generator) {
    uint32_t value = any_value(generator);
    if (!generator->in_step)
        keep(generator, EMIT(OP_BROADCAST, uop_at(generator, value).dtype, 0, value));
}

static void add_statement(struct generator *generator) {
    if (generator->tiled && !ONE_IN(3)) return add_tile_op(generator);
    switch (CHOOSE(24)) {
    case 0: add_memory(generator, (unsigned)ONE_OF(OP_BUFFER, OP_LOCAL, OP_PRIVATE)); break;
    case 1: add_scalar(generator); break;
    case 2: keep(generator, any_constant(generator, any_dtype(generator))); break;
    case 3: open_loop(generator); break;
    case 4: close_loop(generator); break;
    case 5: ONE_IN(3) ? add_broadcast(generator) : (void)EMIT(OP_BARRIER, DTYPE_VOID, 0); break;
    case 6: add_wave_op(generator); break;
    case 7: add_access(generator, true); break;
    case 8:
    case 9:
    case 10: add_access(generator, false); break;
    default: add_arithmetic(generator);
    }
}

/* Counts one more axis into `place`. */
static void add_axis(struct generator *generator, uint32_t index, uint32_t extent) {
    uint32_t number = cast(generator, DTYPE_I32, keep(generator, index));
    number = EMIT(OP_MUL, DTYPE_I32, 0, number, CONSTANT(DTYPE_I32, generator->places));
    generator->place = EMIT(OP_ADD, DTYPE_I32, 0, generator->place, number);
    generator->places *= extent;
}

static void add_grid(struct generator *generator) {
    generator->place = generator->zero, generator->places = 1;
    for (int64_t axis = 0; axis < 3; axis++) {
        if (generator->tiled ? axis == 2 : generator->in_step ? axis : !ONE_IN(axis ? 6 : 2))
            continue;
        int64_t extent = generator->tiled        ? (axis ? WARPGROUPS : WARPGROUP_THREADS)
                         : generator->in_step    ? ONE_OF(8, 16)
                         : generator->places < 8 ? ONE_OF(2, 3, 4, 32)
                                                 : 2;
        struct uop uop = {.op = OP_THREAD, .lanes = 1, .immediate = {axis, extent}};
        uop.dtype = (uint8_t)ONE_OF(DTYPE_I32, DTYPE_I32, DTYPE_U16, DTYPE_I64);
        generator->warpgroup = emit(generator, uop, NULL, 0);
        add_axis(generator, generator->warpgroup, (uint32_t)extent);
    }
    generator->thread = generator->place, generator->threads = generator->places;
    for (int64_t axis = 0; axis < 3; axis++) {
        if (!ONE_IN(axis || generator->tiled ? 6 : 2)) continue;
        unsigned dtype = integer_dtype(generator);
        uint32_t extent = CONSTANT(dtype, MAX_EXTENT);
        if (ONE_IN(3))
            extent = EMIT(OP_AND, dtype, 0, extent, cast(generator, dtype, add_scalar(generator)));
        add_axis(generator, EMIT(OP_BLOCK, dtype, axis, extent), MAX_EXTENT);
    }
}

/* Changes a byte, or where the type checks will not notice, a source or an immediate. */
static void damage(struct cursor *choices, struct program *program) {
    struct uop *uop = &program->uops[choose(choices, program->count)];
    uint32_t *sources = program->sources + uop->first_source;
    unsigned kind = choose(choices, 3);
    if (kind == 0 && uop->source_count)
        sources[choose(choices, uop->source_count)] = choose(choices, program->count);
    else if (kind == 1)
        uop->immediate[choose(choices, 2)] = choose_number(choices);
    else
        ((uint8_t *)uop)[choose(choices, 5)] = (uint8_t)choose(choices, 48);
}

void generate_program(struct cursor *choices, unsigned steps, bool portable, struct bytes *wire) {
    char damages[16] = {0};
    bool damaged = !portable && one_in(choices, 8) && cursor_read(choices, damages, sizeof damages);
    struct generator *generator = &(struct generator){.choices = choices, .portable = portable};
    generator->digest = EMIT(OP_PRIVATE, DTYPE_U64, 1);
    generator->zero = keep(generator, CONSTANT(DTYPE_I32, 0));
    generator->tiled = ONE_IN(portable ? 16 : 64); /* they take long to run */
    generator->in_step = !generator->tiled && ONE_IN(4);
    if (generator->tiled) steps /= 5, generator->multiplies = ONE_IN(3);
    add_grid(generator);
    uint32_t digests = EMIT(OP_BUFFER, DTYPE_U64, generator->places);
    add_memory(generator, OP_BUFFER);
    add_scalar(generator);
    while (steps-- && choices->size) add_statement(generator);
    while (generator->depth) close_loop(generator);
    digest_values(generator, 0);
    EMIT(OP_STORE, DTYPE_VOID, 0, digests, generator->place,
         EMIT(OP_LOAD, DTYPE_U64, 0, generator->digest, generator->zero));

    struct program program;
    struct error error;
    REQUIRE(builder_finish(&generator->builder, "generated", &program, &error), "%s", error.text);
    if (damaged) damage(&(struct cursor){damages, sizeof damages}, &program);
    program_encode(&program, wire);
    program_free(&program);
}

void print_program(FILE *file, const struct program *program) {
    for (uint32_t i = 0; i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        fprintf(file, "%%%u = %s %s", i, op_info[uop->op].name, dtype_info[uop->dtype].name);
        if (uop->lanes > 1) fprintf(file, "x%u", uop->lanes);
        for (unsigned j = 0; j < uop->source_count; j++)
            fprintf(file, " %%%u", uop_sources(program, uop)[j]);
        double number;
        memcpy(&number, uop->immediate, sizeof number);
        if (uop->op == OP_WMMA)
            fprintf(file, " %s", layout_info[uop->immediate[0]].name);
        else if (uop->op == OP_CONST && dtype_is_float(uop->dtype))
            fprintf(file, " %a", number);
        else
            for (unsigned j = 0; j < op_info[uop->op].immediates; j++)
                fprintf(file, " %ld", uop->immediate[j]);
        fputc('\n', file);
    }
}

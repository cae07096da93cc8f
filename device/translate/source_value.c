/* The source of single uops. None of it has undefined behaviour, whatever the values: what the
 * verifier could not prove goes through unsigned arithmetic or kernel/arithmetic.h. */
#include <stdarg.h>
#include <stdio.h>

#include "device/translate/values.h"
#include "device/translate/writer.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

struct word word(const char *format, ...) {
    struct word result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

static bool is_narrow_float(unsigned dtype) {
    return dtype_is_float(dtype) && dtype_info[dtype].size < 4;
}

const char *storage_of(unsigned dtype) {
    return dtype == DTYPE_BOOL ? "u8" : dtype_info[dtype].name;
}

struct word type_of(unsigned dtype, unsigned lanes) {
    if (lanes > 1) return word("%sx%u", dtype_info[dtype].name, lanes);
    return word("%s", dtype == DTYPE_BOOL ? "flag" : dtype_info[dtype].name);
}

struct word of_bits(unsigned dtype, struct word bits) {
    if (dtype == DTYPE_F32 || dtype == DTYPE_F64)
        return word("%s_of_bits(%s)", dtype_info[dtype].name, bits.text);
    return word("((%s)%s)", type_of(dtype, 1).text, bits.text);
}

static struct word bits_of(unsigned dtype, struct word value) {
    if (dtype != DTYPE_F32 && dtype != DTYPE_F64) return value;
    return word("%s_bits(%s)", dtype_info[dtype].name, value.text);
}

struct word name_of(const struct writer *writer, uint32_t index) {
    const struct uop *uop = &writer->verified->program.uops[index];
    if (uop->op == OP_CONST) return of_bits(uop->dtype, word("%#lxUL", value_of_const(uop)));
    bool copies = uop->op == OP_PRIVATE ? writer->verified->meets : writer->lasting[index];
    return word("v%u%s", index, copies ? "[COPY]" : "");
}

struct word lane_of(const struct writer *writer, uint32_t index, unsigned lane) {
    if (writer->verified->program.uops[index].lanes == 1) return name_of(writer, index);
    return word("LANE(%s, %u)", name_of(writer, index).text, lane);
}

/* A value as arithmetic takes it. */
static struct word number_of(const struct writer *writer, uint32_t index) {
    unsigned dtype = writer->verified->program.uops[index].dtype;
    if (!is_narrow_float(dtype)) return name_of(writer, index);
    return word("widen_%s(%s)", dtype_info[dtype].name, name_of(writer, index).text);
}

void define(const struct writer *writer, uint32_t index) {
    const struct uop *uop = &writer->verified->program.uops[index];
    if (!writer->lasting[index] && !writer->kept[index])
        PRINT("%s ", type_of(uop->dtype, uop->lanes).text);
    PRINT("%s = ", name_of(writer, index).text);
}

void define_zero(const struct writer *writer, uint32_t index) {
    const struct uop *uop = &writer->verified->program.uops[index];
    PRINT("%s zero%u = {0};\n", type_of(uop->dtype, uop->lanes).text, index);
    define(writer, index);
    PRINT("zero%u;\n", index);
}

const char *const OPERATORS[OP_COUNT] = {
    [OP_LT] = "<",  [OP_EQ] = "==",  [OP_NE] = "!=",  [OP_ADD] = "+", [OP_SUB] = "-",
    [OP_MUL] = "*", [OP_DIV] = "/",  [OP_MOD] = "%",  [OP_AND] = "&", [OP_OR] = "|",
    [OP_XOR] = "^", [OP_SHL] = "<<", [OP_SHR] = ">>",
};

static void write_float(const struct writer *writer, const struct uop *uop, const struct word *in) {
    static const bool IN_ARITHMETIC[OP_COUNT] = {
        [OP_MAX] = true, [OP_EXP2_FTZ] = true, [OP_RECIP] = true, [OP_SQRT] = true};
    const char *name = op_info[uop->op].name;
    bool doubles = uop->dtype == DTYPE_F64;
    if (uop->op == OP_NEG) {
        PRINT("-%s", in[0].text);
    } else if (OPERATORS[uop->op]) {
        PRINT("%s %s %s", in[0].text, OPERATORS[uop->op], in[1].text);
    } else {
        if (IN_ARITHMETIC[uop->op])
            PRINT("%s_%s(", name, doubles ? "f64" : "f32");
        else
            PRINT("FLOAT_FUNCTION(%s%s)(", name, doubles ? "" : "f");
        for (unsigned i = 0; i < uop->source_count; i++) PRINT("%s%s", i ? ", " : "", in[i].text);
        PRINT(")");
    }
}

static void write_integer(const struct writer *writer, uint32_t index, const struct word *in) {
    const struct verified *verified = writer->verified;
    const struct uop *uop = &verified->program.uops[index];
    const struct fact *fact = &verified->facts[index];
    const struct fact *first = &verified->facts[uop_sources(&verified->program, uop)[0]];
    unsigned width = dtype_info[uop->dtype].size == 8 ? 64 : 32;
    bool is_signed = dtype_info[uop->dtype].kind == KIND_SIGNED;
    bool divides = uop->op == OP_DIV || uop->op == OP_MOD;
    bool shifts = op_info[uop->op].form == FORM_SHIFT;
    /* Unsigned division and shifts are the cheaper; signed sums let a compiler widen indices. */
    char sign = divides || uop->op == OP_SHR ? is_signed && (first->least < 0 || !fact->exact)
                : shifts                     ? first->least >= 0 && is_signed && fact->exact
                                             : is_signed && fact->exact;
    sign = sign ? 'i' : 'u';
    if (uop->op == OP_NEG)
        PRINT("0 - (%c%u)%s", sign, width, in[0].text);
    else if (uop->op == OP_MAX)
        PRINT("%s < %s ? %s : %s", in[0].text, in[1].text, in[1].text, in[0].text);
    else if ((divides || shifts) && !fact->exact)
        PRINT("%s_%c%u(%s, %s)", op_info[uop->op].name, sign, width, in[0].text, in[1].text);
    else
        PRINT("(%c%u)%s %s (%c%u)%s", sign, width, in[0].text, OPERATORS[uop->op], sign, width,
              in[1].text);
}

static void write_cast(const struct writer *writer, unsigned to, unsigned from, struct word value) {
    if (dtype_is_float(from) && dtype_is_integer(to))
        PRINT("%s_of_%s", dtype_info[to].size < 4 ? "i32" : dtype_info[to].name,
              from == DTYPE_F64 ? "f64" : "f32");
    else if (is_narrow_float(to))
        PRINT(from == DTYPE_F64 ? "odd_f32" : "(f32)");
    else if (to == DTYPE_BOOL)
        PRINT("0 != ");
    else
        PRINT("(%s)", dtype_info[to].name);
    PRINT("(%s)", value.text);
}

/* Whether kernel/arithmetic.h has the op for f16, which some targets do without widening. */
static bool has_f16_form(const struct uop *uop) {
    bool common = uop->op == OP_ADD || uop->op == OP_SUB || uop->op == OP_MUL;
    return uop->dtype == DTYPE_F16 && (common || uop->op == OP_RECIP);
}

static void write_arithmetic(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    const uint32_t *sources = uop_sources(program, uop);
    unsigned from = program->uops[sources[0]].dtype;
    bool on_bits = uop->op == OP_WHERE || uop->op == OP_BITCAST || has_f16_form(uop);
    struct word in[3] = {0};
    for (unsigned i = 0; i < uop->source_count; i++)
        in[i] = (on_bits ? name_of : number_of)(writer, sources[i]);
    define(writer, index);
    if (is_narrow_float(uop->dtype) && !on_bits) PRINT("narrow_%s", dtype_info[uop->dtype].name);
    PRINT("(");
    if (uop->op == OP_WHERE)
        PRINT("%s ? %s : %s", in[0].text, in[1].text, in[2].text);
    else if (uop->op == OP_BITCAST)
        PRINT("%s", of_bits(uop->dtype, bits_of(from, in[0])).text);
    else if (on_bits)
        PRINT("%s_f16(%s%s%s)", op_info[uop->op].name, in[0].text,
              uop->source_count > 1 ? ", " : "", in[1].text);
    else if (uop->op == OP_CAST)
        write_cast(writer, uop->dtype, from, in[0]);
    else if (op_info[uop->op].form == FORM_COMPARE || dtype_is_float(from))
        write_float(writer, uop, in);
    else
        write_integer(writer, index, in);
    PRINT(");\n");
}

static bool is_rounding(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    return uop->op == OP_CAST && (uop->dtype == DTYPE_F16 || uop->dtype == DTYPE_BF16) &&
           program->uops[uop_sources(program, uop)[0]].dtype == DTYPE_F32 &&
           !is_block_uniform(&writer->verified->facts[index]);
}

bool write_two_roundings(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *first = &program->uops[index], *second = first + 1;
    if (!is_rounding(writer, index) || !is_rounding(writer, index + 1) ||
        first->dtype != second->dtype)
        return false;
    PRINT("u16 two%u[2];\nnarrow_%s_twice(two%u, %s, %s);\n", index, dtype_info[first->dtype].name,
          index, name_of(writer, uop_sources(program, first)[0]).text,
          name_of(writer, uop_sources(program, second)[0]).text);
    for (unsigned i = 0; i < 2; i++) define(writer, index + i), PRINT("two%u[%u];\n", index, i);
    return true;
}

static void write_wmma(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    const uint32_t *sources = uop_sources(program, uop);
#define UPPER_NAME(NAME, ...) #NAME,
    static const char *const dtypes[] = {DTYPES(UPPER_NAME)}, *const layouts[] = {
                                                                  LAYOUTS(UPPER_NAME)};
    define(writer, index);
    PRINT("%s;\nWMMA(wmma_%s_%s_%s, ", name_of(writer, sources[2]).text, layouts[uop->immediate[0]],
          dtypes[program->uops[sources[0]].dtype], dtypes[uop->dtype]);
    PRINT("%s, %s, %s);\n", name_of(writer, sources[0]).text, name_of(writer, sources[1]).text,
          name_of(writer, index).text);
}

/* Threads without a block take the first block's value, and so meet as often as it does. */
static void write_broadcast(const struct writer *writer, uint32_t index) {
    const struct verified *verified = writer->verified;
    const struct uop *uop = &verified->program.uops[index];
    struct word cell =
        word("*(LOCAL %s *)(local + (active ? group : 0) * %uU + %u)", storage_of(uop->dtype),
             verified->local_bytes, verified->declared_local_bytes);
    PRINT("barrier();\nEACH_THREAD(THREADS, active) if (thread == 0) %s = %s;\nbarrier();\n",
          cell.text, name_of(writer, uop_sources(&verified->program, uop)[0]).text);
    define(writer, index);
    PRINT("%s;\n", cell.text);
}

/* Constant extents make for cheap divisions, and the last axis needs no remainder. */
static void write_block(const struct writer *writer, int64_t axis) {
    const struct verified *verified = writer->verified;
    PRINT("block");
    for (int64_t i = 0; i <= MIN(axis, 1); i++) {
        if (verified->grid[i] == NO_UOP) continue;
        const struct fact *extent = &verified->facts[verified->grid[i]];
        bool last = verified->grid[2] == NO_UOP && (i == 1 || verified->grid[1] == NO_UOP);
        if (i == axis && last) break;
        PRINT(i < axis ? " / " : " %% ");
        if (extent->least == extent->most && extent->most > 0 && extent->most <= UINT32_MAX)
            PRINT("%uU", (uint32_t)extent->most);
        else
            PRINT("item->grid_%c", "xy"[i]);
    }
}

/* The value of a uop that takes one plain expression. */
static void write_expression(const struct writer *writer, uint32_t index) {
    const struct verified *verified = writer->verified;
    const struct uop *uop = &verified->program.uops[index];
    const uint32_t *sources = uop_sources(&verified->program, uop);
    define(writer, index);
    if (uop->op == OP_SCALAR) {
        PRINT("argument(item, %u)", verified->facts[index].slot);
    } else if (uop->op == OP_BLOCK) {
        write_block(writer, uop->immediate[0]);
    } else if (uop->op == OP_THREAD) {
        bool picks_tiles = verified->stages && verified->facts[index].variance == VARIES_WARPGROUPS;
        PRINT(picks_tiles ? "uniform(thread & -%d)" : "thread", WARPGROUP_THREADS);
        for (int64_t axis = 0; axis < uop->immediate[0]; axis++)
            PRINT(" / %u", verified->thread_extents[axis]);
        PRINT(" %% %ld", uop->immediate[1]);
    } else if (uop->op == OP_LANE) {
        PRINT("%s", lane_of(writer, sources[0], (unsigned)uop->immediate[0]).text);
    } else {
        struct word bits = bits_of(uop->dtype, name_of(writer, sources[0]));
        bits = word("shuffle%s(%s, %ld)", dtype_info[uop->dtype].size == 8 ? "_wide" : "",
                    bits.text, uop->immediate[0]);
        PRINT("%s", of_bits(uop->dtype, bits).text);
    }
    PRINT(";\n");
}

void write_statement(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    if (op_info[uop->op].form == FORM_MEMORY || uop->op == OP_CONST) return;
    if (op_info[uop->op].form >= FORM_NUMBER) {
        write_arithmetic(writer, index);
    } else if (uop_is_access(uop)) {
        write_access(writer, index);
    } else if (uop->op == OP_WMMA) {
        write_wmma(writer, index);
    } else if (uop_is_tile_op(uop)) {
        write_tile_op(writer, index);
    } else if (uop->op == OP_BROADCAST) {
        write_broadcast(writer, index);
    } else if (uop->op == OP_BARRIER) {
        PRINT("barrier();\n");
    } else if (uop->op == OP_STACK) {
        define_zero(writer, index);
        for (unsigned lane = 0; lane < uop->lanes; lane++)
            PRINT("%s = %s;\n", lane_of(writer, index, lane).text,
                  name_of(writer, uop_sources(program, uop)[lane]).text);
    } else {
        write_expression(writer, index);
    }
}

/* A value that all threads share is the scalar vN, as in any other source. One that varies is the
 * SIMD group's vector gN, and if it grows by a fixed step from thread to thread, vN is the first
 * thread's too. What has no vector form here is done for each thread in turn, by source_value.c. */
#include "device/translate/cpu_simd.h"

#include <stdlib.h>

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

enum { NARROW_SIMD = 8, WIDE_SIMD = 16 };           /* threads in a group */
enum { LINE_BYTES = 64, PREFETCH_DISTANCE = 1024 }; /* in bytes */
enum { TABLE_LENGTH = 16 };                         /* elements that `simd_look_up` picks among */

/* How a value differs between neighbouring threads. */
struct spread {
    enum { SHARED, STEPPED, SCATTERED } kind;
    bool wraps;    /* the steps may pass the end of its dtype */
    uint64_t step; /* modulo its dtype */
};

struct simd_group {
    struct writer writer;
    const struct program *program;
    struct spread *spreads;
};

static struct spread spread_of_arithmetic(const struct simd_group *group, uint32_t index) {
    const struct uop *uop = &group->program->uops[index];
    const uint32_t *sources = uop_sources(group->program, uop);
    const struct fact *facts = group->writer.verified->facts;
    uint32_t last = sources[uop->source_count - 1];
    struct spread a = group->spreads[sources[0]], b = group->spreads[last];
    struct spread found = {STEPPED, a.wraps || b.wraps || !facts[index].exact, 0};
    bool by_constant = group->program->uops[last].op == OP_CONST;
    wide constant = facts[last].least;
    if (uop->op == OP_ADD)
        found.step = a.step + b.step;
    else if (uop->op == OP_SUB)
        found.step = a.step - b.step;
    else if (uop->op == OP_MUL && by_constant)
        found.step = a.step * (uint64_t)constant;
    else if (uop->op == OP_SHL && by_constant && constant >= 0 && constant < 64)
        found.step = a.step << constant;
    else if (uop->op == OP_CAST && !a.wraps)
        found.step = a.step;
    else
        found.kind = SCATTERED;
    return found;
}

static struct spread spread_of(const struct simd_group *group, uint32_t index) {
    const struct uop *uop = &group->program->uops[index];
    if (uop->op == OP_THREAD && uop->immediate[0] == 0) return (struct spread){STEPPED, false, 1};
    struct spread widest = {.kind = uop->op == OP_PRIVATE ? SCATTERED : SHARED};
    for (unsigned i = 0; i < uop->source_count; i++)
        widest.kind = MAX(widest.kind, group->spreads[uop_sources(group->program, uop)[i]].kind);
    if (widest.kind != STEPPED) return widest;
    if (op_info[uop->op].form < FORM_NUMBER || !dtype_is_integer(uop->dtype))
        return (struct spread){.kind = SCATTERED};
    return spread_of_arithmetic(group, index);
}

static bool varies(const struct simd_group *group, uint32_t index) {
    return group->spreads[index].kind != SHARED;
}

/* Whether the threads keep together at this uop. */
static bool keeps_together(const struct simd_group *group, uint32_t index) {
    const struct uop *uop = &group->program->uops[index];
    if (uop->op == OP_RANGE || uop->op == OP_END) return !varies(group, index);
    if (!uop_is_access(uop)) return uop->op != OP_BROADCAST;
    struct access access = access_of(group->program, uop);
    return group->program->uops[access.memory].op != OP_PRIVATE ||
           (!varies(group, access.index) && access.gate == NO_UOP && access.lanes == 1 &&
            !group->writer.verified->facts[index].checked);
}

/* The vector type that holds a dtype. A bool is a mask: all ones, or none. */
static struct word simd_type(unsigned dtype) {
    if (dtype == DTYPE_BOOL) return word("i32_simd");
    if (!dtype_is_float(dtype) || dtype_info[dtype].size >= 4)
        return word("%s_simd", dtype_info[dtype].name);
    return word("u%u_simd", 8 * dtype_info[dtype].size);
}

static struct word vector_of(const struct simd_group *group, uint32_t index) {
    const struct uop *uop = &group->program->uops[index];
    unsigned dtype = uop->dtype;
    if (varies(group, index)) return word("g%u", index);
    /* Spreading a half as it is loaded, and then widening it, takes the fewest instructions. */
    uint32_t source = uop->op == OP_CAST ? uop_sources(group->program, uop)[0] : index;
    if (dtype == DTYPE_F32 && group->program->uops[source].dtype == DTYPE_F16)
        return word("simd_widen_f16(SPLAT(u16_simd, %s))", name_of(&group->writer, source).text);
    return word("SPLAT(%s, %s%s)", simd_type(dtype).text, dtype == DTYPE_BOOL ? "-(i32)" : "",
                name_of(&group->writer, index).text);
}

static bool is_mask(const struct uop *uop) {
    return uop->dtype == DTYPE_BOOL && uop->lanes == 1;
}

/* Declares a vN that shadows the outer one, and holds the value of the thread `member`. */
static void declare_member(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    struct word type = type_of(uop->dtype, uop->lanes);
    if (group->spreads[index].kind == STEPPED)
        PRINT("%s m%u = (u64)v%u + %#lxUL * member, v%u = m%u;\n", type.text, index, index,
              group->spreads[index].step, index, index);
    else /* gcc 12 may leave a whole mask in a flag that is not cut to one bit */
        PRINT("%s v%u = g%u[member]%s;\n", type.text, index, index, is_mask(uop) ? " & 1" : "");
}

static void write_each_member(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    const uint32_t *sources = uop_sources(group->program, uop);
    PRINT("EACH_MEMBER(member) {\n");
    for (unsigned i = 0; i < uop->source_count; i++) {
        bool wanted = varies(group, sources[i]);
        for (unsigned j = 0; j < i; j++) wanted &= sources[j] != sources[i];
        if (wanted) declare_member(group, sources[i]);
    }
    if (writer->kept[index]) PRINT("%s v%u;\n", type_of(uop->dtype, uop->lanes).text, index);
    write_statement(writer, index);
    if (uop->op != OP_STORE)
        PRINT("g%u[member] = %sv%u;\n", index, is_mask(uop) ? "-(i32)" : "", index);
    PRINT("}\n");
}

static bool is_half_width(unsigned dtype) {
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

static bool has_vector_arithmetic(unsigned dtype) {
    return !dtype_is_float(dtype) || dtype_info[dtype].size > 1;
}

/* The vector of a value, ready for arithmetic: 16-bit floats are widened to f32. */
static struct word number_of(const struct simd_group *group, uint32_t index) {
    unsigned dtype = group->program->uops[index].dtype;
    if (!is_half_width(dtype)) return vector_of(group, index);
    return word("simd_widen_%s(%s)", dtype_info[dtype].name, vector_of(group, index).text);
}

static bool has_vector_cast(unsigned to, unsigned from) {
    if (dtype_is_float(from) && dtype_is_integer(to))
        return (to == DTYPE_I32 || dtype_info[to].size < 4) && from != DTYPE_F64;
    return !(is_half_width(to) && from == DTYPE_F64);
}

static bool has_vector_form(const struct simd_group *group, const struct uop *uop) {
    const uint32_t *sources = uop_sources(group->program, uop);
    unsigned from = group->program->uops[sources[0]].dtype;
    if (uop->op == OP_WHERE) return true;
    if (uop->op == OP_BITCAST) return from != DTYPE_BOOL && uop->dtype != DTYPE_BOOL;
    if (!has_vector_arithmetic(from) || !has_vector_arithmetic(uop->dtype)) return false;
    switch (uop->op) {
    case OP_CAST: return has_vector_cast(uop->dtype, from);
    case OP_EQ:
    case OP_NE:
    case OP_AND:
    case OP_OR:
    case OP_XOR: return true;
    case OP_LT:
    case OP_NEG:
    case OP_ADD:
    case OP_SUB:
    case OP_MUL: return from != DTYPE_BOOL;
    case OP_DIV:
    case OP_MOD:
        return dtype_is_float(from) ||
               (from != DTYPE_BOOL && group->writer.verified->facts[sources[1]].least > 0);
    case OP_RECIP: return true;
    case OP_FMA:
    case OP_SQRT: return from != DTYPE_F64;
    case OP_SHL:
    case OP_SHR: {
        const struct fact *count = &group->writer.verified->facts[sources[1]];
        return count->least >= 0 && count->most < 8 * (wide)dtype_info[from].size;
    }
    default: return false;
    }
}

static void write_cast(const struct simd_group *group, unsigned to, uint32_t source) {
    const struct writer *writer = &group->writer;
    unsigned from = group->program->uops[source].dtype;
    struct word value = number_of(group, source);
    if (to == DTYPE_BOOL) {
        PRINT("CONVERT(i32_simd, %s != 0)", value.text);
    } else if (dtype_is_float(from) && dtype_is_integer(to)) {
        PRINT("CONVERT(%s, simd_i32_of_f32(%s))", simd_type(to).text, value.text);
    } else {
        if (from == DTYPE_BOOL) value = word("-%s", value.text);
        if (dtype_is_integer(from) && dtype_info[from].size < 4)
            value = word("simd_widen_%s(%s)", dtype_info[from].name, value.text);
        PRINT("CONVERT(%s, %s)", simd_type(is_half_width(to) ? DTYPE_F32 : to).text, value.text);
    }
}

/* Integers go through unsigned vectors, which wrap. */
static void write_operation(const struct simd_group *group, const struct uop *uop) {
    const struct writer *writer = &group->writer;
    const uint32_t *sources = uop_sources(group->program, uop);
    struct word in[3] = {0};
    for (unsigned i = 0; i < uop->source_count; i++) in[i] = number_of(group, sources[i]);
    if (dtype_is_integer(uop->dtype)) {
        bool heeds_sign = uop->op == OP_SHR || uop->op == OP_DIV || uop->op == OP_MOD;
        struct word type =
            heeds_sign ? simd_type(uop->dtype) : word("u%u_simd", 8 * dtype_info[uop->dtype].size);
        for (unsigned i = 0; i < uop->source_count; i++)
            in[i] = word("CONVERT(%s, %s)", type.text, in[i].text);
    }
    if (uop->op == OP_FMA)
        PRINT("simd_fma(%s, %s, %s)", in[0].text, in[1].text, in[2].text);
    else if (uop->op == OP_SQRT)
        PRINT("simd_sqrt(%s)", in[0].text);
    else if (uop->source_count == 1)
        PRINT("%s%s", uop->op == OP_NEG ? "-" : "1 / ", in[0].text);
    else if (op_info[uop->op].form == FORM_COMPARE)
        PRINT("CONVERT(i32_simd, %s %s %s)", in[0].text, OPERATORS[uop->op], in[1].text);
    else
        PRINT("%s %s %s", in[0].text, OPERATORS[uop->op], in[1].text);
}

static void write_arithmetic(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    const uint32_t *sources = uop_sources(group->program, uop);
    PRINT("g%u = (%s)", index, simd_type(uop->dtype).text);
    if (is_half_width(uop->dtype) && uop->op != OP_WHERE && uop->op != OP_BITCAST)
        PRINT("simd_narrow_%s", dtype_info[uop->dtype].name);
    PRINT("(");
    if (uop->op == OP_WHERE)
        PRINT("SELECT(i%u_simd, %s, %s, %s)",
              uop->dtype == DTYPE_BOOL ? 32 : 8 * dtype_info[uop->dtype].size,
              vector_of(group, sources[0]).text, vector_of(group, sources[1]).text,
              vector_of(group, sources[2]).text);
    else if (uop->op == OP_BITCAST)
        PRINT("%s", vector_of(group, sources[0]).text);
    else if (uop->op == OP_CAST)
        write_cast(group, uop->dtype, sources[0]);
    else
        write_operation(group, uop);
    PRINT(");\n");
}

/* Loads or stores the vector at `at`. */
static void write_move(const struct simd_group *group, uint32_t index,
                       const struct access *access) {
    const struct writer *writer = &group->writer;
    bool store = group->program->uops[index].op == OP_STORE;
    if (store && access->dtype == DTYPE_BOOL)
        PRINT("*(u8_simd *)at = CONVERT(u8_simd, -%s);", vector_of(group, access->value).text);
    else if (store)
        PRINT("*(%s *)at = %s;", simd_type(access->dtype).text,
              vector_of(group, access->value).text);
    else if (access->dtype == DTYPE_BOOL)
        PRINT("g%u = simd_widen_u8(*(u8_simd *)at) != 0;", index);
    else
        PRINT("g%u = *(%s *)at;", index, simd_type(access->dtype).text);
}

static void write_apart(const struct simd_group *group, uint32_t index,
                        const struct access *access) {
    const struct writer *writer = &group->writer;
    const struct uop *uops = group->program->uops;
    if (uops[index].op == OP_STORE || dtype_info[access->dtype].size != 4 ||
        uops[access->index].dtype != DTYPE_I32 || writer->verified->facts[index].checked) {
        write_each_member(group, index);
        return;
    }
    PRINT("{ i32 v%u = 0; ", access->index);
    write_pointer(writer, access);
    PRINT("simd_gather(g%u, at, g%u, %s); }\n", index, access->index,
          access->gate == NO_UOP ? "SPLAT(i32_simd, -1)" : vector_of(group, access->gate).text);
}

/* Whether a load should prefetch: it reads bytes at the start of a cache line. Bytes take so much
 * work for each line that a core would otherwise ask for too few lines at once. */
static bool leads_a_line(const struct simd_group *group, const struct access *access) {
    return dtype_info[access->dtype].size == 1 && access->offset % LINE_BYTES < WIDE_SIMD &&
           group->program->uops[access->memory].op == OP_BUFFER;
}

/* Threads whose elements lie side by side move them as one vector. Unless the elements have 32
 * bits, and so can be masked, that needs every thread's gate to be open. */
static void write_adjacent(const struct simd_group *group, uint32_t index,
                           const struct access *access) {
    const struct writer *writer = &group->writer;
    bool store = group->program->uops[index].op == OP_STORE;
    struct spread position = group->spreads[access->index];
    const struct dtype_info *counter = &dtype_info[group->program->uops[access->index].dtype];
    bool partly = access->gate != NO_UOP && varies(group, access->gate);
    bool masked = partly && dtype_info[access->dtype].size == 4;
    PRINT("{ ");
    if (position.kind == SCATTERED)
        PRINT("%s v%u = g%u[0];\n", counter->name, access->index, access->index);
    if (access->gate != NO_UOP) {
        if (!store) PRINT("g%u = %s;\n", index, vector_of(group, access->value).text);
        PRINT("if (%s) ", partly ? word("simd_any(g%u)", access->gate).text
                                 : name_of(writer, access->gate).text);
    }
    PRINT("{ if (%s", partly && !masked ? word("!simd_any(~g%u)", access->gate).text : "1");
    if (position.kind == SCATTERED || position.wraps)
        PRINT(" && v%u < (%s)((u64)v%u + SIMD_WIDTH - 1)", access->index, counter->name,
              access->index);
    if (position.kind == SCATTERED)
        PRINT(" && simd_adjacent(g%u, %s)", access->index,
              masked ? word("g%u", access->gate).text : "-1");
    if (writer->verified->facts[index].checked && !writer->options->unchecked)
        PRINT(" && simd_fits((u64)v%u + %#lxUL, %luUL)", access->index, (uint64_t)access->offset,
              access->limit);
    PRINT(") { ");
    write_pointer(writer, access);
    if (!store && leads_a_line(group, access))
        PRINT("__builtin_prefetch((void *)((u64)at + %d)); ", PREFETCH_DISTANCE);
    if (masked)
        PRINT("simd_%s_some(%s, at, g%u);", store ? "store" : "load",
              vector_of(group, store ? access->value : index).text, access->gate);
    else
        write_move(group, index, access);
    PRINT("}\nelse ");
    write_apart(group, index, access);
    PRINT("} }\n");
}

/* Whether a load picks one of a few 32-bit elements, which registers can hold. Its index may be any
 * of theirs, so the verifier has found them all to be within its memory. */
static bool looks_up(const struct simd_group *group, uint32_t index, const struct access *access) {
    const struct fact *facts = group->writer.verified->facts;
    return group->program->uops[index].op == OP_LOAD && !facts[index].checked &&
           access->gate == NO_UOP && access->lanes == 1 && dtype_info[access->dtype].size == 4 &&
           group->spreads[access->index].kind == SCATTERED &&
           group->program->uops[access->index].dtype == DTYPE_I32 &&
           facts[access->index].least == 0 && facts[access->index].most == TABLE_LENGTH - 1;
}

static void write_lookup(const struct simd_group *group, uint32_t index,
                         const struct access *access) {
    const struct writer *writer = &group->writer;
    PRINT("{ i32 v%u = 0; ", access->index);
    write_pointer(writer, access);
    PRINT("simd_look_up(g%u, at, g%u); }\n", index, access->index);
}

static void write_simd_access(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    struct access access = access_of(group->program, uop);
    struct spread position = group->spreads[access.index];
    if (group->program->uops[access.memory].op == OP_PRIVATE) {
        struct word cell = word("g%u[(u64)%s + %#lxUL]", access.memory,
                                name_of(writer, access.index).text, (uint64_t)access.offset);
        if (uop->op == OP_STORE)
            PRINT("%s = %s;\n", cell.text, vector_of(group, access.value).text);
        else
            PRINT("g%u = %s;\n", index, cell.text);
    } else if (looks_up(group, index, &access)) {
        write_lookup(group, index, &access);
    } else if ((position.kind == SCATTERED || position.step == 1) && access.lanes == 1) {
        write_adjacent(group, index, &access);
    } else {
        write_each_member(group, index);
    }
}

static void declare_vector(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    if (uop->lanes > 1)
        PRINT("%s g%u[SIMD_WIDTH]%s;\n", type_of(uop->dtype, uop->lanes).text, index,
              writer->kept[index] ? " = {}" : "");
    else
        PRINT("%s g%u = {0};\n", simd_type(uop->dtype).text, index);
}

static void write_varying(const struct simd_group *group, uint32_t index) {
    const struct writer *writer = &group->writer;
    const struct uop *uop = &group->program->uops[index];
    if (uop->op != OP_STORE && !writer->kept[index]) declare_vector(group, index);
    if (uop->op == OP_THREAD)
        PRINT("g%u = v%u + CONVERT(%s, simd_members());\n", index, index,
              simd_type(uop->dtype).text);
    else if (uop_is_access(uop))
        write_simd_access(group, index);
    else if (op_info[uop->op].form >= FORM_NUMBER && has_vector_form(group, uop))
        write_arithmetic(group, index);
    else
        write_each_member(group, index);
}

static void write_uops(const struct simd_group *group) {
    const struct program *program = group->program;
    for (uint32_t i = 0; i < program->count; i++) {
        if (group->spreads[i].kind != SCATTERED) write_uop(&group->writer, i);
        if (varies(group, i) && program->uops[i].op != OP_PRIVATE) write_varying(group, i);
    }
}

static void write_pausable(const struct simd_group *group) {
    const struct writer *writer = &group->writer;
    for (uint32_t i = 0; i < group->program->count; i++)
        if (writer->kept[i] && varies(group, i) && group->program->uops[i].op != OP_PRIVATE)
            declare_vector(group, i);
    write_resuming(writer);
    for (uint32_t i = 0; i < group->program->count; i++)
        if (writer->kept[i] && group->spreads[i].kind == STEPPED) PRINT("v%u = g%u[0];\n", i, i);
    PRINT("{ if (!stop) {\n");
    write_uops(group);
    PRINT("} }\n");
    write_pausing(writer);
}

static void write_block(const struct simd_group *group) {
    const struct writer *writer = &group->writer;
    const struct program *program = group->program;
    if (writer->verified->meets)
        PRINT("_Static_assert(SIMD_WIDTH == THREADS, \"one SIMD group\");\n");
    PRINT("SIMD_TYPES;\nfor (u32 thread = 0; thread < THREADS; thread += SIMD_WIDTH) {\n");
    for (uint32_t i = 0; i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        if (uop->op == OP_PRIVATE)
            PRINT("%s g%u[%ld] __attribute__((aligned(64))) = {};\n", simd_type(uop->dtype).text, i,
                  MAX(uop->immediate[0], 1));
        else if (writer->kept[i])
            PRINT("%s v%u = {0};\n", type_of(uop->dtype, uop->lanes).text, i);
    }
    (writer->verified->pauses ? write_pausable : write_uops)(group);
    PRINT("}\n");
}

/* Threads that meet, as at a barrier, must be one SIMD group. For 16, that takes AVX-512. */
static bool fits_simd(const struct verified *verified) {
#ifdef __x86_64__
    if (verified->threads == WIDE_SIMD && __builtin_cpu_supports("avx512f")) return true;
#endif
    return verified->threads == NARROW_SIMD || (verified->threads == WIDE_SIMD && !verified->meets);
}

bool write_simd(const struct writer *writer) {
    const struct verified *verified = writer->verified;
    uint32_t threads = verified->threads, count = verified->program.count;
    if (writer->options->threads != 1 || verified->thread_extents[0] != threads ||
        !fits_simd(verified))
        return false;
    struct simd_group group = {*writer, &verified->program, calloc(count, sizeof(struct spread))};
    struct source_options options = *writer->options;
    options.misaligned = true; /* lanes are loaded one by one, straight to where they are spread */
    group.writer.options = &options;
    bool *flags = calloc(2UL * count, sizeof *flags);
    group.writer.lasting = flags; /* all false, since a barrier does not split a group */
    group.writer.in_vector = flags + count;
    bool together = group.spreads && flags;
    writer->out->failed |= !together;
    for (uint32_t i = 0; together && i < count; i++) {
        group.spreads[i] = spread_of(&group, i);
        group.writer.in_vector[i] = varies(&group, i);
        together = keeps_together(&group, i);
    }
    if (together) write_block(&group);
    free(group.spreads);
    free(flags);
    return together;
}

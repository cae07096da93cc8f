/* A value that all threads share is the scalar vN, as in any other source. One that varies is the
 * vector gN, and if it grows by a fixed step from thread to thread, vN is the first thread's too.
 * What has no vector form here is done for each thread in turn, by source_value.c. */
#include "device/translate/cpu_gang.h"

#include <stdlib.h>

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

enum { NARROW_GANG = 8, WIDE_GANG = 16 };
enum { LINE_BYTES = 64, FETCHED_AHEAD = 1024 };

/* How a value differs between neighbouring threads. */
struct spread {
    enum { SHARED, STEPPED, SCATTERED } kind;
    bool wraps;    /* the steps may pass the end of its dtype */
    uint64_t step; /* modulo its dtype */
};

struct gang {
    struct writer writer;
    const struct program *program;
    struct spread *spreads;
};

static struct spread spread_of_arithmetic(const struct gang *gang, uint32_t index) {
    const struct uop *uop = &gang->program->uops[index];
    const uint32_t *sources = uop_sources(gang->program, uop);
    const struct fact *facts = gang->writer.verified->facts;
    uint32_t last = sources[uop->source_count - 1];
    struct spread a = gang->spreads[sources[0]], b = gang->spreads[last];
    struct spread found = {STEPPED, a.wraps || b.wraps || !facts[index].exact, 0};
    bool by_constant = gang->program->uops[last].op == OP_CONST;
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

static struct spread spread_of(const struct gang *gang, uint32_t index) {
    const struct uop *uop = &gang->program->uops[index];
    if (uop->op == OP_THREAD && uop->immediate[0] == 0) return (struct spread){STEPPED, false, 1};
    struct spread widest = {.kind = uop->op == OP_PRIVATE ? SCATTERED : SHARED};
    for (unsigned i = 0; i < uop->source_count; i++)
        widest.kind = MAX(widest.kind, gang->spreads[uop_sources(gang->program, uop)[i]].kind);
    if (widest.kind != STEPPED) return widest;
    if (op_info[uop->op].form < FORM_NUMBER || !dtype_is_integer(uop->dtype))
        return (struct spread){.kind = SCATTERED};
    return spread_of_arithmetic(gang, index);
}

static bool varies(const struct gang *gang, uint32_t index) {
    return gang->spreads[index].kind != SHARED;
}

/* Whether the threads keep together at this uop. */
static bool keeps_together(const struct gang *gang, uint32_t index) {
    const struct uop *uop = &gang->program->uops[index];
    if (uop->op == OP_RANGE || uop->op == OP_END) return !varies(gang, index);
    if (!uop_is_access(uop)) return uop->op != OP_BROADCAST;
    struct access access = access_of(gang->program, uop);
    return gang->program->uops[access.memory].op != OP_PRIVATE ||
           (!varies(gang, access.index) && access.gate == NO_UOP && access.lanes == 1 &&
            !gang->writer.verified->facts[index].checked);
}

/* The vector type that holds a dtype. A bool is a mask: all ones, or none. */
static struct word gang_of(unsigned dtype) {
    if (dtype == DTYPE_BOOL) return word("i32_gang");
    if (!dtype_is_float(dtype) || dtype_info[dtype].size >= 4)
        return word("%s_gang", dtype_info[dtype].name);
    return word("u%u_gang", 8 * dtype_info[dtype].size);
}

static struct word vector_of(const struct gang *gang, uint32_t index) {
    const struct uop *uop = &gang->program->uops[index];
    unsigned dtype = uop->dtype;
    if (varies(gang, index)) return word("g%u", index);
    /* Spreading a half as it is loaded, and then widening it, takes the fewest instructions. */
    uint32_t source = uop->op == OP_CAST ? uop_sources(gang->program, uop)[0] : index;
    if (dtype == DTYPE_F32 && gang->program->uops[source].dtype == DTYPE_F16)
        return word("gang_widen_f16(SPLAT(u16_gang, %s))", name_of(&gang->writer, source).text);
    return word("SPLAT(%s, %s%s)", gang_of(dtype).text, dtype == DTYPE_BOOL ? "-(i32)" : "",
                name_of(&gang->writer, index).text);
}

static bool is_mask(const struct uop *uop) {
    return uop->dtype == DTYPE_BOOL && uop->lanes == 1;
}

/* Hides vN behind one member's value of it. */
static void declare_member(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    struct word type = type_of(uop->dtype, uop->lanes);
    if (gang->spreads[index].kind == STEPPED)
        PRINT("%s m%u = (u64)v%u + %#lxUL * member, v%u = m%u;\n", type.text, index, index,
              gang->spreads[index].step, index, index);
    else /* gcc 12 may leave a whole mask in a flag that is not cut to one bit */
        PRINT("%s v%u = g%u[member]%s;\n", type.text, index, index, is_mask(uop) ? " & 1" : "");
}

static void write_each_member(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    const uint32_t *sources = uop_sources(gang->program, uop);
    PRINT("EACH_MEMBER(member) {\n");
    for (unsigned i = 0; i < uop->source_count; i++) {
        bool wanted = varies(gang, sources[i]);
        for (unsigned j = 0; j < i; j++) wanted &= sources[j] != sources[i];
        if (wanted) declare_member(gang, sources[i]);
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

/* A vector as arithmetic takes it. */
static struct word number_of(const struct gang *gang, uint32_t index) {
    unsigned dtype = gang->program->uops[index].dtype;
    if (!is_half_width(dtype)) return vector_of(gang, index);
    return word("gang_widen_%s(%s)", dtype_info[dtype].name, vector_of(gang, index).text);
}

static bool has_vector_cast(unsigned to, unsigned from) {
    if (dtype_is_float(from) && dtype_is_integer(to))
        return (to == DTYPE_I32 || dtype_info[to].size < 4) && from != DTYPE_F64;
    return !(is_half_width(to) && from == DTYPE_F64);
}

static bool has_vector_form(const struct gang *gang, const struct uop *uop) {
    const uint32_t *sources = uop_sources(gang->program, uop);
    unsigned from = gang->program->uops[sources[0]].dtype;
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
               (from != DTYPE_BOOL && gang->writer.verified->facts[sources[1]].least > 0);
    case OP_RECIP: return true;
    case OP_FMA:
    case OP_SQRT: return from != DTYPE_F64;
    case OP_SHL:
    case OP_SHR: {
        const struct fact *count = &gang->writer.verified->facts[sources[1]];
        return count->least >= 0 && count->most < 8 * (wide)dtype_info[from].size;
    }
    default: return false;
    }
}

static void write_cast(const struct gang *gang, unsigned to, uint32_t source) {
    const struct writer *writer = &gang->writer;
    unsigned from = gang->program->uops[source].dtype;
    struct word value = number_of(gang, source);
    if (to == DTYPE_BOOL) {
        PRINT("CONVERT(i32_gang, %s != 0)", value.text);
    } else if (dtype_is_float(from) && dtype_is_integer(to)) {
        PRINT("CONVERT(%s, gang_i32_of_f32(%s))", gang_of(to).text, value.text);
    } else {
        if (from == DTYPE_BOOL) value = word("-%s", value.text);
        if (dtype_is_integer(from) && dtype_info[from].size < 4)
            value = word("gang_widen_%s(%s)", dtype_info[from].name, value.text);
        PRINT("CONVERT(%s, %s)", gang_of(is_half_width(to) ? DTYPE_F32 : to).text, value.text);
    }
}

/* Integers go through unsigned vectors, which wrap. */
static void write_operation(const struct gang *gang, const struct uop *uop) {
    const struct writer *writer = &gang->writer;
    const uint32_t *sources = uop_sources(gang->program, uop);
    struct word in[3] = {0};
    for (unsigned i = 0; i < uop->source_count; i++) in[i] = number_of(gang, sources[i]);
    if (dtype_is_integer(uop->dtype)) {
        bool heeds_sign = uop->op == OP_SHR || uop->op == OP_DIV || uop->op == OP_MOD;
        struct word type =
            heeds_sign ? gang_of(uop->dtype) : word("u%u_gang", 8 * dtype_info[uop->dtype].size);
        for (unsigned i = 0; i < uop->source_count; i++)
            in[i] = word("CONVERT(%s, %s)", type.text, in[i].text);
    }
    if (uop->op == OP_FMA)
        PRINT("gang_fma(%s, %s, %s)", in[0].text, in[1].text, in[2].text);
    else if (uop->op == OP_SQRT)
        PRINT("gang_sqrt(%s)", in[0].text);
    else if (uop->source_count == 1)
        PRINT("%s%s", uop->op == OP_NEG ? "-" : "1 / ", in[0].text);
    else if (op_info[uop->op].form == FORM_COMPARE)
        PRINT("CONVERT(i32_gang, %s %s %s)", in[0].text, OPERATORS[uop->op], in[1].text);
    else
        PRINT("%s %s %s", in[0].text, OPERATORS[uop->op], in[1].text);
}

static void write_arithmetic(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    const uint32_t *sources = uop_sources(gang->program, uop);
    PRINT("g%u = (%s)", index, gang_of(uop->dtype).text);
    if (is_half_width(uop->dtype) && uop->op != OP_WHERE && uop->op != OP_BITCAST)
        PRINT("gang_narrow_%s", dtype_info[uop->dtype].name);
    PRINT("(");
    if (uop->op == OP_WHERE)
        PRINT("SELECT(i%u_gang, %s, %s, %s)",
              uop->dtype == DTYPE_BOOL ? 32 : 8 * dtype_info[uop->dtype].size,
              vector_of(gang, sources[0]).text, vector_of(gang, sources[1]).text,
              vector_of(gang, sources[2]).text);
    else if (uop->op == OP_BITCAST)
        PRINT("%s", vector_of(gang, sources[0]).text);
    else if (uop->op == OP_CAST)
        write_cast(gang, uop->dtype, sources[0]);
    else
        write_operation(gang, uop);
    PRINT(");\n");
}

/* Loads or stores the vector at `at`. */
static void write_move(const struct gang *gang, uint32_t index, const struct access *access) {
    const struct writer *writer = &gang->writer;
    bool store = gang->program->uops[index].op == OP_STORE;
    if (store && access->dtype == DTYPE_BOOL)
        PRINT("*(u8_gang *)at = CONVERT(u8_gang, -%s);", vector_of(gang, access->value).text);
    else if (store)
        PRINT("*(%s *)at = %s;", gang_of(access->dtype).text, vector_of(gang, access->value).text);
    else if (access->dtype == DTYPE_BOOL)
        PRINT("g%u = gang_widen_u8(*(u8_gang *)at) != 0;", index);
    else
        PRINT("g%u = *(%s *)at;", index, gang_of(access->dtype).text);
}

static void write_apart(const struct gang *gang, uint32_t index, const struct access *access) {
    const struct writer *writer = &gang->writer;
    const struct uop *uops = gang->program->uops;
    if (uops[index].op == OP_STORE || dtype_info[access->dtype].size != 4 ||
        uops[access->index].dtype != DTYPE_I32 || writer->verified->facts[index].checked) {
        write_each_member(gang, index);
        return;
    }
    PRINT("{ i32 v%u = 0; ", access->index);
    write_pointer(writer, access);
    PRINT("gang_gather(g%u, at, g%u, %s); }\n", index, access->index,
          access->gate == NO_UOP ? "SPLAT(i32_gang, -1)" : vector_of(gang, access->gate).text);
}

/* Bytes take so much work for each cache line that a core would ask for too few lines at once. */
static bool leads_a_line(const struct gang *gang, const struct access *access) {
    return dtype_info[access->dtype].size == 1 && access->offset % LINE_BYTES < WIDE_GANG &&
           gang->program->uops[access->memory].op == OP_BUFFER;
}

/* Threads whose elements lie side by side move them as one vector. Unless those are of 32 bits, all
 * must be let in. */
static void write_adjacent(const struct gang *gang, uint32_t index, const struct access *access) {
    const struct writer *writer = &gang->writer;
    bool store = gang->program->uops[index].op == OP_STORE;
    struct spread position = gang->spreads[access->index];
    const struct dtype_info *counter = &dtype_info[gang->program->uops[access->index].dtype];
    bool partly = access->gate != NO_UOP && varies(gang, access->gate);
    bool masked = partly && dtype_info[access->dtype].size == 4;
    PRINT("{ ");
    if (position.kind == SCATTERED)
        PRINT("%s v%u = g%u[0];\n", counter->name, access->index, access->index);
    if (access->gate != NO_UOP) {
        if (!store) PRINT("g%u = %s;\n", index, vector_of(gang, access->value).text);
        PRINT("if (%s) ", partly ? word("gang_any(g%u)", access->gate).text
                                 : name_of(writer, access->gate).text);
    }
    PRINT("{ if (%s", partly && !masked ? word("!gang_any(~g%u)", access->gate).text : "1");
    if (position.kind == SCATTERED || position.wraps)
        PRINT(" && v%u < (%s)((u64)v%u + GANG - 1) && gang_adjacent(g%u, %s)", access->index,
              counter->name, access->index, access->index,
              masked ? word("g%u", access->gate).text : "-1");
    if (writer->verified->facts[index].checked && !writer->options->unchecked)
        PRINT(" && gang_fits((u64)v%u + %#lxUL, %luUL)", access->index, (uint64_t)access->offset,
              access->limit);
    PRINT(") { ");
    write_pointer(writer, access);
    if (!store && leads_a_line(gang, access))
        PRINT("__builtin_prefetch((void *)((u64)at + %d)); ", FETCHED_AHEAD);
    if (masked)
        PRINT("gang_%s_some(%s, at, g%u);", store ? "store" : "load",
              vector_of(gang, store ? access->value : index).text, access->gate);
    else
        write_move(gang, index, access);
    PRINT("}\nelse ");
    write_apart(gang, index, access);
    PRINT("} }\n");
}

static void write_access(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    struct access access = access_of(gang->program, uop);
    struct spread position = gang->spreads[access.index];
    if (gang->program->uops[access.memory].op == OP_PRIVATE) {
        struct word cell = word("g%u[(u64)%s + %#lxUL]", access.memory,
                                name_of(writer, access.index).text, (uint64_t)access.offset);
        if (uop->op == OP_STORE)
            PRINT("%s = %s;\n", cell.text, vector_of(gang, access.value).text);
        else
            PRINT("g%u = %s;\n", index, cell.text);
    } else if ((position.kind == SCATTERED || position.step == 1) && access.lanes == 1) {
        write_adjacent(gang, index, &access);
    } else {
        write_each_member(gang, index);
    }
}

static void declare_vector(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    if (uop->lanes > 1)
        PRINT("%s g%u[GANG]%s;\n", type_of(uop->dtype, uop->lanes).text, index,
              writer->kept[index] ? " = {}" : "");
    else
        PRINT("%s g%u = {0};\n", gang_of(uop->dtype).text, index);
}

static void write_varying(const struct gang *gang, uint32_t index) {
    const struct writer *writer = &gang->writer;
    const struct uop *uop = &gang->program->uops[index];
    if (uop->op != OP_STORE && !writer->kept[index]) declare_vector(gang, index);
    if (uop->op == OP_THREAD)
        PRINT("g%u = v%u + CONVERT(%s, gang_members());\n", index, index, gang_of(uop->dtype).text);
    else if (uop_is_access(uop))
        write_access(gang, index);
    else if (op_info[uop->op].form >= FORM_NUMBER && has_vector_form(gang, uop))
        write_arithmetic(gang, index);
    else
        write_each_member(gang, index);
}

static void write_uops(const struct gang *gang) {
    const struct program *program = gang->program;
    for (uint32_t i = 0; i < program->count; i++) {
        if (gang->spreads[i].kind != SCATTERED) write_uop(&gang->writer, i);
        if (varies(gang, i) && program->uops[i].op != OP_PRIVATE) write_varying(gang, i);
    }
}

static void write_pausable(const struct gang *gang) {
    const struct writer *writer = &gang->writer;
    for (uint32_t i = 0; i < gang->program->count; i++)
        if (writer->kept[i] && varies(gang, i) && gang->program->uops[i].op != OP_PRIVATE)
            declare_vector(gang, i);
    write_resuming(writer);
    for (uint32_t i = 0; i < gang->program->count; i++)
        if (writer->kept[i] && gang->spreads[i].kind == STEPPED) PRINT("v%u = g%u[0];\n", i, i);
    PRINT("{ if (!stop) {\n");
    write_uops(gang);
    PRINT("} }\n");
    write_pausing(writer);
}

static void write_block(const struct gang *gang) {
    const struct writer *writer = &gang->writer;
    const struct program *program = gang->program;
    if (writer->verified->meets) PRINT("_Static_assert(GANG == THREADS, \"one gang\");\n");
    PRINT("GANG_TYPES;\nfor (u32 thread = 0; thread < THREADS; thread += GANG) {\n");
    for (uint32_t i = 0; i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        if (uop->op == OP_PRIVATE)
            PRINT("%s g%u[%ld] __attribute__((aligned(64))) = {};\n", gang_of(uop->dtype).text, i,
                  MAX(uop->immediate[0], 1));
        else if (writer->kept[i])
            PRINT("%s v%u = {0};\n", type_of(uop->dtype, uop->lanes).text, i);
    }
    (writer->verified->pauses ? write_pausable : write_uops)(gang);
    PRINT("}\n");
}

/* Threads that meet must be one gang, which a wide block is only in wide vectors. */
static bool is_gang(const struct verified *verified) {
#ifdef __x86_64__
    if (verified->threads == WIDE_GANG && __builtin_cpu_supports("avx512f")) return true;
#endif
    return verified->threads == NARROW_GANG || (verified->threads == WIDE_GANG && !verified->meets);
}

bool write_gang(const struct writer *writer) {
    const struct verified *verified = writer->verified;
    uint32_t threads = verified->threads, count = verified->program.count;
    if (writer->options->threads != 1 || verified->thread_extents[0] != threads ||
        !is_gang(verified))
        return false;
    struct gang gang = {*writer, &verified->program, calloc(count, sizeof(struct spread))};
    struct source_options options = *writer->options;
    options.misaligned = true; /* lanes are loaded one by one, straight to where they are spread */
    gang.writer.options = &options;
    bool *flags = calloc(2UL * count, sizeof *flags);
    gang.writer.lasting = flags; /* none: a gang does not part to meet */
    gang.writer.in_vector = flags + count;
    bool together = gang.spreads && flags;
    writer->out->failed |= !together;
    for (uint32_t i = 0; together && i < count; i++) {
        gang.spreads[i] = spread_of(&gang, i);
        gang.writer.in_vector[i] = varies(&gang, i);
        together = keeps_together(&gang, i);
    }
    if (together) write_block(&gang);
    free(gang.spreads);
    free(flags);
    return together;
}

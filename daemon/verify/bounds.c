/* Interval arithmetic. Integers wrap, so a result that may leave its dtype may be anything. */
#include <stdio.h>

#include "daemon/verify/verify.h"
#include "device/translate/values.h"

/* Reading a gate takes microseconds, so past this uop accesses are simply checked. */
enum { GATES_READ_UNTIL = 1 << 13 };

/* Beyond every dtype, so that it stands for "unknown". */
static const struct interval UNBOUNDED = {-((wide)1 << 100), (wide)1 << 100};

struct interval interval_of_dtype(unsigned dtype) {
    if (dtype == DTYPE_BOOL) return (struct interval){0, 1};
    wide count = (wide)1 << (8 * dtype_info[dtype].size);
    if (dtype_info[dtype].kind == KIND_SIGNED) return (struct interval){-count / 2, count / 2 - 1};
    return (struct interval){0, count - 1};
}

static struct interval hull(wide a, wide b, wide c, wide d) {
    return (struct interval){MIN(MIN(a, b), MIN(c, d)), MAX(MAX(a, b), MAX(c, d))};
}

static struct interval multiply(struct interval a, struct interval b) {
    wide corners[4];
    for (unsigned i = 0; i < 4; i++)
        if (__builtin_mul_overflow(i & 1 ? a.most : a.least, i & 2 ? b.most : b.least, &corners[i]))
            return UNBOUNDED;
    return hull(corners[0], corners[1], corners[2], corners[3]);
}

/* The least number of the form 2^n - 1 that is no less than `value`. */
static wide all_ones(wide value) {
    wide ones = 0;
    while (ones < value) ones = ones * 2 + 1;
    return ones;
}

/* Maxima and minima come as a choice between the two numbers that were compared. */
static struct interval bound_choice(const struct program *program, const struct uop *choice,
                                    struct interval yes, struct interval no) {
    const uint32_t *arms = uop_sources(program, choice) + 1;
    const struct uop *condition = &program->uops[uop_sources(program, choice)[0]];
    const uint32_t *compared = uop_sources(program, condition);
    if (condition->op == OP_LT && compared[0] == arms[1] && compared[1] == arms[0])
        return (struct interval){MAX(yes.least, no.least), MAX(yes.most, no.most)};
    if (condition->op == OP_LT && compared[0] == arms[0] && compared[1] == arms[1])
        return (struct interval){MIN(yes.least, no.least), MIN(yes.most, no.most)};
    return hull(yes.least, yes.most, no.least, no.most);
}

static struct interval bound_arithmetic(const struct uop *uop, struct interval a,
                                        struct interval b) {
    bool small_count = b.least >= 0 && b.most < 8 * (wide)dtype_info[uop->dtype].size;
    switch (uop->op) {
    case OP_BROADCAST:
    case OP_CAST: return a;
    case OP_MAX: return (struct interval){MAX(a.least, b.least), MAX(a.most, b.most)};
    case OP_NEG: return (struct interval){-a.most, -a.least};
    case OP_ADD: return (struct interval){a.least + b.least, a.most + b.most};
    case OP_SUB: return (struct interval){a.least - b.most, a.most - b.least};
    case OP_MUL: return multiply(a, b);
    case OP_DIV:
        if (b.least <= 0) return UNBOUNDED;
        return hull(a.least / b.least, a.least / b.most, a.most / b.least, a.most / b.most);
    case OP_MOD:
        if (b.least <= 0) return UNBOUNDED;
        return (struct interval){MAX(MIN(a.least, 0), 1 - b.most), MIN(MAX(a.most, 0), b.most - 1)};
    case OP_AND:
        if (a.least < 0 && b.least < 0) return UNBOUNDED;
        return (struct interval){0, a.least < 0   ? b.most
                                    : b.least < 0 ? a.most
                                                  : MIN(a.most, b.most)};
    case OP_OR:
    case OP_XOR:
        if (a.least < 0 || b.least < 0) return UNBOUNDED;
        return (struct interval){0, MIN(all_ones(MAX(a.most, b.most)), a.most + b.most)};
    case OP_SHL:
        if (!small_count) return UNBOUNDED;
        return multiply(a, (struct interval){(wide)1 << b.least, (wide)1 << b.most});
    case OP_SHR:
        if (!small_count) return UNBOUNDED;
        return hull(a.least >> b.least, a.least >> b.most, a.most >> b.least, a.most >> b.most);
    default: return UNBOUNDED;
    }
}

/* Wrapping keeps low bits, so this holds whether or not the result wraps. */
static unsigned count_zeros(const struct uop *uop, const struct fact *const sources[3]) {
    switch (uop->op) {
    case OP_BROADCAST:
    case OP_CAST:
    case OP_NEG: return sources[0]->zeros;
    case OP_WHERE: return MIN(sources[1]->zeros, sources[2]->zeros);
    case OP_ADD:
    case OP_SUB:
    case OP_MAX:
    case OP_OR:
    case OP_XOR: return MIN(sources[0]->zeros, sources[1]->zeros);
    case OP_AND: return MAX(sources[0]->zeros, sources[1]->zeros);
    case OP_MUL: return sources[0]->zeros + sources[1]->zeros;
    case OP_SHL: return sources[0]->zeros + (unsigned)MIN(MAX(sources[1]->least, 0), 64);
    default: return 0;
    }
}

void bound_value(struct verified *verified, uint32_t index) {
    const struct uop *uop = &verified->program.uops[index];
    struct fact *fact = &verified->facts[index];
    struct interval found = UNBOUNDED, operands[3] = {{0}};
    const struct fact *sources[3] = {fact, fact, fact};
    for (unsigned i = 0; i < MIN(uop->source_count, 3); i++) {
        sources[i] = &verified->facts[uop_sources(&verified->program, uop)[i]];
        operands[i] = (struct interval){sources[i]->least, sources[i]->most};
    }
    if (uop->dtype == DTYPE_VOID || dtype_is_float(uop->dtype)) {
        fact->least = UNBOUNDED.least, fact->most = UNBOUNDED.most;
        return;
    }
    unsigned zeros = 0;
    if (uop->op == OP_CONST) {
        uint64_t value = value_of_const(uop);
        found.least = found.most = value_as_number(uop->dtype, value);
        zeros = value ? (unsigned)__builtin_ctzll(value) : 64;
    } else if (uop->op == OP_SCALAR) {
        found.least = value_as_number(uop->dtype, (uint64_t)uop->immediate[0]);
        found.most = MAX(value_as_number(uop->dtype, (uint64_t)uop->immediate[1]), found.least);
    } else if (uop->op == OP_THREAD) {
        found = (struct interval){0, uop->immediate[1] - 1};
    } else if (uop->op == OP_BLOCK || uop->op == OP_RANGE) {
        found = (struct interval){0, MAX(operands[0].most - 1, 0)};
    } else if (op_info[uop->op].form >= FORM_NUMBER || uop->op == OP_BROADCAST) {
        found = uop->op == OP_WHERE
                    ? bound_choice(&verified->program, uop, operands[1], operands[2])
                    : bound_arithmetic(uop, operands[0], operands[1]);
        zeros = count_zeros(uop, sources);
    }
    struct interval whole = interval_of_dtype(uop->dtype);
    fact->exact = found.least >= whole.least && found.most <= whole.most;
    fact->least = fact->exact ? found.least : whole.least;
    fact->most = fact->exact ? found.most : whole.most;
    fact->zeros = uop->dtype == DTYPE_BOOL ? 0 : (uint8_t)MIN(zeros, 64); /* a bool does not wrap */
}

void describe_access(const struct verified *verified, uint32_t index, char *text, size_t size) {
    const struct uop *uop = &verified->program.uops[index];
    uint32_t source = uop_sources(&verified->program, uop)[0];
    const struct uop *memory = &verified->program.uops[source];
    char name[32];
    if (memory->op == OP_BUFFER)
        snprintf(name, sizeof name, "buffer %u", verified->facts[source].slot);
    else
        snprintf(name, sizeof name, "%s memory", op_info[memory->op].name);
    snprintf(text, size, "a %s %s (%ld %s)", uop->op == OP_STORE ? "store to" : "load from", name,
             memory->immediate[0], dtype_info[memory->dtype].name);
}

static void note_bytes(struct parameter *buffer, const struct access *access, bool store,
                       struct interval at) {
    unsigned size = dtype_info[access->dtype].size;
    wide first = MAX(at.least, 0), last = MIN(at.most, (wide)access->limit - 1);
    if (first > last) return;
    span_extend(store ? &buffer->writes : &buffer->reads,
                (struct span){(uint64_t)first * size, ((uint64_t)last + access->lanes) * size});
}

static bool is_within(struct interval at, const struct access *access) {
    return at.least > at.most || (at.least >= 0 && at.most < access->limit);
}

/* The elements at which an access may begin. */
static struct interval locate(const struct verified *verified, const struct access *access,
                              bool reads_gate) {
    const struct fact *index = &verified->facts[access->index];
    struct interval at = {index->least + access->offset, index->most + access->offset};
    if (reads_gate && access->gate != NO_UOP && !is_within(at, access)) {
        at = bound_under_gate(verified, access->index, access->gate);
        at = (struct interval){at.least + access->offset, at.most + access->offset};
    }
    if (at.most > UINT64_MAX) at.least = MIN(at.least, 0); /* the offset is added in 64 bits */
    return at;
}

bool bound_access(struct verified *verified, uint32_t index, struct error *error) {
    const struct uop *uop = &verified->program.uops[index];
    struct access access = access_of(&verified->program, uop);
    struct fact *fact = &verified->facts[index], *position = &verified->facts[access.index];
    struct interval at = locate(verified, &access, index < GATES_READ_UNTIL);
    fact->checked = !is_within(at, &access);
    if (fact->checked && access.gate == NO_UOP && fact->loop == NO_UOP && at.least == at.most) {
        char text[96];
        describe_access(verified, index, text, sizeof text);
        return fail(error, UOPD_INVALID, "%s at index %ld is outside it", text, (int64_t)at.least);
    }
    unsigned size = dtype_info[access.dtype].size;
    unsigned alignment = vector_alignment(access.dtype, access.lanes), step = alignment / size;
    fact->aligned = access.offset % step == 0 && position->zeros >= __builtin_ctz(step);
    if (verified->program.uops[access.memory].op != OP_BUFFER) return true;

    struct parameter *buffer = &verified->buffers[verified->facts[access.memory].slot];
    unsigned own = dtype_info[verified->program.uops[access.memory].dtype].size;
    buffer->alignment = MAX(buffer->alignment, uop->op == OP_LOAD ? MIN(size, own) : size);
    buffer->vector_alignment = MAX(buffer->vector_alignment, fact->aligned ? alignment : size);
    uint64_t bias = fact->checked || access.offset < 0 ? 0 : (uint64_t)access.offset * size;
    buffer->bias = MIN(buffer->bias, bias / 16 * 16);
    note_bytes(buffer, &access, uop->op == OP_STORE, at);
    return true;
}

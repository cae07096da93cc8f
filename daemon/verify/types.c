#include "daemon/verify/typing.h"

#define MAX_OFFSET ((int64_t)1 << 48)

static bool check_access(const struct typing *typing) {
    const struct uop *uop = typing->uop, *memory = source_at(typing, 0);
    bool store = uop->op == OP_STORE;
    const struct uop *moved = store ? source_at(typing, 2) : uop;
    if (!require(typing, op_info[memory->op].form == FORM_MEMORY, "source 0 must be memory") ||
        !require(typing, is_index(source_at(typing, 1)), "the index must be one integer") ||
        !require(typing, is_value(moved), "what it moves must be a value") ||
        !require(typing, moved->lanes <= 16 && !(moved->lanes & (moved->lanes - 1)),
                 "it must move 1, 2, 4, 8 or 16 lanes") ||
        !require(typing, memory->op != OP_PRIVATE || memory->dtype == moved->dtype,
                 "private memory is accessed only as its own dtype") ||
        !immediate_within(typing, 0, "offset", -MAX_OFFSET, MAX_OFFSET))
        return false;
    if (store) return uop->source_count == 3 || source_is(typing, 3, DTYPE_BOOL, 1);
    return uop->source_count == 2 ||
           (require(typing, uop->source_count == 4, "a gate needs a value to give otherwise") &&
            source_is(typing, 2, DTYPE_BOOL, 1) && source_is(typing, 3, uop->dtype, uop->lanes));
}

static bool check_wmma(const struct typing *typing) {
    if (!immediate_within(typing, 0, "layout", 0, LAYOUT_COUNT - 1)) return false;
    const unsigned *lanes = layout_info[typing->uop->immediate[0]].lanes;
    unsigned in = source_at(typing, 0)->dtype, out = typing->uop->dtype;
    return source_is(typing, 0, in, lanes[0]) && source_is(typing, 1, in, lanes[1]) &&
           source_is(typing, 2, out, lanes[2]) &&
           require(typing, typing->uop->lanes == lanes[2], "its result must be like source 2") &&
           require(typing, dtype_is_float(in) == dtype_is_float(out) && dtype_info[out].size <= 4,
                   "it multiplies floats into floats or integers into integers, of up to 32 bits");
}

static bool check_end(const struct typing *typing) {
    if (typing->uop->source_count == 1)
        return require(typing, source_at(typing, 0)->op == OP_RANGE, "source 0 must be a range");
    return require(typing, source_at(typing, 0)->op == OP_LOOP,
                   "only a loop ends on a condition") &&
           source_is(typing, 1, DTYPE_BOOL, 1);
}

static bool check_own_rule(const struct typing *typing) {
    const struct uop *uop = typing->uop;
    switch (uop->op) {
    case OP_SCALAR:
        return require(typing, !dtype_is_float(uop->dtype), "a scalar is an integer or a bool");
    case OP_BLOCK:
        return require(typing, is_index(uop), "it must be an integer") &&
               sources_are(typing, 0, uop->dtype) && immediate_within(typing, 0, "axis", 0, 2);
    case OP_THREAD:
        return require(typing, is_index(uop) && dtype_info[uop->dtype].size > 1,
                       "it must be an integer of 16 bits or more") &&
               immediate_within(typing, 0, "axis", 0, 2) &&
               immediate_within(typing, 1, "extent", 1, PROGRAM_MAX_THREADS);
    case OP_RANGE:
        return require(typing, is_index(uop), "it must be an integer") &&
               sources_are(typing, 0, uop->dtype);
    case OP_END: return check_end(typing);
    case OP_LOAD:
    case OP_STORE: return check_access(typing);
    case OP_STACK:
        return require(typing, uop->lanes == uop->source_count,
                       "it needs a source for each lane") &&
               sources_are(typing, 0, uop->dtype);
    case OP_LANE:
        return source_is(typing, 0, uop->dtype, source_at(typing, 0)->lanes) &&
               immediate_within(typing, 0, "lane", 0, source_at(typing, 0)->lanes - 1);
    case OP_SHUFFLE:
        return sources_are(typing, 0, uop->dtype) && immediate_within(typing, 0, "mask", 0, 31);
    case OP_WMMA: return check_wmma(typing);
    case OP_BROADCAST: return sources_are(typing, 0, uop->dtype);
    default: return !uop_is_tile_op(uop) || check_tile_types(typing);
    }
}

static bool check_form(const struct typing *typing) {
    unsigned dtype = typing->uop->dtype;
    unsigned from = typing->uop->source_count ? source_at(typing, 0)->dtype : DTYPE_VOID;
    switch (op_info[typing->uop->op].form) {
    case FORM_MEMORY: return immediate_within(typing, 0, "size", 0, MAX_OFFSET);
    case FORM_OWN: return check_own_rule(typing);
    case FORM_NUMBER: return sources_are(typing, 0, dtype);
    case FORM_FLOAT:
        return require(typing, dtype_is_float(dtype), "it takes floats") &&
               sources_are(typing, 0, dtype);
    case FORM_BITS:
        return require(typing, !dtype_is_float(dtype), "it takes integers or bools") &&
               sources_are(typing, 0, dtype);
    case FORM_SHIFT:
        return require(typing, is_index(typing->uop) && is_index(source_at(typing, 1)),
                       "it takes integers") &&
               source_is(typing, 0, dtype, 1);
    case FORM_COMPARE:
        return require(typing, dtype == DTYPE_BOOL, "it gives a bool") &&
               sources_are(typing, 0, from);
    case FORM_SELECT: return source_is(typing, 0, DTYPE_BOOL, 1) && sources_are(typing, 1, dtype);
    case FORM_CONVERT:
        return sources_are(typing, 0, from) &&
               require(typing,
                       typing->uop->op == OP_CAST ||
                           dtype_info[from].size == dtype_info[dtype].size,
                       "its source must be of the same size");
    }
    return false;
}

bool check_types(const struct program *program, const struct uop *uop, struct error *error) {
    struct typing typing = {program, uop, error};
    bool typeless = uop->op == OP_LOOP || uop->op == OP_END || uop->op == OP_STORE ||
                    uop->op == OP_BARRIER || uop_is_tile_op(uop);
    bool vector = uop->op == OP_LOAD || uop->op == OP_STACK || uop->op == OP_WMMA;
    return require(&typing, typeless == (uop->dtype == DTYPE_VOID),
                   typeless ? "it takes no dtype" : "it needs a dtype") &&
           require(&typing, vector || uop->lanes == 1, "it cannot be a vector") &&
           check_form(&typing);
}

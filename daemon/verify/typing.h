/* What the rules for types are written in. Each test that fails says why. */
#ifndef UOPD_TYPING_H
#define UOPD_TYPING_H

#include "daemon/verify/verify.h"

/* A uop under check. */
struct typing {
    const struct program *program;
    const struct uop *uop;
    struct error *error;
};

static inline const struct uop *source_at(const struct typing *typing, unsigned index) {
    return &typing->program->uops[uop_sources(typing->program, typing->uop)[index]];
}

static inline bool require(const struct typing *typing, bool holds, const char *rule) {
    return holds || fail(typing->error, UOPD_INVALID, "%s", rule);
}

static inline bool is_value(const struct uop *uop) {
    return uop->dtype != DTYPE_VOID && op_info[uop->op].form != FORM_MEMORY;
}

static inline bool is_index(const struct uop *uop) {
    return is_value(uop) && uop->lanes == 1 && dtype_is_integer(uop->dtype);
}

static inline bool source_is(const struct typing *typing, unsigned index, unsigned dtype,
                             unsigned lanes) {
    const struct uop *source = source_at(typing, index);
    if (!is_value(source))
        return fail(typing->error, UOPD_INVALID, "source %u is a %s, which has no value", index,
                    op_info[source->op].name);
    if (source->dtype == dtype && source->lanes == lanes) return true;
    return fail(typing->error, UOPD_INVALID, "source %u is %sx%u where %sx%u belongs", index,
                dtype_info[source->dtype].name, source->lanes, dtype_info[dtype].name, lanes);
}

static inline bool sources_are(const struct typing *typing, unsigned first, unsigned dtype) {
    for (unsigned i = first; i < typing->uop->source_count; i++)
        if (!source_is(typing, i, dtype, 1)) return false;
    return true;
}

static inline bool immediate_within(const struct typing *typing, unsigned index, const char *name,
                                    int64_t least, int64_t most) {
    int64_t value = typing->uop->immediate[index];
    return (value >= least && value <= most) ||
           fail(typing->error, UOPD_INVALID, "its %s is %ld, outside %ld to %ld", name, value,
                least, most);
}

/* In tiles.c. */
bool check_tile_types(const struct typing *typing);

#endif

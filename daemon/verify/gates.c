/* What a gate says of an index. Padding and concatenation give accesses whose index is in bounds
 * only while a few comparisons hold, and these rarely name the index itself:
 *
 *     gate = 1 <= y + r && y + r < 33 && ...        index = 32 * y + 32 * r + x - 33
 *
 * So the index and each comparison become linear sums, the comparisons as claims that a sum is not
 * negative. Adding a multiple of a claim to the index can then only raise it, and a bound on the
 * result is a bound on the index. Multiples are chosen greedily, each to cancel a term. */
#include "daemon/verify/verify.h"

/* These bound the time that an access takes, and keep all sums well within 128 bits. */
enum { MAX_TERMS = 12, MAX_CLAIMS = 8, MAX_STEPS = 400, MAX_FACTOR = 1 << 30 };
#define MAX_CONSTANT ((wide)1 << 66)

struct sum {
    wide constant;
    unsigned count;
    struct term {
        uint32_t uop;
        int32_t factor;
        struct interval range;
    } terms[MAX_TERMS];
    unsigned wraps_at; /* unless 0, it is right only in its low bytes, this many */
};

struct reading {
    const struct verified *verified;
    unsigned steps;
    struct sum claims[MAX_CLAIMS];
    unsigned claim_count;
};

static bool is_small(wide number, wide limit) {
    return number >= -limit && number <= limit;
}

static bool is_constant(const struct fact *fact) {
    return fact->least == fact->most;
}

static int32_t factor_in(const struct sum *sum, uint32_t uop) {
    for (unsigned i = 0; i < sum->count; i++)
        if (sum->terms[i].uop == uop) return sum->terms[i].factor;
    return 0;
}

/* The functions that add to a sum return false, and spoil it, if it would outgrow its limits. */
static bool add_constant(struct sum *sum, wide constant) {
    return is_small(sum->constant += constant, MAX_CONSTANT);
}

static bool add_term(const struct reading *reading, struct sum *sum, uint32_t uop, wide factor) {
    const struct fact *fact = &reading->verified->facts[uop];
    struct term *term = sum->terms;
    while (term < sum->terms + sum->count && term->uop != uop) term++;
    if (term == sum->terms + MAX_TERMS) return false;
    if (term == sum->terms + sum->count)
        sum->terms[sum->count++] = (struct term){uop, 0, {fact->least, fact->most}};
    factor += term->factor;
    term->factor = (int32_t)factor;
    return is_small(factor, MAX_FACTOR);
}

/* Arithmetic that may wrap is still linear in its low bytes. What a claim names stays whole. */
static bool comes_apart(const struct reading *reading, const struct sum *sum, uint32_t index) {
    const struct uop *uop = &reading->verified->program.uops[index];
    if (reading->verified->facts[index].exact) return true;
    for (unsigned i = 0; i < reading->claim_count; i++)
        if (factor_in(&reading->claims[i], index)) return false;
    return sum->wraps_at && dtype_info[uop->dtype].size >= sum->wraps_at &&
           dtype_is_integer(uop->dtype) && uop->op != OP_CAST;
}

/* What a shift or a division scales by, or 0 if that is not known. */
static wide scale_of(const struct verified *verified, const struct uop *uop) {
    const struct fact *by = &verified->facts[uop_sources(&verified->program, uop)[1]];
    if (!is_constant(by) || by->least < 0) return 0;
    if (uop->op == OP_DIV) return by->least;
    return by->least < 8 * (wide)dtype_info[uop->dtype].size ? (wide)1 << by->least : 0;
}

/* Adds `factor` times an integer, taken apart as far as it is linear. */
static bool add_value(struct reading *reading, struct sum *sum, uint32_t index, wide factor) {
    const struct verified *verified = reading->verified;
    const struct fact *facts = verified->facts;
    const struct uop *uop = &verified->program.uops[index];
    const uint32_t *sources = uop_sources(&verified->program, uop);
    if (!is_small(factor, MAX_FACTOR) || ++reading->steps > MAX_STEPS) return false;
    if (is_constant(&facts[index])) return add_constant(sum, factor * facts[index].least);
    if (!comes_apart(reading, sum, index)) return add_term(reading, sum, index, factor);
    switch (uop->op) {
    case OP_CAST: return add_value(reading, sum, sources[0], factor);
    case OP_NEG: return add_value(reading, sum, sources[0], -factor);
    case OP_ADD:
    case OP_SUB:
        return add_value(reading, sum, sources[0], factor) &&
               add_value(reading, sum, sources[1], uop->op == OP_ADD ? factor : -factor);
    case OP_SHL:
        if (!scale_of(verified, uop)) break;
        return add_value(reading, sum, sources[0], factor * scale_of(verified, uop));
    case OP_MUL:
        for (unsigned side = 0; side < 2; side++)
            if (is_constant(&facts[sources[side]]))
                return add_value(reading, sum, sources[!side], factor * facts[sources[side]].least);
        break;
    default: break;
    }
    return add_term(reading, sum, index, factor);
}

/* Notes that `more` is at least `less` + `gap`. */
static void claim(struct reading *reading, uint32_t more, uint32_t less, wide gap) {
    struct sum sum = {.constant = -gap};
    if (reading->claim_count < MAX_CLAIMS && add_value(reading, &sum, more, 1) &&
        add_value(reading, &sum, less, -1))
        reading->claims[reading->claim_count++] = sum;
}

/* Notes what follows if the bool at `index` is `truth`. */
static void read_gate(struct reading *reading, uint32_t index, bool truth) {
    const struct program *program = &reading->verified->program;
    const struct uop *uop = &program->uops[index];
    if (uop->source_count != 2 || ++reading->steps > MAX_STEPS) return;
    uint32_t left = uop_sources(program, uop)[0], right = uop_sources(program, uop)[1];
    const struct fact *other = &reading->verified->facts[right];
    bool negates = uop->op == OP_NE || uop->op == OP_XOR, equal = truth != negates;
    bool equates = negates || uop->op == OP_EQ;
    if (dtype_is_float(program->uops[left].dtype)) return;
    if (uop->op == (truth ? OP_AND : OP_OR)) {
        read_gate(reading, left, truth);
        read_gate(reading, right, truth);
    } else if (uop->op == OP_LT) {
        claim(reading, truth ? right : left, truth ? left : right, truth);
    } else if (equates && program->uops[left].dtype == DTYPE_BOOL && is_constant(other)) {
        read_gate(reading, left, equal == (other->least != 0));
    } else if (equates && equal) {
        claim(reading, left, right, 0);
        claim(reading, right, left, 0);
    }
}

static wide most_of(const struct sum *sum) {
    wide most = sum->constant;
    for (const struct term *term = sum->terms; term < sum->terms + sum->count; term++)
        most += term->factor * (term->factor > 0 ? term->range.most : term->range.least);
    return most;
}

/* Tries each multiple of `claim` that cancels a term of `sum`, and keeps the lowest result. */
static void try_claim(struct reading *reading, const struct sum *sum, const struct sum *claim,
                      struct sum *best) {
    for (const struct term *term = claim->terms; term < claim->terms + claim->count; term++) {
        wide times = term->factor ? -factor_in(sum, term->uop) / term->factor : 0;
        if (times <= 0 || ++reading->steps > MAX_STEPS) continue;
        struct sum raised = *sum;
        bool fits = add_constant(&raised, times * claim->constant);
        for (unsigned i = 0; i < claim->count && fits; i++)
            fits = add_term(reading, &raised, claim->terms[i].uop, times * claim->terms[i].factor);
        if (fits && most_of(&raised) < most_of(best)) *best = raised;
    }
}

static wide bound_above(struct reading *reading, struct sum best) {
    struct sum start;
    do {
        start = best;
        for (unsigned i = 0; i < reading->claim_count; i++)
            try_claim(reading, &start, &reading->claims[i], &best);
    } while (most_of(&best) < most_of(&start));
    return most_of(&best);
}

static struct interval bound(struct reading *reading, uint32_t index);

/* A quotient is not linear, but it grows with its dividend. */
static void narrow_quotient(struct reading *reading, struct term *term) {
    const struct uop *uop = &reading->verified->program.uops[term->uop];
    wide scale = uop->op == OP_DIV || uop->op == OP_SHR ? scale_of(reading->verified, uop) : 0;
    if (!scale) return;
    struct interval dividend = bound(reading, uop_sources(&reading->verified->program, uop)[0]);
    if (dividend.least >= 0 && dividend.least <= dividend.most)
        term->range = (struct interval){dividend.least / scale, dividend.most / scale};
}

static struct interval bound(struct reading *reading, uint32_t index) {
    const struct fact *fact = &reading->verified->facts[index];
    unsigned dtype = reading->verified->program.uops[index].dtype;
    struct interval known = {fact->least, fact->most}, whole = interval_of_dtype(dtype), found;
    struct sum sum = {.wraps_at = fact->exact ? 0 : dtype_info[dtype].size};
    if (!add_value(reading, &sum, index, 1)) return known;
    for (unsigned i = 0; i < sum.count; i++) narrow_quotient(reading, &sum.terms[i]);
    found.most = bound_above(reading, sum);
    sum.constant = -sum.constant;
    for (unsigned i = 0; i < sum.count; i++) sum.terms[i].factor *= -1;
    found.least = -bound_above(reading, sum);
    /* Low bytes tell the value only of a sum that stays within the dtype. */
    if (sum.wraps_at && (found.least < whole.least || found.most > whole.most)) return known;
    return (struct interval){MAX(found.least, known.least), MIN(found.most, known.most)};
}

struct interval bound_under_gate(const struct verified *verified, uint32_t index, uint32_t gate) {
    struct reading reading = {.verified = verified};
    read_gate(&reading, gate, true);
    return bound(&reading, index);
}

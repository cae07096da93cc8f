/* What a gate says of an index. Padding and concatenation give accesses whose index is in bounds
 * only while a few comparisons hold, and these rarely name the index itself:
 *
 *     gate = 1 <= y + r && y + r < 33 && ...        index = 32 * y + 32 * r + x - 33
 *
 * So the index and each comparison become linear sums, the comparisons in the form "sum >= 0".
 * Adding a multiple of one to the index can then only raise it, and a bound on the result is a
 * bound on the index. Multiples are chosen greedily, to cancel a term. */
#include "daemon/verify/verify.h"

/* These bound the time that one access takes, and keep all sums well within 128 bits. */
enum { MAX_TERMS = 12, MAX_CLAIMS = 8, MAX_VISITS = 192, MAX_FACTOR = 1 << 30 };
#define MAX_CONSTANT ((wide)1 << 66)

struct sum {
    wide constant;
    unsigned count;
    struct term {
        uint32_t uop;
        int32_t factor;
    } terms[MAX_TERMS];
};

struct reading {
    const struct verified *verified;
    unsigned visits;
    struct sum claims[MAX_CLAIMS]; /* none is negative while the gate holds */
    unsigned claim_count;
};

static bool is_small(wide number, wide limit) {
    return number >= -limit && number <= limit;
}

static bool is_constant(const struct fact *fact) {
    return fact->least == fact->most;
}

/* These three return false, and spoil the sum, if it would outgrow its limits. */
static bool add_constant(struct sum *sum, wide constant) {
    return is_small(sum->constant += constant, MAX_CONSTANT);
}

static bool add_term(struct sum *sum, uint32_t uop, wide factor) {
    struct term *term = sum->terms;
    while (term < sum->terms + sum->count && term->uop != uop) term++;
    if (term == sum->terms + MAX_TERMS) return false;
    if (term == sum->terms + sum->count) sum->terms[sum->count++] = (struct term){uop, 0};
    factor += term->factor;
    term->factor = (int32_t)factor;
    return is_small(factor, MAX_FACTOR);
}

/* Adds `factor` times an integer, taken apart as far as its arithmetic is linear and exact. */
static bool add_value(struct reading *reading, struct sum *sum, uint32_t index, wide factor) {
    const struct fact *facts = reading->verified->facts;
    const struct uop *uop = &reading->verified->program.uops[index];
    const uint32_t *sources = uop_sources(&reading->verified->program, uop);
    if (!is_small(factor, MAX_FACTOR) || ++reading->visits > MAX_VISITS) return false;
    if (is_constant(&facts[index])) return add_constant(sum, factor * facts[index].least);
    if (!facts[index].exact) return add_term(sum, index, factor);
    switch (uop->op) {
    case OP_CAST: return add_value(reading, sum, sources[0], factor);
    case OP_NEG: return add_value(reading, sum, sources[0], -factor);
    case OP_ADD:
    case OP_SUB:
        return add_value(reading, sum, sources[0], factor) &&
               add_value(reading, sum, sources[1], uop->op == OP_ADD ? factor : -factor);
    case OP_SHL:
        if (!is_constant(&facts[sources[1]])) break;
        return add_value(reading, sum, sources[0], factor * ((wide)1 << facts[sources[1]].least));
    case OP_MUL:
        for (unsigned side = 0; side < 2; side++)
            if (is_constant(&facts[sources[side]]))
                return add_value(reading, sum, sources[!side], factor * facts[sources[side]].least);
        break;
    default: break;
    }
    return add_term(sum, index, factor);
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
    if (uop->source_count != 2 || ++reading->visits > MAX_VISITS) return;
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

static wide most_of(const struct verified *verified, const struct sum *sum) {
    wide most = sum->constant;
    for (const struct term *term = sum->terms; term < sum->terms + sum->count; term++) {
        const struct fact *fact = &verified->facts[term->uop];
        most += term->factor * (term->factor > 0 ? fact->most : fact->least);
    }
    return most;
}

/* Adds the multiple of `claim` that cancels `term`, if that gives a lower bound. */
static void try_claim(const struct verified *verified, struct sum *sum, const struct sum *claim,
                      struct term term) {
    wide times = 0;
    for (unsigned i = 0; i < sum->count && term.factor; i++)
        if (sum->terms[i].uop == term.uop) times = -sum->terms[i].factor / term.factor;
    if (times <= 0) return;
    struct sum raised = *sum;
    bool fits = add_constant(&raised, times * claim->constant);
    for (unsigned i = 0; i < claim->count && fits; i++)
        fits = add_term(&raised, claim->terms[i].uop, times * claim->terms[i].factor);
    if (fits && most_of(verified, &raised) < most_of(verified, sum)) *sum = raised;
}

/* The most that `sign` times the index can be: `known`, unless the claims give less. */
static wide bound_above(struct reading *reading, uint32_t index, int sign, wide known) {
    struct sum sum = {0};
    reading->visits = 0;
    if (!add_value(reading, &sum, index, sign)) return known;
    for (const struct sum *claim = reading->claims; claim < reading->claims + reading->claim_count;
         claim++)
        for (unsigned i = 0; i < claim->count; i++)
            try_claim(reading->verified, &sum, claim, claim->terms[i]);
    wide most = most_of(reading->verified, &sum);
    return MIN(most, known);
}

struct interval bound_under_gate(const struct verified *verified, uint32_t index, uint32_t gate) {
    const struct fact *fact = &verified->facts[index];
    struct reading reading = {.verified = verified};
    read_gate(&reading, gate, true);
    return (struct interval){-bound_above(&reading, index, -1, -fact->least),
                             bound_above(&reading, index, 1, fact->most)};
}

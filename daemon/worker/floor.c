#include "daemon/worker/floor.h"

#include <math.h>

#include "device/translate/tiles.h"
#include "protocol/base/clock.h"

/* What all of a call's threads do together. */
struct tally {
    struct demand demand;
    double read[PROGRAM_MAX_ARGUMENTS], written[PROGRAM_MAX_ARGUMENTS]; /* bytes, by buffer */
};

static const struct uop *before_casts(const struct program *program, uint32_t index) {
    const struct uop *uop = &program->uops[index];
    while (uop->op == OP_CAST) uop = &program->uops[uop_sources(program, uop)[0]];
    return uop;
}

/* Matrix units could have done it, whether or not they do. */
static bool multiplies_halves(const struct program *program, const struct uop *uop) {
    const uint32_t *sources = uop_sources(program, uop);
    return (uop->op == OP_MUL || uop->op == OP_FMA) &&
           dtype_info[before_casts(program, sources[0])->dtype].size <= 2 &&
           dtype_info[before_casts(program, sources[1])->dtype].size <= 2;
}

static bool adds_a_product(const struct program *program, const struct uop *uop) {
    const uint32_t *sources = uop_sources(program, uop);
    return uop->op == OP_ADD && (before_casts(program, sources[0])->op == OP_MUL ||
                                 before_casts(program, sources[1])->op == OP_MUL);
}

/* For each thread, in multiply-adds of halves: wider factors take longer in proportion. */
static double terms_of_wmma(const struct program *program, const struct uop *uop) {
    const struct layout_info *layout = &layout_info[uop->immediate[0]];
    double depth = 1;
    for (const char *bit = layout->map[0]; *bit; bit++) depth *= *bit == 'k' ? 2 : 1;
    unsigned dtype = program->uops[uop_sources(program, uop)[0]].dtype;
    return uop->lanes * depth * dtype_info[dtype].size / 2;
}

static void count_access(struct tally *tally, const struct verified *verified,
                         const struct uop *uop, double times) {
    struct access access = access_of(&verified->program, uop);
    if (verified->program.uops[access.memory].op != OP_BUFFER) return;
    double *bytes = uop->op == OP_LOAD ? tally->read : tally->written;
    bytes[verified->facts[access.memory].slot] +=
        times * dtype_info[access.dtype].size * access.lanes;
}

static void count(struct tally *tally, const struct verified *verified, const struct uop *uop,
                  double times) {
    const struct program *program = &verified->program;
    const uint32_t *sources = uop_sources(program, uop);
    enum op_form form = op_info[uop->op].form;
    if (uop_is_access(uop)) {
        count_access(tally, verified, uop, times);
    } else if (uop->op == OP_MATRIX) {
        tally->read[verified->facts[sources[0]].slot] = INFINITY; /* all that it spans */
    } else if (uop->op == OP_WMMA) {
        tally->demand.matrix += times * terms_of_wmma(program, uop);
    } else if (uop->op == OP_PRODUCT) {
        double depth = (double)verified->facts[factor_of(program, uop, 0).matrix.depth].most;
        tally->demand.matrix += times * (double)program->uops[sources[0]].immediate[0] * depth;
    } else if (uop->op == OP_WGMMA) {
        double sums = (double)program->uops[sources[0]].immediate[0];
        tally->demand.matrix += times * sums * (double)uop->immediate[0];
    } else if ((form == FORM_NUMBER || form == FORM_FLOAT) && dtype_is_float(uop->dtype)) {
        if (multiplies_halves(program, uop))
            tally->demand.matrix += times;
        else if (!adds_a_product(program, uop))
            tally->demand.vector += times;
    }
}

static double bytes_within(struct span span, double accessed) {
    return fmin((double)(span.end - span.start), accessed);
}

struct demand demand_of_call(const struct verified *verified, uint32_t blocks) {
    struct tally tally = {0};
    double times[PROGRAM_MAX_DEPTH + 1] = {(double)blocks * verified->threads};
    unsigned depth = 0;
    for (uint32_t i = 0; i < verified->program.count; i++) {
        const struct uop *uop = &verified->program.uops[i];
        if (uop->op == OP_RANGE || uop->op == OP_LOOP) {
            double rounds = uop->op == OP_RANGE ? (double)verified->facts[i].most + 1 : 1;
            times[depth + 1] = fmin(times[depth] * fmax(rounds, 0), (double)UINT64_MAX);
            depth++;
        } else if (uop->op == OP_END) {
            depth--;
        } else {
            count(&tally, verified, uop, times[depth]);
        }
    }
    for (uint32_t i = 0; i < verified->buffer_count; i++)
        tally.demand.bytes += bytes_within(verified->buffers[i].reads, tally.read[i]) +
                              bytes_within(verified->buffers[i].writes, tally.written[i]);
    return tally.demand;
}

static double seconds_at(double amount, double rate) {
    return rate > 0 ? amount / rate : 0;
}

double floor_of_demand(struct demand demand, const struct figures *figures) {
    double cycles = (double)figures->units * (double)figures->cycles_per_second;
    double vector_rate = cycles * (double)figures->vector_multiply_adds;
    double matrix_rate = fmax(cycles * (double)figures->matrix_multiply_adds, vector_rate);
    double computing =
        fmax(seconds_at(demand.vector, vector_rate), seconds_at(demand.matrix, matrix_rate));
    return SECOND *
           fmax(seconds_at(demand.bytes, (double)figures->memory_bytes_per_second), computing);
}

/* The verifier's walk over a program: scopes, loops, barriers, resources and effort. */
#include "daemon/verify/verify.h"

#include <stdlib.h>

#include "device/kernel/abi.h"

/* A CPU keeps on its stack the values and private memory of a whole block that has barriers, or
 * else of as many threads as fit in a vector. */
enum { MAX_BLOCK_STATE = 48 << 20, WIDEST_SIMD = 16 };

/* Ops that one loop, and a whole block, may take with no chance to pause. A CPU plays a block's
 * threads in turn, so they share these; a GPU's are slow, so no block counts as small. */
enum { MAX_DEAF_LOOP_OPS = 1 << 22, MAX_DEAF_OPS = 1 << 29, FEWEST_THREADS = 64 };
enum { LOAD_OPS = 32 }; /* what a wait for memory counts as, towards a pause */
#define ENDLESS 1e18

/* A branch is a loop of at most one round, which each thread takes or skips. It is as a rule a
 * fallback for odd data, so estimates take it to be rare. A block that always takes it overruns its
 * estimate by this factor at most, and then holds others up no longer than one deaf loop may. */
enum { BRANCH_RARITY = 128 };

struct open_loop {
    uint32_t uop;
    struct effort body;
    double most_ops;     /* of the body, if it takes every branch */
    double rounds;       /* of its body in all, with the loops around it; 0 in a branch */
    double unpolled_ops; /* of the body, less the polled loops in it */
    uint8_t variance;    /* the widest of its count and those around it */
    bool loads, has_polled;
};

struct walk {
    struct verified *verified;
    uint32_t local_limit;
    struct open_loop loops[PROGRAM_MAX_DEPTH + 1]; /* the program itself is the first */
    unsigned depth;
    uint32_t wave_threads; /* a block must be a multiple of this */
    uint32_t most_threads; /* known ahead, since a thread's index may come after loops */
    uint64_t value_bytes;
    bool broadcasts;
    double deaf_ops; /* of one thread, in the loops so far, beyond a first round of each */
    struct error *error;
};

static bool check_scope(struct walk *walk, const struct uop *uop, struct fact *fact) {
    const struct verified *verified = walk->verified;
    for (unsigned i = 0; i < uop->source_count; i++) {
        uint32_t index = uop_sources(&verified->program, uop)[i];
        const struct fact *source = &verified->facts[index];
        uint32_t loop = verified->program.uops[index].op == OP_RANGE ? index : source->loop;
        if (loop != NO_UOP && verified->facts[loop].end)
            return fail(walk->error, UOPD_INVALID, "it uses uop %u, whose loop has ended", index);
        fact->variance = MAX(fact->variance, source->variance);
    }
    return true;
}

static bool take_local(struct walk *walk, uint64_t size) {
    if (walk->verified->local_bytes + size > walk->local_limit)
        return fail(walk->error, UOPD_LIMIT, "more than %u bytes of local memory",
                    walk->local_limit);
    walk->verified->local_bytes += (uint32_t)ROUND_UP(size, 16);
    return true;
}

static bool declare_memory(struct walk *walk, uint32_t index) {
    struct verified *verified = walk->verified;
    const struct uop *uop = &verified->program.uops[index];
    struct fact *fact = &verified->facts[index];
    uint64_t size = (uint64_t)uop->immediate[0] * dtype_info[uop->dtype].size;
    if (uop->op == OP_BUFFER) {
        fact->slot = verified->buffer_count++;
        verified->buffers[fact->slot] = (struct parameter){.uop = index,
                                                           .alignment = 1,
                                                           .vector_alignment = 1,
                                                           .size = size,
                                                           .bias = size / 16 * 16};
    } else if (uop->op == OP_LOCAL) {
        fact->slot = verified->local_bytes;
        return take_local(walk, size);
    } else {
        size = MAX(size, dtype_info[uop->dtype].size); /* C has no empty arrays */
        if (verified->private_bytes + size > PROGRAM_MAX_PRIVATE_BYTES)
            return fail(walk->error, UOPD_LIMIT, "more than %d bytes of private memory",
                        PROGRAM_MAX_PRIVATE_BYTES);
        fact->slot = verified->private_elements;
        verified->private_elements += (uint32_t)uop->immediate[0];
        verified->private_bytes += (uint32_t)size;
    }
    return true;
}

static bool declare_axis(struct walk *walk, const struct uop *uop, struct fact *fact) {
    struct verified *verified = walk->verified;
    int64_t axis = uop->immediate[0];
    if (uop->op == OP_BLOCK ? verified->grid[axis] != NO_UOP : verified->thread_extents[axis] != 0)
        return fail(walk->error, UOPD_INVALID, "axis %ld is declared twice", axis);
    if (uop->op == OP_BLOCK) {
        if (fact->variance != VARIES_NEVER)
            return fail(walk->error, UOPD_INVALID, "its extent must follow from scalars alone");
        verified->grid[axis] = uop_sources(&verified->program, uop)[0];
        fact->variance = VARIES_BLOCKS;
        return true;
    }
    verified->thread_extents[axis] = (uint32_t)uop->immediate[1];
    verified->threads *= verified->thread_extents[axis];
    uint32_t alike = 1; /* so many threads in a row have the same index, at least */
    while (axis--) alike *= MAX(verified->thread_extents[axis], 1);
    fact->variance = alike % WARPGROUP_THREADS ? VARIES_THREADS : VARIES_WARPGROUPS;
    return verified->threads <= PROGRAM_MAX_THREADS ||
           fail(walk->error, UOPD_LIMIT, "more than %d threads in a block", PROGRAM_MAX_THREADS);
}

static double rounds_of(const struct verified *verified, uint32_t loop) {
    bool counted = verified->program.uops[loop].op == OP_RANGE;
    return counted ? (double)verified->facts[loop].most + 1 : ENDLESS;
}

static bool is_branch(const struct verified *verified, uint32_t loop) {
    return rounds_of(verified, loop) == 1 && verified->facts[loop].variance == VARIES_THREADS;
}

static bool open_loop(struct walk *walk, uint32_t index) {
    struct fact *fact = &walk->verified->facts[index];
    if (walk->depth == PROGRAM_MAX_DEPTH)
        return fail(walk->error, UOPD_LIMIT, "loops nest more than %d deep", PROGRAM_MAX_DEPTH);
    bool counted = walk->verified->program.uops[index].op == OP_RANGE;
    fact->variance = counted ? MAX(fact->variance, VARIES_ROUNDS) : VARIES_THREADS;
    uint8_t variance = MAX(fact->variance, walk->loops[walk->depth].variance);
    double rounds =
        MIN(walk->loops[walk->depth].rounds * rounds_of(walk->verified, index), ENDLESS);
    if (is_branch(walk->verified, index)) rounds = 0;
    walk->loops[++walk->depth] =
        (struct open_loop){.uop = index, .variance = variance, .rounds = rounds};
    return true;
}

static void note_meeting(struct walk *walk) {
    walk->verified->meets = true;
    walk->verified->solitary |= walk->loops[walk->depth].variance == VARIES_BLOCKS;
    for (unsigned depth = 1; depth <= walk->depth; depth++)
        walk->verified->facts[walk->loops[depth].uop].meets = true;
}

/* A block can pause in a loop if that is long, or if many short ones have come before it. */
static bool must_poll(struct walk *walk, double rounds, double body_ops) {
    double deaf_ops = walk->deaf_ops + (rounds - 1) * body_ops;
    if (rounds * body_ops > MAX_DEAF_LOOP_OPS || deaf_ops * walk->most_threads > MAX_DEAF_OPS)
        return true;
    walk->deaf_ops = deaf_ops;
    return false;
}

static bool close_loop(struct walk *walk, uint32_t index, uint32_t opener) {
    struct open_loop *loop = &walk->loops[walk->depth];
    if (loop->uop != opener)
        return fail(walk->error, UOPD_INVALID, "uop %u is not the innermost open loop", opener);
    struct fact *fact = &walk->verified->facts[opener];
    double rounds = rounds_of(walk->verified, opener);
    fact->end = index;
    fact->polled = loop->has_polled || must_poll(walk, rounds, loop->most_ops);
    fact->round_ops = (uint32_t)MIN(loop->unpolled_ops, MAX_DEAF_LOOP_OPS);
    if (fact->polled && fact->waves) note_meeting(walk); /* a wave must leave it as one */

    struct open_loop *outer = &walk->loops[--walk->depth];
    outer->most_ops = MIN(outer->most_ops + rounds * loop->most_ops, ENDLESS);
    outer->unpolled_ops += fact->polled ? 1 : rounds * loop->unpolled_ops;
    if (is_branch(walk->verified, opener) && outer->rounds > 0) rounds /= BRANCH_RARITY;
    outer->body.ops = MIN(outer->body.ops + rounds * loop->body.ops, ENDLESS);
    outer->body.bytes = MIN(outer->body.bytes + rounds * loop->body.bytes, ENDLESS);
    outer->body.trips = MIN(outer->body.trips + rounds * (loop->body.trips + loop->loads), ENDLESS);
    outer->has_polled |= fact->polled;
    return true;
}

static bool check_collective(struct walk *walk, const struct uop *uop) {
    if (walk->loops[walk->depth].variance > VARIES_BLOCKS)
        return fail(walk->error, UOPD_INVALID,
                    "not every thread may reach it: a loop around it depends on a thread's index "
                    "or on loaded data that was not broadcast");
    if (uop_is_meeting(uop)) {
        note_meeting(walk);
        return true;
    }
    uint32_t threads = uop->op == OP_WMMA ? layout_info[uop->immediate[0]].threads : 32;
    walk->wave_threads = MAX(walk->wave_threads, threads);
    for (unsigned depth = 1; depth <= walk->depth; depth++)
        walk->verified->facts[walk->loops[depth].uop].waves = true;
    return true;
}

static void count_ops(struct open_loop *loop, double ops) {
    loop->body.ops += ops;
    loop->most_ops += ops;
    loop->unpolled_ops += ops;
}

static bool check_tile_op(struct walk *walk, uint32_t index) {
    const struct uop *uop = &walk->verified->program.uops[index];
    if (!bound_tile_op(walk->verified, index, walk->error)) return false;
    if (!uop_is_meeting(uop)) return true;
    struct open_loop *loop = &walk->loops[walk->depth];
    struct effort effort = effort_of_tile_op(walk->verified, uop);
    count_ops(loop, effort.ops);
    loop->body.bytes += effort.bytes;
    walk->wave_threads = PROGRAM_MAX_THREADS;
    return check_collective(walk, uop);
}

static void count_effort(struct walk *walk, const struct uop *uop) {
    const struct program *program = &walk->verified->program;
    struct open_loop *loop = &walk->loops[walk->depth];
    bool free = uop->op == OP_CONST || uop->op == OP_LANE || uop->op == OP_STACK ||
                op_info[uop->op].form == FORM_MEMORY;
    count_ops(loop, free ? 0 : uop->op == OP_WMMA ? 16 : 1);
    if (op_info[uop->op].form != FORM_MEMORY && uop->op != OP_CONST)
        walk->value_bytes += (uint64_t)dtype_info[uop->dtype].size * uop->lanes;
    if (!uop_is_access(uop)) return;
    struct access access = access_of(program, uop);
    if (program->uops[access.memory].op != OP_BUFFER) return;
    double bytes = dtype_info[access.dtype].size * access.lanes;
    loop->body.bytes += bytes;
    uint32_t slot = walk->verified->facts[access.memory].slot;
    walk->verified->buffers[slot].moved += bytes * loop->rounds;
    loop->loads |= uop->op == OP_LOAD;
    loop->unpolled_ops += uop->op == OP_LOAD ? LOAD_OPS : 0;
}

static bool check_uop(struct walk *walk, uint32_t index) {
    struct verified *verified = walk->verified;
    const struct uop *uop = &verified->program.uops[index];
    struct fact *fact = &verified->facts[index];
    bool declares = op_info[uop->op].form == FORM_MEMORY || uop->op == OP_CONST;
    fact->origin = index;
    fact->loop = declares ? NO_UOP : walk->loops[walk->depth].uop;
    if (!check_types(&verified->program, uop, walk->error) || !check_scope(walk, uop, fact))
        return false;
    bound_value(verified, index);
    count_effort(walk, uop);
    if (op_info[uop->op].form == FORM_MEMORY) return declare_memory(walk, index);
    if (uop_is_tile_op(uop)) return check_tile_op(walk, index);
    switch (uop->op) {
    case OP_SCALAR: verified->scalars[verified->scalar_count++] = index; return true;
    case OP_BLOCK:
    case OP_THREAD: return declare_axis(walk, uop, fact);
    case OP_RANGE:
    case OP_LOOP: return open_loop(walk, index);
    case OP_END: return close_loop(walk, index, uop_sources(&verified->program, uop)[0]);
    case OP_LOAD:
    case OP_STORE:
        fact->variance = VARIES_THREADS;
        return bound_access(verified, index, walk->error);
    case OP_STACK: fact->variance = VARIES_THREADS; return true;
    case OP_BARRIER:
    case OP_SHUFFLE:
    case OP_WMMA: fact->variance = VARIES_THREADS; return check_collective(walk, uop);
    case OP_BROADCAST:
        fact->variance = VARIES_BLOCKS, walk->broadcasts = true;
        return check_collective(walk, uop);
    default: return true;
    }
}

static bool check_whole(struct walk *walk) {
    struct verified *verified = walk->verified;
    if (walk->depth)
        return fail(walk->error, UOPD_INVALID, "the loop at uop %u has no end",
                    walk->loops[walk->depth].uop);
    if (verified->threads % walk->wave_threads)
        return fail(walk->error, UOPD_INVALID,
                    "a block of %u threads cannot %s: that takes a multiple of %u",
                    verified->threads,
                    verified->products ? "make a product"
                    : verified->stages ? "have a stage"
                                       : "shuffle or wmma",
                    walk->wave_threads);
    verified->declared_local_bytes = verified->local_bytes;
    if (walk->broadcasts && !take_local(walk, sizeof(uint64_t))) return false;
    if (verified->stages &&
        verified->stage_bytes + verified->local_bytes > PROGRAM_MAX_STAGED_BYTES)
        return fail(walk->error, UOPD_LIMIT,
                    "its stages and local memory take %u bytes, but the limit is %d",
                    verified->stage_bytes + verified->local_bytes, PROGRAM_MAX_STAGED_BYTES);
    uint32_t at_once = verified->meets ? verified->threads : MIN(verified->threads, WIDEST_SIMD);
    if ((walk->value_bytes + verified->private_bytes) * at_once > MAX_BLOCK_STATE)
        return fail(walk->error, UOPD_LIMIT, "a block's values take more than %d MiB",
                    MAX_BLOCK_STATE >> 20);
    for (unsigned axis = 0; axis < 3; axis++)
        verified->thread_extents[axis] = MAX(verified->thread_extents[axis], 1);
    for (uint32_t i = 0; i < verified->scalar_count; i++) /* they follow the buffers */
        verified->facts[verified->scalars[i]].slot = verified->buffer_count + i;
    verified->meets |= verified->pauses = walk->loops[0].has_polled;
    verified->effort = walk->loops[0].body;
    verified->effort.trips += walk->loops[0].loads;
    return true;
}

static bool allocate_tables(struct verified *verified, struct error *error) {
    const struct program *program = &verified->program;
    size_t buffers = 0, scalars = 0;
    for (uint32_t i = 0; i < program->count; i++) {
        buffers += program->uops[i].op == OP_BUFFER;
        scalars += program->uops[i].op == OP_SCALAR;
    }
    if (buffers + scalars > PROGRAM_MAX_ARGUMENTS)
        return fail(error, UOPD_LIMIT, "%zu buffers and scalars, but the limit is %d",
                    buffers + scalars, PROGRAM_MAX_ARGUMENTS);
    verified->facts = calloc(program->count + 1, sizeof *verified->facts);
    verified->buffers = calloc(buffers + 1, sizeof *verified->buffers);
    verified->scalars = calloc(scalars + 1, sizeof *verified->scalars);
    return (verified->facts && verified->buffers && verified->scalars) || fail_memory(error);
}

static uint32_t count_threads(const struct program *program) {
    int64_t threads = 1;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++)
        if (uop->op == OP_THREAD && uop->immediate[1] > 0)
            threads = MIN(threads * MIN(uop->immediate[1], INT32_MAX), PROGRAM_MAX_THREADS);
    return (uint32_t)threads;
}

bool verify(struct program *program, uint32_t local_limit, struct verified *verified,
            struct error *error) {
    *verified =
        (struct verified){.program = *program, .grid = {NO_UOP, NO_UOP, NO_UOP}, .threads = 1};
    *program = (struct program){0};
    struct walk walk = {.verified = verified,
                        .local_limit = local_limit,
                        .loops = {{.uop = NO_UOP, .rounds = 1}},
                        .wave_threads = 1,
                        .most_threads = MAX(count_threads(&verified->program), FEWEST_THREADS),
                        .error = error};
    bool ok = allocate_tables(verified, error);
    for (uint32_t i = 0; ok && i < verified->program.count; i++)
        ok = check_uop(&walk, i) ||
             fail_at(error, "uop %u (%s)", i, op_info[verified->program.uops[i].op].name);
    if (ok && check_whole(&walk)) return true;
    verified_free(verified);
    return false;
}

void verified_free(struct verified *verified) {
    program_free(&verified->program);
    free(verified->facts);
    free(verified->buffers);
    free(verified->scalars);
    *verified = (struct verified){0};
}

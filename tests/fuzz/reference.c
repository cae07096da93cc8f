/* Runs a program in the plainest way, and checks each value and access against what the verifier
 * claims of it. It shares only the arithmetic with the interpreter. */
#include <string.h>

#include "daemon/verify/verify.h"
#include "device/kernel/target_cpu.h"
#include "device/translate/values.h"
#include "tests/fuzz/trial.h"

#include "device/kernel/evaluate.h"

enum { MAX_STEPS = 1 << 17, MAX_TILED_STEPS = 1 << 22 };

/* Who last touched a byte, and in which stretch between barriers. Stretches count from 1. */
struct toucher {
    uint32_t stretch, thread;
};
struct shadow {
    struct toucher writer, reader;
};
#define SEVERAL UINT32_MAX /* threads */

struct memory {
    uint8_t *bytes; /* private memory has a copy for each thread */
    struct shadow *shadows;
    uint64_t size;
};

struct reference {
    struct trial *trial;
    const struct verified *verified;
    struct memory *memories; /* by uop */
    uint32_t *slots;         /* by uop: where its lanes start among a thread's values */
    uint64_t *all_values, *values;
    uint32_t block, thread, steps, most_steps;
    uint32_t stretch, first_stretch; /* the present one, and this block's first */
};

static uint64_t *value_at(const struct reference *reference, uint32_t uop) {
    return reference->values + reference->slots[uop];
}

static wide number_at(const struct reference *reference, uint32_t uop) {
    return value_as_number(reference->verified->program.uops[uop].dtype, *value_at(reference, uop));
}

/* Nothing orders two blocks, nor two threads between the same barriers. */
static bool is_unordered(const struct reference *reference, struct toucher other) {
    return (other.stretch && other.stretch < reference->first_stretch) ||
           (other.stretch == reference->stretch && other.thread != reference->thread);
}

static void touch(struct reference *reference, struct shadow *shadow, bool store, bool local) {
    struct toucher self = {reference->stretch, reference->thread};
    if (local && shadow->reader.stretch < reference->first_stretch) shadow->reader.stretch = 0;
    if (local && store && shadow->writer.stretch < reference->first_stretch)
        shadow->writer.stretch = 0;
    bool shared = is_unordered(reference, shadow->reader);
    reference->trial->unspecified |= is_unordered(reference, shadow->writer) || (store && shared);
    if (store)
        shadow->writer = self;
    else if (shared)
        shadow->reader.thread = SEVERAL;
    else
        shadow->reader = self;
}

static void show_bits(struct reference *reference, unsigned dtype, uint64_t value) {
    reference->trial->unspecified |= evaluate(OP_NE, DTYPE_BOOL, dtype, value, value, 0) != 0;
}

static void check_claims(const struct reference *reference, uint32_t index,
                         const struct access *access, struct span bytes) {
    const struct verified *verified = reference->verified;
    unsigned alignment = vector_alignment(access->dtype, access->lanes);
    REQUIRE(!verified->facts[index].aligned || bytes.start % alignment == 0,
            "uop %u is not aligned", index);
    if (verified->program.uops[access->memory].op != OP_BUFFER) return;
    const struct verified *claimants[] = {verified, &reference->trial->sent};
    for (unsigned i = 0; i < COUNT_OF(claimants); i++) {
        const struct parameter *buffer =
            &claimants[i]->buffers[verified->facts[access->memory].slot];
        struct span span =
            verified->program.uops[index].op == OP_STORE ? buffer->writes : buffer->reads;
        REQUIRE(bytes.start >= span.start && bytes.end <= span.end,
                "uop %u touches bytes that the planner does not know of", index);
    }
}

/* An emulated tile op checks its reads, but a device's own does not. */
static bool was_sent(const struct reference *reference, uint32_t index) {
    const struct program *sent = &reference->trial->sent.program;
    uint32_t origin = reference->verified->facts[index].origin;
    return origin < sent->count && reference->trial->sent.facts[origin].checked;
}

static void run_access(struct reference *reference, uint32_t index) {
    const struct program *program = &reference->verified->program;
    struct access access = access_of(program, &program->uops[index]);
    struct memory *memory = &reference->memories[access.memory];
    bool store = program->uops[index].op == OP_STORE;
    unsigned space = program->uops[access.memory].op, size = dtype_info[access.dtype].size;
    uint64_t *lanes = value_at(reference, store ? access.value : index);
    for (unsigned lane = 0; lane < access.lanes && !store; lane++)
        lanes[lane] = access.value == NO_UOP ? 0 : value_at(reference, access.value)[lane];
    if (access.gate != NO_UOP && !*value_at(reference, access.gate)) return;

    if (access.gate != NO_UOP) { /* whether or not the verifier had need of it */
        struct interval gated = bound_under_gate(reference->verified, access.index, access.gate);
        wide number = number_at(reference, access.index);
        REQUIRE(number >= gated.least && number <= gated.most, "uop %u: its gate misleads", index);
    }
    wide element = *value_at(reference, access.index) + (uint64_t)access.offset;
    if ((element + access.lanes) * size > memory->size) {
        REQUIRE(reference->verified->facts[index].checked && was_sent(reference, index),
                "uop %u is out of bounds", index);
        reference->trial->faults = true;
        return;
    }
    struct span bytes = {(uint64_t)element * size, ((uint64_t)element + access.lanes) * size};
    check_claims(reference, index, &access, bytes);
    for (uint64_t i = bytes.start; i < bytes.end && space != OP_PRIVATE; i++)
        touch(reference, &memory->shadows[i], store, space == OP_LOCAL);
    uint8_t *at = memory->bytes + bytes.start;
    if (space == OP_PRIVATE) at += reference->thread * memory->size;
    for (unsigned lane = 0; lane < access.lanes; lane++, at += size) {
        if (store) {
            show_bits(reference, access.dtype, lanes[lane]);
            memcpy(at, &lanes[lane], size);
        } else {
            memcpy(&lanes[lane], at, size);
            lanes[lane] = wrap(access.dtype, lanes[lane]);
        }
    }
}

static uint64_t coordinate(uint32_t number, const uint32_t extents[3], int64_t axis) {
    for (int64_t i = 0; i < axis; i++) number /= extents[i];
    return number % extents[axis];
}

/* The value of a uop that has one lane, and is no load. */
static uint64_t compute(struct reference *reference, uint32_t index) {
    const struct verified *verified = reference->verified;
    const struct trial *trial = reference->trial;
    const struct uop *uop = &verified->program.uops[index];
    const uint32_t *sources = uop_sources(&verified->program, uop);
    uint32_t grid[] = {trial->grid.x, trial->grid.y, UINT32_MAX};
    switch (uop->op) {
    case OP_SCALAR:
        return (uint64_t)trial->scalars[verified->facts[index].slot - verified->buffer_count];
    case OP_BLOCK: return coordinate(reference->block, grid, uop->immediate[0]);
    case OP_THREAD:
        return coordinate(reference->thread, verified->thread_extents, uop->immediate[0]);
    case OP_LANE: return value_at(reference, sources[0])[uop->immediate[0]];
    default: REQUIRE(op_info[uop->op].form >= FORM_NUMBER, "uop %u is unknown here", index);
    }
    uint64_t in[3] = {0};
    unsigned from = verified->program.uops[sources[0]].dtype;
    for (unsigned i = 0; i < uop->source_count; i++) in[i] = *value_at(reference, sources[i]);
    if (uop->op == OP_BITCAST) show_bits(reference, from, in[0]);
    return evaluate(uop->op, uop->dtype, from, in[0], in[1], in[2]);
}

static void check_value(const struct reference *reference, uint32_t index) {
    const struct uop *uop = &reference->verified->program.uops[index];
    const struct fact *fact = &reference->verified->facts[index];
    if (dtype_is_float(uop->dtype) || uop->dtype == DTYPE_VOID) return;
    for (unsigned lane = 0; lane < uop->lanes; lane++) {
        uint64_t value = value_at(reference, index)[lane];
        wide number = value_as_number(uop->dtype, value);
        REQUIRE(number >= fact->least && number <= fact->most,
                "uop %u is %ld, outside its interval", index, (int64_t)value);
        REQUIRE(!value || __builtin_ctzll(value) >= fact->zeros,
                "uop %u is %ld, with fewer than %u zeros", index, (int64_t)value, fact->zeros);
    }
}

/* Returns the uop to run next. */
static uint32_t run_uop(struct reference *reference, uint32_t index) {
    const struct verified *verified = reference->verified;
    const struct uop *uop = &verified->program.uops[index];
    const uint32_t *sources = uop_sources(&verified->program, uop);
    uint64_t *value = value_at(reference, index);
    if (op_info[uop->op].form == FORM_MEMORY || uop->op == OP_LOOP) return index + 1;
    switch (uop->op) {
    case OP_CONST: break;
    case OP_RANGE:
        if (number_at(reference, sources[0]) <= 0) return verified->facts[index].end + 1;
        *value = 0;
        break;
    case OP_END:
        if (uop->source_count == 2)
            return (*value_at(reference, sources[1]) ? *sources : index) + 1;
        uint32_t count = *uop_sources(&verified->program, &verified->program.uops[*sources]);
        if (++*value_at(reference, *sources) == *value_at(reference, count)) return index + 1;
        index = *sources;
        break;
    case OP_LOAD:
    case OP_STORE: run_access(reference, index); break;
    case OP_STACK:
        for (unsigned i = 0; i < uop->lanes; i++) value[i] = *value_at(reference, sources[i]);
        break;
    default: *value = compute(reference, index);
    }
    check_value(reference, index);
    return index + 1;
}

/* Runs every thread from `start` to the next meeting or the end, and returns where that is. */
static uint32_t run_stretch(struct reference *reference, uint32_t start) {
    const struct program *program = &reference->verified->program;
    uint32_t stop = start;
    reference->stretch++;
    for (uint32_t thread = 0; thread < reference->verified->threads; thread++) {
        reference->thread = thread;
        reference->values = reference->all_values + thread * reference->slots[program->count];
        uint32_t at = start;
        for (; at < program->count && !uop_is_meeting(&program->uops[at]);
             at = run_uop(reference, at))
            if (++reference->steps > reference->most_steps) return program->count;
        REQUIRE(thread == 0 || at == stop, "threads stop at uops %u and %u", stop, at);
        stop = at;
        if (at < program->count && program->uops[at].op == OP_BROADCAST) {
            uint32_t value = *uop_sources(program, &program->uops[at]);
            *value_at(reference, at) = reference->all_values[reference->slots[thread ? at : value]];
            check_value(reference, at);
        }
    }
    return stop;
}

static void run_blocks(struct reference *reference) {
    const struct verified *verified = reference->verified;
    const struct program *program = &verified->program;
    for (uint32_t barriers = 0; reference->block < reference->trial->grid.blocks;
         reference->block++) {
        for (uint32_t i = 0; i < program->count; i++)
            if (program->uops[i].op == OP_PRIVATE)
                memset(reference->memories[i].bytes, 0,
                       reference->memories[i].size * verified->threads);
        reference->first_stretch = reference->stretch + 1;
        for (uint32_t at = 0; at <= program->count;) at = run_stretch(reference, at) + 1;
        if (reference->steps > reference->most_steps) return;
        uint32_t met = reference->stretch - reference->first_stretch;
        REQUIRE(verified->solitary || !reference->block || met == barriers,
                "blocks that may share a workgroup meet %u and %u times", barriers, met);
        barriers = met;
    }
}

static void declare_memory(struct reference *reference, uint32_t index) {
    const struct verified *verified = reference->verified;
    const struct uop *uop = &verified->program.uops[index];
    struct memory *memory = &reference->memories[index];
    memory->size = (uint64_t)uop->immediate[0] * dtype_info[uop->dtype].size;
    memory->bytes = calloc(uop->op == OP_PRIVATE ? verified->threads : 1, memory->size);
    memory->shadows = calloc(memory->size, sizeof *memory->shadows);
    if (uop->op != OP_BUFFER) return;
    reference->trial->expected[verified->facts[index].slot] = memory->bytes;
    trial_fill(reference->trial, verified->facts[index].slot, memory->bytes);
}

bool trial_run_reference(struct trial *trial) {
    const struct program *program = &trial->verified->program;
    uint32_t threads = trial->verified->threads;
    uint32_t most_steps = has_tile_ops(&trial->sent) ? MAX_TILED_STEPS : MAX_STEPS;
    if ((uint64_t)program->count * threads > most_steps) return false;
    struct reference reference = {.trial = trial,
                                  .most_steps = most_steps,
                                  .verified = trial->verified,
                                  .memories = calloc(program->count, sizeof(struct memory)),
                                  .slots = calloc(program->count + 1, sizeof(uint32_t))};
    for (uint32_t i = 0; i < program->count; i++)
        reference.slots[i + 1] = reference.slots[i] + program->uops[i].lanes;
    size_t width = reference.slots[program->count];
    reference.all_values = calloc(width * threads, sizeof(uint64_t));
    for (uint32_t i = 0; i < program->count; i++) {
        if (op_info[program->uops[i].op].form == FORM_MEMORY) declare_memory(&reference, i);
        /* A constant outlives the loop that it stands in, even one that never runs. */
        for (uint32_t thread = 0; thread < threads && program->uops[i].op == OP_CONST; thread++)
            reference.all_values[thread * width + reference.slots[i]] =
                value_of_const(&program->uops[i]);
    }
    run_blocks(&reference);
    for (uint32_t i = 0; i < program->count; i++) {
        if (program->uops[i].op != OP_BUFFER) free(reference.memories[i].bytes);
        free(reference.memories[i].shadows);
    }
    free(reference.memories);
    free(reference.slots);
    free(reference.all_values);
    return reference.steps <= most_steps;
}

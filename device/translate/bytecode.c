/* Vectors are taken apart, each value gets a virtual register, and a scan over the instructions
 * then maps those to real ones. Real registers are laid out as: the matrices of a wmma, private
 * memory, one that takes unwanted results, the cursor, and the values. */
#include "device/translate/bytecode.h"

#include <stdlib.h>

#include "device/kernel/abi.h"
#include "device/translate/values.h"

#define OPERAND_VIRTUAL 0x40000000U /* the rest is the instruction that defines it */

struct translation {
    const struct verified *verified;
    struct bytes instructions, constants;
    struct bytes lanes;   /* operands, of each lane of each uop */
    uint32_t *first_lane; /* by uop; for an open loop's uop too, as its counter */
    uint32_t private_start, discard;
    uint32_t zero, one;
};

static uint32_t count_of(const struct translation *translation) {
    return (uint32_t)(translation->instructions.size / sizeof(struct instruction));
}

static uint32_t add_constant(struct translation *translation, uint64_t value) {
    bytes_append(&translation->constants, &value, sizeof value);
    return OPERAND_CONSTANT | (uint32_t)(translation->constants.size / sizeof value - 1);
}

static uint32_t operand_of(const struct translation *translation, uint32_t uop, unsigned lane) {
    if (translation->lanes.failed) return translation->discard;
    return ((const uint32_t *)translation->lanes.data)[translation->first_lane[uop] + lane];
}

static void add_lane(struct translation *translation, uint32_t operand) {
    bytes_append(&translation->lanes, &operand, sizeof operand);
}

static void add_instruction(struct translation *translation, struct instruction instruction) {
    bytes_append(&translation->instructions, &instruction, sizeof instruction);
}

/* Adds an instruction whose result is the current uop's next lane. */
static void add_value(struct translation *translation, struct instruction instruction) {
    instruction.out = OPERAND_VIRTUAL | count_of(translation);
    add_lane(translation, instruction.out);
    add_instruction(translation, instruction);
}

static void translate_access(struct translation *translation, const struct uop *uop,
                             struct instruction instruction) {
    const struct verified *verified = translation->verified;
    struct access access = access_of(&verified->program, uop);
    unsigned space = verified->program.uops[access.memory].op;
    instruction.dtype = (uint8_t)access.dtype;
    instruction.flags = space == OP_LOCAL ? ACCESS_LOCAL : space == OP_PRIVATE ? ACCESS_PRIVATE : 0;
    instruction.base = verified->facts[access.memory].slot;
    if (space == OP_PRIVATE) instruction.base += translation->private_start;
    instruction.offset = (uint64_t)access.offset;
    instruction.limit = access.limit;
    instruction.a = operand_of(translation, access.index, 0);
    instruction.c =
        access.gate == NO_UOP ? translation->one : operand_of(translation, access.gate, 0);
    for (; instruction.lane < access.lanes; instruction.lane++) {
        instruction.b = access.value == NO_UOP
                            ? translation->zero
                            : operand_of(translation, access.value, instruction.lane);
        (uop->op == OP_LOAD ? add_value : add_instruction)(translation, instruction);
    }
}

static void translate_wmma(struct translation *translation, const struct uop *uop,
                           struct instruction instruction) {
    static const uint32_t starts[] = {WMMA_A, WMMA_B, WMMA_C};
    const struct program *program = &translation->verified->program;
    struct instruction move = instruction;
    move.op = OP_WHERE, move.a = translation->one;
    for (unsigned i = 0; i < COUNT_OF(starts); i++) {
        uint32_t source = uop_sources(program, uop)[i];
        for (unsigned lane = 0; lane < program->uops[source].lanes; lane++) {
            move.out = starts[i] + lane, move.b = operand_of(translation, source, lane);
            add_instruction(translation, move);
        }
    }
    instruction.base = (uint32_t)uop->immediate[0];
    add_instruction(translation, instruction);
    for (move.b = WMMA_C; move.b < (unsigned)WMMA_C + uop->lanes; move.b++)
        add_value(translation, move);
}

static void translate_broadcast(struct translation *translation, uint32_t value,
                                struct instruction instruction) {
    struct instruction barrier = instruction, send = instruction;
    barrier.op = OP_BARRIER;
    send.base = instruction.base = translation->verified->declared_local_bytes;
    send.a = operand_of(translation, value, 0), send.c = translation->one;
    instruction.c = translation->zero;
    add_instruction(translation, barrier);
    add_instruction(translation, send);
    add_instruction(translation, barrier);
    add_value(translation, instruction);
}

static void translate_end(struct translation *translation, const struct uop *uop,
                          struct instruction instruction) {
    const struct program *program = &translation->verified->program;
    const uint32_t *sources = uop_sources(program, uop);
    const struct fact *loop = &translation->verified->facts[sources[0]];
    if (loop->polled && loop->meets) { /* the vote on a pause */
        struct instruction vote = instruction;
        vote.op = OP_BARRIER;
        add_instruction(translation, vote);
    }
    if (translation->instructions.failed || translation->lanes.failed) return;
    instruction.out = instruction.a = operand_of(translation, sources[0], 0);
    uint32_t start = instruction.a ^ OPERAND_VIRTUAL;
    struct instruction *opener = (struct instruction *)translation->instructions.data + start;
    instruction.dtype = opener->dtype;
    instruction.flags = opener->flags =
        (uint8_t)((loop->polled ? LOOP_POLLED : 0) | (loop->meets ? LOOP_MEETS : 0));
    instruction.b = uop->source_count == 2 ? operand_of(translation, sources[1], 0) : opener->a;
    instruction.base = start + 1;
    instruction.limit = loop->round_ops * 16UL; /* an interpreted op takes that much longer */
    opener->base = count_of(translation) + 1;
    add_instruction(translation, instruction);
}

static void translate_uop(struct translation *translation, uint32_t index) {
    const struct verified *verified = translation->verified;
    const struct uop *uop = &verified->program.uops[index];
    const uint32_t *sources = uop_sources(&verified->program, uop);
    uint32_t discard = translation->discard;
    struct instruction instruction = {.op = uop->op,
                                      .dtype = uop->dtype,
                                      .out = discard,
                                      .a = discard,
                                      .b = discard,
                                      .c = discard,
                                      .uop = index};
    if (uop->source_count) instruction.source_dtype = verified->program.uops[sources[0]].dtype;
    translation->first_lane[index] = (uint32_t)(translation->lanes.size / sizeof(uint32_t));
    if (op_info[uop->op].form == FORM_MEMORY) return;
    switch (uop->op) {
    case OP_CONST: add_lane(translation, add_constant(translation, value_of_const(uop))); return;
    case OP_LANE:
        add_lane(translation, operand_of(translation, sources[0], (unsigned)uop->immediate[0]));
        return;
    case OP_STACK:
        for (unsigned i = 0; i < uop->lanes; i++)
            add_lane(translation, operand_of(translation, sources[i], 0));
        return;
    case OP_LOAD:
    case OP_STORE: translate_access(translation, uop, instruction); return;
    case OP_WMMA: translate_wmma(translation, uop, instruction); return;
    case OP_BROADCAST: translate_broadcast(translation, sources[0], instruction); return;
    case OP_END: translate_end(translation, uop, instruction); return;
    case OP_BARRIER: add_instruction(translation, instruction); return;
    case OP_LOOP: instruction.op = OP_RANGE, instruction.a = translation->one; break;
    case OP_SCALAR: instruction.base = verified->facts[index].slot; break;
    case OP_THREAD:
        instruction.offset = 1, instruction.limit = (uint64_t)uop->immediate[1];
        for (int64_t axis = 0; axis < uop->immediate[0]; axis++)
            instruction.offset *= verified->thread_extents[axis];
        break;
    default: instruction.base = (uint32_t)uop->immediate[0]; /* a block's axis, a shuffle's mask */
    }
    uint32_t *operands[] = {&instruction.a, &instruction.b, &instruction.c};
    for (unsigned i = 0; i < COUNT_OF(operands) && i < uop->source_count; i++)
        *operands[i] = operand_of(translation, sources[i], 0);
    add_value(translation, instruction);
}

/* By instruction, for the value that it defines. */
struct lifetime {
    uint32_t last_use, real;
    uint32_t first_dying, next_dying; /* lists of the values last used at each, numbered from 1 */
};

/* A value made outside a loop and used inside it lives to the loop's end. */
static void find_lifetimes(const struct instruction *code, uint32_t count, struct lifetime *lives) {
    uint32_t loops[PROGRAM_MAX_DEPTH] = {0}, depth = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t operands[] = {code[i].a, code[i].b, code[i].c};
        lives[i].last_use = i;
        for (unsigned j = 0; j < COUNT_OF(operands); j++) {
            if (!(operands[j] & OPERAND_VIRTUAL)) continue;
            uint32_t value = operands[j] ^ OPERAND_VIRTUAL, outer = 0;
            while (outer < depth && loops[outer] <= value) outer++;
            uint32_t use = outer < depth ? code[loops[outer]].base - 1 : i;
            lives[value].last_use = MAX(lives[value].last_use, use);
        }
        if (code[i].op == OP_RANGE) loops[depth++] = i;
        if (code[i].op == OP_END) depth--;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (code[i].out != (OPERAND_VIRTUAL | i)) continue;
        lives[i].next_dying = lives[lives[i].last_use].first_dying;
        lives[lives[i].last_use].first_dying = i + 1;
    }
}

/* Returns how many registers are used in all, or 0 if memory ran out. */
static uint32_t assign_registers(struct instruction *code, uint32_t count, uint32_t used) {
    struct lifetime *lives = calloc(count + 1, sizeof *lives);
    uint32_t *spare = calloc(count + 1, sizeof *spare), spare_count = 0;
    if (lives && spare)
        find_lifetimes(code, count, lives);
    else
        count = used = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (code[i].out == (OPERAND_VIRTUAL | i))
            lives[i].real = spare_count ? spare[--spare_count] : used++;
        uint32_t *operands[] = {&code[i].out, &code[i].a, &code[i].b, &code[i].c};
        for (unsigned j = 0; j < COUNT_OF(operands); j++)
            if (*operands[j] & OPERAND_VIRTUAL)
                *operands[j] = lives[*operands[j] ^ OPERAND_VIRTUAL].real;
        for (uint32_t dying = lives[i].first_dying; dying; dying = lives[dying - 1].next_dying)
            spare[spare_count++] = lives[dying - 1].real;
    }
    free(lives);
    free(spare);
    return used;
}

static bool finish(struct translation *translation, const struct target *target, struct bytes *out,
                   struct error *error) {
    const struct verified *verified = translation->verified;
    if (translation->instructions.failed || translation->constants.failed ||
        translation->lanes.failed)
        return fail_memory(error);
    struct bytecode header = {
        .instructions = count_of(translation),
        .cursor = translation->discard + 1,
        .threads = verified->threads,
        .groups = target_groups(target, verified, target->threads),
        .local_bytes = verified->local_bytes,
        .meets = verified->meets,
    };
    header.registers = assign_registers((struct instruction *)translation->instructions.data,
                                        header.instructions, header.cursor + 1);
    if (!header.registers) return fail_memory(error);
    /* A pause would otherwise save what another program left in them. */
    header.zeroed_registers = verified->pauses ? header.registers : header.cursor + 1;
    uint64_t copies = target_is_cpu(target) && verified->meets ? verified->threads : 1;
    if (header.registers * copies > target->registers)
        return fail(error, UOPD_LIMIT, "it needs %lu registers, and the interpreter has %u",
                    header.registers * copies, target->registers);
    bytes_append(out, &header, sizeof header);
    bytes_append(out, translation->instructions.data, translation->instructions.size);
    bytes_append(out, translation->constants.data, translation->constants.size);
    return !out->failed || fail_memory(error);
}

/* In the interpreter, threads that leave a loop early run ahead of their wave until a barrier. A
 * shuffle or wmma that they met on the way would lack the others, or those that have paused. */
static bool splits_waves(const struct verified *verified) {
    bool split = false;
    for (uint32_t i = 0; i < verified->program.count; i++) {
        unsigned op = verified->program.uops[i].op;
        const struct fact *fact = &verified->facts[i];
        if (op == OP_BARRIER && fact->loop == NO_UOP) split = false;
        split |= (op == OP_RANGE || op == OP_LOOP) &&
                 (!is_block_uniform(fact) || (fact->polled && !fact->meets));
        bool repeats_wave_op = fact->loop != NO_UOP && verified->facts[fact->loop].waves;
        if (split && (op == OP_SHUFFLE || op == OP_WMMA || repeats_wave_op)) return true;
    }
    return false;
}

bool bytecode_translate(const struct target *target, const struct verified *verified,
                        struct bytes *out, struct error *error) {
    const struct program *program = &verified->program;
    if (verified->stages) return fail(error, UOPD_LIMIT, "the device's own tile ops are compiled");
    if (splits_waves(verified))
        return fail(error, UOPD_LIMIT, "a shuffle or wmma follows a loop that threads leave apart");
    struct translation translation = {.verified = verified};
    translation.first_lane = calloc(program->count + 1, sizeof *translation.first_lane);
    if (!translation.first_lane) return fail_memory(error);
    for (uint32_t i = 0; i < program->count; i++)
        if (program->uops[i].op == OP_WMMA) translation.private_start = WMMA_REGISTERS;
    translation.discard = translation.private_start + verified->private_elements;
    translation.zero = add_constant(&translation, 0);
    translation.one = add_constant(&translation, 1);
    for (uint32_t i = 0; i < program->count; i++) translate_uop(&translation, i);
    bool ok = finish(&translation, target, out, error);
    bytes_free(&translation.instructions);
    bytes_free(&translation.constants);
    bytes_free(&translation.lanes);
    free(translation.first_lane);
    return ok;
}

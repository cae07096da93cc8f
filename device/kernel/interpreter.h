/* The interpreter: runs bytecode, so that a new program need not wait for a compiler.
 * It checks every access, proved or not. */
#ifndef UOPD_INTERPRETER_H
#define UOPD_INTERPRETER_H

#include "device/kernel/block.h"
#include "device/kernel/evaluate.h"

/* What the threads that one hardware thread plays have in common. */
struct machine {
    const LOCAL struct item *item;
    const GLOBAL struct instruction *instructions;
    const GLOBAL u64 *constants;
    LOCAL u8 *local;
    LOCAL struct pause *pause;
    u32 count, block, fuel, fault;
    flag active; /* it has a block in this round */
    flag tired;  /* it wants a pause */
};

#define ARRIVED (1U << 31) /* with a thread's next instruction: it is at a barrier, or the end */

DEVICE u64 operand(const struct machine *machine, const u64 *registers, u32 index) {
    return index & OPERAND_CONSTANT ? machine->constants[index ^ OPERAND_CONSTANT]
                                    : registers[index];
}

#define MEMORY_ACCESS(name, SPACE)                                                                 \
    DEVICE u64 name(SPACE u8 *memory, u64 index, u32 size, flag store, u64 value) {                \
        switch (size) {                                                                            \
        case 0: return store ? memory[index] = (u8)value : memory[index];                          \
        case 1: return ACCESS_AS(SPACE u16, u16);                                                  \
        case 2: return ACCESS_AS(SPACE u32, u32);                                                  \
        default: return ACCESS_AS(SPACE u64, u64);                                                 \
        }                                                                                          \
    }
#define ACCESS_AS(element, type)                                                                   \
    (store ? ((element *)memory)[index] = (type)value : ((element *)memory)[index])
MEMORY_ACCESS(access_global, GLOBAL)
MEMORY_ACCESS(access_local, LOCAL)

/* Stores `value`, or loads; a load that is left out gives `value`. */
DEVICE u64 access_memory(struct machine *machine, u64 *registers, const struct instruction *access,
                         u64 index, u64 value) {
    flag store = access->op == OP_STORE;
    u32 size = size_log2(access->dtype);
    index += access->offset;
    if (index >= access->limit) {
        machine->fault = access->uop + 1;
        return value;
    }
    index += access->lane;
    if (access->flags & ACCESS_PRIVATE)
        return store ? registers[access->base + index] = value : registers[access->base + index];
    if (access->flags & ACCESS_LOCAL)
        return wrap(access->dtype,
                    access_local(machine->local + access->base, index, size, store, value));
    GLOBAL u8 *buffer = global_at(u8, argument(machine->item, access->base));
    if ((u64)buffer & ((1U << size) - 1)) /* only loads may be misaligned */
        return wrap(access->dtype, load_bytes(buffer + (index << size), 1U << size));
    return wrap(access->dtype, access_global(buffer, index, size, store, value));
}

#ifndef TARGET_CPU
DEVICE void pack_fragment(u32 *words, const u64 *registers, u32 dtype) {
    u32 size = size_log2(dtype);
    for (u32 word = 0; word < 8; word++) {
        words[word] = 0;
        for (u32 part = 0, lane = word << 2 >> size; part < 4U >> size && lane < 16; part++, lane++)
            words[word] |= (u32)registers[lane] << (part * 8 << size);
    }
}

DEVICE_CALL void multiply_matrices(u64 *registers, u32 layout, u32 in, u32 out) {
    u32 a[8], b[8], c[8], size = size_log2(out);
    pack_fragment(a, registers + WMMA_A, in);
    pack_fragment(b, registers + WMMA_B, in);
    pack_fragment(c, registers + WMMA_C, out);
#define MULTIPLY_FORM(LAYOUT, IN, OUT)                                                             \
    if (layout == LAYOUT_##LAYOUT && in == DTYPE_##IN && out == DTYPE_##OUT)                       \
        wmma_##LAYOUT##_##IN##_##OUT(a, b, c);
    MATRIX_FORMS(MULTIPLY_FORM)
    for (u32 lane = 0; lane < 8; lane++)
        registers[WMMA_C + lane] = wrap(out, c[lane << size >> 2] >> (lane * 8 << size) % 32);
}
#endif

/* Whether a thread must leave off at the end of a loop that it is to go round again. In one that
 * the workgroup goes round together, it does so at the next barrier. */
DEVICE flag leaves_off(struct machine *machine, const struct instruction *end) {
    if (!(end->flags & LOOP_POLLED)) return 0;
    machine->tired |= must_pause(machine->pause, &machine->fuel, (u32)end->limit);
    return machine->tired && !(end->flags & LOOP_MEETS);
}

/* Runs one thread from instruction `next`, and returns where to go on. */
DEVICE u32 run_thread(struct machine *machine, u64 *registers, u32 thread, u32 next) {
    while (next < machine->count) {
        const GLOBAL struct cell *cells =
            (const GLOBAL struct cell *)&machine->instructions[next++];
        struct cell fetched[] = {{cells[0].low, cells[0].high},
                                 {cells[1].low, cells[1].high},
                                 {cells[2].low, cells[2].high}};
        struct instruction at;
        copy_bits(&at, fetched, sizeof at);
        u64 a = operand(machine, registers, at.a), b = operand(machine, registers, at.b);
        u64 c = operand(machine, registers, at.c), result = 0;
        switch (at.op) {
        case OP_BARRIER: return next | ARRIVED;
        case OP_SCALAR: result = argument(machine->item, at.base); break;
        case OP_THREAD: result = thread / (u32)at.offset % (u32)at.limit; break;
        case OP_BLOCK:
            result =
                block_index(machine->block, at.base, machine->item->grid_x, machine->item->grid_y);
            break;
        case OP_RANGE: /* a: the count */
            if (!a || (is_signed(at.dtype) && (i64)a < 0)) next = at.base;
            if (!machine->active && !(at.flags & LOOP_MEETS)) next = at.base;
            break;
        case OP_END: /* a: the counter; b: the count, or for an open loop whether to go on */
            result = registers[at.out] = a + 1;
            if (at.dtype == DTYPE_VOID ? !b : result == b) break;
            next = at.base;
            if (leaves_off(machine, &at)) return next;
            break;
        case OP_LOAD: /* a: the index; b: the value, or what to give otherwise; c: the gate */
        case OP_STORE:
            result = c && machine->active ? access_memory(machine, registers, &at, a, b) : b;
            break;
        case OP_BROADCAST: /* a: the value; c: whether to send it, or else to receive */
            result = access_local(machine->local + at.base, 0, size_log2(DTYPE_U64),
                                  c && thread == 0 && machine->active, a);
            break;
#ifndef TARGET_CPU
        case OP_SHUFFLE: result = shuffle_wide(a, at.base); break;
        case OP_WMMA: multiply_matrices(registers, at.base, at.source_dtype, at.dtype); break;
#endif
        default: result = evaluate(at.op, at.dtype, at.source_dtype, a, b, c);
        }
        registers[at.out] = result;
    }
    return next | ARRIVED;
}

/* Returns false if the blocks pause. */
DEVICE flag run_block(struct machine *machine, const GLOBAL struct bytecode *code, u64 *file,
                      flag fresh) {
    u32 threads = code->threads, each = code->meets ? code->registers : 0;
    for (u32 next = 0; next < machine->count; fresh = 0) {
        EACH_THREAD (threads, 1) {
            u64 *registers = file + (u64)COPY * each, *cursor = registers + code->cursor;
            for (u32 i = 0; fresh && i < code->zeroed_registers; i++) registers[i] = 0;
            if (!(*cursor & ARRIVED))
                *cursor = run_thread(machine, registers, thread, (u32)*cursor);
        }
        if (!code->meets) break;
        if (any_thread(machine->tired)) return 0;
        EACH_THREAD (threads, 1) next = (u32)(file[(u64)COPY * each + code->cursor] ^= ARRIVED);
    }
    return 1;
}

DEVICE void keep_machine(const struct machine *machine, const GLOBAL struct bytecode *code,
                         LOCAL u8 *local, u64 *file, flag saving) {
    u32 bytes = code->groups * code->local_bytes, pitch = WORKGROUP_THREADS * COPIES(code->threads);
    keep_local(machine->pause, local, bytes, saving);
    EACH_THREAD (code->threads, 1) {
        GLOBAL u64 *words = global_at(u64, machine->pause->memory + bytes) + thread_index() + COPY;
        for (u32 i = 0; i < code->registers; i++)
            KEEP(u64, file[(u64)COPY * code->registers + i], i);
    }
}

DEVICE_CALL u32 interpret(PROGRAM_PARAMETERS) {
#ifdef TARGET_CPU
    u64 *file = register_file();
#else
    u64 file[GPU_REGISTERS];
#endif
    const GLOBAL struct bytecode *code = global_at(const struct bytecode, item->code);
    u32 group = thread_index() / code->threads, groups = code->groups;
    struct machine machine = {0};
    machine.item = item;
    machine.count = code->instructions;
    machine.instructions = (const GLOBAL struct instruction *)(code + 1);
    machine.constants = (const GLOBAL u64 *)(machine.instructions + machine.count);
    machine.pause = pause;
    flag resumes = (item->flags & ITEM_PAUSES) && pause->resumes;
    if (resumes)
        keep_machine(&machine, code, local, file, 0);
    else if (code->local_bytes)
        clear_local(local, groups * code->local_bytes, WORKGROUP_THREADS);
    for (u32 round = first; round < end; round += groups, resumes = 0) {
        machine.active = group < groups && round + group < end;
        machine.block = machine.active ? round + group : round;
        machine.local = local + (u64)(machine.active ? group : 0) * code->local_bytes;
        if (!(machine.active || code->meets) || run_block(&machine, code, file, !resumes)) continue;
        keep_machine(&machine, code, local, file, 1);
        if (thread_index() == 0) pause->paused = round + 1;
        break;
    }
    return machine.fault;
}

#endif

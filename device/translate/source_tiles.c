/* The source of stages, copies and wgmmas. kernel/stage_hopper.h has what it calls.
 *
 * Copies or wgmmas with only arithmetic between them make a *run*, which is written where its last
 * op stands. A run's copies share one count of the waves, and its wgmmas one wait. */
#include "device/translate/writer.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)
#define NAME(index) name_of(writer, index).text

enum { LONGEST_RUN = 16, WIDEST_GAP = 64 }; /* in its ops, and in uops between two of those */

struct run {
    uint32_t uops[LONGEST_RUN];
    unsigned count;
};

static bool is_constant(const struct program *program, uint32_t index) {
    return program->uops[index].op == OP_CONST;
}

/* Whether two copies take place together, and surely fill different slots. */
static bool go_together(const struct program *program, uint32_t first, uint32_t second) {
    struct tile_copy a = copy_of(program, &program->uops[first]);
    struct tile_copy b = copy_of(program, &program->uops[second]);
    bool apart = is_constant(program, a.slot) && is_constant(program, b.slot) &&
                 program->uops[a.slot].immediate[0] != program->uops[b.slot].immediate[0];
    return a.gate == b.gate && (a.stage.uop != b.stage.uop || apart);
}

/* Adds the next op of the run's kind, if it may join. */
static bool extend(const struct program *program, struct run *run) {
    uint32_t last = run->uops[run->count - 1], next = last + 1;
    unsigned op = program->uops[last].op;
    for (; next < MIN(program->count, last + WIDEST_GAP); next++) {
        const struct uop *uop = &program->uops[next];
        if (op_info[uop->op].form < FORM_NUMBER && uop->op != OP_TILE && uop->op != OP_CONST) break;
    }
    if (next == program->count || program->uops[next].op != op || run->count == LONGEST_RUN)
        return false;
    for (unsigned i = 0; op == OP_COPY && i < run->count; i++)
        if (!go_together(program, run->uops[i], next)) return false;
    run->uops[run->count++] = next;
    return true;
}

/* The slots that a wgmma might read before any copy to them, as a mask. */
static unsigned blank_slots(const struct program *program, struct stage stage) {
    unsigned blank = (1U << stage.slots) - 1;
    for (uint32_t i = stage.uop; i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        if (uop->op == OP_WGMMA || uop->op == OP_RANGE || uop->op == OP_LOOP) break;
        if (uop->op != OP_COPY) continue;
        struct tile_copy copy = copy_of(program, uop);
        if (copy.stage.uop == stage.uop && copy.gate == NO_UOP && is_constant(program, copy.slot))
            blank &= ~(1U << program->uops[copy.slot].immediate[0]);
    }
    return blank;
}

/* Stages that follow one another are opened side by side, and share the barrier after that. */
static void write_stage(const struct writer *writer, struct stage stage) {
    const struct program *program = &writer->verified->program;
    const struct fact *fact = &writer->verified->facts[stage.uop];
    struct matrix matrix = stage.matrix;
    unsigned bits = 8 * dtype_info[matrix.dtype].size;
    uint32_t offset = 0, next = stage.uop + 1;
    for (uint32_t i = 0; i < stage.uop; i++)
        if (program->uops[i].op == OP_STAGE) offset += stage_bytes(stage_of(program, i));
    PRINT("auto v%u = staging.open<%u, %u, %ld, %ld>(", stage.uop, fact->slot, offset, stage.rows,
          stage.columns);
    PRINT("matrix<u%u, %ld, %ld, %d>{(const u%u *)%s + %s, (u32)%s, (u32)%s}, stop ? 0 : %u);\n",
          bits, matrix.stride, matrix.k_stride, fact->aligned && !writer->options->misaligned, bits,
          NAME(matrix.buffer), NAME(matrix.start), NAME(matrix.length), NAME(matrix.depth),
          blank_slots(program, stage));
    while (next < program->count && !uop_is_meeting(&program->uops[next])) next++;
    if (next == program->count || program->uops[next].op != OP_STAGE) PRINT("staging.settle();\n");
}

static void write_copies(const struct writer *writer, const struct run *run) {
    const struct program *program = &writer->verified->program;
    for (unsigned i = 0; i < run->count; i++) {
        struct tile_copy copy = copy_of(program, &program->uops[run->uops[i]]);
        if (!i && copy.gate != NO_UOP) PRINT("if (%s) ", NAME(copy.gate));
        PRINT("%sinto(v%u, %s, %s, %s, %s)", i ? ", " : "staging.copy(", copy.stage.uop,
              NAME(copy.slot), NAME(copy.shift), NAME(copy.row), NAME(copy.column));
    }
    PRINT(");\n");
}

/* Declares fN for each of a run's factors, once. `factors` has its uop and those before it. */
static void write_factor(const struct writer *writer, const uint32_t *factors, unsigned number) {
    const struct program *program = &writer->verified->program;
    uint32_t index = factors[number];
    for (unsigned i = 0; i < number; i++)
        if (factors[i] == index) return;
    if (program->uops[index].op == OP_PRIVATE) {
        PRINT("fragments<%ld> f%u(%s);\n",
              program->uops[index].immediate[0] * dtype_info[program->uops[index].dtype].size / 4,
              index, NAME(index));
        return;
    }
    struct tile tile = tile_of(program, index);
    bool waits = true;
    for (unsigned i = 0; i < number; i++) {
        if (program->uops[factors[i]].op != OP_TILE) continue;
        struct tile other = tile_of(program, factors[i]);
        waits &= other.stage.uop != tile.stage.uop || other.slot != tile.slot;
    }
    PRINT("auto f%u = staging.tile<%d, %d>(v%u, %s, %s, %s);\n", index, tile.transposed, waits,
          tile.stage.uop, NAME(tile.slot), NAME(tile.row), NAME(tile.column));
}

/* The instruction names each of its registers, which no template can do. */
static void write_slice(const struct writer *writer, struct wgmma wgmma, int64_t slice) {
    const struct program *program = &writer->verified->program;
    const char *dtype = wgmma.dtype == DTYPE_F32 ? "tf32" : dtype_info[wgmma.dtype].name;
    int64_t sums = wgmma.columns / 2;
    bool adds = wgmma.adds || slice;
    PRINT("asm volatile(\"wgmma.mma_async.sync.aligned.m64n%ldk%ld.f32.%s.%s {", wgmma.columns,
          slice_depth(wgmma.dtype), dtype, dtype);
    for (int64_t i = 0; i < sums; i++) PRINT("%s%%%ld", i ? ", " : "", i);
    if (wgmma.a_is_private)
        PRINT("}, {%%%ld, %%%ld, %%%ld, %%%ld}", sums + 1, sums + 2, sums + 3, sums + 4);
    else
        PRINT("}, %%%ld", sums + 1);
    PRINT(", %%%ld, %d, 1, 1", sums, adds);
    if (wgmma.dtype != DTYPE_F32) {
        if (!wgmma.a_is_private) PRINT(", %d", tile_of(program, wgmma.a).transposed);
        PRINT(", %d", tile_of(program, wgmma.b).transposed);
    }
    for (int64_t i = 0; i < sums; i++)
        PRINT("%s \"%cf\"(%s[%ld])", i ? "," : ";\" :", adds ? '+' : '=', NAME(wgmma.sums), i);
    PRINT(" : \"l\"(f%u.descriptor(%ld))", wgmma.b, slice);
    if (!wgmma.a_is_private) PRINT(", \"l\"(f%u.descriptor(%ld))", wgmma.a, slice);
    for (int64_t i = 0; wgmma.a_is_private && i < 4; i++)
        PRINT(", \"r\"(f%u.words[%ld])", wgmma.a, 4 * slice + i);
    PRINT(");\n");
}

static void write_wgmmas(const struct writer *writer, const struct run *run) {
    const struct program *program = &writer->verified->program;
    struct wgmma wgmmas[LONGEST_RUN];
    uint32_t factors[2 * LONGEST_RUN];
    unsigned count = 0;
    PRINT("{\n");
    for (unsigned i = 0; i < run->count; i++) {
        struct wgmma wgmma = wgmmas[i] = wgmma_of(program, &program->uops[run->uops[i]]);
        factors[count] = wgmma.a, write_factor(writer, factors, count++);
        factors[count] = wgmma.b, write_factor(writer, factors, count++);
        bool is_first = true;
        for (unsigned j = 0; j < i; j++) is_first &= wgmmas[j].sums != wgmma.sums;
        if (is_first && wgmma.adds) PRINT("pin<%ld>(%s);\n", wgmma.columns / 2, NAME(wgmma.sums));
    }
    PRINT("WGMMA_START();\n");
    for (unsigned i = 0; i < run->count; i++)
        for (int64_t slice = 0; slice < wgmmas[i].depth / slice_depth(wgmmas[i].dtype); slice++)
            write_slice(writer, wgmmas[i], slice);
    PRINT("WGMMA_FINISH();\n");
    for (unsigned i = 0; i < run->count; i++)
        PRINT("pin<%ld>(%s);\n", wgmmas[i].columns / 2, NAME(wgmmas[i].sums));
    PRINT("}\n");
}

/* Whether it has several wgmmas, or a factor in registers. */
bool is_short_of_registers(const struct verified *verified) {
    const struct program *program = &verified->program;
    unsigned count = 0;
    for (const struct uop *uop = program->uops; uop < program->uops + program->count; uop++)
        if (uop->op == OP_WGMMA) count += 1 + wgmma_of(program, uop).a_is_private;
    return count > 1;
}

void find_runs(const struct verified *verified, uint32_t *firsts) {
    const struct program *program = &verified->program;
    for (uint32_t i = 0; verified->stages && i < program->count; i++) {
        if (program->uops[i].op != OP_COPY && program->uops[i].op != OP_WGMMA) continue;
        struct run run = {{i}, 1};
        while (extend(program, &run)) continue;
        i = run.uops[run.count - 1];
        firsts[i] = run.uops[0];
    }
}

void write_tile_op(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    if (program->uops[index].op == OP_STAGE) write_stage(writer, stage_of(program, index));
    if (!writer->run_firsts[index]) return;
    struct run run = {{writer->run_firsts[index]}, 1};
    while (extend(program, &run)) continue;
    (program->uops[index].op == OP_COPY ? write_copies : write_wgmmas)(writer, &run);
}

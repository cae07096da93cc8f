/* The source of the tile ops. kernel/product.h and kernel/stage_hopper.h have what it calls. */
#include "device/translate/writer.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)
#define NAME(index) name_of(writer, index).text

/* `user` is the uop of which the verifier has noted whether it is aligned. */
static void write_matrix(const struct writer *writer, struct matrix matrix, uint32_t user,
                         struct word first_line) {
    bool whole = writer->verified->facts[user].aligned && !writer->options->misaligned;
    PRINT("matrix<%ld, %ld, %d>{(const GLOBAL u16 *)%s + %s, (u32)%s, %s}, ", matrix.stride,
          matrix.k_stride, whole, NAME(matrix.buffer), NAME(matrix.start), NAME(matrix.length),
          first_line.text);
}

static void write_product(const struct writer *writer, const struct uop *uop) {
    const struct program *program = &writer->verified->program;
    const struct factor factors[] = {factor_of(program, uop, 0), factor_of(program, uop, 1)};
    PRINT("product<%ld, %ld, %d>(%s, local, ", factors[0].side, factors[1].side,
          factors[0].matrix.dtype == DTYPE_BF16, NAME(uop_sources(program, uop)[0]));
    for (const struct factor *at = factors; at < factors + COUNT_OF(factors); at++)
        write_matrix(writer, at->matrix, at->matrix.uop,
                     word("(u32)%s * %ldU", NAME(at->tile), at->side));
    PRINT("%s);\n", NAME(factors[0].matrix.depth));
}

/* Stages that follow one another are opened side by side, and share the barrier after that. */
static void write_stage(const struct writer *writer, struct stage stage) {
    const struct program *program = &writer->verified->program;
    uint32_t offset = 0, next = stage.uop + 1;
    for (uint32_t i = 0; i < stage.uop; i++)
        if (program->uops[i].op == OP_STAGE) offset += stage_bytes(stage_of(program, i));
    PRINT("auto v%u = staging.open<%u, %u, %ld, %ld, %ld>(", stage.uop,
          writer->verified->facts[stage.uop].slot, offset, stage.slots, stage.rows, stage.columns);
    write_matrix(writer, stage.matrix, stage.uop, word("0"));
    PRINT("%s, !stop);\n", NAME(stage.matrix.depth));
    while (next < program->count && !uop_is_meeting(&program->uops[next])) next++;
    if (next == program->count || program->uops[next].op != OP_STAGE) PRINT("staging.settle();\n");
}

static void write_copy(const struct writer *writer, struct tile_copy copy) {
    if (copy.gate != NO_UOP) PRINT("if (%s) ", NAME(copy.gate));
    PRINT("staging.copy(v%u, %s, %s, %s, %s);\n", copy.stage.uop, NAME(copy.slot), NAME(copy.shift),
          NAME(copy.row), NAME(copy.column));
}

/* Waits for a tile, and returns whether it is transposed. */
static bool write_tile(const struct writer *writer, const char *variable, uint32_t index) {
    struct tile tile = tile_of(&writer->verified->program, index);
    PRINT("auto %s = staging.tile<%d>(v%u, %s, %s, %s);\n", variable, tile.transposed,
          tile.stage.uop, NAME(tile.slot), NAME(tile.row), NAME(tile.column));
    return tile.transposed;
}

static void write_operands(const struct writer *writer, int64_t *next, int64_t count) {
    for (int64_t i = 0; i < count; i++) PRINT("%s%%%ld", i ? ", " : "", (*next)++);
}

/* The instruction names each of its registers, which no template can do. It is one statement from
 * the fence to the wait, so that the compiler moves no register while the sums are in flight. */
static void write_wgmma(const struct writer *writer, struct wgmma wgmma) {
    const char *dtype = dtype_info[wgmma.dtype].name;
    int64_t sums = wgmma.columns / 2, slices = wgmma.depth / SLICE_DEPTH, next = sums;
    int64_t pairs = layout_info[WGMMA_LAYOUT].lanes[0] / 2;
    PRINT("{\n");
    bool turn_a = !wgmma.a_is_private && write_tile(writer, "a", wgmma.a);
    bool turn_b = write_tile(writer, "b", wgmma.b);
    PRINT("asm volatile(WGMMA_START\n");
    for (int64_t slice = 0; slice < slices; slice++) {
        PRINT("\"wgmma.mma_async.sync.aligned.m64n%ldk16.f32.%s.%s {", wgmma.columns, dtype, dtype);
        write_operands(writer, &(int64_t){0}, sums);
        PRINT(wgmma.a_is_private ? "}, {" : "}, ");
        write_operands(writer, &next, wgmma.a_is_private ? pairs : 1);
        PRINT("%s, %%%ld, %d, 1, 1, ", wgmma.a_is_private ? "}" : "", next++, wgmma.adds || slice);
        if (!wgmma.a_is_private) PRINT("%d, ", turn_a);
        PRINT("%d;\\n\"\n", turn_b);
    }
    PRINT("WGMMA_FINISH :");
    for (int64_t i = 0; i < sums; i++)
        PRINT("%s \"%cf\"(%s[%ld])", i ? "," : "", wgmma.adds ? '+' : '=', NAME(wgmma.sums), i);
    for (int64_t slice = 0; slice < slices; slice++) {
        PRINT(slice ? ",\n" : " :\n");
        for (int64_t i = 0; wgmma.a_is_private && i < pairs; i++)
            PRINT("\"r\"(pair_at(%s + %ld)), ", NAME(wgmma.a), 2 * (slice * pairs + i));
        if (!wgmma.a_is_private) PRINT("\"l\"(a.descriptor(%ld)), ", slice);
        PRINT("\"l\"(b.descriptor(%ld))", slice);
    }
    PRINT(" : \"memory\");\npart_sums<%ld>(%s);\n}\n", sums, NAME(wgmma.sums));
}

void write_tile_op(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    switch (uop->op) {
    case OP_PRODUCT: write_product(writer, uop); break;
    case OP_STAGE: write_stage(writer, stage_of(program, index)); break;
    case OP_COPY: write_copy(writer, copy_of(program, uop)); break;
    case OP_WGMMA: write_wgmma(writer, wgmma_of(program, uop)); break;
    default: break; /* a matrix or a tile, which only the others read */
    }
}

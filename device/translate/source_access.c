/* The source of loads and stores. */
#include "device/translate/writer.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

/* Opens the block in which an access happens: its gate is open, and it is in bounds. */
static void guard_access(const struct writer *writer, uint32_t index, const struct access *access) {
    const struct verified *verified = writer->verified;
    if (access->gate != NO_UOP) PRINT("if (%s) ", name_of(writer, access->gate).text);
    PRINT("{ ");
    if (verified->facts[index].checked && !writer->options->unchecked) {
        /* Within these sizes a 32-bit sum cannot wrap back into bounds. */
        const int64_t small = 1 << 30;
        bool narrow = verified->program.uops[access->index].dtype == DTYPE_I32 &&
                      access->limit < (uint64_t)small && access->offset < small &&
                      access->offset > -small;
        PRINT("if ((%s)((u64)%s + %#lxUL) >= %luUL) fault = %u; else ", narrow ? "u32" : "u64",
              name_of(writer, access->index).text, (uint64_t)access->offset, access->limit,
              index + 1);
    }
    PRINT("{ ");
}

const char *write_pointer(const struct writer *writer, const struct access *access) {
    const struct verified *verified = writer->verified;
    unsigned space = verified->program.uops[access->memory].op;
    const char *qualifier = space == OP_BUFFER ? "GLOBAL" : space == OP_LOCAL ? "LOCAL" : "";
    struct word element =
        space == OP_PRIVATE ? type_of(access->dtype, 1) : word("%s", storage_of(access->dtype));
    int64_t offset = access->offset;
    if (space == OP_BUFFER)
        offset -= (int64_t)(verified->buffers[verified->facts[access->memory].slot].bias /
                            dtype_info[access->dtype].size);
    PRINT("%s %s *at = (%s %s *)%s + (i64)((u64)%s + %#lxUL); ", qualifier, element.text, qualifier,
          element.text, name_of(writer, access->memory).text, name_of(writer, access->index).text,
          (uint64_t)offset);
    return qualifier;
}

/* Whether it moves a vector in one piece. */
static bool is_whole(const struct writer *writer, uint32_t index, const struct access *access) {
    unsigned space = writer->verified->program.uops[access->memory].op;
    return access->lanes > 1 && writer->verified->facts[index].aligned &&
           access->dtype != DTYPE_BOOL &&
           (space == OP_LOCAL || (space == OP_BUFFER && !writer->options->misaligned));
}

/* Lanes of 16 bits that are loaded under a gate would each be chosen apart, in three instructions.
 * So they stay words until the gate is behind them. */
static bool suits_gated_words(const struct access *access) {
    bool fills_words = access->lanes == 2 || access->lanes == 4 || access->lanes == 8;
    return access->gate != NO_UOP && dtype_info[access->dtype].size == 2 && fills_words;
}

static void write_gated_words(const struct writer *writer, uint32_t index,
                              const struct access *access) {
    unsigned count = access->lanes / 2;
    PRINT("words%u w%u = {{0}};\n", count, index);
    for (unsigned lane = 0; lane < access->lanes; lane++)
        PRINT("w%u.word[%u] |= (u32)(u16)%s << %u;\n", index, lane / 2,
              lane_of(writer, access->value, lane).text, lane % 2 * 16);
    guard_access(writer, index, access);
    const char *qualifier = write_pointer(writer, access);
    for (unsigned i = 0; i < count; i++)
        PRINT("w%u.word[%u] = ((%s words%u *)at)->word[%u]; ", index, i, qualifier, count, i);
    PRINT("} }\n");
    define_zero(writer, index);
    for (unsigned lane = 0; lane < access->lanes; lane++)
        PRINT("%s = (u16)(w%u.word[%u] >> %u);\n", lane_of(writer, index, lane).text, index,
              lane / 2, lane % 2 * 16);
}

void write_access(const struct writer *writer, uint32_t index) {
    const struct verified *verified = writer->verified;
    const struct uop *uop = &verified->program.uops[index];
    struct access access = access_of(&verified->program, uop);
    unsigned space = verified->program.uops[access.memory].op;
    uint32_t value = uop->op == OP_LOAD ? index : access.value;
    bool whole = is_whole(writer, index, &access);
    unsigned size = dtype_info[access.dtype].size;
    if (uop->op == OP_LOAD && whole && suits_gated_words(&access)) {
        write_gated_words(writer, index, &access);
        return;
    }
    if (uop->op == OP_LOAD && access.value == NO_UOP)
        define_zero(writer, index);
    else if (uop->op == OP_LOAD)
        define(writer, index), PRINT("%s;\n", name_of(writer, access.value).text);
    guard_access(writer, index, &access);

    const char *qualifier = write_pointer(writer, &access);
    bool loose = space == OP_BUFFER && writer->options->misaligned &&
                 size > verified->buffers[verified->facts[access.memory].slot].alignment;
    /* NVRTC 13.0 may never finish if words are copied into lanes under a condition. */
    bool guarded = access.gate != NO_UOP || verified->facts[index].checked;
    bool once = space == OP_BUFFER && access.dtype != DTYPE_BOOL && !guarded &&
                is_read_once(verified, &verified->buffers[verified->facts[access.memory].slot]);
    for (unsigned lane = 0; lane < (whole ? 1 : access.lanes); lane++) {
        struct word held = whole ? name_of(writer, value) : lane_of(writer, value, lane);
        struct word cell =
            whole ? word("*(%s %s *)at", qualifier, type_of(access.dtype, access.lanes).text)
                  : word("at[%u]", lane);
        if (uop->op == OP_STORE)
            PRINT("%s = %s; ", cell.text, held.text);
        else if (loose)
            PRINT("%s = %s; ", held.text,
                  of_bits(access.dtype,
                          word("load_bytes((const GLOBAL u8 *)(at + %u), %u)", lane, size))
                      .text);
        else if (once)
            PRINT("%s = LOAD_ONCE(%s); ", held.text, cell.text);
        else
            PRINT("%s = %s%s; ", held.text, cell.text, access.dtype == DTYPE_BOOL ? " != 0" : "");
    }
    PRINT("} }\n");
}

/* The source that lets a program pause in its long loops, as kernel/pause.h tells.
 *
 * A pause is a jump to the end, where all that is live is saved. To resume, the program is run from
 * its start with `stop` set to the loop's number. That skips everything but the loops around it:
 *
 *     if (!stop) { ...; v4 = 0; }
 *     if (!stop || stop - 5 <= 0) for (; v4 < v3; v4++) {
 *         if (stop == 5) stop = 0; else if (!stop && must_pause(...)) { stop = 5; goto paused; }
 *         if (!stop) { ... }
 *     }
 *
 * In a nest of loops that threads go round apart, each does the same with a `point` of its own, and
 * they vote on a stop after the nest. */
#include <stdlib.h>

#include "device/translate/source.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

enum { STOP_ROWS = 2, MOST_UNROLLED = 128 };

/* Whether skipped code ends here. A stage is opened anew by a program that resumes. */
static bool is_border(const struct verified *verified, uint32_t index) {
    const struct uop *uop = &verified->program.uops[index];
    if (uop->op == OP_END) index = uop_sources(&verified->program, uop)[0];
    return verified->facts[index].polled || uop->op == OP_STAGE;
}

void find_kept(const struct verified *verified, bool *kept) {
    const struct program *program = &verified->program;
    for (uint32_t i = 0, border = 0; verified->pauses && i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        if (is_border(verified, i)) border = i;
        kept[i] = uop->op == OP_PRIVATE || (uop->op == OP_RANGE && border == i);
        bool only_names = uop->op == OP_MATRIX || uop->op == OP_TILE; /* for later uops to read */
        for (unsigned j = 0; j < uop->source_count; j++) {
            uint32_t index = uop_sources(program, uop)[j];
            const struct uop *source = &program->uops[index];
            kept[index] |= (index < border || only_names) && source->dtype != DTYPE_VOID &&
                           source->op != OP_CONST && op_info[source->op].form != FORM_MEMORY;
        }
    }
}

static uint32_t rows_of(const struct uop *uop) {
    return uop->op == OP_PRIVATE ? (uint32_t)uop->immediate[0] : uop->lanes;
}

bool source_kept_rows(const struct verified *verified, uint64_t *rows, struct error *error) {
    bool *kept = calloc(verified->program.count + 1, sizeof *kept);
    if (!kept) return fail_memory(error);
    find_kept(verified, kept);
    *rows = STOP_ROWS;
    for (uint32_t i = 0; i < verified->program.count; i++)
        if (kept[i]) *rows += rows_of(&verified->program.uops[i]);
    free(kept);
    return true;
}

static void keep_value(const struct writer *writer, uint32_t index, uint32_t row) {
    const struct uop *uop = &writer->verified->program.uops[index];
    const char *type = uop->dtype == DTYPE_BOOL ? "i32" : dtype_info[uop->dtype].name;
    bool in_vector = writer->in_vector && writer->in_vector[index];
    struct word name = in_vector ? word("g%u[thread]", index) : name_of(writer, index);
    if (uop->op == OP_PRIVATE) {
        name = in_vector ? word("g%u[i][thread]", index) : word("%s[i]", name.text);
        PRINT("%s for (i32 i = 0; i < %u; i++) KEEP(%s, %s, %u + i);\n",
              rows_of(uop) <= MOST_UNROLLED ? "UNROLLED" : "", rows_of(uop), type, name.text, row);
    } else if (uop->lanes == 1) {
        PRINT("KEEP(%s, %s, %u);\n", type, name.text, row);
    } else {
        for (unsigned lane = 0; lane < uop->lanes; lane++)
            PRINT("KEEP(%s, LANE(%s, %u), %u);\n", type, name.text, lane, row + lane);
    }
}

static void keep_values(const struct writer *writer, bool saving) {
    const struct program *program = &writer->verified->program;
    PRINT(
        "EACH_THREAD(THREADS, 1) {\nconst flag saving = %d;\n"
        "const u32 pitch = WORKGROUP_THREADS * COPIES(THREADS);\n"
        "GLOBAL u64 *words = global_at(u64, pause->memory + KEPT_BYTES) + thread_index() + COPY;\n"
        "KEEP(u32, stop, 0);\nKEEP(u32, point[COPY], 1);\n",
        saving);
    for (uint32_t i = 0, row = STOP_ROWS; i < program->count; i++)
        if (writer->kept[i]) keep_value(writer, i, row), row += rows_of(&program->uops[i]);
    PRINT("}\n");
}

void write_resuming(const struct writer *writer) {
    PRINT("u32 point[COPIES(THREADS)] = {0};\nif (pause->resumes && round == first) ");
    keep_values(writer, false);
}

void write_pausing(const struct writer *writer) {
    PRINT("paused: if (stop) ");
    keep_values(writer, true);
}

static bool is_apart(const struct writer *writer, uint32_t loop) {
    return loop != NO_UOP && !writer->in_vector && !writer->verified->facts[loop].meets;
}

static uint32_t nest_of(const struct writer *writer, uint32_t loop) {
    while (is_apart(writer, writer->verified->facts[loop].loop))
        loop = writer->verified->facts[loop].loop;
    return loop;
}

/* Loops are numbered by their uops, from 1. */
void open_long_loop(const struct writer *writer, uint32_t index) {
    const struct verified *verified = writer->verified;
    const struct uop *uop = &verified->program.uops[index];
    const struct fact *loop = &verified->facts[index];
    bool apart = is_apart(writer, index);
    const char *stop = apart ? "point[COPY]" : "stop";
    uint32_t number = index + 1, last = loop->end;
    while (!verified->facts[last].polled) last--;
    if (apart && nest_of(writer, index) == index)
        PRINT("} if (!stop || stop == %u) {\nflag halts = 0;\n"
              "EACH_THREAD(THREADS, active) {\nif (!stop || %s) { if (!%s) {\n",
              number, stop, stop);
    struct word counter = name_of(writer, index), header = word(";;");
    if (uop->op == OP_RANGE) {
        PRINT("%s = 0;\n", counter.text);
        header = word("; %s < %s; %s++", counter.text,
                      name_of(writer, uop_sources(&verified->program, uop)[0]).text, counter.text);
    }
    PRINT("} if (!%s || %s - %u <= %u) for (%s) {\n", stop, stop, number, last - index,
          header.text);
    PRINT("if (%s == %u) %s = 0;\n", stop, number, stop);
    PRINT("else if (!%s && %s(must_pause(pause, &fuel, %u))) { %s = %u; goto %s; }\nif (!%s) {\n",
          stop, apart ? "" : "any_thread", loop->round_ops, stop, number,
          apart ? word("after%u", nest_of(writer, index)).text : "paused", stop);
}

void close_long_loop(const struct writer *writer, uint32_t index) {
    bool apart = is_apart(writer, index);
    PRINT("} }\n");
    if (apart && nest_of(writer, index) == index)
        PRINT("}\nafter%u: halts |= point[COPY] != 0;\n}\n"
              "stop = any_thread(halts) ? %u : 0;\nif (stop) goto paused;\n} if (!stop) {\n",
              index, index + 1);
    else
        PRINT("if (!%s) {\n", apart ? "point[COPY]" : "stop");
}

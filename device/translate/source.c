/* The shape of a program's source: declarations, loops, and the stretches between barriers. */
#include "device/translate/source.h"

#include <stdlib.h>

#include "device/translate/cpu_simd.h"

#define PRINT(...) bytes_print(writer->out, __VA_ARGS__)

enum { MANY_ACCESSES = 12 };

/* Whether the whole workgroup takes this uop together, outside EACH_THREAD. */
static bool is_meeting(const struct verified *verified, uint32_t index) {
    const struct uop *uop = &verified->program.uops[index];
    if (uop->op == OP_END) index = uop_sources(&verified->program, uop)[0];
    return uop_is_meeting(uop) || verified->facts[index].meets;
}

/* Whether a value is the same for a whole block, and made where all its threads pass. Meetings may
 * depend on such values, so they are computed outside EACH_THREAD. */
static bool is_common(const struct verified *verified, uint32_t index) {
    const struct fact *fact = &verified->facts[index];
    const struct uop *uop = &verified->program.uops[index];
    if (uop->op == OP_RANGE) return fact->meets;
    return uop->dtype != DTYPE_VOID && is_block_uniform(fact) &&
           (fact->loop == NO_UOP || verified->facts[fact->loop].meets);
}

static void find_lasting(const struct writer *writer) {
    const struct verified *verified = writer->verified;
    for (uint32_t i = 0, stretch_start = 0; i < verified->program.count; i++) {
        const struct uop *uop = &verified->program.uops[i];
        if (is_meeting(verified, i)) stretch_start = i;
        writer->lasting[i] = writer->kept[i] && !is_common(verified, i);
        for (unsigned j = 0; j < uop->source_count; j++) {
            uint32_t source = uop_sources(&verified->program, uop)[j];
            bool crosses = source < stretch_start || uop->op == OP_TILE; /* to its wgmma */
            if (crosses && verified->program.uops[source].dtype != DTYPE_VOID &&
                !is_common(verified, source))
                writer->lasting[source] = true;
        }
    }
}

static void declare_vectors(const struct writer *writer) {
    bool declared[DTYPE_COUNT][PROGRAM_MAX_LANES + 1] = {{false}};
    for (uint32_t i = 0; i < writer->verified->program.count; i++) {
        const struct uop *uop = &writer->verified->program.uops[i];
        if (uop->lanes == 1 || declared[uop->dtype][uop->lanes]) continue;
        declared[uop->dtype][uop->lanes] = true;
        unsigned lanes = 2;
        while (lanes < uop->lanes) lanes *= 2;
        PRINT("VECTOR(%s, %s, %u, %u);\n", type_of(uop->dtype, uop->lanes).text,
              uop->dtype == DTYPE_BOOL ? "u8" : dtype_info[uop->dtype].name, lanes,
              vector_alignment(uop->dtype, lanes));
    }
}

/* A block's memory, and its values that cross barriers or pauses. */
static void declare_state(const struct writer *writer) {
    const struct verified *verified = writer->verified;
    for (uint32_t i = 0; i < verified->program.count; i++) {
        const struct uop *uop = &verified->program.uops[i];
        struct word type = type_of(uop->dtype, uop->lanes);
        if (uop->op == OP_BUFFER)
            PRINT("GLOBAL u8 *v%u = global_at(u8, argument(item, %u));\n", i,
                  verified->facts[i].slot);
        else if (uop->op == OP_LOCAL)
            PRINT("LOCAL u8 *v%u = local + group * %uU + %u;\n", i, verified->local_bytes,
                  verified->facts[i].slot);
        else if (uop->op == OP_PRIVATE && verified->meets)
            PRINT("%s v%u[COPIES(THREADS)][%ld] = {};\n", type.text, i, MAX(uop->immediate[0], 1));
        else if (writer->lasting[i])
            PRINT("%s v%u[COPIES(THREADS)]%s;\n", type.text, i, writer->kept[i] ? " = {}" : "");
        else if (writer->kept[i])
            PRINT("%s v%u = 0;\n", type.text, i);
    }
}

static void open_loop(const struct writer *writer, uint32_t index) {
    const struct program *program = &writer->verified->program;
    const struct uop *uop = &program->uops[index];
    if (writer->verified->facts[index].polled)
        open_long_loop(writer, index);
    else
        PRINT("for (%s v%u = 0; v%u < %s; v%u++) {\n", dtype_info[uop->dtype].name, index, index,
              name_of(writer, uop_sources(program, uop)[0]).text, index);
}

static void close_loop(const struct writer *writer, const struct uop *end) {
    const uint32_t *sources = uop_sources(&writer->verified->program, end);
    if (end->source_count == 2) PRINT("if (!%s) break;\n", name_of(writer, sources[1]).text);
    if (writer->verified->facts[sources[0]].polled)
        close_long_loop(writer, sources[0]);
    else
        PRINT("}\n");
}

void write_uop(const struct writer *writer, uint32_t index) {
    const struct uop *uop = &writer->verified->program.uops[index];
    if (uop->op == OP_RANGE || uop->op == OP_LOOP)
        open_loop(writer, index);
    else if (uop->op == OP_END)
        close_loop(writer, uop);
    else
        write_statement(writer, index);
}

/* Writes uops [first, end), among which there is no meeting. */
static void write_stretch(const struct writer *writer, uint32_t first, uint32_t end) {
    const struct verified *verified = writer->verified;
    for (uint32_t i = first; i < end; i++)
        if (is_common(verified, i)) write_uop(writer, i);
    PRINT("EACH_THREAD(THREADS, active) {\n");
    for (uint32_t i = first; i < end; i++) {
        const struct uop *uop = &verified->program.uops[i];
        if (uop->op == OP_PRIVATE && !verified->meets)
            PRINT("%s v%u[%ld] = {};\n", type_of(uop->dtype, 1).text, i, MAX(uop->immediate[0], 1));
    }
    for (uint32_t i = first; i < end; i++) {
        if (i + 1 < end && write_two_roundings(writer, i))
            i++;
        else if (!is_common(verified, i))
            write_uop(writer, i);
    }
    PRINT("}\n");
}

/* A nest of long loops has its own EACH_THREAD. */
static void write_stretches(const struct writer *writer) {
    const struct verified *verified = writer->verified;
    uint32_t first = 0;
    for (uint32_t i = 0; i < verified->program.count; i++) {
        bool meets = is_meeting(verified, i), reopens = verified->program.uops[i].op == OP_STAGE;
        if (!meets && !verified->facts[i].polled) continue;
        write_stretch(writer, first, i);
        if (reopens && verified->pauses) PRINT("}\n");
        for (uint32_t last = meets ? i : verified->facts[i].end; i < last; i++)
            write_uop(writer, i);
        write_uop(writer, i);
        if (reopens && verified->pauses) PRINT("if (!stop) {\n");
        first = i + 1;
    }
    write_stretch(writer, first, verified->program.count);
}

static void write_threads(const struct writer *writer) {
    if (writer->verified->pauses) write_resuming(writer), PRINT("{ if (!stop) {\n");
    write_stretches(writer);
    if (writer->verified->pauses) PRINT("} }\n"), write_pausing(writer);
}

/* Whether it accesses buffers often enough to repay a barrier at its start. If a workgroup runs all
 * its blocks at once, only a loop can. */
static bool has_many_accesses(const struct verified *verified, uint32_t groups) {
    const struct program *program = &verified->program;
    unsigned count = 0, unlooped = most_blocks_of(verified) > groups;
    for (uint32_t i = 0; i < program->count; i++) {
        const struct uop *uop = &program->uops[i];
        if (uop_is_access(uop) && program->uops[access_of(program, uop).memory].op == OP_BUFFER)
            count += verified->facts[i].loop == NO_UOP ? unlooped : MANY_ACCESSES;
    }
    return count >= MANY_ACCESSES;
}

static void write_function(const struct writer *writer, uint32_t groups, uint32_t kept_bytes) {
    const struct verified *verified = writer->verified;
    PRINT("#define THREADS %uU\n#define GROUPS %uU\n", verified->threads, groups);
    if (is_short_of_registers(verified))
        PRINT("#undef RESIDENT_ENTRY\n#define RESIDENT_ENTRY ROOMY_ENTRY\n");
    declare_vectors(writer);
    PRINT("DEVICE u32 run_blocks(PROGRAM_PARAMETERS) {\n"
          "u32 fault = 0, fuel = 0, stop = 0, group = thread_index() / THREADS;\n");
    if (verified->stages || has_many_accesses(verified, groups)) PRINT("CONVERGE();\n");
    if (verified->pauses)
        PRINT(
            "const u32 KEPT_BYTES = %u;\nif (pause->resumes) keep_local(pause, local, KEPT_BYTES, "
            "0);\nelse clear_local(local, KEPT_BYTES, WORKGROUP_THREADS);\n",
            kept_bytes);
    else if (verified->local_bytes)
        PRINT("clear_local(local, GROUPS * %u, WORKGROUP_THREADS);\n", verified->local_bytes);
    PRINT("_Pragma(\"nounroll\") for (u32 round = first; round < end; round += GROUPS) {\n"
          "flag active = group < GROUPS && round + group < end;\n"
          "u32 block = active ? round + group : round;\n");
    declare_state(writer);
    if (verified->stages) PRINT("staging staging(local + %u);\n", verified->local_bytes);
    if (!write_simd(writer)) write_threads(writer);
    if (verified->stages) PRINT("staging.close();\n");
    if (verified->pauses)
        PRINT("if (stop) {\nkeep_local(pause, local, KEPT_BYTES, 1);\n"
              "if (thread_index() == 0) pause->paused = round + 1;\nbreak;\n}\n");
    if (verified->meets) PRINT("if (round + GROUPS < end) barrier();\n");
    PRINT("}\nreturn fault;\n}\n");
}

bool source_translate(const struct target *target, const struct verified *verified,
                      const struct source_options *options, struct bytes *out,
                      struct error *error) {
    size_t count = verified->program.count + 1UL;
    uint32_t *firsts = calloc(count, sizeof *firsts + 2 * sizeof(bool));
    if (!firsts) return fail_memory(error);
    bool *flags = (bool *)(firsts + count);
    struct writer writer = {verified, options, out, flags, flags + count, firsts, NULL};
    find_runs(verified, firsts);
    find_kept(verified, writer.kept);
    find_lasting(&writer);
    write_function(&writer, target_groups(target, verified, options->threads),
                   target_local_bytes(target, verified, options->threads));
    free(firsts);
    return !out->failed || fail_memory(error);
}

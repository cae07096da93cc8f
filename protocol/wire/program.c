#include "protocol/wire/program.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DTYPE_ROW(NAME, name, ...) {#name, __VA_ARGS__},
#define OP_ROW(NAME, name, ...) {#name, __VA_ARGS__},
#define LAYOUT_ROW(NAME, name, threads, a, b, c, ...) {#name, threads, {a, b, c}, {__VA_ARGS__}},
const struct dtype_info dtype_info[] = {DTYPES(DTYPE_ROW)};
const struct op_info op_info[] = {OPS(OP_ROW)};
const struct layout_info layout_info[] = {LAYOUTS(LAYOUT_ROW)};

/* On the wire this is followed by the uops, and then the sources. */
struct program_header {
    char name[PROGRAM_NAME_SIZE];
    uint32_t count, source_count;
};

uint32_t builder_add(struct builder *builder, struct uop uop, const uint32_t *sources) {
    uop.first_source = (uint32_t)(builder->sources.size / sizeof *sources);
    bytes_append(&builder->uops, &uop, sizeof uop);
    bytes_append(&builder->sources, sources, uop.source_count * sizeof *sources);
    return builder->count++;
}

static bool check_uop(const struct program *program, uint32_t index, struct error *error) {
    const struct uop *uop = &program->uops[index];
    if (uop->op >= OP_COUNT) return fail(error, UOPD_INVALID, "unknown op %u", uop->op);
    if (uop->dtype >= DTYPE_COUNT) return fail(error, UOPD_INVALID, "unknown dtype %u", uop->dtype);
    if (uop->lanes < 1 || uop->lanes > PROGRAM_MAX_LANES)
        return fail(error, UOPD_INVALID, "%u lanes, but 1 to %d are allowed", uop->lanes,
                    PROGRAM_MAX_LANES);
    const struct op_info *op = &op_info[uop->op];
    if (uop->source_count < op->fewest_sources || uop->source_count > op->most_sources)
        return fail(error, UOPD_INVALID, "%s takes %u to %u sources, not %u", op->name,
                    op->fewest_sources, op->most_sources, uop->source_count);
    if ((uint64_t)uop->first_source + uop->source_count > program->source_count)
        return fail(error, UOPD_INVALID, "its sources lie outside the program");
    for (unsigned i = 0; i < uop->source_count; i++)
        if (uop_sources(program, uop)[i] >= index)
            return fail(error, UOPD_INVALID, "source %u does not come before it",
                        uop_sources(program, uop)[i]);
    return true;
}

static bool check_program(const struct program *program, struct error *error) {
    if (program->count > PROGRAM_MAX_UOPS)
        return fail(error, UOPD_LIMIT, "%u uops, but the limit is %d", program->count,
                    PROGRAM_MAX_UOPS);
    for (uint32_t i = 0; i < program->count; i++)
        if (!check_uop(program, i, error)) return fail_at(error, "uop %u", i);
    return true;
}

bool builder_finish(struct builder *builder, const char *name, struct program *program,
                    struct error *error) {
    bytes_reserve(&builder->uops, 0); /* so that an empty program has arrays too */
    bytes_reserve(&builder->sources, 0);
    *program = (struct program){
        .count = (uint32_t)(builder->uops.size / sizeof(struct uop)),
        .source_count = (uint32_t)(builder->sources.size / sizeof(uint32_t)),
        .uops = (struct uop *)builder->uops.data,
        .sources = (uint32_t *)builder->sources.data,
    };
    for (size_t i = 0; i < PROGRAM_NAME_SIZE - 1 && name[i]; i++)
        program->name[i] = isascii(name[i]) && isalnum(name[i]) ? name[i] : '_';
    bool failed = builder->uops.failed || builder->sources.failed;
    *builder = (struct builder){0};
    if (failed ? fail_memory(error) : check_program(program, error)) return true;
    program_free(program);
    return false;
}

bool program_decode(struct cursor wire, struct program *program, struct error *error) {
    struct program_header header;
    if (!cursor_read(&wire, &header, sizeof header))
        return fail(error, UOPD_INVALID, "the program ends inside its header");
    size_t uop_bytes = (size_t)header.count * sizeof(struct uop);
    size_t source_bytes = (size_t)header.source_count * sizeof(uint32_t);
    if (uop_bytes + source_bytes != wire.size)
        return fail(error, UOPD_INVALID, "%u uops and %u sources take %zu bytes, but %zu came",
                    header.count, header.source_count, uop_bytes + source_bytes, wire.size);
    struct builder builder = {0};
    bytes_append(&builder.uops, wire.data, uop_bytes);
    bytes_append(&builder.sources, wire.data + uop_bytes, source_bytes);
    return builder_finish(&builder, header.name, program, error);
}

void program_encode(const struct program *program, struct bytes *wire) {
    struct program_header header = {.count = program->count, .source_count = program->source_count};
    memcpy(header.name, program->name, sizeof header.name);
    bytes_append(wire, &header, sizeof header);
    bytes_append(wire, program->uops, program->count * sizeof(struct uop));
    bytes_append(wire, program->sources, program->source_count * sizeof(uint32_t));
}

void program_free(struct program *program) {
    free(program->uops);
    free(program->sources);
    *program = (struct program){0};
}

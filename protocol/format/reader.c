#include "protocol/format/reader.h"

#include <stdlib.h>
#include <string.h>

/* ---- Names ---- */

static const char *const scope_nouns[SCOPE_COUNT] = {
    "buffer", "program", "entry", "stored array", "buffer", "integer input", "input", "output"};

static uint32_t number_of(const struct reader *reader, enum scope scope, const char *name) {
    uint32_t number = (uint32_t)json_integer_value(json_object_get(reader->numbers[scope], name));
    return !number && scope == BUFFERS ? number_of(reader, OWN_BUFFERS, name) : number;
}

bool reader_define(struct reader *reader, enum scope scope, const char *name, uint32_t number,
                   struct error *error) {
    if (number_of(reader, scope == OWN_BUFFERS ? BUFFERS : scope, name))
        return fail(error, UOPD_INVALID, "there is another %s called \"%s\"", scope_nouns[scope],
                    name);
    return json_object_set_new(reader->numbers[scope], name, json_integer(number)) == 0 ||
           fail_memory(error);
}

bool reader_look_up(const struct reader *reader, enum scope scope, const json_t *value,
                    uint32_t *number, struct error *error) {
    const char *name;
    if (!value_as_name(value, &name, error)) return false;
    *number = number_of(reader, scope, name);
    return *number || fail(error, UOPD_INVALID, "there is no %s \"%s\"", scope_nouns[scope], name);
}

/* ---- Arrays and views ---- */

#define DTYPE_WORD(NAME, name, ...) " " #name
bool read_array(const json_t *object, struct uopd_port *array, struct error *error) {
    if (!field_name(object, "name", &array->name, error) ||
        !field_name(object, "dtype", &array->dtype, error))
        return false;
    enum dtype dtype = dtype_named(array->dtype);
    if (dtype == DTYPE_VOID)
        return fail(error, UOPD_INVALID, "dtype: \"%s\" is none of%s", array->dtype,
                    &DTYPES(DTYPE_WORD)[strlen(" void")]);
    return field_shape(object, dtype_info[dtype].size, array, error);
}

bool read_view(const struct reader *reader, const json_t *value, struct uopd_view *view,
               struct error *error) {
    bool whole = json_is_string(value);
    if (!whole && json_array_size(value) != 3)
        return fields_expected(value, "a buffer's name, or [name, offset, size]", error);
    if (!reader_look_up(reader, BUFFERS, whole ? value : json_array_get(value, 0), &view->buffer,
                        error))
        return false;
    const struct uopd_port *buffer = &reader->file->buffers[view->buffer - 1].array;
    int64_t offset = 0, size = (int64_t)buffer->size;
    if (!whole && !(value_as_integer(json_array_get(value, 1), 0, &offset, error) &&
                    value_as_integer(json_array_get(value, 2), 0, &size, error)))
        return false;
    view->offset = (uint64_t)offset;
    view->size = (uint64_t)size;
    return view->offset + view->size <= buffer->size ||
           fail(error, UOPD_INVALID, "%ld bytes at offset %ld lie outside \"%s\" (%lu bytes)", size,
                offset, buffer->name, buffer->size);
}

bool read_home(const struct reader *reader, const json_t *object, const struct uopd_port *array,
               struct uopd_view *view, struct error *error) {
    if (!read_view(reader, json_object_get(object, "view"), view, error))
        return fail_at(error, "view");
    if (reader->file->buffers[view->buffer - 1].kind == BUFFER_SCRATCH)
        return fail(error, UOPD_INVALID, "view: scratch does not outlast a run; use kind zeros");
    if (reader->file->buffers[view->buffer - 1].kind == BUFFER_EXTERNAL)
        return fail(error, UOPD_INVALID, "view: only calls can take an external buffer");
    return view->size == array->size ||
           fail(error, UOPD_INVALID, "view: it has %lu bytes, but %s takes %lu", view->size,
                port_describe(array).text, array->size);
}

bool ports_allocate(struct file_ports *ports, size_t count) {
    ports->ports = calloc(count + 1, sizeof *ports->ports);
    ports->views = calloc(count + 1, sizeof *ports->views);
    ports->axes = calloc(count + 1, sizeof(json_t *));
    ports->strides = calloc(count + 1, sizeof(json_t *));
    return ports->ports && ports->views && ports->axes && ports->strides;
}

/* ---- Programs ---- */

static bool read_line(void *text, const json_t *line, struct error *error) {
    if (!json_is_string(line)) return fields_expected(line, "a line of text", error);
    bytes_print(text, "%s\n", json_string_value(line));
    return true;
}

/* `varies` says of each earlier uop whether its value may differ from one run to the next. */
static uint8_t access_of_store(const struct program *parsed, const struct uop *store,
                               const bool *varies) {
    enum { INDEX = 1, GATE = 3 };
    const uint32_t *sources = uop_sources(parsed, store);
    bool scatters = (store->source_count > INDEX && varies[sources[INDEX]]) ||
                    (store->source_count > GATE && varies[sources[GATE]]);
    return scatters ? WRITES | SCATTERS : WRITES;
}

/* Only a store writes to a buffer. Whether the program is sound is for the verifier to say. */
static bool find_accesses(struct file_program *program) {
    const struct program *parsed = &program->parsed;
    uint8_t *accesses = program->accesses = calloc(parsed->count + 1, 1);
    bool *varies = accesses ? calloc(parsed->count + 1, sizeof *varies) : NULL;
    if (!varies) return false;
    for (uint32_t at = 0; at < parsed->count; at++) {
        const struct uop *uop = &parsed->uops[at];
        varies[at] = uop->op == OP_SCALAR || uop->op == OP_LOAD;
        for (uint32_t i = 0; i < uop->source_count; i++) {
            uint32_t source = uop_sources(parsed, uop)[i];
            varies[at] |= varies[source];
            accesses[source] |=
                uop->op == OP_STORE && !i ? access_of_store(parsed, uop, varies) : READS;
        }
    }
    free(varies);
    for (uint32_t i = 0; i < parsed->count; i++) {
        if (parsed->uops[i].op == OP_BUFFER) accesses[program->view_count++] = accesses[i];
        program->scalar_count += parsed->uops[i].op == OP_SCALAR;
    }
    return true;
}

const uint8_t *call_accesses(const struct batch_file *file, const struct uopd_call *call) {
    static const uint8_t of_a_copy[] = {WRITES, READS};
    return call->program ? file->programs[call->program - 1].accesses : of_a_copy;
}

static bool read_program(struct reader *reader, const json_t *programs, const char *name,
                         struct error *error) {
    struct file_program *program = &reader->file->programs[reader->file->program_count++];
    program->name = name;
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    if (!length || name[length])
        return fail(error, UOPD_INVALID, "\"%.60s\" is not a name of letters, digits and _", name);
    if (!field_each(programs, name, read_line, &program->text, error)) return false;
    bytes_print(&program->text, "program %s", name); /* last, so that lines keep their numbers */
    if (program->text.failed) return fail_memory(error);
    if (!program_parse(program->text.data, program->text.size, &program->parsed, error))
        return fail_at(error, "%s", name);
    return (find_accesses(program) || fail_memory(error)) &&
           reader_define(reader, PROGRAMS, name, reader->file->program_count, error);
}

bool read_programs(struct reader *reader, json_t *programs, struct error *error) {
    if (programs && !json_is_object(programs)) return fields_expected(programs, "an object", error);
    const char *name;
    const json_t *lines;
    json_object_foreach (programs, name, lines)
        if (!read_program(reader, programs, name, error)) return false;
    return true;
}

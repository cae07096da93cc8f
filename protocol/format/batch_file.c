#include "protocol/format/batch_file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol/base/files.h"

const char *const buffer_kind_names[] = {"stored", "zeros", "scratch"};

enum scope { BUFFERS, PROGRAMS, INTEGERS, INPUTS, OUTPUTS, SCOPE_COUNT };
static const char *const scope_nouns[] = {"buffer", "program", "integer input", "input", "output"};

struct reader {
    struct batch_file *file;
    json_t *numbers[SCOPE_COUNT]; /* for each name its number, counting from 1 */
    struct uopd_call call;        /* the one being read */
};

static bool define(struct reader *reader, enum scope scope, const char *name, struct error *error) {
    json_t *numbers = reader->numbers[scope];
    if (json_object_get(numbers, name))
        return fail(error, UOPD_INVALID, "there is another %s called \"%s\"", scope_nouns[scope],
                    name);
    json_t *number = json_integer((json_int_t)json_object_size(numbers) + 1);
    return json_object_set_new(numbers, name, number) == 0 || fail_memory(error);
}

static bool look_up(const struct reader *reader, enum scope scope, const json_t *value,
                    uint32_t *number, struct error *error) {
    const char *name;
    if (!value_as_name(value, &name, error)) return false;
    *number = (uint32_t)json_integer_value(json_object_get(reader->numbers[scope], name));
    return *number || fail(error, UOPD_INVALID, "there is no %s \"%s\"", scope_nouns[scope], name);
}

/* ---- Buffers and ports ---- */

#define DTYPE_WORD(NAME, name, ...) " " #name
static bool read_array(const json_t *object, struct uopd_port *array, struct error *error) {
    if (!field_name(object, "name", &array->name, error) ||
        !field_name(object, "dtype", &array->dtype, error))
        return false;
    enum dtype dtype = dtype_named(array->dtype);
    if (dtype == DTYPE_VOID)
        return fail(error, UOPD_INVALID, "dtype: \"%s\" is none of%s", array->dtype,
                    &DTYPES(DTYPE_WORD)[strlen(" void")]);
    return field_shape(object, dtype_info[dtype].size, array, error);
}

static bool add_buffer(struct reader *reader, struct file_buffer buffer, struct error *error) {
    reader->file->buffers[reader->file->buffer_count++] = buffer;
    return define(reader, BUFFERS, buffer.array.name, error);
}

static bool read_buffer(void *reader, const json_t *object, struct error *error) {
    struct file_buffer buffer = {0};
    const char *kind;
    if (!fields_only(object, "name, kind, dtype, shape", error) ||
        !read_array(object, &buffer.array, error) || !field_name(object, "kind", &kind, error))
        return false;
    for (; buffer.kind < BUFFER_KIND_COUNT; buffer.kind++)
        if (strcmp(kind, buffer_kind_names[buffer.kind]) == 0)
            return add_buffer(reader, buffer, error);
    return fail(error, UOPD_INVALID, "kind: \"%s\" is not stored, zeros or scratch", kind);
}

/* A view is a buffer's name, or [name, offset, size] in bytes. */
static bool read_view(const struct reader *reader, const json_t *value, struct uopd_view *view,
                      struct error *error) {
    bool whole = json_is_string(value);
    if (!whole && json_array_size(value) != 3)
        return fields_expected(value, "a buffer's name, or [name, offset, size]", error);
    if (!look_up(reader, BUFFERS, whole ? value : json_array_get(value, 0), &view->buffer, error))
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

static bool read_port(struct reader *reader, enum scope scope, struct file_ports *ports,
                      const json_t *object, struct error *error) {
    struct batch_file *file = reader->file;
    struct uopd_port *port = &ports->ports[ports->count];
    struct uopd_view *view = &ports->views[ports->count++];
    if (!fields_only(object, "name, dtype, shape, view", error) ||
        !read_array(object, port, error) || !define(reader, scope, port->name, error))
        return false;
    const json_t *given = json_object_get(object, "view");
    if (!given) {
        *view = (struct uopd_view){.buffer = file->buffer_count + 1, .size = port->size};
        return add_buffer(reader, (struct file_buffer){*port, BUFFER_ZEROS}, error);
    }
    if (!read_view(reader, given, view, error)) return fail_at(error, "view");
    if (file->buffers[view->buffer - 1].kind == BUFFER_SCRATCH)
        return fail(error, UOPD_INVALID, "view: scratch does not outlast a run; use kind zeros");
    return view->size == port->size ||
           fail(error, UOPD_INVALID, "view: it has %lu bytes, but %s takes %lu", view->size,
                port_describe(port).text, port->size);
}

static bool read_integer_port(struct reader *reader, const json_t *object, struct error *error) {
    struct batch_file *file = reader->file;
    struct uopd_port *port = &file->inputs.ports[file->inputs.count++];
    *port = (struct uopd_port){.dtype = "i64", .size = sizeof(int64_t), .is_integer = true};
    if (++file->integer_count > BATCH_FILE_MAX_INTEGERS)
        return fail(error, UOPD_LIMIT, "at most %d inputs are integers", BATCH_FILE_MAX_INTEGERS);
    return fields_only(object, "name, least, most", error) &&
           field_name(object, "name", &port->name, error) &&
           field_integer(object, "least", INT64_MIN, &port->least, error) &&
           field_integer(object, "most", port->least, &port->most, error) &&
           define(reader, INPUTS, port->name, error) && define(reader, INTEGERS, port->name, error);
}

static bool read_input(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    if (json_object_get(object, "least") || json_object_get(object, "most"))
        return read_integer_port(reader, object, error);
    return read_port(reader, INPUTS, &reader->file->inputs, object, error);
}

static bool read_output(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    return read_port(reader, OUTPUTS, &reader->file->outputs, object, error);
}

/* ---- Programs and calls ---- */

static bool read_line(void *text, const json_t *line, struct error *error) {
    if (!json_is_string(line)) return fields_expected(line, "a line of text", error);
    bytes_print(text, "%s\n", json_string_value(line));
    return true;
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
    return define(reader, PROGRAMS, name, error);
}

static bool read_programs(struct reader *reader, json_t *programs, struct error *error) {
    if (programs && !json_is_object(programs)) return fields_expected(programs, "an object", error);
    const char *name;
    const json_t *lines;
    json_object_foreach (programs, name, lines)
        if (!read_program(reader, programs, name, error)) return false;
    return true;
}

static bool read_call_view(void *context, const json_t *value, struct error *error) {
    struct reader *reader = context;
    struct uopd_view view = {0};
    if (!read_view(reader, value, &view, error)) return false;
    bytes_append(&reader->file->views, &view, sizeof view);
    reader->call.view_count++;
    return !reader->file->views.failed || fail_memory(error);
}

static bool read_call_scalar(void *context, const json_t *value, struct error *error) {
    struct reader *reader = context;
    struct uopd_scalar scalar = {0};
    uint32_t variable = 0;
    if (!(json_is_string(value) ? look_up(reader, INTEGERS, value, &variable, error)
                                : value_as_integer(value, INT64_MIN, &scalar.value, error)))
        return false;
    scalar.variable = variable;
    bytes_append(&reader->file->scalars, &scalar, sizeof scalar);
    reader->call.scalar_count++;
    return !reader->file->scalars.failed || fail_memory(error);
}

static bool read_copy(struct reader *reader, const json_t *object, struct error *error) {
    if (!fields_only(object, "copy, to", error)) return false;
    if (!read_call_view(reader, json_object_get(object, "to"), error)) return fail_at(error, "to");
    return read_call_view(reader, json_object_get(object, "copy"), error) || fail_at(error, "copy");
}

static bool check_counts(const struct file_program *program, const struct uopd_call *call,
                         struct error *error) {
    uint32_t views = 0, scalars = 0;
    for (uint32_t i = 0; i < program->parsed.count; i++) {
        views += program->parsed.uops[i].op == OP_BUFFER;
        scalars += program->parsed.uops[i].op == OP_SCALAR;
    }
    return (views == call->view_count && scalars == call->scalar_count) ||
           fail(error, UOPD_INVALID, "%s takes %u views and %u scalars, but is given %u and %u",
                program->name, views, scalars, call->view_count, call->scalar_count);
}

static bool read_run(struct reader *reader, const json_t *object, struct error *error) {
    if (!fields_only(object, "program, views, scalars", error)) return false;
    if (!look_up(reader, PROGRAMS, json_object_get(object, "program"), &reader->call.program,
                 error))
        return fail_at(error, "program");
    struct file_program *program = &reader->file->programs[reader->call.program - 1];
    program->call_count++;
    return field_each(object, "views", read_call_view, reader, error) &&
           field_each(object, "scalars", read_call_scalar, reader, error) &&
           check_counts(program, &reader->call, error);
}

static bool read_call(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    reader->call = (struct uopd_call){0};
    if (!(json_object_get(object, "copy") ? read_copy : read_run)(reader, object, error))
        return false;
    bytes_append(&reader->file->calls, &reader->call, sizeof reader->call);
    return !reader->file->calls.failed || fail_memory(error);
}

/* ---- The document ---- */

static bool read_version(const json_t *document, struct error *error) {
    int64_t version;
    if (!json_object_get(document, "uopd_batch"))
        return fail(error, UOPD_INVALID,
                    "it is not a batch file, which would have \"uopd_batch\": %d",
                    BATCH_FILE_VERSION);
    if (!field_integer(document, "uopd_batch", 1, &version, error)) return false;
    return version <= BATCH_FILE_VERSION ||
           fail(error, UOPD_INVALID,
                "uopd_batch: the file has version %ld, and this uopd reads up to %d; upgrade uopd",
                version, BATCH_FILE_VERSION);
}

static bool read_device(const json_t *object, struct uopd_device *device, struct error *error) {
    const char *name, *architecture;
    int64_t wave_size;
    if (!fields_only(object, "name, architecture, wave_size", error) ||
        !field_name(object, "name", &name, error) ||
        !field_name(object, "architecture", &architecture, error) ||
        !field_integer(object, "wave_size", 1, &wave_size, error))
        return false;
    snprintf(device->name, sizeof device->name, "%s", name);
    snprintf(device->architecture, sizeof device->architecture, "%s", architecture);
    device->wave_size = (uint32_t)wave_size;
    return true;
}

static bool read_weights(struct batch_file *file, struct error *error) {
    if (!json_object_get(file->document, "weights")) return true;
    if (!field_name(file->document, "weights", &file->weights, error)) return false;
    if (strchr(file->weights, '/'))
        return fail(error, UOPD_INVALID,
                    "weights: \"%s\" is a path; expected the name of a file in the same folder",
                    file->weights);
    return !json_object_get(file->document, WEIGHTS_ID_KEY) ||
           field_name(file->document, WEIGHTS_ID_KEY, &file->weights_id, error);
}

static bool allocate_ports(struct file_ports *ports, size_t count) {
    ports->ports = calloc(count + 1, sizeof *ports->ports);
    ports->views = calloc(count + 1, sizeof *ports->views);
    return ports->ports && ports->views;
}

static bool allocate(struct reader *reader, struct error *error) {
    struct batch_file *file = reader->file;
    size_t inputs = json_array_size(json_object_get(file->document, "inputs"));
    size_t outputs = json_array_size(json_object_get(file->document, "outputs"));
    size_t buffers = json_array_size(json_object_get(file->document, "buffers"));
    size_t programs = json_object_size(json_object_get(file->document, "programs"));
    file->buffers = calloc(buffers + inputs + outputs + 1, sizeof *file->buffers);
    file->programs = calloc(programs + 1, sizeof *file->programs);
    bool ok = file->buffers && file->programs && allocate_ports(&file->inputs, inputs) &&
              allocate_ports(&file->outputs, outputs);
    for (int scope = 0; ok && scope < SCOPE_COUNT; scope++)
        ok = (reader->numbers[scope] = json_object()) != NULL;
    return ok || fail_memory(error);
}

/* Each part names only what the parts before it define, whatever their order in the text. */
static bool read_document(struct reader *reader, struct error *error) {
    static const char keys[] = "uopd_batch, made_for, weights, " WEIGHTS_ID_KEY
                               ", inputs, outputs, buffers, calls, programs";
    struct batch_file *file = reader->file;
    const json_t *document = file->document, *made_for = json_object_get(document, "made_for");
    if (!read_version(document, error) || !fields_only(document, keys, error) ||
        !allocate(reader, error))
        return false;
    if (made_for && !read_device(made_for, &file->made_for, error))
        return fail_at(error, "made_for");
    if (!field_each(document, "buffers", read_buffer, reader, error)) return false;
    file->listed_buffer_count = file->buffer_count;
    if (!read_programs(reader, json_object_get(document, "programs"), error))
        return fail_at(error, "programs");
    if (!json_object_get(document, "calls"))
        return fields_expected(NULL, "an array", error) || fail_at(error, "calls");
    return read_weights(file, error) && field_each(document, "inputs", read_input, reader, error) &&
           field_each(document, "outputs", read_output, reader, error) &&
           field_each(document, "calls", read_call, reader, error);
}

bool batch_file_parse(struct cursor text, struct batch_file *file, struct error *error) {
    *file = (struct batch_file){0};
    struct reader reader = {.file = file};
    bool ok = fields_parse(text, &file->document, error) && read_document(&reader, error);
    for (int scope = 0; scope < SCOPE_COUNT; scope++) json_decref(reader.numbers[scope]);
    return ok;
}

bool batch_file_read(const char *path, struct batch_file *file, struct error *error) {
    *file = (struct batch_file){0};
    struct bytes text = {0};
    bool ok = file_read(path, BATCH_FILE_MAX_SIZE, &text, error) &&
              batch_file_parse((struct cursor){text.data, text.size}, file, error);
    bytes_free(&text);
    return ok || fail_at(error, "%s", file_label(path));
}

void batch_file_free(struct batch_file *file) {
    for (uint32_t i = 0; i < file->program_count; i++) {
        bytes_free(&file->programs[i].text);
        program_free(&file->programs[i].parsed);
    }
    free(file->programs);
    free(file->buffers);
    free(file->inputs.ports);
    free(file->inputs.views);
    free(file->outputs.ports);
    free(file->outputs.views);
    bytes_free(&file->calls);
    bytes_free(&file->views);
    bytes_free(&file->scalars);
    json_decref(file->document);
    *file = (struct batch_file){0};
}

uint64_t batch_file_size_of(const struct batch_file *file, enum buffer_kind kind) {
    uint64_t size = 0;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == kind) size += file->buffers[i].array.size;
    return size;
}

static bool check_weights(const struct batch_file *file, const struct safetensors *weights,
                          struct error *error) {
    const char *id = safetensors_metadata(weights, WEIGHTS_ID_KEY);
    if (id && file->weights_id && strcmp(id, file->weights_id) != 0)
        return fail(error, UOPD_INVALID,
                    "they were saved with another batch; save the model again, or to use them "
                    "anyway remove \"" WEIGHTS_ID_KEY "\" from the batch file");
    uint64_t start;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == BUFFER_STORED &&
            !safetensors_find(weights, &file->buffers[i].array, &start, error))
            return false;
    return true;
}

static bool in_one_folder(const char *path, const char *other) {
    size_t length = (size_t)(file_name(path) - path);
    return length == (size_t)(file_name(other) - other) && memcmp(path, other, length) == 0;
}

/* Links are followed only to the folder in which the batch file really lies, as when both files
 * are links into a cache's folder of blobs. Any other link is left, for the opening to refuse. */
static void locate_weights(const char *path, const char *name, struct bytes *found) {
    char batch[PATH_MAX], weights[PATH_MAX];
    file_beside(path, name, found);
    if (found->failed || !realpath(path, batch)) return;
    if (faccessat(AT_FDCWD, found->data, F_OK, AT_SYMLINK_NOFOLLOW) != 0) {
        found->size = 0;
        file_beside(batch, name, found);
    }
    if (found->failed || !realpath(found->data, weights) || !in_one_folder(batch, weights)) return;
    found->size = 0;
    bytes_print(found, "%s", weights);
}

bool batch_file_open_weights(const struct batch_file *file, const char *path,
                             struct safetensors *weights, struct error *error) {
    *weights = (struct safetensors){.descriptor = -1};
    if (!file->weights)
        return !batch_file_size_of(file, BUFFER_STORED) ||
               fail(error, UOPD_INVALID,
                    "%s: \"weights\" is missing; expected the file that holds the stored buffers",
                    file_label(path));
    struct bytes found = {0};
    locate_weights(path, file->weights, &found);
    bool ok = (!found.failed || fail_memory(error)) &&
              safetensors_open(weights, found.data, error) && check_weights(file, weights, error);
    bytes_free(&found);
    return ok || fail_at(error, "%s: weights %s", file_label(path), file->weights);
}

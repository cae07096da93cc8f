/* Reads one entry of a batch file: its ports, and its calls. */
#include <string.h>

#include "protocol/format/reader.h"
#include "protocol/wire/wire.h"

/* ---- Ports ---- */

static bool read_axis(void *context, const json_t *value, struct error *error) {
    (void)context;
    return json_is_null(value) || value_as_name(value, &(const char *){NULL}, error);
}

static bool read_axes(const json_t *object, uint32_t rank, const json_t **axes,
                      struct error *error) {
    *axes = json_object_get(object, "axes");
    return field_each(object, "axes", read_axis, NULL, error) &&
           (!*axes || json_array_size(*axes) == rank ||
            fail(error, UOPD_INVALID, "axes: expected a name or null for each of its %u", rank));
}

static bool read_port(struct reader *reader, enum scope scope, struct file_ports *ports,
                      const json_t *object, struct error *error) {
    struct batch_file *file = reader->file;
    uint32_t index = ports->count++;
    struct uopd_port *port = &ports->ports[index];
    struct uopd_view *view = &ports->views[index];
    const char *keys =
        file->version == 1 ? "name, dtype, shape, view" : "name, dtype, shape, view, axes";
    if (!fields_only(object, keys, error) || !read_array(object, port, error) ||
        !reader_define(reader, scope, port->name, ports->count, error) ||
        !read_axes(object, port->rank, &ports->axes[index], error))
        return false;
    if (json_object_get(object, "view")) {
        if (!read_home(reader, object, port, view, error)) return false;
    } else {
        file->buffers[file->buffer_count++] = (struct file_buffer){*port, .kind = BUFFER_ZEROS};
        *view = (struct uopd_view){.buffer = file->buffer_count, .size = port->size};
        if (!reader_define(reader, OWN_BUFFERS, port->name, view->buffer, error)) return false;
    }
    struct file_buffer *home = &file->buffers[view->buffer - 1];
    if (view->size == home->array.size) home->uses |= USED_AS_PORT;
    if (scope == OUTPUTS) return true;
    home->uses |= USED_AS_INPUT;
    reader->filled_by[view->buffer - 1] = file->entry_count;
    return true;
}

static bool read_integer_port(struct reader *reader, const json_t *object, struct error *error) {
    struct file_entry *entry = reader->entry;
    struct uopd_port *port = &entry->inputs.ports[entry->inputs.count++];
    *port = (struct uopd_port){.dtype = "i64", .size = sizeof(int64_t), .is_integer = true};
    if (++entry->integer_count > BATCH_FILE_MAX_INTEGERS)
        return fail(error, UOPD_LIMIT, "at most %d inputs are integers", BATCH_FILE_MAX_INTEGERS);
    return fields_only(object, "name, least, most", error) &&
           field_name(object, "name", &port->name, error) &&
           field_integer(object, "least", INT64_MIN, &port->least, error) &&
           field_integer(object, "most", port->least, &port->most, error) &&
           reader_define(reader, INPUTS, port->name, entry->inputs.count, error);
}

/* Variables go by the order of their names, so that the order of the inputs is not the daemon's
 * concern, and another version of the model may have another. */
static bool number_integers(struct reader *reader, struct error *error) {
    const struct file_ports *inputs = &reader->entry->inputs;
    for (uint32_t i = 0; i < inputs->count; i++) {
        const struct uopd_port *port = &inputs->ports[i];
        if (!port->is_integer) continue;
        for (const struct uopd_port *other = inputs->ports; other < inputs->ports + inputs->count;
             other++)
            inputs->views[i].input += other->is_integer && strcmp(other->name, port->name) < 0;
        if (!reader_define(reader, INTEGERS, port->name, inputs->views[i].input + 1, error))
            return false;
    }
    return true;
}

static bool read_input(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    if (json_object_get(object, "least") || json_object_get(object, "most"))
        return read_integer_port(reader, object, error);
    return read_port(reader, INPUTS, &reader->entry->inputs, object, error);
}

static bool read_output(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    return read_port(reader, OUTPUTS, &reader->entry->outputs, object, error);
}

/* ---- Calls ---- */

static bool read_call_view(void *context, const json_t *value, struct error *error) {
    struct reader *reader = context;
    struct uopd_view view = {0};
    if (!read_view(reader, value, &view, error)) return false;
    bytes_append(&reader->entry->views, &view, sizeof view);
    reader->call.view_count++;
    return !reader->entry->views.failed || fail_memory(error);
}

static bool read_call_scalar(void *context, const json_t *value, struct error *error) {
    struct reader *reader = context;
    struct uopd_scalar scalar = {0};
    uint32_t variable = 0;
    if (!(json_is_string(value) ? reader_look_up(reader, INTEGERS, value, &variable, error)
                                : value_as_integer(value, INT64_MIN, &scalar.value, error)))
        return false;
    scalar.variable = variable;
    bytes_append(&reader->entry->scalars, &scalar, sizeof scalar);
    reader->call.scalar_count++;
    return !reader->entry->scalars.failed || fail_memory(error);
}

static bool read_copy(struct reader *reader, const json_t *object, struct error *error) {
    if (!fields_only(object, "copy, to", error)) return false;
    if (!read_call_view(reader, json_object_get(object, "to"), error)) return fail_at(error, "to");
    return read_call_view(reader, json_object_get(object, "copy"), error) || fail_at(error, "copy");
}

static bool read_run(struct reader *reader, const json_t *object, struct error *error) {
    struct uopd_call *call = &reader->call;
    if (!fields_only(object, "program, views, scalars", error)) return false;
    if (!reader_look_up(reader, PROGRAMS, json_object_get(object, "program"), &call->program,
                        error))
        return fail_at(error, "program");
    struct file_program *program = &reader->file->programs[call->program - 1];
    program->call_count++;
    if (!field_each(object, "views", read_call_view, reader, error) ||
        !field_each(object, "scalars", read_call_scalar, reader, error))
        return false;
    return (program->view_count == call->view_count &&
            program->scalar_count == call->scalar_count) ||
           fail(error, UOPD_INVALID, "%s takes %u views and %u scalars, but is given %u and %u",
                program->name, program->view_count, program->scalar_count, call->view_count,
                call->scalar_count);
}

static void note_read(const struct reader *reader, const struct uopd_view *view) {
    if (view->buffer && reader->filled_by[view->buffer - 1] != reader->file->entry_count)
        reader->file->buffers[view->buffer - 1].uses |= USED_AS_LEFT;
}

static void note_accesses(const struct reader *reader) {
    struct batch_file *file = reader->file;
    const struct uopd_call *call = &reader->call;
    const uint8_t *accesses = call_accesses(file, call);
    struct uopd_batch batch = entry_batch(reader->entry);
    uint32_t first = batch.view_count - call->view_count;
    uint32_t count = call->program ? call->view_count : 2;
    for (uint32_t i = 0; i < count; i++)
        if (accesses[i] & READS) note_read(reader, &batch.views[first + i]);
    for (uint32_t i = 0; i < count; i++) {
        if (!(accesses[i] & WRITES)) continue;
        file->buffers[batch.views[first + i].buffer - 1].uses |= USED_BY_WRITER;
        if (!(accesses[i] & SCATTERS) || batch_file_is_frozen(file))
            reader->filled_by[batch.views[first + i].buffer - 1] = file->entry_count;
    }
}

static bool read_call(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    struct file_entry *entry = reader->entry;
    reader->call = (struct uopd_call){0};
    if (!(json_object_get(object, "copy") ? read_copy : read_run)(reader, object, error))
        return false;
    note_accesses(reader);
    bytes_append(&entry->calls, &reader->call, sizeof reader->call);
    if (entry->calls.failed) return fail_memory(error);
    return (entry->calls.size <= WIRE_MAX_CALLS * sizeof reader->call &&
            entry->calls.size + entry->views.size + entry->scalars.size < WIRE_MAX_BODY) ||
           fail(error, UOPD_LIMIT,
                "an entry has at most %d calls, and %d MiB with their views and scalars",
                WIRE_MAX_CALLS, WIRE_MAX_BODY >> 20);
}

/* ---- The entry ---- */

bool read_entry(struct reader *reader, const char *name, const json_t *object,
                struct error *error) {
    struct batch_file *file = reader->file;
    struct file_entry *entry = reader->entry = &file->entries[file->entry_count++];
    entry->name = name;
    entry->coupled = json_object_get(object, "coupled");
    for (enum scope scope = OWN_BUFFERS; scope < SCOPE_COUNT; scope++)
        json_object_clear(reader->numbers[scope]);
    if (!ports_allocate(&entry->inputs, json_array_size(json_object_get(object, "inputs"))) ||
        !ports_allocate(&entry->outputs, json_array_size(json_object_get(object, "outputs"))))
        return fail_memory(error);
    if (!json_object_get(object, "calls"))
        return fields_expected(NULL, "an array", error) || fail_at(error, "calls");
    if (!reader_define(reader, ENTRIES, name, file->entry_count, error) ||
        !field_each(object, "inputs", read_input, reader, error) ||
        !number_integers(reader, error) ||
        !field_each(object, "outputs", read_output, reader, error) ||
        !field_each(object, "coupled", read_axis, NULL, error) ||
        !field_each(object, "calls", read_call, reader, error))
        return false;
    for (uint32_t i = 0; i < entry->outputs.count; i++) note_read(reader, &entry->outputs.views[i]);
    if (json_object_get(object, "for")) return true;
    file->callable_buffer_count = file->buffer_count;
    return ++file->callable_count == file->entry_count ||
           fail(error, UOPD_INVALID, "it must come before the entries that have several rows");
}

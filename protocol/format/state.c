/* Reads what outlasts a run in a batch file: the arrays that a save keeps, and who changes them. */
#include <string.h>

#include "protocol/format/reader.h"
#include "protocol/format/strides.h"

#define RESERVED_NAME "__metadata__"

bool add_state(struct reader *reader, const struct uopd_port *array, struct uopd_view view,
               struct error *error) {
    struct file_ports *state = &reader->file->state;
    if (strcmp(array->name, RESERVED_NAME) == 0)
        return fail(error, UOPD_INVALID,
                    "name: safetensors keeps \"" RESERVED_NAME "\" for itself");
    state->ports[state->count] = *array;
    state->views[state->count++] = view;
    return reader_define(reader, STATE, array->name, state->count, error);
}

bool read_alias(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    struct batch_file *file = reader->file;
    const json_t *strides = json_object_get(object, "strides");
    struct uopd_port array = {0};
    struct uopd_view view = {0};
    if (!fields_only(object, "name, dtype, shape, view, strides", error) ||
        !read_array(object, &array, error))
        return false;
    struct uopd_port span = array;
    if (strides && !strides_measure(&array, strides, &span.size, error))
        return fail_at(error, "strides");
    if (!read_home(reader, object, &span, &view, error)) return false;
    if (file->buffers[view.buffer - 1].kind != BUFFER_STORED)
        return fail(error, UOPD_INVALID, "view: an alias must lie in a stored buffer");
    file->state.strides[file->state.count] = strides;
    return add_state(reader, &array, view, error);
}

/* A person's programs may write any part of a view. So their zeros count as state, but for a port
 * that each run fills before it reads it. */
static bool is_state(const struct batch_file *file, const struct file_buffer *buffer) {
    if (buffer->kind == BUFFER_SCRATCH || buffer->kind == BUFFER_POOL ||
        !(buffer->uses & (USED_BY_WRITER | USED_AS_INPUT)))
        return false;
    return buffer->kind == BUFFER_STORED || (buffer->uses & USED_AS_LEFT) ||
           !(batch_file_is_frozen(file) || (buffer->uses & USED_AS_PORT));
}

/* It is saved under its own name, or if it is a port's own buffer as ENTRY/PORT. */
static bool add_zeros(struct reader *reader, uint32_t index, const char *entry,
                      struct error *error) {
    struct file_buffer *buffer = &reader->file->buffers[index];
    if (!buffer->is_state || buffer->saved_name) return true;
    json_t *numbers = reader->numbers[STATE];
    struct uopd_port array = buffer->array;
    struct bytes name = {0};
    bytes_print(&name, "%s%s%s", entry, *entry ? "/" : "", array.name);
    while (!name.failed &&
           (json_object_get(numbers, name.data) || strcmp(name.data, RESERVED_NAME) == 0))
        bytes_print(&name, "_");
    array.name = name.data;
    struct uopd_view whole = {.buffer = index + 1, .size = array.size};
    bool ok = (!name.failed || fail_memory(error)) && add_state(reader, &array, whole, error);
    if (ok) { /* the table's copy of the name lasts as long as the file */
        buffer->saved_name = json_object_iter_key(json_object_iter_at(numbers, name.data));
        reader->file->state.ports[reader->file->state.count - 1].name = buffer->saved_name;
    }
    bytes_free(&name);
    return ok;
}

static bool holds_state(const struct file_buffer *buffer) {
    return buffer->is_state || buffer->kind == BUFFER_POOL;
}

static bool changes_state(const struct batch_file *file, const struct file_entry *entry) {
    struct uopd_batch batch = entry_batch(entry);
    for (uint32_t call = 0, view = 0; call < batch.call_count; call++)
        for (uint32_t i = 0; i < batch.calls[call].view_count; i++, view++)
            if ((call_accesses(file, &batch.calls[call])[i] & WRITES) &&
                holds_state(&file->buffers[batch.views[view].buffer - 1]))
                return true;
    for (uint32_t i = 0; i < entry->inputs.count; i++) {
        uint32_t buffer = entry->inputs.views[i].buffer;
        if (buffer && file->buffers[buffer - 1].is_state) return true;
    }
    return false;
}

bool find_state(struct reader *reader, struct error *error) {
    struct batch_file *file = reader->file;
    struct file_entry *end = file->entries + file->callable_count;
    for (uint32_t i = 0; i < file->buffer_count; i++) {
        if (file->buffers[i].kind == BUFFER_EXTERNAL && (file->buffers[i].uses & USED_BY_WRITER))
            return fail(error, UOPD_INVALID, "buffer \"%s\" is external, but a call writes to it",
                        file->buffers[i].array.name);
        file->buffers[i].is_state = is_state(file, &file->buffers[i]);
        if (i < file->listed_buffer_count && !add_zeros(reader, i, "", error)) return false;
    }
    for (struct file_entry *entry = file->entries; entry < end; entry++) {
        entry->changes_state |= changes_state(file, entry);
        for (uint32_t i = 0; i < entry->outputs.count; i++)
            if (!add_zeros(reader, entry->outputs.views[i].buffer - 1, entry->name, error))
                return false;
    }
    uint32_t arrays = file->state.count;
    for (struct file_entry *entry = file->entries; entry < end; entry++) {
        entry->first_array = arrays;
        arrays += entry->inputs.count + entry->outputs.count;
    }
    file->state_numbers = json_incref(reader->numbers[STATE]);
    return true;
}

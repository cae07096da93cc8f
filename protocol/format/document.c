#include "protocol/format/document.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/base/files.h"
#include "protocol/format/reader.h"
#include "protocol/wire/wire.h"

static bool read_buffer(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    struct batch_file *file = reader->file;
    struct file_buffer *buffer = &file->buffers[file->buffer_count++];
    const char *kind = json_string_value(json_object_get(object, "kind"));
    bool is_pool = reader->together && kind && strcmp(kind, buffer_kind_names[BUFFER_POOL]) == 0;
    const char *keys = is_pool ? "name, kind, dtype, shape, constant, state, of, lines"
                               : "name, kind, dtype, shape, constant, state";
    bool is_state;
    if (!fields_only(object, keys, error) || !read_array(object, &buffer->array, error) ||
        !field_name(object, "kind", &kind, error))
        return false;
    while (strcmp(kind, buffer_kind_names[buffer->kind]) != 0)
        if (++buffer->kind == (reader->together ? BUFFER_KIND_COUNT : BUFFER_POOL))
            return fail(error, UOPD_INVALID,
                        "kind: \"%s\" is not stored, zeros, scratch or external", kind);
    if (!field_flag(object, "constant", &buffer->is_constant, error) ||
        !field_flag(object, "state", &is_state, error))
        return false;
    if (is_state) buffer->uses |= USED_BY_WRITER | USED_AS_LEFT;
    if (buffer->kind == BUFFER_STORED) buffer->saved_name = buffer->array.name;
    struct uopd_view whole = {.buffer = file->buffer_count, .size = buffer->array.size};
    return reader_define(reader, BUFFERS, buffer->array.name, whole.buffer, error) &&
           (buffer->kind != BUFFER_STORED || add_state(reader, &buffer->array, whole, error));
}

static bool read_version(const json_t *document, int64_t *version, struct error *error) {
    if (!json_object_get(document, "uopd_batch"))
        return fail(error, UOPD_INVALID,
                    "it is not a batch file, which would have \"uopd_batch\": %d",
                    BATCH_FILE_VERSION);
    if (!field_integer(document, "uopd_batch", 1, version, error)) return false;
    return *version <= BATCH_FILE_VERSION ||
           fail(error, UOPD_INVALID,
                "uopd_batch: the file has version %ld, and this uopd reads up to %d; upgrade uopd",
                *version, BATCH_FILE_VERSION);
}

static bool read_device(const json_t *object, struct uopd_device *device, struct error *error) {
    const char *name, *architecture;
    int64_t wave_size, workgroups = 0;
    if (!fields_only(object, "name, architecture, wave_size, workgroups", error) ||
        (json_object_get(object, "workgroups") &&
         !field_integer(object, "workgroups", 1, &workgroups, error)) ||
        !field_name(object, "name", &name, error) ||
        !field_name(object, "architecture", &architecture, error) ||
        !field_integer(object, "wave_size", 1, &wave_size, error))
        return false;
    snprintf(device->name, sizeof device->name, "%s", name);
    snprintf(device->architecture, sizeof device->architecture, "%s", architecture);
    device->wave_size = (uint32_t)wave_size;
    device->workgroups = (uint32_t)workgroups;
    return true;
}

static bool read_weights(struct batch_file *file, struct error *error) {
    if (!json_object_get(file->document, "weights")) return true;
    if (!field_name(file->document, "weights", &file->weights, error)) return false;
    if (strchr(file->weights, '/'))
        return fail(error, UOPD_INVALID,
                    "weights: \"%s\" is a path; expected the name of a file in the same folder",
                    file->weights);
    return (!json_object_get(file->document, WEIGHTS_ID_KEY) ||
            field_name(file->document, WEIGHTS_ID_KEY, &file->weights_id, error)) &&
           (!json_object_get(file->document, SAVED_AS_KEY) ||
            field_name(file->document, SAVED_AS_KEY, &file->saved_as, error));
}

static bool read_named_entry(void *context, const json_t *object, struct error *error) {
    struct reader *reader = context;
    const char *name, *keys = !reader->together ? "name, inputs, outputs, coupled, calls"
                              : json_object_get(object, "for")
                                  ? "name, inputs, outputs, for, rows, roster, calls"
                                  : "name, inputs, outputs, reach, calls";
    return fields_only(object, keys, error) && field_name(object, "name", &name, error) &&
           read_entry(reader, name, object, error) &&
           (!reader->together || together_read_entry(reader, object, error));
}

static size_t count_in(const json_t *object, const char *key) {
    return json_array_size(json_object_get(object, key));
}

static size_t port_count(const json_t *entry) {
    return count_in(entry, "inputs") + count_in(entry, "outputs");
}

static bool allocate(struct reader *reader, struct error *error) {
    struct batch_file *file = reader->file;
    const json_t *document = file->document, *entries = json_object_get(document, "entries");
    size_t listed = count_in(document, "buffers"), buffers = listed + port_count(document);
    if (json_array_size(entries) > WIRE_MAX_ENTRIES)
        return fail(error, UOPD_LIMIT, "a model has at most %d entries", WIRE_MAX_ENTRIES);
    for (size_t i = 0; i < json_array_size(entries); i++)
        buffers += port_count(json_array_get(entries, i));
    size_t programs = json_object_size(json_object_get(document, "programs"));
    if (MAX(buffers, programs) >= WIRE_MAX_ID)
        return fail(error, UOPD_LIMIT, "a model has at most %d programs, and buffers and ports",
                    WIRE_MAX_ID - 1);
    file->buffers = calloc(buffers + 1, sizeof *file->buffers);
    file->programs = calloc(programs + 1, sizeof *file->programs);
    file->entries = calloc(json_array_size(entries) + 1, sizeof *file->entries);
    reader->filled_by = calloc(buffers + 1, sizeof *reader->filled_by);
    bool ok = file->buffers && file->programs && file->entries && reader->filled_by &&
              ports_allocate(&file->state, buffers + count_in(document, "aliases"));
    for (int scope = 0; ok && scope < SCOPE_COUNT; scope++)
        ok = (reader->numbers[scope] = json_object()) != NULL;
    return ok || fail_memory(error);
}

/* Version 1 is one entry, whose members are the document's own. */
static bool read_entries(struct reader *reader, struct error *error) {
    const json_t *document = reader->file->document;
    if (reader->file->version == 1) return read_entry(reader, "main", document, error);
    if (!count_in(document, "entries"))
        return fields_expected(json_object_get(document, "entries"), "one or more", error) ||
               fail_at(error, "entries");
    return field_each(document, "entries", read_named_entry, reader, error);
}

/* Each part names only what the parts before it define, whatever their order in the text. */
static bool read_document(struct reader *reader, struct error *error) {
#define COMMON_KEYS "uopd_batch, made_for, weights, " WEIGHTS_ID_KEY ", buffers, programs, "
    static const char *const keys[BATCH_FILE_VERSION] = {
        COMMON_KEYS "inputs, outputs, calls", COMMON_KEYS "entries, aliases, pad",
        COMMON_KEYS "entries, aliases, pad, together, unscheduled, " SAVED_AS_KEY};
    struct batch_file *file = reader->file;
    const json_t *document = file->document, *made_for = json_object_get(document, "made_for");
    if (!read_version(document, &file->version, error) ||
        !fields_only(document, keys[file->version - 1], error) || !allocate(reader, error))
        return false;
    if (made_for && !read_device(made_for, &file->made_for, error))
        return fail_at(error, "made_for");
    if (!field_each(document, "buffers", read_buffer, reader, error)) return false;
    file->listed_buffer_count = file->buffer_count;
    if (reader->together && !together_read_pool(reader, error)) return false;
    if (!read_programs(reader, json_object_get(document, "programs"), error))
        return fail_at(error, "programs");
    return field_each(document, "aliases", read_alias, reader, error) &&
           read_weights(file, error) && field_flag(document, "pad", &file->pads, error) &&
           read_entries(reader, error);
}

/* A description has no calls, so what they would show comes after it. */
static bool take_traits(struct batch_file *file, struct cursor traits, struct error *error) {
    if (traits.size != (size_t)file->buffer_count + file->entry_count)
        return fail(error, UOPD_INVALID, "its description has the wrong length");
    for (uint32_t i = 0; i < file->buffer_count; i++)
        cursor_read(&traits, &file->buffers[i].uses, 1);
    for (uint32_t i = 0; i < file->entry_count; i++)
        file->entries[i].changes_state = traits.data[i];
    return true;
}

static bool read_file(struct batch_file *file, const json_t *together, const struct cursor *traits,
                      struct error *error) {
    struct reader reader = {.file = file, .together = together};
    bool ok = read_document(&reader, error) && (!traits || take_traits(file, *traits, error)) &&
              find_state(&reader, error);
    for (int scope = 0; scope < SCOPE_COUNT; scope++) json_decref(reader.numbers[scope]);
    free(reader.filled_by);
    return ok;
}

static bool parse(struct cursor text, const struct cursor *traits, struct batch_file *file,
                  struct error *error) {
    *file = (struct batch_file){0};
    return fields_parse(text, &file->document, error) && read_file(file, NULL, traits, error);
}

bool batch_file_take_together(struct batch_file *file, struct error *error) {
    const json_t *together = json_object_get(file->document, "together");
    if (!together) return true;
    json_t *unfolded = together_unfold(file->document, error);
    batch_file_free(file);
    file->document = unfolded;
    return (unfolded && read_file(file, together, NULL, error)) || fail_at(error, "together");
}

bool batch_file_parse(struct cursor text, struct batch_file *file, struct error *error) {
    return parse(text, NULL, file, error);
}

bool batch_file_parse_description(struct cursor description, struct batch_file *file,
                                  struct error *error) {
    size_t length = description.size ? strnlen(description.data, description.size) : 0;
    struct cursor text = {description.data, length};
    if (length < description.size) cursor_take(&description, length + 1, 1);
    return parse(text, &description, file, error);
}

bool batch_file_read(const char *path, struct batch_file *file, struct error *error) {
    *file = (struct batch_file){0};
    struct bytes text = {0};
    bool ok = file_read(path, BATCH_FILE_MAX_SIZE, &text, error) &&
              batch_file_parse((struct cursor){text.data, text.size}, file, error);
    bytes_free(&text);
    return ok || fail_at(error, "%s", file_label(path));
}

#include "protocol/format/description.h"

#include <string.h>

static json_t *describe_entry(const char *name, const json_t *entry) {
    return json_pack("{ss sO* sO* s[]}", "name", name, "inputs", json_object_get(entry, "inputs"),
                     "outputs", json_object_get(entry, "outputs"), "calls");
}

static bool is_described(const struct file_buffer *buffer) {
    return buffer->kind == BUFFER_STORED || buffer->kind == BUFFER_ZEROS;
}

static json_t *describe(const struct batch_file *file) {
    const json_t *document = file->document, *given = json_object_get(document, "entries");
    json_t *buffers = json_array(), *entries = json_array();
    int failures = 0;
    for (uint32_t i = 0; i < file->listed_buffer_count; i++)
        if (is_described(&file->buffers[i]))
            failures +=
                json_array_append(buffers, json_array_get(json_object_get(document, "buffers"), i));
    for (uint32_t i = 0; i < file->callable_count; i++)
        failures += json_array_append_new(
            entries,
            describe_entry(file->entries[i].name, given ? json_array_get(given, i) : document));
    json_t *description =
        json_pack("{si so so sO* sO* sb}", "uopd_batch", BATCH_FILE_VERSION, "buffers", buffers,
                  "entries", entries, "aliases", json_object_get(document, "aliases"), "made_for",
                  json_object_get(document, "made_for"), "pad", file->pads);
    if (!failures) return description;
    json_decref(description);
    return NULL;
}

static int append_text(const char *text, size_t size, void *bytes) {
    bytes_append(bytes, text, size);
    return 0;
}

void description_write(const struct batch_file *file, struct bytes *description) {
    json_t *document = describe(file);
    if (!document || json_dump_callback(document, append_text, description, JSON_COMPACT) != 0)
        description->failed = true;
    json_decref(document);
    bytes_append(description, "", 1);
    for (uint32_t i = 0; i < file->callable_buffer_count; i++)
        if (is_described(&file->buffers[i])) bytes_append(description, &file->buffers[i].uses, 1);
    for (uint32_t i = 0; i < file->callable_count; i++)
        bytes_append(description, &file->entries[i].changes_state, 1);
}

/* ---- Keys ---- */

static uint64_t with_number(uint64_t key, uint64_t number) {
    return hash_bytes((uint64_t[]){key, number}, 2 * sizeof key);
}

static uint64_t with_text(uint64_t key, const char *text) {
    return with_number(key, text ? hash_bytes(text, strlen(text)) : 0);
}

static uint64_t with_port(uint64_t key, const struct uopd_port *port) {
    return with_text(with_text(key, port->name), port_describe(port).text);
}

uint64_t key_of_state(const struct batch_file *file, uint32_t index) {
    const json_t *strides = file->state.strides[index];
    uint64_t key = with_port(0, &file->state.ports[index]);
    for (size_t axis = 0; axis < json_array_size(strides); axis++)
        key = with_number(key, (uint64_t)(int64_t)json_number_value(json_array_get(strides, axis)));
    return key;
}

uint64_t key_of_port(const struct batch_file *file, const struct file_entry *entry,
                     const struct file_ports *ports, uint32_t index) {
    bool is_input = ports == &entry->inputs;
    uint32_t buffer = ports->views[index].buffer;
    uint64_t key = with_port(with_text(is_input, entry->name), &ports->ports[index]);
    for (uint32_t axis = 0; file->pads && axis < ports->ports[index].rank; axis++)
        key = with_text(key, axis_name(ports, index, axis));
    return with_number(key,
                       is_input && buffer && (file->buffers[buffer - 1].uses & USED_BY_WRITER));
}

uint64_t key_of_entry(const struct batch_file *file, const struct file_entry *entry) {
    uint64_t ports = 0;
    for (uint32_t i = 0; i < entry->inputs.count; i++)
        ports += key_of_port(file, entry, &entry->inputs, i);
    for (uint32_t i = 0; i < entry->outputs.count; i++)
        ports += key_of_port(file, entry, &entry->outputs, i);
    uint64_t key = with_number(with_text(ports, entry->name), entry->changes_state);
    return with_number(key, entry_inputs_overlap(entry));
}

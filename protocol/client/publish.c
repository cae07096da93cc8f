#include "protocol/client/publish.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/base/files.h"
#include "protocol/client/model.h"
#include "protocol/format/families.h"

static bool copy_name(char target[WIRE_NAME_SIZE], const char *name, struct error *error) {
    if (!is_model_name(name))
        return fail(error, UOPD_INVALID, "\"%.80s\" will not do: " MODEL_NAME_RULE, name);
    memcpy(target, name, strlen(name) + 1);
    return true;
}

/* ---- The description: the batch file, less all that only the daemon needs ---- */

static json_t *describe_entry(const char *name, const json_t *entry) {
    return json_pack("{ss sO* sO* s[]}", "name", name, "inputs", json_object_get(entry, "inputs"),
                     "outputs", json_object_get(entry, "outputs"), "calls");
}

static json_t *describe(const struct batch_file *file) {
    const json_t *document = file->document, *given = json_object_get(document, "entries");
    json_t *buffers = json_array(), *entries = json_array();
    int failures = 0;
    for (uint32_t i = 0; i < file->listed_buffer_count; i++)
        if (file->buffers[i].kind != BUFFER_SCRATCH)
            failures +=
                json_array_append(buffers, json_array_get(json_object_get(document, "buffers"), i));
    for (uint32_t i = 0; i < file->entry_count; i++)
        failures += json_array_append_new(
            entries,
            describe_entry(file->entries[i].name, given ? json_array_get(given, i) : document));
    json_t *description = json_pack("{si so so sO* sb}", "uopd_batch", BATCH_FILE_VERSION,
                                    "buffers", buffers, "entries", entries, "aliases",
                                    json_object_get(document, "aliases"), "pad", file->pads);
    if (!failures) return description;
    json_decref(description);
    return NULL;
}

/* ---- The request ---- */

static enum wire_role role_of(const struct file_buffer *buffer) {
    bool is_state = buffer_is_state(buffer);
    if (buffer->kind == BUFFER_ZEROS) return is_state ? ROLE_ZEROS : ROLE_PORT;
    return is_state || strcmp(buffer->array.name, RANDOM_KEY) == 0 ? ROLE_STATE : ROLE_STORED;
}

/* Scratch is left out, here as in the description, so `parts` gets each other buffer's index. */
static void list_buffers(const struct instance *instance, struct wire_model *header,
                         uint32_t *parts, struct bytes *wire) {
    for (uint32_t i = 0; i < instance->file.buffer_count; i++) {
        const struct file_buffer *buffer = &instance->file.buffers[i];
        if (buffer->kind == BUFFER_SCRATCH) continue;
        struct wire_model_buffer listed = {instance->buffers[i].view.buffer, role_of(buffer)};
        bytes_append(wire, &listed, sizeof listed);
        parts[i] = header->buffer_count++;
    }
}

static void list_ports(const struct file_ports *ports, const char *axis, const uint32_t *parts,
                       struct wire_model *header, struct bytes *wire) {
    for (uint32_t i = 0; i < ports->count; i++) {
        if (ports->ports[i].is_integer) continue;
        const struct uopd_view *view = &ports->views[i];
        struct wire_port port = {parts[view->buffer - 1], rows_outer(ports, i, axis), view->offset,
                                 view->size};
        bytes_append(wire, &port, sizeof port);
        header->port_count++;
    }
}

static void list_entries(const struct instance *instance, const struct kinship *kin,
                         struct bytes *wire) {
    for (uint32_t i = 0; i < instance->file.entry_count; i++) {
        const struct file_entry *entry = &instance->file.entries[i];
        struct wire_entry listed = {instance->batches[i], kin[i].family, .rows = kin[i].rows};
        if (listed.family) {
            listed.input_count = entry->inputs.count - entry->integer_count;
            listed.output_count = entry->outputs.count;
        }
        bytes_append(wire, &listed, sizeof listed);
    }
}

static int append_text(const char *text, size_t size, void *bytes) {
    bytes_append(bytes, text, size);
    return 0;
}

static bool publish(const struct instance *instance, struct wire_model *header,
                    const struct kinship *kin, const char *axis, struct error *error) {
    const struct batch_file *file = &instance->file;
    uint32_t *parts = calloc(file->buffer_count + 1, sizeof *parts);
    json_t *description = describe(file);
    struct bytes wire = {0};
    bytes_append(&wire, header, sizeof *header);
    if (parts) list_buffers(instance, header, parts, &wire);
    list_entries(instance, kin, &wire);
    for (uint32_t i = 0; parts && i < file->entry_count; i++) {
        if (!kin[i].family) continue;
        list_ports(&file->entries[i].inputs, axis, parts, header, &wire);
        list_ports(&file->entries[i].outputs, axis, parts, header, &wire);
    }
    bool ok = parts && description &&
              json_dump_callback(description, append_text, &wire, JSON_COMPACT) == 0 &&
              !wire.failed;
    if (ok) memcpy(wire.data, header, sizeof *header);
    ok = (ok || fail_memory(error)) && session_ask(instance->session, REQUEST_MODEL_PUBLISH,
                                                   FRAME_ANSWER, BODY_IN(wire), NULL, error);
    bytes_free(&wire);
    json_decref(description);
    free(parts);
    return ok;
}

bool publish_file(uopd_session *session, const char *name, const char *path,
                  const struct uopd_publish_options *options, load_progress *on_progress,
                  struct error *error) {
    struct wire_model header = {.shared = options && options->share,
                                .transient = options && options->transient};
    const char *axis = options ? options->together : NULL;
    struct kinship kin[WIRE_MAX_ENTRIES] = {{0}};
    struct batch_file file = {0};
    struct safetensors weights = {.descriptor = -1};
    struct instance *instance = NULL;
    bool ok = copy_name(header.name, name, error) && batch_file_read(path, &file, error) &&
              weights_open(&file, path, &weights, error);
    header.entry_count = file.entry_count;
    ok = ok && (((!axis || families_find(&file, axis, kin, error)) &&
                 (instance = instance_load(session, &file, &weights, on_progress, error)) &&
                 publish(instance, &header, kin, axis, error)) ||
                fail_at(error, "%s", file_label(path)));
    instance_let_go(instance);
    safetensors_close(&weights);
    batch_file_free(&file);
    return ok;
}

enum uopd_status uopd_model_publish(uopd_session *session, const char *name, const char *path,
                                    const struct uopd_publish_options *options) {
    struct error error;
    return conclude(publish_file(session, name, path, options, NULL, &error), &error);
}

enum uopd_status uopd_model_unload(uopd_session *session, const char *name) {
    struct error error;
    struct wire_name wire = {0};
    return conclude(
        copy_name(wire.name, name, &error) &&
            session_ask(session, REQUEST_MODEL_UNLOAD, FRAME_ANSWER, BODY_OF(wire), NULL, &error),
        &error);
}

struct instance *attach_by_name(uopd_session *session, const char *name, struct error *error) {
    struct wire_name wire = {0};
    struct bytes text = {0};
    struct creation creation = {OBJECT_ATTACHMENT, REQUEST_MODEL_ATTACH, &wire, sizeof wire,
                                .answer = &text};
    struct batch_file file = {0};
    struct instance *instance = NULL;
    uint32_t attachment;
    if (!copy_name(wire.name, name, error) ||
        !session_create(session, creation, &attachment, error))
        return NULL;
    if (batch_file_parse(BODY_IN(text), &file, error)) {
        instance = instance_of_attachment(session, &file, attachment, error);
    } else {
        error_locate(error, "model \"%s\"", name);
        session_destroy(session, OBJECT_ATTACHMENT, attachment);
    }
    batch_file_free(&file);
    bytes_free(&text);
    return instance;
}

enum uopd_status uopd_model_attach(uopd_session *session, const char *name, uopd_model **model) {
    struct error error;
    return conclude(model_of(attach_by_name(session, name, &error), NULL, model, &error), &error);
}

#include "protocol/client/publish.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/files.h"
#include "protocol/client/model.h"
#include "protocol/format/description.h"
#include "protocol/format/families.h"

static _Thread_local char last_warning[2048];

const char *uopd_publish_warning(void) {
    return last_warning;
}

/* ---- Names ---- */

static bool find_user(const char *text, size_t length, uint32_t *user) {
    char name[256], room[16 << 10], *end;
    struct passwd account, *found = NULL;
    snprintf(name, sizeof name, "%.*s", (int)MIN(length, sizeof name), text);
    getpwnam_r(name, &account, room, sizeof room, &found);
    unsigned long number = strtoul(name, &end, 10);
    *user = found ? found->pw_uid : (uint32_t)number;
    return found || (end != name && !*end && number < WIRE_ANY_USER);
}

/* Reads NAME, or USER/NAME. */
static bool read_name(const char *text, char target[WIRE_NAME_SIZE], uint32_t *user,
                      struct error *error) {
    const char *slash = strchr(text, '/'), *name = slash ? slash + 1 : text;
    *user = WIRE_ANY_USER;
    if (slash && !find_user(text, (size_t)(slash - text), user))
        return fail(
            error, UOPD_INVALID,
            "\"%.80s\" will not do: what comes before the slash is no user, and " MODEL_NAME_RULE,
            text);
    if (!is_model_name(name))
        return fail(error, UOPD_INVALID, "\"%.80s\" will not do: " MODEL_NAME_RULE, text);
    memcpy(target, name, strlen(name) + 1);
    return true;
}

/* ---- The request ---- */

static enum wire_role role_of(const struct file_buffer *buffer, bool from_weights) {
    if (buffer->kind == BUFFER_POOL) return ROLE_POOL;
    if (buffer->kind == BUFFER_ZEROS && !from_weights)
        return buffer->is_state ? ROLE_ZEROS : ROLE_PORT;
    if (stream_suffix(buffer->array.name, RANDOM_KEY))
        return buffer->array.size == 2 * sizeof(uint32_t) ? ROLE_SEED : ROLE_STATE;
    return buffer->is_state ? ROLE_STATE : ROLE_STORED;
}

/* From a buffer's index plus one to its part's, and from 0 to 0. */
static uint32_t part_number(const uint32_t *parts, uint32_t number) {
    return number ? parts[number - 1] + 1 : 0;
}

/* Scratch is left out, so `parts` gets each other buffer's index. */
static void list_buffers(const struct instance *instance, struct wire_model *header,
                         uint32_t *parts, struct bytes *wire) {
    const struct batch_file *file = &instance->file;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        parts[i] = file->buffers[i].kind == BUFFER_SCRATCH ? WIRE_MAX_ID : header->buffer_count++;
    for (uint32_t i = 0; i < file->buffer_count; i++) {
        const struct file_buffer *buffer = &file->buffers[i];
        struct wire_model_buffer listed = {
            instance->buffers[i].view.buffer, role_of(buffer, instance->buffers[i].from_weights),
            part_number(parts, buffer->pool), buffer->lines, buffer->array.size};
        if (buffer->kind != BUFFER_SCRATCH) bytes_append(wire, &listed, sizeof listed);
    }
    header->pool = file->pool;
    header->pool.page_table = part_number(parts, file->pool.page_table);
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
                         const uint32_t *parts, struct bytes *wire) {
    for (uint32_t i = 0; i < instance->file.entry_count; i++) {
        const struct file_entry *entry = &instance->file.entries[i];
        struct wire_entry listed = {instance->batches[i],
                                    kin[i].family,
                                    .rows = kin[i].rows,
                                    .roster = part_number(parts, entry->roster),
                                    .key = key_of_entry(&instance->file, entry),
                                    .reach = entry->reach};
        if (listed.family) {
            listed.input_count = entry->inputs.count - entry->integer_count;
            listed.output_count = entry->outputs.count;
        }
        bytes_append(wire, &listed, sizeof listed);
    }
}

static void list_array(uint64_t key, const struct uopd_view *view, const uint32_t *parts,
                       struct wire_model *header, struct bytes *wire) {
    struct wire_array array = {key, view->offset, view->size,
                               .buffer = view->buffer ? parts[view->buffer - 1] : UINT32_MAX};
    bytes_append(wire, &array, sizeof array);
    header->array_count++;
}

/* They go in the order that each entry's `first_array` expects. */
static void list_arrays(const struct batch_file *file, const uint32_t *parts,
                        struct wire_model *header, struct bytes *wire) {
    for (uint32_t i = 0; i < file->state.count; i++)
        list_array(key_of_state(file, i), &file->state.views[i], parts, header, wire);
    for (const struct file_entry *entry = file->entries;
         entry < file->entries + file->callable_count; entry++) {
        const struct file_ports *inputs = &entry->inputs, *outputs = &entry->outputs;
        for (uint32_t i = 0; i < inputs->count; i++)
            list_array(key_of_port(file, entry, inputs, i), &inputs->views[i], parts, header, wire);
        for (uint32_t i = 0; i < outputs->count; i++)
            list_array(key_of_port(file, entry, outputs, i), &outputs->views[i], parts, header,
                       wire);
    }
}

static void keep_warnings(const struct instance *instance, const struct bytes *answer) {
    struct error told; /* which makes the daemon's text printable */
    error_set(&told, UOPD_OK, "%s", answer->size ? answer->data : "");
    snprintf(last_warning, sizeof last_warning, "%s%s%s", instance->warning,
             *instance->warning && *told.text ? "\n" : "", told.text);
}

static bool publish(const struct instance *instance, struct wire_model *header,
                    const struct kinship *kin, const char *axis, struct error *error) {
    const struct batch_file *file = &instance->file;
    uint32_t *parts = calloc(file->buffer_count + 1, sizeof *parts);
    if (!parts) return fail_memory(error);
    struct bytes wire = {0}, answer = {0};
    header->entry_count = file->entry_count;
    bytes_append(&wire, header, sizeof *header);
    list_buffers(instance, header, parts, &wire);
    list_entries(instance, kin, parts, &wire);
    for (uint32_t i = 0; i < file->entry_count; i++) {
        if (!kin[i].family) continue;
        list_ports(&file->entries[i].inputs, axis, parts, header, &wire);
        list_ports(&file->entries[i].outputs, axis, parts, header, &wire);
    }
    list_arrays(file, parts, header, &wire);
    description_write(file, &wire);
    if (!wire.failed) memcpy(wire.data, header, sizeof *header);
    bool ok = (!wire.failed || fail_memory(error)) &&
              session_ask(instance->session, REQUEST_MODEL_PUBLISH, FRAME_ANSWER, BODY_IN(wire),
                          &answer, error);
    if (ok) keep_warnings(instance, &answer);
    bytes_free(&answer);
    bytes_free(&wire);
    free(parts);
    return ok;
}

/* Without an axis, callers run together if the file was made for that. */
static bool find_kin(struct batch_file *file, const char *axis, struct kinship *kin,
                     struct error *error) {
    if (axis) return families_find(file, axis, kin, error);
    if (!batch_file_take_together(file, error)) return false;
    families_of_together(file, kin);
    return true;
}

bool publish_file(uopd_session *session, const char *name, const char *path,
                  const struct uopd_publish_options *options, struct load_extras extras,
                  struct error *error) {
    struct wire_model header = {.share = options ? (uint16_t)options->share : 0,
                                .transient = options && options->transient};
    const char *axis = options ? options->together : NULL;
    struct kinship kin[WIRE_MAX_ENTRIES] = {{0}};
    struct batch_file file = {0};
    struct safetensors weights = {.descriptor = -1};
    struct instance *instance = NULL;
    *last_warning = '\0';
    bool ok = read_name(name, header.name, &header.user, error) &&
              batch_file_read(path, &file, error) && weights_open(&file, path, &weights, error);
    ok = ok && ((find_kin(&file, axis, kin, error) &&
                 (instance = instance_load(session, &file, &weights, extras, error)) &&
                 publish(instance, &header, kin, axis, error)) ||
                fail_at(error, "%s", file_label(path)));
    instance_let_go(instance);
    safetensors_close(&weights);
    batch_file_free(&file);
    return ok;
}

enum uopd_status uopd_model_publish(uopd_session *session, const char *name, const char *path,
                                    const struct uopd_publish_options *options) {
    return uopd_model_publish_external(session, name, path, NULL, options);
}

enum uopd_status uopd_model_publish_external(uopd_session *session, const char *name,
                                             const char *path, const char *external,
                                             const struct uopd_publish_options *options) {
    struct error error;
    struct load_extras extras = {.external = external};
    return conclude(publish_file(session, name, path, options, extras, &error), &error);
}

enum uopd_status uopd_model_unload(uopd_session *session, const char *name) {
    struct error error;
    struct wire_name wire = {0};
    return conclude(
        read_name(name, wire.name, &wire.user, &error) &&
            session_ask(session, REQUEST_MODEL_UNLOAD, FRAME_ANSWER, BODY_OF(wire), NULL, &error),
        &error);
}

/* For a request that makes an attachment, and answers with the description of its model. */
static struct instance *attach(uopd_session *session, struct creation creation,
                               struct error *error) {
    struct bytes text = {0};
    struct batch_file file = {0};
    struct instance *instance = NULL;
    uint32_t attachment;
    creation.answer = &text;
    if (!session_create(session, creation, &attachment, error)) return NULL;
    if (batch_file_parse_description(BODY_IN(text), &file, error)) {
        instance = instance_of_attachment(session, &file, attachment, error);
    } else {
        error_locate(error, "the model's description");
        session_destroy(session, OBJECT_ATTACHMENT, attachment);
    }
    batch_file_free(&file);
    bytes_free(&text);
    return instance;
}

struct instance *attach_by_name(uopd_session *session, const char *name, struct error *error) {
    struct wire_name wire = {0};
    struct creation creation = {OBJECT_ATTACHMENT, REQUEST_MODEL_ATTACH, &wire,
                                .head_size = sizeof wire};
    return read_name(name, wire.name, &wire.user, error) ? attach(session, creation, error) : NULL;
}

enum uopd_status uopd_model_attach(uopd_session *session, const char *name, uopd_model **model) {
    struct error error;
    return conclude(model_of(attach_by_name(session, name, &error), NULL, model, &error), &error);
}

/* ---- Forks ---- */

/* The origin's session is kept, so its state stays as it is until the daemon has copied that. */
static struct instance *fork_instance(struct instance *origin, uopd_session *session,
                                      struct error *error) {
    struct wire_object offered = {.id = origin->attachment};
    struct wire_fork wire = {0};
    struct bytes secret = {0};
    bool ok = session_ask(origin->session, REQUEST_MODEL_OFFER, FRAME_ANSWER, BODY_OF(offered),
                          &secret, error);
    for (uint32_t i = 0; ok && i < origin->file.buffer_count; i++)
        ok = state_check_whole(origin, i, error);
    cursor_read(&BODY_IN(secret), &wire.secret, sizeof wire.secret);
    bytes_free(&secret);
    struct creation creation = {OBJECT_ATTACHMENT, REQUEST_MODEL_FORK, &wire,
                                .head_size = sizeof wire};
    return ok ? attach(session, creation, error) : NULL;
}

enum uopd_status uopd_model_fork(uopd_model *model, uopd_session *session, uopd_model **fork) {
    struct instance *origin = model->instance;
    struct error error;
    *fork = NULL;
    if (!origin->attachment)
        return conclude(fail(&error, UOPD_INVALID,
                             "only an attached model can be forked; make this one resident with "
                             "`uopd load`, and attach to it"),
                        &error);
    if (!state_keep(origin, STATE_READ, &error)) return conclude(false, &error);
    struct instance *instance = fork_instance(origin, session, &error);
    session_release(origin->session);
    return conclude(model_of(instance, NULL, fork, &error), &error);
}

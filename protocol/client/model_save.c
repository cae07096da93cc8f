/* Saves a model as two files, each of which is replaced atomically.
 *
 * No call renames two files at once. But the batch file's text depends only on the model's
 * structure, so saving new state over old changes only the weights; and where the structure does
 * change, the id in both files exposes a pair that a crash left half replaced. */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol/base/files.h"
#include "protocol/client/model.h"

struct saving {
    const struct instance *instance;
    const char *path;
    struct bytes weights_path, text;
    char id[17];
    uint32_t *stored, stored_count; /* indexes into the state, in the order of the weights file */
    struct draft batch, weights;
};

/* ---- The batch file's layout: a line for each port, buffer, call and uop ---- */

static int append_json(const char *piece, size_t size, void *text) {
    bytes_append(text, piece, size);
    return 0;
}

static void print_on_one_line(const json_t *value, struct bytes *text) {
    if (json_dump_callback(value, append_json, text, JSON_ENCODE_ANY) != 0) text->failed = true;
}

/* Spreads an array or object over lines. Below the top, only arrays, entries and programs are
 * spread. */
static void print_spread(json_t *container, int depth, struct bytes *text) {
    bool is_object = json_is_object(container);
    void *member = json_object_iter(container);
    size_t count = is_object ? json_object_size(container) : json_array_size(container);
    bytes_print(text, is_object ? "{" : "[");
    for (size_t i = 0; i < count; i++, member = json_object_iter_next(container, member)) {
        const char *key = json_object_iter_key(member); /* none that was read needs escapes */
        json_t *value = is_object ? json_object_iter_value(member) : json_array_get(container, i);
        bytes_print(text, "%s\n%*s", i ? "," : "", 2 * depth + 2, "");
        if (is_object) bytes_print(text, "\"%s\": ", key);
        if (is_object ? json_is_array(value) || strcmp(key, "programs") == 0
                      : json_object_get(value, "calls") != NULL)
            print_spread(value, depth + 1, text);
        else
            print_on_one_line(value, text);
    }
    if (count) bytes_print(text, "\n%*s", 2 * depth, "");
    bytes_print(text, is_object ? "}" : "]");
}

/* The model's document, starting with its version and the given weights, if any; or NULL. */
static json_t *make_document(const struct batch_file *file, const char *weights, const char *id) {
    json_t *rest = json_deep_copy(file->document);
    json_object_del(rest, "weights");
    json_object_del(rest, WEIGHTS_ID_KEY);
    json_t *document = json_pack("{sO ss* ss*}", "uopd_batch", json_object_get(rest, "uopd_batch"),
                                 "weights", weights, WEIGHTS_ID_KEY, id);
    bool ok = json_object_update_missing(document, rest) == 0;
    json_decref(rest);
    if (ok) return document;
    json_decref(document);
    return NULL;
}

static bool print_document(struct saving *saving, const char *weights, const char *id,
                           struct error *error) {
    json_t *document = make_document(&saving->instance->file, weights, id);
    if (!document) return fail(error, UOPD_INVALID, "its name is not UTF-8, or memory ran out");
    saving->text.size = 0;
    print_spread(document, 0, &saving->text);
    bytes_print(&saving->text, "\n");
    json_decref(document);
    return !saving->text.failed || fail_memory(error);
}

/* ---- The weights ---- */

/* Wide elements go first, which keeps every tensor aligned although the format has no gaps. */
static bool list_stored(struct saving *saving, struct error *error) {
    const struct file_ports *state = &saving->instance->file.state;
    saving->stored = calloc(state->count + 1, sizeof *saving->stored);
    if (!saving->stored) return fail_memory(error);
    for (unsigned size = 8; size; size /= 2)
        for (uint32_t i = 0; i < state->count; i++)
            if (port_element_size(&state->ports[i]) == size)
                saving->stored[saving->stored_count++] = i;
    return true;
}

static bool write_header(struct saving *saving, struct error *error) {
    const struct uopd_port **tensors = calloc(saving->stored_count + 1, sizeof *tensors);
    if (!tensors) return fail_memory(error);
    for (uint32_t i = 0; i < saving->stored_count; i++)
        tensors[i] = &saving->instance->file.state.ports[saving->stored[i]];
    struct bytes header = {0};
    safetensors_begin(tensors, saving->stored_count, *saving->id ? WEIGHTS_ID_KEY : "format",
                      *saving->id ? saving->id : "np", &header);
    bool ok = (!header.failed || fail_memory(error)) &&
              draft_write(&saving->weights, header.data, header.size, error);
    bytes_free(&header);
    free(tensors);
    return ok;
}

static bool write_array(struct saving *saving, uint32_t index, char *staging, struct error *error) {
    const struct instance *instance = saving->instance;
    struct uopd_view whole = instance_place(instance, instance->file.state.views[index]);
    uint64_t end = whole.offset + whole.size;
    for (struct uopd_view piece = whole; piece.offset < end; piece.offset += piece.size) {
        piece.size = MIN(end - piece.offset, MODEL_STAGING_SIZE);
        if (!succeeded(uopd_read(instance->session, &piece, staging), error) ||
            !draft_write(&saving->weights, staging, piece.size, error))
            return false;
    }
    return true;
}

static bool draft_weights(struct saving *saving, struct error *error) {
    char *staging = malloc(MODEL_STAGING_SIZE);
    bool ok = (staging || fail_memory(error)) &&
              draft_open(&saving->weights, saving->weights_path.data, error) &&
              write_header(saving, error);
    for (uint32_t i = 0; ok && i < saving->stored_count; i++)
        ok = write_array(saving, saving->stored[i], staging, error);
    free(staging);
    return ok && draft_sync(&saving->weights, error);
}

/* ---- Both ---- */

/* Whether nothing is there, or only weights that a save wrote. */
static bool may_replace(const char *path) {
    char real[PATH_MAX];
    struct safetensors old = {.descriptor = -1};
    if (faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) != 0) return true;
    bool ours = realpath(path, real) && safetensors_open(&old, real, &(struct error){0}) &&
                safetensors_metadata(&old, WEIGHTS_ID_KEY);
    safetensors_close(&old);
    return ours;
}

static bool choose_weights_path(struct saving *saving, struct error *error) {
    static const char *const endings[] = {".safetensors", ".uopd.safetensors"};
    const char *dot = strrchr(saving->path, '.');
    size_t stem = dot && strcmp(dot, ".json") == 0 ? (size_t)(dot - saving->path) : SIZE_MAX;
    struct bytes *chosen = &saving->weights_path;
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        chosen->size = 0;
        bytes_print(chosen, "%.*s%s", (int)MIN(stem, PATH_MAX), saving->path, endings[i]);
        if (chosen->failed) return fail_memory(error);
        if (!is_name(file_name(chosen->data)))
            return fail(error, UOPD_INVALID,
                        "its weights' name must be 1 to 255 printable bytes; choose another");
        if (may_replace(chosen->data)) return true;
    }
    return fail(error, UOPD_INVALID,
                "its weights would replace %s, which uopd did not write; choose another name",
                file_name(chosen->data));
}

static bool name_weights(struct saving *saving, struct error *error) {
    if (!choose_weights_path(saving, error)) return false;
    snprintf(saving->id, sizeof saving->id, "%016lx",
             hash_bytes(saving->text.data, saving->text.size));
    return print_document(saving, file_name(saving->weights_path.data), saving->id, error);
}

/* It has no id, and so any batch file with these arrays takes it. */
static bool save_weights_alone(struct saving *saving, struct error *error) {
    bytes_print(&saving->weights_path, "%s", saving->path);
    return (!saving->weights_path.failed || fail_memory(error)) && draft_weights(saving, error) &&
           draft_commit(&saving->weights, error);
}

static bool names_weights(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && strcmp(dot, ".safetensors") == 0;
}

bool model_may_save(bool attached, const char *path, struct error *error) {
    return !attached || names_weights(path) ||
           fail(error, UOPD_INVALID,
                "an attached model has no programs to save; a name that ends in .safetensors "
                "saves its weights and state");
}

static bool save(struct saving *saving, struct error *error) {
    if (!model_may_save(saving->instance->attachment, saving->path, error) ||
        !list_stored(saving, error))
        return false;
    if (names_weights(saving->path)) return save_weights_alone(saving, error);
    if (!print_document(saving, NULL, NULL, error) ||
        (saving->stored_count && !name_weights(saving, error)) ||
        !draft_open(&saving->batch, saving->path, error) ||
        !draft_write(&saving->batch, saving->text.data, saving->text.size, error) ||
        !draft_sync(&saving->batch, error))
        return false;
    if (saving->stored_count &&
        !(draft_weights(saving, error) && draft_commit(&saving->weights, error)))
        return fail_at(error, "weights %s", file_name(saving->weights_path.data));
    return draft_commit(&saving->batch, error);
}

enum uopd_status uopd_model_save(uopd_model *model, const char *path) {
    struct error error;
    struct saving saving = {.instance = model->instance, .path = path};
    bool ok = save(&saving, &error) || fail_at(&error, "%s", path);
    draft_close(&saving.batch);
    draft_close(&saving.weights);
    bytes_free(&saving.weights_path);
    bytes_free(&saving.text);
    free(saving.stored);
    return conclude(ok, &error);
}

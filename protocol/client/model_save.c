/* Saves a model as two files, each of which is replaced atomically.
 *
 * No call renames two files at once. But a pair keeps its id when new state is saved over it, so
 * only the weights then change. Any other save draws a new id, which exposes a pair that a crash
 * left half replaced, or that was put together from two. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "protocol/base/files.h"
#include "protocol/client/model.h"

struct saving {
    struct instance *instance;
    const char *path;
    struct batch_file present;     /* an attachment's model, which may be newer than its own */
    const struct batch_file *file; /* the one or the other */
    uint32_t *order, count;        /* indexes into its state, as in the weights file */
    struct bytes weights_path, text;
    char id[33]; /* "" for weights alone */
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

static void print_key(const char *key, struct bytes *text) {
    json_t *quoted = json_string(key);
    print_on_one_line(quoted, text);
    bytes_print(text, ": ");
    json_decref(quoted);
}

static bool is_section(const char *key) {
    return strcmp(key, "programs") == 0 || strcmp(key, "together") == 0 ||
           strcmp(key, "unscheduled") == 0;
}

/* Spreads an array or object over lines. Below the top, only arrays, entries and sections are
 * spread. */
static void print_spread(json_t *container, int depth, struct bytes *text) {
    bool is_object = json_is_object(container);
    void *member = json_object_iter(container);
    size_t count = is_object ? json_object_size(container) : json_array_size(container);
    bytes_print(text, is_object ? "{" : "[");
    for (size_t i = 0; i < count; i++, member = json_object_iter_next(container, member)) {
        const char *key = json_object_iter_key(member);
        json_t *value = is_object ? json_object_iter_value(member) : json_array_get(container, i);
        bytes_print(text, "%s\n%*s", i ? "," : "", 2 * depth + 2, "");
        if (is_object) print_key(key, text);
        if (is_object ? json_is_array(value) || (json_is_object(value) && is_section(key))
                      : json_object_get(value, "calls") != NULL)
            print_spread(value, depth + 1, text);
        else
            print_on_one_line(value, text);
    }
    if (count) bytes_print(text, "\n%*s", 2 * depth, "");
    bytes_print(text, is_object ? "}" : "]");
}

/* ---- The batch file ---- */

static const char *const pair_keys[] = {SAVED_AS_KEY, "weights", WEIGHTS_ID_KEY};

/* The model's document in the present version, with no word of its weights; or NULL. */
static json_t *make_structure(const struct batch_file *file) {
    static const char *const entry_keys[] = {"inputs", "outputs", "calls"};
    json_t *document = json_copy(file->document);
    int failures = json_object_set_new(document, "uopd_batch", json_integer(BATCH_FILE_VERSION));
    for (size_t i = 0; i < COUNT_OF(pair_keys); i++) json_object_del(document, pair_keys[i]);
    if (file->version == 1) {
        json_t *entry = json_pack("{ss}", "name", file->entries->name);
        for (size_t i = 0; i < COUNT_OF(entry_keys); i++) {
            json_t *member = json_object_get(file->document, entry_keys[i]);
            if (member) failures += json_object_set(entry, entry_keys[i], member);
            json_object_del(document, entry_keys[i]);
        }
        failures += json_object_set_new(document, "entries", json_pack("[o]", entry));
    }
    if (!failures) return document;
    json_decref(document);
    return NULL;
}

/* Takes the id of the batch file that is to be replaced, if that has the same structure. */
static bool inherit_id(struct saving *saving, const json_t *structure) {
    char real[PATH_MAX];
    struct stat status;
    struct error ignored;
    struct bytes text = {0};
    json_t *old = NULL;
    if (realpath(saving->path, real) && stat(real, &status) == 0 && S_ISREG(status.st_mode) &&
        file_read(real, BATCH_FILE_MAX_SIZE, &text, &ignored))
        fields_parse(BODY_IN(text), &old, &ignored);
    const char *id = json_string_value(json_object_get(old, WEIGHTS_ID_KEY));
    snprintf(saving->id, sizeof saving->id, "%s", id && is_name(id) ? id : "");
    for (size_t i = 0; i < COUNT_OF(pair_keys); i++) json_object_del(old, pair_keys[i]);
    bool inherits = *saving->id && json_equal(old, structure);
    json_decref(old);
    bytes_free(&text);
    return inherits;
}

static bool choose_id(struct saving *saving, const json_t *structure, struct error *error) {
    uint64_t words[2];
    if (inherit_id(saving, structure)) return true;
    if (getrandom(words, sizeof words, 0) < 0)
        return fail(error, UOPD_INVALID, "cannot draw an id for it: %m");
    snprintf(saving->id, sizeof saving->id, "%016lx%016lx", words[0], words[1]);
    return true;
}

/* It starts with its version, and with its weights if it has any. */
static bool print_document(struct saving *saving, json_t *structure, struct error *error) {
    json_t *document =
        !saving->file->state.count
            ? json_pack("{si}", "uopd_batch", BATCH_FILE_VERSION)
            : json_pack("{si ss ss ss}", "uopd_batch", BATCH_FILE_VERSION, SAVED_AS_KEY,
                        file_name(saving->path), "weights", file_name(saving->weights_path.data),
                        WEIGHTS_ID_KEY, saving->id);
    bool ok = json_object_update_missing(document, structure) == 0 ||
              fail(error, UOPD_INVALID, "its name is not UTF-8, or memory ran out");
    if (ok) print_spread(document, 0, &saving->text);
    bytes_print(&saving->text, "\n");
    json_decref(document);
    return ok && (!saving->text.failed || fail_memory(error));
}

static bool draft_batch(struct saving *saving, struct error *error) {
    json_t *structure = make_structure(&saving->instance->file);
    bool ok = (structure || fail_memory(error)) &&
              (!saving->file->state.count ||
               (weights_choose_path(saving->path, &saving->weights_path, error) &&
                choose_id(saving, structure, error))) &&
              print_document(saving, structure, error);
    json_decref(structure);
    return ok && draft_open(&saving->batch, saving->path, error) &&
           draft_write(&saving->batch, saving->text.data, saving->text.size, error) &&
           draft_sync(&saving->batch, error);
}

/* ---- The weights ---- */

static bool describe_present(struct saving *saving, struct error *error) {
    struct wire_object wire = {.id = saving->instance->attachment};
    struct bytes description = {0};
    bool ok = session_ask(saving->instance->session, REQUEST_MODEL_DESCRIBE, FRAME_ANSWER,
                          BODY_OF(wire), &description, error) &&
              batch_file_parse_description(BODY_IN(description), &saving->present, error);
    saving->file = &saving->present;
    bytes_free(&description);
    return ok;
}

enum taking { NOT_TAKEN, ALL_TAKEN, STOPPED }; /* the first sets the error */
typedef enum taking take_piece(struct saving *saving, struct cursor piece, struct error *error);

/* An array that has strides is on the host all at once, and any other a piece at a time. */
static enum taking read_pieces(struct saving *saving, uint32_t index, take_piece *take,
                               struct error *error) {
    const struct instance *instance = saving->instance;
    const struct file_ports *state = &saving->file->state;
    struct uopd_view piece = instance_place(instance, state, WIRE_PRESENT_ARRAY, index);
    uint64_t left = state->ports[index].size;
    uint64_t most = state->strides[index] ? left : MIN(left, MODEL_STAGING_SIZE);
    char *staging = malloc(most + 1);
    enum taking taking = staging || fail_memory(error);
    for (uint64_t size; taking == ALL_TAKEN && left; left -= size, piece.offset += size) {
        size = MIN(left, most);
        if (!state->strides[index]) piece.size = size;
        taking = state_read(instance->session, state, index, piece, staging, error)
                     ? take(saving, (struct cursor){staging, size}, error)
                     : NOT_TAKEN;
    }
    free(staging);
    return taking;
}

static enum taking write_piece(struct saving *saving, struct cursor piece, struct error *error) {
    return draft_write(&saving->weights, piece.data, piece.size, error);
}

static enum taking pass_zeros(struct saving *saving, struct cursor piece, struct error *error) {
    (void)saving, (void)error;
    return are_zeros(piece.data, piece.size) ? ALL_TAKEN : STOPPED;
}

/* Zeros that are still zeros are left out. Wide elements go first, which keeps every tensor aligned
 * although the format has no gaps. */
static bool choose_arrays(struct saving *saving, struct error *error) {
    const struct file_ports *state = &saving->file->state;
    if (!(saving->order = calloc(state->count + 1, sizeof *saving->order)))
        return fail_memory(error);
    for (uint32_t size = 8; size; size /= 2)
        for (uint32_t i = 0; i < state->count; i++) {
            if (port_element_size(&state->ports[i]) != size) continue;
            bool was_zeros = saving->file->buffers[state->views[i].buffer - 1].kind == BUFFER_ZEROS;
            enum taking zeros = was_zeros ? read_pieces(saving, i, pass_zeros, error) : STOPPED;
            if (zeros == NOT_TAKEN) return false;
            if (zeros == STOPPED) saving->order[saving->count++] = i;
        }
    return true;
}

static bool write_header(struct saving *saving, struct error *error) {
    const struct uopd_port **tensors = calloc(saving->count + 1, sizeof *tensors);
    if (!tensors) return fail_memory(error);
    for (uint32_t i = 0; i < saving->count; i++)
        tensors[i] = &saving->file->state.ports[saving->order[i]];
    json_t *metadata =
        json_pack("{ss ss}", WRITTEN_BY_KEY, "uopd", *saving->id ? WEIGHTS_ID_KEY : "format",
                  *saving->id ? saving->id : "np");
    struct bytes header = {0};
    safetensors_begin(tensors, saving->count, metadata, &header);
    bool ok = (!header.failed || fail_memory(error)) &&
              draft_write(&saving->weights, header.data, header.size, error);
    bytes_free(&header);
    json_decref(metadata);
    free(tensors);
    return ok;
}

static bool write_state(struct saving *saving, struct error *error) {
    struct instance *instance = saving->instance;
    bool ok = succeeded(uopd_synchronize(instance->session), error);
    for (uint32_t i = 0; ok && i < instance->file.buffer_count; i++)
        ok = state_check_whole(instance, i, error);
    ok = ok && (!instance->attachment || describe_present(saving, error)) &&
         choose_arrays(saving, error) && write_header(saving, error);
    for (uint32_t i = 0; ok && i < saving->count; i++)
        ok = read_pieces(saving, saving->order[i], write_piece, error) == ALL_TAKEN;
    return ok;
}

/* Other threads' calls wait while the state is read, but not while it goes onto the disk. */
static bool draft_weights(struct saving *saving, const char *path, struct error *error) {
    if (!draft_open(&saving->weights, path, error) ||
        !state_keep(saving->instance, STATE_READ, error))
        return false;
    bool ok = write_state(saving, error);
    session_release(saving->instance->session);
    return ok && draft_sync(&saving->weights, error);
}

/* ---- Both ---- */

bool model_may_save(bool attached, const char *path, struct error *error) {
    return !attached || names_weights(path) ||
           fail(error, UOPD_INVALID,
                "an attached model has no programs to save; a name that ends in .safetensors "
                "saves its weights and state");
}

/* Of two threads that save to one path, one leaves both of its files. */
static bool commit_pair(struct saving *saving, struct error *error) {
    static pthread_mutex_t renaming = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&renaming);
    bool ok = (draft_commit(&saving->weights, error) ||
               fail_at(error, "weights %s", file_name(saving->weights_path.data))) &&
              draft_commit(&saving->batch, error);
    pthread_mutex_unlock(&renaming);
    return ok;
}

/* Weights alone have no id, and so any batch file with these arrays takes them. */
static bool save(struct saving *saving, struct error *error) {
    if (!model_may_save(saving->instance->attachment, saving->path, error)) return false;
    if (names_weights(saving->path))
        return draft_weights(saving, saving->path, error) && draft_commit(&saving->weights, error);
    if (!draft_batch(saving, error)) return false;
    if (!saving->file->state.count) return draft_commit(&saving->batch, error);
    if (!draft_weights(saving, saving->weights_path.data, error))
        return fail_at(error, "weights %s", file_name(saving->weights_path.data));
    return commit_pair(saving, error);
}

enum uopd_status uopd_model_save(uopd_model *model, const char *path) {
    struct error error;
    struct saving saving = {
        .instance = model->instance, .path = path, .file = &model->instance->file};
    bool ok = save(&saving, &error) || fail_at(&error, "%s", path);
    draft_close(&saving.batch);
    draft_close(&saving.weights);
    bytes_free(&saving.weights_path);
    bytes_free(&saving.text);
    free(saving.order);
    batch_file_free(&saving.present);
    return conclude(ok, &error);
}

enum uopd_status uopd_model_rewrite(uopd_session *session, const char *from, const char *json,
                                    const char *to) {
    struct error error;
    struct batch_file file;
    struct safetensors weights = {.descriptor = -1};
    struct load_extras extras = {.only_saves = true};
    uopd_model *model = NULL;
    bool ok =
        batch_file_parse((struct cursor){json, strlen(json)}, &file, &error) &&
        weights_open(&file, from, &weights, &error) &&
        model_of(instance_load(session, &file, &weights, extras, &error), NULL, &model, &error);
    enum uopd_status status = ok ? uopd_model_save(model, to) : conclude(false, &error);
    uopd_model_destroy(model);
    safetensors_close(&weights);
    batch_file_free(&file);
    return status;
}

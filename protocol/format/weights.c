#include "protocol/format/weights.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/files.h"
#include "protocol/format/document.h"

/* ---- Names ---- */

/* The second is for when another's file has the first. */
enum { USUAL, SPARE, ENDING_COUNT };
static const char *const endings[ENDING_COUNT] = {".safetensors", ".uopd.safetensors"};

struct path {
    char text[PATH_MAX + 32];
};

static bool ends_with(const char *text, const char *ending) {
    size_t length = strlen(text);
    return length >= strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0;
}

bool names_weights(const char *path) {
    return ends_with(path, endings[USUAL]);
}

/* Puts `ending` in the place of `old`, or after a path that does not end with that. */
static struct path with_ending(const char *path, const char *old, const char *ending) {
    struct path changed;
    size_t stem = strlen(path) - (ends_with(path, old) ? strlen(old) : 0);
    snprintf(changed.text, sizeof changed.text, "%.*s%s", (int)MIN(stem, PATH_MAX), path, ending);
    return changed;
}

static struct path beside(const char *path, const char *name) {
    return with_ending(path, file_name(path), name);
}

static bool exists(const char *path) {
    return faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
}

/* ---- Finding a batch file's weights ---- */

/* What a file's metadata says of where it came from. */
struct origin {
    bool is_ours;
    char id[256]; /* or "" */
};

static bool is_ours(const struct safetensors *weights) {
    return safetensors_metadata(weights, WEIGHTS_ID_KEY) ||
           safetensors_metadata(weights, WRITTEN_BY_KEY);
}

static struct origin origin_of(const char *path) {
    char real[PATH_MAX];
    struct origin origin = {0};
    struct safetensors weights = {.descriptor = -1};
    if (realpath(path, real) && safetensors_open(&weights, real, &(struct error){0})) {
        const char *id = safetensors_metadata(&weights, WEIGHTS_ID_KEY);
        origin.is_ours = is_ours(&weights);
        snprintf(origin.id, sizeof origin.id, "%s", id ? id : "");
    }
    safetensors_close(&weights);
    return origin;
}

/* Whether a save gave the file's "weights", and no one has pointed it elsewhere since. Before
 * version 3 a file did not say what it was saved as, and only weights that have neither an id nor a
 * batch file of their own show such an edit. */
static bool has_saved_name(const struct batch_file *file, const char *named, const char *ending) {
    if (!file->weights_id) return false;
    if (file->saved_as)
        return strcmp(with_ending(file->saved_as, ".json", ending).text, file->weights) == 0 ||
               strcmp(with_ending(file->saved_as, ".json", endings[USUAL]).text, file->weights) ==
                   0;
    return !exists(named) || *origin_of(named).id ||
           exists(with_ending(named, ending, ".json").text);
}

/* `real` is `path` without links. */
static struct path locate(const struct batch_file *file, const char *path, const char *real) {
    struct path named = beside(path, file->weights);
    if (!exists(named.text)) named = beside(real, file->weights);
    unsigned first = ends_with(file->weights, endings[SPARE]) ? SPARE : USUAL;
    if (strcmp(path, "-") == 0 || !has_saved_name(file, named.text, endings[first])) return named;
    const char *const places[] = {real, path};
    struct path own = with_ending(path, ".json", endings[first]);
    for (size_t place = 0; place < COUNT_OF(places); place++)
        for (unsigned i = 0; i < ENDING_COUNT; i++) {
            struct path candidate =
                with_ending(places[place], ".json", endings[(first + i) % ENDING_COUNT]);
            if (strcmp(origin_of(candidate.text).id, file->weights_id) == 0) return candidate;
        }
    if (!file->saved_as || strcmp(file_name(path), file->saved_as) == 0) return named;
    struct path of_real = with_ending(real, ".json", endings[first]);
    return exists(of_real.text) ? of_real : own;
}

static bool in_one_folder(const char *path, const char *other) {
    size_t length = (size_t)(file_name(path) - path);
    return length == (size_t)(file_name(other) - other) && memcmp(path, other, length) == 0;
}

/* ---- Opening them ---- */

bool weights_hold(const struct batch_file *file, const struct safetensors *weights,
                  const struct file_buffer *buffer, struct uopd_port *tensor) {
    *tensor = buffer->array;
    tensor->name = buffer->saved_name;
    if (buffer->kind == BUFFER_STORED) return true;
    return buffer->saved_name && (file->saved_as || is_ours(weights)) &&
           json_object_get(weights->header, buffer->saved_name);
}

static bool check_weights(const struct batch_file *file, const struct safetensors *weights,
                          struct error *error) {
    const char *id = safetensors_metadata(weights, WEIGHTS_ID_KEY);
    if (id && file->weights_id && strcmp(id, file->weights_id) != 0)
        return fail(error, UOPD_INVALID,
                    "they were saved with another batch file; load that one, or to use them "
                    "anyway name them in \"weights\" and remove \"" WEIGHTS_ID_KEY "\"");
    struct uopd_port tensor;
    uint64_t start;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (weights_hold(file, weights, &file->buffers[i], &tensor) &&
            !safetensors_find(weights, &tensor, &start, error))
            return false;
    return true;
}

/* Links are followed only to the folder in which the batch file really lies, as when both files
 * are links into a cache's folder of blobs. Any other link is left, for the opening to refuse. */
bool weights_open(const struct batch_file *file, const char *path, struct safetensors *weights,
                  struct error *error) {
    *weights = (struct safetensors){.descriptor = -1};
    if (!file->weights)
        return !batch_file_size_of(file, BUFFER_STORED) ||
               fail(error, UOPD_INVALID,
                    "%s: \"weights\" is missing; expected the file that holds the stored buffers",
                    file_label(path));
    char real[PATH_MAX], target[PATH_MAX];
    bool has_place = realpath(path, real);
    /* Standard input has its weights in the working directory, but may be a file that has a name.
     */
    bool is_named_input =
        strcmp(path, "-") == 0 && realpath("/dev/stdin", target) && ends_with(target, ".json");
    const char *name = is_named_input ? file_name(target) : path;
    struct path found = locate(file, name, has_place ? real : name);
    bool follows = has_place && realpath(found.text, target) && in_one_folder(real, target);
    bool ok = safetensors_open(weights, follows ? target : found.text, error) &&
              check_weights(file, weights, error);
    snprintf(weights->name, sizeof weights->name, "%.255s", file_name(found.text));
    if (!ok && !exists(found.text) && strcmp(weights->name, file->weights) != 0)
        error_set(error, UOPD_INVALID,
                  "they are missing; the model was saved with %s, and both of its files must be "
                  "copied or renamed together",
                  file->weights);
    return ok || fail_at(error, "%s: weights %s", file_label(path), weights->name);
}

/* ---- Choosing where to save them ---- */

/* Whether `batch` is a batch file, other than `path`, whose weights are those at `weights`. */
static bool claims(const char *batch, const char *path, const char *weights) {
    struct stat status;
    struct batch_file file = {0};
    char real[PATH_MAX];
    bool claimed = !file_is_same(batch, path) && realpath(batch, real) &&
                   stat(real, &status) == 0 && S_ISREG(status.st_mode) &&
                   batch_file_read(real, &file, &(struct error){0}) && file.weights &&
                   file_is_same(locate(&file, batch, real).text, weights);
    batch_file_free(&file);
    return claimed;
}

static bool may_replace(const char *weights, const char *path) {
    if (!exists(weights)) return true;
    for (unsigned i = 0; i < ENDING_COUNT; i++)
        if (ends_with(weights, endings[i]) &&
            (claims(with_ending(weights, endings[i], ".json").text, path, weights) ||
             claims(with_ending(weights, endings[i], "").text, path, weights)))
            return false;
    return origin_of(weights).is_ours;
}

bool weights_choose_path(const char *path, struct bytes *chosen, struct error *error) {
    struct path candidate;
    for (unsigned i = 0; i < ENDING_COUNT; i++) {
        candidate = with_ending(path, ".json", endings[i]);
        if (!is_name(file_name(candidate.text)))
            return fail(error, UOPD_INVALID,
                        "its weights' name must be 1 to 255 printable bytes; choose another");
        if (!may_replace(candidate.text, path)) continue;
        bytes_print(chosen, "%s", candidate.text);
        return !chosen->failed || fail_memory(error);
    }
    return fail(
        error, UOPD_INVALID,
        "its weights would replace %s, which uopd did not write for it; choose another name",
        file_name(candidate.text));
}

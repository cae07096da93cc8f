#include "protocol/format/weights.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol/base/files.h"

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

bool weights_open(const struct batch_file *file, const char *path, struct safetensors *weights,
                  struct error *error) {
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

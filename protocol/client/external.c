#include "protocol/client/external.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "protocol/format/safetensors.h"

static bool open_file(struct safetensors *file, const char *path, uint64_t size,
                      struct error *error) {
    struct stat status;
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return fail(error, UOPD_INVALID, "cannot open it: %m");
    file->file_size = (uint64_t)status.st_size;
    file->modified = status.st_mtim;
    return file->file_size == size ||
           fail(error, UOPD_INVALID, "it has %lu bytes, but the model was made from one with %lu",
                file->file_size, size);
}

bool external_load(uopd_session *session, struct uopd_view view, struct load_extras extras,
                   struct error *error) {
    if (!extras.external)
        return fail(error, UOPD_INVALID,
                    "its bytes are in another file; name that, as in `uopd load --external FILE`");
    struct safetensors file = {.descriptor = -1}; /* which has no header, and is only read */
    char *staging = malloc(MODEL_STAGING_SIZE);
    bool ok =
        (staging || fail_memory(error)) && open_file(&file, extras.external, view.size, error);
    for (struct uopd_view piece = view; ok && piece.offset < view.size;
         piece.offset += piece.size) {
        piece.size = MIN(view.size - piece.offset, MODEL_STAGING_SIZE);
        ok = safetensors_read(&file, piece.offset, staging, piece.size, error) &&
             succeeded(uopd_write(session, &piece, staging), error);
        if (extras.on_progress) extras.on_progress(piece.offset + piece.size, view.size);
    }
    if (ok && safetensors_has_changed(&file))
        ok = fail(error, UOPD_INVALID, "it was overwritten while it was read");
    safetensors_close(&file);
    free(staging);
    return ok || fail_at(error, "%s", extras.external);
}

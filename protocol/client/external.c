#include "protocol/client/external.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "protocol/format/safetensors.h"

enum { PIECE_SIZE = 16 << 20 };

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

struct piece {
    const struct safetensors *file;
    struct uopd_view view;
    char *bytes;
    bool is_read;
    struct error error;
};

static void *read_piece(void *context) {
    struct piece *piece = context;
    piece->is_read = safetensors_read(piece->file, piece->view.offset, piece->bytes,
                                      piece->view.size, &piece->error);
    return NULL;
}

/* Sends one piece, while another thread reads the next. */
static bool relay(uopd_session *session, const struct piece *sent, struct piece *next,
                  struct error *error) {
    pthread_t reader;
    bool is_reading = pthread_create(&reader, NULL, read_piece, next) == 0;
    bool ok = !sent->view.size || succeeded(uopd_write(session, &sent->view, sent->bytes), error);
    if (is_reading)
        pthread_join(reader, NULL);
    else
        read_piece(next);
    if (ok && !next->is_read) *error = next->error;
    return ok && next->is_read;
}

bool external_load(uopd_session *session, struct uopd_view view, struct load_extras extras,
                   struct error *error) {
    if (!extras.external)
        return fail(error, UOPD_INVALID,
                    "its bytes are in another file; name that, as in `uopd load --external FILE`");
    struct safetensors file = {.descriptor = -1}; /* which has no header, and is only read */
    char *staging = malloc(2 * (size_t)PIECE_SIZE);
    bool ok =
        (staging || fail_memory(error)) && open_file(&file, extras.external, view.size, error);
    struct piece sent = {.view = {.buffer = view.buffer}}, next = {.file = &file, .view = view};
    while (ok && sent.view.offset < view.size) {
        next.view.offset = sent.view.offset + sent.view.size;
        next.view.size = MIN(view.size - next.view.offset, PIECE_SIZE);
        next.bytes = sent.bytes == staging ? staging + PIECE_SIZE : staging;
        ok = relay(session, &sent, &next, error);
        if (extras.on_progress) extras.on_progress(next.view.offset, view.size);
        sent = next;
    }
    if (ok && safetensors_has_changed(&file))
        ok = fail(error, UOPD_INVALID, "it was overwritten while it was read");
    safetensors_close(&file);
    free(staging);
    return ok || fail_at(error, "%s", extras.external);
}

/* Safetensors files: the length of a JSON header as a u64, the header, and the tensors' bytes. */
#ifndef UOPD_SAFETENSORS_H
#define UOPD_SAFETENSORS_H

#include <time.h>

#include "protocol/format/fields.h"

struct safetensors {
    int descriptor;
    json_t *header;
    uint64_t data_start, file_size;
    struct timespec modified; /* when it was opened */
    char name[256];           /* for messages; whoever opens it may set this */
};

/* Opens a regular file, and never through a symbolic link. Even on failure it must be closed. */
bool safetensors_open(struct safetensors *file, const char *path, struct error *error);
void safetensors_close(struct safetensors *file);

/* Whether anything has written to it since it was opened, as far as its size and time show. */
bool safetensors_has_changed(const struct safetensors *file);

/* A string in the header's metadata, or NULL. */
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* Finds where in the file the tensor starts that has the name, dtype and shape of `wanted`. */
bool safetensors_find(const struct safetensors *file, const struct uopd_port *wanted,
                      uint64_t *start, struct error *error);

bool safetensors_read(const struct safetensors *file, uint64_t start, void *data, size_t size,
                      struct error *error);

/* Appends all that comes before the tensors' bytes, which are to follow in the order given.
 * `metadata` is an object of strings; NULL stands for a lack of memory. */
void safetensors_begin(const struct uopd_port *const *tensors, size_t count, json_t *metadata,
                       struct bytes *start);

#endif

/* Safetensors files: the length of a JSON header as a u64, the header, and the tensors' bytes. */
#ifndef UOPD_SAFETENSORS_H
#define UOPD_SAFETENSORS_H

#include "protocol/format/fields.h"

struct safetensors {
    int descriptor;
    json_t *header;
    uint64_t data_start, file_size;
};

/* Opens a regular file, and never through a symbolic link. Even on failure it must be closed. */
bool safetensors_open(struct safetensors *file, const char *path, struct error *error);
void safetensors_close(struct safetensors *file);

/* A string in the header's metadata, or NULL. */
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* Finds where in the file the tensor starts that has the name, dtype and shape of `wanted`. */
bool safetensors_find(const struct safetensors *file, const struct uopd_port *wanted,
                      uint64_t *start, struct error *error);

bool safetensors_read(const struct safetensors *file, uint64_t start, void *data, size_t size,
                      struct error *error);

/* Appends all that comes before the tensors' bytes, which are to follow in the order given. */
void safetensors_begin(const struct uopd_port *const *tensors, size_t count, const char *key,
                       const char *value, struct bytes *start);

#endif

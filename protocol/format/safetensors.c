#include "protocol/format/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/format/port.h"

enum { MAX_HEADER_SIZE = 100 * 1000 * 1000 }; /* the format's own limit */

/* The format's name for a dtype is ours in capitals, and its 8-bit floats start with F8_. */
struct spelling {
    char text[16];
};

static struct spelling spell(enum dtype dtype) {
    struct spelling spelling;
    const struct dtype_info *info = &dtype_info[dtype];
    snprintf(spelling.text, sizeof spelling.text, "%s%s",
             info->kind == KIND_FLOAT && info->size == 1 ? "F8_" : "", info->name);
    for (char *letter = spelling.text; *letter; letter++)
        if (*letter >= 'a') *letter -= 'a' - 'A'; /* toupper follows the locale */
    return spelling;
}

bool safetensors_read(const struct safetensors *file, uint64_t start, void *data, size_t size,
                      struct error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pread(file->descriptor, (char *)data + done, size - done, (off_t)(start + done));
        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return fail(error, UOPD_INVALID, "it is cut short at byte %lu", start + done);
        else if (errno != EINTR)
            return fail(error, UOPD_INVALID, "cannot read it: %m");
    }
    return true;
}

static bool read_header(struct safetensors *file, struct error *error) {
    uint64_t size;
    if (!safetensors_read(file, 0, &size, sizeof size, error)) return false;
    if (size > MAX_HEADER_SIZE)
        return fail(error, UOPD_INVALID,
                    "it is not a safetensors file: it does not start with a header's length");
    file->data_start = sizeof size + size;
    char *text = malloc(size + 1);
    bool ok = (text || fail_memory(error)) &&
              safetensors_read(file, sizeof size, text, size, error) &&
              fields_parse((struct cursor){text, size}, &file->header, error);
    free(text);
    return ok || fail_at(error, "header");
}

bool safetensors_open(struct safetensors *file, const char *path, struct error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    *file = (struct safetensors){.descriptor =
                                     open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)};
    struct stat status;
    if (file->descriptor < 0 && errno == ELOOP)
        return fail(error, UOPD_INVALID,
                    "it is a symbolic link that leads out of the batch file's folder; "
                    "put the file itself, or a hard link to it, there");
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return fail(error, UOPD_INVALID, "cannot open it: %m");
    if (!S_ISREG(status.st_mode)) return fail(error, UOPD_INVALID, "it is not a regular file");
    file->file_size = (uint64_t)status.st_size;
    file->modified = status.st_mtim;
    return read_header(file, error);
}

void safetensors_close(struct safetensors *file) {
    if (file->descriptor >= 0) close(file->descriptor);
    json_decref(file->header);
    *file = (struct safetensors){.descriptor = -1};
}

bool safetensors_has_changed(const struct safetensors *file) {
    struct stat status;
    return fstat(file->descriptor, &status) == 0 &&
           ((uint64_t)status.st_size != file->file_size ||
            status.st_mtim.tv_sec != file->modified.tv_sec ||
            status.st_mtim.tv_nsec != file->modified.tv_nsec);
}

const char *safetensors_metadata(const struct safetensors *file, const char *key) {
    return json_string_value(json_object_get(json_object_get(file->header, "__metadata__"), key));
}

static bool check_entry(const json_t *entry, const struct uopd_port *wanted, struct error *error) {
    struct uopd_port found = {0};
    if (!field_name(entry, "dtype", &found.dtype, error) || !field_shape(entry, 1, &found, error))
        return false;
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(found.dtype, spell(dtype).text) == 0) found.dtype = dtype_info[dtype].name;
    return port_matches(&found, wanted) ||
           fail(error, UOPD_INVALID, "expected %s, found %s", port_describe(wanted).text,
                port_describe(&found).text);
}

static bool locate(const struct safetensors *file, const json_t *entry, uint64_t size,
                   uint64_t *start, struct error *error) {
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin, end;
    if (!value_as_integer(json_array_get(offsets, 0), 0, &begin, error) ||
        !value_as_integer(json_array_get(offsets, 1), begin, &end, error))
        return fail_at(error, "data_offsets");
    if ((uint64_t)(end - begin) != size)
        return fail(error, UOPD_INVALID, "its shape takes %lu bytes, but its data_offsets span %ld",
                    size, end - begin);
    *start = file->data_start + (uint64_t)begin;
    return *start + size <= file->file_size ||
           fail(error, UOPD_INVALID, "it ends at byte %lu, but the file is cut short at %lu",
                *start + size, file->file_size);
}

bool safetensors_find(const struct safetensors *file, const struct uopd_port *wanted,
                      uint64_t *start, struct error *error) {
    const json_t *entry = json_object_get(file->header, wanted->name);
    bool ok =
        entry ? check_entry(entry, wanted, error) && locate(file, entry, wanted->size, start, error)
              : fields_expected(NULL, port_describe(wanted).text, error);
    return ok || fail_at(error, "tensor \"%s\"", wanted->name);
}

/* Returns NULL if memory ran out. */
static json_t *make_entry(const struct uopd_port *tensor, uint64_t offset) {
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    return json_pack("{ss so s[II]}", "dtype", spell(dtype_named(tensor->dtype)).text, "shape",
                     shape, "data_offsets", (json_int_t)offset,
                     (json_int_t)offset + (json_int_t)tensor->size);
}

void safetensors_begin(const struct uopd_port *const *tensors, size_t count, json_t *metadata,
                       struct bytes *start) {
    json_t *header = json_pack("{sO}", "__metadata__", metadata);
    bool ok = header != NULL;
    for (uint64_t i = 0, offset = 0; ok && i < count; offset += tensors[i++]->size)
        ok = json_object_set_new(header, tensors[i]->name, make_entry(tensors[i], offset)) == 0;
    char *text = ok ? json_dumps(header, JSON_COMPACT) : NULL;
    if (text) {
        uint64_t size = ROUND_UP(strlen(text), 8); /* spaces align the data */
        bytes_append(start, &size, sizeof size);
        bytes_print(start, "%-*s", (int)size, text);
    } else {
        start->failed = true;
    }
    free(text);
    json_decref(header);
}

#include "daemon/cli/destination.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/cli/npy.h"

static bool cannot_write(const struct destination *destination, struct error *error) {
    return fail(error, UOPD_INVALID, "%s: cannot write it: %m", destination->path);
}

static bool is_standard_output(const char *path) {
    struct stat file, output;
    return strcmp(path, "-") == 0 ||
           (stat(path, &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
            file.st_dev == output.st_dev && file.st_ino == output.st_ino);
}

bool destination_open(struct destination *destination, struct error *error) {
    struct stat file;
    bool exists = stat(destination->path, &file) == 0;
    if (is_standard_output(destination->path) ||
        (exists && !S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode)))
        return true; /* a pipe or a device is written in place */
    if (!file_resolve(destination->path, destination->real) ||
        (exists && access(destination->real, W_OK) != 0))
        return cannot_write(destination, error);
    return draft_open(&destination->draft, destination->real, error) ||
           fail_at(error, "%s", destination->path);
}

bool destination_replaces(const struct destination *destination, const char *path) {
    return *destination->real && file_is_same(path, destination->real);
}

bool destination_write(struct destination *destination, const struct uopd_port *array,
                       const void *data, struct error *error) {
    struct bytes start = {0};
    npy_begin(array, &start);
    FILE *stream = destination->draft.stream;
    if (!stream)
        stream = is_standard_output(destination->path) ? stdout : fopen(destination->path, "we");
    bool ok = stream && !start.failed && fwrite(start.data, 1, start.size, stream) == start.size &&
              fwrite(data, 1, array->size, stream) == array->size && fflush(stream) == 0;
    if (!ok) cannot_write(destination, error);
    bytes_free(&start);
    if (stream && stream != stdout && stream != destination->draft.stream) fclose(stream);
    return ok && (!destination->draft.stream || draft_sync(&destination->draft, error) ||
                  fail_at(error, "%s", destination->path));
}

bool destination_commit(struct destination *destination, struct error *error) {
    return !destination->draft.stream || draft_commit(&destination->draft, error) ||
           fail_at(error, "%s", destination->path);
}

void destination_close(struct destination *destination) {
    draft_close(&destination->draft);
}

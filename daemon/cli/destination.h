/* Where `uopd submit` writes an array. It is opened before the run, so that a bad path is told at
 * once, and a regular file takes its place only when all of them are whole. */
#ifndef UOPD_DESTINATION_H
#define UOPD_DESTINATION_H

#include <limits.h>

#include "protocol/base/files.h"
#include "protocol/format/port.h"

/* Starts as {0}, but for its path. */
struct destination {
    const char *path;    /* "-" is standard output */
    char real[PATH_MAX]; /* of a regular file, with no links; otherwise empty */
    struct draft draft;
};

bool destination_open(struct destination *destination, struct error *error);

/* Whether it would replace the file at `path`, or the one that is to be made there. */
bool destination_replaces(const struct destination *destination, const char *path);

/* Writes a .npy file. */
bool destination_write(struct destination *destination, const struct uopd_port *array,
                       const void *data, struct error *error);
bool destination_commit(struct destination *destination, struct error *error);
void destination_close(struct destination *destination);

#endif

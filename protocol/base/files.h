/* Reading a whole file, and replacing one atomically. Errors do not name the file; callers do. */
#ifndef UOPD_FILES_H
#define UOPD_FILES_H

#include <limits.h>
#include <stdio.h>

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

/* Appends at most `limit` bytes to `content`, which the caller frees. "-" is standard input. */
bool file_read(const char *path, size_t limit, struct bytes *content, struct error *error);

/* What messages call the file at `path`. */
const char *file_label(const char *path);

/* The part of `path` after its last slash. */
const char *file_name(const char *path);

/* Appends the path of `name` in the folder that holds `path`. */
void file_beside(const char *path, const char *name, struct bytes *beside);

/* As realpath, for a file that may not exist yet. */
bool file_resolve(const char *path, char real[PATH_MAX]);

/* Whether both paths lead to one place, where there need not be a file yet. */
bool file_is_same(const char *path, const char *other);

/* A file that takes its place only once it is whole. Until then it has no name, so a writer that
 * is killed leaves nothing. Where the file system cannot do that it has a hidden name, and the
 * next draft in its folder removes it if its writer is gone. */
struct draft {
    FILE *stream;
    struct bytes temporary; /* the hidden name */
    bool is_named;
    const char *path;
};

bool draft_open(struct draft *draft, const char *path, struct error *error);
bool draft_write(struct draft *draft, const void *data, size_t size, struct error *error);

/* Gets all that was written onto the disk, or says why it could not. */
bool draft_sync(struct draft *draft, struct error *error);

/* Gives it its name, and gets that onto the disk too. */
bool draft_commit(struct draft *draft, struct error *error);

/* Removes the draft unless it was committed. It may be {0}. */
void draft_close(struct draft *draft);

#endif

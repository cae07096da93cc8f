#include "protocol/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { READ_SIZE = 1 << 20 };

static bool read_all(int descriptor, size_t limit, struct bytes *content, struct error *error) {
    for (;;) {
        char *room = bytes_reserve(content, READ_SIZE);
        if (!room) return fail_memory(error);
        ssize_t count = read(descriptor, room, READ_SIZE);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return fail(error, UOPD_INVALID, "cannot read it: %m");
        room[count] = '\0';
        content->size += (size_t)count;
        if (!count) return true;
        if (content->size > limit)
            return fail(error, UOPD_LIMIT, "it is longer than the limit of %zu bytes", limit);
    }
}

bool file_read(const char *path, size_t limit, struct bytes *content, struct error *error) {
    if (strcmp(path, "-") == 0) return read_all(STDIN_FILENO, limit, content, error);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail(error, UOPD_INVALID, "cannot open it: %m");
    bool ok = read_all(descriptor, limit, content, error);
    close(descriptor);
    return ok;
}

const char *file_label(const char *path) {
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool cannot_write(struct error *error) {
    return fail(error, UOPD_INVALID, "cannot write it: %m");
}

bool draft_open(struct draft *draft, const char *path, struct error *error) {
    *draft = (struct draft){.path = path};
    struct stat old;
    bool replaces = stat(path, &old) == 0;
    if (replaces && !S_ISREG(old.st_mode))
        return fail(error, UOPD_INVALID, "it exists, and is not a regular file");
    /* mkstemp would ignore the umask, and leave a file that only its owner can read. */
    uint64_t salt;
    if (getrandom(&salt, sizeof salt, 0) < 0) return cannot_write(error);
    bytes_print(&draft->temporary, "%.*s.uopd-%016lx", (int)(file_name(path) - path), path, salt);
    if (draft->temporary.failed) return fail_memory(error);
    draft->stream = fopen(draft->temporary.data, "wxe");
    if (!draft->stream) return cannot_write(error);
    if (replaces) fchmod(fileno(draft->stream), old.st_mode & 0777);
    return true;
}

bool draft_write(struct draft *draft, const void *data, size_t size, struct error *error) {
    return fwrite(data, 1, size, draft->stream) == size || cannot_write(error);
}

bool draft_sync(struct draft *draft, struct error *error) {
    return (fflush(draft->stream) == 0 && fsync(fileno(draft->stream)) == 0) || cannot_write(error);
}

bool draft_commit(struct draft *draft, struct error *error) {
    if (rename(draft->temporary.data, draft->path) != 0) return cannot_write(error);
    bytes_free(&draft->temporary);
    return true;
}

void draft_close(struct draft *draft) {
    if (draft->stream) fclose(draft->stream);
    if (draft->stream && draft->temporary.data) unlink(draft->temporary.data);
    bytes_free(&draft->temporary);
    draft->stream = NULL;
}

#include "protocol/base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { READ_SIZE = 1 << 20 };

#define DRAFT_PREFIX ".uopd-"

static bool too_long(size_t limit, struct error *error) {
    return fail(error, UOPD_LIMIT, "it is longer than the limit of %zu bytes", limit);
}

static bool read_all(int descriptor, size_t limit, struct bytes *content, struct error *error) {
    struct stat status;
    if (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) &&
        status.st_size - lseek(descriptor, 0, SEEK_CUR) > (off_t)MIN(limit, INT64_MAX))
        return too_long(limit, error);
    for (;;) {
        char *room = bytes_reserve(content, READ_SIZE);
        if (!room) return fail_memory(error);
        ssize_t count = read(descriptor, room, READ_SIZE);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return fail(error, UOPD_INVALID, "cannot read it: %m");
        room[count] = '\0';
        content->size += (size_t)count;
        if (!count) return true;
        if (content->size > limit) return too_long(limit, error);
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

void file_beside(const char *path, const char *name, struct bytes *beside) {
    bytes_print(beside, "%.*s%s", (int)(file_name(path) - path), path, name);
}

bool file_resolve(const char *path, char real[PATH_MAX]) {
    if (realpath(path, real)) return true;
    struct bytes folder = {0};
    file_beside(path, ".", &folder);
    bool ok = !folder.failed && realpath(folder.data, real);
    bytes_free(&folder);
    size_t length = ok ? strlen(real) : 0;
    return ok && (size_t)snprintf(real + length, PATH_MAX - length, "/%s", file_name(path)) <
                     PATH_MAX - length;
}

bool file_is_same(const char *path, const char *other) {
    char real[PATH_MAX], other_real[PATH_MAX];
    return file_resolve(path, real) && file_resolve(other, other_real) &&
           strcmp(real, other_real) == 0;
}

/* ---- Drafts ---- */

static bool cannot_write(struct error *error) {
    return fail(error, UOPD_INVALID, "cannot write it: %m");
}

/* A writer locks its draft before it writes, so one with bytes and no lock has lost its writer. */
static void remove_abandoned_drafts(const char *folder) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        int length = 0;
        sscanf(entry->d_name, DRAFT_PREFIX "%*16[0-9a-f]%n", &length);
        if (length != sizeof DRAFT_PREFIX + 15 || entry->d_name[length]) continue;
        int flags = O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
        int draft = openat(dirfd(listing), entry->d_name, flags);
        if (draft < 0) continue;
        if (lseek(draft, 0, SEEK_END) > 0 && flock(draft, LOCK_EX | LOCK_NB) == 0)
            unlinkat(dirfd(listing), entry->d_name, 0);
        close(draft);
    }
    if (listing) closedir(listing);
}

/* mkstemp would ignore the umask, and leave a file that only its owner can read. */
static int create_draft(struct draft *draft, const char *folder) {
    if (access("/proc/self/fd", X_OK) == 0) { /* through which it is given its name */
        int descriptor = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
        if (descriptor >= 0) return descriptor;
    }
    remove_abandoned_drafts(folder);
    int descriptor = open(draft->temporary.data, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    draft->is_named = descriptor >= 0;
    return descriptor;
}

bool draft_open(struct draft *draft, const char *path, struct error *error) {
    *draft = (struct draft){.path = path};
    struct stat old;
    bool replaces = stat(path, &old) == 0;
    if (!replaces && errno == ENAMETOOLONG) return cannot_write(error);
    if (replaces && !S_ISREG(old.st_mode))
        return fail(error, UOPD_INVALID, "it exists, and is not a regular file");
    uint64_t salt;
    if (getrandom(&salt, sizeof salt, 0) < 0) return cannot_write(error);
    struct bytes folder = {0};
    file_beside(path, ".", &folder);
    file_beside(path, DRAFT_PREFIX, &draft->temporary);
    bytes_print(&draft->temporary, "%016lx", salt);
    int descriptor = -1;
    bool ok = (!(folder.failed || draft->temporary.failed) || fail_memory(error)) &&
              (((descriptor = create_draft(draft, folder.data)) >= 0 &&
                (draft->stream = fdopen(descriptor, "w"))) ||
               cannot_write(error));
    bytes_free(&folder);
    if (!ok && descriptor >= 0) close(descriptor);
    if (ok) flock(descriptor, LOCK_EX);
    if (ok && replaces) fchmod(descriptor, old.st_mode & 0777);
    return ok;
}

bool draft_write(struct draft *draft, const void *data, size_t size, struct error *error) {
    return fwrite(data, 1, size, draft->stream) == size || cannot_write(error);
}

bool draft_sync(struct draft *draft, struct error *error) {
    return (fflush(draft->stream) == 0 && fsync(fileno(draft->stream)) == 0) || cannot_write(error);
}

/* Not every folder can be opened or synced, and the file is in its place either way. */
static void sync_folder(const char *path) {
    struct bytes folder = {0};
    file_beside(path, ".", &folder);
    int descriptor = folder.failed ? -1 : open(folder.data, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
    if (descriptor >= 0) fsync(descriptor), close(descriptor);
    bytes_free(&folder);
}

/* A link cannot replace a file, so the draft has its hidden name for the moment before a rename. */
bool draft_commit(struct draft *draft, struct error *error) {
    char self[32];
    snprintf(self, sizeof self, "/proc/self/fd/%d", fileno(draft->stream));
    draft->is_named = draft->is_named || linkat(AT_FDCWD, self, AT_FDCWD, draft->temporary.data,
                                                AT_SYMLINK_FOLLOW) == 0;
    if (!draft->is_named || rename(draft->temporary.data, draft->path) != 0)
        return cannot_write(error);
    draft->is_named = false;
    sync_folder(draft->path);
    return true;
}

void draft_close(struct draft *draft) {
    if (draft->is_named) unlink(draft->temporary.data);
    if (draft->stream) fclose(draft->stream);
    bytes_free(&draft->temporary);
    *draft = (struct draft){0};
}

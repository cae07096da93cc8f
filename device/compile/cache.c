#include "device/compile/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/files.h"

/* Entries are spread over folders, each kept to its share of 2 GiB. */
enum { FOLDERS = 64, FOLDER_BYTES = 32 << 20, MAX_ENTRY = 1 << 29 };

struct entry_header {
    uint64_t key_size, checksum; /* the key and the value follow */
};

static bool path_of(const struct bytes *key, char path[static PATH_MAX]) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool named = cache && cache[0] == '/';
    if (!named && !(home && home[0] == '/')) return false;
    uint64_t hash = hash_bytes(key->data, key->size);
    return snprintf(path, PATH_MAX, "%s%s/uopd/%02lx/%016lx", named ? cache : home,
                    named ? "" : "/.cache", (hash >> 32) % FOLDERS, hash) < PATH_MAX;
}

bool cache_get(const struct bytes *key, struct bytes *value) {
    char path[PATH_MAX];
    struct bytes file = {0};
    bool found = path_of(key, path) && file_read(path, MAX_ENTRY, &file, &(struct error){0});
    struct cursor entry = {file.data, file.size};
    struct entry_header header;
    found = found && cursor_read(&entry, &header, sizeof header) && header.key_size == key->size;
    const char *stored_key = found ? cursor_take(&entry, key->size, 1) : NULL;
    found = stored_key && memcmp(stored_key, key->data, key->size) == 0 &&
            hash_bytes(entry.data, entry.size) == header.checksum;
    if (found) {
        bytes_append(value, entry.data, entry.size);
        utimensat(AT_FDCWD, path, NULL, 0); /* it is among the last to go */
    }
    bytes_free(&file);
    return found;
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

/* Removes the entry used longest ago, if the folder is over its share. Returns whether it did. */
static bool evict_one(DIR *folder) {
    char oldest[NAME_MAX + 1] = "";
    time_t oldest_time = 0;
    off_t total = 0;
    rewinddir(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) || !S_ISREG(status.st_mode)) continue;
        total += status.st_size;
        if (*oldest && status.st_mtime >= oldest_time) continue;
        oldest_time = status.st_mtime;
        snprintf(oldest, sizeof oldest, "%s", entry->d_name);
    }
    return total > FOLDER_BYTES && unlinkat(dirfd(folder), oldest, 0) == 0;
}

void cache_put(const struct bytes *key, const struct bytes *value) {
    char path[PATH_MAX];
    if (!path_of(key, path)) return;
    make_parents(path);
    struct entry_header header = {key->size, hash_bytes(value->data, value->size)};
    struct draft draft = {0};
    struct error ignored;
    if (draft_open(&draft, path, &ignored) &&
        draft_write(&draft, &header, sizeof header, &ignored) &&
        draft_write(&draft, key->data, key->size, &ignored) &&
        draft_write(&draft, value->data, value->size, &ignored) && fflush(draft.stream) == 0)
        draft_commit(&draft, &ignored); /* no sync: the checksum catches a torn entry */
    draft_close(&draft);
    if (header.checksum % 16) return; /* looking over a folder costs more than writing an entry */
    *strrchr(path, '/') = '\0';
    DIR *folder = opendir(path);
    while (folder && evict_one(folder)) continue;
    if (folder) closedir(folder);
}

#include "protocol/wire/address.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/bytes.h"

static const struct selector {
    const char *variable;
    bool is_ours; /* for ours, "" and "auto" mean unset; for a vendor's, "" hides every card */
} selectors[] = {
    {"UOPD_DEVICE", true},           {"UOPD_TIER", true},
    {"CUDA_VISIBLE_DEVICES", false}, {"CUDA_DEVICE_ORDER", false},
    {"HIP_VISIBLE_DEVICES", false},  {"ROCR_VISIBLE_DEVICES", false},
};

/* Writes "DIRECTORY/uopd.sock", with a hash of the selectors in the name if any is set. */
static void default_path(const char *directory, char *path, size_t size) {
    uint64_t hashes[COUNT_OF(selectors)] = {0};
    bool selected = false;
    for (size_t i = 0; i < COUNT_OF(selectors); i++) {
        const char *value = getenv(selectors[i].variable);
        if (!value || (selectors[i].is_ours && (!*value || strcmp(value, "auto") == 0))) continue;
        hashes[i] = hash_bytes(value, strlen(value));
        selected = true;
    }
    unsigned long long hash = hash_bytes(hashes, sizeof hashes) >> 16;
    if (selected)
        snprintf(path, size, "%s/uopd-%012llx.sock", directory, hash);
    else
        snprintf(path, size, "%s/uopd.sock", directory);
}

static bool make_private_directory(char *directory, size_t size, struct error *error) {
    /* After `su`, the variable may still name the first user's directory. */
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    struct stat status;
    if (runtime && *runtime == '/' && stat(runtime, &status) == 0 && status.st_uid == geteuid())
        snprintf(directory, size, "%s/uopd", runtime);
    else
        snprintf(directory, size, "/tmp/uopd-%u", geteuid());

    if ((mkdir(directory, 0700) != 0 && errno != EEXIST) || lstat(directory, &status) != 0)
        return fail(error, UOPD_DISCONNECTED, "cannot make %s: %s; set UOPD_SOCKET", directory,
                    strerror(errno));
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 0022))
        return fail(error, UOPD_DISCONNECTED,
                    "%s is not a directory that only you can write to; remove it, or set "
                    "XDG_RUNTIME_DIR or UOPD_SOCKET",
                    directory);
    return true;
}

static bool set_path(struct sockaddr_un *address, const char *path, size_t length,
                     struct error *error) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (!length) return fail(error, UOPD_INVALID, "the socket's path is empty");
    if (length >= sizeof address->sun_path)
        return fail(error, UOPD_INVALID, "a socket's path may have at most %zu bytes: %.*s has %zu",
                    sizeof address->sun_path - 1, (int)MIN(length, 512), path, length);
    memcpy(address->sun_path, path, length);
    return true;
}

bool address_is_given(const char *path) {
    const char *list = getenv("UOPD_SOCKET");
    return path || (list && *list);
}

bool address_choose(const char *path, struct sockaddr_un *address, struct error *error) {
    if (path) return set_path(address, path, strlen(path), error);
    const char *list = getenv("UOPD_SOCKET");
    if (list && *list) return set_path(address, list, strcspn(list, ","), error);

    char directory[PATH_MAX], ours[PATH_MAX + 32];
    if (!make_private_directory(directory, sizeof directory, error)) return false;
    default_path(directory, ours, sizeof ours);
    return set_path(address, ours, strlen(ours), error);
}

void address_of_system(struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const char *directory = getenv("UOPD_SYSTEM_DIRECTORY");
    if (!directory || !*directory) directory = "/run/uopd";
    default_path(directory, address->sun_path, sizeof address->sun_path);
}

int address_connect(const struct sockaddr_un *address) {
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0) return -1;
    if (TEMP_FAILURE_RETRY(connect(descriptor, (const void *)address, sizeof *address)) == 0)
        return descriptor;
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

struct companion address_companion(const struct sockaddr_un *address, const char *suffix) {
    struct companion companion;
    snprintf(companion.path, sizeof companion.path, "%s%s", address->sun_path, suffix);
    return companion;
}

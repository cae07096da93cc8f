#include "device/compile/cuda_copies.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <libgen.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Where the libraries lie under a folder of each kind, as patterns for glob. */
#define IN_TOOLKIT "/{lib64,lib}"
#define IN_PACKAGES "/nvidia/*/lib"
#define BESIDE_PROGRAMS "/../{lib64,lib,lib*/python3*/*-packages" IN_PACKAGES "}"

static const char *const files[] = {
    [CUDA_NVRTC] = "libnvrtc.so", [CUDA_LINKER] = "libnvJitLink.so"};

/* ---- In a process of its own ---- */

static void ask_nvrtc(void *library, struct cuda_copy *copy) {
    int (*version)(int *, int *) = dlsym(library, "nvrtcVersion");
    int (*count_cards)(int *) = dlsym(library, "nvrtcGetNumSupportedArchs");
    int (*list_cards)(int *) = dlsym(library, "nvrtcGetSupportedArchs");
    int major, minor, count;
    if (version && version(&major, &minor) == 0) copy->version = major * 1000 + minor * 10;
    if (count_cards && list_cards && count_cards(&count) == 0 && count <= MAX_CUDA_CARDS)
        list_cards(copy->cards);
}

/* One from before CUDA 12.3 cannot say its version, which is then left at 0. */
static void ask_linker(void *library, struct cuda_copy *copy) {
    int (*version)(unsigned *, unsigned *) = dlsym(library, "nvJitLinkVersion");
    unsigned major, minor;
    if (version && version(&major, &minor) == 0) copy->version = (int)(major * 1000 + minor * 10);
}

/* A path that is only a name becomes that of the file which the system finds for it, or "". */
static void examine(struct cuda_copy *copy) {
    void *library = dlopen(copy->path, RTLD_NOW | RTLD_LOCAL);
    struct link_map *loaded;
    if (!strchr(copy->path, '/') && !(library && dlinfo(library, RTLD_DI_LINKMAP, &loaded) == 0 &&
                                      realpath(loaded->l_name, copy->path)))
        copy->path[0] = '\0';
    if (!library) return error_set(&copy->refusal, UOPD_DEVICE, "%s", dlerror());
    (copy->library == CUDA_NVRTC ? ask_nvrtc : ask_linker)(library, copy);
    copy->refusal.status = UOPD_OK;
}

/* ---- The search ---- */

static bool is_listed(const struct cuda_copies *copies, const char *path) {
    for (size_t i = 0; i < copies->count; i++)
        if (strcmp(copies->each[i].path, path) == 0) return true;
    return false;
}

static void add(struct cuda_copies *copies, enum cuda_library library, const char *path) {
    if (copies->count == MAX_CUDA_COPIES || is_listed(copies, path)) return;
    struct cuda_copy *copy = &copies->each[copies->count];
    *copy = (struct cuda_copy){.library = library};
    snprintf(copy->path, sizeof copy->path, "%s", path);
    error_set(&copy->refusal, UOPD_DEVICE, "it crashed as it was opened");
    pid_t child = fork();
    if (child == 0) examine(copy), _exit(0);
    if (child < 0) error_set(&copy->refusal, UOPD_DEVICE, "cannot fork: %s", strerror(errno));
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    copies->count += *copy->path && !is_listed(copies, copy->path);
}

/* `folder` is taken as it is spelled, and `below` as a pattern. */
static void search(struct cuda_copies *copies, const char *folder, size_t length,
                   const char *below) {
    for (enum cuda_library library = 0; library < COUNT_OF(files); library++) {
        struct bytes pattern = {0};
        for (size_t i = 0; i < length; i++)
            bytes_print(&pattern, "%s%c", strchr("\\*?[{},", folder[i]) ? "\\" : "", folder[i]);
        bytes_print(&pattern, "%s/%s.[0-9]*", below, files[library]);
        glob_t found = {0};
        if (!pattern.failed) glob(pattern.data, GLOB_BRACE, NULL, &found);
        char path[PATH_MAX];
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (realpath(found.gl_pathv[i], path)) add(copies, library, path);
        globfree(&found);
        bytes_free(&pattern);
    }
}

static void search_each(struct cuda_copies *copies, const char *folders, const char *below) {
    while (folders && *folders) {
        size_t length = strcspn(folders, ":");
        if (length) search(copies, folders, length, below);
        folders += length + (folders[length] == ':');
    }
}

/* pip puts this program in the environment's bin/, and again in its package's folder. */
static void search_own_environment(struct cuda_copies *copies) {
    char path[PATH_MAX];
    const char *folder = realpath("/proc/self/exe", path) ? dirname(path) : NULL;
    if (!folder) return;
    search(copies, folder, strlen(folder), "/.." IN_PACKAGES);
    search(copies, folder, strlen(folder), BESIDE_PROGRAMS);
}

static void search_system(struct cuda_copies *copies) {
    static const char *const endings[] = {".13", ".12", ".11.2", ""};
    for (enum cuda_library library = 0; library < COUNT_OF(files); library++)
        for (size_t i = 0; i < COUNT_OF(endings); i++) {
            char name[32];
            snprintf(name, sizeof name, "%s%s", files[library], endings[i]);
            add(copies, library, name);
        }
    search(copies, "", 0, "/{usr/local,opt}/cuda*" IN_TOOLKIT);
}

struct cuda_copies *cuda_copies_find(void) {
    struct cuda_copies *copies =
        mmap(NULL, sizeof *copies, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (copies == MAP_FAILED) return NULL;
    const char *only = getenv("UOPD_CUDA_LIBRARIES");
    if (only && *only) return search_each(copies, only, ""), copies;
    search_each(copies, getenv("CUDA_PATH"), IN_TOOLKIT);
    for (size_t i = 0; i < copies->count; i++) copies->each[i].named = true;
    search_own_environment(copies);
    search_each(copies, getenv("LD_LIBRARY_PATH"), "");
    search_each(copies, getenv("PYTHONPATH"), IN_PACKAGES);
    search_each(copies, getenv("PATH"), BESIDE_PROGRAMS);
    search_each(copies, getenv("CUDA_HOME"), IN_TOOLKIT);
    search_system(copies);
    return copies;
}

void cuda_copies_free(struct cuda_copies *copies) {
    munmap(copies, sizeof *copies);
}

#include "device/compile/cuda_copies.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/compile/search.h"
#include "protocol/base/files.h"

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

static void add_file(const char *path, void *copies) {
    bool is_nvrtc = strstr(file_name(path), files[CUDA_NVRTC]) != NULL;
    char real[PATH_MAX];
    if (realpath(path, real)) add(copies, is_nvrtc ? CUDA_NVRTC : CUDA_LINKER, real);
}

static void search_system(struct cuda_copies *copies) {
    static const char *const endings[] = {".13", ".12", ".11.2", ""};
    for (enum cuda_library library = 0; library < COUNT_OF(files); library++)
        for (size_t i = 0; i < COUNT_OF(endings); i++) {
            char name[32];
            snprintf(name, sizeof name, "%s%s", files[library], endings[i]);
            add(copies, library, name);
        }
}

struct cuda_copies *cuda_copies_find(void) {
    struct cuda_copies *copies =
        mmap(NULL, sizeof *copies, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (copies == MAP_FAILED) return NULL;
    const struct search search = {"lib{nvrtc,nvJitLink}.so.[0-9]*", "/nvidia/*/lib", add_file,
                                  copies};
    const char *only = getenv("UOPD_CUDA_LIBRARIES");
    if (only && *only) return search_folders(&search, only, ""), copies;
    search_folders(&search, getenv("CUDA_PATH"), IN_TOOLKIT);
    for (size_t i = 0; i < copies->count; i++) copies->each[i].named = true;
    search_environments(&search);
    search_folders(&search, getenv("LD_LIBRARY_PATH"), "");
    search_folders(&search, getenv("CUDA_HOME"), IN_TOOLKIT);
    search_system(copies);
    search_matches(&search, "/{usr/local,opt}/cuda*" IN_TOOLKIT);
    return copies;
}

void cuda_copies_free(struct cuda_copies *copies) {
    munmap(copies, sizeof *copies);
}

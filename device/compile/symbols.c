#include "device/compile/symbols.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const struct home rocm_home = {"ROCM_PATH", "/opt/rocm"};

static void *open_in(const char *folder, const char *subfolder, const char *const *names) {
    void *library = NULL;
    for (; *names && !library; names++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s%s%s", folder, subfolder, *names);
        library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
    return library;
}

void *symbols_open(const char *const *names, const struct home *home, struct error *error) {
    const char *named = home ? getenv(home->variable) : NULL;
    void *library = named ? open_in(named, "/lib/", names) : NULL;
    if (!library && named) library = open_in(named, "/lib64/", names);
    if (!library) library = open_in("", "", names);
    if (!library && home) library = open_in(home->usual, "/lib/", names);
    if (!library)
        error_set(error, UOPD_DEVICE, "cannot find %s%s%s", names[0],
                  home ? ": install it, or name its toolkit in " : "", home ? home->variable : "");
    return library;
}

bool symbols_bind(void *library, const char *const *names, void *table, size_t table_size,
                  struct error *error) {
    for (size_t i = 0; i < table_size / sizeof(void *); i++) {
        void *symbol = dlsym(library, names[i]);
        if (!symbol)
            return fail(error, UOPD_DEVICE, "the library is too old: it lacks %s", names[i]);
        memcpy((char *)table + i * sizeof symbol, &symbol, sizeof symbol);
    }
    return true;
}

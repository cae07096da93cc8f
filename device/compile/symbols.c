#include "device/compile/symbols.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

/* The loader's message starts with the file that it missed, which may be a dependency. */
static bool is_missing(const char *name, const char *message) {
    static const char complaint[] = ": cannot open shared object file";
    if (strchr(name, '/')) return access(name, F_OK) != 0;
    size_t length = strlen(name);
    return strncmp(message, name, length) == 0 &&
           strncmp(message + length, complaint, strlen(complaint)) == 0;
}

void symbols_try(struct opening *opening, const char *name) {
    if (opening->library || (opening->library = dlopen(name, RTLD_NOW | RTLD_LOCAL))) return;
    const char *message = dlerror();
    if (opening->refusal.status == UOPD_OK && !is_missing(name, message))
        error_set(&opening->refusal, UOPD_DEVICE, "%s is there, but does not load: %s", name,
                  message);
}

bool symbols_opened(const struct opening *opening, const char *if_missing, struct error *error) {
    if (opening->library) return true;
    if (opening->refusal.status == UOPD_OK) return fail(error, UOPD_DEVICE, "%s", if_missing);
    return fail(error, UOPD_DEVICE, "%s; install what it lacks, or install it again",
                opening->refusal.text);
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

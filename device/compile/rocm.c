#include "device/compile/rocm.h"

#include <stdio.h>
#include <stdlib.h>

#include "device/compile/search.h"

static void try_file(const char *path, void *opening) {
    symbols_try(opening, path);
}

static void try_system(struct opening *opening, const char *library, const char *ending) {
    char name[64];
    snprintf(name, sizeof name, "%s.so%s", library, ending);
    symbols_try(opening, name);
}

void rocm_open(struct opening *opening, const char *library) {
    char files[64];
    snprintf(files, sizeof files, "%s.so{.7,.6,}", library);
    const struct search search = {files, "/{_rocm_sdk_core,torch}/lib", try_file, opening};
    search_folders(&search, getenv("ROCM_PATH"), IN_TOOLKIT);
    search_folders(&search, getenv("LD_LIBRARY_PATH"), "");
    try_system(opening, library, ".7");
    try_system(opening, library, ".6");
    search_matches(&search, "/opt/rocm/lib");
    search_environments(&search);
    try_system(opening, library, ""); /* last, since a distribution's is often of ROCm 5 */
}

#include "device/compile/search.h"

#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/bytes.h"

static void search_folder(const struct search *search, const char *folder, size_t length,
                          const char *below) {
    struct bytes pattern = {0};
    for (size_t i = 0; i < length; i++)
        bytes_print(&pattern, "%s%c", strchr("\\*?[{},", folder[i]) ? "\\" : "", folder[i]);
    bytes_print(&pattern, "%s/%s", below, search->files);
    glob_t found = {0};
    if (!pattern.failed) glob(pattern.data, GLOB_BRACE, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) search->visit(found.gl_pathv[i], search->context);
    globfree(&found);
    bytes_free(&pattern);
}

void search_matches(const struct search *search, const char *pattern) {
    search_folder(search, "", 0, pattern);
}

void search_folders(const struct search *search, const char *folders, const char *below) {
    while (folders && *folders) {
        size_t length = strcspn(folders, ":");
        if (length) search_folder(search, folders, length, below);
        folders += length + (folders[length] == ':');
    }
}

void search_environments(const struct search *search) {
    char path[PATH_MAX], beside_package[128], beside_programs[128];
    snprintf(beside_package, sizeof beside_package, "/..%s", search->package);
    snprintf(beside_programs, sizeof beside_programs, "/../{lib64,lib,lib*/python3*/*-packages%s}",
             search->package);
    /* pip puts this program in the environment's bin/, and again in its package's folder. */
    if (realpath("/proc/self/exe", path)) {
        const char *folder = dirname(path);
        search_folder(search, folder, strlen(folder), beside_package);
        search_folder(search, folder, strlen(folder), beside_programs);
    }
    search_folders(search, getenv("PYTHONPATH"), search->package);
    search_folders(search, getenv("PATH"), beside_programs);
}

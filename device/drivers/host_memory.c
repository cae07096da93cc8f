#include "device/drivers/host_memory.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol/base/bytes.h"

/* The start of a small file after a newline, so that each line follows one; "" if there is none. */
struct page {
    char text[8192];
};

static struct page read_page(const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    struct page page = {""};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return page;
    if (read(descriptor, page.text + 1, sizeof page.text - 2) > 0) page.text[0] = '\n';
    close(descriptor);
    return page;
}

/* The number that follows `label`, times `unit`. */
static uint64_t number_after(const struct page *page, const char *label, uint64_t unit,
                             uint64_t otherwise) {
    const char *found = strstr(page->text, label);
    char *end;
    if (!found) return otherwise;
    uint64_t number = strtoull(found + strlen(label), &end, 10);
    return end == found + strlen(label) ? otherwise : number * unit;
}

/* The two versions of control groups. */
static const struct hierarchy {
    const char *membership; /* what precedes the group's path in /proc/self/cgroup */
    const char *mount, *limit, *usage, *active_files, *inactive_files;
} hierarchies[] = {
    {"\n0::", "/sys/fs/cgroup", "memory.max", "memory.current", "\nactive_file ",
     "\ninactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "\ntotal_active_file ", "\ntotal_inactive_file "},
};

static void bound_by_group(const struct hierarchy *hierarchy, const char *folder,
                           struct host_memory *memory) {
    struct page page = read_page(folder, hierarchy->limit);
    uint64_t limit = number_after(&page, "\n", 1, UINT64_MAX);
    if (limit > INT64_MAX / 2) return; /* which is how version 1 says that there is none */
    page = read_page(folder, hierarchy->usage);
    uint64_t used = number_after(&page, "\n", 1, 0);
    page = read_page(folder, "memory.stat");
    used -= MIN(used, number_after(&page, hierarchy->active_files, 1, 0) +
                          number_after(&page, hierarchy->inactive_files, 1, 0));
    memory->total = MIN(memory->total, limit);
    memory->available = MIN(memory->available, limit - MIN(limit, used));
}

/* In a container the group may be mounted as the root, so every folder above its own is tried. */
static void bound_by_groups(const struct hierarchy *hierarchy, const char *root,
                            const struct page *groups, struct host_memory *memory) {
    const char *line = strstr(groups->text, hierarchy->membership);
    if (!line) return;
    const char *group = line + strlen(hierarchy->membership);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s%.*s/", root, hierarchy->mount, (int)strcspn(group, "\n"),
             group);
    const char *top = folder + MIN(strlen(root) + strlen(hierarchy->mount), sizeof folder);
    for (char *end; (end = strrchr(folder, '/')) && end >= top;) {
        *end = '\0';
        bound_by_group(hierarchy, folder, memory);
    }
}

struct host_memory host_memory_measure(const char *root) {
    enum { KIB = 1024 };
    struct page machine = read_page(root, "proc/meminfo");
    struct page process = read_page(root, "proc/self/status");
    struct page groups = read_page(root, "proc/self/cgroup");
    struct host_memory memory = {number_after(&machine, "\nMemTotal:", KIB, UINT64_MAX),
                                 number_after(&machine, "\nMemAvailable:", KIB, UINT64_MAX),
                                 number_after(&process, "\nRssAnon:", KIB, 0)};
    for (size_t i = 0; i < COUNT_OF(hierarchies); i++)
        bound_by_groups(&hierarchies[i], root, &groups, &memory);
    return memory;
}

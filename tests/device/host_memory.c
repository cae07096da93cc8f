/* The host's memory, as measured in made-up /proc and /sys. */
#include "device/drivers/host_memory.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/protocol/expect.h"

static char root[] = "/tmp/uopd-memory-XXXXXX";

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + sizeof root; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void make_root(void) {
    cr_assert(mkdtemp(root));
    put("proc/meminfo", "MemTotal: 100 kB\nMemFree: 10 kB\nMemAvailable: 80 kB\n");
    put("proc/self/status", "Name: uopd\nRssAnon: 2 kB\n");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_root(void) {
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void expect_memory(uint64_t total, uint64_t available) {
    struct host_memory memory = host_memory_measure(root);
    cr_expect_eq(memory.total, total);
    cr_expect_eq(memory.available, available);
    cr_expect_eq(memory.resident, 2048);
}

TestSuite(host_memory, .init = make_root, .fini = remove_root);

Test(host_memory, is_the_machines_where_no_group_has_a_limit) {
    put("proc/self/cgroup", "0::/a\n");
    put("sys/fs/cgroup/a/memory.max", "max\n");
    expect_memory(100 << 10, 80 << 10);
}

Test(host_memory, follows_the_tightest_group_above_it_and_counts_its_cache_as_free) {
    put("proc/self/cgroup", "0::/a/b\n");
    put("sys/fs/cgroup/a/b/memory.max", "9000\n");
    put("sys/fs/cgroup/a/memory.max", "5000\n");
    put("sys/fs/cgroup/a/memory.current", "4000\n");
    put("sys/fs/cgroup/a/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
    expect_memory(5000, 3500);
}

Test(host_memory, follows_a_group_of_version_1_that_a_container_has_as_its_root) {
    put("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n0::/\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
    put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
    expect_memory(6000, 5000);
}

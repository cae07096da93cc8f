/* The doctor's checks of what is installed: permissions, the driver and the compiler. */
#include <errno.h>
#include <glob.h>
#include <grp.h>
#include <regex.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/cli/doctor.h"
#include "device/compile/compiler.h"
#include "device/drivers/device.h"
#include "device/drivers/kernel_driver.h"
#include "protocol/base/clock.h"

#define NVIDIA_NODES "nvidiactl,nvidia-uvm,nvidia[0-9]*,nvhost-ctrl-gpu,dxg"

static bool may_open(const char *path, struct error *error) {
    struct stat status;
    if (access(path, R_OK | W_OK) == 0 || stat(path, &status) != 0) return true;
    const char *cause = strerror(errno);
    const struct group *group = getgrgid(status.st_gid);
    return fail(error, UOPD_DEVICE, "%s: %s; join the group %s, and log in again", path, cause,
                group ? group->gr_name : "that owns it");
}

bool check_permissions(struct examination *examination) {
    /* Render nodes matter only to ROCm, whose own node is /dev/kfd, and to a Jetson. The system
     * unit loads amdgpu on every machine, so that node is no sign of a card. */
    bool for_amd =
        strncmp(examination->device, "cuda", 4) != 0 && kernel_driver_has_card(&amdgpu_module);
    const char *pattern = for_amd || access("/dev/nvmap", F_OK) == 0
                              ? "/dev/{kfd,nvmap,dri/renderD*," NVIDIA_NODES "}"
                              : "/dev/{" NVIDIA_NODES "}";
    glob_t nodes;
    if (strncmp(examination->device, "cpu", 3) == 0) return pass(examination, "a CPU needs none");
    if (glob(pattern, GLOB_BRACE, NULL, &nodes) != 0)
        return pass(examination, "there is no /dev/kfd or /dev/nvidiactl to open");
    for (size_t i = 0; i < nodes.gl_pathc; i++)
        if (!may_open(nodes.gl_pathv[i], &examination->said)) return false;
    return pass(examination, "this user may open %s and %zu more", nodes.gl_pathv[0],
                nodes.gl_pathc - 1);
}

bool check_driver(struct examination *examination) {
    static struct device device;
    if (!device_open(&device, examination->device, 0, &examination->said)) return false;
    const struct uopd_device *info = &device.info;
    const struct figures *figures = &device.figures;
    char version[16] = "";
    if (device.platform.version) snprintf(version, sizeof version, " %d", device.platform.version);
    bytes_print(&examination->notes, "%lu units at %.2f GHz, %.1f MiB of L2", figures->units,
                (double)figures->cycles_per_second / 1e9, (double)figures->cache_bytes / (1 << 20));
    if (figures->memory_bytes_per_second)
        bytes_print(&examination->notes, ", memory at %.0f GB/s",
                    (double)figures->memory_bytes_per_second / 1e9);
    if (figures->lacks_tma) bytes_print(&examination->notes, ", tiles copied without TMA");
    return pass(examination, "%s%s: %s (%s), %u workgroups, waves of %u, %.1f GiB", info->driver,
                version, info->name, info->architecture, info->workgroups, info->wave_size,
                (double)info->memory / (1 << 30));
}

/* Cuts a toolchain's identity down to its first line with a version number. */
static const char *version_in(char *identity) {
    regex_t pattern;
    regmatch_t line;
    if (regcomp(&pattern, "^.*[0-9]\\.[0-9].*$", REG_NEWLINE) ||
        regexec(&pattern, identity, 1, &line, 0))
        return "a compiler of unknown version";
    identity[line.rm_eo] = '\0';
    return identity + line.rm_so;
}

bool check_compiler(struct examination *examination) {
    static struct device device;
    static struct bytes identity;
    static struct compiler compiler;
    static struct unit unit;
    struct error *error = &examination->said;
    if (!device_open(&device, examination->device, 0, error)) return false;
    const struct toolchain *toolchain = device.driver->toolchain;
    device.platform.chosen = (struct toolchain_files){0}; /* to search again, for the reasons */
    if ((toolchain->choose && !toolchain->choose(&device.platform, &examination->notes, error)) ||
        !toolchain->open(&identity, error))
        return false;
    if (identity.failed) return fail_memory(error);
    uint64_t start = clock_ns();
    bytes_print(&unit.input, "DEVICE u32 run_blocks(PROGRAM_PARAMETERS) { return first; }\n"
                             "RESIDENT_ENTRY(trial)\n");
    unit.kind = UNIT_PROGRAM;
    return compiler_run(&compiler, &device.platform, &unit, 0, error) &&
           pass(examination, "%s; an empty program took %lu ms%s", version_in(identity.data),
                (clock_ns() - start) / MILLISECOND, unit.cached ? ", from the cache" : "");
}

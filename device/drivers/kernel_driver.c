#include "device/drivers/kernel_driver.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/files.h"

enum { CLASS_DISPLAY = 0x03, CLASS_ACCELERATOR = 0x12 };

const struct kernel_driver amdgpu_module = {
    "amdgpu", "/dev/kfd", 0x1002,
    (const char *const[]){"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", NULL}};
const struct kernel_driver nvidia_module = {"nvidia", "/dev/nvidiactl", 0x10de,
                                            (const char *const[]){"CUDA_VISIBLE_DEVICES", NULL}};

struct census {
    bool sees_bus;         /* some sandboxes do not */
    unsigned taken, spare; /* its cards: those that it has taken up, and those that no driver has */
};

static unsigned long number_in(const char *device, const char *name) {
    char path[PATH_MAX], text[32] = "";
    snprintf(path, sizeof path, "%s/%s", device, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    bool read = fgets(text, sizeof text, file) != NULL;
    fclose(file);
    return read ? strtoul(text, NULL, 16) : 0;
}

static struct census count_cards(const struct kernel_driver *driver) {
    glob_t devices = {0};
    struct census census = {.sees_bus = glob("/sys/bus/pci/devices/*", 0, NULL, &devices) == 0};
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *device = devices.gl_pathv[i];
        if (number_in(device, "vendor") != driver->pci_vendor) continue;
        unsigned long class = number_in(device, "class") >> 16;
        if (class != CLASS_DISPLAY && class != CLASS_ACCELERATOR) continue;
        char link[PATH_MAX], owner[PATH_MAX] = "";
        snprintf(link, sizeof link, "%s/driver", device);
        if (readlink(link, owner, sizeof owner - 1) < 0)
            census.spare++;
        else if (strcmp(file_name(owner), driver->module) == 0)
            census.taken++;
    }
    globfree(&devices);
    return census;
}

/* By custom, an empty list or -1 hides every card. */
static bool is_hidden(const struct kernel_driver *driver) {
    for (const char *const *filter = driver->filters; *filter; filter++) {
        const char *list = getenv(*filter);
        if (list && (*list == '\0' || *list == '-')) return true;
    }
    return false;
}

bool kernel_driver_has_card(const struct kernel_driver *driver) {
    if (is_hidden(driver)) return false;
    struct census census = count_cards(driver);
    return census.sees_bus ? census.taken || census.spare : access(driver->node, F_OK) == 0;
}

bool kernel_driver_check(const struct kernel_driver *driver, struct error *error) {
    if (is_hidden(driver)) return true;
    struct census census = count_cards(driver);
    if (census.spare && !census.taken)
        return fail(error, UOPD_DEVICE,
                    "there is a card, but the kernel's %s module has not taken it up: "
                    "run `modprobe %s`, and see dmesg",
                    driver->module, driver->module);
    int node = open(driver->node, O_RDWR | O_CLOEXEC);
    if (node >= 0) return close(node), true;
    int cause = errno;
    if (cause == ENOENT && !census.taken) return true;
    struct stat status;
    const struct group *group = stat(driver->node, &status) == 0 ? getgrgid(status.st_gid) : NULL;
    if (cause == EACCES)
        return fail(error, UOPD_DEVICE, "this user may not open %s: join the group %s",
                    driver->node, group ? group->gr_name : "that owns it");
    return fail(error, UOPD_DEVICE, "cannot open %s (%s): give it to this container or service",
                driver->node, strerror(cause));
}

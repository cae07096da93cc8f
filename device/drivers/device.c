#include "device/drivers/device.h"

#include <stdio.h>
#include <string.h>

#include "device/kernel/workgroup.h"

#define DRIVER_ROW(name) &name##_driver,
#define DRIVER_NAME(name) ", " #name
static const struct driver *const drivers[] = {DRIVERS(DRIVER_ROW)};

const struct driver *driver_named(const char *name, size_t length) {
    for (size_t i = 0; i < COUNT_OF(drivers); i++)
        if (strlen(drivers[i]->name) == length && strncmp(drivers[i]->name, name, length) == 0)
            return drivers[i];
    return NULL;
}

static enum presence open_with(struct device *device, const struct driver *driver, const char *card,
                               uint32_t workgroups, struct error *error) {
    *device = (struct device){.driver = driver};
    snprintf(device->info.driver, sizeof device->info.driver, "%s", driver->name);
    enum presence presence = driver->open(device, card, error);
    if (presence != DEVICE_READY) {
        device_close(device);
        error_locate(error, "%s", driver->name);
        return presence;
    }
    struct platform *platform = &device->platform;
    memcpy(platform->driver, device->info.driver, sizeof platform->driver);
    memcpy(platform->architecture, device->info.architecture, sizeof platform->architecture);
    device->workgroups =
        MIN(device->workgroups, workgroups ? MIN(workgroups, MAX_PLACES) : MAX_PLACES);
    /* A large GPU can spare a workgroup to do nothing but dispatch. */
    bool spare = !target_is_cpu(&device->target) && device->workgroups > 16;
    device->info.workgroups = device->workgroups - spare;
    return presence;
}

/* A card that cannot be used gives way to another vendor's, but never to the CPU. */
static bool open_any(struct device *device, const char *card, uint32_t workgroups,
                     struct error *error) {
    enum { GPUS = COUNT_OF(drivers) - 1 }; /* the CPU's is last */
    struct error causes[GPUS];
    enum presence presences[GPUS];
    for (size_t i = 0; i < GPUS; i++) {
        presences[i] = open_with(device, drivers[i], card, workgroups, &causes[i]);
        if (presences[i] == DEVICE_READY) return true;
        if (presences[i] == DEVICE_BROKEN) return *error = causes[i], false;
    }
    for (size_t i = 0; i < GPUS; i++)
        if (presences[i] == DEVICE_UNSUPPORTED)
            return fail(error, causes[i].status,
                        "%s; --device cpu, or UOPD_DEVICE=cpu, does without it", causes[i].text);
    for (size_t i = 0; i < GPUS; i++)
        if (presences[i] == DEVICE_INCOMPLETE)
            fprintf(stderr, "uopd: warning: the CPU serves, since %s\n", causes[i].text);
    return open_with(device, &cpu_driver, card, workgroups, error) == DEVICE_READY;
}

bool device_open(struct device *device, const char *name, uint32_t workgroups,
                 struct error *error) {
    size_t length = strcspn(name, ":");
    const char *card = name + length + (name[length] == ':');
    const struct driver *driver = driver_named(name, length);
    if (driver) return open_with(device, driver, card, workgroups, error) == DEVICE_READY;
    if (length != 4 || strncmp(name, "auto", length) != 0)
        return fail(error, UOPD_INVALID, "unknown device \"%s\": choose auto" DRIVERS(DRIVER_NAME),
                    name);
    return open_any(device, card, workgroups, error);
}

void device_close(struct device *device) {
    if (device->state) device->driver->close(device);
    device->state = NULL;
}

struct native_shape worker_shape(const struct device *device, uint32_t local_bytes) {
    local_bytes = MAX(local_bytes, device->target.local_bytes);
    return (struct native_shape){device->workgroups, device->target.threads,
                                 sizeof(struct workgroup) + local_bytes};
}

#include "device/drivers/gpu.h"

#include <stdlib.h>

bool gpu_check(const struct gpu *gpu, int code, const char *call, struct error *error) {
    return code == 0 || fail(error, code == GPU_OUT_OF_MEMORY ? UOPD_NO_MEMORY : UOPD_DEVICE,
                             "%s failed with %s (%d)", call, gpu->vendor->error_name(code), code);
}

/* Calls come from the loop's thread and from helpers. */
static bool enter(struct gpu *gpu, struct error *error) {
    static _Thread_local const void *entered;
    if (entered == gpu->stream && gpu->stream) return true;
    if (!gpu_check(gpu, gpu->vendor->enter(gpu), "choosing the card", error)) return false;
    entered = gpu->stream;
    return true;
}

uint64_t gpu_bandwidth(const struct gpu *gpu, unsigned transfers) {
    const struct attributes *card = &gpu->attributes;
    return (uint64_t)card->memory_kilohertz * 1000 * transfers * (uint64_t)card->memory_bits / 8;
}

#define READ_ATTRIBUTE(field, ...)                                                                 \
    GPU_CALL(gpu, error, attribute, &card->field, gpu->vendor->attribute_numbers.field, number) &&

static enum presence describe_card(struct device *device, int number, struct error *error) {
    struct gpu *gpu = device->state;
    struct attributes *card = &gpu->attributes;
    gpu->card = number;
    if (!(GPU_ATTRIBUTES(READ_ATTRIBUTE) true)) return DEVICE_BROKEN;
    device->workgroups = (uint32_t)card->multiprocessors;
    device->info.wave_size = (uint32_t)card->wave_size;
    device->target = (struct target){
        .threads = GPU_THREADS, .local_bytes = GPU_LOCAL_BYTES, .registers = GPU_REGISTERS};
    device->figures = (struct figures){.units = (uint64_t)card->multiprocessors,
                                       .cycles_per_second = (uint64_t)card->kilohertz * 1000,
                                       .cache_bytes = (uint64_t)card->cache_bytes,
                                       .unit_local_bytes = (uint64_t)card->local_bytes};
    return gpu->vendor->describe(gpu, device, error);
}

/* If the worker runs on none, the error is the first card's. */
static enum presence describe_best_card(struct device *device, int count, struct error *error) {
    const struct gpu *gpu = device->state;
    int first_integrated = -1;
    for (int number = 0; number < count; number++) {
        struct error cause;
        enum presence presence = describe_card(device, number, &cause);
        if (presence == DEVICE_BROKEN || (presence == DEVICE_UNSUPPORTED && number == 0))
            *error = cause;
        if (presence == DEVICE_UNSUPPORTED) continue;
        if (presence == DEVICE_BROKEN || !gpu->attributes.integrated) return presence;
        if (first_integrated < 0) first_integrated = number;
    }
    return first_integrated < 0 ? DEVICE_UNSUPPORTED
                                : describe_card(device, first_integrated, error);
}

static enum presence explain_no_library(const struct vendor *vendor,
                                        const struct opening *opening) {
    bool has_card = kernel_driver_has_card(vendor->kernel_driver);
    bool is_damaged = opening->refusal.status != UOPD_OK;
    if (has_card && is_damaged) return DEVICE_UNSUPPORTED;
    return has_card || is_damaged ? DEVICE_INCOMPLETE : DEVICE_ABSENT;
}

static enum presence explain_no_card(const struct vendor *vendor, struct error *error) {
    if (!kernel_driver_check(vendor->kernel_driver, error)) return DEVICE_UNSUPPORTED;
    error_set(error, UOPD_DEVICE, "the driver is installed, but it sees no card");
    return kernel_driver_has_card(vendor->kernel_driver) ? DEVICE_INCOMPLETE : DEVICE_ABSENT;
}

static enum presence find_card(struct device *device, const char *card, struct error *error) {
    struct gpu *gpu = device->state;
    int code = gpu->calls.init(0), count = 0;
    if (code != GPU_NO_DEVICE && code != gpu->vendor->also_no_card &&
        !(gpu_check(gpu, code, gpu->vendor->call_names[GPU_CALL_init], error) &&
          GPU_CALL(gpu, error, count, &count)))
        return DEVICE_BROKEN;
    if (count == 0) return explain_no_card(gpu->vendor, error);
    if (!*card) return describe_best_card(device, count, error);
    char *end;
    long number = strtol(card, &end, 10);
    if (*end || number < 0 || number >= count) {
        error_set(error, UOPD_INVALID, "there is no card \"%s\": they are 0 to %d", card,
                  count - 1);
        return DEVICE_BROKEN;
    }
    return describe_card(device, (int)number, error);
}

enum presence gpu_open(struct device *device, const struct vendor *vendor, const char *card,
                       struct error *error) {
    struct gpu *gpu = device->state = calloc(1, sizeof *gpu);
    if (!gpu) return (void)fail_memory(error), DEVICE_BROKEN;
    gpu->vendor = vendor;
    struct opening opening = {0};
    vendor->open(&opening);
    if (!symbols_opened(&opening, vendor->not_installed, error))
        return explain_no_library(vendor, &opening);
    gpu->library = opening.library;
    if (!symbols_bind(gpu->library, vendor->call_names, &gpu->calls, sizeof gpu->calls, error) ||
        !vendor->bind(gpu, error))
        return DEVICE_BROKEN;
    enum presence presence = find_card(device, card, error);
    if (presence != DEVICE_READY) return presence;

    device->roll_call_ns = 200000;
    device->idle_ns = 50000000;
    size_t available = 0, total = 0;
    bool ok =
        GPU_CALL(gpu, error, version, &device->platform.version) && enter(gpu, error) &&
        GPU_CALL(gpu, error, name, device->info.name, sizeof device->info.name - 1, gpu->card) &&
        GPU_CALL(gpu, error, memory, &available, &total) &&
        GPU_CALL(gpu, error, create_stream, &gpu->stream, GPU_STREAM_NON_BLOCKING,
                 GPU_PRIORITY_HIGH);
    /* A Ryzen's graphics may be given more of the system's memory than the runtime's total. */
    device->info.memory = MAX(total, available);
    return ok ? DEVICE_READY : DEVICE_BROKEN;
}

void gpu_close(struct device *device) {
    struct gpu *gpu = device->state;
    if (gpu->stream) gpu->calls.destroy_stream(gpu->stream);
    free(gpu);
}

bool gpu_allocate(struct device *device, uint64_t size, void **host, uint64_t *address,
                  struct error *error) {
    struct gpu *gpu = device->state;
    if (!enter(gpu, error)) return false;
    if (!host) return GPU_CALL(gpu, error, allocate, address, size);
    if (!GPU_CALL(gpu, error, allocate_host, host, size, gpu->vendor->host_flags)) return false;
    if (GPU_CALL(gpu, error, host_address, address, *host, 0)) return true;
    gpu->calls.release_host(*host);
    *host = NULL;
    return false;
}

/* If freeing fails the device has faulted, which the next poll reports. */
void gpu_release(struct device *device, uint64_t size, void *host, uint64_t address) {
    (void)size;
    struct gpu *gpu = device->state;
    if (!enter(gpu, &(struct error){0})) return;
    if (host)
        gpu->calls.release_host(host);
    else
        gpu->calls.release(address);
}

bool gpu_clear(struct device *device, uint64_t address, uint64_t size, struct error *error) {
    struct gpu *gpu = device->state;
    return enter(gpu, error) && GPU_CALL(gpu, error, fill, address, 0, size, gpu->stream) &&
           GPU_CALL(gpu, error, synchronize, gpu->stream);
}

bool gpu_load(struct device *device, const struct bytes *image, const char *function,
              struct module *module, struct error *error) {
    struct gpu *gpu = device->state;
    struct module loaded = {0};
    if (!enter(gpu, error) || !GPU_CALL(gpu, error, load, &loaded.handle, image->data))
        return false;
    uint32_t most = worker_shape(device, device->target.staging_bytes).local_bytes;
    if (GPU_CALL(gpu, error, function, &loaded.function, loaded.handle, function) &&
        (!gpu->vendor->allow_local ||
         gpu_check(gpu, gpu->vendor->allow_local(loaded.function, most), "asking for local memory",
                   error))) {
        *module = loaded;
        return true;
    }
    gpu_unload(device, &loaded);
    return false;
}

void gpu_unload(struct device *device, struct module *module) {
    struct gpu *gpu = device->state;
    if (enter(gpu, &(struct error){0})) gpu->calls.unload(module->handle);
    *module = (struct module){0};
}

bool gpu_launch(struct device *device, const struct module *module, struct native_shape shape,
                void *argument, struct error *error) {
    struct gpu *gpu = device->state;
    return GPU_CALL(gpu, error, launch, module->function, shape.workgroups, 1, 1, shape.threads, 1,
                    1, shape.local_bytes, gpu->stream, &argument, NULL);
}

enum activity gpu_poll(struct device *device, struct error *error) {
    struct gpu *gpu = device->state;
    int code = gpu->calls.query(gpu->stream);
    if (code == GPU_NOT_READY) return LAUNCH_RUNNING;
    return gpu_check(gpu, code, "the kernel", error) ? LAUNCH_ENDED : LAUNCH_FAILED;
}

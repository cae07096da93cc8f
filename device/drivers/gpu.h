/* What the CUDA and HIP drivers have in common, which is nearly everything: the two module APIs
 * differ in their names. */
#ifndef UOPD_GPU_H
#define UOPD_GPU_H

#include "device/compile/symbols.h"
#include "device/drivers/device.h"
#include "device/drivers/gpu_calls.h"
#include "device/drivers/kernel_driver.h"

#define GPU_FIELD(field, cuda, hip, parameters) int(*field) parameters;
#define GPU_INDEX(field, ...) GPU_CALL_##field,
enum { GPU_CALLS(GPU_INDEX) };

#define GPU_ATTRIBUTE_FIELD(field, ...) int field;
struct attributes {
    GPU_ATTRIBUTES(GPU_ATTRIBUTE_FIELD)
};

struct gpu {
    const struct vendor *vendor;
    void *library;
    struct {
        GPU_CALLS(GPU_FIELD)
    } calls;
    int card;
    struct attributes attributes; /* the card's */
    void *context, *stream;
};

/* The rest. */
struct vendor {
    const struct kernel_driver *kernel_driver;
    const char *not_installed;     /* the error if there is no library */
    const char *const *call_names; /* of GPU_CALLS */
    struct attributes attribute_numbers;
    int also_no_card;    /* a code from `init` that means the same as GPU_NO_DEVICE */
    unsigned host_flags; /* for host memory that the device sees as it changes */

    /* Tries each copy of its library. */
    void (*open)(struct opening *opening);
    /* Binds the vendor's own calls. */
    bool (*bind)(struct gpu *gpu, struct error *error);
    const char *(*error_name)(int code);
    /* Fills in what follows from the card's architecture, and leaves the card as it was. */
    enum presence (*describe)(const struct gpu *gpu, struct device *device, struct error *error);
    /* Makes the card this thread's. */
    int (*enter)(struct gpu *gpu);
    /* Lets a kernel have this much local memory. May be NULL. */
    int (*allow_local)(void *function, unsigned bytes);
};

/* Turns a vendor's code into an error that names the call and the code. */
bool gpu_check(const struct gpu *gpu, int code, const char *call, struct error *error);
#define GPU_CALL(gpu, error, field, ...)                                                           \
    gpu_check(gpu, (gpu)->calls.field(__VA_ARGS__), (gpu)->vendor->call_names[GPU_CALL_##field],   \
              error)

/* The card's memory bandwidth, if its bus moves data so many times in a cycle of its clock. */
uint64_t gpu_bandwidth(const struct gpu *gpu, unsigned transfers);

enum presence gpu_open(struct device *device, const struct vendor *vendor, const char *card,
                       struct error *error);
void gpu_close(struct device *device);
bool gpu_allocate(struct device *device, uint64_t size, void **host, uint64_t *address,
                  struct error *error);
void gpu_release(struct device *device, uint64_t size, void *host, uint64_t address);
bool gpu_clear(struct device *device, uint64_t address, uint64_t size, struct error *error);
bool gpu_load(struct device *device, const struct bytes *image, const char *function,
              struct module *module, struct error *error);
void gpu_unload(struct device *device, struct module *module);
bool gpu_launch(struct device *device, const struct module *module, struct native_shape shape,
                void *argument, struct error *error);
enum activity gpu_poll(struct device *device, struct error *error);

#define GPU_DRIVER(vendor)                                                                         \
    {                                                                                              \
        .name = #vendor, .toolchain = &vendor##_toolchain, .open = vendor##_open,                  \
        .close = gpu_close, .allocate = gpu_allocate, .release = gpu_release, .clear = gpu_clear,  \
        .load = gpu_load, .unload = gpu_unload, .launch = gpu_launch, .poll = gpu_poll,            \
    }

#endif

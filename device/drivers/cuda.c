/* The CUDA driver: what gpu.c needs to know of NVIDIA's. */
#include <stdio.h>
#include <string.h>

#include "device/compile/cuda_choice.h"
#include "device/compile/symbols.h"
#include "device/compile/toolchain.h"
#include "device/drivers/gpu.h"
#include "device/kernel/matrix_forms.h"

enum { ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };
enum { FUNCTION_MAX_DYNAMIC_SHARED = 8, HOST_DEVICE_MAP = 2, ERROR_STUB_LIBRARY = 34 };

static struct {
    int (*error_name)(int code, const char **name);
    int (*retain_context)(void **context, int card);
    int (*set_context)(void *context);
    int (*set_attribute)(void *function, int which, int value);
} cuda;

static void cuda_open_library(struct opening *opening) {
    symbols_try(opening, "libcuda.so.1");
}

static bool cuda_bind(struct gpu *gpu, struct error *error) {
    static const char *const names[] = {"cuGetErrorName", "cuDevicePrimaryCtxRetain",
                                        "cuCtxSetCurrent", "cuFuncSetAttribute"};
    return symbols_bind(gpu->library, names, &cuda, sizeof cuda, error);
}

static const char *cuda_error_name(int code) {
    const char *name = NULL;
    return cuda.error_name(code, &name) == 0 && name ? name : "an unknown error";
}

static const struct matrix_form no_forms[1], sm75[] = {FORMS_SM75(MATRIX_FORM_ROW){0}},
                                             sm80[] = {FORMS_SM80(MATRIX_FORM_ROW){0}},
                                             sm89[] = {FORMS_SM89(MATRIX_FORM_ROW){0}};

/* A card has the last row that is no newer than itself. The rates are those of the instructions
 * that uopd uses; some GeForce cards reach half of the second. */
static const struct architecture {
    int version;
    const struct matrix_form *forms;
    uint32_t vector_multiply_adds, matrix_multiply_adds, staging_bytes;
} architectures[] = {
    {70, no_forms, 64, 0, 0},  {75, sm75, 64, 512, 0},
    {80, sm80, 64, 1024, 0},   {86, sm80, 128, 512, 0},
    {89, sm89, 128, 512, 0},   {90, sm89, 128, 2048, HOPPER_STAGING_BYTES},
    {100, sm89, 128, 1024, 0}, {120, sm89, 128, 512, 0},
};

static enum presence cuda_describe(const struct gpu *gpu, struct device *device,
                                   struct error *error) {
    int major, minor;
    if (!GPU_CALL(gpu, error, attribute, &major, ATTRIBUTE_MAJOR, gpu->card) ||
        !GPU_CALL(gpu, error, attribute, &minor, ATTRIBUTE_MINOR, gpu->card))
        return DEVICE_BROKEN;
    int version = major * 10 + minor;
    if (version < architectures->version) {
        error_set(error, UOPD_DEVICE, "the card is sm_%d, and the worker needs sm_%d", version,
                  architectures->version);
        return DEVICE_UNSUPPORTED;
    }
    const struct architecture *known = architectures + COUNT_OF(architectures) - 1;
    while (known->version > version) known--;
    snprintf(device->info.architecture, sizeof device->info.architecture, "sm_%d", version);
    device->target.forms = known->forms;
    device->target.staging_bytes = known->staging_bytes;
    device->figures.memory_bytes_per_second = gpu_bandwidth(gpu, 2);
    device->figures.wait_ns = 1000;
    device->figures.vector_multiply_adds = known->vector_multiply_adds;
    device->figures.matrix_multiply_adds = known->matrix_multiply_adds;
    return DEVICE_READY;
}

/* The first call comes while the card is opened, before there is another thread. */
static int cuda_enter(struct gpu *gpu) {
    int code = gpu->context ? 0 : cuda.retain_context(&gpu->context, gpu->card);
    return code ? code : cuda.set_context(gpu->context);
}

static int cuda_allow_local(void *function, unsigned bytes) {
    return cuda.set_attribute(function, FUNCTION_MAX_DYNAMIC_SHARED, (int)bytes);
}

#define CUDA_NAME(field, cuda, ...) #cuda,
#define CUDA_NUMBER(field, cuda, ...) cuda,
static const struct vendor nvidia = {
    .kernel_driver = &nvidia_module,
    .not_installed = "cannot find libcuda.so.1: install NVIDIA's driver",
    .call_names = (const char *const[]){GPU_CALLS(CUDA_NAME)},
    .attribute_numbers = {GPU_ATTRIBUTES(CUDA_NUMBER)},
    .also_no_card = ERROR_STUB_LIBRARY,
    .host_flags = HOST_DEVICE_MAP,
    .open = cuda_open_library,
    .bind = cuda_bind,
    .error_name = cuda_error_name,
    .describe = cuda_describe,
    .enter = cuda_enter,
    .allow_local = cuda_allow_local,
};

/* The search opens every copy, so it is made once for all the compiler's processes. If none fits,
 * they search again, and say why. */
static void choose_compiler(struct device *device) {
    struct platform *platform = &device->platform;
    struct cuda_choice choice = {0};
    struct bytes reasons = {0};
    memcpy(platform->architecture, device->info.architecture, sizeof platform->architecture);
    cuda_choose(platform, &choice, &reasons, &(struct error){0});
    bytes_free(&reasons);
    platform->chosen = choice.files;
    device->figures.lacks_tma = choice.lacks_tma;
}

static enum presence cuda_open(struct device *device, const char *card, struct error *error) {
    enum presence presence = gpu_open(device, &nvidia, card, error);
    if (presence == DEVICE_READY) choose_compiler(device);
    return presence;
}

const struct driver cuda_driver = GPU_DRIVER(cuda);

/* The CUDA driver: what gpu.c needs to know of NVIDIA's. */
#include <stdio.h>

#include "device/compile/symbols.h"
#include "device/compile/toolchain.h"
#include "device/drivers/gpu.h"
#include "device/kernel/matrix_forms.h"

enum { ATTRIBUTE_MULTIPROCESSORS = 16, ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };
enum { FUNCTION_MAX_DYNAMIC_SHARED = 8, HOST_DEVICE_MAP = 2, ERROR_STUB_LIBRARY = 34 };

static struct {
    int (*error_name)(int code, const char **name);
    int (*retain_context)(void **context, int card);
    int (*set_context)(void *context);
    int (*set_attribute)(void *function, int which, int value);
} cuda;

static bool cuda_bind(struct gpu *gpu, struct error *error) {
    static const char *const names[] = {"cuGetErrorName", "cuDevicePrimaryCtxRetain",
                                        "cuCtxSetCurrent", "cuFuncSetAttribute"};
    return symbols_bind(gpu->library, names, &cuda, sizeof cuda, error);
}

static const char *cuda_error_name(int code) {
    const char *name = NULL;
    return cuda.error_name(code, &name) == 0 && name ? name : "an unknown error";
}

static bool cuda_describe(struct gpu *gpu, struct device *device, struct error *error) {
    static const struct matrix_form sm70[1], sm75[] = {FORMS_SM75(MATRIX_FORM_ROW){0}},
                                             sm80[] = {FORMS_SM80(MATRIX_FORM_ROW){0}},
                                             sm89[] = {FORMS_SM89(MATRIX_FORM_ROW){0}};
    int major, minor, multiprocessors;
    if (!GPU_CALL(gpu, error, attribute, &major, ATTRIBUTE_MAJOR, gpu->card) ||
        !GPU_CALL(gpu, error, attribute, &minor, ATTRIBUTE_MINOR, gpu->card) ||
        !GPU_CALL(gpu, error, attribute, &multiprocessors, ATTRIBUTE_MULTIPROCESSORS, gpu->card))
        return false;
    int version = major * 10 + minor;
    if (version < 70)
        return fail(error, UOPD_DEVICE, "the card is sm_%d, and the worker needs sm_70", version);
    snprintf(device->info.architecture, sizeof device->info.architecture, "sm_%d", version);
    device->info.wave_size = 32;
    device->workgroups = (uint32_t)multiprocessors;
    device->target.forms = version >= 89   ? sm89
                           : version >= 80 ? sm80
                           : version >= 75 ? sm75
                                           : sm70;
    device->target.staging_bytes = version == 90 ? HOPPER_STAGING_BYTES : 0;
    device->target.products_need_worker = true;
    return gpu_check(gpu, cuda.retain_context(&gpu->context, gpu->card), "cuDevicePrimaryCtxRetain",
                     error);
}

static int cuda_enter(struct gpu *gpu) {
    return cuda.set_context(gpu->context);
}

static int cuda_allow_local(void *function, unsigned bytes) {
    return cuda.set_attribute(function, FUNCTION_MAX_DYNAMIC_SHARED, (int)bytes);
}

#define CUDA_NAME(field, cuda, ...) #cuda,
static const struct vendor nvidia = {
    .libraries = (const char *const[]){"libcuda.so.1", NULL},
    .call_names = (const char *const[]){GPU_CALLS(CUDA_NAME)},
    .also_no_card = ERROR_STUB_LIBRARY,
    .host_flags = HOST_DEVICE_MAP,
    .bind = cuda_bind,
    .error_name = cuda_error_name,
    .describe = cuda_describe,
    .enter = cuda_enter,
    .allow_local = cuda_allow_local,
};

static enum presence cuda_open(struct device *device, const char *card, struct error *error) {
    return gpu_open(device, &nvidia, card, error);
}

const struct driver cuda_driver = GPU_DRIVER(cuda);

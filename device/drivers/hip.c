/* The HIP driver: what gpu.c needs to know of AMD's runtime. */
#include "device/drivers/hip.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "device/compile/symbols.h"
#include "device/compile/toolchain.h"
#include "device/drivers/gpu.h"
#include "device/kernel/matrix_forms.h"

#define HIP_FIELD(field, name, result, parameters) result(*field) parameters;
#define HIP_OWN_NAME(field, name, ...) #name,
static struct { HIP_CALLS(HIP_FIELD) } hip;

static const struct matrix_form rdna3[] = {FORMS_RDNA3(MATRIX_FORM_ROW){0}},
                                rdna4[] = {FORMS_RDNA4(MATRIX_FORM_ROW){0}},
                                cdna3[] = {FORMS_CDNA3(MATRIX_FORM_ROW){0}};

/* X(name, wave size, matrix forms). No other name may reach hiprtc, which crashes on one that it
 * does not know. */
#define ARCHITECTURES(X)                                                                           \
    X(gfx1100, 32, rdna3)                                                                          \
    X(gfx1101, 32, rdna3)                                                                          \
    X(gfx1102, 32, rdna3) X(gfx1200, 32, rdna4) X(gfx1201, 32, rdna4) X(gfx942, 64, cdna3)
#define ARCHITECTURE_ROW(name, ...) {#name, __VA_ARGS__},
#define ARCHITECTURE_NAME(name, ...) " " #name
static const struct architecture {
    const char *name;
    uint32_t wave_size;
    const struct matrix_form *forms;
} architectures[] = {ARCHITECTURES(ARCHITECTURE_ROW)};

static bool hip_bind(struct gpu *gpu, struct error *error) {
    static const char *const names[] = {HIP_CALLS(HIP_OWN_NAME)};
    return symbols_bind(gpu->library, names, &hip, sizeof hip, error);
}

static const char *hip_error_name(int code) {
    return hip.error_name(code);
}

static bool hip_describe(struct gpu *gpu, struct device *device, struct error *error) {
    struct hip_properties properties = {0};
    int multiprocessors, wave_size;
    if (!gpu_check(gpu, hip.properties(&properties, gpu->card), "hipGetDeviceProperties", error) ||
        !GPU_CALL(gpu, error, attribute, &wave_size, HIP_ATTRIBUTE_WAVE_SIZE, gpu->card) ||
        !GPU_CALL(gpu, error, attribute, &multiprocessors, HIP_ATTRIBUTE_MULTIPROCESSORS,
                  gpu->card))
        return false;
    /* Code compiled without the features that follow a colon loads whatever they are set to. */
    char *name = device->info.architecture;
    snprintf(name, sizeof device->info.architecture, "%.*s",
             (int)strcspn(properties.architecture, ":"), properties.architecture);
    const struct architecture *known = architectures, *end = known + COUNT_OF(architectures);
    while (known < end && strcmp(known->name, name) != 0) known++;
    if (known == end)
        return fail(error, UOPD_DEVICE,
                    "card %d is %s, an unknown target: the worker runs on" ARCHITECTURES(
                        ARCHITECTURE_NAME) "; choose another with --device hip:N or cpu",
                    gpu->card, name);
    if (known->wave_size != (uint32_t)wave_size)
        return fail(error, UOPD_DEVICE, "the runtime gives %s waves of %d, and the worker needs %u",
                    name, wave_size, known->wave_size);
    device->info.wave_size = known->wave_size;
    device->target.forms = known->forms;
    if (known->forms == cdna3) device->target.staging_bytes = GPU_LOCAL_BYTES;
    /* On gfx11 and gfx12 this counts pairs of compute units, and a workgroup spans a pair. */
    device->workgroups = (uint32_t)multiprocessors;
    return true;
}

static int hip_enter(struct gpu *gpu) {
    return hip.set_card(gpu->card);
}

#define HIP_NAME(field, cuda, hip, ...) #hip,
static const struct vendor amd = {
    .libraries =
        (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", NULL},
    .home_variable = ROCM_VARIABLE,
    .folders = ROCM_FOLDERS,
    .call_names = (const char *const[]){GPU_CALLS(HIP_NAME)},
    .also_no_card = HIP_INVALID_DEVICE, /* in ROCm 6.0 */
    .host_flags = HIP_HOST_MAPPED | HIP_HOST_COHERENT,
    .bind = hip_bind,
    .error_name = hip_error_name,
    .describe = hip_describe,
    .enter = hip_enter,
};

/* To a user who may not open the kernel's driver, the runtime says that there is no card. */
static enum presence hip_open(struct device *device, const char *card, struct error *error) {
    enum presence presence = gpu_open(device, &amd, card, error);
    if (presence != DEVICE_ABSENT) return presence;
    if (!((const struct gpu *)device->state)->library) {
        error_locate(error, "ROCm 6 or 7 is not installed");
    } else if (access("/dev/kfd", R_OK | W_OK) != 0 && errno == EACCES) {
        error_set(error, UOPD_DEVICE,
                  "this user may not open /dev/kfd: join the group render, or use --device cpu");
        return DEVICE_BROKEN;
    }
    return DEVICE_ABSENT;
}

const struct driver hip_driver = GPU_DRIVER(hip);

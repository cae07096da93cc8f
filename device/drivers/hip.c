/* The HIP driver: what gpu.c needs to know of AMD's runtime. */
#include "device/drivers/hip.h"

#include <stdio.h>
#include <string.h>

#include "device/compile/rocm.h"
#include "device/compile/toolchain.h"
#include "device/drivers/gpu.h"
#include "device/kernel/matrix_forms.h"

#define HIP_FIELD(field, name, result, parameters) result(*field) parameters;
#define HIP_OWN_NAME(field, name, ...) #name,
static struct { HIP_CALLS(HIP_FIELD) } hip;

static const struct matrix_form rdna3_forms[] = {FORMS_RDNA3(MATRIX_FORM_ROW){0}},
                                rdna4_forms[] = {FORMS_RDNA4(MATRIX_FORM_ROW){0}},
                                cdna_forms[] = {FORMS_CDNA3(MATRIX_FORM_ROW){0}};

/* On gfx11 and gfx12 a multiprocessor is a pair of compute units, and a workgroup spans it.
 *
 * No wait has been timed with uopd. On gfx942 each workgroup's writeback and invalidation queue at
 * its die's L2: the authors of a like kernel measured 13.2 us for that, and 3.5 without the queue,
 * which stands for gfx90a's single L2. For gfx11 and gfx12 the figure is a guess: twice NVIDIA's.
 */
static const struct family {
    const struct matrix_form *forms;
    uint32_t wave_size, vector_multiply_adds, matrix_multiply_adds, wait_ns;
    unsigned memory_transfers; /* in a cycle of the clock that the runtime reports */
    int counter_kilohertz;     /* the usual rate of the real-time counter */
} rdna3 = {rdna3_forms, 32, 128, 512, 2000, 16, 100000},
  rdna4 = {rdna4_forms, 32, 128, 1024, 2000, 16, 100000},
  cdna2 = {cdna_forms, 64, 64, 512, 3500, 2, 25000},
  cdna3 = {cdna_forms, 64, 64, 1024, 13200, 4, 100000};

#define RDNA3(X) X(gfx1100, rdna3) X(gfx1101, rdna3) X(gfx1102, rdna3) X(gfx1103, rdna3)
#define RDNA3_5(X) X(gfx1150, rdna3) X(gfx1151, rdna3) X(gfx1152, rdna3) X(gfx1153, rdna3)
#define RDNA4(X) X(gfx1200, rdna4) X(gfx1201, rdna4)
#define CDNA(X) X(gfx90a, cdna2) X(gfx942, cdna3) X(gfx950, cdna3)
#define ARCHITECTURES(X) RDNA3(X) RDNA3_5(X) RDNA4(X) CDNA(X)
#define ARCHITECTURE_ROW(name, family) {#name, &(family)},
#define ARCHITECTURE_NAME(name, family) " " #name
static const struct architecture {
    const char *name;
    const struct family *family;
} architectures[] = {ARCHITECTURES(ARCHITECTURE_ROW)};

static void hip_open_library(struct opening *opening) {
    rocm_open(opening, "libamdhip64");
}

static bool hip_bind(struct gpu *gpu, struct error *error) {
    static const char *const names[] = {HIP_CALLS(HIP_OWN_NAME)};
    return symbols_bind(gpu->library, names, &hip, sizeof hip, error);
}

static const char *hip_error_name(int code) {
    return hip.error_name(code);
}

static const struct family *family_of(const char *name) {
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (strcmp(architectures[i].name, name) == 0) return architectures[i].family;
    return NULL;
}

/* A Ryzen's graphics use the system's memory, whose kind only its clock tells: DDR5 moves data
 * twice in a quick cycle, and LPDDR5 eight times in a slow one. */
static unsigned memory_transfers(const struct attributes *card, const struct family *family) {
    enum { SLOWEST_DDR5_KILOHERTZ = 1600000 };
    if (!card->integrated || family != &rdna3) return family->memory_transfers;
    return card->memory_kilohertz >= SLOWEST_DDR5_KILOHERTZ ? 2 : 8;
}

static enum presence hip_describe(const struct gpu *gpu, struct device *device,
                                  struct error *error) {
    struct hip_properties properties = {0};
    if (!gpu_check(gpu, hip.properties(&properties, gpu->card), "hipGetDeviceProperties", error))
        return DEVICE_BROKEN;
    /* Code compiled without the features that follow a colon loads whatever they are set to. */
    char *name = device->info.architecture;
    snprintf(name, sizeof device->info.architecture, "%.*s",
             (int)strcspn(properties.architecture, ":"), properties.architecture);
    const struct family *family = family_of(name);
    if (!family) {
        error_set(error, UOPD_DEVICE,
                  "card %d is %s, an unknown target: the worker runs on" ARCHITECTURES(
                      ARCHITECTURE_NAME) "; choose another with --device hip:N",
                  gpu->card, name);
        return DEVICE_UNSUPPORTED;
    }
    if (family->wave_size != device->info.wave_size) {
        error_set(error, UOPD_DEVICE, "the runtime gives %s waves of %u, and the worker needs %u",
                  name, device->info.wave_size, family->wave_size);
        return DEVICE_UNSUPPORTED;
    }
    int rate; /* 0 if the runtime could not ask the kernel's driver */
    if (!GPU_CALL(gpu, error, attribute, &rate, HIP_WALL_CLOCK_RATE, gpu->card))
        return DEVICE_BROKEN;
    device->platform.counter_kilohertz = rate > 0 ? rate : family->counter_kilohertz;
    device->target.forms = family->forms;
    device->figures.memory_bytes_per_second =
        gpu_bandwidth(gpu, memory_transfers(&gpu->attributes, family));
    device->figures.wait_ns = family->wait_ns;
    device->figures.vector_multiply_adds = family->vector_multiply_adds;
    device->figures.matrix_multiply_adds = family->matrix_multiply_adds;
    return DEVICE_READY;
}

static int hip_enter(struct gpu *gpu) {
    return hip.set_card(gpu->card);
}

#define HIP_NAME(field, cuda, hip, ...) #hip,
#define HIP_NUMBER(field, cuda, hip, name) hip,
static const struct vendor amd = {
    .kernel_driver = &amdgpu_module,
    .not_installed = "ROCm 6 or 7 is not installed: cannot find libamdhip64; install it, or name "
                     "it in ROCM_PATH",
    .call_names = (const char *const[]){GPU_CALLS(HIP_NAME)},
    .attribute_numbers = {GPU_ATTRIBUTES(HIP_NUMBER)},
    .also_no_card = HIP_INVALID_DEVICE, /* in ROCm 6.0 */
    .host_flags = HIP_HOST_MAPPED | HIP_HOST_COHERENT,
    .open = hip_open_library,
    .bind = hip_bind,
    .error_name = hip_error_name,
    .describe = hip_describe,
    .enter = hip_enter,
};

static enum presence hip_open(struct device *device, const char *card, struct error *error) {
    return gpu_open(device, &amd, card, error);
}

const struct driver hip_driver = GPU_DRIVER(hip);

/* hiprtc. AMD's machine code has no supported way to be linked: a kernel's registers and stack are
 * settled over all that it calls. So an object here is source, and a link compiles a generation
 * whole. A program is first compiled alone, so that one which fails or takes too long fails alone.
 */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "device/compile/cache.h"
#include "device/compile/rocm.h"
#include "device/compile/rtc.h"
#include "device/compile/toolchain.h"
#include "protocol/base/files.h"

enum { MOST_REGISTERS = 256 }; /* for a thread of the worker */

static struct {
    struct rtc rtc;
    struct rtc_output code;
} hiprtc;

static char file[PATH_MAX], release[PATH_MAX + 64];

/* hiprtcVersion gives 9.0 in every release, so the library's own file names it. PyTorch's has the
 * same name in every release, but not the same size. */
static bool hip_open(struct bytes *identity, struct error *error) {
    static const char *const names[] = {RTC_NAMES("hiprtc"), "hiprtcGetCodeSize", "hiprtcGetCode"};
    struct opening opening = {0};
    rocm_open(&opening, "libhiprtc");
    if (!symbols_opened(
            &opening, "cannot find libhiprtc: install it, or name its ROCm in ROCM_PATH", error) ||
        !symbols_bind(opening.library, names, &hiprtc, sizeof hiprtc, error))
        return false;
    Dl_info place;
    struct stat status;
    char real[PATH_MAX];
    if (!dladdr(dlsym(opening.library, names[0]), &place) || !realpath(place.dli_fname, real) ||
        stat(real, &status) != 0)
        return fail(error, UOPD_DEVICE, "cannot tell which file hiprtc came from");
    snprintf(file, sizeof file, "%s", place.dli_fname);
    snprintf(release, sizeof release, "%s (%jd bytes)", real, (intmax_t)status.st_size);
    bytes_print(identity, "%s", release);
    return true;
}

/* hiprtc crashes on a target that it does not know. The comgr beside it, which does its compiling,
 * can be asked first. */
static bool knows_target(const char *architecture, struct error *error) {
    static const char *const files[] = {"libamd_comgr.so.3", "libamd_comgr.so.2",
                                        "libamd_comgr.so"};
    static const char *const names[] = {"amd_comgr_get_isa_count", "amd_comgr_get_isa_name"};
    struct {
        int (*count)(size_t *count);
        int (*name)(size_t index, const char **name);
    } comgr;
    struct opening opening = {0};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        char path[PATH_MAX + 32];
        snprintf(path, sizeof path, "%.*s%s", (int)(file_name(file) - file), file, files[i]);
        symbols_try(&opening, path);
    }
    if (!opening.library && opening.refusal.status == UOPD_OK) return true; /* it lies elsewhere */
    size_t count = 0;
    if (!symbols_opened(&opening, "", error) ||
        !symbols_bind(opening.library, names, &comgr, sizeof comgr, error))
        return false;
    comgr.count(&count);
    for (size_t i = 0; i < count; i++) {
        const char *name; /* as "amdgcn-amd-amdhsa--gfx942" */
        const char *last = comgr.name(i, &name) == 0 ? strrchr(name, '-') : NULL;
        if (last && strcmp(last + 1, architecture) == 0) return true;
    }
    return fail(error, UOPD_DEVICE,
                "%s is too old to compile for %s: name a later ROCm in ROCM_PATH", file,
                architecture);
}

static bool make_code(const char *architecture, const struct bytes *source, bool alone,
                      struct bytes *code, struct error *error) {
    char target[48];
    snprintf(target, sizeof target, "--offload-arch=%s", architecture);
    const char *options[] = {target,
                             "-O3",
                             "-std=c++17",
                             "-w",
                             "-ffp-contract=off",
                             "-fno-strict-aliasing",
                             "-fno-gpu-flush-denormals-to-zero",
                             "-mno-cumode", /* there a barrier would not wait for stores */
                             "-DALONE"};
    return knows_target(architecture, error) &&
           rtc_compile(&hiprtc.rtc, &hiprtc.code, source->data, options, COUNT_OF(options) - !alone,
                       code, error);
}

static bool hip_compile(const char *architecture, enum unit_kind kind, const struct bytes *source,
                        struct bytes *object, struct error *error) {
    if (kind == UNIT_NATIVE) return make_code(architecture, source, false, object, error);
    struct bytes trial = {0};
    bool ok = kind != UNIT_PROGRAM || make_code(architecture, source, true, &trial, error);
    bytes_free(&trial);
    if (ok) bytes_append(object, source->data, source->size);
    return ok;
}

/* The first object is the worker's. Include guards empty the others' copies of the headers, and a
 * namespace keeps all but their exported names apart. */
static void join(const struct cursor *objects, size_t count, struct bytes *source) {
    for (size_t i = 0; i < count; i++) {
        if (i) bytes_print(source, "namespace unit_%zu {\n", i);
        bytes_append(source, objects[i].data, objects[i].size);
        if (i) bytes_print(source, "\n}\n#undef THREADS\n#undef GROUPS\n");
    }
}

/* Only a launch would notice too many registers, and that loses the device. The count is in the
 * code object's note, in MessagePack, where more than 255 is 0xcd and then two bytes. */
static bool check_registers(const struct bytes *image, struct error *error) {
    static const char key[] = ".vgpr_count\xcd";
    const uint8_t *end = (const uint8_t *)image->data + image->size;
    const uint8_t *found = memmem(image->data, image->size, key, strlen(key));
    if (!found || (found += strlen(key)) + 2 > end) return true;
    unsigned count = found[0] << 8 | found[1];
    return count <= MOST_REGISTERS ||
           fail(error, UOPD_LIMIT, "the generation needs %u registers, and a thread has %d", count,
                MOST_REGISTERS);
}

/* Links are slow enough here to be worth caching, the first of every daemon above all. */
static bool hip_link(const char *architecture, const struct cursor *objects, size_t count,
                     struct bytes *image, struct error *error) {
    struct bytes source = {0};
    bytes_print(&source, "// %s %016lx\n", architecture, hash_bytes(release, sizeof release));
    join(objects, count, &source);
    bool ok = !source.failed || fail_memory(error);
    if (ok && !cache_get(&source, image)) {
        ok = make_code(architecture, &source, false, image, error) && check_registers(image, error);
        if (ok) cache_put(&source, image);
    }
    bytes_free(&source);
    return ok && (!image->failed || fail_memory(error));
}

const struct toolchain hip_toolchain = {.driver = "hip",
                                        .target_header = embedded_target_hip,
                                        .open = hip_open,
                                        .compile = hip_compile,
                                        .link = hip_link,
                                        .links_slowly = true};

/* NVRTC compiles each program alone, to relocatable machine code. A generation then takes only a
 * link, by nvJitLink, which compiles nothing again. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "device/compile/cuda_choice.h"
#include "device/compile/rtc.h"
#include "device/compile/symbols.h"
#include "device/compile/toolchain.h"
#include "protocol/base/files.h"

enum { INPUT_CUBIN = 1 };

static struct {
    struct rtc rtc;
    struct rtc_output cubin;
} nvrtc;

static struct {
    int (*create)(void **linker, unsigned option_count, const char *const *options);
    int (*add)(void *linker, int kind, const void *data, size_t size, const char *name);
    int (*complete)(void *linker);
    int (*destroy)(void **linker);
    struct rtc_output cubin, log;
} jit;

static struct cuda_choice choice;

/* From 12.9 on NVRTC has a cache of its own, for which it starts the driver in every process. */
static bool has_cache;

static bool choose(const struct platform *platform, struct bytes *reasons, struct error *error) {
    choice.files = platform->chosen;
    return (access(choice.files.compiler, R_OK) == 0 && access(choice.files.linker, R_OK) == 0) ||
           cuda_choose(platform, &choice, reasons, error);
}

static void *open_file(const char *path, struct error *error) {
    struct opening opening = {0};
    symbols_try(&opening, path);
    if (!symbols_opened(&opening, "it is gone", error)) error_locate(error, "%s", path);
    return opening.library;
}

/* NVRTC opens this by its name alone, and not every build looks in its own folder. */
static void open_builtins(int major, int minor) {
    const char *beside = choice.files.compiler;
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d", (int)(file_name(beside) - beside),
             beside, major, minor);
    open_file(path, &(struct error){0});
}

static bool cuda_open(struct bytes *identity, struct error *error) {
    static const char *const names[] = {RTC_NAMES("nvrtc"), "nvrtcGetCUBINSize", "nvrtcGetCUBIN"};
    struct bytes reasons = {0};
    bool chosen = *choice.files.compiler || choose(&(struct platform){0}, &reasons, error);
    bytes_free(&reasons);
    void *library = chosen ? open_file(choice.files.compiler, error) : NULL;
    if (!library || !symbols_bind(library, names, &nvrtc, sizeof nvrtc, error)) return false;
    int major = 0, minor = 0;
    nvrtc.rtc.version(&major, &minor);
    open_builtins(major, minor);
    has_cache = major * 100 + minor >= 1209;
    bytes_print(identity, "nvrtc %d.%d", major, minor);
    return true;
}

/* Hopper's wgmma is only in sm_90a. */
static void name_target(char option[static 48], const char *architecture) {
    snprintf(option, 48, "-arch=%s%s", architecture, strcmp(architecture, "sm_90") == 0 ? "a" : "");
}

static bool cuda_compile(const char *architecture, enum unit_kind kind, const struct bytes *source,
                         struct bytes *object, struct error *error) {
    char target[48];
    name_target(target, architecture);
    const char *options[8] = {target, "-std=c++17", "-fmad=false", "-w", "-minimal"};
    size_t count = 5;
    if (has_cache) options[count++] = "--no-cache";
    if (kind != UNIT_NATIVE) { /* the worker's 512 threads share 65,536 registers */
        options[count++] = "-rdc=true";
        options[count++] = "-maxrregcount=128";
    }
    return rtc_compile(&nvrtc.rtc, &nvrtc.cubin, source->data, options, count, object, error);
}

static bool open_linker(struct error *error) {
    static const char *const names[] = {"nvJitLinkCreate",
                                        "nvJitLinkAddData",
                                        "nvJitLinkComplete",
                                        "nvJitLinkDestroy",
                                        "nvJitLinkGetLinkedCubinSize",
                                        "nvJitLinkGetLinkedCubin",
                                        "nvJitLinkGetErrorLogSize",
                                        "nvJitLinkGetErrorLog"};
    void *library = open_file(choice.files.linker, error);
    return library && symbols_bind(library, names, &jit, sizeof jit, error);
}

static bool cuda_link(const char *architecture, const struct cursor *objects, size_t count,
                      struct bytes *image, struct error *error) {
    if (!jit.log.get && !open_linker(error)) return false;
    char target[48];
    name_target(target, architecture);
    void *linker = NULL;
    int code = jit.create(&linker, 1, (const char *const[]){target});
    for (size_t i = 0; i < count && !code; i++)
        code = jit.add(linker, INPUT_CUBIN, objects[i].data, objects[i].size, "uopd");
    if (!code) code = jit.complete(linker);
    bool ok =
        (!code && rtc_fetch(&jit.cubin, linker, image)) || rtc_fail(&jit.log, linker, code, error);
    if (linker) jit.destroy(&linker);
    return ok;
}

const struct toolchain cuda_toolchain = {.driver = "cuda",
                                         .target_header = embedded_target_cuda,
                                         .choose = choose,
                                         .open = cuda_open,
                                         .compile = cuda_compile,
                                         .link = cuda_link};

/* A stand-in for hiprtc that compiles with $CLANG, to try the worker with another release of LLVM.
 * hiprtc's own header and the device libraries come from $ROCM. It holds one program at a time. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FAILED = 6 };
static const char *const files[] = {"source", "header", "log", "code"};
static char folder[32];

/* ROCm 6's header uses what is deprecated, and a macro that LLVM has since dropped. */
static const char prelude[] = "#pragma clang system_header\n#define __HIPCC_RTC__\n"
                              "#define __AMDGCN_WAVEFRONT_SIZE 64\n";

static const char *path_of(const char *name) {
    static char path[64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static int add(const char *name, const char *data, size_t size) {
    FILE *file = fopen(path_of(name), "ae");
    if (!file) return FAILED;
    size_t written = fwrite(data, 1, size, file);
    return fclose(file) == 0 && written == size ? 0 : FAILED;
}

static int measure(const char *name, size_t *size) {
    struct stat status;
    if (stat(path_of(name), &status) != 0) return FAILED;
    return *size = (size_t)status.st_size, 0;
}

static int get(const char *name, char *data) {
    size_t size;
    FILE *file = measure(name, &size) == 0 ? fopen(path_of(name), "re") : NULL;
    if (!file) return FAILED;
    size_t read = fread(data, 1, size, file);
    return fclose(file) == 0 && read == size ? 0 : FAILED;
}

int hiprtcVersion(int *major, int *minor) {
    return *major = 9, *minor = 0, 0;
}

int hiprtcCreateProgram(void **program, const char *source) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lib/libhiprtc-builtins.so", getenv("ROCM"));
    void *builtins = dlopen(path, RTLD_NOW);
    snprintf(folder, sizeof folder, "/tmp/uopd-test-XXXXXX");
    if (!builtins || !(*program = mkdtemp(folder))) return FAILED;
    const char *header = dlsym(builtins, "__hipRTC_header");
    const unsigned *size = dlsym(builtins, "__hipRTC_header_size");
    return add("header", prelude, strlen(prelude)) | add("header", header, *size) |
           add("source", source, strlen(source));
}

/* What is deprecated is an error here, so that it is seen before a release removes it. */
int hiprtcCompileProgram(void *program, int count, const char *const *options) {
    char bitcode[PATH_MAX];
    snprintf(bitcode, sizeof bitcode, "--hip-device-lib-path=%s/lib/amdgcn/bitcode",
             getenv("ROCM"));
    const char *command[64] = {getenv("CLANG"),
                               "-xhip",
                               "source",
                               "-ocode",
                               "--offload-device-only",
                               "--no-gpu-bundle-output",
                               bitcode,
                               "-nogpuinc",
                               "-include",
                               "header",
                               "-Werror=deprecated",
                               "-Werror=hip-deprecated-builtins"};
    const char **end = command;
    while (*end) end++;
    for (int i = 0; i < count; i++)
        if (strcmp(options[i], "-w") != 0) *end++ = options[i];
    pid_t child = fork();
    if (child == 0) {
        if (command[0] && chdir(program) == 0 && freopen("log", "w", stderr))
            execv(command[0], (char *const *)command);
        _exit(1);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0 ? 0 : FAILED;
}

int hiprtcDestroyProgram(void) {
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) unlink(path_of(files[i]));
    return rmdir(folder) == 0 ? 0 : FAILED;
}

int hiprtcGetProgramLogSize(void *program, size_t *size) {
    return (void)program, measure("log", size);
}

int hiprtcGetProgramLog(void *program, char *log) {
    return (void)program, get("log", log);
}

int hiprtcGetCodeSize(void *program, size_t *size) {
    return (void)program, measure("code", size);
}

int hiprtcGetCode(void *program, char *code) {
    return (void)program, get("code", code);
}

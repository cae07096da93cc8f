/* The system's C compiler makes each program a shared library: $UOPD_COMPILER, else clang, else cc.
 */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/compile/io.h"
#include "device/compile/toolchain.h"
#include "protocol/base/files.h"

enum { MAX_OUTPUT = 1 << 29 };

static const char *compiler;

/* Files are held in memory, and named to the compiler by descriptor. */
struct memory_file {
    int descriptor;
    char path[48];
};

static struct memory_file create_file(void) {
    struct memory_file file = {memfd_create("uopd-compile", MFD_CLOEXEC), ""};
    snprintf(file.path, sizeof file.path, "/proc/%d/fd/%d", getpid(), file.descriptor);
    return file;
}

/* Runs a command to its end, and appends what it printed to `printed`. */
static bool run(const char *const *command, struct bytes *printed, struct error *error) {
    struct memory_file log = create_file();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, log.descriptor, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log.descriptor, STDERR_FILENO);
    pid_t child;
    int status = -1,
        failure = posix_spawnp(&child, command[0], &actions, NULL, (char *const *)command, environ);
    posix_spawn_file_actions_destroy(&actions);
    while (!failure && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    bool ok = failure
                  ? fail(error, UOPD_DEVICE,
                         "cannot run %s: %s; install clang, or name a compiler in UOPD_COMPILER",
                         command[0], strerror(failure))
                  : file_read(log.path, MAX_OUTPUT, printed, error);
    close(log.descriptor);
    if (!ok || status == 0) return ok;
    return fail(error, UOPD_DEVICE, "%s failed with %s %d: %s", command[0],
                WIFEXITED(status) ? "code" : "signal",
                WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status),
                printed->data ? printed->data : "");
}

/* Code is made for this very processor, and a cache may be shared between machines. */
static void describe_processor(struct bytes *identity) {
    FILE *file = fopen("/proc/cpuinfo", "re");
    char line[4096];
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "flags", 5) == 0 || strncmp(line, "Features", 8) == 0) {
            bytes_print(identity, "%s", line);
            break;
        }
    if (file) fclose(file);
}

static bool cpu_open(struct bytes *identity, struct error *error) {
    const char *chosen = getenv("UOPD_COMPILER");
    describe_processor(identity);
    compiler = chosen && *chosen ? chosen : "clang";
    bytes_print(identity, "%s\n", compiler);
    if (run((const char *const[]){compiler, "--version", NULL}, identity, error)) return true;
    if (compiler == chosen) return false;
    compiler = "cc";
    return run((const char *const[]){compiler, "--version", NULL}, identity, error);
}

static bool cpu_compile(const char *architecture, enum unit_kind kind, const struct bytes *source,
                        struct bytes *object, struct error *error) {
    (void)architecture, (void)kind;
    struct memory_file input = create_file(), output = create_file();
    const char *const command[] = {
        compiler,
        "-O2",
#ifdef __aarch64__
        "-mcpu=native", /* clang has no -march=native here before version 15 */
#else
        "-march=native",
#endif
#ifdef __x86_64__
        "-mno-sse4a", /* it has no AVX encoding, and mixing the two stalls */
#endif
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fno-stack-protector",
        "-w",
        "-fPIC",
        "-shared",
        "-nostdlib",
        "-Wl,-z,noseparate-code,-z,norelro", /* which would only pad it with pages */
        "-pipe",
        "-x",
        "c",
        input.path,
        "-o",
        output.path,
        NULL};
    struct bytes printed = {0};
    bool ok = (write_fully(input.descriptor, source->data, source->size) ||
               fail(error, UOPD_DEVICE, "cannot hold the source: %s", strerror(errno))) &&
              run(command, &printed, error) && file_read(output.path, MAX_OUTPUT, object, error);
    /* Whatever is returned here will be cached. */
    if (ok && (object->size < SELFMAG || memcmp(object->data, ELFMAG, SELFMAG) != 0))
        ok = fail(error, UOPD_DEVICE, "%s succeeded, but made no library", compiler);
    bytes_free(&printed);
    close(input.descriptor);
    close(output.descriptor);
    return ok;
}

const struct toolchain cpu_toolchain = {.driver = "cpu",
                                        .target_header = embedded_target_cpu,
                                        .open = cpu_open,
                                        .compile = cpu_compile};

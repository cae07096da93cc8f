/* Both ends of the conversation with a compiler. A request and its answer are each a struct, and
 * then a message (io.h). */
#include "device/compile/compiler.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/compile/cache.h"
#include "device/compile/io.h"
#include "protocol/base/clock.h"

struct request {
    struct platform platform;
    enum unit_kind kind;
};

struct answer {
    struct error error;
    bool cached;
};

static bool start_child(struct compiler *compiler, struct error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail(error, UOPD_DEVICE, "cannot start a compiler: %s", strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawnattr_t attributes; /* a group of its own, so that its children end with it */
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t child;
    int failure = posix_spawn(&child, "/proc/self/exe", &actions, &attributes,
                              (char *const[]){"uopd", "compile", NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (failure) {
        close(ends[0]);
        return fail(error, UOPD_DEVICE, "cannot start a compiler: %s", strerror(failure));
    }
    compiler->socket = ends[0];
    compiler->child = child;
    return true;
}

void compiler_interrupt(const struct compiler *compiler) {
    pid_t child = compiler->child;
    if (child) kill(-child, SIGKILL);
}

void compiler_stop(struct compiler *compiler) {
    compiler_interrupt(compiler);
    pid_t child = atomic_exchange(&compiler->child, 0);
    if (!child) return;
    close(compiler->socket);
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}

bool compiler_run(struct compiler *compiler, const struct platform *platform, struct unit *unit,
                  uint64_t seconds, struct error *error) {
    if (unit->input.failed) return fail_memory(error);
    if (compiler->child && send(compiler->socket, "", 0, MSG_NOSIGNAL) < 0)
        compiler_stop(compiler); /* it died while idle, which is not this unit's doing */
    if (!compiler->child && !start_child(compiler, error)) return false;
    struct request request = {*platform, unit->kind};
    struct answer answer;
    uint64_t deadline = seconds ? clock_ns() + seconds * SECOND : 0;
    if (write_fully(compiler->socket, &request, sizeof request) &&
        write_message(compiler->socket, unit->input.data, unit->input.size) &&
        read_fully(compiler->socket, &answer, sizeof answer, deadline) &&
        read_message(compiler->socket, &unit->output, deadline)) {
        unit->cached = answer.cached;
        if (answer.error.status != UOPD_OK) *error = answer.error;
        return answer.error.status == UOPD_OK;
    }
    int cause = errno;
    compiler_stop(compiler);
    if (cause == ETIMEDOUT)
        return fail(error, UOPD_LIMIT, "compiling took more than the limit of %lu s", seconds);
    return cause == ENOMEM ? fail_memory(error) : fail(error, UOPD_DEVICE, "the compiler crashed");
}

static bool link_unit(const struct toolchain *toolchain, const struct request *request,
                      struct unit *unit, struct error *error) {
    struct bytes objects = {0};
    struct cursor input = {unit->input.data, unit->input.size};
    for (uint64_t size; cursor_read(&input, &size, sizeof size);) {
        struct cursor object = {cursor_take(&input, ROUND_UP(size, 8), 1), size};
        bytes_append(&objects, &object, sizeof object);
    }
    bool ok = objects.failed
                  ? fail_memory(error)
                  : toolchain->link(request->platform.architecture, (struct cursor *)objects.data,
                                    objects.size / sizeof(struct cursor), &unit->output, error);
    bytes_free(&objects);
    return ok;
}

static bool compile_unit(const struct toolchain *toolchain, const struct request *request,
                         const struct bytes *identity, struct unit *unit, struct error *error) {
    struct bytes source = {0}, key = {0};
    if (request->platform.counter_kilohertz)
        bytes_print(&source, "#define COUNTER_KILOHERTZ %d\n", request->platform.counter_kilohertz);
    bytes_print(&source, "%s%s%s%s", unit->kind == UNIT_NATIVE ? "#define NATIVE\n" : "",
                embedded_base, toolchain->target_header, embedded_block);
    bytes_print(&key, "%s %s %d %016lx\n", identity->data, request->platform.architecture,
                unit->kind, hash_bytes(source.data, source.size));
    bytes_append(&source, unit->input.data, unit->input.size);
    bytes_append(&key, unit->input.data, unit->input.size);
    bool ok = !(source.failed || key.failed) || fail_memory(error);
    unit->cached = ok && cache_get(&key, &unit->output);
    if (ok && !unit->cached) {
        ok = toolchain->compile(request->platform.architecture, unit->kind, &source, &unit->output,
                                error);
        if (ok) cache_put(&key, &unit->output);
    }
    bytes_free(&source);
    bytes_free(&key);
    return ok && (!unit->output.failed || fail_memory(error));
}

/* A daemon may outlive the folder that it was started in, and its starter's temporary one.
 * Compilers fail without either. */
static void leave_starters_folders(void) {
    static const char *const variables[] = {"TMPDIR", "TMP", "TEMP", "TEMPDIR"};
    for (size_t i = 0; i < COUNT_OF(variables) && access(P_tmpdir, W_OK) == 0; i++)
        unsetenv(variables[i]);
    char *folder = getcwd(NULL, 0);
    if (!folder && chdir("/") != 0) perror("/");
    free(folder);
}

static bool open_toolchain(const struct toolchain *toolchain, const struct platform *platform,
                           struct bytes *identity, struct error *error) {
    struct bytes reasons = {0};
    bool chosen = !toolchain->choose || toolchain->choose(platform, &reasons, error);
    bytes_free(&reasons);
    bytes_free(identity);
    return chosen && toolchain->open(identity, error);
}

static const struct toolchain *toolchain_for(const struct platform *platform) {
    static const struct toolchain *const all[] = {&cpu_toolchain, &cuda_toolchain, &hip_toolchain};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (strncmp(all[i]->driver, platform->driver, sizeof platform->driver) == 0) return all[i];
    return NULL;
}

int compiler_serve(int socket) {
    struct bytes identity = {0};
    struct request request;
    for (bool opened = false, serving = true; serving;) {
        struct unit unit = {0};
        struct answer answer = {0};
        serving =
            read_fully(socket, &request, sizeof request, 0) && read_message(socket, &unit.input, 0);
        const struct toolchain *toolchain = serving ? toolchain_for(&request.platform) : NULL;
        if (toolchain) {
            unit.kind = request.kind;
            leave_starters_folders();
            opened =
                opened || open_toolchain(toolchain, &request.platform, &identity, &answer.error);
            if (opened &&
                (unit.kind == UNIT_LINK
                     ? link_unit(toolchain, &request, &unit, &answer.error)
                     : compile_unit(toolchain, &request, &identity, &unit, &answer.error)))
                answer.error.status = UOPD_OK;
            answer.cached = unit.cached;
        }
        serving = toolchain && write_fully(socket, &answer, sizeof answer) &&
                  write_message(socket, unit.output.data, unit.output.size);
        unit_free(&unit);
    }
    bytes_free(&identity);
    return 0;
}

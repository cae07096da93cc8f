/* Preloaded into the daemon, this fails the server's $FAILING_CALL-th request for a resource, and
 * at its exit reports the memory that it has not given back.
 *
 * Only calls from the daemon's own code and jansson's count: libuv aborts when memory runs out. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
void __libc_free(void *memory);

static bool in_server;
static atomic_long countdown;
static void *_Atomic held[4096];

static void enter_server(void) {
    in_server = true;
}

static void spare_later_servers(void) {
    countdown = 0;
}

__attribute__((constructor)) static void start(void) {
    countdown = strtol(getenv("FAILING_CALL"), NULL, 10);
    unsetenv("LD_PRELOAD");
    pthread_atfork(NULL, spare_later_servers, enter_server);
}

static bool is_counted(const void *caller) {
    Dl_info place;
    return in_server && dladdr(caller, &place) &&
           (!strstr(place.dli_fname, ".so") || strstr(place.dli_fname, "jansson"));
}

static bool is_to_fail(const void *caller, const char *function) {
    if (!is_counted(caller) || --countdown != 0) return false;
    fprintf(stderr, "failing %s\n", function);
    errno = ENOMEM;
    return true;
}

static bool replace(void *old, void *new) {
    for (size_t i = 0; old != new &&i < sizeof held / sizeof *held; i++)
        if (held[i] == old && atomic_compare_exchange_strong(&held[i], &(void *){old}, new))
            return true;
    return false;
}

static void *hold(const void *caller, void *memory) {
    if (memory && memory != MAP_FAILED && is_counted(caller) && !replace(NULL, memory)) abort();
    return memory;
}

__attribute__((destructor)) static void finish(void) {
    int count = 0;
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) count += held[i] != NULL;
    if (in_server) fprintf(stderr, "%d left over\n", count);
}

#define FAILS() is_to_fail(__builtin_return_address(0), __func__)
#define HOLD(memory) hold(__builtin_return_address(0), memory)
#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

void *malloc(size_t size) {
    return FAILS() ? NULL : HOLD(__libc_malloc(size));
}

void *calloc(size_t count, size_t size) {
    return FAILS() ? NULL : HOLD(__libc_calloc(count, size));
}

void *realloc(void *memory, size_t size) {
    if (FAILS()) return NULL;
    replace(memory, NULL);
    return HOLD(__libc_realloc(memory, size));
}

void free(void *memory) {
    replace(memory, NULL);
    __libc_free(memory);
}

void *mmap(void *place, size_t size, int access, int flags, int descriptor, off_t offset) {
    return FAILS() ? MAP_FAILED : HOLD(REAL(mmap)(place, size, access, flags, descriptor, offset));
}

int munmap(void *memory, size_t size) {
    replace(memory, NULL);
    return REAL(munmap)(memory, size);
}

int memfd_create(const char *name, unsigned flags) {
    return FAILS() ? -1 : REAL(memfd_create)(name, flags);
}

int socketpair(int domain, int type, int protocol, int ends[2]) {
    return FAILS() ? -1 : REAL(socketpair)(domain, type, protocol, ends);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
    return FAILS() ? EAGAIN : REAL(pthread_create)(thread, attributes, run, argument);
}

int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const arguments[],
                char *const environment[]) {
    return FAILS() ? EAGAIN
                   : REAL(posix_spawn)(child, path, actions, attributes, arguments, environment);
}

/* The stand-in's calls. gpu_calls.h and hip.h give their prototypes, which declarations.cpp
 * compares with AMD's. */
#include "tests/hip/stand_in.h"

#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/drivers/gpu_calls.h"
#include "device/drivers/hip.h"
#include "protocol/base/bytes.h"

#define DECLARE_SHARED(field, cuda, hip, parameters) int hip parameters;
#define DECLARE_OWN(field, name, result, parameters) result name parameters;
#pragma GCC visibility push(default)
GPU_CALLS(DECLARE_SHARED)
HIP_CALLS(DECLARE_OWN)
#pragma GCC visibility pop

#define ATTRIBUTE_NUMBER(field, cuda, hip, name) ATTRIBUTE_##field = (hip),
enum { GPU_ATTRIBUTES(ATTRIBUTE_NUMBER) };
enum { NO_BINARY = 209, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, ABORT = -1 };
enum { LOCAL_LIMIT = 63 << 10 }; /* of 64 KiB; tests hold what a kernel declares to the rest */
enum { CARDS = 2, MULTIPROCESSORS = 4, MAX_RESOURCES = 4096 };
enum { PAGE = 4096, DIRTY_BYTES = 16 << 20 };

enum kind { FREE, DEVICE_MEMORY, HOST_MEMORY, STREAM, MODULE };
static struct resource {
    enum kind kind;
    void *handle;
    size_t size;
    char *image, path[64], function[16]; /* a module's */
} resources[MAX_RESOURCES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int arena = -1, folder = -1, chosen_card;
static _Thread_local int current_card;
static size_t arena_used;

/* A kernel counts as running until a query has seen it end: only then can the caller know. */
static struct job job;
static pthread_t runner;
static bool running;
static atomic_bool ended, faulted;

#define REQUIRE(condition, ...)                                                                    \
    if (!(condition)) fprintf(stderr, "stand-in: " __VA_ARGS__), fputc('\n', stderr), _exit(99)

/* The list's last name stands for the cards that it leaves out. */
static const char *target_of(int card) {
    static char name[32];
    const char *list = getenv("STAND_IN_TARGET");
    for (; card && strchr(list, ','); card--) list = strchr(list, ',') + 1;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(list, ","), list);
    return name;
}

static int counter_kilohertz(int card) {
    const char *rate = getenv("STAND_IN_COUNTER");
    if (rate) return (int)strtol(rate, NULL, 10);
    return strcmp(target_of(card), "gfx90a") == 0 ? 25000 : 100000;
}

static FILE *open_file(const char *name, int flags, const char *mode) {
    if (folder < 0) folder = open(getenv("STAND_IN_FOLDER"), O_DIRECTORY | O_CLOEXEC);
    int descriptor = openat(folder, name, flags | O_CLOEXEC, 0600);
    return descriptor < 0 ? NULL : fdopen(descriptor, mode);
}

/* Notes the call, and returns the code that it was asked to fail with, or 0. */
static int injected_failure(const char *call) {
    static int matches;
    FILE *file = open_file("calls", O_WRONLY | O_CREAT | O_APPEND, "a");
    REQUIRE(file, "cannot write in $STAND_IN_FOLDER");
    fprintf(file, "%s\n", call);
    fclose(file);
    char name[64];
    int nth, code;
    if (!(file = open_file("fail", O_RDONLY, "r"))) return 0;
    bool named = fscanf(file, "%63s %d %d", name, &nth, &code) == 3 && strcmp(name, call) == 0;
    fclose(file);
    if (!named || ++matches < nth) return 0;
    matches = 0;
    unlinkat(folder, "fail", 0);
    if (code == ABORT) abort();
    return code;
}

static void unlock(const int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

/* Each call holds the lock to its end. What fails to be released counts as released. */
#define ENTER_RELEASE()                                                                            \
    pthread_mutex_lock(&lock);                                                                     \
    __attribute__((cleanup(unlock))) const int failure = injected_failure(__func__)
#define ENTER()                                                                                    \
    ENTER_RELEASE();                                                                               \
    if (failure) return failure
#define ON_CARD()                                                                                  \
    REQUIRE(current_card == chosen_card, "%s: the thread is on another card", __func__)
#define PARKED() REQUIRE(!running, "%s would wait for the running kernel", __func__)

static struct resource *find(enum kind kind, const void *handle) {
    for (struct resource *each = resources; each < resources + MAX_RESOURCES; each++)
        if (each->kind == kind && each->handle == handle) return each;
    REQUIRE(false, "there is no resource of kind %d at %p", kind, handle);
}

static struct resource *add(enum kind kind, void *handle, size_t size) {
    struct resource *resource = find(FREE, NULL);
    *resource = (struct resource){.kind = kind, .handle = handle ? handle : resource, .size = size};
    return resource;
}

__attribute__((destructor)) static void check_for_leaks(void) {
    for (const struct resource *each = resources; each < resources + MAX_RESOURCES; each++)
        REQUIRE(each->kind == FREE, "a resource of kind %d was never released", each->kind);
}

/* ---- Cards ---- */

int hipInit(unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, "hipInit takes no flags");
    return *target_of(0) ? 0 : GPU_NO_DEVICE;
}

int hipRuntimeGetVersion(int *version) {
    ENTER();
    *version = 60342134;
    return 0;
}

int hipGetDeviceCount(int *count) {
    ENTER();
    *count = CARDS;
    return 0;
}

int hipSetDevice(int card) {
    ENTER();
    REQUIRE(card >= 0 && card < CARDS, "there is no card %d", card);
    current_card = chosen_card = card;
    return 0;
}

int hipDeviceGetName(char *name, int size, int card) {
    ENTER();
    snprintf(name, (size_t)size, "stand-in %d", card);
    return 0;
}

int hipDeviceGetAttribute(int *value, int which, int card) {
    ENTER();
    const char *target = target_of(card);
    bool integrated = strstr("gfx1036 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153", target) != NULL;
    /* The clocks, the bus and the cache are an RX 7900 XTX's. */
    switch (which) {
    case ATTRIBUTE_multiprocessors: *value = MULTIPROCESSORS; break;
    case ATTRIBUTE_wave_size: *value = strncmp(target, "gfx9", 4) == 0 ? 64 : 32; break;
    case ATTRIBUTE_integrated: *value = integrated; break;
    case ATTRIBUTE_kilohertz: *value = 2500000; break;
    case ATTRIBUTE_memory_kilohertz: *value = 1250000; break;
    case ATTRIBUTE_memory_bits: *value = 384; break;
    case ATTRIBUTE_cache_bytes: *value = 6 << 20; break;
    case ATTRIBUTE_local_bytes: *value = 64 << 10; break;
    case HIP_WALL_CLOCK_RATE: *value = counter_kilohertz(card); break;
    default: REQUIRE(false, "card %d has no attribute %d", card, which);
    }
    return 0;
}

int hipGetDevicePropertiesR0600(struct hip_properties *out, int card) {
    ENTER();
    memset(out, 0xff, sizeof *out);
    snprintf(out->architecture, sizeof out->architecture, "%s%s", target_of(card),
             strncmp(target_of(card), "gfx9", 4) == 0 ? ":sramecc+:xnack-" : "");
    return 0;
}

const char *hipGetErrorName(int code) {
    switch (code) {
    case GPU_OUT_OF_MEMORY: return "hipErrorOutOfMemory";
    case NO_BINARY: return "hipErrorNoBinaryForGpu";
    case ILLEGAL_ADDRESS: return "hipErrorIllegalAddress";
    default: return "hipErrorUnknown";
    }
}

/* ---- Memory ---- */

int hipMemGetInfo(size_t *available, size_t *total) {
    ENTER();
    ON_CARD();
    *available = ARENA_BYTES - arena_used, *total = ARENA_BYTES;
    if (strcmp(target_of(chosen_card), "gfx1151") == 0) *total /= 2; /* as its users report */
    return 0;
}

/* New memory does not hold zeros, and no address is used twice. */
static int allocate(enum kind kind, size_t size, void **memory) {
    if (arena < 0) {
        arena = memfd_create("stand-in", MFD_CLOEXEC);
        REQUIRE(ftruncate(arena, ARENA_BYTES) == 0 &&
                    mmap((void *)ARENA_ADDRESS, ARENA_BYTES, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED_NOREPLACE, arena, 0) != MAP_FAILED,
                "cannot map the arena");
    }
    if (size > ARENA_BYTES - arena_used) return GPU_OUT_OF_MEMORY;
    *memory = add(kind, (char *)ARENA_ADDRESS + arena_used, size)->handle;
    memset(*memory, 0xa5, MIN(size, DIRTY_BYTES));
    arena_used += ROUND_UP(size, PAGE);
    return 0;
}

static void release(enum kind kind, void *memory) {
    struct resource *resource = find(kind, memory);
    madvise(memory, ROUND_UP(resource->size, PAGE), MADV_REMOVE);
    mprotect(memory, resource->size, PROT_NONE);
    *resource = (struct resource){0};
}

int hipMalloc(uint64_t *address, size_t size) {
    ENTER();
    ON_CARD();
    return allocate(DEVICE_MEMORY, size, (void **)address);
}

int hipHostMalloc(void **host, size_t size, unsigned flags) {
    ENTER();
    ON_CARD();
    REQUIRE(flags & HIP_HOST_COHERENT, "a running kernel sees only coherent host memory change");
    return allocate(HOST_MEMORY, size, host);
}

int hipHostGetDevicePointer(uint64_t *address, void *host, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, "hipHostGetDevicePointer takes no flags");
    *address = (uint64_t)find(HOST_MEMORY, host)->handle;
    return 0;
}

int hipFree(uint64_t address) {
    ENTER_RELEASE();
    PARKED();
    release(DEVICE_MEMORY, (void *)address);
    return failure;
}

int hipHostFree(void *host) {
    ENTER_RELEASE();
    PARKED();
    release(HOST_MEMORY, host);
    return failure;
}

int hipMemsetD8Async(uint64_t address, unsigned char value, size_t size, void *stream) {
    ENTER();
    PARKED();
    find(STREAM, stream);
    REQUIRE(size <= find(DEVICE_MEMORY, (void *)address)->size, "a fill overruns its memory");
    memset((void *)address, value, size);
    return 0;
}

/* ---- Streams ---- */

int hipStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
    ENTER();
    ON_CARD();
    REQUIRE(flags == GPU_STREAM_NON_BLOCKING && priority < 0,
            "other streams' work could queue behind the worker");
    *stream = add(STREAM, NULL, 0)->handle;
    return 0;
}

int hipStreamDestroy(void *stream) {
    ENTER_RELEASE();
    PARKED();
    *find(STREAM, stream) = (struct resource){0};
    return failure;
}

int hipStreamSynchronize(void *stream) {
    ENTER();
    PARKED();
    find(STREAM, stream);
    return 0;
}

int hipStreamQuery(void *stream) {
    ENTER();
    find(STREAM, stream);
    if (running && !ended) return GPU_NOT_READY;
    if (running) pthread_join(runner, NULL);
    running = false;
    return faulted ? ILLEGAL_ADDRESS : 0;
}

/* ---- Code ---- */

static bool fits_card(const Elf64_Ehdr *header) {
    static const char *const machines[256] = {
        [0x41] = "gfx1100", [0x46] = "gfx1101", [0x47] = "gfx1102", [0x48] = "gfx1200",
        [0x4e] = "gfx1201", [0x4c] = "gfx942",  [0x44] = "gfx1103", [0x43] = "gfx1150",
        [0x4a] = "gfx1151", [0x3f] = "gfx90a",  [0x4f] = "gfx950",  [0x55] = "gfx1152",
        [0x58] = "gfx1153"};
    const char *machine = machines[header->e_flags & 0xff];
    return memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 && header->e_type == ET_DYN &&
           header->e_machine == EM_AMDGPU && machine &&
           strcmp(machine, target_of(chosen_card)) == 0;
}

/* Whether a module loads beside a running kernel is unconfirmed, so it is refused. */
int hipModuleLoadData(void **module, const void *image) {
    static unsigned loads;
    ENTER();
    ON_CARD();
    PARKED();
    const Elf64_Ehdr *header = image;
    if (!fits_card(header)) return NO_BINARY;
    size_t size = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
    struct resource *resource = *module = add(MODULE, NULL, size);
    snprintf(resource->path, sizeof resource->path, "%d-%04u.co", getpid(), loads++);
    FILE *file = open_file(resource->path, O_WRONLY | O_CREAT | O_TRUNC, "w");
    REQUIRE(file && fwrite(image, size, 1, file) == 1 && fclose(file) == 0 &&
                (resource->image = malloc(size)),
            "cannot keep a code object");
    memcpy(resource->image, image, size);
    return 0;
}

int hipModuleUnload(void *module) {
    ENTER_RELEASE();
    PARKED();
    struct resource *resource = find(MODULE, module);
    free(resource->image);
    *resource = (struct resource){0};
    return failure;
}

int hipModuleGetFunction(void **function, void *module, const char *name) {
    ENTER();
    ON_CARD();
    struct resource *resource = *function = find(MODULE, module);
    char descriptor[32];
    size_t length = (size_t)snprintf(descriptor, sizeof descriptor, "%s.kd", name);
    snprintf(resource->function, sizeof resource->function, "%s", name);
    return memmem(resource->image, resource->size, descriptor, length + 1) ? 0 : NOT_FOUND;
}

static void *run_job(void *unused) {
    const char *emulator = getenv("STAND_IN_EMULATOR");
    if (!(emulator ? run_in_emulator(&job, emulator) : run_on_host(&job))) faulted = true;
    ended = true;
    return unused;
}

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z,
                          unsigned local_bytes, void *stream, void **arguments, void **extra) {
    static char path[PATH_MAX];
    ENTER();
    ON_CARD();
    PARKED();
    find(STREAM, stream);
    const struct resource *module = find(MODULE, function);
    REQUIRE(grid_x && threads_x - 1 < 1024 && (uint64_t)grid_x * threads_x <= UINT32_MAX &&
                grid_y * grid_z * threads_y * threads_z == 1 && local_bytes <= LOCAL_LIMIT &&
                !extra,
            "cannot launch %u workgroups of %u, with %u bytes", grid_x, threads_x, local_bytes);
    if (faulted) return ILLEGAL_ADDRESS;
    snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), module->path);
    job = (struct job){path,
                       module->function,
                       grid_x,
                       threads_x,
                       local_bytes,
                       arena,
                       counter_kilohertz(chosen_card),
                       .is_worker = !strcmp(module->function, "worker")};
    memcpy(&job.argument, arguments[0],
           job.is_worker ? sizeof job.argument.worker : sizeof job.argument.native);
    running = true, ended = false;
    REQUIRE(pthread_create(&runner, NULL, run_job, NULL) == 0, "cannot start a thread");
    return 0;
}

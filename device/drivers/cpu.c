/* The CPU driver: a thread for each workgroup, running the same worker as a GPU. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/compile/toolchain.h"
#include "device/drivers/cpu_loader.h"
#include "device/drivers/cpu_worker.h"
#include "device/drivers/host_memory.h"
#include "protocol/base/clock.h"
#include "protocol/base/files.h"

/* Compiled code keeps a block's values on the stack; the verifier bounds them well below this. */
enum { STACK_BYTES = 128 << 20 };

#define LONGEST_IDLE MILLISECOND

struct cpu {
    struct device *device;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct launch launch;
    uint32_t unclaimed; /* workgroups of the launch that no thread has started */
    atomic_uint running;
    bool closing;
    _Atomic uint64_t launched_at, lasted; /* of the latest launch */
    _Atomic uint64_t granted;             /* bytes of device memory */
    uint32_t thread_count;
    struct cpu_thread {
        struct cpu *cpu;
        pthread_t handle;
        void *memory;
    } threads[MAX_PLACES];
};

static void *serve_launches(void *argument) {
    struct cpu_thread *thread = argument;
    struct cpu *cpu = thread->cpu;
    pthread_mutex_lock(&cpu->lock);
    while (!cpu->closing) {
        if (!cpu->unclaimed) {
            pthread_cond_wait(&cpu->changed, &cpu->lock);
            continue;
        }
        cpu->unclaimed--;
        struct launch launch = cpu->launch;
        pthread_mutex_unlock(&cpu->lock);
        bool late = !cpu_work(cpu->device, thread->memory, &launch);
        if (late) cpu->device->missed_launch = launch.number;
        cpu->lasted = clock_ns() - cpu->launched_at;
        if ((atomic_fetch_sub(&cpu->running, 1) == 1 || late) && cpu->device->wake)
            cpu->device->wake(cpu->device->context);
        pthread_mutex_lock(&cpu->lock);
    }
    pthread_mutex_unlock(&cpu->lock);
    return NULL;
}

/* Memory that was granted but not yet touched still counts as available, and must not be granted
 * again. A sixteenth of the rest is left for the daemon, its compilers and its clients. */
static bool grant(struct cpu *cpu, uint64_t size, struct error *error) {
    struct host_memory memory = host_memory_measure("");
    uint64_t before = atomic_fetch_add(&cpu->granted, size);
    uint64_t untouched = before - MIN(before, memory.resident);
    uint64_t room = memory.available - memory.available / 16;
    room -= MIN(room, untouched);
    if (size <= room) return true;
    cpu->granted -= size;
    return fail(error, UOPD_NO_MEMORY, "%lu MiB were asked for, and the host has %lu to spare",
                size >> 20, room >> 20);
}

static bool cpu_allocate(struct device *device, uint64_t size, void **host, uint64_t *address,
                         struct error *error) {
    struct cpu *cpu = device->state;
    if (!host && !grant(cpu, size, error)) return false;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED && !host) cpu->granted -= size;
    if (memory == MAP_FAILED) return fail(error, UOPD_NO_MEMORY, "mmap: %s", strerror(errno));
    if (host)
        *host = memory;
    else
        (void)madvise(memory, size, MADV_HUGEPAGE);
    *address = (uintptr_t)memory;
    return true;
}

static void cpu_release(struct device *device, uint64_t size, void *host, uint64_t address) {
    if (!host) ((struct cpu *)device->state)->granted -= size;
    munmap((void *)(uintptr_t)address, size);
}

static bool start_thread(struct cpu *cpu, struct error *error) {
    struct cpu_thread *thread = &cpu->threads[cpu->thread_count];
    uint64_t address;
    thread->cpu = cpu;
    if (!cpu_allocate(cpu->device, cpu_memory_size(), &thread->memory, &address, error))
        return false;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int failure = pthread_create(&thread->handle, &attributes, serve_launches, thread);
    pthread_attr_destroy(&attributes);
    if (failure) {
        munmap(thread->memory, cpu_memory_size());
        return fail(error, UOPD_DEVICE, "cannot start a thread: %s", strerror(failure));
    }
    cpu->thread_count++;
    return true;
}

/* The cores' worth of time that a control group may use. Threads beyond that would be stopped in
 * the middle of a step, and hold up all the others. */
static uint32_t quota_of(const char *group, uint32_t most) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", group);
    struct bytes text = {0};
    if (file_read(path, 64, &text, &(struct error){0}) && text.data) {
        char *rest;
        uint64_t quota = strtoull(text.data, &rest, 10), period = strtoull(rest, NULL, 10);
        if (quota && period) most = (uint32_t)MIN(most, MAX(quota / period, 1));
    }
    bytes_free(&text);
    return most;
}

static uint32_t usable_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    uint32_t cores = quota_of("", (uint32_t)CPU_COUNT(&allowed));
    struct bytes groups = {0};
    bool known = file_read("/proc/self/cgroup", PATH_MAX, &groups, &(struct error){0});
    char *line = known && groups.data ? strstr(groups.data, "0::/") : NULL;
    if (line) {
        char *group = strchr(line, '/');
        for (char *end = strchr(group, '\n'); end; end = strrchr(group, '/')) {
            *end = 0;
            cores = quota_of(group, cores);
        }
    }
    bytes_free(&groups);
    return cores;
}

/* What the CPU can pose as. Clients then write programs for that, which it runs by emulation. */
static const struct pose {
    const char *card, *name, *architecture;
    uint32_t wave_size;
} poses[] = {
    {"", "CPU", "cpu", 1},
    {"0", "CPU", "cpu", 1},
    {"gpu", "CPU posing as a GPU", "cpu", 32},
    {"sm_80", "CPU posing as an A100", "cpu:sm_80", 32},
    {"sm_90", "CPU posing as an H100", "cpu:sm_90", 32},
    {"gfx1100", "CPU posing as an RX 7900 XTX", "cpu:gfx1100", 32},
    {"gfx942", "CPU posing as an MI300X", "cpu:gfx942", 64},
};

static const struct pose *pose_named(const char *card) {
    for (size_t i = 0; i < COUNT_OF(poses); i++)
        if (strcmp(poses[i].card, card) == 0) return &poses[i];
    return NULL;
}

static enum presence cpu_open(struct device *device, const char *card, struct error *error) {
    static const struct matrix_form no_forms[1];
    const struct pose *pose = pose_named(card);
    if (!pose) {
        error_set(error, UOPD_INVALID,
                  "there is no cpu:%s; it can pose as gpu, sm_80, sm_90, gfx1100 or gfx942", card);
        return DEVICE_ABSENT;
    }
    bool posing = pose->wave_size > 1;
    struct cpu *cpu = device->state = calloc(1, sizeof *cpu);
    if (!cpu) return (void)fail_memory(error), DEVICE_BROKEN;
    cpu->device = device;
    pthread_mutex_init(&cpu->lock, NULL);
    pthread_cond_init(&cpu->changed, NULL);
    device->workgroups = usable_cores();
    device->figures = figures_of_host(device->workgroups);
    if (posing) device->workgroups = MAX(device->workgroups, 4); /* so that plans are wide */
    device->roll_call_ns = 2000000;
    /* With few cores, a worker that polls between steps slows the client that prepares the next. */
    device->idle_ns = device->workgroups < 4 ? 100 * MICROSECOND : LONGEST_IDLE;
    device->target = (struct target){.threads = 1,
                                     .local_bytes = CPU_LOCAL_BYTES,
                                     .registers = CPU_REGISTERS,
                                     .forms = no_forms};
    device->info.wave_size = pose->wave_size;
    device->info.memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    device->info.memory = MIN(device->info.memory, host_memory_measure("").total);
    snprintf(device->info.name, sizeof device->info.name, "%s", pose->name);
    snprintf(device->info.architecture, sizeof device->info.architecture, "%s", pose->architecture);
    return start_thread(cpu, error) ? DEVICE_READY : DEVICE_BROKEN;
}

static void cpu_close(struct device *device) {
    struct cpu *cpu = device->state;
    pthread_mutex_lock(&cpu->lock);
    cpu->closing = true;
    pthread_cond_broadcast(&cpu->changed);
    pthread_mutex_unlock(&cpu->lock);
    for (uint32_t i = 0; i < cpu->thread_count; i++) {
        pthread_join(cpu->threads[i].handle, NULL);
        munmap(cpu->threads[i].memory, cpu_memory_size());
    }
    pthread_cond_destroy(&cpu->changed);
    pthread_mutex_destroy(&cpu->lock);
    free(cpu);
}

static bool cpu_launch(struct device *device, const struct module *module,
                       struct native_shape shape, void *argument, struct error *error) {
    (void)module;
    struct cpu *cpu = device->state;
    /* One is enough for progress, so a thread that cannot start now only costs time. */
    while (cpu->thread_count < shape.workgroups && start_thread(cpu, error)) continue;
    pthread_mutex_lock(&cpu->lock);
    memcpy(&cpu->launch, argument, sizeof cpu->launch);
    /* Cores that go idle may be slow to wake, so after long work a little more polling pays. */
    cpu->launch.idle_ns = MAX(cpu->launch.idle_ns, MIN(cpu->lasted / 8, LONGEST_IDLE));
    cpu->launched_at = clock_ns();
    cpu->running = cpu->unclaimed = MIN(shape.workgroups, cpu->thread_count);
    pthread_mutex_unlock(&cpu->lock);
    pthread_cond_broadcast(&cpu->changed);
    return true;
}

static enum activity cpu_poll(struct device *device, struct error *error) {
    (void)error;
    return ((struct cpu *)device->state)->running ? LAUNCH_RUNNING : LAUNCH_ENDED;
}

const struct driver cpu_driver = {
    .name = "cpu",
    .toolchain = &cpu_toolchain,
    .open = cpu_open,
    .close = cpu_close,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .load = cpu_load,
    .unload = cpu_unload,
    .launch = cpu_launch,
    .poll = cpu_poll,
};

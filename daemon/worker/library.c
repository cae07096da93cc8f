#include "daemon/worker/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "protocol/base/clock.h"

enum { UNUSED_KEPT = 1024, UNUSED_LARGEST = 1 << 20 };
#define RETRY_AFTER (10 * SECOND) /* a failure may have been the machine's */

/* Loading or unloading a kernel that is a module of its own. */
struct errand {
    struct chore chore;
    struct kernel *kernel;
    struct error error;
};

static bool is_linked(const struct kernel *kernel) {
    return !kernel->native_threads && kernel->library->resident->device->driver->toolchain->link;
}

static bool start_errand(struct kernel *kernel, void (*work)(struct chore *),
                         void (*done)(struct chore *)) {
    struct resident *resident = kernel->library->resident;
    if (!kernel->errand && !(kernel->errand = malloc(sizeof *kernel->errand))) return false;
    *kernel->errand = (struct errand){
        .chore = {.work = work, .done = done, .parked = !target_is_cpu(&resident->device->target)},
        .kernel = kernel};
    resident_add_chore(resident, &kernel->errand->chore);
    return true;
}

static void free_kernel(struct kernel *kernel) {
    bytes_free(&kernel->body);
    bytes_free(&kernel->object);
    free(kernel->errand);
    free(kernel->error);
    free(kernel);
}

static void unload(struct chore *chore) {
    struct device *device = chore->resident->device;
    device->driver->unload(device, &CONTAINER_OF(chore, struct errand, chore)->kernel->module);
}

static void unloaded(struct chore *chore) {
    free_kernel(CONTAINER_OF(chore, struct errand, chore)->kernel);
}

static void discard(struct kernel *kernel) {
    struct kernel *native = kernel->native;
    list_remove(&kernel->bucket);
    list_remove(&kernel->queue);
    list_remove(&kernel->unused);
    if (kernel->state == KERNEL_READY && is_linked(kernel))
        generations_drop(&kernel->library->generations, kernel);
    if (!kernel->module.handle || !start_errand(kernel, unload, unloaded)) free_kernel(kernel);
    if (native) kernel_release(native);
}

void kernel_release(struct kernel *kernel) {
    struct library *library = kernel->library;
    if (--kernel->references) return;
    bool compiled = kernel->state == KERNEL_READY || kernel->state == KERNEL_COMPILED;
    if (!compiled || library->closing || kernel->body.size > UNUSED_LARGEST) {
        discard(kernel);
        return;
    }
    list_remove(&kernel->queue);
    list_append(&library->unused, &kernel->unused);
    if (library->unused.count > UNUSED_KEPT)
        discard(CONTAINER_OF(library->unused.first, struct kernel, unused));
}

static struct kernel *find_named(struct library *library, uint64_t name) {
    LIST_EACH (node, &library->buckets[name % KERNEL_BUCKETS])
        if (CONTAINER_OF(node, struct kernel, bucket)->name == name)
            return CONTAINER_OF(node, struct kernel, bucket);
    return NULL;
}

struct kernel *kernel_get(struct library *library, struct bytes *body, uint32_t native_threads) {
    /* A name only finds candidates: a client could make two sources with one hash. */
    uint64_t name = (hash_bytes(body->data, body->size) + 2UL * native_threads) | 1;
    struct kernel *kernel;
    while ((kernel = find_named(library, name)) &&
           (kernel->native_threads != native_threads || kernel->body.size != body->size ||
            memcmp(kernel->body.data, body->data, body->size) != 0))
        name += 2;
    if (!kernel && (kernel = malloc(sizeof *kernel))) {
        *kernel = (struct kernel){
            .library = library, .name = name, .native_threads = native_threads, .body = *body};
        *body = (struct bytes){0};
        list_append(&library->buckets[name % KERNEL_BUCKETS], &kernel->bucket);
    }
    bytes_free(body);
    if (!kernel) return NULL;
    list_remove(&kernel->unused);
    kernel->references++;
    return kernel;
}

static void kernel_fail(struct kernel *kernel, const struct error *error) {
    struct library *library = kernel->library;
    bool is_news = !library->trouble.status || strcmp(library->trouble.text, error->text) != 0;
    if (is_news && !library->closing) log_warning("cannot compile a program: %s", error->text);
    library->trouble = *error;
    kernel->state = KERNEL_FAILED;
    kernel->failed_at = clock_ns();
    bytes_free(&kernel->object);
    if (!kernel->error) kernel->error = malloc(sizeof *error);
    if (kernel->error) *kernel->error = *error;
}

void kernel_want(struct kernel *kernel, uint64_t seconds, bool urgent) {
    struct library *library = kernel->library;
    if (kernel->state == KERNEL_FAILED && clock_ns() > kernel->failed_at + RETRY_AFTER)
        kernel->state = KERNEL_SOURCE;
    if (kernel->state == KERNEL_SOURCE || (kernel->state == KERNEL_QUEUED && urgent)) {
        kernel->state = KERNEL_QUEUED;
        kernel->seconds = seconds;
        (urgent ? list_prepend : list_append)(&library->queued, &kernel->queue);
    } else if (kernel->state == KERNEL_COMPILED) {
        generations_want(&library->generations, kernel);
    }
}

static void linked(struct kernel *kernel, const struct error *error) {
    if (error && error->status == UOPD_OK)
        kernel->state = KERNEL_READY;
    else if (error)
        kernel_fail(kernel, error);
    kernel_release(kernel);
}

static void load(struct chore *chore) {
    struct errand *errand = CONTAINER_OF(chore, struct errand, chore);
    struct kernel *kernel = errand->kernel;
    struct device *device = chore->resident->device;
    char symbol[32] = NATIVE_SYMBOL;
    if (!kernel->native_threads) snprintf(symbol, sizeof symbol, PROGRAM_SYMBOL, kernel->name);
    device->driver->load(device, &kernel->object, symbol, &kernel->module, &errand->error);
}

static void loaded(struct chore *chore) {
    struct errand *errand = CONTAINER_OF(chore, struct errand, chore);
    struct kernel *kernel = errand->kernel;
    kernel->library->loading--;
    kernel->state = KERNEL_READY;
    kernel->code = (uintptr_t)kernel->module.function;
    if (!kernel->module.handle) kernel_fail(kernel, &errand->error);
    kernel_release(kernel);
}

static void compile(struct chore *chore) {
    struct compilation *compilation = CONTAINER_OF(chore, struct compilation, chore);
    compilation->error.status = UOPD_OK;
    compiler_run(&compilation->compiler, &chore->resident->device->platform, &compilation->unit,
                 compilation->kernel->seconds, &compilation->error);
}

static void compiled(struct chore *chore) {
    struct compilation *compilation = CONTAINER_OF(chore, struct compilation, chore);
    struct library *library = compilation->library;
    struct kernel *kernel = compilation->kernel;
    bool ok = compilation->error.status == UOPD_OK;
    if (compilation->error.status == UOPD_DEVICE && !compilation->retried && !library->closing) {
        compilation->retried = true; /* the compiler may have been killed, or run out of memory */
        bytes_free(&compilation->unit.output);
        resident_add_chore(library->resident, chore);
        return;
    }
    library->compiling--;
    if (ok && !compilation->unit.cached) library->compiles++, library->trouble.status = UOPD_OK;
    kernel->object = compilation->unit.output;
    bytes_free(&compilation->unit.input);
    compilation->kernel = NULL;
    if (ok && is_linked(kernel)) {
        kernel->state = KERNEL_COMPILED;
        kernel_want(kernel, 0, false);
    } else if (ok && (start_errand(kernel, load, loaded) || fail_memory(&compilation->error))) {
        library->loading++;
        return; /* the errand has our reference */
    } else {
        kernel_fail(kernel, &compilation->error);
    }
    kernel_release(kernel);
}

static void start_compilation(struct library *library, struct compilation *compilation) {
    struct kernel *kernel = compilation->kernel =
        CONTAINER_OF(library->queued.first, struct kernel, queue);
    list_remove(&kernel->queue);
    kernel->state = KERNEL_WORKING;
    kernel->references++;
    compilation->library = library;
    compilation->retried = false;
    compilation->unit = (struct unit){0};
    if (kernel->native_threads)
        unit_of_native(&compilation->unit, &kernel->body, kernel->native_threads);
    else
        unit_of_program(&compilation->unit, &kernel->body, kernel->name);
    compilation->chore = (struct chore){.work = compile, .done = compiled};
    library->compiling++;
    resident_add_chore(library->resident, &compilation->chore);
}

void library_poll(struct library *library, uint64_t now) {
    if (library->closing) return;
    for (unsigned i = 0; i < library->compiler_count && library->queued.first; i++)
        if (!library->compilations[i].kernel) start_compilation(library, &library->compilations[i]);
    generations_poll(&library->generations, library->compiling, now);
}

bool library_open(struct library *library, struct resident *resident, unsigned compilers,
                  struct error *error) {
    library->resident = library->generations.resident = resident;
    library->generations.on_linked = linked;
    library->compiler_count = MIN(compilers, MAX_COMPILERS);
    return !resident->device->driver->toolchain->link ||
           generations_open(&library->generations, error);
}

void library_stop(struct library *library) {
    library->closing = true;
    LIST_EACH (node, &library->unused) discard(CONTAINER_OF(node, struct kernel, unused));
    for (unsigned i = 0; i < library->compiler_count; i++)
        compiler_interrupt(&library->compilations[i].compiler);
    compiler_interrupt(&library->generations.linker);
}

void library_close(struct library *library) {
    for (unsigned i = 0; i < library->compiler_count; i++)
        compiler_stop(&library->compilations[i].compiler);
    generations_close(&library->generations);
}

/* Generations. Each is the worker linked with a table and the kernels in it. A kernel keeps its
 * entry from one to the next, so items that are already in a ring stay good. */
#include <stdlib.h>

#include "daemon/library.h"

enum { COLD_KEPT = 256, LINK_SECONDS = 600 }; /* kernels beyond those that batches pin */

static struct kernel **entries_of(const struct library *library) {
    return (struct kernel **)library->entries.data;
}

static size_t entry_count(const struct library *library) {
    return library->entries.size / sizeof(struct kernel *);
}

void generation_drop(struct library *library, struct kernel *kernel) {
    entries_of(library)[kernel->code] = NULL;
    kernel->state = KERNEL_COMPILED;
}

static int by_recency(const void *a, const void *b) {
    uint64_t first = (*(struct kernel *const *)a)->used_at,
             second = (*(struct kernel *const *)b)->used_at;
    return (first < second) - (first > second);
}

static void drop_cold(struct library *library) {
    struct kernel **cold = calloc(entry_count(library) + 1, sizeof(struct kernel *));
    size_t count = 0;
    if (!cold) return;
    for (size_t i = 0; i < entry_count(library); i++)
        if (entries_of(library)[i] && !entries_of(library)[i]->pins)
            cold[count++] = entries_of(library)[i];
    qsort(cold, count, sizeof(struct kernel *), by_recency);
    while (count > COLD_KEPT) generation_drop(library, cold[--count]);
    free(cold);
}

static void admit_newcomers(struct library *library) {
    size_t entry = 0;
    LIST_EACH (node, &library->unlinked) {
        struct kernel *kernel = CONTAINER_OF(node, struct kernel, queue), *none = NULL;
        while (entry < entry_count(library) && entries_of(library)[entry]) entry++;
        if (entry == entry_count(library))
            bytes_append(&library->entries, &none, sizeof(struct kernel *));
        if (entry == entry_count(library)) { /* out of memory: it joins the next */
            library->entries.failed = false;
            return;
        }
        entries_of(library)[entry] = kernel;
        kernel->code = entry;
        kernel->state = KERNEL_WORKING;
        kernel->references++;
        list_append(&library->succession.newcomers, node);
    }
}

/* Copies all that the link needs, since kernels come and go while it runs. */
static void gather(struct library *library) {
    struct succession *succession = &library->succession;
    struct bytes names = {0};
    succession->table = succession->link = (struct unit){0};
    succession->error.status = UOPD_OK;
    succession->local_bytes = 0;
    unit_add_object(&succession->link, &library->worker);
    for (size_t i = 0; i < entry_count(library); i++) {
        const struct kernel *kernel = entries_of(library)[i];
        bytes_append(&names, kernel ? &kernel->name : &(uint64_t){0}, sizeof(uint64_t));
        if (!kernel) continue;
        unit_add_object(&succession->link, &kernel->object);
        succession->local_bytes = MAX(succession->local_bytes, kernel->local_bytes);
    }
    unit_of_table(&succession->table, (const uint64_t *)names.data, names.size / sizeof(uint64_t));
    succession->table.input.failed |= names.failed;
    bytes_free(&names);
}

static void link_generation(struct chore *chore) {
    struct succession *succession = CONTAINER_OF(chore, struct succession, chore);
    const struct device *device = chore->resident->device;
    if (!compiler_run(&succession->linker, device, &succession->table, LINK_SECONDS,
                      &succession->error))
        return;
    unit_add_object(&succession->link, &succession->table.output);
    compiler_run(&succession->linker, device, &succession->link, LINK_SECONDS, &succession->error);
}

static void load_generation(struct chore *chore) {
    struct succession *succession = CONTAINER_OF(chore, struct succession, chore);
    struct resident *resident = chore->resident;
    struct device *device = resident->device;
    struct module next;
    if (!device->driver->load(device, &succession->link.output, WORKER_SYMBOL, &next,
                              &succession->error))
        return;
    if (resident->generation.handle) device->driver->unload(device, &resident->generation);
    resident->generation = next;
    resident->local_bytes = succession->local_bytes;
}

static void conclude(struct chore *chore) {
    struct succession *succession = CONTAINER_OF(chore, struct succession, chore);
    while (succession->newcomers.first) {
        struct kernel *kernel = CONTAINER_OF(succession->newcomers.first, struct kernel, queue);
        list_remove(&kernel->queue);
        kernel->state = KERNEL_READY;
        if (succession->error.status != UOPD_OK) {
            generation_drop(kernel->library, kernel);
            kernel_fail(kernel, &succession->error);
        }
        kernel_release(kernel);
    }
    unit_free(&succession->table);
    unit_free(&succession->link);
    succession->pending = false;
}

static void linked(struct chore *chore) {
    struct resident *resident = chore->resident;
    if (CONTAINER_OF(chore, struct succession, chore)->error.status != UOPD_OK) {
        conclude(chore);
        return;
    }
    *chore = (struct chore){.work = load_generation, .done = conclude, .parked = true};
    resident_add_chore(resident, chore);
}

void generation_start(struct library *library) {
    struct succession *succession = &library->succession;
    drop_cold(library);
    admit_newcomers(library);
    gather(library);
    succession->pending = true;
    succession->chore = (struct chore){.work = link_generation, .done = linked};
    resident_add_chore(library->resident, &succession->chore);
}

bool generation_open(struct library *library, struct error *error) {
    struct succession *succession = &library->succession;
    struct unit worker = {0};
    unit_of_worker(&worker);
    bool ok =
        compiler_run(&succession->linker, library->resident->device, &worker, LINK_SECONDS, error);
    library->worker = worker.output;
    bytes_free(&worker.input);
    if (!ok) return fail_at(error, "cannot compile the worker");

    gather(library);
    succession->chore.resident = library->resident;
    link_generation(&succession->chore);
    if (succession->error.status == UOPD_OK) load_generation(&succession->chore);
    conclude(&succession->chore);
    *error = succession->error;
    return error->status == UOPD_OK || fail_at(error, "cannot load the worker");
}

#include "daemon/worker/generation.h"

#include <stdlib.h>

#include "protocol/base/clock.h"

enum { COLD_KEPT = 256 }; /* kernels beyond those that are pinned */
enum { LINK_SECONDS = 600, LARGEST_INTAKE = 1 << 20 };
#define LINK_PATIENCE (300 * MILLISECOND) /* for more kernels to join */

static struct kernel **entries_of(const struct generations *generations) {
    return (struct kernel **)generations->entries.data;
}

static size_t entry_count(const struct generations *generations) {
    return generations->entries.size / sizeof(struct kernel *);
}

void generations_want(struct generations *generations, struct kernel *kernel) {
    if (kernel->queue.list) return;
    if (!generations->unlinked.first) generations->unlinked_since = clock_ns();
    list_append(&generations->unlinked, &kernel->queue);
}

void generations_drop(struct generations *generations, struct kernel *kernel) {
    entries_of(generations)[kernel->code] = NULL;
    kernel->state = KERNEL_COMPILED;
}

static int by_recency(const void *a, const void *b) {
    uint64_t first = (*(struct kernel *const *)a)->used_at,
             second = (*(struct kernel *const *)b)->used_at;
    return (first < second) - (first > second);
}

static void drop_cold(struct generations *generations) {
    struct kernel **cold = calloc(entry_count(generations) + 1, sizeof(struct kernel *));
    size_t count = 0;
    if (!cold) return;
    for (size_t i = 0; i < entry_count(generations); i++)
        if (entries_of(generations)[i] && !entries_of(generations)[i]->pins)
            cold[count++] = entries_of(generations)[i];
    qsort(cold, count, sizeof(struct kernel *), by_recency);
    while (count > COLD_KEPT) generations_drop(generations, cold[--count]);
    free(cold);
}

static void admit_newcomers(struct generations *generations) {
    size_t entry = 0;
    while (generations->unlinked.first && generations->newcomers.count < generations->intake) {
        struct kernel *kernel = CONTAINER_OF(generations->unlinked.first, struct kernel, queue);
        while (entry < entry_count(generations) && entries_of(generations)[entry]) entry++;
        if (entry == entry_count(generations))
            bytes_append(&generations->entries, &kernel, sizeof(struct kernel *));
        if (entry == entry_count(generations)) { /* out of memory: it joins the next */
            generations->entries.failed = false;
            return;
        }
        entries_of(generations)[entry] = kernel;
        kernel->code = entry;
        kernel->state = KERNEL_WORKING;
        kernel->references++;
        list_append(&generations->newcomers, &kernel->queue);
    }
}

/* Copies all that the link needs, since kernels come and go while it runs. */
static void gather(struct generations *generations) {
    struct bytes names = {0};
    generations->table = generations->link = (struct unit){0};
    generations->error.status = UOPD_OK;
    unit_add_object(&generations->link, &generations->worker);
    for (size_t i = 0; i < entry_count(generations); i++) {
        const struct kernel *kernel = entries_of(generations)[i];
        bytes_append(&names, kernel ? &kernel->name : &(uint64_t){0}, sizeof(uint64_t));
        if (kernel) unit_add_object(&generations->link, &kernel->object);
    }
    unit_of_table(&generations->table, (const uint64_t *)names.data, names.size / sizeof(uint64_t));
    generations->table.input.failed |= names.failed;
    bytes_free(&names);
}

static bool build(struct generations *generations, struct unit *unit) {
    return compiler_run(&generations->linker, &generations->resident->device->platform, unit,
                        LINK_SECONDS, &generations->error);
}

static void link_generation(struct chore *chore) {
    struct generations *generations = CONTAINER_OF(chore, struct generations, chore);
    if (!build(generations, &generations->table)) return;
    unit_add_object(&generations->link, &generations->table.output);
    build(generations, &generations->link);
}

static void load_generation(struct chore *chore) {
    struct generations *generations = CONTAINER_OF(chore, struct generations, chore);
    struct resident *resident = generations->resident;
    struct device *device = resident->device;
    struct module next;
    if (!device->driver->load(device, &generations->link.output, WORKER_SYMBOL, &next,
                              &generations->error))
        return;
    if (resident->generation.handle) device->driver->unload(device, &resident->generation);
    resident->generation = next;
}

static void conclude(struct chore *chore) {
    struct generations *generations = CONTAINER_OF(chore, struct generations, chore);
    bool failed = generations->error.status != UOPD_OK;
    size_t count = generations->newcomers.count;
    bool again = failed && count > 1;
    generations->intake = again ? count / 2 : MIN(2 * generations->intake, LARGEST_INTAKE);
    while (generations->newcomers.last) {
        struct kernel *kernel = CONTAINER_OF(generations->newcomers.last, struct kernel, queue);
        list_remove(&kernel->queue);
        if (failed) generations_drop(generations, kernel);
        if (again) list_prepend(&generations->unlinked, &kernel->queue);
        generations->on_linked(kernel, again ? NULL : &generations->error);
    }
    unit_free(&generations->table);
    unit_free(&generations->link);
    generations->pending = false;
}

static void linked(struct chore *chore) {
    struct generations *generations = CONTAINER_OF(chore, struct generations, chore);
    if (generations->error.status != UOPD_OK) {
        conclude(chore);
        return;
    }
    *chore = (struct chore){.work = load_generation, .done = conclude, .parked = true};
    resident_add_chore(generations->resident, chore);
}

void generations_poll(struct generations *generations, bool more_coming, uint64_t now) {
    if (!generations->unlinked.first || generations->pending ||
        (more_coming && now <= generations->unlinked_since + LINK_PATIENCE))
        return;
    drop_cold(generations);
    admit_newcomers(generations);
    gather(generations);
    generations->pending = true;
    generations->chore = (struct chore){.work = link_generation, .done = linked};
    resident_add_chore(generations->resident, &generations->chore);
}

bool generations_open(struct generations *generations, struct error *error) {
    struct unit worker = {0};
    unit_of_worker(&worker);
    bool compiled = build(generations, &worker);
    generations->worker = worker.output;
    generations->intake = LARGEST_INTAKE;
    bytes_free(&worker.input);
    *error = generations->error;
    if (!compiled) return fail_at(error, "cannot compile the worker");

    gather(generations);
    link_generation(&generations->chore);
    if (generations->error.status == UOPD_OK) load_generation(&generations->chore);
    conclude(&generations->chore);
    *error = generations->error;
    return error->status == UOPD_OK || fail_at(error, "cannot load the worker");
}

void generations_close(struct generations *generations) {
    compiler_stop(&generations->linker);
    bytes_free(&generations->worker);
    bytes_free(&generations->entries);
}

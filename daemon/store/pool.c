#include "daemon/store/pool.h"

#include <stdlib.h>

enum { SMALLEST_BLOCK = 256, SLAB_BYTES = 2 << 20, LARGE_BLOCK = 32 << 20 };

/* One allocation of the driver's, cut into blocks of one size. */
struct slab {
    struct node node;
    uint64_t address, size, block_size;
    uint32_t blocks, used;
    uint32_t touched; /* blocks from this one on were never handed out */
    uint32_t spare_count;
    bool unused;      /* it was idle at the last trim, and has been since */
    uint64_t tenant;  /* of the last among the spare, or 0 */
    uint16_t spare[]; /* blocks that were */
};

/* There are eight sizes to each doubling, and large blocks come in whole slabs. */
uint64_t pool_rounded(uint64_t size) {
    if (size > UINT64_MAX / 2) return size;
    if (size >= LARGE_BLOCK) return ROUND_UP(size, SLAB_BYTES);
    size = MAX(size, SMALLEST_BLOCK);
    uint64_t step = MAX(1UL << (60 - __builtin_clzll(size)), SMALLEST_BLOCK);
    return ROUND_UP(size, step);
}

static struct list *class_of(struct pool *pool, uint64_t block_size) {
    unsigned top = 63 - (unsigned)__builtin_clzll(block_size);
    return &pool->open[top * 8UL + (block_size >> (top - 3) & 7)];
}

static void grow(struct chore *chore) {
    struct growth *growth = CONTAINER_OF(chore, struct growth, chore);
    struct device *device = chore->resident->device;
    LIST_EACH (node, &growth->released) {
        struct slab *slab = CONTAINER_OF(node, struct slab, node);
        device->driver->release(device, slab->size, NULL, slab->address);
        list_remove(node);
        free(slab);
    }
    if (growth->slab && growth->error.status == UOPD_OK)
        device->driver->allocate(device, growth->slab->size, NULL, &growth->slab->address,
                                 &growth->error);
}

static void grown(struct chore *chore) {
    struct growth *growth = CONTAINER_OF(chore, struct growth, chore);
    struct slab *slab = growth->slab;
    growth->pending = false;
    growth->slab = NULL;
    if (!slab) return;
    if (growth->error.status == UOPD_OK) {
        growth->pool->idle += slab->size;
        list_prepend(class_of(growth->pool, slab->block_size), &slab->node);
    } else {
        growth->pool->reserved -= slab->size;
        free(slab);
    }
}

static void release_idle(struct pool *pool, struct growth *growth) {
    for (unsigned i = 0; i < POOL_CLASSES; i++)
        LIST_EACH (node, &pool->open[i])
            if (!CONTAINER_OF(node, struct slab, node)->used) list_append(&growth->released, node);
    pool->reserved -= pool->idle;
    pool->idle = 0;
}

static void start(struct pool *pool, struct growth *growth) {
    bool parked = growth->released.first && !target_is_cpu(&pool->resident->device->target);
    growth->chore = (struct chore){.work = grow, .done = grown, .parked = parked};
    growth->pool = pool;
    growth->pending = true;
    resident_add_chore(pool->resident, &growth->chore);
}

void pool_trim(struct pool *pool, struct growth *growth) {
    if (growth->pending || !pool->idle) return;
    release_idle(pool, growth);
    start(pool, growth);
}

void pool_trim_unused(struct pool *pool, struct growth *growth) {
    if (growth->pending || !pool->idle) return;
    for (unsigned i = 0; i < POOL_CLASSES; i++)
        LIST_EACH (node, &pool->open[i]) {
            struct slab *slab = CONTAINER_OF(node, struct slab, node);
            if (slab->unused) {
                list_append(&growth->released, node);
                pool->reserved -= slab->size;
                pool->idle -= slab->size;
            }
            slab->unused = !slab->used;
        }
    if (growth->released.first) start(pool, growth);
}

static enum progress add_slab(struct pool *pool, uint64_t block_size, struct growth *growth,
                              struct error *error) {
    uint64_t capacity = pool->resident->device->info.memory;
    uint32_t blocks = (uint32_t)MAX(SLAB_BYTES / block_size, 1);
    uint64_t size = block_size * blocks;
    bool refused = growth->error.status != UOPD_OK;
    if (refused && growth->retried) {
        *error = growth->error;
        growth->error.status = UOPD_OK;
        growth->retried = false;
        return fail_at(error, "out of device memory, with %lu MiB in use", pool->reserved >> 20);
    }
    growth->error.status = UOPD_OK;
    growth->retried = false;
    /* A CPU would promise more than it has, and the kernel would then kill the daemon. */
    if (pool->reserved - pool->idle + size > capacity)
        return fail(error, UOPD_NO_MEMORY, "out of device memory: %lu of its %lu MiB are in use",
                    (pool->reserved - pool->idle) >> 20, capacity >> 20);
    struct slab *slab = calloc(1, sizeof *slab + blocks * sizeof *slab->spare);
    if (!slab) return fail_memory(error);
    slab->size = size, slab->block_size = block_size, slab->blocks = blocks;
    if (refused || pool->idle > capacity / 8 || pool->reserved + size > capacity)
        release_idle(pool, growth);
    growth->retried = refused;
    growth->slab = slab;
    pool->reserved += size;
    start(pool, growth);
    return BLOCKED;
}

static struct slab *find_slab(struct pool *pool, uint64_t size, uint64_t tenant) {
    struct slab *first = NULL;
    unsigned tried = 0;
    LIST_EACH (node, class_of(pool, size)) {
        struct slab *slab = CONTAINER_OF(node, struct slab, node);
        if (slab->block_size < size) continue;
        if (!tenant || slab->tenant == tenant) return slab;
        if (!first) first = slab;
        if (++tried == CHANNELS) break; /* no more tenants than that are at work together */
    }
    return first;
}

enum progress pool_take(struct pool *pool, uint64_t size, uint64_t tenant, struct growth *growth,
                        struct block *block, struct error *error) {
    const struct device *device = pool->resident->device;
    if (growth->pending) return BLOCKED;
    if (size > device->info.memory)
        return fail(error, UOPD_NO_MEMORY,
                    "out of device memory: %lu MiB were asked for, and it has %lu", size >> 20,
                    device->info.memory >> 20);
    size = pool_rounded(size);
    struct slab *slab = find_slab(pool, size, tenant);
    if (!slab) return add_slab(pool, size, growth, error);
    bool fresh = !slab->spare_count;
    uint32_t index = fresh ? slab->touched++ : slab->spare[--slab->spare_count];
    *block =
        (struct block){slab, slab->address + index * slab->block_size, slab->block_size, tenant,
                       fresh ? !device->driver->clear : tenant && slab->tenant == tenant};
    slab->tenant = 0;
    slab->unused = false;
    if (slab->used++ == 0) pool->idle -= slab->size;
    if (slab->used == slab->blocks) list_remove(&slab->node);
    growth->error.status = UOPD_OK;
    return FINISHED;
}

void pool_give(struct pool *pool, struct block *block) {
    struct slab *slab = block->slab;
    if (!slab) return;
    slab->spare[slab->spare_count++] =
        (uint16_t)((block->address - slab->address) / slab->block_size);
    slab->tenant = block->tenant;
    if (--slab->used == 0) pool->idle += slab->size;
    list_prepend(class_of(pool, slab->block_size), &slab->node);
    *block = (struct block){0};
}

/* Device memory. Giving it back to the driver would park the worker, so freed blocks stay in a pool
 * until memory runs short or they have not been used for a while. */
#ifndef UOPD_POOL_H
#define UOPD_POOL_H

#include "daemon/base/progress.h"
#include "daemon/worker/resident.h"

enum { POOL_CLASSES = 64 * 8 };

struct pool {
    struct resident *resident;
    struct list open[POOL_CLASSES]; /* slabs that have a free block, by its size */
    uint64_t reserved, idle;        /* bytes of all slabs, and of those with no block in use */
};

struct block {
    struct slab *slab;
    uint64_t address, size;
    uint64_t tenant; /* for whom it was taken */
    bool clean;      /* it holds zeros, or what the same tenant left; else anyone's bytes */
};

/* A request to the driver on behalf of one owner. Starts as {0}, and outlives `pending`. */
struct growth {
    struct chore chore;
    struct pool *pool;
    struct slab *slab;
    struct list released;
    bool pending, retried;
    struct error error;
};

/* The bytes that the pool takes for a block of `size`. */
uint64_t pool_rounded(uint64_t size);

/* A `tenant` other than 0 gets its own last block back where that is possible. */
enum progress pool_take(struct pool *pool, uint64_t size, uint64_t tenant, struct growth *growth,
                        struct block *block, struct error *error);

/* Once nothing on the device uses the block. It may be {0}. */
void pool_give(struct pool *pool, struct block *block);

/* Returns idle slabs to the driver, unless `growth` is pending. */
void pool_trim(struct pool *pool, struct growth *growth);

/* The same for those that have been idle ever since this was last called. */
void pool_trim_unused(struct pool *pool, struct growth *growth);

#endif

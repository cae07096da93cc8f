/* Device memory. Giving it back to the driver would park the worker, so freed blocks stay in a pool
 * until memory runs short or the daemon has been quiet for a while. */
#ifndef UOPD_POOL_H
#define UOPD_POOL_H

#include "daemon/progress.h"
#include "daemon/resident.h"

enum { POOL_CLASSES = 64 * 8 };

struct pool {
    struct resident *resident;
    struct list open[POOL_CLASSES]; /* slabs that have a free block, by its size */
    uint64_t reserved, idle;        /* bytes of all slabs, and of those with no block in use */
};

struct block {
    struct slab *slab;
    uint64_t address;
    bool zeroed; /* else it holds whatever its last owner left */
};

/* A request to the driver on behalf of one session. Starts as {0}, and outlives `pending`. */
struct growth {
    struct chore chore;
    struct pool *pool;
    struct slab *slab;
    struct list released;
    bool pending, retried;
    struct error error;
};

enum progress pool_take(struct pool *pool, uint64_t size, struct growth *growth,
                        struct block *block, struct error *error);

/* Once nothing on the device uses the block. It may be {0}. */
void pool_give(struct pool *pool, struct block *block);

/* Returns idle slabs to the driver, unless `growth` is pending. */
void pool_trim(struct pool *pool, struct growth *growth);

#endif

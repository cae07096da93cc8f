/* Counted objects, and the owners that pay for them.
 *
 * An object lives until its last reference goes, whoever holds that: a table of ids, another
 * object, or an operation on the device. Until then it counts against its owner and all the owners
 * above that one. Only the loop's thread touches the counts. */
#ifndef UOPD_OBJECT_H
#define UOPD_OBJECT_H

#include "daemon/base/policy.h"
#include "daemon/store/pool.h"
#include "daemon/worker/library.h"

/* What objects are made from. */
struct store {
    const struct device *device;
    struct pool *pool;
    struct library *library;
    struct without without;
    uint64_t seals;  /* how many buffers were ever sealed */
    uint64_t visits; /* for telling which buffers a walk has already met */
};

struct usage {
    uint64_t memory, host_memory, programs;
};

/* It must outlive its objects. The limits hold for the topmost owner's usage. */
struct owner {
    struct store *store;
    struct owner *parent; /* may be NULL */
    const struct limits *limits;
    struct usage usage;
    struct growth growth;
};

static inline struct owner owner_below(struct owner *parent) {
    return (struct owner){.store = parent->store, .parent = parent, .limits = parent->limits};
}

static inline const struct owner *owner_root(const struct owner *owner) {
    while (owner->parent) owner = owner->parent;
    return owner;
}

/* Whether nothing refers to it any more. Every object takes some host memory. */
static inline bool owner_is_clear(const struct owner *owner) {
    return !owner->usage.host_memory && !owner->growth.pending;
}

bool owner_affords(const struct owner *owner, struct usage usage, struct error *error);

/* The first member of every object. */
struct object {
    unsigned references;
    struct owner *owner;
    struct usage usage;
    void (*destroy)(struct object *object); /* lets go of what it holds; may be NULL */
};

/* Returns `size` bytes of zeros that start with an object of one reference, or NULL. It is charged
 * those bytes, and `more`. */
void *object_create(struct owner *owner, size_t size, struct usage more,
                    void (*destroy)(struct object *object), struct error *error);

/* Each takes any kind of object, or NULL. */
static inline void *object_hold(void *object) {
    if (object) ((struct object *)object)->references++;
    return object;
}
void object_release(void *object);

/* Passes an object to its owner's parent if its owner is `owner`, so that it may outlive that. */
void object_bequeath(void *object, const struct owner *owner);

/* For an object whose arrays follow it in memory. Adds the array's bytes to `size`, and unless
 * `object` is NULL points it at them. */
#define LAY_OUT(object, array, count, size)                                                        \
    do {                                                                                           \
        if (object) (object)->array = (void *)((char *)(object) + (size));                         \
        (size) += ROUND_UP((size_t)(count) * sizeof *(object)->array, 8);                          \
    } while (0)

#endif

#include "daemon/store/object.h"

#include <stdlib.h>

static bool within(uint64_t held, uint64_t more, uint64_t limit, enum uopd_status status,
                   const char *what, struct error *error) {
    return !limit || !more || (more <= limit && held <= limit - more) ||
           fail(error, status,
                "the limit is %lu %s for each user: %lu are in use, and this takes %lu", limit,
                what, held, more);
}

bool owner_affords(const struct owner *owner, struct usage usage, struct error *error) {
    const struct usage *held = &owner_root(owner)->usage;
    const struct limits *limits = owner->limits;
    return within(held->memory, usage.memory, limits->memory, UOPD_NO_MEMORY,
                  "bytes of device memory", error) &&
           within(held->programs, usage.programs, limits->programs, UOPD_LIMIT, "programs",
                  error) &&
           within(held->host_memory, usage.host_memory, limits->host_memory, UOPD_LIMIT,
                  "bytes of host memory", error);
}

static void count(struct usage *total, struct usage usage, uint64_t sign) {
    total->memory += sign * usage.memory;
    total->host_memory += sign * usage.host_memory;
    total->programs += sign * usage.programs;
}

void *object_create(struct owner *owner, size_t size, struct usage more,
                    void (*destroy)(struct object *object), struct error *error) {
    more.host_memory += size;
    if (!owner_affords(owner, more, error)) return NULL;
    struct object *object = calloc(1, size);
    if (!object) return (void)fail_memory(error), NULL;
    *object = (struct object){1, owner, more, destroy};
    for (; owner; owner = owner->parent) count(&owner->usage, more, 1);
    return object;
}

void object_release(void *any) {
    struct object *object = any;
    if (!object || --object->references) return;
    for (struct owner *owner = object->owner; owner; owner = owner->parent)
        count(&owner->usage, object->usage, (uint64_t)-1);
    if (object->destroy) object->destroy(object);
    free(object);
}

void object_bequeath(void *any, const struct owner *owner) {
    struct object *object = any;
    if (!object || object->owner != owner) return;
    count(&object->owner->usage, object->usage, (uint64_t)-1);
    object->owner = owner->parent;
}

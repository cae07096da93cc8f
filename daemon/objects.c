#include "daemon/objects.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/wire/wire.h"

static const char *const kind_names[] = {"buffer", "program", "batch"};

static bool within(uint64_t held, uint64_t more, uint64_t limit, enum uopd_status status,
                   const char *what, struct error *error) {
    return !limit || !more || (more <= limit && held <= limit - more) ||
           fail(error, status,
                "the limit is %lu %s for each user: %lu are in use, and this takes %lu", limit,
                what, held, more);
}

bool owner_affords(const struct owner *owner, struct usage usage, struct error *error) {
    const struct usage *held = &owner->account->usage;
    const struct limits *limits = &owner->account->limits;
    return within(held->memory, usage.memory, limits->memory, UOPD_NO_MEMORY,
                  "bytes of device memory", error) &&
           within(held->programs, usage.programs, limits->programs, UOPD_LIMIT, "programs",
                  error) &&
           within(held->host_memory, usage.host_memory, limits->host_memory, UOPD_LIMIT,
                  "bytes of host memory", error);
}

static void count(struct owner *owner, struct usage usage, uint64_t sign) {
    struct usage *totals[] = {&owner->usage, &owner->account->usage};
    for (unsigned i = 0; i < COUNT_OF(totals); i++) {
        totals[i]->memory += sign * usage.memory;
        totals[i]->host_memory += sign * usage.host_memory;
        totals[i]->programs += sign * usage.programs;
    }
}

void object_init(struct object *object, struct owner *owner, struct usage usage,
                 void (*destroy)(struct object *object)) {
    *object = (struct object){1, owner, usage, destroy};
    count(owner, usage, 1);
}

void object_release(struct object *object) {
    if (!object || --object->references) return;
    count(object->owner, object->usage, (uint64_t)-1);
    object->destroy(object);
}

struct object **owner_vacancy(struct owner *owner, enum object_kind kind, uint64_t id,
                              struct error *error) {
    struct bytes *table = &owner->tables[kind];
    if (id == 0 || id >= WIRE_MAX_ID) {
        error_set(error, UOPD_LIMIT, "%s %lu: ids run from 1 to %d", kind_names[kind], id,
                  WIRE_MAX_ID - 1);
        return NULL;
    }
    size_t needed = (id + 1) * sizeof(struct object *);
    if (needed > table->size) {
        void *room = bytes_reserve(table, needed - table->size);
        table->failed = false; /* what it holds is still good */
        if (!room) return (void)fail_memory(error), NULL;
        memset(room, 0, needed - table->size);
        table->size = needed;
    }
    struct object **slot = (struct object **)table->data + id;
    if (*slot) error_set(error, UOPD_INVALID, "%s %lu exists already", kind_names[kind], id);
    return *slot ? NULL : slot;
}

struct object **owner_slot(const struct owner *owner, enum object_kind kind, uint64_t id,
                           struct error *error) {
    struct object **slots = (struct object **)owner->tables[kind].data;
    if (id < owner->tables[kind].size / sizeof(struct object *) && slots[id]) return &slots[id];
    error_set(error, UOPD_INVALID, "this session has no %s %lu", kind_names[kind], id);
    return NULL;
}

void owner_clear(struct owner *owner) {
    for (unsigned kind = 0; kind < OBJECT_KINDS; kind++) {
        struct bytes *table = &owner->tables[kind];
        for (size_t id = 0; id < table->size / sizeof(struct object *); id++)
            object_release(((struct object **)table->data)[id]);
        bytes_free(table);
    }
}

static void destroy_buffer(struct object *object) {
    struct buffer *buffer = (struct buffer *)object;
    pool_give(object->owner->pool, &buffer->block);
    free(buffer);
}

enum progress buffer_create(struct owner *owner, uint64_t size, struct buffer **buffer,
                            struct error *error) {
    struct usage usage = {.memory = size, .host_memory = sizeof **buffer};
    struct block block;
    if (!owner_affords(owner, usage, error)) return FAILED;
    enum progress progress = pool_take(owner->pool, size, &owner->growth, &block, error);
    if (progress != FINISHED) return progress;
    if (!(*buffer = malloc(sizeof **buffer))) {
        pool_give(owner->pool, &block);
        return fail_memory(error);
    }
    **buffer = (struct buffer){.block = block, .size = size};
    object_init(&(*buffer)->object, owner, usage, destroy_buffer);
    return FINISHED;
}

struct buffer *buffer_of_view(const struct owner *owner, const struct uopd_view *view,
                              struct error *error) {
    struct object **slot = owner_slot(owner, OBJECT_BUFFER, view->buffer, error);
    struct buffer *buffer = slot ? (struct buffer *)*slot : NULL;
    if (!buffer || (view->offset <= buffer->size && view->size <= buffer->size - view->offset))
        return buffer;
    error_set(error, UOPD_INVALID, "%lu bytes at offset %lu are outside buffer %u (%lu bytes)",
              view->size, view->offset, view->buffer, buffer->size);
    return NULL;
}

#include "daemon/store/buffer.h"

static void destroy(struct object *object) {
    struct buffer *buffer = (struct buffer *)object;
    pool_give(object->owner->store->pool, &buffer->block);
    object_release(buffer->whole);
}

enum progress buffer_create(struct owner *owner, uint64_t size, uint64_t tenant,
                            struct buffer **buffer, struct error *error) {
    struct usage usage = {.memory = pool_rounded(size)};
    struct pool *pool = owner->store->pool;
    struct block block;
    if (!owner_affords(owner, usage, error)) return FAILED;
    enum progress progress = pool_take(pool, size, tenant, &owner->growth, &block, error);
    if (progress != FINISHED) return progress;
    if (!(*buffer = object_create(owner, sizeof **buffer, usage, destroy, error))) {
        block.tenant = 0; /* who has not cleaned it */
        pool_give(pool, &block);
        return FAILED;
    }
    (*buffer)->block = block;
    (*buffer)->size = size;
    return FINISHED;
}

struct buffer *buffer_create_scratch(struct owner *owner, uint64_t size, struct error *error) {
    uint64_t capacity = owner->store->device->info.memory;
    struct buffer *buffer = NULL;
    if (size > capacity)
        error_set(error, UOPD_NO_MEMORY,
                  "out of device memory: %lu MiB of scratch were asked for, and it has %lu",
                  size >> 20, capacity >> 20);
    else if ((buffer = object_create(owner, sizeof *buffer, (struct usage){0}, NULL, error)))
        buffer->size = size, buffer->scratch = true;
    return buffer;
}

struct buffer *buffer_create_window(struct owner *owner, struct buffer *whole, uint64_t offset,
                                    uint64_t size, struct error *error) {
    struct buffer *window = object_create(owner, sizeof *window, (struct usage){0}, destroy, error);
    if (!window) return NULL;
    window->block.address = whole->block.address + offset;
    window->size = size;
    window->whole = object_hold(whole);
    return window;
}

void buffer_seal(struct buffer *buffer) {
    buffer->object.owner->store->seals += !buffer->sealed;
    buffer->sealed = true;
}

static struct buffer *find(const struct ids *ids, const struct uopd_view *view, enum use use,
                           struct error *error) {
    if (view->buffer <= WIRE_MAX_ID || use == USE_CALL)
        return ids_find(ids, ID_BUFFER, view->buffer, error);
    const struct scope *scope = ids_find(ids, ID_ATTACHMENT, view->buffer - WIRE_MAX_ID, error);
    return scope ? ids_find(&scope->ids, ID_BUFFER, view->input + 1UL, error) : NULL;
}

struct buffer *buffer_of_view(const struct ids *ids, const struct uopd_view *view, enum use use,
                              struct error *error) {
    struct buffer *buffer = find(ids, view, use, error);
    if (!buffer) return NULL;
    if (view->offset > buffer->size || view->size > buffer->size - view->offset)
        error_set(error, UOPD_INVALID, "%lu bytes at offset %lu are outside buffer %u (%lu bytes)",
                  view->size, view->offset, view->buffer, buffer->size);
    else if (buffer->scratch && use != USE_CALL)
        error_set(error, UOPD_INVALID, "buffer %u is scratch, which holds nothing between runs",
                  view->buffer);
    else if (buffer->sealed && use == USE_WRITE)
        error_set(error, UOPD_INVALID, "buffer %u is sealed, and so can only be read",
                  view->buffer);
    else
        return buffer;
    return NULL;
}

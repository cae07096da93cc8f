#include "daemon/store/attachment.h"

#include <string.h>

static void end_lease(const struct lease *lease, struct state_pool *pool) {
    if (lease->slot) numbers_give(&pool->slots, lease->slot);
    for (uint32_t i = lease->page_count; i-- > 0;) numbers_give(&pool->pages, lease->pages[i]);
}

static void destroy_attachment(struct object *object) {
    struct attachment *attachment = (struct attachment *)object;
    ids_clear(&attachment->scope.ids);
    list_remove(&attachment->node);
    end_lease(&attachment->lease, &attachment->model->pool);
    object_release(attachment->origin);
    object_release(attachment->gathering);
    object_release(attachment->model);
}

struct attachment *attachment_create(struct owner *owner, struct model *model,
                                     const struct attachment *old, struct error *error) {
    struct usage tables = {.host_memory =
                               2 * sizeof(void *) * (model->part_count + model->entry_count)};
    uint32_t entries = old ? old->entry_count : model->callable_count;
    uint32_t keys = entries + (old ? old->array_count : model->array_count);
    size_t arrays = keys * sizeof(uint64_t) + pages_for(model->pool.positions) * sizeof(uint32_t);
    struct attachment *attachment =
        object_create(owner, sizeof *attachment + arrays, tables, destroy_attachment, error);
    if (!attachment) return NULL;
    attachment->model = object_hold(model);
    attachment->gathering = object_hold(model->gathering);
    attachment->first_model = old ? old->first_model : model->serial;
    attachment->keys = (uint64_t *)(attachment + 1);
    attachment->lease.pages = (uint32_t *)(attachment->keys + keys);
    attachment->entry_count = entries, attachment->array_count = keys - entries;
    if (old) {
        memcpy(attachment->keys, old->keys, keys * sizeof *old->keys);
        attachment->seed = old->seed;
    } else {
        for (uint32_t i = 0; i < keys; i++)
            attachment->keys[model->keys[i].place] = model->keys[i].key;
    }
    return attachment;
}

bool attachment_fits(const struct attachment *attachment, const struct model *model) {
    for (uint32_t i = 0; i < attachment->entry_count; i++)
        if (model_place_of(model, attachment->keys[i]) >= model->callable_count) return false;
    return true;
}

/* From a place in the first model to that in the present one. */
static uint32_t present_place(const struct attachment *attachment, uint32_t place) {
    if (attachment->first_model == attachment->model->serial) return place;
    return model_place_of(attachment->model, attachment->keys[place]);
}

bool attachment_find_entry(const struct attachment *attachment, uint32_t *index,
                           struct error *error) {
    if (*index >= attachment->entry_count)
        return fail(error, UOPD_INVALID, "model \"%s\" has no entry %u", attachment->model->name,
                    *index);
    *index = present_place(attachment, *index);
    return true;
}

bool attachment_find_view(const struct attachment *attachment, struct uopd_view *view,
                          struct error *error) {
    const struct model *model = attachment->model;
    uint32_t index = view->input ^ WIRE_PRESENT_ARRAY;
    if (view->input < attachment->array_count)
        index = present_place(attachment, attachment->entry_count + view->input) -
                model->callable_count;
    if (index >= model->array_count)
        return fail(error, UOPD_INVALID,
                    "model \"%s\" has no such array; if it was loaded again, attach again",
                    model->name);
    const struct wire_array *array = &model->arrays[index];
    if (view->offset > array->size || view->size > array->size - view->offset)
        return fail(error, UOPD_INVALID, "%lu bytes at offset %lu are outside an array of %lu",
                    view->size, view->offset, array->size);
    view->input = array->buffer;
    view->offset += array->offset;
    return true;
}

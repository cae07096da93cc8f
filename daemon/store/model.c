#include "daemon/store/model.h"

#include <stdlib.h>
#include <string.h>

static void destroy_model(struct object *object) {
    struct model *model = (struct model *)object;
    list_remove(&model->node);
    for (uint32_t i = 0; i < model->entry_count; i++) object_release(model->entries[i].plan);
    for (uint32_t i = 0; i < model->part_count; i++) object_release(model->parts[i].initial);
}

static size_t lay_out(struct model *model, const struct model_description *description,
                      size_t slots) {
    size_t size = sizeof *model;
    LAY_OUT(model, parts, description->header.buffer_count, size);
    LAY_OUT(model, entries, description->header.entry_count, size);
    LAY_OUT(model, slot_parts, slots, size);
    LAY_OUT(model, ports, description->header.port_count, size);
    LAY_OUT(model, arrays, description->header.array_count, size);
    LAY_OUT(model, keys, (size_t)description->header.entry_count + description->header.array_count,
            size);
    LAY_OUT(model, pool.slots.free, description->header.pool.slots, size);
    LAY_OUT(model, pool.pages.free, description->header.pool.pages, size);
    LAY_OUT(model, pool.paged, description->header.buffer_count, size);
    LAY_OUT(model, text, description->text.size, size);
    return size;
}

/* The model writes to a pool through a window, and whoever made that no longer can. */
static bool read_pool_part(struct model *model, struct model_part *part, struct buffer *buffer,
                           struct error *error) {
    if (buffer->sealed) return fail(error, UOPD_INVALID, "a pool cannot be a sealed buffer");
    part->initial = buffer_create_window(model->object.owner, buffer, 0, buffer->size, error);
    part->shared = part->is_pool = true;
    return part->initial;
}

/* Notes in the buffer which part it is. */
static bool read_part(struct model *model, const struct ids *ids,
                      const struct wire_model_buffer *given, uint64_t visit, struct error *error) {
    struct model_part *part = &model->parts[model->part_count++];
    if (!given->buffer && given->role == ROLE_ZEROS && given->pool && given->lines)
        return part->size = given->size, true;
    struct buffer *buffer = ids_find(ids, ID_BUFFER, given->buffer, error);
    if (!buffer) return false;
    if (buffer->visit == visit || buffer->scratch || given->role >= ROLE_COUNT)
        return fail(error, UOPD_INVALID,
                    "buffer %u must be listed once, have a known role, and not be scratch",
                    given->buffer);
    buffer->visit = visit, buffer->index = model->part_count - 1;
    bool kept = given->role != ROLE_ZEROS && given->role != ROLE_PORT;
    part->size = buffer->size;
    model->bytes += kept ? buffer->object.usage.memory : 0;
    if (given->role == ROLE_POOL) return read_pool_part(model, part, buffer, error);
    part->initial = kept ? object_hold(buffer) : NULL;
    part->shared = given->role == ROLE_STORED;
    part->is_seed = given->role == ROLE_SEED && buffer->size == 2 * sizeof(uint32_t);
    model->has_state |= given->role != ROLE_STORED && given->role != ROLE_PORT;
    return true;
}

static bool read_entry(struct model *model, const struct wire_entry *given,
                       const struct binding *binding, uint32_t *parts, uint64_t visit,
                       struct error *error) {
    const struct batch *batch = binding->batch;
    model->entries[model->entry_count++] = (struct model_entry){
        .plan = object_hold(binding->plan), .parts = parts, .reach = given->reach};
    if (!given->roster && ++model->callable_count != model->entry_count)
        return fail(error, UOPD_INVALID, "it has no roster, and so must come before those that do");
    if (batch->input_count) return fail(error, UOPD_INVALID, "its batch must take no inputs");
    for (uint32_t i = 0; i < batch->slot_count; i++) {
        const struct buffer *buffer = binding->buffers[i];
        if (!buffer) continue;
        if (buffer->visit != visit)
            return fail(error, UOPD_INVALID, "its buffer %u is not listed", batch->slots[i].id);
        parts[i] = buffer->index;
        struct model_part *part = &model->parts[buffer->index];
        if (part->shared && !part->is_pool && batch->slots[i].writer)
            part->shared = false, model->has_state = true;
    }
    return true;
}

/* Whether an attachment takes memory for it. */
static bool is_own(const struct model_part *part) {
    return !part->shared && !part->pool;
}

static void measure_calls(struct model *model) {
    for (const struct model_entry *entry = model->entries;
         entry < model->entries + model->entry_count; entry++) {
        const struct batch *batch = entry->plan->batch;
        uint64_t scratch = batch->scratch_size ? pool_rounded(batch->scratch_size) : 0, own = 0;
        for (uint32_t i = 0; i < batch->slot_count; i++)
            if (!batch->slots[i].scratch && is_own(&model->parts[entry->parts[i]]))
                own += pool_rounded(batch->slots[i].size);
        model->scratch_bytes = MAX(model->scratch_bytes, scratch);
        if (!entry->roster) model->call_bytes = MAX(model->call_bytes, scratch + own);
    }
}

/* ---- Arrays and keys ---- */

static int compare_keys(const void *left, const void *right) {
    uint64_t a = ((const struct model_key *)left)->key, b = ((const struct model_key *)right)->key;
    return (a > b) - (a < b);
}

static bool read_arrays(struct model *model, const struct model_description *description,
                        struct error *error) {
    uint32_t entries = model->callable_count;
    for (uint32_t i = 0; i < entries; i++)
        model->keys[i] = (struct model_key){description->entries[i].key, i};
    for (uint32_t i = 0; i < description->header.array_count; i++) {
        struct wire_array array = model->arrays[model->array_count++] = description->arrays[i];
        uint64_t room = array.buffer < model->part_count ? model->parts[array.buffer].size : 0;
        if (array.offset > room || array.size > room - array.offset)
            return fail(error, UOPD_INVALID, "array %u lies outside its buffer", i);
        if (array.buffer < model->part_count && model_hides_part(model, array.buffer))
            return fail(error, UOPD_INVALID, "array %u lies in a pool or in the page table", i);
        model->keys[entries + i] = (struct model_key){array.key, entries + i};
    }
    qsort(model->keys, entries + model->array_count, sizeof *model->keys, compare_keys);
    return true;
}

uint32_t model_place_of(const struct model *model, uint64_t key) {
    const struct model_key *found =
        bsearch(&(struct model_key){.key = key}, model->keys,
                model->callable_count + model->array_count, sizeof *model->keys, compare_keys);
    return found ? found->place : UINT32_MAX;
}

/* ---- Models ---- */

static void bequeath(struct model *model, const struct owner *owner) {
    for (uint32_t i = 0; i < model->part_count; i++) {
        struct buffer *initial = model->parts[i].initial;
        if (!initial) continue;
        buffer_seal(initial->whole ? initial->whole : initial);
        object_bequeath(initial->whole, owner);
        object_bequeath(initial, owner);
    }
    for (uint32_t i = 0; i < model->entry_count; i++) {
        struct batch *batch = model->entries[i].plan->batch;
        for (uint32_t j = 0; j < batch->call_count; j++)
            object_bequeath(batch->calls[j].program, owner);
        object_bequeath(batch, owner);
        object_bequeath(model->entries[i].plan, owner);
    }
    object_bequeath(model, owner);
}

struct model *model_create(struct owner *owner, const struct ids *ids,
                           const struct model_description *description, struct error *error) {
    const struct binding *bindings[WIRE_MAX_ENTRIES];
    size_t slots = 0;
    uint32_t count = description->header.entry_count;
    for (uint32_t i = 0; i < count; i++) {
        if (!(bindings[i] = ids_find(ids, ID_BATCH, description->entries[i].batch, error)))
            return NULL;
        slots += bindings[i]->batch->slot_count;
    }
    struct model *model = object_create(owner, lay_out(NULL, description, slots), (struct usage){0},
                                        destroy_model, error);
    if (!model) return NULL;
    lay_out(model, description, slots);
    memcpy(model->name, description->header.name, sizeof model->name);
    model->text_size = description->text.size;
    memcpy(model->text, description->text.data, model->text_size);

    uint64_t visit = model->serial = ++owner->store->visits;
    bool ok = true;
    for (uint32_t i = 0; ok && i < description->header.buffer_count; i++)
        ok = read_part(model, ids, &description->buffers[i], visit, error);
    uint32_t *parts = model->slot_parts;
    for (uint32_t i = 0; ok && i < count; parts += bindings[i++]->batch->slot_count)
        ok = read_entry(model, &description->entries[i], bindings[i], parts, visit, error) ||
             fail_at(error, "entry %u", i);
    if (!ok || !model_read_pool(model, description, error) ||
        !model_read_families(model, description, error) || !read_arrays(model, description, error))
        return object_release(model), NULL;
    measure_calls(model);
    bequeath(model, owner);
    return model;
}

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
    LAY_OUT(model, text, description->text.size, size);
    return size;
}

/* Notes in each buffer which part it is. */
static bool read_parts(struct model *model, const struct ids *ids,
                       const struct model_description *description, uint64_t visit,
                       struct error *error) {
    for (uint32_t i = 0; i < description->header.buffer_count; i++) {
        struct wire_model_buffer given = description->buffers[i];
        struct buffer *buffer = ids_find(ids, ID_BUFFER, given.buffer, error);
        if (!buffer) return false;
        if (buffer->visit == visit || buffer->scratch || given.role >= ROLE_COUNT)
            return fail(error, UOPD_INVALID,
                        "buffer %u must be listed once, have a known role, and not be scratch",
                        given.buffer);
        buffer->visit = visit, buffer->index = i;
        bool kept =
            given.role == ROLE_STORED || given.role == ROLE_STATE || given.role == ROLE_SEED;
        model->parts[model->part_count++] = (struct model_part){
            kept ? object_hold(buffer) : NULL, buffer->size, given.role == ROLE_STORED,
            given.role == ROLE_SEED && buffer->size == 2 * sizeof(uint32_t)};
        model->has_state |= given.role != ROLE_STORED && given.role != ROLE_PORT;
        model->bytes += kept ? buffer->object.usage.memory : 0;
    }
    return true;
}

static bool read_entry(struct model *model, const struct binding *binding, uint32_t *parts,
                       uint64_t visit, struct error *error) {
    const struct batch *batch = binding->batch;
    model->entries[model->entry_count++] =
        (struct model_entry){.plan = object_hold(binding->plan), .parts = parts};
    if (batch->input_count) return fail(error, UOPD_INVALID, "its batch must take no inputs");
    for (uint32_t i = 0; i < batch->slot_count; i++) {
        const struct buffer *buffer = binding->buffers[i];
        if (!buffer) continue;
        if (buffer->visit != visit)
            return fail(error, UOPD_INVALID, "its buffer %u is not listed", batch->slots[i].id);
        parts[i] = buffer->index;
        struct model_part *part = &model->parts[buffer->index];
        if (part->shared && batch->slots[i].writer) part->shared = false, model->has_state = true;
    }
    return true;
}

static void measure_calls(struct model *model) {
    for (const struct model_entry *entry = model->entries;
         entry < model->entries + model->entry_count; entry++) {
        const struct batch *batch = entry->plan->batch;
        uint64_t scratch = batch->scratch_size ? pool_rounded(batch->scratch_size) : 0, own = 0;
        for (uint32_t i = 0; i < batch->slot_count; i++)
            if (!batch->slots[i].scratch && !model->parts[entry->parts[i]].shared)
                own += pool_rounded(batch->slots[i].size);
        model->scratch_bytes = MAX(model->scratch_bytes, scratch);
        model->call_bytes = MAX(model->call_bytes, scratch + own);
    }
}

/* ---- Arrays and keys ---- */

static int compare_keys(const void *left, const void *right) {
    uint64_t a = ((const struct model_key *)left)->key, b = ((const struct model_key *)right)->key;
    return (a > b) - (a < b);
}

static bool read_arrays(struct model *model, const struct model_description *description,
                        struct error *error) {
    for (uint32_t i = 0; i < model->entry_count; i++)
        model->keys[i] = (struct model_key){description->entries[i].key, i};
    for (uint32_t i = 0; i < description->header.array_count; i++) {
        struct wire_array array = model->arrays[model->array_count++] = description->arrays[i];
        uint64_t room = array.buffer < model->part_count ? model->parts[array.buffer].size : 0;
        if (array.offset > room || array.size > room - array.offset)
            return fail(error, UOPD_INVALID, "array %u lies outside its buffer", i);
        model->keys[model->entry_count + i] = (struct model_key){array.key, model->entry_count + i};
    }
    qsort(model->keys, model->entry_count + model->array_count, sizeof *model->keys, compare_keys);
    return true;
}

/* The place of what has the key, or UINT32_MAX. */
static uint32_t place_of(const struct model *model, uint64_t key) {
    const struct model_key *found =
        bsearch(&(struct model_key){.key = key}, model->keys,
                model->entry_count + model->array_count, sizeof *model->keys, compare_keys);
    return found ? found->place : UINT32_MAX;
}

/* ---- Families ---- */

static bool is_whole_rows(const struct model *model, const struct wire_port *port, uint32_t rows) {
    if (port->buffer >= model->part_count || !port->outer || !port->size) return false;
    const struct model_part *part = &model->parts[port->buffer];
    return !part->initial && port->offset <= part->size &&
           port->size <= part->size - port->offset &&
           port->size % ((uint64_t)port->outer * rows) == 0;
}

static bool are_kin(const struct model_entry *entry, const struct model_entry *other) {
    bool kin = entry->input_count == other->input_count &&
               entry->output_count == other->output_count &&
               entry->plan->batch->variable_count == other->plan->batch->variable_count;
    for (uint32_t i = 0; kin && i < entry->input_count + entry->output_count; i++)
        kin = entry->ports[i].outer == other->ports[i].outer &&
              entry->ports[i].size / entry->rows == other->ports[i].size / other->rows;
    return kin;
}

static bool check_family(const struct model *model, const struct model_entry *entry,
                         struct error *error) {
    enum { MAX_PIECES = 1024 }; /* that one call's rows lie in */
    uint64_t pieces = 0;
    if (model->has_state) return fail(error, UOPD_INVALID, "calls with state cannot run together");
    for (uint32_t i = 0; i < entry->input_count + entry->output_count; i++) {
        if (!entry->rows || entry->rows > WIRE_MAX_ROWS ||
            !is_whole_rows(model, &entry->ports[i], entry->rows))
            return fail(error, UOPD_INVALID, "port %u is not whole rows of a port's buffer", i);
        pieces += entry->ports[i].outer;
    }
    if (!pieces || pieces > MAX_PIECES)
        return fail(error, UOPD_LIMIT,
                    "a row lies in %lu pieces, but calls that run together have 1 to %d; "
                    "choose an earlier axis",
                    pieces, MAX_PIECES);
    const struct model_entry *first = model->entries;
    while (first->family != entry->family) first++;
    return are_kin(entry, first) || fail(error, UOPD_INVALID, "its rows are not its family's");
}

static bool read_families(struct model *model, const struct model_description *description,
                          struct error *error) {
    uint64_t taken = 0;
    memcpy(model->ports, description->ports, description->header.port_count * sizeof *model->ports);
    for (uint32_t i = 0; i < model->entry_count; i++) {
        const struct wire_entry *given = &description->entries[i];
        struct model_entry *entry = &model->entries[i];
        if (!given->family) continue;
        entry->family = given->family, entry->rows = given->rows;
        entry->input_count = given->input_count, entry->output_count = given->output_count;
        entry->ports = model->ports + taken;
        taken += (uint64_t)given->input_count + given->output_count;
        if (taken > description->header.port_count)
            return fail(error, UOPD_INVALID, "the entries have more ports than are listed");
        if (!check_family(model, entry, error)) return fail_at(error, "entry %u", i);
        model->has_families = true;
    }
    return true;
}

/* ---- Models ---- */

static void bequeath(struct model *model, const struct owner *owner) {
    for (uint32_t i = 0; i < model->part_count; i++) {
        if (model->parts[i].initial) buffer_seal(model->parts[i].initial);
        object_bequeath(model->parts[i].initial, owner);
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
    bool ok = read_parts(model, ids, description, visit, error);
    uint32_t *parts = model->slot_parts;
    for (uint32_t i = 0; ok && i < count; parts += bindings[i++]->batch->slot_count)
        ok = read_entry(model, bindings[i], parts, visit, error) || fail_at(error, "entry %u", i);
    if (!ok || !read_families(model, description, error) || !read_arrays(model, description, error))
        return object_release(model), NULL;
    measure_calls(model);
    bequeath(model, owner);
    return model;
}

/* ---- Attachments ---- */

static void destroy_attachment(struct object *object) {
    struct attachment *attachment = (struct attachment *)object;
    ids_clear(&attachment->scope.ids);
    list_remove(&attachment->node);
    object_release(attachment->model);
}

struct attachment *attachment_create(struct owner *owner, struct model *model,
                                     const struct attachment *old, struct error *error) {
    struct usage tables = {.host_memory =
                               2 * sizeof(void *) * (model->part_count + model->entry_count)};
    uint32_t entries = old ? old->entry_count : model->entry_count;
    uint32_t keys = entries + (old ? old->array_count : model->array_count);
    struct attachment *attachment = object_create(
        owner, sizeof *attachment + keys * sizeof(uint64_t), tables, destroy_attachment, error);
    if (!attachment) return NULL;
    attachment->model = object_hold(model);
    attachment->first_model = old ? old->first_model : model->serial;
    attachment->keys = (uint64_t *)(attachment + 1);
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
        if (place_of(model, attachment->keys[i]) >= model->entry_count) return false;
    return true;
}

/* From a place in the first model to that in the present one. */
static uint32_t present_place(const struct attachment *attachment, uint32_t place) {
    if (attachment->first_model == attachment->model->serial) return place;
    return place_of(attachment->model, attachment->keys[place]);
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
        index =
            present_place(attachment, attachment->entry_count + view->input) - model->entry_count;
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

#include "daemon/store/model.h"

#include <string.h>

static void destroy_model(struct object *object) {
    struct model *model = (struct model *)object;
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
        bool kept = given.role == ROLE_STORED || given.role == ROLE_STATE;
        model->parts[model->part_count++] = (struct model_part){
            kept ? object_hold(buffer) : NULL, buffer->size, given.role == ROLE_STORED};
        model->has_state |= given.role == ROLE_STATE || given.role == ROLE_ZEROS;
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
    model->shared = description->header.shared;
    model->text_size = description->text.size;
    memcpy(model->text, description->text.data, model->text_size);

    uint64_t visit = model->serial = ++owner->store->visits;
    bool ok = read_parts(model, ids, description, visit, error);
    uint32_t *parts = model->slot_parts;
    for (uint32_t i = 0; ok && i < count; parts += bindings[i++]->batch->slot_count)
        ok = read_entry(model, bindings[i], parts, visit, error) || fail_at(error, "entry %u", i);
    if (!ok || !read_families(model, description, error)) return object_release(model), NULL;
    bequeath(model, owner);
    return model;
}

bool model_can_stand_for(const struct model *model, const struct model *other) {
    bool alike = model->object.owner == other->object.owner &&
                 model->has_state == other->has_state && model->part_count == other->part_count &&
                 model->entry_count == other->entry_count && model->text_size == other->text_size &&
                 memcmp(model->text, other->text, model->text_size) == 0;
    for (uint32_t i = 0; alike && i < model->part_count; i++)
        alike = model->parts[i].size == other->parts[i].size &&
                !model->parts[i].initial == !other->parts[i].initial;
    return alike;
}

/* ---- Attachments ---- */

static void destroy_attachment(struct object *object) {
    struct attachment *attachment = (struct attachment *)object;
    ids_clear(&attachment->scope.ids);
    attachment->model->attachments--;
    object_release(attachment->model);
}

struct attachment *attachment_create(struct owner *owner, struct model *model,
                                     struct error *error) {
    struct usage tables = {.host_memory =
                               2 * sizeof(void *) * (model->part_count + model->entry_count)};
    struct attachment *attachment =
        object_create(owner, sizeof *attachment, tables, destroy_attachment, error);
    if (!attachment) return NULL;
    attachment->model = object_hold(model);
    model->attachments++;
    return attachment;
}

bool attachment_take_ports(struct attachment *attachment, const struct attachment *old,
                           struct error *error) {
    for (uint32_t i = 0; i < old->model->part_count; i++) {
        struct buffer *buffer = ids_get(&old->scope.ids, ID_BUFFER, i + 1);
        if (!buffer || old->model->parts[i].initial) continue;
        void **vacancy = ids_vacancy(&attachment->scope.ids, ID_BUFFER, i + 1, error);
        if (!vacancy) return false;
        *vacancy = object_hold(buffer);
    }
    return true;
}

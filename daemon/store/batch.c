#include "daemon/store/batch.h"

#include <string.h>

#include "daemon/verify/arguments.h"

enum { SLOT_ALIGNMENT = 256 }; /* as of every block in the pool */

/* A batch in the making. */
struct reader {
    struct batch *batch;
    const struct ids *ids;
    uint64_t visit;
};

static void destroy(struct object *object) {
    struct batch *batch = (struct batch *)object;
    for (uint32_t i = 0; i < batch->call_count; i++)
        if (batch->calls[i].program) stored_program_unpin(batch->calls[i].program);
}

static size_t lay_out(struct batch *batch, const struct uopd_batch *description) {
    size_t size = sizeof *batch;
    LAY_OUT(batch, calls, description->call_count, size);
    LAY_OUT(batch, views, description->view_count, size);
    LAY_OUT(batch, scalars, description->scalar_count, size);
    LAY_OUT(batch, varying, description->call_count, size);
    LAY_OUT(batch, slots, description->input_count + description->view_count, size);
    return size;
}

bool batch_fail_at(const struct batch *batch, const struct call *call, struct error *error) {
    return fail_at(error, "call %td (%s)", call - batch->calls, call_name(call));
}

/* With no addresses, slots are taken to be aligned and apart. */
static uint64_t address_of(const struct view *view, const uint64_t *addresses) {
    return (addresses ? addresses[view->slot] : 0) + view->offset;
}

static bool check_copy(const struct call *call, const uint64_t *addresses, struct shape *shape,
                       struct error *error) {
    const struct view *target = call->views, *source = target + 1;
    if (target->size != source->size)
        return fail(error, UOPD_INVALID, "it copies %lu bytes to a view of %lu", source->size,
                    target->size);
    uint64_t to = address_of(target, addresses), from = address_of(source, addresses);
    bool comparable = addresses || target->slot == source->slot;
    uint64_t distance = comparable ? MAX(to, from) - MIN(to, from) : UINT64_MAX;
    if (distance && distance < target->size)
        return fail(error, UOPD_INVALID, "its source and target overlap");
    shape->grid.blocks = distance ? (uint32_t)DIVIDE_UP(target->size, COPY_BLOCK_BYTES) : 0;
    return true;
}

bool call_check_views(const struct call *call, const uint64_t *addresses, struct shape *shape,
                      struct error *error) {
    if (!call->program) return check_copy(call, addresses, shape, error);
    shape->misaligned = false;
    for (uint32_t i = 0; i < call->view_count; i++)
        if (!verify_view(&call->program->verified, i, address_of(&call->views[i], addresses),
                         call->views[i].size, &shape->misaligned, error))
            return false;
    return true;
}

bool call_check_scalars(const struct call *call, const int64_t *variables, struct shape *shape,
                        struct error *error) {
    if (!call->program) return true;
    int64_t values[PROGRAM_MAX_ARGUMENTS];
    for (uint32_t i = 0; i < call->scalar_count; i++)
        values[i] = variables ? scalar_value(&call->scalars[i], variables) : call->scalars[i].value;
    if (!stored_program_grid(call->program, values, &shape->grid, error)) return false;
    if (call->block_limit) shape->grid.blocks = MIN(shape->grid.blocks, call->block_limit);
    return true;
}

/* Finds the slot that a view lies in, and adds it if it is new. */
static struct slot *find_slot(struct reader *reader, const struct uopd_view *view,
                              struct error *error) {
    struct batch *batch = reader->batch;
    if (view->buffer) {
        struct buffer *buffer = buffer_of_view(reader->ids, view, USE_CALL, error);
        if (!buffer) return NULL;
        if (buffer->visit != reader->visit) {
            buffer->visit = reader->visit;
            buffer->index = batch->slot_count++;
            batch->slots[buffer->index] =
                (struct slot){.size = buffer->size, .id = view->buffer, .scratch = buffer->scratch};
        }
        return &batch->slots[buffer->index];
    }
    uint64_t most = batch->object.owner->store->device->info.memory;
    if (view->input >= batch->input_count)
        error_set(error, UOPD_INVALID, "there is no input %u: the batch has %u", view->input,
                  batch->input_count);
    else if (view->offset > most || view->size > most - view->offset)
        error_set(error, UOPD_INVALID, "%lu bytes at offset %lu fit in no buffer", view->size,
                  view->offset);
    else
        return &batch->slots[view->input];
    return NULL;
}

static bool read_views(struct reader *reader, struct call *call, const struct uopd_view *given,
                       struct error *error) {
    struct batch *batch = reader->batch;
    call->views = batch->views + batch->view_count;
    for (uint32_t i = 0; i < call->view_count; i++) {
        struct slot *slot = find_slot(reader, &given[i], error);
        if (!slot) return fail_at(error, "view %u", i);
        batch->views[batch->view_count++] =
            (struct view){(uint32_t)(slot - batch->slots), given[i].offset, given[i].size};
        slot->size = MAX(slot->size, given[i].offset + given[i].size);
        bool writes = call->program ? verified_writes(&call->program->verified, i) : i == 0;
        if (writes && !slot->writer) slot->writer = batch->call_count;
        call->has_inputs |= !given[i].buffer;
    }
    return true;
}

static bool read_call(struct reader *reader, struct call *call, const struct uopd_call *given,
                      const struct uopd_view *views, struct error *error) {
    struct batch *batch = reader->batch;
    call->view_count = call->program ? (uint16_t)call->program->verified.buffer_count : 2;
    call->scalar_count = call->program ? (uint16_t)call->program->verified.scalar_count : 0;
    if (given->view_count != call->view_count || given->scalar_count != call->scalar_count)
        return fail(error, UOPD_INVALID,
                    "it takes %u views and %u scalars, but was given %u and %u", call->view_count,
                    call->scalar_count, given->view_count, given->scalar_count);
    if (!read_views(reader, call, views, error)) return false;
    for (uint32_t i = 0; i < call->scalar_count; i++) {
        uint64_t variable = call->scalars[i].variable;
        if (variable > batch->variable_count)
            return fail(error, UOPD_INVALID, "there is no variable %lu: the batch has %u", variable,
                        batch->variable_count);
        call->has_variables |= variable != 0;
    }
    if (call->has_inputs || call->has_variables) {
        call->varying = batch->varying_count;
        batch->varying[batch->varying_count++] = batch->call_count - 1;
    }
    return (call->has_inputs || call_check_views(call, NULL, &call->shape, error)) &&
           (call->has_variables || call_check_scalars(call, NULL, &call->shape, error));
}

static bool read_calls(struct reader *reader, const struct uopd_batch *description,
                       struct error *error) {
    struct batch *batch = reader->batch;
    const struct uopd_scalar *scalars = batch->scalars;
    for (uint32_t i = 0; i < description->call_count; i++) {
        const struct uopd_call *given = &description->calls[i];
        struct call *call = &batch->calls[batch->call_count++];
        if (given->program) {
            call->program = ids_find(reader->ids, ID_PROGRAM, given->program, error);
            if (!call->program) return false;
            stored_program_pin(call->program);
            batch->pause_bytes = MAX(batch->pause_bytes, call->program->pause_bytes);
        }
        call->scalars = scalars;
        call->block_limit = given->block_limit;
        if (!read_call(reader, call, given, description->views + batch->view_count, error))
            return batch_fail_at(batch, call, error);
        scalars += call->scalar_count;
    }
    return true;
}

static void lay_slots_end_to_end(struct batch *batch) {
    uint64_t end = batch->pause_bytes * batch->object.owner->store->device->info.workgroups;
    for (unsigned pass = 0; pass < 2; pass++) {
        for (struct slot *slot = batch->slots; slot < batch->slots + batch->slot_count; slot++)
            if (slot->scratch == (pass == 0))
                slot->origin = end, end += ROUND_UP(slot->size, SLOT_ALIGNMENT);
        if (pass == 0) batch->scratch_size = end;
    }
}

struct batch *batch_create(struct owner *owner, const struct ids *ids,
                           const struct uopd_batch *description, struct error *error) {
    struct batch *batch =
        object_create(owner, lay_out(NULL, description), (struct usage){0}, destroy, error);
    if (!batch) return NULL;
    lay_out(batch, description);
    batch->slot_count = batch->input_count = description->input_count;
    batch->variable_count = description->variable_count;
    if (description->scalar_count)
        memcpy(batch->scalars, description->scalars,
               description->scalar_count * sizeof *batch->scalars);
    struct reader reader = {batch, ids, ++owner->store->visits};
    if (!read_calls(&reader, description, error)) {
        object_release(batch);
        return NULL;
    }
    lay_slots_end_to_end(batch);
    return batch;
}

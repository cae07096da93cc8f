#include "daemon/store/binding.h"

#include <string.h>

static void destroy(struct object *object) {
    struct binding *binding = (struct binding *)object;
    for (uint32_t i = 0; i < binding->batch->slot_count; i++) object_release(binding->buffers[i]);
    object_release(binding->aliased);
    object_release(binding->plan);
}

static size_t lay_out(struct binding *binding, const struct batch *batch) {
    size_t size = sizeof *binding;
    LAY_OUT(binding, buffers, batch->slot_count, size);
    LAY_OUT(binding, addresses, batch->slot_count, size);
    LAY_OUT(binding, variables, batch->variable_count, size);
    LAY_OUT(binding, shapes, batch->varying_count, size);
    return size;
}

struct binding *binding_create(struct owner *owner, struct plan *plan, struct error *error) {
    const struct batch *batch = plan->batch;
    struct binding *binding =
        object_create(owner, lay_out(NULL, batch), (struct usage){0}, destroy, error);
    if (!binding) return NULL;
    lay_out(binding, batch);
    binding->batch = batch;
    binding->plan = object_hold(plan);
    for (uint32_t i = 0; i < batch->varying_count; i++)
        binding->shapes[i] = batch->calls[batch->varying[i]].shape;
    return binding;
}

void binding_fill(struct binding *binding, uint32_t slot, struct buffer *buffer) {
    binding->buffers[slot] = object_hold(buffer);
    binding->addresses[slot] = buffer->block.address;
}

struct binding *binding_of_description(struct owner *owner, const struct ids *ids,
                                       const struct uopd_batch *description, struct error *error) {
    struct batch *batch = batch_create(owner, ids, description, error);
    struct plan *plan = batch ? plan_create(owner, batch, NULL, error) : NULL;
    struct binding *binding = plan ? binding_create(owner, plan, error) : NULL;
    for (uint32_t i = description->input_count; binding && i < batch->slot_count; i++)
        if (!batch->slots[i].scratch)
            binding_fill(binding, i, ids_find(ids, ID_BUFFER, batch->slots[i].id, error));
    object_release(plan);
    object_release(batch);
    return binding;
}

void binding_lend_scratch(struct binding *binding, uint64_t address) {
    const struct batch *batch = binding->batch;
    for (uint32_t i = 0; address != binding->scratch && i < batch->slot_count; i++)
        if (batch->slots[i].scratch) binding->addresses[i] = address + batch->slots[i].origin;
    binding->scratch = address;
}

static bool check_seals(struct binding *binding, struct error *error) {
    const struct batch *batch = binding->batch;
    uint64_t seals = binding->object.owner->store->seals;
    for (uint32_t i = 0; seals != binding->seals && i < batch->slot_count; i++) {
        const struct slot *slot = &batch->slots[i];
        if (!slot->writer || !binding->buffers[i] || !binding->buffers[i]->sealed) continue;
        error_set(error, UOPD_INVALID, "it writes to buffer %u, which is sealed", slot->id);
        return batch_fail_at(batch, &batch->calls[slot->writer - 1], error);
    }
    binding->seals = seals;
    return true;
}

/* Names the first view that reaches beyond `size` bytes of an input. */
static bool fail_short_input(const struct batch *batch, uint32_t input, uint64_t size,
                             struct error *error) {
    const struct call *call = batch->calls;
    const struct view *view = batch->views;
    while (view->slot != input || view->offset + view->size <= size) view++;
    while (view >= call->views + call->view_count) call++;
    error_set(error, UOPD_INVALID,
              "view %td is %lu bytes at offset %lu, outside input %u (%lu bytes)",
              view - call->views, view->size, view->offset, input, size);
    return batch_fail_at(batch, call, error);
}

/* `isolated` is found only if the inputs have `moved`. */
static bool bind_inputs(struct binding *binding, const struct ids *ids,
                        const struct uopd_view *inputs, bool *moved, bool *isolated,
                        struct error *error) {
    const struct batch *batch = binding->batch;
    uint64_t visit = ++binding->object.owner->store->visits;
    for (uint32_t i = 0; i < batch->input_count; i++) {
        enum use use = batch->slots[i].writer ? USE_WRITE : USE_READ;
        struct buffer *buffer = buffer_of_view(ids, &inputs[i], use, error);
        if (!buffer) return fail_at(error, "input %u", i);
        if (inputs[i].size < batch->slots[i].size)
            return fail_short_input(batch, i, inputs[i].size, error);
        uint64_t address = buffer->block.address + inputs[i].offset;
        *moved |= binding->addresses[i] != address;
        binding->addresses[i] = address;
        *isolated &= buffer->visit != visit;
        buffer->visit = visit;
    }
    for (uint32_t i = batch->input_count; *moved && i < batch->slot_count; i++)
        *isolated &= !binding->buffers[i] || binding->buffers[i]->visit != visit;
    return true;
}

static bool shape_calls(struct binding *binding, bool moved, struct error *error) {
    const struct batch *batch = binding->batch;
    for (uint32_t i = 0; i < batch->varying_count; i++) {
        const struct call *call = &batch->calls[batch->varying[i]];
        struct shape *shape = &binding->shapes[i];
        bool was_misaligned = shape->misaligned;
        bool ok =
            (!moved || !call->has_inputs ||
             call_check_views(call, binding->addresses, shape, error)) &&
            (!call->has_variables || call_check_scalars(call, binding->variables, shape, error));
        binding->compiled &= shape->misaligned == was_misaligned;
        if (!ok) return batch_fail_at(batch, call, error);
    }
    return true;
}

bool binding_bind(struct binding *binding, const struct ids *ids,
                  const struct uopd_arguments *arguments, struct error *error) {
    static const uint64_t nowhere = 1UL
                                    << 62; /* apart from every buffer, as lent scratch will be */
    const struct batch *batch = binding->batch;
    if (arguments->input_count != batch->input_count ||
        arguments->variable_count != batch->variable_count)
        return fail(error, UOPD_INVALID,
                    "the batch takes %u inputs and %u variables, but was given %u and %u",
                    batch->input_count, batch->variable_count, arguments->input_count,
                    arguments->variable_count);
    bool moved = !binding->bound && batch->input_count, isolated = true;
    binding->bound = false;
    if (batch->variable_count)
        memcpy(binding->variables, arguments->variables, batch->variable_count * sizeof(int64_t));
    if (!check_seals(binding, error) ||
        !bind_inputs(binding, ids, arguments->inputs, &moved, &isolated, error))
        return false;
    if (moved && batch->scratch_size) binding_lend_scratch(binding, nowhere);
    if ((moved || batch->variable_count) && !shape_calls(binding, moved, error)) return false;
    if (moved) {
        object_release(binding->aliased);
        binding->aliased = isolated ? NULL
                                    : plan_create(binding->object.owner, binding->plan->batch,
                                                  binding->addresses, error);
    }
    return binding->bound = !moved || isolated || binding->aliased;
}

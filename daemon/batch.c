#include "daemon/batch.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/plan.h"

static void destroy(struct object *object) {
    struct batch *batch = (struct batch *)object;
    for (struct step *step = batch->steps; step < batch->steps + batch->step_count; step++) {
        for (unsigned i = 0; i < COUNT_OF(step->pinned); i++)
            if (step->pinned[i]) step->pinned[i]->pins--;
        if (step->program) object_release(&step->program->object);
    }
    for (uint32_t i = 0; i < batch->buffer_count; i++) object_release(&batch->buffers[i]->object);
    free(batch);
}

/* Lays a batch's arrays out after it, if there is one, and returns the size of the whole. */
static size_t lay_out(struct batch *batch, const struct uopd_batch *description) {
    size_t size = sizeof *batch;
#define PLACE(array, count, element_size)                                                          \
    if (batch) batch->array = (void *)((char *)batch + size);                                      \
    size += (size_t)(count) * (element_size)
    PLACE(steps, description->call_count, sizeof(struct step));
    PLACE(views, description->view_count, sizeof(struct uopd_view));
    PLACE(scalars, description->scalar_count, sizeof(struct uopd_scalar));
    PLACE(addresses, description->view_count, sizeof(uint64_t));
    PLACE(values, description->scalar_count, sizeof(int64_t));
    PLACE(buffers, description->view_count, sizeof(struct buffer *));
    PLACE(inputs, description->input_count, sizeof(struct span));
    return size;
}

static bool bind_copy(const struct batch *batch, struct step *step, struct error *error) {
    const uint64_t *addresses = batch->addresses + step->first_view;
    const struct uopd_view *views = batch->views + step->first_view;
    if (views[0].size != views[1].size)
        return fail(error, UOPD_INVALID, "it copies %lu bytes to a view of %lu", views[1].size,
                    views[0].size);
    uint64_t distance = MAX(addresses[0], addresses[1]) - MIN(addresses[0], addresses[1]);
    if (distance && distance < views[0].size)
        return fail(error, UOPD_INVALID, "its source and target overlap");
    step->grid.blocks = distance ? (uint32_t)DIVIDE_UP(views[0].size, COPY_BLOCK_BYTES) : 0;
    return true;
}

static bool bind_views(struct batch *batch, struct step *step, struct error *error) {
    step->misaligned = false;
    for (uint32_t i = 0; i < step->view_count; i++) {
        const struct uopd_view *view = &batch->views[step->first_view + i];
        uint64_t *address = &batch->addresses[step->first_view + i];
        if (!view->buffer) {
            const struct span *input = &batch->inputs[view->input];
            uint64_t size = input->end - input->start;
            if (view->offset > size || view->size > size - view->offset)
                return fail(error, UOPD_INVALID,
                            "view %u is %lu bytes at offset %lu, outside input %u (%lu bytes)", i,
                            view->size, view->offset, view->input, size);
            *address = input->start + view->offset;
        }
        if (!step->program) continue;
        const struct parameter *parameter = &step->program->verified.buffers[i];
        if (view->size < parameter->size)
            return fail(error, UOPD_INVALID, "buffer %u takes %lu bytes, but its view has %lu", i,
                        parameter->size, view->size);
        if (*address % parameter->alignment)
            return fail(error, UOPD_INVALID,
                        "the view for buffer %u does not start at a multiple of %u bytes", i,
                        parameter->alignment);
        step->misaligned |= *address % parameter->vector_alignment != 0;
    }
    return step->program || bind_copy(batch, step, error);
}

static bool bind_scalars(struct batch *batch, struct step *step, const int64_t *variables,
                         struct error *error) {
    if (!step->program) return true;
    for (uint32_t i = step->first_scalar; i < step->first_scalar + step->scalar_count; i++) {
        const struct uopd_scalar *scalar = &batch->scalars[i];
        batch->values[i] = scalar->variable ? variables[scalar->variable - 1] : scalar->value;
    }
    if (!stored_program_grid(step->program, batch->values + step->first_scalar, &step->grid, error))
        return false;
    if (step->block_limit) step->grid.blocks = MIN(step->grid.blocks, step->block_limit);
    return true;
}

static bool resolve_view(struct batch *batch, struct step *step, uint32_t index,
                         struct error *error) {
    const struct uopd_view *view = &batch->views[index];
    if (!view->buffer) {
        step->has_inputs = true;
        return view->input < batch->input_count ||
               fail(error, UOPD_INVALID, "there is no input %u: the batch has %u", view->input,
                    batch->input_count);
    }
    struct buffer *buffer = buffer_of_view(batch->object.owner, view, error);
    if (!buffer) return false;
    buffer->object.references++;
    batch->buffers[batch->buffer_count++] = buffer;
    batch->addresses[index] = buffer->block.address + view->offset;
    return true;
}

static bool resolve_call(struct batch *batch, struct step *step, const struct uopd_call *call,
                         struct error *error) {
    uint32_t views = 2, scalars = 0;
    if (call->program) {
        struct object **slot =
            owner_slot(batch->object.owner, OBJECT_PROGRAM, call->program, error);
        if (!slot) return false;
        step->program = (struct stored_program *)*slot;
        step->program->object.references++;
        views = step->program->verified.buffer_count,
        scalars = step->program->verified.scalar_count;
    }
    if (call->view_count != views || call->scalar_count != scalars)
        return fail(error, UOPD_INVALID,
                    "it takes %u views and %u scalars, but was given %u and %u", views, scalars,
                    call->view_count, call->scalar_count);
    step->view_count = (uint16_t)views, step->scalar_count = (uint16_t)scalars;
    for (uint32_t i = 0; i < views; i++)
        if (!resolve_view(batch, step, step->first_view + i, error))
            return fail_at(error, "view %u", i);
    for (uint32_t i = 0; i < scalars; i++) {
        uint64_t variable = batch->scalars[step->first_scalar + i].variable;
        if (variable > batch->variable_count)
            return fail(error, UOPD_INVALID, "there is no variable %lu: the batch has %u", variable,
                        batch->variable_count);
        step->has_variables |= variable != 0;
    }
    return (step->has_inputs || bind_views(batch, step, error)) &&
           (step->has_variables || bind_scalars(batch, step, NULL, error));
}

static bool locate(const struct step *step, struct error *error) {
    return fail_at(error, "call %u (%s)", step->call, step_name(step));
}

static int by_identity(const void *a, const void *b) {
    uintptr_t first = (uintptr_t) * (struct buffer *const *)a,
              second = (uintptr_t) * (struct buffer *const *)b;
    return (first > second) - (first < second);
}

struct batch *batch_create(struct owner *owner, const struct uopd_batch *description,
                           struct error *error) {
    struct usage usage = {.host_memory = lay_out(NULL, description)};
    if (!owner_affords(owner, usage, error)) return NULL;
    struct batch *batch = calloc(1, usage.host_memory);
    if (!batch) return (void)fail_memory(error), NULL;
    object_init(&batch->object, owner, usage, destroy);
    lay_out(batch, description);
    batch->view_count = description->view_count;
    batch->input_count = description->input_count;
    batch->variable_count = description->variable_count;
    memcpy(batch->views, description->views, description->view_count * sizeof *batch->views);
    memcpy(batch->scalars, description->scalars,
           description->scalar_count * sizeof *batch->scalars);
    for (uint32_t i = 0, view = 0, scalar = 0; i < description->call_count; i++) {
        const struct uopd_call *call = &description->calls[i];
        struct step *step = &batch->steps[batch->step_count++];
        *step = (struct step){.call = i,
                              .first_view = view,
                              .first_scalar = scalar,
                              .block_limit = call->block_limit};
        if (!resolve_call(batch, step, call, error)) {
            if (step->program || !call->program) locate(step, error);
            object_release(&batch->object);
            return NULL;
        }
        view += call->view_count, scalar += call->scalar_count;
    }
    qsort(batch->buffers, batch->buffer_count, sizeof(struct buffer *), by_identity);
    return batch;
}

static bool bind_inputs(struct batch *batch, const struct uopd_view *inputs, bool *moved,
                        bool *isolated, struct error *error) {
    static uint64_t mark;
    mark++;
    for (uint32_t i = 0; i < batch->input_count; i++) {
        struct buffer *buffer = buffer_of_view(batch->object.owner, &inputs[i], error);
        if (!buffer) return fail_at(error, "input %u", i);
        uint64_t start = buffer->block.address + inputs[i].offset;
        *moved |= batch->inputs[i].start != start || batch->inputs[i].end != start + inputs[i].size;
        batch->inputs[i] = (struct span){start, start + inputs[i].size};
        *isolated &= buffer->mark != mark && !bsearch(&buffer, batch->buffers, batch->buffer_count,
                                                      sizeof(struct buffer *), by_identity);
        buffer->mark = mark;
    }
    return true;
}

bool batch_bind(struct batch *batch, const struct uopd_arguments *arguments, struct error *error) {
    if (arguments->input_count != batch->input_count ||
        arguments->variable_count != batch->variable_count)
        return fail(error, UOPD_INVALID,
                    "the batch takes %u inputs and %u variables, but was given %u and %u",
                    batch->input_count, batch->variable_count, arguments->input_count,
                    arguments->variable_count);
    bool moved = !batch->bound, isolated = true;
    batch->bound = false;
    if (!bind_inputs(batch, arguments->inputs, &moved, &isolated, error)) return false;
    for (uint32_t i = 0; i < batch->step_count && (moved || batch->variable_count); i++) {
        struct step *step = &batch->steps[i];
        if ((moved && step->has_inputs && !bind_views(batch, step, error)) ||
            (step->has_variables && !bind_scalars(batch, step, arguments->variables, error)))
            return locate(step, error);
    }
    if (!batch->planned || (moved && !(isolated && batch->isolated))) {
        batch->isolated = isolated;
        batch->planned = plan(batch, error);
    }
    return batch->bound = batch->planned;
}

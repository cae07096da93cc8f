#include "daemon/exec/item.h"

static void write_arguments(const struct binding *binding, const struct call *call, bool compiled,
                            uint64_t *argument) {
    for (uint32_t i = 0; i < call->view_count; i++)
        *argument++ = binding->addresses[call->views[i].slot] + call->views[i].offset +
                      (compiled ? call->program->verified.buffers[i].bias : 0);
    for (uint32_t i = 0; i < call->scalar_count; i++)
        *argument++ = (uint64_t)scalar_value(&call->scalars[i], binding->variables);
    if (!call->program) *argument = call->views->size;
}

void item_of_step(const struct binding *binding, const struct step *step,
                  const struct kernel *kernel, struct item *item) {
    const struct call *call = step->call;
    const struct grid *grid = &binding_shape(binding, call)->grid;
    bool interpreted = call->program && !kernel;
    enum tier tier = interpreted ? TIER_INTERPRETED : TIER_COMPILED;
    *item = (struct item){
        .cells = step->cells,
        .kind = kernel        ? ITEM_COMPILED
                : interpreted ? ITEM_INTERPRETED
                              : ITEM_COPY,
        .flags = ITEM_CANCELLABLE,
        .counter_place = step->counter.place,
        .counter_places = step->counter.end_place - step->counter.place,
        .place = step->place,
        .places = step->places,
        .blocks = grid->blocks,
        .share = DIVIDE_UP(grid->blocks, step->places),
        .chunk = step->chunk[tier],
        .chunk_ns = step->chunk_ns[tier],
        .grid_x = grid->x,
        .grid_y = grid->y,
        .code = kernel        ? kernel->code
                : interpreted ? call->program->code.address
                              : 0,
    };
    if (call->program && call->program->verified.pauses) {
        item->flags |= ITEM_PAUSES;
        ((struct cell *)item)[step->cells - 1] =
            (struct cell){binding->scratch, binding->batch->pause_bytes};
    } else if (kernel && item->share <= item->chunk) {
        item->flags |= ITEM_QUICK;
    }
    write_arguments(binding, call, kernel && call->program, (uint64_t *)(item + 1));
}

void item_add_prefetches(const struct binding *binding, const struct step *step,
                         struct item *item) {
    struct prefetch *prefetch = (struct prefetch *)item + step->cells - step->prefetch_count;
    item->prefetches = step->prefetch_count;
    for (unsigned i = 0; i < step->prefetch_count; i++, prefetch++) {
        *prefetch = step->prefetches[i];
        prefetch->address =
            (binding->addresses[step->prefetch_slots[i]] + prefetch->address) / 16 * 16;
    }
}

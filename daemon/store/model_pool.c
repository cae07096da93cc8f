/* Checks how a model's state lies in its pools. */
#include "daemon/store/model.h"

static bool read_slotted(const struct state_pool *pool, struct model_part *part,
                         struct error *error) {
    part->pitch = part->pool->size / pool->slots.count;
    return (part->pitch >= part->size && part->pitch % POOL_SLOT_ALIGNMENT == 0) ||
           fail(error, UOPD_INVALID,
                "its pool must have %u slots that hold it, each a multiple of %d bytes",
                pool->slots.count, POOL_SLOT_ALIGNMENT);
}

static bool read_paged(const struct state_pool *pool, struct model_part *part,
                       struct error *error) {
    if (!pool->pages.count) return fail(error, UOPD_INVALID, "it is paged, but there are no pages");
    uint64_t cells = (uint64_t)part->lines * pool->positions, width = part->size / cells;
    if (part->size % cells || width < POOL_LEAST_WIDTH)
        return fail(error, UOPD_INVALID,
                    "it must be %u lines of %u positions, with at least %d bytes at each",
                    part->lines, pool->positions, POOL_LEAST_WIDTH);
    part->pitch = width * part->lines * PAGE_POSITIONS;
    return part->pitch == part->pool->size / pool->pages.count ||
           fail(error, UOPD_INVALID, "its pool must have %u pages of %lu bytes", pool->pages.count,
                part->pitch);
}

static bool read_pooled(struct model *model, uint32_t index, const struct wire_model_buffer *given,
                        struct error *error) {
    struct model_part *part = &model->parts[index];
    struct state_pool *pool = &model->pool;
    if (given->pool > model->part_count || !model->parts[given->pool - 1].is_pool ||
        part->is_pool || pool->slots.count < 2)
        return fail(error, UOPD_INVALID, "what it is to lie in is no pool with 2 or more slots");
    part->pool = model->parts[given->pool - 1].initial;
    part->lines = given->lines;
    part->shared = false;
    model->has_state = true;
    if (part->lines) pool->paged[pool->paged_count++] = index;
    return (part->lines ? read_paged : read_slotted)(pool, part, error);
}

static bool check_page_table(const struct model *model, struct error *error) {
    const struct state_pool *pool = &model->pool;
    const struct model_part *table =
        pool->page_table - 1 < model->part_count ? &model->parts[pool->page_table - 1] : NULL;
    return (table && table->pool && !table->lines && !table->initial &&
            table->size >= pages_for(pool->positions) * sizeof(uint32_t)) ||
           fail(error, UOPD_INVALID,
                "the page table must be zeros in a slot, with a u32 for every %d positions",
                PAGE_POSITIONS);
}

bool model_read_pool(struct model *model, const struct model_description *description,
                     struct error *error) {
    const struct wire_pool *given = &description->header.pool;
    struct state_pool *pool = &model->pool;
    numbers_open(&pool->slots, given->slots);
    if (given->pages) {
        numbers_open(&pool->pages, given->pages);
        pool->positions = given->positions, pool->page_table = given->page_table;
        if (pool->positions < PAGE_POSITIONS)
            return fail(error, UOPD_INVALID, "what is paged has at least %d positions",
                        PAGE_POSITIONS);
    }
    for (uint32_t i = 0; i < model->part_count; i++)
        if (description->buffers[i].pool && !read_pooled(model, i, &description->buffers[i], error))
            return fail_at(error, "buffer %u", i);
    if (!given->pages) return true;
    return (pool->paged_count || fail(error, UOPD_INVALID, "it has pages, but nothing is paged")) &&
           check_page_table(model, error);
}

#include "daemon/exec/attached.h"

#include "daemon/exec/pages.h"

/* The seed is a key's second word. */
static enum progress write_seed(struct stream *stream, struct attachment *attachment) {
    const struct buffer *key = ids_get(&attachment->scope.ids, ID_BUFFER, attachment->unseeded);
    if (key && !stream_write(stream, key->block.address + sizeof(uint32_t), &attachment->seed,
                             sizeof attachment->seed, NULL))
        return BLOCKED;
    attachment->unseeded = 0;
    return FINISHED;
}

static struct buffer *buffer_of(const struct attachment *attachment, uint32_t index) {
    return attachment ? ids_get(&attachment->scope.ids, ID_BUFFER, index + 1) : NULL;
}

/* What a part starts as, or NULL for zeros. */
static const struct buffer *original_of(const struct attachment *attachment, uint32_t index) {
    const struct buffer *inherited = buffer_of(attachment->origin, index);
    return inherited && !model_hides_part(attachment->model, index)
               ? inherited
               : attachment->model->parts[index].initial;
}

static enum progress create_in_slot(struct stream *stream, struct attachment *attachment,
                                    uint32_t index, struct buffer **buffer, struct error *error) {
    const struct model_part *part = &attachment->model->parts[index];
    struct numbers *slots = &attachment->model->pool.slots;
    struct lease *lease = &attachment->lease;
    if (!stream_reserve(stream, COPY_CELLS)) return BLOCKED;
    if (!lease->slot && !slots->free_count) /* one that was given up may wait for the device */
        return !stream_is_drained(stream)
                   ? BLOCKED
                   : fail(error, UOPD_NO_MEMORY,
                          "its pool is full, with %u clients; one must reset or leave",
                          numbers_capacity(slots));
    if (!lease->slot) lease->slot = numbers_take(slots);
    *buffer = buffer_create_window(stream->owner, part->pool->whole, lease->slot * part->pitch,
                                   part->size, error);
    if (!*buffer) return FAILED;
    const struct buffer *original = original_of(attachment, index);
    stream_push_copy(stream, (struct copy){(*buffer)->block.address,
                                           original ? original->block.address : 0, part->size});
    return FINISHED;
}

static enum progress create(struct stream *stream, struct attachment *attachment, uint32_t index,
                            struct buffer **buffer, struct error *error) {
    const struct model_part *part = &attachment->model->parts[index];
    const struct buffer *original = original_of(attachment, index);
    if (part->shared) return *buffer = object_hold(part->initial), FINISHED;
    if (part->lines)
        return fail(error, UOPD_INVALID, "an array in pages can only be read and written");
    if (part->pool) return create_in_slot(stream, attachment, index, buffer, error);
    return original ? stream_clone_buffer(stream, original, buffer, error)
                    : stream_create_buffer(stream, part->size, 0, buffer, error);
}

enum progress attached_provide_buffer(struct stream *stream, struct attachment *attachment,
                                      uint32_t index, struct error *error) {
    const struct model *model = attachment->model;
    if (index >= model->part_count)
        return fail(error, UOPD_INVALID, "model \"%s\" has no buffer %u", model->name, index);
    if (attachment->unseeded && write_seed(stream, attachment) == BLOCKED) return BLOCKED;
    if (buffer_of(attachment, index)) return FINISHED;
    void **vacancy = ids_vacancy(&attachment->scope.ids, ID_BUFFER, index + 1, error);
    if (!vacancy) return FAILED;
    struct buffer *buffer = NULL;
    enum progress progress = create(stream, attachment, index, &buffer, error);
    if (progress == FAILED) return fail_at(error, "the state of model \"%s\"", model->name);
    if (progress != FINISHED) return progress;
    *vacancy = buffer;
    attachment->unseeded = model->parts[index].is_seed ? index + 1 : 0;
    return write_seed(stream, attachment);
}

enum progress attached_provide_binding(struct stream *stream, struct callee callee,
                                       struct binding **binding, struct error *error) {
    struct attachment *attachment = callee.attachment;
    struct model *model = attachment->model;
    struct ids *ids = &attachment->scope.ids;
    if (callee.entry >= model->entry_count)
        return fail(error, UOPD_INVALID, "model \"%s\" has no entry %u", model->name, callee.entry);
    if ((*binding = ids_get(ids, ID_BATCH, callee.entry + 1))) return FINISHED;

    const struct model_entry *entry = &model->entries[callee.entry];
    const struct batch *batch = entry->plan->batch;
    for (uint32_t i = 0; i < batch->slot_count; i++) {
        enum progress progress =
            batch->slots[i].scratch
                ? FINISHED
                : attached_provide_buffer(stream, attachment, entry->parts[i], error);
        if (progress != FINISHED) return progress;
    }
    void **vacancy = ids_vacancy(ids, ID_BATCH, callee.entry + 1, error);
    if (!vacancy || !(*vacancy = *binding = binding_create(stream->owner, entry->plan, error)))
        return FAILED;
    for (uint32_t i = 0; i < batch->slot_count; i++) {
        if (batch->slots[i].scratch) continue;
        binding_fill(*binding, i, buffer_of(attachment, entry->parts[i]));
        (*binding)->writes_pool |= batch->slots[i].writer && model->parts[entry->parts[i]].is_pool;
    }
    (*binding)->tally = &model->runs;
    return FINISHED;
}

/* ---- The pool ---- */

/* A shared run reaches into the slot without a binding of the attachment's, and so would otherwise
 * find what the slot's last holder left. */
static enum progress settle(struct stream *stream, struct attachment *attachment,
                            struct error *error) {
    const struct model *model = attachment->model;
    for (uint32_t i = 0; !attachment->lease.is_settled && i < model->part_count; i++) {
        if (!model->parts[i].pool || model->parts[i].lines) continue;
        enum progress progress = attached_provide_buffer(stream, attachment, i, error);
        if (progress != FINISHED) return progress;
    }
    attachment->lease.is_settled = true;
    return FINISHED;
}

enum progress attached_provide_pages(struct stream *stream, struct attachment *attachment,
                                     uint64_t positions, struct error *error) {
    const struct state_pool *pool = &attachment->model->pool;
    enum progress progress = settle(stream, attachment, error);
    if (progress != FINISHED || !pool->pages.count) return progress;
    const struct buffer *table = buffer_of(attachment, pool->page_table - 1);
    return pages_grow(stream, attachment, pages_for(positions), table->block.address, error);
}

static uint64_t reach_of(struct wire_reach reach, const struct binding *binding, uint32_t most) {
    uint64_t positions = MIN(reach.more, most);
    for (uint32_t i = 0; i < MIN(binding->batch->variable_count, POOL_MAX_INTEGERS); i++)
        if (reach.variables >> i & 1) positions += MIN(MAX(binding->variables[i], 0), most);
    return MIN(positions, most);
}

enum progress attached_provide_room(struct stream *stream, struct callee callee,
                                    const struct binding *binding, struct error *error) {
    if (!callee.attachment || !callee.attachment->model->pool.slots.count) return FINISHED;
    const struct model *model = callee.attachment->model;
    uint64_t positions =
        reach_of(model->entries[callee.entry].reach, binding, model->pool.positions);
    return attached_provide_pages(stream, callee.attachment, positions, error);
}

enum progress attached_copy_origin(struct stream *stream, struct attachment *attachment,
                                   struct error *error) {
    const struct attachment *origin = attachment->origin;
    for (uint32_t i = 0; i < attachment->model->part_count; i++) {
        enum progress progress =
            buffer_of(origin, i) ? attached_provide_buffer(stream, attachment, i, error) : FINISHED;
        if (progress != FINISHED) return progress;
    }
    uint64_t positions = (uint64_t)origin->lease.filled * PAGE_POSITIONS;
    return positions ? attached_provide_pages(stream, attachment, positions, error) : FINISHED;
}

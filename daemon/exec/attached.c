#include "daemon/exec/attached.h"

/* The seed is a key's second word. */
static enum progress write_seed(struct stream *stream, struct attachment *attachment) {
    const struct buffer *key = ids_get(&attachment->scope.ids, ID_BUFFER, attachment->unseeded);
    if (key && !stream_write(stream, key->block.address + sizeof(uint32_t), &attachment->seed,
                             sizeof attachment->seed, NULL))
        return BLOCKED;
    attachment->unseeded = 0;
    return FINISHED;
}

enum progress attached_provide_buffer(struct stream *stream, struct attachment *attachment,
                                      uint32_t index, struct error *error) {
    const struct model *model = attachment->model;
    if (index >= model->part_count)
        return fail(error, UOPD_INVALID, "model \"%s\" has no buffer %u", model->name, index);
    if (attachment->unseeded && write_seed(stream, attachment) == BLOCKED) return BLOCKED;
    if (ids_get(&attachment->scope.ids, ID_BUFFER, index + 1)) return FINISHED;
    void **vacancy = ids_vacancy(&attachment->scope.ids, ID_BUFFER, index + 1, error);
    if (!vacancy) return FAILED;
    const struct model_part *part = &model->parts[index];
    struct buffer *buffer = part->shared ? object_hold(part->initial) : NULL;
    enum progress progress = FINISHED;
    if (!part->initial)
        progress = stream_create_buffer(stream, part->size, 0, &buffer, error);
    else if (!part->shared)
        progress = stream_clone_buffer(stream, part->initial, &buffer, error);
    if (progress == FAILED) return fail_at(error, "the state of model \"%s\"", model->name);
    if (progress != FINISHED) return progress;
    *vacancy = buffer;
    attachment->unseeded = part->is_seed ? index + 1 : 0;
    return write_seed(stream, attachment);
}

enum progress attached_provide_binding(struct stream *stream, struct attachment *attachment,
                                       uint32_t index, struct binding **binding,
                                       struct error *error) {
    struct model *model = attachment->model;
    struct ids *ids = &attachment->scope.ids;
    if (index >= model->entry_count)
        return fail(error, UOPD_INVALID, "model \"%s\" has no entry %u", model->name, index);
    if ((*binding = ids_get(ids, ID_BATCH, index + 1))) return FINISHED;

    const struct model_entry *entry = &model->entries[index];
    const struct batch *batch = entry->plan->batch;
    for (uint32_t i = 0; i < batch->slot_count; i++) {
        enum progress progress =
            batch->slots[i].scratch
                ? FINISHED
                : attached_provide_buffer(stream, attachment, entry->parts[i], error);
        if (progress != FINISHED) return progress;
    }
    void **vacancy = ids_vacancy(ids, ID_BATCH, index + 1, error);
    if (!vacancy || !(*vacancy = *binding = binding_create(stream->owner, entry->plan, error)))
        return FAILED;
    for (uint32_t i = 0; i < batch->slot_count; i++)
        if (!batch->slots[i].scratch)
            binding_fill(*binding, i, ids_get(ids, ID_BUFFER, entry->parts[i] + 1));
    (*binding)->tally = &model->runs;
    return FINISHED;
}

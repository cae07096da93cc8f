#include "daemon/exec/backup.h"

enum { ALIGNMENT = 256 };

static uint64_t room_for(const struct slot *slot) {
    return slot->writer && !slot->scratch ? ROUND_UP(slot->size, ALIGNMENT) : 0;
}

static enum progress copy_slots(struct backup *backup, struct stream *stream,
                                const struct binding *binding, bool saving) {
    const struct batch *batch = binding->batch;
    for (; backup->slot < batch->slot_count; backup->slot++) {
        const struct slot *slot = &batch->slots[backup->slot];
        if (!room_for(slot)) continue;
        if (!stream_reserve(stream, COPY_CELLS)) return BLOCKED;
        uint64_t own = binding->addresses[backup->slot];
        uint64_t kept = backup->buffer->block.address + backup->offset;
        channel_copy(&stream->queue->channel, &stream->engine->device, saving ? kept : own,
                     saving ? own : kept, slot->size);
        stream_push(stream, (struct operation){.object = object_hold(backup->buffer)});
        backup->offset += room_for(slot);
    }
    *backup = (struct backup){.buffer = backup->buffer};
    return FINISHED;
}

enum progress backup_save(struct backup *backup, struct stream *stream,
                          const struct binding *binding, struct error *error) {
    uint64_t size = 0;
    for (uint32_t i = 0; !backup->buffer && i < binding->batch->slot_count; i++)
        size += room_for(&binding->batch->slots[i]);
    /* It need not be clean, since only what was copied in is copied out. */
    enum progress progress =
        size ? buffer_create(stream->owner, size, 0, &backup->buffer, error) : FINISHED;
    return progress == FINISHED ? copy_slots(backup, stream, binding, true) : progress;
}

enum progress backup_restore(struct backup *backup, struct stream *stream,
                             const struct binding *binding) {
    return copy_slots(backup, stream, binding, false);
}

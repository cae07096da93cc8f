#include "daemon/transfer.h"

#include <string.h>

#include "daemon/service.h"

static bool stage(struct session *session, uint32_t size, const struct frame *request,
                  struct operation *operation) {
    *operation = (struct operation){.size = size, .concludes = request != NULL};
    if (request) operation->request = *request;
    return queue_reserve(session, WRITE_CELLS) &&
           channel_stage(&session->queue->channel, size, &operation->offset);
}

bool transfer_in(struct session *session, uint64_t address, const void *data, uint32_t size,
                 const struct frame *request) {
    struct operation operation;
    if (!stage(session, size, request, &operation)) return false;
    struct channel *channel = &session->queue->channel;
    if (!channel_write(channel, address, data, size)) {
        memcpy(channel->memory->staging + operation.offset, data, size);
        channel_copy(channel, session->owner.device, address,
                     staging_address(channel, operation.offset), size);
    }
    queue_push(session, operation);
    if (size == WIRE_MAX_DATA) { /* more is coming: let the device start on this meanwhile */
        queue_seal(session->queue);
        channel_ring(channel);
    }
    return true;
}

static void on_staged(struct session *session, const struct operation *operation, uint64_t time) {
    (void)time;
    session_answer(session, &operation->request,
                   session->queue->channel.memory->staging + operation->offset, operation->size);
}

bool transfer_out(struct session *session, uint64_t address, uint32_t size,
                  const struct frame *request) {
    struct operation operation;
    if (!stage(session, size, request, &operation)) return false;
    struct channel *channel = &session->queue->channel;
    channel_copy(channel, session->owner.device, staging_address(channel, operation.offset),
                 address, size);
    operation.on_done = on_staged;
    queue_push(session, operation);
    return true;
}

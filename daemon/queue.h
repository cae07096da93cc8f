/* A queue: a channel, and the operations on it whose ends the host has yet to act on. A session
 * borrows one while it has work on the device. */
#ifndef UOPD_QUEUE_H
#define UOPD_QUEUE_H

#include "daemon/batch.h"
#include "daemon/channel.h"
#include "protocol/wire/wire.h"

enum { QUEUE_OPERATIONS = 1024 };

struct session;

struct operation {
    struct frame request;
    bool concludes; /* it is its request's last, and the answer goes with it */
    bool failed;
    /* Called when the device is past it, at the device's `time`; may be NULL. */
    void (*on_done)(struct session *session, const struct operation *operation, uint64_t time);
    struct object *object; /* a reference that it holds until then; may be NULL */

    uint32_t first_step, end_step; /* if that is a batch, those that it runs */
    uint32_t position;             /* of their first item */
    uint32_t offset, size;         /* of its data in staging */
    struct kernel *trial;          /* its one step is timed, and `size` is its blocks */

    uint64_t receipt, staged;
};

struct queue {
    struct channel channel;
    struct operation operations[QUEUE_OPERATIONS];
    uint64_t head, tail;
    uint64_t lent_at;
    uint64_t head_since; /* when the oldest request became that */
    uint64_t last_time;  /* on the device, of the last operation done */
    uint64_t cancelled_at, lingered_at;
    bool lingers;         /* one of its blocks is in a long loop */
    struct error failure; /* of the operations marked as failed */
    bool failure_told;
    struct session *session; /* NULL while it is free */
};

static inline bool queue_is_empty(const struct queue *queue) {
    return queue->head == queue->tail;
}

/* Whether the session has, or now gets, a queue with room for a few operations and `cells`. */
bool queue_reserve(struct session *session, uint32_t cells);

/* Records an operation that is done when the items appended so far are. */
void queue_push(struct session *session, struct operation operation);

/* Asks for a receipt, unless every operation has one. */
void queue_seal(struct queue *queue);

/* Acts on the operations that are done. Returns whether there were any. */
bool queue_retire(struct session *session);

#define CANCELLED_BY_CLIENT ((struct error){UOPD_CANCELLED, "the client cancelled it"})

/* Fails all that the session has on the device, and stops its programs. */
void queue_cancel(struct session *session, const struct error *why);

/* Hands the queue back if nothing needs it. */
void queue_yield(struct session *session);

#endif

/* A queue: a channel, and the operations on it whose ends the host has yet to act on. There are
 * only as many as the worker has channels, so a stream borrows one while it has work on the device.
 */
#ifndef UOPD_QUEUE_H
#define UOPD_QUEUE_H

#include "daemon/store/plan.h"
#include "daemon/worker/channel.h"

enum { QUEUE_OPERATIONS = 1024 };

/* Stands for one request. The engine only hands it back when that has ended. */
struct ticket {
    uint64_t number;
    bool awaited; /* its success is to be told too, and at once */
    bool timed;   /* it runs compiled, and its result is the nanoseconds that it took */
};

struct operation {
    struct ticket ticket;
    bool concludes; /* it is the last of its ticket's */
    bool failed;

    /* Called at the device's `time`, unless it has failed; may be NULL. */
    void (*on_done)(void *context, const struct operation *operation, uint64_t time);
    void *context;

    /* References that it holds until the device is past it. Each may be NULL. */
    void *object;
    struct plan *plan;

    uint32_t first_step, end_step; /* of the plan */
    uint32_t position;             /* of their first item */
    uint32_t offset, size;         /* of its result in staging */
    struct record *trial;          /* its one step is timed, */
    uint32_t trial_blocks;         /* over so many blocks */

    uint64_t completion, staged;
};

struct queue {
    struct channel channel;
    struct operation operations[QUEUE_OPERATIONS];
    uint64_t head, tail;
    bool lent;
    uint64_t lent_at;
    uint32_t local_bytes; /* the most that an item has needed since then */
    uint64_t head_since;  /* when the oldest request became that */
    uint64_t last_time;   /* on the device, of the last operation done */
    uint64_t cancelled_at;
    struct error failure; /* of the operations marked as failed */
    bool failure_told;
};

static inline bool queue_is_empty(const struct queue *queue) {
    return queue->head == queue->tail;
}

static inline struct operation *queue_at(struct queue *queue, uint64_t number) {
    return &queue->operations[number % QUEUE_OPERATIONS];
}

/* Records an operation that is done when the items appended so far are. */
void queue_push(struct queue *queue, const struct operation *operation, uint64_t now);

/* Asks for a completion, unless every operation has one. */
void queue_complete(struct queue *queue);

/* Marks all its operations as failed. */
void queue_fail(struct queue *queue, const struct error *why);

/* Both say where: for a report from channel_take_fault, and for a worker that does not go on. */
void queue_describe_fault(struct queue *queue, uint64_t fault, struct error *error);
void queue_describe_stall(struct queue *queue, struct error *error);

#endif

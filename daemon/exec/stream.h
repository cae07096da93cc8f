/* A stream: requests that take effect in order, and the unit of fairness on the device.
 *
 * A request that finds no room returns false or BLOCKED, has then done nothing, and is made again
 * on a later tick. One that has a ticket ends in the stream's callback. */
#ifndef UOPD_STREAM_H
#define UOPD_STREAM_H

#include "daemon/exec/engine.h"

struct stream {
    struct engine *engine;
    struct owner *owner; /* pays for its scratch, and has its limits */
    char label[64];      /* for the log */

    /* Hears of an awaited request's `result`, or with `failure` not NULL why there is none. Of the
     * runs that no one awaits, it hears of the first that each failure ends. */
    void (*on_end)(struct stream *stream, struct ticket ticket, const struct error *failure,
                   struct cursor result);

    /* Whatever is under way outside the queue compares these with what they were at its start. */
    uint64_t failures, cancels; /* a cancel counts as both */
    struct error failure;       /* the latest */

    uint64_t id;
    struct node node;         /* in the engine's `busy` or `waiting` */
    struct queue *queue;      /* NULL while it has nothing on the device */
    struct buffer *scratch;   /* which its runs share, for as long as it has the queue */
    bool wants_queue;         /* it asked for one on this tick */
    bool keeps_queue;         /* although that is empty */
    bool is_guest;            /* its queue is beyond its user's share; see lending.c */
    bool needs_share;         /* its run cannot be undone, and so it cannot be a guest */
    bool is_preempted;        /* until it has handed back its queue */
    unsigned preemptions;     /* of its present run */
    uint64_t pushed, retired; /* operations */
    uint64_t running_since;   /* of a run that has started and is not yet all queued, or 0 */
    uint64_t timed_from;      /* the device's time at the start of a timed run */
    uint64_t device_ns;
    struct error uncompiled; /* why a program of its first had to stay in the interpreter */
};

/* The caller then sets `label` and `on_end`. It may be dropped whenever it is at rest. */
void stream_open(struct stream *stream, struct engine *engine, struct owner *owner);

static inline bool stream_is_at_rest(const struct stream *stream) {
    return !stream->node.list;
}

/* Whether the device is past all its operations. */
static inline bool stream_is_drained(const struct stream *stream) {
    return stream->retired == stream->pushed;
}

bool stream_is_traced(const struct stream *stream);

/* Whether another stream has lately had work on the device. */
bool stream_has_company(const struct stream *stream);

/* Acts on the operations that are done. Returns whether there were any. */
bool stream_retire(struct stream *stream);

/* Shows the worker what was queued on this tick, or hands the queue back if nothing needs it. */
void stream_flush(struct stream *stream);

/* Fails all that is under way, and stops its programs. */
void stream_cancel(struct stream *stream, const struct error *why);

/* Stops a guest's programs, and fails nothing. Its queue is then handed back. */
void stream_preempt(struct stream *stream);

/* ---- Requests. A `ticket` may be NULL. ---- */

bool stream_write(struct stream *stream, uint64_t address, const void *data, uint32_t size,
                  const struct ticket *ticket);
bool stream_read(struct stream *stream, uint64_t address, uint32_t size, struct ticket ticket);
bool stream_synchronize(struct stream *stream, struct ticket ticket);

/* Makes a buffer that holds zeros, or with a `tenant` as for pool_take, what that left in it. */
enum progress stream_create_buffer(struct stream *stream, uint64_t size, uint64_t tenant,
                                   struct buffer **buffer, struct error *error);

/* Makes a buffer that holds what `original` does, which must outlast the copying. */
enum progress stream_clone_buffer(struct stream *stream, const struct buffer *original,
                                  struct buffer **buffer, struct error *error);

/* Takes over a reference, and releases it once the device is past all that is queued. */
bool stream_release(struct stream *stream, void *object);

/* ---- Whose turn it is for a queue, from lending.c ---- */

/* Whether its user may have one more queue that is not a guest's. */
bool lending_is_within_share(const struct stream *stream);

/* For a stream that waits. */
bool lending_is_next(const struct stream *stream);

/* Whether a guest whose run has lasted so long is to give up its queue. */
bool lending_is_wanted_back(const struct stream *guest, uint64_t ns);

/* ---- For those that queue items themselves ---- */

/* Whether it has, or now gets, a queue with room for a few operations and `cells`. */
bool stream_reserve(struct stream *stream, uint32_t cells);

/* Whether its queue may now take an item that needs so much local memory. */
bool stream_reserve_local(struct stream *stream, uint32_t bytes);

/* It takes COPY_CELLS. */
void stream_push_copy(struct stream *stream, struct copy copy);

static inline void stream_push(struct stream *stream, struct operation operation) {
    stream->pushed++;
    queue_push(stream->queue, &operation, stream->engine->now);
}

#endif

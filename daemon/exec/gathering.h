/* A gathering runs the calls that wait for one model as one call of a larger entry.
 *
 * The model has one thing on the device at a time, and calls wait only for that: never for each
 * other. So a lone call starts at once, on its own stream. When several have come meanwhile, their
 * inputs are copied into the rows of the gathering's attachment, that runs on a stream of the
 * model's, and the rows of the outputs are copied back. If that takes unusually long, or one of its
 * callers cancels or is killed, it is stopped and each call runs alone.
 *
 * Nothing ticks a gathering but its riders. */
#ifndef UOPD_GATHERING_H
#define UOPD_GATHERING_H

#include "daemon/exec/attached.h"

/* It is a counted object, and the model's owner pays for it. */
struct gathering *gathering_create(struct engine *engine, struct model *model, struct error *error);

enum ride {
    RIDE_BLOCKED,
    RIDE_ALONE, /* the rider is to run the call itself, as it is after a shared run has failed */
    RIDE_DONE,  /* its outputs are in place */
};

/* One call. Starts as {0}, and serves for one after another. */
struct rider {
    struct gathering *gathering; /* NULL between calls */
    struct node node;
    enum ride ride;
    bool put_off; /* a run has left without it, though it was ready */
    struct stream *stream;
    uint64_t cancels; /* the stream's, when it joined */
    struct attachment *attachment;
    const struct model_entry *entry;
    const int64_t *variables;
};

/* The attachment's model has a gathering, and its `entry` a family. The call's inputs are written,
 * or queued on `stream`. All that it is given lasts until it leaves. */
void rider_join(struct rider *rider, struct stream *stream, struct attachment *attachment,
                uint32_t entry, const int64_t *variables);

/* To be rid of a rider, cancel its stream and go on calling this. */
enum ride rider_advance(struct rider *rider);

/* Once it is no longer blocked, and has queued its run if it is alone. It may be between calls. */
void rider_leave(struct rider *rider);

#endif

/* A gathering runs the calls that wait for one model as one call of a larger entry.
 *
 * The model has one thing on the device at a time, and calls wait only for that, and a moment for
 * loops that are between two rounds. So a lone call starts at once, on its own stream. When several
 * have come meanwhile, their inputs are copied into the rows of the gathering's attachment, that
 * runs on a stream of the model's, and the rows of the outputs are copied back. State stays in the
 * model's pool, and a roster tells each row where.
 *
 * A run with no state is stopped if it takes unusually long, or one of its callers cancels or is
 * killed, and each call then runs alone. One that has begun to change state is never run again: it
 * goes on while any caller wants it, and if it fails, they all do.
 *
 * Nothing ticks a gathering but its riders. */
#ifndef UOPD_GATHERING_H
#define UOPD_GATHERING_H

#include "daemon/exec/attached.h"
#include "daemon/exec/run.h"

/* It is a counted object, and the model's owner pays for it. */
struct gathering *gathering_create(struct engine *engine, struct model *model, struct error *error);

enum ride {
    RIDE_BLOCKED,
    RIDE_ALONE,  /* the rider is to run the call itself */
    RIDE_DONE,   /* its outputs are in place */
    RIDE_FAILED, /* and its state may be half changed */
};

/* One call. Starts as {0}, but for `returns`, and serves for one after another. */
struct rider {
    bool returns; /* it is a loop's, and comes back as soon as its round has been delivered */

    struct gathering *gathering; /* NULL once it has left */
    struct node node;
    enum ride ride;
    bool put_off; /* a run has left without it, though it was ready */
    struct stream *stream;
    uint64_t cancels; /* the stream's, when it joined */
    struct attachment *attachment;
    const struct model_entry *entry;
    const int64_t *variables;
    struct error failure;
};

/* For a `run` that has just been started. Its inputs are written, or queued on its stream, and it
 * has its room in the pool. Nothing comes of this unless the callee has a family. */
void rider_join(struct rider *rider, const struct run *run, struct callee callee);

/* In place of run_advance. If it is then FINISHED and `ride` is RIDE_DONE, the run was done by
 * another stream, and so its ticket has not ended. */
enum progress rider_run(struct rider *rider, struct run *run, struct error *error);

/* Whether its next run is about to leave, and would be held up if the daemon stopped to wake the
 * rider's client now. That lasts only a moment. */
bool rider_is_boarding(const struct rider *rider);

/* Whether it is on a shared run. */
bool rider_has_company(const struct rider *rider);

/* Between calls: no one is to wait for it any more. */
void rider_leave(struct rider *rider);

#endif

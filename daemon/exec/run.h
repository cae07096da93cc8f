/* One run of a binding on a stream: it gets the plan, code and scratch ready, and then feeds items
 * to the stream's queue.
 *
 * Items go in segments, each of which waits for all before it. A run is a single segment unless it
 * is longer than the ring has room for, or has a step that runs natively or is being timed.
 *
 * A guest's run is tentative. What it may write is backed up, and it is awaited to its end. If its
 * queue is wanted back meanwhile it is stopped and undone, and starts again on its next turn. */
#ifndef UOPD_RUN_H
#define UOPD_RUN_H

#include "daemon/exec/backup.h"
#include "daemon/exec/native.h"
#include "daemon/exec/tiers.h"

/* Starts as {0}, and serves for one run after another. */
struct run {
    struct binding *binding; /* NULL between runs */
    struct stream *stream;
    struct ticket ticket;
    bool concludes;
    enum demand demand;
    struct preparation preparation;
    struct buffer *scratch;
    enum {
        RUN_PREPARING,
        RUN_PREPARED,
        RUN_BACKING_UP,
        RUN_RESTORING,
        RUN_READY,
        RUN_STARTED,
        RUN_FED
    } stage;
    bool tentative;
    struct backup backup;
    bool alone;                 /* no other stream has lately used the device */
    uint64_t failures, cancels; /* the stream's, before it */
    uint32_t next;              /* step */
    struct slicing slicing;
};

/* The binding has just been bound. `stored` says that it will run again. With a `ticket`, the run
 * ends in the stream's callback. */
void run_start(struct run *run, struct stream *stream, struct binding *binding, bool stored,
               const struct ticket *ticket);

/* FINISHED means that all is queued. Unless it is BLOCKED, the next may start. To be rid of a run,
 * cancel its stream and go on calling this. */
enum progress run_advance(struct run *run, struct error *error);

/* In place of that, for a run that was never advanced. */
void run_drop(struct run *run);

#endif

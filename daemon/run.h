/* One run of a batch: choosing each step's tier, and feeding its items to the session's queue.
 *
 * Items go in segments, each of which waits for all before it. A batch is a single segment unless
 * it is longer than the ring has room for, or has a step that runs natively or is being timed. */
#ifndef UOPD_RUN_H
#define UOPD_RUN_H

#include "daemon/queue.h"

struct run {
    struct batch *batch; /* NULL between runs */
    struct frame request;
    bool concludes; /* the request ends with it */
    bool prepared, started;
    bool alone; /* no other session has lately used the device */
    uint64_t started_at;
    uint32_t next; /* step */
    bool aborted;
    struct error why;

    /* A native step goes in slices, between which the worker serves other sessions. */
    struct chore chore;
    struct native_launch launch;
    bool launching;
    uint32_t blocks_done;
    uint64_t native_ns;
};

/* `batch` is bound. The run takes a reference to it. */
void run_start(struct session *session, struct batch *batch, const struct frame *request,
               bool concludes);

/* FINISHED means that all is queued. Unless it is BLOCKED, the run is over. */
enum progress run_advance(struct session *session, struct error *error);

/* Makes the next run_advance fail, once no native launch is under way. */
void run_abort(struct run *run, const struct error *why);

/* ---- Between run.c, tiers.c and native.c ---- */

/* Sees to it that each step has compiled code, or bytecode on the device. */
enum progress tiers_prepare(struct session *session, struct error *error);

/* The step's kernel, if it is to run compiled. */
static inline struct kernel *ready_kernel(const struct step *step) {
    struct kernel *kernel = step->pinned[step->misaligned];
    return kernel && kernel->state == KERNEL_READY ? kernel : NULL;
}

enum course { COURSE_RESIDENT, COURSE_TRIAL, COURSE_NATIVE };

/* A heavy step is timed in the worker and then natively, and from then on runs the faster way. */
enum course native_course(struct session *session, const struct step *step);
void native_prepare(struct session *session, const struct step *step);
void native_note_trial(struct record *record, uint64_t ns, uint32_t blocks);
enum progress native_advance(struct session *session, const struct step *step);

/* Writes the item for a step, and after it its arguments; all but its wait. */
void item_of_step(const struct batch *batch, const struct step *step, struct item *item);

#endif

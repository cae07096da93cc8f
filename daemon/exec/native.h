/* The native tier: a kernel launched on its own while the worker is parked. A heavy step is timed
 * in the worker and then natively, and from then on runs the faster way. */
#ifndef UOPD_NATIVE_H
#define UOPD_NATIVE_H

#include "daemon/exec/item.h"
#include "daemon/exec/stream.h"

enum course { COURSE_RESIDENT, COURSE_TRIAL, COURSE_NATIVE };

/* Where links are slow, a program that is too large to interpret runs natively until it is in a
 * generation. This says whether one can. */
bool native_stands_in(const struct engine *engine, const struct stored_program *program);

enum course native_course(struct stream *stream, const struct binding *binding,
                          const struct step *step);

/* For a step that is surely heavy, has its native kernel compile beside the other. */
void native_prepare(struct stream *stream, const struct binding *binding, const struct step *step);

/* The kernel's record for scalars as large as the call now has, within a factor of about two. */
struct record *native_record(struct kernel *kernel, const struct binding *binding,
                             const struct call *call);

void native_note_trial(struct record *record, uint64_t ns, uint32_t blocks);

/* A native step goes in slices, between which the worker serves other streams. Starts as {0}. */
struct slicing {
    struct chore chore;
    struct native_launch launch;
    bool launching; /* it must not be dropped meanwhile */
    uint32_t blocks_done;
    uint64_t ns;
};

/* BLOCKED until the last slice has ended. The stream has a queue, in which faults are reported. */
enum progress native_advance(struct slicing *slicing, struct stream *stream,
                             const struct binding *binding, const struct step *step);

#endif

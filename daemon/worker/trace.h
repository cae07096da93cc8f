/* A trace: records when each workgroup waited for and ran each item, and gives that as the text of
 * Chrome trace events. Recording ends early once there are enough events, or one log is full. */
#ifndef UOPD_TRACE_H
#define UOPD_TRACE_H

#include "daemon/base/progress.h"
#include "daemon/worker/resident.h"

/* Starts as {0}, but for `resident`. One is taken at a time. */
struct trace {
    struct resident *resident;
    enum { TRACE_IDLE, TRACE_OPENING, TRACE_RECORDING, TRACE_CLOSING, TRACE_PRINTING } stage;
    bool full;
    struct chore chore;
    bool pending, opening; /* the chore */
    struct error error;
    struct trace_log *logs; /* made for the first trace, and kept */
    uint64_t address;
    uint64_t until, origin, looked_at;
    struct trace_name *names;
    uint32_t seat, event; /* the next to print */
};

bool trace_start(struct trace *trace, uint64_t milliseconds, struct error *error);

/* While it records: marks an item to be traced. `name` is its program's. */
void trace_note(struct trace *trace, const char *name, struct item *item);

/* Once recording is over, each call appends a piece to `text`. FINISHED comes with the last. */
enum progress trace_advance(struct trace *trace, uint64_t now, struct bytes *text,
                            struct error *error);

/* Ends a trace, whether it is finished or not. */
void trace_stop(struct trace *trace);
void trace_close(struct trace *trace);

#endif

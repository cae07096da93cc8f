/* A trace: records when each workgroup waited for and ran each item, and gives that as the text of
 * Chrome trace events, with each program's floor. Recording ends early once there are enough
 * events, or one log is full. */
#ifndef UOPD_TRACE_H
#define UOPD_TRACE_H

#include "daemon/base/progress.h"
#include "daemon/worker/resident.h"
#include "device/translate/verified.h"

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
    uint64_t began, until, origin, looked_at;
    struct trace_program *programs;
    struct bytes launches; /* a struct trace_launch for each native step */
    uint32_t seat, event;  /* the next to print */
};

bool trace_start(struct trace *trace, uint64_t milliseconds, struct error *error);

/* While it records, these mark an item to be traced, and note one that has just run natively. */
void trace_note(struct trace *trace, const struct verified *program, struct item *item);
void trace_note_native(struct trace *trace, const struct verified *program, const struct item *item,
                       uint64_t ns);

/* Once recording is over, each call appends a piece to `text`. FINISHED comes with the last. */
enum progress trace_advance(struct trace *trace, uint64_t now, struct bytes *text,
                            struct error *error);

/* Ends a trace, whether it is finished or not. */
void trace_stop(struct trace *trace);
void trace_close(struct trace *trace);

#endif

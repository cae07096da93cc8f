/* A TRACE request: records when each workgroup waited for and ran each item, and streams that as
 * Chrome trace events. A user sees only their own programs, unless they run the daemon.
 * Recording ends early once there are enough events, or one workgroup's log is full. */
#ifndef UOPD_TRACE_H
#define UOPD_TRACE_H

#include "daemon/queue.h"

struct trace {
    enum { TRACE_OPENING, TRACE_RECORDING, TRACE_CLOSING, TRACE_SENDING } stage;
    bool recording, full;
    struct session *session; /* NULL once it has left */
    struct chore chore;
    bool pending, opening; /* the chore */
    struct error error;
    struct trace_log *logs; /* made for the first trace, and kept */
    uint64_t address;
    uint64_t until, origin, looked_at;
    struct trace_name *names;
    uint32_t seat, event; /* the next to send */
};

enum progress trace_serve(struct session *session, const struct frame *request, struct cursor body,
                          struct error *error);

/* While recording: marks an item to be traced. */
void trace_note(struct session *session, const struct step *step, struct item *item);

/* Ends the trace if it is this session's. */
void trace_abandon(struct session *session);
void trace_close(struct trace *trace, struct device *device);

#endif

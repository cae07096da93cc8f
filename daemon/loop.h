/* A LOOP request: a stored batch run round after round, with no client in between. */
#ifndef UOPD_LOOP_H
#define UOPD_LOOP_H

#include "daemon/queue.h"

struct loop {
    enum { LOOP_IDLE, LOOP_STARTING, LOOP_RUNNING, LOOP_COLLECTING, LOOP_AWAITING } stage;
    struct wire_loop shape;
    struct frame request;
    char *body; /* a copy of the request's, into which the rest points */
    const struct uopd_view *outputs, *feeds;
    const uint64_t *stops;
    const int64_t *steps;
    int64_t *variables;
    struct uopd_arguments arguments;
    struct batch *batch;
    uint32_t output_size;
    uint64_t rounds_done, cancelled_at;
    bool stopped, delivered;
    struct error failure; /* set to end it early */
};

/* Serves the request from its start to its end; it is BLOCKED in between. */
enum progress loop_serve(struct session *session, const struct frame *request, struct cursor body,
                         struct error *error);

/* Ends a loop in progress with an error. */
void loop_abort(struct loop *loop, const struct error *why);
void loop_close(struct loop *loop);

/* Reads a wire_replay and its arrays. Returns the batch, or NULL. */
struct batch *replay_decode(struct session *session, struct cursor *body,
                            struct uopd_arguments *arguments, struct error *error);

#endif

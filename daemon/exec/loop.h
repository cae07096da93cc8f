/* A loop: one binding run round after round, with no client in between. After each round its
 * outputs are delivered, its feeds are copied, and its variables advance. Rounds of a model's
 * entry may run together with other callers'. */
#ifndef UOPD_LOOP_H
#define UOPD_LOOP_H

#include "daemon/exec/gathering.h"
#include "protocol/wire/wire.h"

enum { LOOP_MAX_COPIES = 1024, LOOP_MAX_STOPS = 1024 }; /* copies are outputs and feeds */

/* Starts as {0}, but for `on_round`, and serves for one loop after another. */
struct loop {
    /* Hears of a round's outputs, laid end to end. */
    void (*on_round)(struct loop *loop, struct cursor outputs);
    bool paused;           /* its user sets this to hold back the next round, */
    bool yields;           /* this to end it after the present one, */
    uint64_t cancelled_at; /* and this to cut that short too, unless it ends soon */

    enum {
        LOOP_IDLE,
        LOOP_OPENING,
        LOOP_STARTING,
        LOOP_JOINING,
        LOOP_RUNNING,
        LOOP_SAVING,
        LOOP_COLLECTING,
        LOOP_AWAITING
    } stage;
    struct stream *stream;
    const struct ids *ids;
    struct binding *binding;
    struct callee callee;
    struct run run;
    struct rider rider;
    struct wire_loop shape;
    struct copy *outputs, *feeds; /* one allocation, with all the arrays below */
    const uint64_t *stops;
    const int64_t *steps;
    int64_t *variables;
    struct uopd_arguments arguments;
    uint32_t output_size;
    uint64_t saved_size;  /* of all feeds, if one would overwrite what another has yet to read; */
    struct buffer *saved; /* they then go by way of this */
    uint64_t rounds_done, failures;
    bool stopped, delivered;
};

/* The arrays that a wire_loop counts. */
struct loop_description {
    struct wire_loop shape;
    const struct uopd_view *outputs, *feeds;
    const uint64_t *stops;
    struct uopd_arguments arguments;
    const int64_t *steps;
    struct callee callee;
};

bool loop_check_shape(const struct wire_loop *shape, struct error *error);

/* It copies the description. `ids` keeps the buffers that this names until the loop has ended. */
bool loop_start(struct loop *loop, struct stream *stream, const struct ids *ids,
                struct binding *binding, const struct loop_description *description,
                struct error *error);

/* BLOCKED until it has ended. To be rid of a loop, cancel its stream and go on calling this. */
enum progress loop_advance(struct loop *loop, struct error *error);

#define CANCELLED_BY_CLIENT ((struct error){UOPD_CANCELLED, "the client cancelled it"})

#endif

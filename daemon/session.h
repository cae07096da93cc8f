/* A session: one client's connection, its objects, and the request that it is at. */
#ifndef UOPD_SESSION_H
#define UOPD_SESSION_H

#include "daemon/loop.h"
#include "daemon/run.h"
#include "protocol/wire/link.h"

struct session {
    struct service *service;
    struct node node, waiting; /* among all sessions; among those that wait for a queue */
    pid_t pid;
    struct owner owner;

    struct link link;
    uv_poll_t poll;
    int events; /* that `poll` watches */
    struct bytes input, output;
    size_t input_start, output_start;
    bool greeted;
    bool readable;    /* the socket may have bytes */
    bool starving;    /* it waits for more bytes */
    bool awake;       /* it is looked at on every tick */
    bool eager;       /* it has more to do at once */
    bool wants_queue; /* it asked for one on this tick */
    bool blocked;     /* its first request cannot go on yet */
    bool cancel_seen; /* the CANCEL that follows that request has been acted on */
    bool ending;      /* the client is gone, and what it left is being wound up */
    uint64_t active_at;

    struct queue *queue; /* NULL while it has nothing on the device */
    struct run run;
    struct loop loop;
    uint64_t timed_from; /* the device's time at the start of a timed request */
    uint64_t device_ns;
};

/* Takes the socket, whether it succeeds or not. */
void session_open(struct service *service, int socket);

/* Does all that the session can do now. Returns whether anything happened. */
bool session_tick(struct session *session);

/* Tells the client why, if `why` is not NULL, and winds the session up. */
void session_end(struct session *session, const struct error *why);

void session_send(struct session *session, enum reply type, uint64_t serial, const void *body,
                  size_t size);
/* Sends a DONE, if the request wants one. */
void session_answer(struct session *session, const struct frame *request, const void *body,
                    size_t size);
void session_refuse(struct session *session, const struct frame *request,
                    const struct error *error);

/* Whether the client has so much left to read that it gets no more for now. */
bool session_is_backed_up(const struct session *session);

/* Whether `viewer` may learn what `subject` runs. */
bool session_may_see(const struct session *viewer, const struct session *subject);

/* In requests.c. A BLOCKED request is served again, until it is not. */
enum progress request_serve(struct session *session, const struct frame *request,
                            struct cursor body, struct error *error);

#endif

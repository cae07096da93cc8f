/* A session: one client's connection, its objects, and its stream. sessions.h moves it along. */
#ifndef UOPD_SESSION_H
#define UOPD_SESSION_H

#include "daemon/exec/loop.h"
#include "daemon/serve/peer.h"
#include "daemon/serve/service.h"

struct session {
    struct service *service;
    struct node node;
    struct account *account;
    pid_t pid;
    struct peer peer;

    struct owner owner;
    struct ids ids;
    struct stream stream;

    bool greeted;
    bool onlooker;    /* it is counted apart, and may only ask for the status */
    bool notified;    /* it has been told that its programs do not compile */
    bool awake;       /* it is looked at on every tick */
    bool eager;       /* it has more to do at once */
    bool owes_waking; /* its client may be asleep, and has not been told of what it was sent */
    uint64_t active_at, woken_at;

    /* Its first request, for as long as that is blocked. */
    bool blocked;
    bool cancel_seen; /* the CANCEL that follows it has been acted on */
    uint64_t serial;
    struct run run;
    struct loop loop;
    struct rider rider;
    struct publishing {
        struct preparation entries[WIRE_MAX_ENTRIES];
        uint64_t cancels; /* the stream's, at the start */
    } publishing;
};

/* A request being served. */
struct serving {
    struct session *session;
    const struct frame *frame;
    struct cursor body;
    struct error *error;
};

static inline bool request_take(struct serving *request, void *out, size_t size) {
    return cursor_read(&request->body, out, size) ||
           fail(request->error, UOPD_INVALID, "the request is cut short: it has %u bytes",
                request->frame->size);
}

/* Sends a DONE, if the request wants one. */
static inline enum progress request_answer(struct serving *request, const void *body, size_t size) {
    if (request->frame->flags & FRAME_ANSWER)
        peer_send(&request->session->peer, REPLY_DONE, request->frame->serial, body, size);
    return FINISHED;
}

static inline enum progress request_done(struct serving *request) {
    return request_answer(request, NULL, 0);
}

#endif

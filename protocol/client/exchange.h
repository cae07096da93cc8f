/* An exchange: the requests of one library call, sent with nothing between them, and their replies.
 *
 *     struct exchange exchange;
 *     if (!exchange_begin(&exchange, session, error)) return false;
 *     exchange_request(&exchange, REQUEST_SYNCHRONIZE, FRAME_ANSWER, NO_BODY, NO_BODY);
 *     return exchange_finish(&exchange, error);
 *
 * The session is locked from begin to finish, except while the exchange waits. */
#ifndef UOPD_EXCHANGE_H
#define UOPD_EXCHANGE_H

#include "protocol/client/connection.h"

#define NO_BODY ((struct cursor){0})
#define BODY_OF(value) ((struct cursor){(const char *)&(value), sizeof(value)})
#define BODY_IN(bytes) ((struct cursor){(bytes).data, (bytes).size})

/* The ids of one kind of object. */
struct id_pool {
    struct bytes in_use; /* a bool for each id that was ever given out, from 1 */
    struct bytes spare;  /* uint32_t */
};

enum object_kind {
    OBJECT_BUFFER,
    OBJECT_PROGRAM,
    OBJECT_BATCH,
    OBJECT_ATTACHMENT,
    OBJECT_KIND_COUNT
};

struct uopd_session {
    struct connection connection; /* first, so that a reply finds its session */
    struct uopd_device device;
    _Atomic unsigned holders; /* whoever connected, and each model */
    uint64_t serial;          /* of the last request */
    struct exchange *waiting; /* those that expect replies */
    struct error deferred;    /* the first failure among requests that no one waited for */
    uint64_t last_cut;        /* the serial of the last request that failed on the device */
    _Atomic uint64_t cancels; /* calls of uopd_cancel */

    /* While one thread has the session to itself. */
    pthread_t keeper;
    unsigned keeps;    /* how often it has taken it */
    unsigned kept_out; /* threads that wait for it to let go */

    struct id_pool ids[OBJECT_KIND_COUNT];
};

/* Frees the session, if the caller was its last holder. */
void session_let_go(uopd_session *session);

/* Between these two no other thread begins an exchange, so several act as one. */
bool session_keep(uopd_session *session, struct error *error);
void session_release(uopd_session *session);

/* The bodies of some replies, end to end. */
struct replies {
    struct bytes bytes;
    size_t count;
};

struct exchange {
    uopd_session *session;
    struct exchange *next;
    uint64_t first, last;  /* serials */
    uint64_t end;          /* where its last byte lies in the stream */
    bool expects, done;    /* its last request has an answer; which has come */
    bool waits_for_device; /* so every earlier request's error comes before its answer */
    bool streams;          /* a ROUND has come */
    uint16_t first_flags;  /* for its first request */
    struct replies replies;

    _Atomic uint64_t *tears;    /* NULL, or a count that grows if it fails on the device */
    const uopd_model *looping;  /* the model of a loop's stretch, */
    _Atomic pthread_t ahead_of; /* and the thread that has yet to see all its rounds, or 0 */

    /* What remains of exchange_read's destinations. */
    const struct uopd_view *views;
    void *const *targets;
    size_t view_count, filled;

    struct error error;
};

/* For the session's connection to call. */
void exchange_on_reply(struct connection *connection, const struct frame *frame, const char *body);

/* The second does not wait for a thread that keeps the session, and so must change no buffer. */
bool exchange_begin(struct exchange *exchange, uopd_session *session, struct error *error);
bool exchange_begin_at_once(struct exchange *exchange, uopd_session *session, struct error *error);

/* Each queues requests. A failure is kept in the exchange, and later ones then do nothing. */
void exchange_request(struct exchange *exchange, enum request type, uint16_t flags,
                      struct cursor head, struct cursor tail);
void exchange_write(struct exchange *exchange, struct uopd_view view, const void *data);

/* Reads each view into its target. It comes last, and both arrays outlive the exchange. */
void exchange_read(struct exchange *exchange, const struct uopd_view *views, void *const *targets,
                   size_t count);

/* Waits until the requests are sent and, if they ask for it, answered. */
bool exchange_wait(struct exchange *exchange);

/* Waits likewise, and ends the exchange. On success the caller frees `exchange->replies`. */
bool exchange_finish(struct exchange *exchange, struct error *error);

/* A streamed answer is read by exchange_detach, which unlocks the session, then any number of
 * exchange_take, then exchange_stop. Meanwhile its ROUNDs pile up in the exchange. */
void exchange_detach(struct exchange *exchange);

/* Waits for ROUNDs, and replaces `rounds` with all that have come: none once the answer is over. */
bool exchange_take(struct exchange *exchange, struct replies *rounds, struct error *error);

/* Ends a streamed answer, early if need be. `how` is CANCEL, or SYNCHRONIZE to let a loop finish
 * its round however long that takes. */
void exchange_stop(struct exchange *exchange, enum request how);

/* How a public function returns: a failure's text is kept for uopd_error. */
enum uopd_status conclude(bool ok, const struct error *error);

/* The reverse, for library code that calls a public function. */
bool succeeded(enum uopd_status status, struct error *error);

#endif

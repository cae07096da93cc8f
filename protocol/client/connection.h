/* The client's end of a link: it queues frames, collects replies, and waits for either.
 *
 * One lock guards a connection, and the functions after connection_unlock need it held.
 * Of the threads that wait, one leads: it alone receives, spins and polls. The others sleep until
 * it has moved some bytes, or leaves. No thread holds the lock while it spins or sleeps. */
#ifndef UOPD_CONNECTION_H
#define UOPD_CONNECTION_H

#include <pthread.h>

#include "protocol/wire/link.h"
#include "protocol/wire/wire.h"

struct connection {
    pthread_mutex_t lock;
    pthread_cond_t moved; /* bytes moved, or the leader left */
    struct link link;
    struct bytes inbox, outbox;
    size_t outbox_start;     /* the bytes before this are in the link already */
    uint64_t queued, sent;   /* bytes, since the connection opened */
    uint64_t spin_time;      /* nanoseconds */
    bool led;                /* some thread leads */
    short leader_sleeps_for; /* POLLIN and maybe POLLOUT; 0 while it is awake */
    int alarm;               /* an eventfd that wakes the leader */
    unsigned forks;          /* how many lay behind the process that opened it */
    struct error failure;    /* why it ended; UOPD_OK while it works */
    void (*on_reply)(struct connection *connection, const struct frame *frame, const char *body);
};

/* Takes over `socket`. Whatever it returns, the caller later closes the connection. */
bool connection_open(struct connection *connection, int socket, struct error *error);

/* Sets how long a wait spins before it sleeps; at first it does not. */
void connection_choose_spin(struct connection *connection, bool on_cpu);
void connection_close(struct connection *connection);

/* Hangs up, which fails every wait from now on. */
void connection_end(struct connection *connection);

/* Takes the lock, unless this is a forked child: there the lock's owner may not exist. */
bool connection_lock(struct connection *connection, struct error *error);
void connection_unlock(struct connection *connection);

/* Queues a whole frame, or nothing if memory ran out. Its body is `head` and then `tail`. */
bool connection_queue(struct connection *connection, struct frame frame, struct cursor head,
                      struct cursor tail);

/* Sends what the link has room for. Returns how many bytes that was, or -1 if it is broken. */
ssize_t connection_flush(struct connection *connection);

/* Takes in what has already come, and notices if the daemon has gone. It does not wait. */
void connection_look(struct connection *connection);

/* Sends and receives until `ready` holds. It fails if the connection ends or is interrupted. */
bool connection_wait(struct connection *connection, bool (*ready)(const void *context),
                     const void *context, struct error *error);

/* As connection_wait, for what another thread brings about. That thread then calls the second. */
bool connection_await_thread(struct connection *connection, bool (*ready)(const void *context),
                             const void *context, struct error *error);
void connection_wake_threads(struct connection *connection);

/* Waits for the daemon's first bytes, and maps the memory that came with them, if any did. */
bool connection_await_greeting(struct connection *connection, struct error *error);

#endif

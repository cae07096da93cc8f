/* The service: all that the server's loop holds, and that sessions share. */
#ifndef UOPD_SERVICE_H
#define UOPD_SERVICE_H

#include "daemon/session.h"
#include "daemon/trace.h"
#include "daemon/transfer.h"
#include "protocol/base/clock.h"

struct service {
    const struct settings *settings;
    struct without without;
    uv_loop_t loop;
    uv_idle_t spinner; /* active while the loop ticks without sleeping */
    bool woken;        /* since this tick began */
    uint64_t now;      /* as of this tick */
    uint64_t started_at, active_at;
    uint64_t spin_ns; /* how long to spin for a client's next request */

    struct device device;
    struct resident resident;
    struct pool pool;
    struct growth trimming;
    struct library library;
    struct trace trace;

    struct queue queues[CHANNELS];
    struct channel_memory *channel_memory;
    uint64_t channel_address;
    unsigned queues_lent;
    bool starved; /* a session waits for room in a ring */

    struct list sessions, waiting, accounts;
    uint64_t watched_at, excused_at; /* the watchdog's */
    struct {
        uint64_t interpreted, compiled, native;
    } items;
};

/* `service` starts as zeros, but for its settings and loop. It is closed even if opening fails. */
bool service_open(struct service *service, struct error *error);
void service_close(struct service *service);

/* Does all that can be done now. `happened` says whether there was anything. It fails if the device
 * is lost. */
bool service_tick(struct service *service, bool *happened, struct error *error);

/* Makes the loop tick soon. In server.c. */
void service_wake(struct service *service);

bool service_add(struct service *service, struct session *session, uid_t user);
void service_remove(struct service *service, struct session *session);

/* Whether another session has lately had work on the device. */
bool service_is_shared(const struct session *session);

/* In watchdog.c. Cancels what has run too long, and fails if the device has stalled. */
bool watchdog_check(struct service *service, struct error *error);

/* In status.c. It fails only for lack of memory. */
bool status_send(struct session *session, const struct frame *request);

#endif

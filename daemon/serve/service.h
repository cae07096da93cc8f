/* The service: all that sessions share. server.c opens it, and ticks it. */
#ifndef UOPD_SERVICE_H
#define UOPD_SERVICE_H

#include "daemon/exec/engine.h"
#include "daemon/serve/accounts.h"
#include "protocol/base/clock.h"

struct service {
    const struct settings *settings;
    uv_loop_t loop;
    void (*wake)(struct service *service); /* makes the loop tick soon */
    uint64_t started_at, active_at;
    uint64_t spin_ns; /* how long to spin for a client's next request */

    struct engine engine;
    struct list sessions, accounts;
    struct list models;           /* those that have a name */
    const struct session *tracer; /* the one that is taking a trace, or NULL */
};

#endif

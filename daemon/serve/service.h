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
    uint64_t started_at, active_at, trimmed_at;
    uint64_t spin_ns; /* how long to spin for a client's next request */

    struct engine engine;
    struct list sessions, accounts;
    struct list models, retired;  /* those that have a name, and those that have lost it */
    bool has_loaded;              /* the models that it starts with */
    uint32_t next_seed;           /* for an attachment */
    const struct session *tracer; /* the one that is taking a trace, or NULL */
};

#endif

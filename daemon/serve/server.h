/* The server: one event loop that owns a device and serves every session on a listening socket. */
#ifndef UOPD_SERVER_H
#define UOPD_SERVER_H

#include "daemon/serve/settings.h"

enum server_exit {
    SERVER_DONE = 0,     /* it drained after SIGTERM or SIGINT, or was idle */
    SERVER_FAILED = 1,   /* it could not start, and has logged why */
    SERVER_RESTART = 75, /* the device faulted or stalled: only a new process can use it again */
};

/* Serves `listener`, which it neither closes nor unlinks. */
enum server_exit server_run(const struct settings *settings, int listener);

#endif

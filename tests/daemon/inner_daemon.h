/* The real daemon, on a thread of the test's own process, where sanitizers and wrapped functions
 * see it. It has a socket and a compile cache of its own, and its workers' timing is made random.
 * One runs at a time. */
#ifndef UOPD_TESTS_INNER_DAEMON_H
#define UOPD_TESTS_INNER_DAEMON_H

#include <stdbool.h>

#include "daemon/serve/server.h"

/* Returns its socket's path once it is ready, or NULL if it could not start. */
const char *inner_daemon_start(struct settings settings);

/* Waits for it to drain. Returns whether it ended well. */
bool inner_daemon_stop(void);

#endif

/* The supervisor: the process that keeps the socket, and runs the server as its child.
 *
 * A faulted device can be used again only by a new process. So the supervisor never opens the
 * device, and forks a new server when one asks for that or crashes; clients that connect meanwhile
 * wait in the socket's backlog. A server that never became ready is not replaced.
 *
 * With a folder of models, it forks a loader for each server that becomes ready, and is itself
 * ready only once the first has ended.
 *
 * SIGTERM, SIGINT or SIGHUP removes the socket and lets the server drain, and a second kills it.
 * If the supervisor is killed, the server dies too. */
#ifndef UOPD_SUPERVISOR_H
#define UOPD_SUPERVISOR_H

#include "daemon/cli/listener.h"
#include "daemon/serve/server.h"

/* Serves until told to stop or idle, closes the listener, and returns an exit code. Unless `ready`
 * is -1, it is a descriptor that gets one byte when the first server is ready. `models` may be
 * NULL. */
int supervise(const struct settings *settings, struct listener *listener, const char *models,
              int ready);

#endif

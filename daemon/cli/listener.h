/* The listening socket: our own, or the one that systemd passes.
 *
 * A lock beside the socket is held for as long as it listens, so of two daemons that start at once
 * only one may judge an old socket stale and replace it. A live socket is never replaced. */
#ifndef UOPD_LISTENER_H
#define UOPD_LISTENER_H

#include "protocol/wire/address.h"

struct listener {
    int socket; /* non-blocking and close-on-exec */
    int lock;   /* -1 if the socket is systemd's, whose file we leave alone */
    struct sockaddr_un address;
};

/* `path` is as for address_choose. Only this user may connect, and `group` unless it is NULL. */
bool listener_open(struct listener *listener, const char *path, const char *group,
                   struct error *error);

/* Removes the socket and its lock. It may be called again. */
void listener_close(struct listener *listener);

/* Closes the listener and returns true, unless a client is waiting or on its way. */
bool listener_close_if_unwanted(struct listener *listener);

#endif

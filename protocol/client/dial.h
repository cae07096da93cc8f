/* Finds a daemon for a client, and starts one if there is none. */
#ifndef UOPD_DIAL_H
#define UOPD_DIAL_H

#include "protocol/wire/address.h"

/* Stores a connected, blocking, close-on-exec socket in `descriptor`.
 *
 * It connects to `socket`, or if that is NULL to the first path in $UOPD_SOCKET. If neither is
 * given it takes the user's daemon, else the system's, else it starts one for the user that exits
 * after $UOPD_IDLE_EXIT seconds (300) with no client. The program that it starts is $UOPD_BINARY,
 * else the `uopd` beside this code, else the one on $PATH. */
bool dial(const char *socket, int *descriptor, struct error *error);

/* Stores the address that dial would connect to, but fails where dial would start a daemon. */
bool dial_find(const char *socket, struct sockaddr_un *address, struct error *error);

#endif

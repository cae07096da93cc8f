/* Where daemons listen: the rules that clients and `uopd serve` share.
 *
 * A default socket lies in the user's private directory or in the system's. Its name follows from
 * the environment variables that choose a device or a tier, so scripts that differ in them never
 * share a daemon. */
#ifndef UOPD_ADDRESS_H
#define UOPD_ADDRESS_H

#include <sys/socket.h>
#include <sys/un.h>

#include "protocol/base/error.h"

/* Whether `path` or, failing that, $UOPD_SOCKET names a socket. */
bool address_is_given(const char *path);

/* `path`; if NULL, the first in $UOPD_SOCKET; if that is unset, the user's default, whose directory
 * is made if need be and must be the user's alone. */
bool address_choose(const char *path, struct sockaddr_un *address, struct error *error);

/* The system's default: in $UOPD_SYSTEM_DIRECTORY, or else in /run/uopd. */
void address_of_system(struct sockaddr_un *address);

/* Returns a connected, blocking, close-on-exec socket; or -1, and sets errno. */
int address_connect(const struct sockaddr_un *address);

/* The name of a file that goes with a socket. */
struct companion {
    char path[sizeof(struct sockaddr_un) + 16];
};
struct companion address_companion(const struct sockaddr_un *address, const char *suffix);

/* A client locks this companion of the user's default socket while it connects or starts a daemon,
 * and an idle daemon locks it to leave. So one daemon starts, and none leaves a caller behind. */
#define DIAL_LOCK_SUFFIX ".dial"

#endif

/* The little of systemd's protocols that a service needs, as sd_listen_fds(3) and sd_notify(3)
 * describe them. Outside systemd these do nothing. */
#ifndef UOPD_SYSTEMD_H
#define UOPD_SYSTEMD_H

#include <stdbool.h>

enum { SYSTEMD_FIRST_SOCKET = 3 };

/* How many sockets were passed to this process. */
int systemd_socket_count(void);

/* Whether "WATCHDOG=1" is expected. */
bool systemd_has_watchdog(void);

/* Sends a state, such as "READY=1". It never blocks. */
void systemd_notify(const char *state);

#endif

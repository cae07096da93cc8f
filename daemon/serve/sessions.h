/* The life of sessions: each is opened, ticked for as long as it lasts, ended, and wound up. */
#ifndef UOPD_SESSIONS_H
#define UOPD_SESSIONS_H

#include "daemon/serve/session.h"

/* Takes the socket, whether it succeeds or not. */
void session_open(struct service *service, int socket);

/* Does all that the session can do now, and frees it once it is wound up. Returns whether anything
 * happened. */
bool session_tick(struct session *session);

/* Tells the client why, if `why` is not NULL, and starts to wind the session up. */
void session_end(struct session *session, const struct error *why);

#endif

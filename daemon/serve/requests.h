/* What each request does. protocol/wire/wire.h has their bodies. */
#ifndef UOPD_REQUESTS_H
#define UOPD_REQUESTS_H

#include "daemon/serve/session.h"

/* A BLOCKED request is served again, until it is not. */
enum progress request_serve(struct serving *request);

/* Ends the session's trace, if it is taking one. */
void request_stop_tracing(const struct session *session);

/* Says that its user has too many sessions, and returns false. */
bool request_fail_for_sessions(const struct session *session, struct error *error);

#endif

/* The answer to a STATUS request. */
#ifndef UOPD_STATUS_H
#define UOPD_STATUS_H

#include "daemon/serve/session.h"

enum progress serve_status(struct serving *request);

#endif

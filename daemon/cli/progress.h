/* Says on a terminal what a command is waiting for. */
#ifndef UOPD_PROGRESS_H
#define UOPD_PROGRESS_H

#include "protocol/client/external.h"

/* From now on, a long wait for the compiler of the daemon at `socket` is told of. Returns what
 * draws a bar for large weights. Unless standard error is a terminal, that is NULL. */
load_progress *progress_start(const char *socket);

#endif

/* Time limits. A run has its owner's, and what does not stop when it is told to is a stall. */
#ifndef UOPD_WATCHDOG_H
#define UOPD_WATCHDOG_H

#include "daemon/exec/engine.h"

/* For each tick. Cancels what has run too long, and fails if the device has stalled. */
bool watchdog_check(struct engine *engine, struct error *error);

#endif

/* The planner: finds a batch's dependencies from the bytes that each step reads and writes, orders
 * the steps so that independent ones come together, and gives each its places and its wait.
 *
 * Since every place takes items in order, "wait until these places have passed that step" covers
 * any number of dependencies at once. So a step has one wait, and planning takes n log n. */
#ifndef UOPD_PLAN_H
#define UOPD_PLAN_H

#include "daemon/batch.h"

bool plan(struct batch *batch, struct error *error);

#endif

/* A call's floor: the time that its bytes and its arithmetic would take at the device's peak rates.
 *
 * Each byte counts once, however often it is read. Arithmetic counts as the program is written, so
 * work that it repeats raises its floor, and a loop counts with the most rounds that it may make.
 */
#ifndef UOPD_FLOOR_H
#define UOPD_FLOOR_H

#include "device/drivers/figures.h"
#include "device/translate/verified.h"

struct demand {
    double bytes;
    double vector, matrix; /* multiply-adds, or other operations on floats in their place */
};

struct demand demand_of_call(const struct verified *verified, uint32_t blocks);

/* In nanoseconds. A rate that the device does not report sets no floor. */
double floor_of_demand(struct demand demand, const struct figures *figures);

#endif

/* Sums a trace up by program: its time on the device, against its floor.
 *
 * Time is that of the clock. While several programs run, each moment is divided among them by how
 * many workgroups each holds, so that the times add up to how long the device was busy. */
#ifndef UOPD_TRACE_SUMMARY_H
#define UOPD_TRACE_SUMMARY_H

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

/* Prints the programs that lose the most time as a table, or all of them as JSON. */
bool trace_summarise(const struct bytes *text, bool as_json, struct error *error);

#endif

/* Blocking input and output, for helper threads and the compiler's process. */
#ifndef UOPD_IO_H
#define UOPD_IO_H

#include "protocol/base/bytes.h"

/* These set errno when they fail: to EPIPE at an early end, and ETIMEDOUT once the monotonic clock
 * passes `deadline`, unless that is 0. */
bool write_fully(int descriptor, const void *data, size_t size);
bool read_fully(int descriptor, void *data, size_t size, uint64_t deadline);

/* A message is its size, as a u64, and then its bytes. Reading appends them to `message`. */
bool write_message(int descriptor, const void *data, size_t size);
bool read_message(int descriptor, struct bytes *message, uint64_t deadline);

#endif

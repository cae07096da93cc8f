/* The monotonic clock. */
#ifndef UOPD_CLOCK_H
#define UOPD_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND 1000UL
#define MILLISECOND 1000000UL
#define SECOND 1000000000UL

static inline uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

#endif

/* Errors as values: a status for programs, and a sentence for people. */
#ifndef UOPD_ERROR_H
#define UOPD_ERROR_H

#include <stdbool.h>

#include "protocol/uopd.h"

struct error {
    enum uopd_status status;
    char text[1020];
};

/* Fills in `error`. Control characters become '?', so that a user's text stays text in logs. */
void error_set(struct error *error, enum uopd_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts "PLACE: " before the error's text. */
void error_locate(struct error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The same as expressions that are false, for `return fail(...)`. */
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_at(...) (error_locate(__VA_ARGS__), false)
#define fail_memory(error) fail(error, UOPD_NO_MEMORY, "out of host memory")

#endif

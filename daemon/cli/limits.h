/* Reads users' limits from flags and from a JSON file:
 *
 *     {"default": {"memory": "8G"}, "users": {"1000": {"priority": 8}, "1001": {"sessions": 4}}}
 *
 * Each source overrides the one before: built-in values, the file's default, flags, a user's entry.
 */
#ifndef UOPD_LIMITS_H
#define UOPD_LIMITS_H

#include <stdio.h>

#include "daemon/serve/server.h"
#include "protocol/base/error.h"

/* Fills in the limits and users of `settings`; the caller frees `users`, even after a failure.
 * `path` may be NULL. `assignments` are of the form NAME=VALUE, and end with NULL. */
bool limits_load(struct settings *settings, const char *path, const char *const *assignments,
                 struct error *error);

/* Lists each limit with its built-in value and its meaning. */
void limits_describe(FILE *stream);

#endif

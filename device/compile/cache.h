/* The compile cache, in $XDG_CACHE_HOME/uopd. An entry holds its whole key and a checksum, so one
 * that is damaged or merely shares a name is a miss. No failure here is an error. */
#ifndef UOPD_CACHE_H
#define UOPD_CACHE_H

#include "protocol/base/bytes.h"

/* Appends the value to `value`, if there is one. */
bool cache_get(const struct bytes *key, struct bytes *value);
void cache_put(const struct bytes *key, const struct bytes *value);

#endif

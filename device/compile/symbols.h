/* Vendor libraries are opened at run time, so that one binary runs on any machine. */
#ifndef UOPD_SYMBOLS_H
#define UOPD_SYMBOLS_H

#include "protocol/base/error.h"

/* Where a toolkit is: in the folder that a variable names, or else in its usual one. */
struct home {
    const char *variable, *usual;
};
extern const struct home rocm_home;

/* Opens the first of `names`, a list that ends in NULL: from the toolkit that the user named, the
 * system's library path, or the usual toolkit. `home` may be NULL. It stays open for good. */
void *symbols_open(const char *const *names, const struct home *home, struct error *error);

/* Fills `table`, a struct of nothing but function pointers, from `names` in the same order. */
bool symbols_bind(void *library, const char *const *names, void *table, size_t table_size,
                  struct error *error);

#endif

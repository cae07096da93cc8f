/* Vendor libraries are opened at run time, so that one binary runs on any machine. */
#ifndef UOPD_SYMBOLS_H
#define UOPD_SYMBOLS_H

#include "protocol/base/error.h"

/* Opens the first of `names`, a list that ends in NULL, that the system or one of `folders` (also
 * ending in NULL) has. `home_variable`, if set in the environment, is the toolkit to look in first.
 * The library stays open for good. */
void *symbols_open(const char *const *names, const char *home_variable, const char *const *folders,
                   struct error *error);

/* Fills `table`, a struct of nothing but function pointers, from `names` in the same order. */
bool symbols_bind(void *library, const char *const *names, void *table, size_t table_size,
                  struct error *error);

#endif

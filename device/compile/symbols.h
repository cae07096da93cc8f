/* Vendor libraries are opened at run time, so that one binary runs on any machine. */
#ifndef UOPD_SYMBOLS_H
#define UOPD_SYMBOLS_H

#include "protocol/base/error.h"

/* How the tries to open a library have gone. It starts as {0}. */
struct opening {
    void *library;        /* it stays open for good */
    struct error refusal; /* of the first copy that is there but does not load; else UOPD_OK */
};

/* Tries a path, or a name on the system's library path, unless a copy is open already. */
void symbols_try(struct opening *opening, const char *name);

/* Whether a copy is open. If not, the error is the loader's own, or `if_missing` if there is none.
 */
bool symbols_opened(const struct opening *opening, const char *if_missing, struct error *error);

/* Fills `table`, a struct of nothing but function pointers, from `names` in the same order. */
bool symbols_bind(void *library, const char *const *names, void *table, size_t table_size,
                  struct error *error);

#endif

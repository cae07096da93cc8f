/* Generations. Each is the worker linked with a table and the kernels in it. A kernel keeps its
 * entry from one to the next, so items that are already in a ring stay good.
 *
 * A link that fails does not say which kernel is to blame. So it is tried again with half as many
 * newcomers, and only one that fails alone is given up. */
#ifndef UOPD_GENERATION_H
#define UOPD_GENERATION_H

#include "daemon/worker/kernel.h"
#include "daemon/worker/resident.h"
#include "device/compile/compiler.h"

struct generations {
    struct resident *resident;
    /* Hears that a newcomer is in the generation, or why it is not. `error` is NULL if it only has
     * to wait for another. The call takes over a reference to the kernel. */
    void (*on_linked)(struct kernel *kernel, const struct error *error);
    struct bytes worker;  /* its object */
    struct bytes entries; /* struct kernel *, by entry; NULL where one is free */
    struct list unlinked; /* compiled kernels that want an entry */
    uint64_t unlinked_since;
    size_t intake; /* the most newcomers that the next generation takes */

    /* The next generation, while it is linked and loaded. */
    bool pending;
    struct chore chore;
    struct compiler linker;
    struct unit table, link;
    struct list newcomers;
    struct error error;
};

/* Builds and loads the first generation, and blocks until it has. The caller has set `resident` and
 * `on_linked`, and closes it even after a failure. */
bool generations_open(struct generations *generations, struct error *error);
void generations_close(struct generations *generations);

/* Has a compiled kernel join one of the next generations. */
void generations_want(struct generations *generations, struct kernel *kernel);
/* Leaves a kernel out of the next. */
void generations_drop(struct generations *generations, struct kernel *kernel);

/* Starts the next if it is due. `more_coming` says that other kernels are being compiled. */
void generations_poll(struct generations *generations, bool more_coming, uint64_t now);

#endif

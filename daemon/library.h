/* The library of kernels. A kernel is the compiled form of all the programs, of any session, that
 * translate to one source. The library compiles them in the background, and on a GPU links them
 * into generations of the worker. */
#ifndef UOPD_LIBRARY_H
#define UOPD_LIBRARY_H

#include "daemon/resident.h"
#include "device/compile/compiler.h"

enum { MAX_COMPILERS = 16, KERNEL_BUCKETS = 1 << 14 };

enum kernel_state {
    KERNEL_SOURCE, /* no one has asked for it to be compiled */
    KERNEL_QUEUED,
    KERNEL_WORKING,  /* being compiled, linked or loaded */
    KERNEL_COMPILED, /* in no generation */
    KERNEL_READY,
    KERNEL_FAILED,
};

/* How fast a kernel has been: the best of a few trials, in nanoseconds a block. */
struct record {
    float ns;
    unsigned trials;
};

struct kernel {
    enum kernel_state state;
    uint64_t code; /* for its items, once it is ready */
    unsigned references;
    unsigned pins; /* batches that may run it; while there are any, it stays in the generation */
    uint64_t used_at;
    uint32_t local_bytes; /* that a workgroup needs for it */
    struct record record;
    struct kernel *native; /* the same programs' native kernel, once one is called for */

    struct library *library;
    uint64_t name;
    uint32_t native_threads; /* not 0 in a native kernel */
    struct bytes body, object;
    struct module module;
    struct node bucket, queue, unused;
    uint64_t seconds, failed_at;
    struct error *error;
};

struct compilation {
    struct chore chore;
    struct compiler compiler;
    struct library *library;
    struct kernel *kernel;
    struct unit unit;
    struct error error;
    bool retried;
};

/* The next generation, while it is linked and loaded. */
struct succession {
    struct chore chore;
    struct compiler linker;
    struct unit table, link;
    struct list newcomers;
    uint32_t local_bytes; /* the most that its kernels need */
    struct error error;
    bool pending;
};

struct library {
    struct resident *resident;
    struct list buckets[KERNEL_BUCKETS];
    struct list queued, unlinked; /* waiting to be compiled, and for a generation */
    struct list unused;           /* kept for the next program like them; oldest first */
    struct compilation compilations[MAX_COMPILERS];
    unsigned compiler_count, compiling, loading;
    uint64_t compiles, unlinked_since;
    bool closing;

    struct bytes worker;  /* its object */
    struct bytes entries; /* struct kernel *: the generation, by entry; NULL where one is free */
    struct succession succession;
};

/* On a GPU this builds and loads the first generation, and blocks until it has. */
bool library_open(struct library *library, struct resident *resident, unsigned compilers,
                  struct error *error);
/* Abandons all compiling. Once no chore is left open, the library can be closed. */
void library_stop(struct library *library);
void library_close(struct library *library);

/* Returns a reference to the kernel for `body`, which it takes; or NULL if memory ran out. */
struct kernel *kernel_get(struct library *library, struct bytes *body, uint32_t native_threads);
void kernel_release(struct kernel *kernel);

/* Sets a kernel on its way to being ready. An urgent one goes before all others. */
void kernel_want(struct kernel *kernel, uint64_t seconds, bool urgent);

void library_poll(struct library *library, uint64_t now);

static inline size_t library_backlog(const struct library *library) {
    return library->queued.count + library->compiling + library->loading + library->unlinked.count +
           library->succession.pending;
}

/* ---- Between library.c and generation.c ---- */

void kernel_fail(struct kernel *kernel, const struct error *error);
bool generation_open(struct library *library, struct error *error);
void generation_start(struct library *library);
void generation_drop(struct library *library, struct kernel *kernel);

#endif

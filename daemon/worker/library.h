/* The library of kernels. It compiles them in the background, and loads each as a module, or on a
 * GPU links them into generations of the worker. A kernel that fails at any stage fails alone. */
#ifndef UOPD_LIBRARY_H
#define UOPD_LIBRARY_H

#include "daemon/worker/generation.h"

enum { MAX_COMPILERS = 16, KERNEL_BUCKETS = 1 << 14 };

struct compilation {
    struct chore chore;
    struct compiler compiler;
    struct library *library;
    struct kernel *kernel;
    struct unit unit;
    struct error error;
    bool retried;
};

struct library {
    struct resident *resident;
    struct list buckets[KERNEL_BUCKETS];
    struct list queued; /* waiting to be compiled */
    struct list unused; /* kept for the next program like them; oldest first */
    struct compilation compilations[MAX_COMPILERS];
    unsigned compiler_count, compiling, loading;
    uint64_t compiles;
    struct error trouble; /* the latest failure, until the compiler next succeeds */
    bool closing;
    struct generations generations;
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
    return library->queued.count + library->compiling + library->loading +
           library->generations.unlinked.count + library->generations.pending;
}

#endif

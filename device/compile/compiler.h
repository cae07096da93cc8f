/* A compiler: a child process, `uopd compile`, that turns units into objects and caches them. */
#ifndef UOPD_COMPILER_H
#define UOPD_COMPILER_H

#include <stdatomic.h>
#include <sys/types.h>

#include "device/compile/toolchain.h"

/* Starts as {0}. The child starts with the first unit, and again after any that killed it. */
struct compiler {
    _Atomic pid_t child;
    int socket;
};

struct unit {
    enum unit_kind kind;
    struct bytes input; /* source that follows the embedded headers, or a link's objects */
    struct bytes output;
    bool cached; /* the output came from the cache */
};

/* The source of each kind of unit. `body` is from source_translate. */
void unit_of_worker(struct unit *unit);
void unit_of_program(struct unit *unit, const struct bytes *body, uint64_t name);
void unit_of_native(struct unit *unit, const struct bytes *body, uint32_t threads);
/* Entry i calls the program `names[i]`, unless that is 0. */
void unit_of_table(struct unit *unit, const uint64_t *names, size_t count);
/* Adds an object to a UNIT_LINK. */
void unit_add_object(struct unit *unit, const struct bytes *object);
void unit_free(struct unit *unit);

#define PROGRAM_SYMBOL "program_%016lx"
#define NATIVE_SYMBOL "native"
#define WORKER_SYMBOL "worker"

/* Blocks for up to `seconds`, or with 0 for as long as it takes. */
bool compiler_run(struct compiler *compiler, const struct platform *platform, struct unit *unit,
                  uint64_t seconds, struct error *error);

/* From any thread: makes a compiler_run in progress fail soon. */
void compiler_interrupt(const struct compiler *compiler);
void compiler_stop(struct compiler *compiler);

/* The child's side: serves `socket` to its end. */
int compiler_serve(int socket);

#endif

/* A program as the daemon holds it: verified, fitted to the device, and with its forms for each
 * tier. */
#ifndef UOPD_STORED_PROGRAM_H
#define UOPD_STORED_PROGRAM_H

#include "daemon/store/object.h"

struct stored_program {
    struct object object;
    struct verified verified;
    unsigned pins;

    uint64_t pause_bytes;  /* that a workgroup saves when its blocks pause, on either tier */
    uint64_t prefetchable; /* a mask of the large buffers that it reads at predictable indices */

    /* The uops that the grid follows from, in order, and room for their values. */
    uint32_t *grid_uops, grid_uop_count;
    uint64_t *values;

    struct bytes bytecode; /* its size stays once the bytes are on the device */
    struct block code;
    uint64_t uploader; /* the stream that has queued */
    size_t uploaded;   /* so many of its bytes, */
    bool landed;       /* which are all there, for other streams too */
    bool translated, interpretable;

    struct kernel *kernels[2]; /* for aligned buffers, and for others */
    uint64_t runs, interpreted_ns;
};

/* Returns NULL if the program is refused. */
struct stored_program *stored_program_create(struct owner *owner, struct cursor wire,
                                             struct error *error);

/* For a call that names it: holds a reference, and keeps its kernels in the generation. */
struct stored_program *stored_program_pin(struct stored_program *program);
void stored_program_unpin(struct stored_program *program);

struct grid {
    uint32_t x, y, blocks;
};

/* Checks scalars against their bounds, and finds the grid that they give. */
bool stored_program_grid(struct stored_program *program, const int64_t *scalars, struct grid *grid,
                         struct error *error);

/* Makes the bytecode if there is none yet, and says whether there is. */
bool stored_program_translate(struct stored_program *program);

/* These return a kernel that the program keeps alive, or NULL if memory ran out. */
struct kernel *stored_program_kernel(struct stored_program *program, bool misaligned);
struct kernel *stored_program_native(struct stored_program *program, bool misaligned);

/* How many blocks a native workgroup runs. */
uint32_t stored_program_native_groups(const struct stored_program *program);

#endif

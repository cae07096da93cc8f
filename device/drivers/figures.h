/* A device's own figures: what a schedule's cost and a program's floor are reckoned from.
 *
 * A unit is what runs one workgroup: an NVIDIA multiprocessor, an AMD compute unit (a pair of them
 * on gfx11 and gfx12), or a core. Rates are peaks, and a figure that nothing reports is 0. */
#ifndef UOPD_FIGURES_H
#define UOPD_FIGURES_H

#include <jansson.h>
#include <stdint.h>

#include "device/translate/target.h"

#define FIGURES(X)                                                                                 \
    X(units)                                                                                       \
    X(cycles_per_second)                                                                           \
    X(memory_bytes_per_second)                                                                     \
    X(cache_bytes)          /* L2: a GPU's whole, or one core's */                                 \
    X(unit_local_bytes)     /* the most that the hardware lets one workgroup have */               \
    X(vector_multiply_adds) /* in float32, by one unit in a cycle */                               \
    X(matrix_multiply_adds) /* from float16 into float32, likewise */                              \
    X(wait_ns)              /* from a step that spans the card to the next, which depends on it */ \
    X(lacks_tma) /* 1 if the card could copy tiles by TMA, but its compiler's code cannot */

#define FIGURE_FIELD(name) uint64_t name;
struct figures {
    FIGURES(FIGURE_FIELD)
};

/* Those of the processor that this runs on. */
struct figures figures_of_host(uint32_t cores);

/* An object with each figure under its name, and what the target lets a program use: "threads",
 * "local_bytes", "staging_bytes", and "matrix_forms" as rows like ["nv_k16", "f16", "f32"].
 * NULL if memory runs out. */
json_t *figures_describe(const struct figures *figures, const struct target *target);

#endif

/* Arrays that do not lie in row-major order, as a transposed weight does not.
 *
 * Strides are a JSON array that has, for each axis, the elements from one index to the next. The
 * array's span runs from the first byte that it touches to the last. */
#ifndef UOPD_STRIDES_H
#define UOPD_STRIDES_H

#include "protocol/format/fields.h"

/* Checks the strides, and finds how many bytes the array spans. */
bool strides_measure(const struct uopd_port *array, const json_t *strides, uint64_t *span_size,
                     struct error *error);

/* These copy between the array's span and its elements in row-major order. */
void strides_gather(const struct uopd_port *array, const json_t *strides, const char *span,
                    char *elements);
void strides_scatter(const struct uopd_port *array, const json_t *strides, const char *elements,
                     char *span);

#endif

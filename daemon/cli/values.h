/* Prints arrays of any dtype, for people or as JSON. */
#ifndef UOPD_VALUES_H
#define UOPD_VALUES_H

#include <stdio.h>

#include "protocol/format/port.h"

/* Nested lists, a row to a line. Of a large array only the ends of each axis are shown. */
void values_print(FILE *stream, const struct uopd_port *port, const void *data);

/* A member of an object: the port's name, and all of its values as nested arrays. JSON has no
 * number for "NaN", "Infinity" and "-Infinity", so those are strings. */
void values_print_json(FILE *stream, const struct uopd_port *port, const void *data);

#endif

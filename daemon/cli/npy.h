/* NumPy's .npy files, in format versions 1 to 3.
 *
 * NumPy has no bfloat16 or 8-bit floats, so those travel as their bits, in unsigned integers. */
#ifndef UOPD_NPY_H
#define UOPD_NPY_H

#include "protocol/format/port.h"

/* An array whose bytes are still in the file's order. */
struct npy {
    struct uopd_port array;
    bool big_endian, fortran_order;
    const char *data;
};

/* `npy` points into `file`. */
bool npy_parse(struct cursor file, struct npy *npy, struct error *error);

/* Checks that the array is one for `port`, and copies it out little-endian and row-major. */
bool npy_extract(const struct npy *npy, const struct uopd_port *port, void *data,
                 struct error *error);

/* Appends all that comes before an array's bytes. */
void npy_begin(const struct uopd_port *port, struct bytes *start);

#endif

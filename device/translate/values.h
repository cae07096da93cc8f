/* Values on the host, as the interpreter's registers hold them. */
#ifndef UOPD_VALUES_H
#define UOPD_VALUES_H

#include "device/translate/verified.h"

uint64_t value_of_const(const struct uop *uop);

/* The result of an arithmetic uop, given the `values` of all earlier ones. */
uint64_t value_of_arithmetic(const struct program *program, const struct uop *uop,
                             const uint64_t *values);

static inline wide value_as_number(unsigned dtype, uint64_t value) {
    return dtype_info[dtype].kind == KIND_SIGNED ? (wide)(int64_t)value : (wide)value;
}

#endif

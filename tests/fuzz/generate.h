/* Makes programs from choices. Most are valid, and a few are damaged on purpose. */
#ifndef UOPD_TESTS_GENERATE_H
#define UOPD_TESTS_GENERATE_H

#include "protocol/wire/program.h"
#include "tests/fuzz/choices.h"

/* Appends the wire form of a program of up to `steps` statements. Most values that it computes go
 * into a digest that it stores, so that a wrong one shows and a compiler cannot drop them.
 * A `portable` one is undamaged, and has no op whose rounding differs between devices. */
void generate_program(struct cursor *choices, unsigned steps, bool portable, struct bytes *wire);

/* Prints a program's text form. */
void print_program(FILE *file, const struct program *program);

#endif

/* What the subcommands share in reading their arguments. */
#ifndef UOPD_OPTIONS_H
#define UOPD_OPTIONS_H

#include <getopt.h>

#include "protocol/base/error.h"

enum { EXIT_USAGE = 2 };

/* Returns the `val` of the next option, whose value is in optarg; 'h' for -h; -1 at the end; or
 * '?' once it has logged a mistake. More than `most_operands` other arguments are a mistake. */
int options_next(int argc, char **argv, const struct option *options, int most_operands);

/* Reads a whole number. If `is_size`, a K, M, G or T (or KiB, ...) may follow: powers of 1024. */
bool parse_number(const char *text, bool is_size, uint64_t *number, struct error *error);

#endif

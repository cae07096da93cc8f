/* Translates a program to source for the device's compiler.
 *
 * The source is built from numbers alone: nothing that a client wrote as text reaches it, and
 * programs that differ only in their names or in their buffers' constant offsets give the same. */
#ifndef UOPD_SOURCE_H
#define UOPD_SOURCE_H

#include "device/translate/writer.h"

/* Appends the definition of run_blocks (see kernel/block.h) to `out`. */
bool source_translate(const struct target *target, const struct verified *verified,
                      const struct source_options *options, struct bytes *out, struct error *error);

/* How many words a thread of its source saves when it pauses. */
bool source_kept_rows(const struct verified *verified, uint64_t *rows, struct error *error);

#endif

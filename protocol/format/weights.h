/* Finds the weights file of a batch file. */
#ifndef UOPD_WEIGHTS_H
#define UOPD_WEIGHTS_H

#include "protocol/format/batch_file.h"
#include "protocol/format/safetensors.h"

/* Opens the weights of the batch file at `path`, if it has any, and checks that they hold every
 * stored buffer. Even on failure they must be closed. */
bool weights_open(const struct batch_file *file, const char *path, struct safetensors *weights,
                  struct error *error);

#endif

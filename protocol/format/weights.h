/* Which weights file belongs to which batch file.
 *
 * The weights of a saved NAME.json are NAME.safetensors, whatever it was called when it was saved:
 * so a pair may be copied or renamed. Both files carry one id, which no other pair has. A batch
 * file that a person wrote, or pointed at other weights, has those that it names. */
#ifndef UOPD_WEIGHTS_H
#define UOPD_WEIGHTS_H

#include "protocol/format/batch_file.h"
#include "protocol/format/safetensors.h"

/* The key in the metadata of all weights that uopd writes. */
#define WRITTEN_BY_KEY "written_by"

/* Opens the weights of the batch file at `path`, if it has any, and checks that they hold every
 * stored buffer. Even on failure they must be closed. */
bool weights_open(const struct batch_file *file, const char *path, struct safetensors *weights,
                  struct error *error);

/* Whether the buffer starts with bytes from the weights, which are then those of `tensor`. */
bool weights_hold(const struct batch_file *file, const struct safetensors *weights,
                  const struct file_buffer *buffer, struct uopd_port *tensor);

/* Whether the name is that of weights alone, and not of a batch file. */
bool names_weights(const char *path);

/* Appends the path for the weights of a batch file that is to be saved at `path`. What is there,
 * if anything, uopd wrote, and no other batch file of that stem needs. */
bool weights_choose_path(const char *path, struct bytes *chosen, struct error *error);

#endif

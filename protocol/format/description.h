/* What a client that attaches to a model knows of it.
 *
 * The description is the batch file less all that only the daemon needs, a NUL, a byte of uses for
 * each buffer, and a byte for each entry that says whether it changes state.
 *
 * A key stands for an entry or an array in any version of a model. It is a hash of the name and of
 * all else that a client relies on, and so does not depend on any order in the file. */
#ifndef UOPD_DESCRIPTION_H
#define UOPD_DESCRIPTION_H

#include "protocol/format/batch_file.h"

/* Appends it. A lack of memory shows in `description`. */
void description_write(const struct batch_file *file, struct bytes *description);

uint64_t key_of_state(const struct batch_file *file, uint32_t index);

/* `ports` are the entry's inputs or its outputs. */
uint64_t key_of_port(const struct batch_file *file, const struct file_entry *entry,
                     const struct file_ports *ports, uint32_t index);
uint64_t key_of_entry(const struct batch_file *file, const struct file_entry *entry);

#endif

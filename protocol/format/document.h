/* Reads a batch file of any version. */
#ifndef UOPD_DOCUMENT_H
#define UOPD_DOCUMENT_H

#include "protocol/format/batch_file.h"

/* Whatever these return, the caller later frees the file. The errors of the second name it. */
bool batch_file_parse(struct cursor text, struct batch_file *file, struct error *error);
bool batch_file_read(const char *path, struct batch_file *file, struct error *error);

/* The same for what description_write made. */
bool batch_file_parse_description(struct cursor description, struct batch_file *file,
                                  struct error *error);

#endif

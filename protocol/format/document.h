/* Reads a batch file of any version. */
#ifndef UOPD_DOCUMENT_H
#define UOPD_DOCUMENT_H

#include "protocol/format/batch_file.h"

/* Whatever these return, the caller later frees the file. The errors of the second name it. */
bool batch_file_parse(struct cursor text, struct batch_file *file, struct error *error);
bool batch_file_read(const char *path, struct batch_file *file, struct error *error);

/* If a file that has been read has a "together", makes it what that describes. */
bool batch_file_take_together(struct batch_file *file, struct error *error);

/* As batch_file_parse, for what description_write made. */
bool batch_file_parse_description(struct cursor description, struct batch_file *file,
                                  struct error *error);

#endif

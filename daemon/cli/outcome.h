/* What the subcommands that take a model share: their exit codes, and their warnings. */
#ifndef UOPD_OUTCOME_H
#define UOPD_OUTCOME_H

#include "protocol/client/instance.h"

enum { EXIT_BAD_INPUT = 3, EXIT_NO_DAEMON = 4 };

/* Logs the error, and returns its exit code. */
int outcome_of(const struct error *error);

/* The same for an error in a file, where passing a limit is the file's fault too. */
int outcome_of_file(const struct error *error);

/* Logs each line of uopd_publish_warning, as being about `path`. */
void log_publish_warning(const char *path);

#endif

#include "daemon/cli/outcome.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"

int outcome_of(const struct error *error) {
    log_error("%s", error->text);
    if (error->status == UOPD_DISCONNECTED) return EXIT_NO_DAEMON;
    return error->status == UOPD_INVALID ? EXIT_BAD_INPUT : EXIT_FAILURE;
}

int outcome_of_file(const struct error *error) {
    int code = outcome_of(error);
    return error->status == UOPD_LIMIT ? EXIT_BAD_INPUT : code;
}

void log_publish_warning(const char *path) {
    for (const char *line = uopd_publish_warning(); *line;) {
        size_t length = strcspn(line, "\n");
        log_warning("%s: %.*s", path, (int)length, line);
        line += length + (line[length] != '\0');
    }
}

#include "daemon/cli/outcome.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/log.h"

enum { LEAST_SIZE_WITH_PROGRESS = 64 << 20, BAR_WIDTH = 30 };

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

static void show_progress(uint64_t done, uint64_t total) {
    static const char full[BAR_WIDTH + 1] = "##############################";
    if (total < LEAST_SIZE_WITH_PROGRESS) return;
    fprintf(stderr, "\rloading weights [%-*.*s] %lu of %lu MiB%s", BAR_WIDTH,
            (int)(done * BAR_WIDTH / total), full, done >> 20, total >> 20,
            done == total ? "\n" : "");
}

load_progress *progress_bar(void) {
    return isatty(STDERR_FILENO) ? show_progress : NULL;
}

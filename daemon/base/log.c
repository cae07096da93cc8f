#include "daemon/base/log.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/text.h"

struct level {
    const char *journal_prefix, *plain_prefix;
};

/* $JOURNAL_STREAM is inherited by whatever a service starts, so it must match the descriptor. */
static bool writes_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(STDERR_FILENO, &status) != 0) return false;
    char ours[48];
    snprintf(ours, sizeof ours, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

__attribute__((format(printf, 2, 0))) static void write_line(struct level level, const char *format,
                                                             va_list arguments) {
    int saved_errno = errno;
    char line[PIPE_BUF]; /* one write of this size is never mixed with another's */
    char *end = stpcpy(line, writes_to_journal() ? level.journal_prefix : level.plain_prefix);
    vsnprintf(end, sizeof line - (size_t)(end - line), format, arguments);
    text_make_printable(end);
    end += strlen(end);
    *end++ = '\n';
    while (write(STDERR_FILENO, line, (size_t)(end - line)) < 0 && errno == EINTR) continue;
    errno = saved_errno;
}

void log_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line((struct level){"<6>", "uopd: "}, format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line((struct level){"<4>", "uopd: warning: "}, format, arguments);
    va_end(arguments);
}

void log_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line((struct level){"<3>", "uopd: error: "}, format, arguments);
    va_end(arguments);
}

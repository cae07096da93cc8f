#include "protocol/base/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "protocol/base/text.h"

void error_set(struct error *error, enum uopd_status status, const char *format, ...) {
    struct error fresh = {.status = status}; /* an argument may be the old text */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    va_end(arguments);
    text_make_printable(fresh.text);
    *error = fresh;
}

void error_locate(struct error *error, const char *format, ...) {
    char place[sizeof error->text / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place, sizeof place, format, arguments);
    va_end(arguments);
    error_set(error, error->status, "%s: %s", place, error->text);
}

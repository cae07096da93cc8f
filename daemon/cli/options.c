#include "daemon/cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"

int options_next(int argc, char **argv, const struct option *options, int most_operands) {
    int option = getopt_long(argc, argv, ":h", options, NULL);
    if (option == ':')
        log_error("%s needs a value; see `uopd %s --help`", argv[optind - 1], argv[0]);
    else if (option == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
        log_error("there is no option -%c; see `uopd %s --help`", optopt, argv[0]);
    else if (option == '?')
        log_error("there is no option %s; see `uopd %s --help`", argv[optind - 1], argv[0]);
    else if (option == -1 && argc - optind > most_operands)
        log_error("did not expect \"%s\"; see `uopd %s --help`", argv[argc - 1], argv[0]);
    else
        return option;
    return '?';
}

bool parse_number(const char *text, bool is_size, uint64_t *number, struct error *error) {
    static const char units[] = "KMGT";
    char *rest;
    errno = 0;
    uint64_t value = strtoull(text, &rest, 10);
    const char *unit = is_size && *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    unsigned shift = unit ? 10 * (unsigned)(unit - units + 1) : 0;
    if (unit) rest += strcmp(rest + 1, "iB") == 0 ? 3 : 1;

    if (!isdigit((unsigned char)*text) || *rest)
        return fail(error, UOPD_INVALID, "\"%s\" is not %s", text,
                    is_size ? "a size, such as 4096, 512M or 8G" : "a whole number");
    if (errno || value > (uint64_t)INT64_MAX >> shift)
        return fail(error, UOPD_INVALID, "%s is too large", text);
    *number = value << shift;
    return true;
}

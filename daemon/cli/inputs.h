/* The inputs that a command line gives a model: read from their files, used to choose the entry,
 * and checked against it. */
#ifndef UOPD_INPUTS_H
#define UOPD_INPUTS_H

#include "protocol/format/fit.h"

/* An option of the form NAME=VALUE. */
enum assignment_kind {
    ASSIGN_IN = 'i',
    ASSIGN_EACH = 'e', /* an array whose first axis is the runs */
    ASSIGN_OUT = 'o',
    ASSIGN_FEED = 'f',
    ASSIGN_ADVANCE = 'a',
    ASSIGN_STOP = 'x'
};
struct assignment {
    enum assignment_kind kind;
    char *name, *value; /* one string, cut at an equals sign */
};

/* Moves the cut to a later equals sign, if only that gives the name of a port of some entry. */
void assignment_cut(struct assignment *assignment, const struct batch_file *file);

bool parse_integer(const char *text, int64_t *value, struct error *error);

struct inputs {
    struct fit fit;
    uint32_t count;
    char **data;     /* for each port */
    uint64_t *steps; /* bytes from one run's to the next's */
    uint64_t runs;   /* 0 unless some input has one for each */
};

/* `entry` may be NULL. Whatever this returns, the caller later frees the inputs. */
bool inputs_read(struct inputs *inputs, const struct batch_file *file, const char *entry,
                 const struct assignment *assignments, size_t count, struct error *error);

/* Whether all were given, and integers are in their ranges. */
bool inputs_check(const struct inputs *inputs, struct error *error);
void inputs_free(struct inputs *inputs);

#endif

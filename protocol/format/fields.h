/* Reading JSON that a person may have written, with errors that say what was expected where. */
#ifndef UOPD_FIELDS_H
#define UOPD_FIELDS_H

#include <jansson.h>

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

/* The text after its UTF-8 byte order mark, if it has one. */
struct cursor fields_skip_mark(struct cursor text);

/* Parses an object, after a byte order mark if there is one. The caller owns it. */
bool fields_parse(struct cursor text, json_t **object, struct error *error);

/* Fails with "expected WHAT, found VALUE". A NULL value is one that is missing. */
bool fields_expected(const json_t *value, const char *what, struct error *error);

/* Checks that `object` is one, and has no key but "comment" and those in `keys`, which are listed
 * as "a, b, c". A misspelt key would otherwise pass for an absent one. */
bool fields_only(const json_t *object, const char *keys, struct error *error);

/* Whether `text` has 1 to 255 bytes, and none is an ASCII control. */
bool is_name(const char *text);

/* These read a value, which may be NULL. */
bool value_as_integer(const json_t *value, int64_t least, int64_t *number, struct error *error);
bool value_as_name(const json_t *value, const char **name, struct error *error);

/* These read an object's member, and name it in their errors. */
bool field_integer(const json_t *object, const char *key, int64_t least, int64_t *number,
                   struct error *error);
bool field_name(const json_t *object, const char *key, const char **name, struct error *error);

/* One that is absent counts as false. */
bool field_flag(const json_t *object, const char *key, bool *flag, struct error *error);

/* Calls `read` for each element of an array. One that is absent counts as empty. */
bool field_each(const json_t *object, const char *key,
                bool (*read)(void *context, const json_t *element, struct error *error),
                void *context, struct error *error);

/* Reads "shape" into the rank, shape and size of `port`, whose elements have `element_size`. */
bool field_shape(const json_t *object, unsigned element_size, struct uopd_port *port,
                 struct error *error);

#endif

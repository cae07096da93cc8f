#include "protocol/format/fields.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/format/port.h"

enum { MAX_NAME_LENGTH = 255, SHOWN_LENGTH = 40 };

static bool starts_with(struct cursor text, const char *prefix) {
    return text.size >= strlen(prefix) && memcmp(text.data, prefix, strlen(prefix)) == 0;
}

struct cursor fields_skip_mark(struct cursor text) {
    if (starts_with(text, "\xef\xbb\xbf")) cursor_take(&text, 3, 1);
    return text;
}

bool fields_parse(struct cursor text, json_t **object, struct error *error) {
    text = fields_skip_mark(text);
    if (starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff"))
        return fail(error, UOPD_INVALID, "it is UTF-16; save it as UTF-8");
    if (!text.size) return fail(error, UOPD_INVALID, "it is empty; expected a JSON object");
    json_error_t problem;
    *object = json_loadb(text.data, text.size, JSON_REJECT_DUPLICATES, &problem);
    if (*object) return json_is_object(*object) || fields_expected(*object, "an object", error);
    bool truncated = json_error_code(&problem) == json_error_premature_end_of_input;
    return fail(error, UOPD_INVALID, "line %d, column %d: %s: %s", problem.line, problem.column,
                truncated ? "the JSON is cut short" : "not valid JSON", problem.text);
}

bool fields_expected(const json_t *value, const char *what, struct error *error) {
    if (!value) return fail(error, UOPD_INVALID, "it is missing; expected %s", what);
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    if (!text) return fail_memory(error);
    error_set(error, UOPD_INVALID, "expected %s, found %.*s%s", what, SHOWN_LENGTH, text,
              strlen(text) > SHOWN_LENGTH ? "..." : "");
    free(text);
    return false;
}

static bool is_listed(const char *key, const char *keys) {
    for (size_t length; *keys; keys += length + strspn(keys + length, ", ")) {
        length = strcspn(keys, ",");
        if (strlen(key) == length && memcmp(key, keys, length) == 0) return true;
    }
    return false;
}

bool fields_only(const json_t *object, const char *keys, struct error *error) {
    if (!json_is_object(object)) return fields_expected(object, "an object", error);
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value)
        if (!is_listed(key, keys) && strcmp(key, "comment") != 0)
            return fail(error, UOPD_INVALID, "unknown key \"%.*s\"; the keys here are %s",
                        SHOWN_LENGTH, key, keys);
    return true;
}

bool value_as_integer(const json_t *value, int64_t least, int64_t *number, struct error *error) {
    /* Some writers spell 4 as 4.0. Below 2^53 that is exact. */
    double real = json_real_value(value);
    bool whole = json_is_real(value) && real > -0x1p53 && real < 0x1p53 && real == (int64_t)real;
    *number = whole ? (int64_t)real : json_integer_value(value);
    if (!whole && !json_is_integer(value)) return fields_expected(value, "a whole number", error);
    return *number >= least ||
           fail(error, UOPD_INVALID, "expected at least %ld, found %ld", least, *number);
}

bool is_name(const char *text) {
    for (const char *letter = text; *letter; letter++)
        if ((unsigned char)*letter < ' ' || *letter == 0x7f) return false;
    return *text && strlen(text) <= MAX_NAME_LENGTH;
}

bool value_as_name(const json_t *value, const char **name, struct error *error) {
    *name = json_string_value(value);
    return (*name && is_name(*name)) ||
           fields_expected(value, "a string of 1 to 255 printable bytes", error);
}

bool field_integer(const json_t *object, const char *key, int64_t least, int64_t *number,
                   struct error *error) {
    return value_as_integer(json_object_get(object, key), least, number, error) ||
           fail_at(error, "%s", key);
}

bool field_name(const json_t *object, const char *key, const char **name, struct error *error) {
    return value_as_name(json_object_get(object, key), name, error) || fail_at(error, "%s", key);
}

bool field_flag(const json_t *object, const char *key, bool *flag, struct error *error) {
    const json_t *value = json_object_get(object, key);
    *flag = json_is_true(value);
    return !value || json_is_boolean(value) || fields_expected(value, "true or false", error) ||
           fail_at(error, "%s", key);
}

bool field_each(const json_t *object, const char *key,
                bool (*read)(void *context, const json_t *element, struct error *error),
                void *context, struct error *error) {
    const json_t *array = json_object_get(object, key);
    if (array && !json_is_array(array))
        return fields_expected(array, "an array", error) || fail_at(error, "%s", key);
    for (size_t i = 0; i < json_array_size(array); i++)
        if (!read(context, json_array_get(array, i), error))
            return fail_at(error, "%s[%zu]", key, i);
    return true;
}

static bool read_extent(void *port, const json_t *value, struct error *error) {
    int64_t extent;
    return value_as_integer(value, 0, &extent, error) && port_extend(port, (uint64_t)extent, error);
}

bool field_shape(const json_t *object, unsigned element_size, struct uopd_port *port,
                 struct error *error) {
    port->rank = 0;
    port->size = element_size;
    if (!json_object_get(object, "shape"))
        return fields_expected(NULL, "an array such as [2, 3]", error) || fail_at(error, "shape");
    return field_each(object, "shape", read_extent, port, error);
}

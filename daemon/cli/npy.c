#include "daemon/cli/npy.h"

#include <stdio.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
enum { MAGIC_SIZE = sizeof MAGIC - 1, WORD_SIZE = 32 };

/* The dtype in which NumPy holds one of ours. */
static enum dtype carrier_of(enum dtype dtype) {
    if (dtype == DTYPE_BF16) return DTYPE_U16;
    return dtype_is_float(dtype) && dtype_info[dtype].size == 1 ? DTYPE_U8 : dtype;
}

static char letter_of(enum dtype dtype) {
    static const char letters[] = {
        [KIND_BOOL] = 'b', [KIND_SIGNED] = 'i', [KIND_UNSIGNED] = 'u', [KIND_FLOAT] = 'f'};
    return letters[dtype_info[dtype].kind];
}

/* ---- The header: a Python dict of 'descr', 'fortran_order' and 'shape' ---- */

static void skip_blanks(struct cursor *text) {
    while (text->size && *text->data && strchr(" \t\r\n", *text->data)) cursor_take(text, 1, 1);
}

static bool accept(struct cursor *text, const char *word) {
    skip_blanks(text);
    size_t length = strlen(word);
    return text->size >= length && memcmp(text->data, word, length) == 0 &&
           cursor_take(text, length, 1);
}

static bool expected(const struct cursor *text, const char *what, struct error *error) {
    return fail(error, UOPD_INVALID, "expected %s at \"%.*s\"", what, (int)MIN(text->size, 20),
                text->data);
}

static bool read_string(struct cursor *text, char word[WORD_SIZE]) {
    if (!accept(text, "'") && !accept(text, "\"")) return false;
    const char *end = memchr(text->data, text->data[-1], MIN(text->size, WORD_SIZE));
    if (!end) return false;
    size_t length = (size_t)(end - text->data);
    cursor_read(text, word, length + 1);
    word[length] = '\0';
    return true;
}

static bool read_dtype(struct cursor *text, struct npy *npy, struct error *error) {
    char word[WORD_SIZE], known[WORD_SIZE];
    if (!read_string(text, word)) return expected(text, "a plain dtype such as '<f4'", error);
    npy->big_endian = *word == '>';
    for (enum dtype dtype = DTYPE_BOOL; dtype < DTYPE_COUNT; dtype++) {
        snprintf(known, sizeof known, "%c%u", letter_of(dtype), dtype_info[dtype].size);
        if (carrier_of(dtype) != dtype || strcmp(word + strspn(word, "<>|="), known) != 0) continue;
        npy->array.dtype = dtype_info[dtype].name;
        return true;
    }
    return fail(error, UOPD_INVALID, "its dtype '%s' is not a bool, an integer or a float", word);
}

static bool read_order(struct cursor *text, struct npy *npy, struct error *error) {
    npy->fortran_order = accept(text, "True");
    return npy->fortran_order || accept(text, "False") || expected(text, "True or False", error);
}

/* Leaves the number of elements as the array's size. */
static bool read_shape(struct cursor *text, struct npy *npy, struct error *error) {
    npy->array.rank = 0;
    npy->array.size = 1;
    if (!accept(text, "(")) return expected(text, "a shape", error);
    while (!accept(text, ")")) {
        uint64_t extent = 0, digits = 0;
        for (; text->size && *text->data >= '0' && *text->data <= '9' && digits < 19; digits++)
            extent = extent * 10 + (uint64_t)(*(const char *)cursor_take(text, 1, 1) - '0');
        if (!digits) return expected(text, "an extent", error);
        if (!port_extend(&npy->array, extent, error)) return false;
        accept(text, "L"); /* as Python 2 wrote it */
        accept(text, ",");
    }
    return true;
}

static bool read_header(struct cursor text, struct npy *npy, struct error *error) {
    static const struct {
        const char *key;
        bool (*read)(struct cursor *text, struct npy *npy, struct error *error);
    } fields[] = {{"descr", read_dtype}, {"fortran_order", read_order}, {"shape", read_shape}};
    bool seen[COUNT_OF(fields)] = {0};
    if (!accept(&text, "{")) return expected(&text, "{", error);
    for (; !accept(&text, "}"); accept(&text, ",")) {
        char key[WORD_SIZE];
        if (!read_string(&text, key) || !accept(&text, ":")) return expected(&text, "a key", error);
        size_t i = 0;
        while (i < COUNT_OF(fields) && strcmp(key, fields[i].key) != 0) i++;
        if (i == COUNT_OF(fields)) return fail(error, UOPD_INVALID, "unknown key '%s'", key);
        if (!fields[i].read(&text, npy, error)) return false;
        seen[i] = true;
    }
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!seen[i]) return fail(error, UOPD_INVALID, "'%s' is missing", fields[i].key);
    return true;
}

bool npy_parse(struct cursor file, struct npy *npy, struct error *error) {
    *npy = (struct npy){0};
    const char *magic = cursor_take(&file, MAGIC_SIZE, 1);
    if (!magic || memcmp(magic, MAGIC, MAGIC_SIZE) != 0)
        return fail(error, UOPD_INVALID, "it is not a .npy file; write one with numpy.save");
    uint8_t version[2] = {1};
    uint32_t size = 0;
    bool whole = cursor_read(&file, version, sizeof version);
    if (version[0] < 1 || version[0] > 3)
        return fail(error, UOPD_INVALID, "it has .npy format version %u; expected 1, 2 or 3",
                    version[0]);
    whole = whole && cursor_read(&file, &size, version[0] == 1 ? 2 : 4);
    const char *header = whole ? cursor_take(&file, size, 1) : NULL;
    if (!header) return fail(error, UOPD_INVALID, "it is cut short inside its header");
    if (!read_header((struct cursor){header, size}, npy, error)) return fail_at(error, "header");
    npy->array.size *= dtype_info[dtype_named(npy->array.dtype)].size;
    npy->data = file.data;
    return file.size == npy->array.size ||
           fail(error, UOPD_INVALID, "%s: %s takes %lu bytes, and %zu follow the header",
                file.size < npy->array.size ? "it is cut short" : "it is too long",
                port_describe(&npy->array).text, npy->array.size, file.size);
}

/* ---- The data ---- */

/* Where, in Fortran order, the element lies that is `index`th in row-major order. */
static uint64_t fortran_index(const struct uopd_port *array, uint64_t index) {
    uint64_t position = 0;
    for (uint32_t axis = array->rank; axis--; index /= array->shape[axis])
        position = position * array->shape[axis] + index % array->shape[axis];
    return position;
}

bool npy_extract(const struct npy *npy, const struct uopd_port *port, void *data,
                 struct error *error) {
    enum dtype dtype = dtype_named(port->dtype);
    struct uopd_port carried = *port;
    carried.dtype = dtype_info[carrier_of(dtype)].name;
    if (!port_matches(&npy->array, &carried))
        return fail(error, UOPD_INVALID, "expected %s%s%s, found %s", port_describe(port).text,
                    carrier_of(dtype) == dtype ? "" : ", as bits in ",
                    carrier_of(dtype) == dtype ? "" : carried.dtype,
                    port_describe(&npy->array).text);
    if (!npy->big_endian && !npy->fortran_order) {
        memcpy(data, npy->data, port->size);
        return true;
    }
    unsigned size = dtype_info[dtype].size;
    char *target = data;
    for (uint64_t i = 0; i < port->size / size; i++) {
        const char *source = npy->data + (npy->fortran_order ? fortran_index(port, i) : i) * size;
        for (unsigned byte = 0; byte < size; byte++)
            *target++ = source[npy->big_endian ? size - 1 - byte : byte];
    }
    return true;
}

void npy_begin(const struct uopd_port *port, struct bytes *start) {
    enum dtype dtype = carrier_of(dtype_named(port->dtype));
    unsigned size = dtype_info[dtype].size;
    struct bytes header = {0};
    bytes_print(&header, "{'descr': '%c%c%u', 'fortran_order': False, 'shape': (",
                size == 1 ? '|' : '<', letter_of(dtype), size);
    for (uint32_t i = 0; i < port->rank; i++) bytes_print(&header, "%lu, ", port->shape[i]);
    bytes_print(&header, ")}");
    /* The data starts at a multiple of 64, after spaces and a newline. */
    size_t before = MAGIC_SIZE + 2 + sizeof(uint16_t);
    uint16_t length = (uint16_t)(ROUND_UP(before + header.size + 1, 64) - before);
    bytes_append(start, MAGIC "\1\0", MAGIC_SIZE + 2);
    bytes_append(start, &length, sizeof length);
    start->failed |= header.failed;
    bytes_print(start, "%-*s\n", length - 1, header.data);
    bytes_free(&header);
}

#include "daemon/cli/values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/text.h"

enum { MOST_SHOWN_WHOLE = 200, SHOWN_AT_EACH_END = 3 };

/* Which of a narrow float's bit patterns are not numbers. */
enum specials { AS_IEEE, ONLY_ALL_ONES, ONLY_MINUS_ZERO };

static const struct narrow_float {
    int mantissa_bits, bias;
    enum specials specials;
} narrow_floats[DTYPE_COUNT] = {
    [DTYPE_F16] = {10, 15, AS_IEEE},
    [DTYPE_BF16] = {7, 127, AS_IEEE},
    [DTYPE_E4M3] = {3, 7, ONLY_ALL_ONES},
    [DTYPE_E5M2] = {2, 15, AS_IEEE},
    [DTYPE_E4M3FNUZ] = {3, 8, ONLY_MINUS_ZERO},
    [DTYPE_E5M2FNUZ] = {2, 16, ONLY_MINUS_ZERO},
};

static double widen(enum dtype dtype, uint64_t bits) {
    union {
        uint64_t bits;
        float single;
        double wide;
    } native = {bits};
    if (dtype == DTYPE_F32) return native.single;
    if (dtype == DTYPE_F64) return native.wide;
    const struct narrow_float *format = &narrow_floats[dtype];
    uint64_t sign = 1ULL << (8 * dtype_info[dtype].size - 1), one = 1ULL << format->mantissa_bits;
    uint64_t magnitude = bits & ~sign, mantissa = magnitude % one;
    int exponent = (int)(magnitude / one);
    double value = ldexp((double)(exponent ? one + mantissa : mantissa),
                         MAX(exponent, 1) - format->bias - format->mantissa_bits);
    if (format->specials == AS_IEEE && magnitude >= sign - one) value = mantissa ? NAN : INFINITY;
    if (format->specials == ONLY_ALL_ONES && magnitude == sign - 1) value = NAN;
    if (format->specials == ONLY_MINUS_ZERO && bits == sign) value = NAN;
    return bits & sign ? -value : value;
}

struct printer {
    FILE *stream;
    const struct uopd_port *port;
    const char *data;
    enum dtype dtype;
    bool as_json, abridged;
};

/* With no more digits than it takes to read the same value back. */
static void print_float(const struct printer *printer, double value) {
    if (!isfinite(value)) {
        const char *word = isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
        fprintf(printer->stream, printer->as_json ? "\"%s\"" : "%s", word);
        return;
    }
    char text[32];
    bool is_double = printer->dtype == DTYPE_F64;
    for (int digits = is_double ? 15 : 6; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if ((is_double ? strtod(text, NULL) : strtof(text, NULL)) == value) break;
    }
    fprintf(printer->stream, "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

static void print_element(const struct printer *printer, uint64_t index) {
    const struct dtype_info *info = &dtype_info[printer->dtype];
    uint64_t bits = 0;
    unsigned unused = 64 - 8 * info->size;
    memcpy(&bits, printer->data + index * info->size, info->size);
    switch (info->kind) {
    case KIND_BOOL: fputs(bits ? "true" : "false", printer->stream); break;
    case KIND_SIGNED: fprintf(printer->stream, "%ld", (int64_t)(bits << unused) >> unused); break;
    case KIND_FLOAT: print_float(printer, widen(printer->dtype, bits)); break;
    default: fprintf(printer->stream, "%lu", bits);
    }
}

/* Prints the `index`th of the arrays that the axes from `axis` on span. */
static void print_axis(const struct printer *printer, uint32_t axis, uint64_t index) {
    if (axis == printer->port->rank) {
        print_element(printer, index);
        return;
    }
    uint64_t extent = printer->port->shape[axis];
    bool on_one_line = printer->as_json || axis + 1 == printer->port->rank;
    fputc('[', printer->stream);
    for (uint64_t i = 0; i < extent; i++) {
        if (i) fprintf(printer->stream, on_one_line ? ", " : ",\n%*s", (int)axis + 1, "");
        if (printer->abridged && i == SHOWN_AT_EACH_END && extent > 2 * SHOWN_AT_EACH_END) {
            fputs("...", printer->stream);
            i = extent - SHOWN_AT_EACH_END - 1;
        } else {
            print_axis(printer, axis + 1, index * extent + i);
        }
    }
    fputc(']', printer->stream);
}

void values_print(FILE *stream, const struct uopd_port *port, const void *data) {
    enum dtype dtype = dtype_named(port->dtype);
    bool abridged = port->size / dtype_info[dtype].size > MOST_SHOWN_WHOLE;
    print_axis(&(struct printer){stream, port, data, dtype, false, abridged}, 0, 0);
}

void values_print_json(FILE *stream, const struct uopd_port *port, const void *data) {
    fputc('"', stream);
    for (const char *letter = port->name; *letter;) {
        uint32_t control;
        size_t length = text_control(letter, &control);
        if (length)
            fprintf(stream, "\\u%04x", control);
        else
            fprintf(stream, strchr("\"\\", *letter) ? "\\%c" : "%c", *letter);
        letter += length ? length : 1;
    }
    fputs("\": ", stream);
    print_axis(&(struct printer){stream, port, data, dtype_named(port->dtype), true, false}, 0, 0);
}

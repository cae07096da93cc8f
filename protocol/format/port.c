#include "protocol/format/port.h"

#include <stdio.h>
#include <string.h>

/* Far beyond any device, and low enough that sums of sizes do not wrap. */
static const uint64_t max_size = 1ULL << 44;

enum dtype dtype_named(const char *name) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(name, dtype_info[dtype].name) == 0) return dtype;
    return DTYPE_VOID;
}

bool port_extend(struct uopd_port *port, uint64_t extent, struct error *error) {
    if (port->rank == UOPD_MAX_RANK)
        return fail(error, UOPD_LIMIT, "an array has at most %d axes", UOPD_MAX_RANK);
    if (extent > max_size / MAX(port->size, 1))
        return fail(error, UOPD_LIMIT, "an array has at most 16 TiB");
    port->shape[port->rank++] = extent;
    port->size *= extent;
    return true;
}

bool port_stack(struct uopd_port *port, uint64_t extent, struct error *error) {
    if (!port_extend(port, extent, error)) return false;
    memmove(port->shape + 1, port->shape, (port->rank - 1) * sizeof *port->shape);
    port->shape[0] = extent;
    port->is_integer = false;
    return true;
}

bool port_matches(const struct uopd_port *port, const struct uopd_port *other) {
    return strcmp(port->dtype, other->dtype) == 0 && port->rank == other->rank &&
           memcmp(port->shape, other->shape, port->rank * sizeof *port->shape) == 0;
}

struct port_text port_describe(const struct uopd_port *port) {
    struct port_text described;
    char *text = described.text, *end = text + sizeof described.text;
    if (port->is_integer) {
        snprintf(text, sizeof described.text, "integer from %ld to %ld", port->least, port->most);
        return described;
    }
    text += snprintf(text, sizeof described.text, "%.16s [", port->dtype);
    for (uint32_t i = 0; i < port->rank; i++)
        text += snprintf(text, (size_t)(end - text), "%s%lu", i ? ", " : "", port->shape[i]);
    snprintf(text, (size_t)(end - text), "]");
    return described;
}

bool port_admits(const struct uopd_port *port, int64_t value, struct error *error) {
    return (value >= port->least && value <= port->most) ||
           fail(error, UOPD_INVALID, "input \"%s\" is %ld; expected an %s", port->name, value,
                port_describe(port).text);
}

bool port_find(const struct uopd_port *ports, uint32_t count, const char *role, const char *name,
               uint32_t *index, struct error *error) {
    for (*index = 0; *index < count; ++*index)
        if (strcmp(ports[*index].name, name) == 0) return true;
    error_set(error, UOPD_INVALID, "there is no %s \"%.60s\"; it has%s", role, name,
              count ? "" : " none");
    for (uint32_t i = 0; i < count; i++)
        error_set(error, UOPD_INVALID, "%s%s \"%s\"", error->text, i ? "," : "", ports[i].name);
    return false;
}

bool dtype_holds(enum dtype dtype, int64_t value) {
    unsigned bits = dtype == DTYPE_BOOL ? 1 : 8 * dtype_info[dtype].size;
    if (bits == 64) return true;
    int64_t least = dtype_info[dtype].kind == KIND_SIGNED ? -(1LL << (bits - 1)) : 0;
    return value >= least && value < least + (1LL << bits);
}

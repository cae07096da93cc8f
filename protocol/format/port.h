/* A struct uopd_port describes any named array: a model's input, a buffer, a tensor in a file. */
#ifndef UOPD_PORT_H
#define UOPD_PORT_H

#include "protocol/wire/program.h"

/* The dtype that is called `name`; or DTYPE_VOID. */
enum dtype dtype_named(const char *name);

static inline unsigned port_element_size(const struct uopd_port *port) {
    return dtype_info[dtype_named(port->dtype)].size;
}

/* Adds a last axis, and multiplies the size by its extent. */
bool port_extend(struct uopd_port *port, uint64_t extent, struct error *error);

/* Adds a first axis likewise. An integer becomes an array. */
bool port_stack(struct uopd_port *port, uint64_t extent, struct error *error);

/* Whether the two have the same dtype and shape. */
bool port_matches(const struct uopd_port *port, const struct uopd_port *other);

/* "f32 [2, 3]", or "integer from 1 to 5". */
struct port_text {
    char text[32 + 22 * UOPD_MAX_RANK];
};
struct port_text port_describe(const struct uopd_port *port);

/* Checks the value of an integer input. */
bool port_admits(const struct uopd_port *port, int64_t value, struct error *error);

/* Finds the port that is called `name`. The error says that the `role`s have other names. */
bool port_find(const struct uopd_port *ports, uint32_t count, const char *role, const char *name,
               uint32_t *index, struct error *error);

/* Whether an integer or bool dtype can hold `value`. A u64 takes it as its bits. */
bool dtype_holds(enum dtype dtype, int64_t value);

#endif

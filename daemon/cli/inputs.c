#include "daemon/cli/inputs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cli/npy.h"
#include "device/translate/values.h"
#include "protocol/base/files.h"

/* What one assignment gives. */
struct given {
    const struct assignment *assignment;
    bool is_number;
    struct bytes content;
    struct npy npy;
};

bool parse_integer(const char *text, int64_t *value, struct error *error) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return (!errno && end != text && !*end) ||
           fail(error, UOPD_INVALID, "expected a whole number, found \"%.60s\"", text);
}

/* The largest port of that name in any entry, or NULL. */
static const struct uopd_port *port_named(const struct batch_file *file, bool is_output,
                                          const char *name) {
    const struct uopd_port *found = NULL;
    for (uint32_t i = 0; i < file->entry_count; i++) {
        const struct file_ports *ports =
            is_output ? &file->entries[i].outputs : &file->entries[i].inputs;
        for (const struct uopd_port *port = ports->ports; port < ports->ports + ports->count;
             port++)
            if (strcmp(port->name, name) == 0 && (!found || port->size > found->size)) found = port;
    }
    return found;
}

void assignment_cut(struct assignment *assignment, const struct batch_file *file) {
    bool is_output = assignment->kind == ASSIGN_OUT || assignment->kind == ASSIGN_STOP;
    char *first = assignment->name + strlen(assignment->name), *cut = first;
    while (cut && !port_named(file, is_output, assignment->name)) {
        *cut = '=';
        if ((cut = strchr(cut + 1, '='))) *cut = '\0';
    }
    if (!cut) *first = '\0';
    assignment->value = (cut ? cut : first) + 1;
}

/* ---- Reading ---- */

static bool stands_for_number(const char *text, const struct uopd_port *port) {
    char *end;
    (void)strtod(text, &end);
    return port->is_integer || (end != text && !*end && access(text, F_OK) != 0);
}

/* The limit leaves room for an array of the wrong shape, which deserves the better message. */
static bool read_given(struct given *given, const struct uopd_port *port, struct error *error) {
    const char *path = given->assignment->value;
    bool each = given->assignment->kind == ASSIGN_EACH;
    if ((given->is_number = !each && stands_for_number(path, port))) return true;
    bool ok =
        file_read(path, each ? SIZE_MAX : 8 * port->size + (1U << 30), &given->content, error) &&
        npy_parse((struct cursor){given->content.data, given->content.size}, &given->npy, error) &&
        (!each || (given->npy.array.rank && given->npy.array.shape[0]) ||
         fail(error, UOPD_INVALID, "--each takes an array whose first axis has some rows"));
    return ok || fail_at(error, "input \"%s\": %s", port->name, file_label(path));
}

/* What one run gets. */
static struct uopd_port shape_of(const struct given *given) {
    struct uopd_port port = given->npy.array;
    port.name = given->assignment->name;
    if (given->assignment->kind == ASSIGN_EACH) {
        port.size /= port.shape[0];
        memmove(port.shape, port.shape + 1, sizeof port.shape - sizeof *port.shape);
        port.shape[--port.rank] = 0;
    }
    port.is_integer = given->is_number;
    return port;
}

/* ---- Checking ---- */

static bool store_number(const char *text, const struct uopd_port *port, char *data,
                         struct error *error) {
    enum dtype dtype = dtype_named(port->dtype);
    int64_t integer;
    if (port->size != dtype_info[dtype].size)
        return fail(error, UOPD_INVALID, "expected a .npy file of %s, found the number %s",
                    port_describe(port).text, text);
    if (dtype_is_float(dtype)) {
        union {
            double number;
            int64_t bits;
        } value = {strtod(text, NULL)};
        integer = (int64_t)value_of_const(
            &(struct uop){.op = OP_CONST, .dtype = dtype, .lanes = 1, .immediate = {value.bits}});
    } else if (!parse_integer(text, &integer, error)) {
        return false;
    } else if (!dtype_holds(dtype, integer)) {
        return fail(error, UOPD_INVALID, "%s cannot hold %ld", port->dtype, integer);
    }
    memcpy(data, &integer, port->size);
    return true;
}

static bool store(struct inputs *inputs, uint32_t index, const struct given *given,
                  struct error *error) {
    struct uopd_port whole = inputs->fit.inputs[index];
    if (given->assignment->kind == ASSIGN_EACH) {
        uint64_t runs = given->npy.array.shape[0];
        if (inputs->runs && runs != inputs->runs)
            return fail(error, UOPD_INVALID, "it has %lu rows, but another --each has %lu", runs,
                        inputs->runs);
        inputs->runs = runs;
        inputs->steps[index] = whole.size;
        if (!port_stack(&whole, runs, error)) return false;
    }
    if (!given->is_number && whole.size > given->npy.array.size) /* it cannot match */
        return npy_extract(&given->npy, &whole, NULL, error) ||
               fail_at(error, "%s", file_label(given->assignment->value));
    if (!(inputs->data[index] = malloc(whole.size + 1))) return fail_memory(error);
    if (given->is_number)
        return store_number(given->assignment->value, &whole, inputs->data[index], error);
    return npy_extract(&given->npy, &whole, inputs->data[index], error) ||
           fail_at(error, "%s", file_label(given->assignment->value));
}

static bool store_all(struct inputs *inputs, const struct given *givens, uint32_t count,
                      struct error *error) {
    inputs->count = inputs->fit.entry->inputs.count;
    inputs->data = calloc(inputs->count + 1, sizeof *inputs->data);
    inputs->steps = calloc(inputs->count + 1, sizeof *inputs->steps);
    if (!inputs->data || !inputs->steps) return fail_memory(error);
    for (uint32_t i = 0, index; i < count; i++) {
        const char *name = givens[i].assignment->name;
        if (!port_find(inputs->fit.inputs, inputs->count, "input", name, &index, error))
            return false;
        if (!store(inputs, index, &givens[i], error)) return fail_at(error, "input \"%s\"", name);
    }
    return true;
}

bool inputs_check(const struct inputs *inputs, struct error *error) {
    for (uint32_t i = 0; i < inputs->count; i++) {
        const struct uopd_port *port = &inputs->fit.inputs[i];
        if (!inputs->data[i])
            return fail(error, UOPD_INVALID, "input \"%s\" (%s) is missing; add --in %s=%s",
                        port->name, port_describe(port).text, port->name,
                        port->is_integer ? "NUMBER" : "FILE.npy");
        for (uint64_t run = 0; port->is_integer && run < (inputs->steps[i] ? inputs->runs : 1);
             run++)
            if (!port_admits(port, ((const int64_t *)inputs->data[i])[run], error)) return false;
    }
    return true;
}

/* A name that no entry has is left for the choice of an entry to refuse. */
static bool gather(const struct batch_file *file, const struct assignment *assignment,
                   struct given *givens, struct uopd_port *shapes, uint32_t *count,
                   struct error *error) {
    if (assignment->kind != ASSIGN_IN && assignment->kind != ASSIGN_EACH) return true;
    for (uint32_t i = 0; i < *count; i++)
        if (strcmp(shapes[i].name, assignment->name) == 0)
            return fail(error, UOPD_INVALID, "input \"%s\" is given twice", assignment->name);
    const struct uopd_port *port = port_named(file, false, assignment->name);
    struct given *given = &givens[(*count)++];
    given->assignment = assignment;
    if (port && !read_given(given, port, error)) return false;
    shapes[*count - 1] = port ? shape_of(given) : (struct uopd_port){.name = assignment->name};
    return true;
}

bool inputs_read(struct inputs *inputs, const struct batch_file *file, const char *name,
                 const struct assignment *assignments, size_t count, struct error *error) {
    const struct file_entry *entry = NULL;
    struct given *givens = calloc(count + 1, sizeof *givens);
    struct uopd_port *shapes = calloc(count + 1, sizeof *shapes);
    uint32_t given = 0;
    *inputs = (struct inputs){0};
    bool ok = ((givens && shapes) || fail_memory(error)) &&
              ((!name && file->entry_count > 1) || entry_find(file, name, &entry, error));
    for (size_t i = 0; ok && i < count; i++)
        ok = gather(file, &assignments[i], givens, shapes, &given, error);
    ok = ok &&
         (entry && (!file->pads || given != entry->inputs.count)
              ? fit_whole(entry, &inputs->fit, error)
              : fit_inputs(file, entry, shapes, given, &inputs->fit, error)) &&
         store_all(inputs, givens, given, error);
    while (given) bytes_free(&givens[--given].content);
    free(givens);
    free(shapes);
    return ok;
}

void inputs_free(struct inputs *inputs) {
    for (uint32_t i = 0; inputs->data && i < inputs->count; i++) free(inputs->data[i]);
    free(inputs->data);
    free(inputs->steps);
    fit_free(&inputs->fit);
}

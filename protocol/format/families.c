#include "protocol/format/families.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/wire/wire.h"

/* The port's rank if it has no such axis. */
static uint32_t find_axis(const struct file_ports *ports, uint32_t index, const char *axis) {
    uint32_t rank = ports->ports[index].rank;
    char *end;
    unsigned long number = strtoul(axis, &end, 10);
    if (end != axis && !*end) return (uint32_t)MIN(number, rank);
    uint32_t found = 0;
    while (found < rank &&
           !(axis_name(ports, index, found) && strcmp(axis_name(ports, index, found), axis) == 0))
        found++;
    return found;
}

uint32_t rows_outer(const struct file_ports *ports, uint32_t index, const char *axis) {
    uint64_t outer = 1;
    for (uint32_t i = axis ? find_axis(ports, index, axis) : 0; i-- > 0;)
        outer *= ports->ports[index].shape[i];
    return (uint32_t)MIN(outer, UINT32_MAX);
}

/* `rows` is 0, or what other ports have. */
static bool count_rows(const struct file_ports *ports, const char *axis, uint32_t *rows,
                       struct error *error) {
    for (uint32_t i = 0; i < ports->count; i++) {
        const struct uopd_port *port = &ports->ports[i];
        uint32_t at = find_axis(ports, i, axis);
        if (port->is_integer) continue;
        if (at == port->rank || !port->size)
            return fail(error, UOPD_INVALID, "\"%s\" (%s) has no rows along axis %s", port->name,
                        port_describe(port).text, axis);
        if (port->shape[at] > WIRE_MAX_ROWS || (*rows && port->shape[at] != *rows))
            return fail(error, UOPD_INVALID,
                        "\"%s\" (%s) must have as many rows along axis %s as the other ports, "
                        "and at most %d",
                        port->name, port_describe(port).text, axis, WIRE_MAX_ROWS);
        *rows = (uint32_t)port->shape[at];
    }
    return true;
}

/* Each input has the axis. */
static bool check_independent(const struct file_entry *entry, const char *axis,
                              struct error *error) {
    const struct file_ports *inputs = &entry->inputs;
    for (uint32_t i = 0; i < inputs->count; i++) {
        const json_t *name = json_array_get(inputs->axes[i], find_axis(inputs, i, axis));
        for (size_t k = 0; json_is_string(name) && k < json_array_size(entry->coupled); k++)
            if (json_equal(name, json_array_get(entry->coupled, k)))
                return fail(error, UOPD_INVALID,
                            "its calls cannot run together, since a row's results along %s "
                            "depend on the other rows; load it without --together",
                            json_string_value(name));
    }
    return true;
}

static bool alike_but_for_rows(const struct file_ports *ports, const struct file_ports *others,
                               const char *axis) {
    bool alike = ports->count == others->count;
    for (uint32_t i = 0; alike && i < ports->count; i++) {
        struct uopd_port port = ports->ports[i];
        const struct uopd_port *other = &others->ports[i];
        uint32_t at = find_axis(ports, i, axis);
        if (at < port.rank) port.shape[at] = other->shape[at];
        alike = strcmp(port.name, other->name) == 0 && port_matches(&port, other) &&
                port.is_integer == other->is_integer && port.least == other->least &&
                port.most == other->most && at == find_axis(others, i, axis);
    }
    return alike;
}

static bool join_family(const struct batch_file *file, uint32_t index, const char *axis,
                        struct kinship *kin, struct error *error) {
    const struct file_entry *entry = &file->entries[index];
    for (uint32_t i = 0; kin[index].rows && i < index; i++) {
        const struct file_entry *other = &file->entries[i];
        if (!alike_but_for_rows(&entry->inputs, &other->inputs, axis) ||
            !alike_but_for_rows(&entry->outputs, &other->outputs, axis))
            continue;
        if (kin[i].rows == kin[index].rows)
            return fail(error, UOPD_INVALID,
                        "entry \"%s\" has the same ports, so it is not known which one a larger "
                        "entry stands for",
                        other->name);
        if (!kin[i].family) kin[i].family = i + 1;
        kin[index].family = kin[i].family;
    }
    return true;
}

void families_of_together(const struct batch_file *file, struct kinship *kin) {
    for (uint32_t i = file->callable_count; i < file->entry_count; i++) {
        uint32_t solo = file->entries[i].solo;
        kin[i] = (struct kinship){solo, file->entries[i].rows};
        kin[solo - 1] = (struct kinship){solo, 1};
    }
}

bool families_find(const struct batch_file *file, const char *axis, struct kinship *kin,
                   struct error *error) {
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].is_state)
            return fail(error, UOPD_INVALID,
                        "its calls cannot run together, since each client has its own \"%s\"",
                        file->buffers[i].array.name);
    bool found = false;
    for (uint32_t i = 0; i < file->entry_count; i++) {
        const struct file_entry *entry = &file->entries[i];
        if (!count_rows(&entry->inputs, axis, &kin[i].rows, error) ||
            !count_rows(&entry->outputs, axis, &kin[i].rows, error) ||
            !check_independent(entry, axis, error) || !join_family(file, i, axis, kin, error))
            return fail_at(error, "entry \"%s\"", entry->name);
        found |= kin[i].family;
    }
    return found || fail(error, UOPD_INVALID,
                         "to run calls together it needs entries for several sizes of axis %s, "
                         "such as 1, 8 and 32",
                         axis);
}

#include "protocol/format/fit.h"

#include <stdlib.h>
#include <string.h>

/* What is asked for: some inputs, of any entry from `first` up to `end`. */
struct wish {
    const struct file_entry *first, *end;
    const struct uopd_port *given;
    uint32_t count;
    bool pads;
};

static void list_name(struct error *error, bool is_first, const char *name) {
    error_set(error, UOPD_INVALID, "%s%s \"%s\"", error->text, is_first ? "" : ",", name);
}

bool entry_find(const struct batch_file *file, const char *name, const struct file_entry **entry,
                struct error *error) {
    for (*entry = file->entries; *entry < file->entries + file->entry_count; ++*entry)
        if (name ? strcmp((*entry)->name, name) == 0 : file->entry_count == 1) return true;
    if (name)
        error_set(error, UOPD_INVALID, "there is no entry \"%.60s\"; the model has", name);
    else
        error_set(error, UOPD_INVALID, "the model has several entries; choose one of");
    for (uint32_t i = 0; i < file->entry_count; i++) list_name(error, !i, file->entries[i].name);
    return false;
}

/* ---- Whether an entry fits ---- */

static const struct uopd_port *named(const struct uopd_port *ports, uint32_t count,
                                     const char *name) {
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(ports[i].name, name) == 0) return &ports[i];
    return NULL;
}

static const struct uopd_port *given_for(const struct wish *wish, const struct uopd_port *input) {
    return named(wish->given, wish->count, input->name);
}

static bool names_fit(const struct wish *wish, const struct file_ports *inputs) {
    bool fits = inputs->count == wish->count;
    for (uint32_t i = 0; fits && i < inputs->count; i++) fits = given_for(wish, &inputs->ports[i]);
    return fits;
}

static bool shape_fits(const struct wish *wish, const struct file_ports *inputs, uint32_t index) {
    const struct uopd_port *input = &inputs->ports[index], *given = given_for(wish, input);
    if (given->is_integer) return input->size == port_element_size(input);
    bool fits = given->rank == input->rank;
    for (uint32_t axis = 0; fits && axis < input->rank; axis++) {
        uint64_t extent = given->shape[axis], most = input->shape[axis];
        fits = extent == most ||
               (wish->pads && axis_name(inputs, index, axis) && extent && extent < most);
    }
    return fits;
}

static bool entry_fits(const struct wish *wish, const struct file_entry *entry) {
    bool fits = names_fit(wish, &entry->inputs);
    for (uint32_t i = 0; fits && i < wish->count; i++) fits = shape_fits(wish, &entry->inputs, i);
    return fits;
}

/* ---- Why none does ---- */

static bool refuse_names(const struct wish *wish, struct error *error) {
    error_set(error, UOPD_INVALID, "no entry takes just the inputs that were given");
    for (const struct file_entry *entry = wish->first; entry < wish->end; entry++) {
        error_set(error, UOPD_INVALID, "%s; \"%s\" takes%s", error->text, entry->name,
                  entry->inputs.count ? "" : " none");
        for (uint32_t i = 0; i < entry->inputs.count; i++)
            list_name(error, !i, entry->inputs.ports[i].name);
    }
    return false;
}

/* Whether some entry takes this input, whatever the others are. If not, lists what they take. */
static bool check_alone(const struct wish *wish, const struct uopd_port *given,
                        struct error *error) {
    struct uopd_port shape = *given;
    shape.dtype = "shape";
    error_set(error, UOPD_INVALID, "input \"%s\": found %s, but expected%s", given->name,
              given->is_integer ? "a number" : port_describe(&shape).text,
              wish->pads ? " at most" : "");
    const char *separator = " ";
    for (const struct file_entry *entry = wish->first; entry < wish->end; entry++) {
        const struct file_ports *inputs = &entry->inputs;
        if (!names_fit(wish, inputs)) continue;
        const struct uopd_port *input = named(inputs->ports, inputs->count, given->name);
        if (shape_fits(wish, inputs, (uint32_t)(input - inputs->ports))) return true;
        if (strstr(error->text, port_describe(input).text)) continue;
        error_set(error, UOPD_INVALID, "%s%s%s", error->text, separator, port_describe(input).text);
        separator = " or ";
    }
    return false;
}

static bool refuse(const struct wish *wish, struct error *error) {
    const struct file_entry *entry = wish->first;
    while (entry < wish->end && !names_fit(wish, &entry->inputs)) entry++;
    if (entry == wish->end) return refuse_names(wish, error);
    for (uint32_t i = 0; i < wish->count; i++)
        if (!check_alone(wish, &wish->given[i], error)) return false;
    return fail(error, UOPD_INVALID, "each input has a shape of some entry, but no entry has all");
}

/* ---- Choosing ---- */

static uint64_t input_elements(const struct file_entry *entry) {
    uint64_t elements = 0;
    for (uint32_t i = 0; i < entry->inputs.count; i++)
        elements += entry->inputs.ports[i].size / port_element_size(&entry->inputs.ports[i]);
    return elements;
}

static bool same_shapes(const struct file_ports *inputs, const struct file_ports *others) {
    for (const struct uopd_port *port = inputs->ports; port < inputs->ports + inputs->count;
         port++) {
        const struct uopd_port *other = named(others->ports, others->count, port->name);
        if (!other || memcmp(port->shape, other->shape, sizeof port->shape) != 0) return false;
    }
    return true;
}

/* Entries that take the same shapes do different things, as training and evaluating do. */
static bool choose(const struct wish *wish, const struct file_entry **chosen, struct error *error) {
    const struct file_entry *best = NULL;
    for (const struct file_entry *entry = wish->first; entry < wish->end; entry++)
        if (entry_fits(wish, entry) && (!best || input_elements(entry) < input_elements(best)))
            best = entry;
    if (!(*chosen = best)) return refuse(wish, error), false;
    for (const struct file_entry *entry = best + 1; entry < wish->end; entry++)
        if (entry_fits(wish, entry) && (!wish->pads || same_shapes(&best->inputs, &entry->inputs)))
            return fail(error, UOPD_INVALID,
                        "entries \"%s\" and \"%s\" both fit these inputs; choose one by name",
                        best->name, entry->name);
    return true;
}

/* The first input that is given with an axis of this name, and its extent along it; or NULL. */
static const struct uopd_port *measure(const struct wish *wish, const struct file_ports *inputs,
                                       const char *name, uint64_t *extent) {
    for (uint32_t i = 0; name && i < inputs->count; i++) {
        const struct uopd_port *given = given_for(wish, &inputs->ports[i]);
        for (uint32_t axis = 0; !given->is_integer && axis < given->rank; axis++) {
            const char *own = axis_name(inputs, i, axis);
            if (!own || strcmp(own, name) != 0) continue;
            *extent = given->shape[axis];
            return given;
        }
    }
    return NULL;
}

static bool cut(const struct wish *wish, struct fit *fit, const struct file_ports *ports,
                struct uopd_port *seen, struct error *error) {
    const struct file_ports *inputs = &fit->entry->inputs;
    for (uint32_t i = 0; i < ports->count; i++) {
        const struct uopd_port *given = ports == inputs ? given_for(wish, &seen[i]) : NULL;
        for (uint32_t axis = 0; axis < seen[i].rank; axis++) {
            const char *name = axis_name(ports, i, axis);
            uint64_t extent, whole = seen[i].shape[axis];
            const struct uopd_port *first = measure(wish, inputs, name, &extent);
            if (first && given && !given->is_integer && given->shape[axis] != extent)
                return fail(error, UOPD_INVALID, "%s is %lu in input \"%s\", but %lu in \"%s\"",
                            name, extent, first->name, given->shape[axis], given->name);
            if (!first || extent >= whole) continue;
            seen[i].size = seen[i].size / whole * extent;
            seen[i].shape[axis] = extent;
            fit->padded = true;
        }
    }
    return true;
}

static struct uopd_port *copy_ports(const struct file_ports *ports) {
    struct uopd_port *copy = calloc(ports->count + 1, sizeof *copy);
    return copy ? memcpy(copy, ports->ports, ports->count * sizeof *copy) : NULL;
}

bool fit_whole(const struct file_entry *entry, struct fit *fit, struct error *error) {
    *fit = (struct fit){entry, copy_ports(&entry->inputs), copy_ports(&entry->outputs), false};
    return (fit->inputs && fit->outputs) || fail_memory(error);
}

bool fit_inputs(const struct batch_file *file, const struct file_entry *only,
                const struct uopd_port *given, uint32_t count, struct fit *fit,
                struct error *error) {
    const struct file_entry *first = only ? only : file->entries, *entry;
    struct wish wish = {first, first + (only ? 1 : file->entry_count), given, count, file->pads};
    *fit = (struct fit){0};
    for (uint32_t i = 0; i < count; i++)
        if (!given[i].name || given[i].rank > UOPD_MAX_RANK)
            return fail(error, UOPD_INVALID, "an input needs a name, and at most %d axes",
                        UOPD_MAX_RANK);
    return choose(&wish, &entry, error) && fit_whole(entry, fit, error) &&
           (!file->pads || (cut(&wish, fit, &entry->inputs, fit->inputs, error) &&
                            cut(&wish, fit, &entry->outputs, fit->outputs, error)));
}

void fit_free(struct fit *fit) {
    free(fit->inputs);
    free(fit->outputs);
    *fit = (struct fit){0};
}

/* ---- Padding and cutting ---- */

struct block {
    const uint64_t *shape;
    uint64_t size;
};

static void copy_block(struct block to, char *target, struct block from, const char *source,
                       uint32_t rank) {
    if (!rank || memcmp(to.shape + 1, from.shape + 1, (rank - 1) * sizeof *to.shape) == 0) {
        memcpy(target, source, MIN(to.size, from.size));
        return;
    }
    struct block to_row = {to.shape + 1, to.size / *to.shape};
    struct block from_row = {from.shape + 1, from.size / *from.shape};
    for (uint64_t i = 0; i < MIN(*to.shape, *from.shape); i++)
        copy_block(to_row, target + i * to_row.size, from_row, source + i * from_row.size,
                   rank - 1);
}

void copy_corner(const struct uopd_port *to, void *target, const struct uopd_port *from,
                 const void *source) {
    if (to->size && from->size)
        copy_block((struct block){to->shape, to->size}, target,
                   (struct block){from->shape, from->size}, source, to->rank);
}

/* Checks the entries of a model whose calls may run together. */
#include <string.h>

#include "daemon/store/model.h"

static bool is_whole_rows(const struct model *model, const struct wire_port *port, uint32_t rows) {
    if (port->buffer >= model->part_count || !port->outer || !port->size) return false;
    const struct model_part *part = &model->parts[port->buffer];
    return !part->shared && !part->lines && !model_hides_part(model, port->buffer) &&
           port->offset <= part->size && port->size <= part->size - port->offset &&
           port->size % ((uint64_t)port->outer * rows) == 0;
}

static bool are_kin(const struct model_entry *entry, const struct model_entry *other) {
    bool kin = entry->input_count == other->input_count &&
               entry->output_count == other->output_count &&
               entry->plan->batch->variable_count == other->plan->batch->variable_count;
    for (uint32_t i = 0; kin && i < entry->input_count + entry->output_count; i++)
        kin = entry->ports[i].outer == other->ports[i].outer &&
              entry->ports[i].size / entry->rows == other->ports[i].size / other->rows;
    return kin;
}

static bool check_roster(const struct model *model, const struct model_entry *entry,
                         struct error *error) {
    uint64_t variables = entry->plan->batch->variable_count;
    if (entry->rows > POOL_MAX_ROWS || variables > POOL_MAX_INTEGERS)
        return fail(error, UOPD_LIMIT, "a roster has at most %d rows of %d integers", POOL_MAX_ROWS,
                    POOL_MAX_INTEGERS);
    const struct model_part *part =
        entry->roster <= model->part_count ? &model->parts[entry->roster - 1] : NULL;
    return (part && !part->initial && !part->pool &&
            part->size >= entry->rows * (1 + variables) * sizeof(int32_t)) ||
           fail(error, UOPD_INVALID,
                "its roster must be zeros, with room for each row's slot and integers");
}

/* With rosters, clients call the entries of one row, and the daemon all others. */
static bool check_family(const struct model *model, const struct model_entry *entry,
                         struct error *error) {
    enum { MAX_PIECES = 1024 }; /* that one call's rows lie in */
    uint64_t pieces = 0;
    bool has_rosters = model_has_rosters(model);
    if (model->has_state && !has_rosters)
        return fail(error, UOPD_INVALID, "calls with state cannot run together");
    if (!entry->rows || entry->rows > WIRE_MAX_ROWS ||
        (has_rosters && (entry->rows > 1) != (entry->roster > 0)))
        return fail(error, UOPD_INVALID, "it cannot have %u rows", entry->rows);
    if (entry->roster && !check_roster(model, entry, error)) return false;
    for (uint32_t i = 0; i < entry->input_count + entry->output_count; i++) {
        if (!is_whole_rows(model, &entry->ports[i], entry->rows))
            return fail(error, UOPD_INVALID, "port %u is not whole rows of a port's buffer", i);
        pieces += entry->ports[i].outer;
    }
    if ((!pieces && !has_rosters) || pieces > MAX_PIECES)
        return fail(error, UOPD_LIMIT,
                    "a row lies in %lu pieces, but calls that run together have 1 to %d; "
                    "choose an earlier axis",
                    pieces, MAX_PIECES);
    const struct model_entry *first = model->entries;
    while (first->family != entry->family) first++;
    return are_kin(entry, first) || fail(error, UOPD_INVALID, "its rows are not its family's");
}

bool model_read_families(struct model *model, const struct model_description *description,
                         struct error *error) {
    uint64_t taken = 0;
    memcpy(model->ports, description->ports, description->header.port_count * sizeof *model->ports);
    for (uint32_t i = 0; i < model->entry_count; i++) {
        const struct wire_entry *given = &description->entries[i];
        struct model_entry *entry = &model->entries[i];
        if (!given->family) continue;
        entry->roster = given->roster;
        entry->family = given->family, entry->rows = given->rows;
        entry->input_count = given->input_count, entry->output_count = given->output_count;
        entry->ports = model->ports + taken;
        taken += (uint64_t)given->input_count + given->output_count;
        if (taken > description->header.port_count)
            return fail(error, UOPD_INVALID, "the entries have more ports than are listed");
        if (!check_family(model, entry, error)) return fail_at(error, "entry %u", i);
        model->has_families = true;
    }
    return true;
}

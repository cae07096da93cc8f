/* Families: entries that differ only in how many rows they have along one axis, so that several
 * calls of the smaller can be run as one call of a larger. An axis is given by number or name. */
#ifndef UOPD_FAMILIES_H
#define UOPD_FAMILIES_H

#include "protocol/format/batch_file.h"

struct kinship {
    uint32_t family; /* from 1; 0 for an entry that has no larger or smaller one */
    uint32_t rows;
};

/* Fills in one for each entry. It fails, and says why, if there is no family at all. */
bool families_find(const struct batch_file *file, const char *axis, struct kinship *kin,
                   struct error *error);

/* The same for a file that was read with its "together". Its families have no axis. */
void families_of_together(const struct batch_file *file, struct kinship *kin);

/* The product of the extents before the axis, for a port of an entry that has a family. */
uint32_t rows_outer(const struct file_ports *ports, uint32_t index, const char *axis);

#endif

/* Chooses the entry of a batch file that a call goes to, and the shapes that its caller sees.
 *
 * In a file that pads, an input may be shorter than its entry's along the named axes. It is then
 * filled with zeros, and the outputs are cut back along the axes of the same names. */
#ifndef UOPD_FIT_H
#define UOPD_FIT_H

#include "protocol/format/batch_file.h"

struct fit {
    const struct file_entry *entry;
    struct uopd_port *inputs, *outputs; /* in the entry's order */
    bool padded;                        /* some of them differ from the entry's */
};

/* Finds the entry that is called `name`, or if that is NULL the only one. */
bool entry_find(const struct batch_file *file, const char *name, const struct file_entry **entry,
                struct error *error);

/* Whatever these two return, the caller later frees the fit. The first takes the entry as it is. */
bool fit_whole(const struct file_entry *entry, struct fit *fit, struct error *error);

/* Takes the smallest entry that fits the names and shapes of `given`, among all if `only` is NULL.
 * A given integer stands for any one number. */
bool fit_inputs(const struct batch_file *file, const struct file_entry *only,
                const struct uopd_port *given, uint32_t count, struct fit *fit,
                struct error *error);
void fit_free(struct fit *fit);

/* Copies the elements that two arrays of one dtype and rank have in common, and no others. */
void copy_corner(const struct uopd_port *to, void *target, const struct uopd_port *from,
                 const void *source);

#endif

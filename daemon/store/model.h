/* Resident models. A model is plans over a list of buffers, and never changes. Each client has an
 * attachment: the model's sealed weights, buffers of its own for the rest, and a binding for each
 * plan. An attachment keeps its model alive, whatever becomes of the model's name. */
#ifndef UOPD_STORE_MODEL_H
#define UOPD_STORE_MODEL_H

#include "daemon/store/binding.h"

struct model_part {
    struct buffer *initial; /* sealed; NULL for zeros */
    uint64_t size;
    bool shared; /* attachments get `initial` itself, and not a copy */
};

struct model_entry {
    struct plan *plan;
    uint32_t *parts; /* for each slot that is not scratch */

    /* As in a wire_entry. */
    uint32_t family, rows, input_count, output_count;
    const struct wire_port *ports;
};

struct model {
    struct object object;
    char name[WIRE_NAME_SIZE];
    uint64_t serial; /* no other model has it */
    bool shared, has_state, has_families;
    struct model_part *parts;
    struct model_entry *entries;
    uint32_t *slot_parts;    /* of all entries, */
    struct wire_port *ports; /* as these are */
    uint32_t part_count, entry_count;
    char *text; /* for those who attach */
    size_t text_size;
    uint64_t bytes; /* of device memory */

    /* For those above the store. */
    struct node node;
    uint64_t attachments, runs;
    uint64_t publisher; /* of a transient model, the id of its stream; otherwise 0 */
    struct gathering *gathering;
};

/* The arrays that a wire_model counts. */
struct model_description {
    struct wire_model header;
    const struct wire_model_buffer *buffers;
    const struct wire_entry *entries;
    const struct wire_port *ports;
    struct cursor text;
};

/* The entries' plans are ready. The model, and all that it keeps, pass to the parent of `owner`. */
struct model *model_create(struct owner *owner, const struct ids *ids,
                           const struct model_description *description, struct error *error);

/* Whether clients cannot tell them apart, but by their results. */
bool model_can_stand_for(const struct model *model, const struct model *other);

/* Its ids have the nth part as buffer n + 1, and the nth entry's binding as batch n + 1. */
struct attachment {
    struct scope scope;
    struct model *model;
    uint64_t declined; /* the serial of a model that cannot stand for this one */
};

/* It starts with none of those. */
struct attachment *attachment_create(struct owner *owner, struct model *model, struct error *error);

/* Gives it the ports of an attachment to a model that its own can stand for, and that has no state.
 * So a call whose inputs are written may go on. */
bool attachment_take_ports(struct attachment *attachment, const struct attachment *old,
                           struct error *error);

#endif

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
    bool is_seed;
};

struct model_entry {
    struct plan *plan;
    uint32_t *parts; /* for each slot that is not scratch */

    /* As in a wire_entry. */
    uint32_t family, rows, input_count, output_count;
    const struct wire_port *ports;
};

/* An entry or an array, by its key. */
struct model_key {
    uint64_t key;
    uint32_t place; /* among the entries and then the arrays */
};

struct model {
    struct object object;
    char name[WIRE_NAME_SIZE];
    uint64_t serial; /* no other model has it */
    bool has_state, has_families;
    struct model_part *parts;
    struct model_entry *entries;
    uint32_t *slot_parts;    /* of all entries, */
    struct wire_port *ports; /* as these are */
    struct wire_array *arrays;
    struct model_key *keys; /* of all entries and arrays, sorted */
    uint32_t part_count, entry_count, array_count;
    char *text; /* for those who attach */
    size_t text_size;
    uint64_t bytes;                     /* of device memory */
    uint64_t scratch_bytes, call_bytes; /* the most that a call takes as scratch, and in all */

    /* For those above the store. */
    uint32_t user; /* among whose names its own is */
    bool shared;
    bool retired;        /* it has lost its name, and lasts for as long as it is attached to */
    struct node node;    /* which it leaves when it is destroyed */
    struct list clients; /* the attachments of sessions */
    uint64_t runs;
    uint64_t publisher; /* of a transient model, the id of its stream; otherwise 0 */
    struct gathering *gathering;
};

/* The arrays that a wire_model counts. */
struct model_description {
    struct wire_model header;
    const struct wire_model_buffer *buffers;
    const struct wire_entry *entries;
    const struct wire_port *ports;
    const struct wire_array *arrays;
    struct cursor text;
};

/* The entries' plans are ready. The model, and all that it keeps, pass to the parent of `owner`. */
struct model *model_create(struct owner *owner, const struct ids *ids,
                           const struct model_description *description, struct error *error);

/* Its ids have the nth part as buffer n + 1, and the nth entry's binding as batch n + 1. */
struct attachment {
    struct scope scope;
    struct model *model;
    struct node node; /* which it leaves when it is destroyed */

    /* Its client knows the entries and arrays of the model that it first attached to. */
    uint64_t first_model; /* a serial */
    uint64_t *keys;       /* of those entries, and then of those arrays */
    uint32_t entry_count, array_count;

    uint64_t declined; /* the serial of a model that lacks some of those entries */
    uint32_t seed;     /* of its random streams */
    uint32_t unseeded; /* the id of a buffer that has yet to be given the seed, or 0 */
};

/* It starts with no buffers and no bindings. Unless `old` is NULL, it is to take the place of that
 * one, for the same client. */
struct attachment *attachment_create(struct owner *owner, struct model *model,
                                     const struct attachment *old, struct error *error);

/* Whether the model has all the entries that the attachment's client knows. */
bool attachment_fits(const struct attachment *attachment, const struct model *model);

/* These go from the client's index of an entry, and from its attached_view of an array, to the
 * model's entry and to a view that buffer_of_view takes. */
bool attachment_find_entry(const struct attachment *attachment, uint32_t *index,
                           struct error *error);
bool attachment_find_view(const struct attachment *attachment, struct uopd_view *view,
                          struct error *error);

#endif

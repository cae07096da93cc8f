/* Resident models. A model is plans over a list of buffers, and never changes. Each client has an
 * attachment: the model's sealed weights, buffers of its own for the rest, and a binding for each
 * plan. An attachment keeps its model alive, whatever becomes of the model's name.
 *
 * If callers with state are to run together, one program must reach all their state. So each such
 * buffer has a pool, in which an attachment has one slot, or pages that a table in its slot lists:
 *
 *     pool of h        | no one's | Ann's | Bob's |          slots 0, 1, 2
 *     pool of tables   |  0 0 0   | 1 3 0 | 2 0 0 |
 *     pool of cache    | no one's | Ann's first | Bob's first | Ann's second |      pages 0 to 3
 */
#ifndef UOPD_STORE_MODEL_H
#define UOPD_STORE_MODEL_H

#include "daemon/store/binding.h"
#include "daemon/store/numbers.h"

struct model_part {
    struct buffer *initial; /* NULL for zeros; sealed, unless it is a pool */
    uint64_t size;
    bool shared; /* attachments get `initial` itself, and not a copy */
    bool is_seed, is_pool;

    const struct buffer *pool; /* NULL, or where attachments have it */
    uint32_t lines;            /* 0 unless it is paged */
    uint64_t pitch;            /* the bytes of a slot, or of a page */
};

struct state_pool {
    struct numbers slots, pages;
    uint32_t positions, page_table; /* as in a wire_pool */
    uint32_t *paged, paged_count;   /* the parts that are */
};

static inline uint32_t pages_for(uint64_t positions) {
    return (uint32_t)DIVIDE_UP(positions, PAGE_POSITIONS);
}

struct model_entry {
    struct plan *plan;
    uint32_t *parts; /* for each slot that is not scratch */

    /* As in a wire_entry. */
    uint32_t family, rows, input_count, output_count, roster;
    struct wire_reach reach;
    const struct wire_port *ports;
};

/* An entry that clients call, or an array, by its key. */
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
    struct model_key *keys; /* sorted */
    uint32_t part_count, entry_count, array_count;
    uint32_t callable_count; /* the first entries, which have no roster */
    struct state_pool pool;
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
    uint64_t runs;       /* calls, */
    uint64_t shared_calls, shared_runs; /* of which so many were done by so many runs */
    uint64_t publisher;          /* of a transient model, the id of its stream; otherwise 0 */
    struct gathering *gathering; /* which its name and each client's attachment hold */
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

/* The place among its keys of what has this one, or UINT32_MAX. */
uint32_t model_place_of(const struct model *model, uint64_t key);

static inline bool model_has_rosters(const struct model *model) {
    return model->callable_count < model->entry_count;
}

/* ---- From model_pool.c and model_families.c: steps of model_create ---- */

bool model_read_pool(struct model *model, const struct model_description *description,
                     struct error *error);
bool model_read_families(struct model *model, const struct model_description *description,
                         struct error *error);

/* Whether it holds other attachments' state, or says where that is. */
static inline bool model_hides_part(const struct model *model, uint32_t index) {
    return model->parts[index].is_pool || index + 1 == model->pool.page_table;
}

#endif

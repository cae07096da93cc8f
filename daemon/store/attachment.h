/* An attachment: one client's part of a model. exec/attached.h and exec/pages.h fill it in. */
#ifndef UOPD_ATTACHMENT_H
#define UOPD_ATTACHMENT_H

#include "daemon/store/model.h"

/* What it has of its model's pool. */
struct lease {
    uint32_t slot;   /* 0 until it is needed */
    bool is_settled; /* all that lies in the slot has been given its first bytes */
    uint32_t *pages, page_count;

    /* A page holds another's bytes until it is filled, and only then is it listed in the table. */
    uint32_t filled, listed;
    uint32_t next_part, next_line; /* of the page that is being filled */
};

/* Its ids have the nth part as buffer n + 1, and the nth entry's binding as batch n + 1. */
struct attachment {
    struct scope scope;
    struct model *model;
    struct gathering *gathering; /* the model's, or NULL */
    struct node node;            /* which it leaves when it is destroyed */
    struct lease lease;

    uint64_t secret;           /* 0, or that by which it is offered for a fork */
    struct attachment *origin; /* of a fork, until all its state is copied from there */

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

/* Fills an attachment in, on the stream that will use it: weights are shared, state is copied from
 * the model's, and the rest starts as zeros. What is never used is never made. */
#ifndef UOPD_ATTACHED_H
#define UOPD_ATTACHED_H

#include "daemon/exec/stream.h"
#include "daemon/store/attachment.h"

/* What a call is of, if that is a model's entry. Otherwise it is {0}. */
struct callee {
    struct attachment *attachment;
    uint32_t entry;
};

enum progress attached_provide_buffer(struct stream *stream, struct attachment *attachment,
                                      uint32_t index, struct error *error);

/* The attachment keeps the binding, which counts its runs in the model. */
enum progress attached_provide_binding(struct stream *stream, struct callee callee,
                                       struct binding **binding, struct error *error);

/* Gets all that a call needs of its model's pool, for the variables that `binding` now has. */
enum progress attached_provide_room(struct stream *stream, struct callee callee,
                                    const struct binding *binding, struct error *error);

/* Makes sure of the pages for so many positions. If there are too few, it takes none. */
enum progress attached_provide_pages(struct stream *stream, struct attachment *attachment,
                                     uint64_t positions, struct error *error);

/* Gives a new attachment a copy of all the state that its `origin` has. */
enum progress attached_copy_origin(struct stream *stream, struct attachment *attachment,
                                   struct error *error);

#endif

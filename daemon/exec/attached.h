/* Fills an attachment in, on the stream that will use it: weights are shared, state is copied from
 * the model's, and the rest starts as zeros. What is never used is never made. */
#ifndef UOPD_ATTACHED_H
#define UOPD_ATTACHED_H

#include "daemon/exec/stream.h"
#include "daemon/store/model.h"

enum progress attached_provide_buffer(struct stream *stream, struct attachment *attachment,
                                      uint32_t index, struct error *error);

/* The attachment keeps the binding, which counts its runs in the model. */
enum progress attached_provide_binding(struct stream *stream, struct attachment *attachment,
                                       uint32_t index, struct binding **binding,
                                       struct error *error);

#endif

#include "protocol/wire/wire.h"

#include <string.h>

_Static_assert(sizeof(struct frame) == 16 && sizeof(struct uopd_view) == 24 &&
                   sizeof(struct uopd_scalar) == 16 && sizeof(struct uopd_call) == 16 &&
                   sizeof(struct uopd_device) == 112,
               "a change to these is a new WIRE_VERSION");

/* Followed by the three arrays, in this order. */
struct batch_header {
    uint32_t call_count, view_count, scalar_count;
    uint32_t input_count, variable_count, unused;
};

void batch_encode(const struct uopd_batch *batch, struct bytes *wire) {
    struct batch_header header = {batch->call_count,  batch->view_count,     batch->scalar_count,
                                  batch->input_count, batch->variable_count, 0};
    bytes_append(wire, &header, sizeof header);
    bytes_append(wire, batch->calls, batch->call_count * sizeof *batch->calls);
    bytes_append(wire, batch->views, batch->view_count * sizeof *batch->views);
    bytes_append(wire, batch->scalars, batch->scalar_count * sizeof *batch->scalars);
}

bool batch_decode(struct cursor wire, struct uopd_batch *batch, struct error *error) {
    struct batch_header header;
    if (!cursor_read(&wire, &header, sizeof header))
        return fail(error, UOPD_INVALID, "the batch ends inside its header");
    if (header.call_count > WIRE_MAX_CALLS || header.input_count > WIRE_MAX_CALLS ||
        header.variable_count > WIRE_MAX_CALLS)
        return fail(error, UOPD_LIMIT, "a batch has at most %d calls, inputs and variables",
                    WIRE_MAX_CALLS);
    *batch = (struct uopd_batch){
        .call_count = header.call_count,
        .view_count = header.view_count,
        .scalar_count = header.scalar_count,
        .input_count = header.input_count,
        .variable_count = header.variable_count,
    };
    batch->calls = cursor_take(&wire, header.call_count, sizeof *batch->calls);
    batch->views = cursor_take(&wire, header.view_count, sizeof *batch->views);
    batch->scalars = cursor_take(&wire, header.scalar_count, sizeof *batch->scalars);
    if (!batch->calls || !batch->views || !batch->scalars || wire.size)
        return fail(error, UOPD_INVALID, "the batch's counts do not match its size");
    uint64_t views = 0, scalars = 0;
    for (uint32_t i = 0; i < batch->call_count; i++) {
        views += batch->calls[i].view_count;
        scalars += batch->calls[i].scalar_count;
    }
    if (views != batch->view_count || scalars != batch->scalar_count)
        return fail(error, UOPD_INVALID,
                    "the calls take %lu views and %lu scalars, but the batch has %u and %u", views,
                    scalars, batch->view_count, batch->scalar_count);
    return true;
}

bool is_model_name(const char *name) {
#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    size_t length = strspn(name, ALPHANUMERIC "._-");
    return strspn(name, ALPHANUMERIC) && !name[length] && length < WIRE_NAME_SIZE;
}

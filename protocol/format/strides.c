#include "protocol/format/strides.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/format/port.h"

static const int64_t max_span = 1LL << 44;

bool strides_measure(const struct uopd_port *array, const json_t *strides, uint64_t *span_size,
                     struct error *error) {
    if (!json_is_array(strides) || json_array_size(strides) != array->rank || !array->size)
        return fields_expected(strides, "one for each axis of an array that has elements", error);
    uint64_t elements = 1;
    for (uint32_t axis = 0; axis < array->rank; axis++) {
        int64_t stride;
        if (!value_as_integer(json_array_get(strides, axis), -max_span, &stride, error))
            return false;
        if (labs(stride) > max_span / (int64_t)array->shape[axis])
            return fail(error, UOPD_LIMIT, "a stride of %ld reaches beyond any buffer", stride);
        elements += (array->shape[axis] - 1) * (uint64_t)labs(stride);
    }
    *span_size = elements * port_element_size(array);
    return array->size <= *span_size || fail(error, UOPD_INVALID, "some of its elements coincide");
}

/* Visits the elements in row-major order. */
struct walk {
    const struct uopd_port *array;
    size_t element_size;
    int64_t steps[UOPD_MAX_RANK], offset; /* bytes */
    uint64_t index[UOPD_MAX_RANK];
};

static struct walk walk_start(const struct uopd_port *array, const json_t *strides) {
    struct walk walk = {array, .element_size = port_element_size(array)};
    for (uint32_t axis = 0; axis < array->rank; axis++) {
        int64_t stride = (int64_t)json_number_value(json_array_get(strides, axis));
        walk.steps[axis] = stride * (int64_t)walk.element_size;
        if (stride < 0) walk.offset -= walk.steps[axis] * (int64_t)(array->shape[axis] - 1);
    }
    return walk;
}

static void walk_on(struct walk *walk) {
    for (uint32_t axis = walk->array->rank; axis-- > 0;) {
        walk->offset += walk->steps[axis];
        if (++walk->index[axis] < walk->array->shape[axis]) return;
        walk->offset -= walk->steps[axis] * (int64_t)walk->index[axis];
        walk->index[axis] = 0;
    }
}

void strides_gather(const struct uopd_port *array, const json_t *strides, const char *span,
                    char *elements) {
    struct walk walk = walk_start(array, strides);
    for (uint64_t at = 0; at < array->size; at += walk.element_size, walk_on(&walk))
        memcpy(elements + at, span + walk.offset, walk.element_size);
}

void strides_scatter(const struct uopd_port *array, const json_t *strides, const char *elements,
                     char *span) {
    struct walk walk = walk_start(array, strides);
    for (uint64_t at = 0; at < array->size; at += walk.element_size, walk_on(&walk))
        memcpy(span + walk.offset, elements + at, walk.element_size);
}

#include "daemon/verify/arguments.h"

#include "device/translate/values.h"

bool verify_view(const struct verified *verified, uint32_t index, uint64_t address, uint64_t size,
                 bool *misaligned, struct error *error) {
    const struct parameter *parameter = &verified->buffers[index];
    if (size < parameter->size)
        return fail(error, UOPD_INVALID, "buffer %u takes %lu bytes, but its view has %lu", index,
                    parameter->size, size);
    if (address % parameter->alignment)
        return fail(error, UOPD_INVALID,
                    "the view for buffer %u does not start at a multiple of %u bytes", index,
                    parameter->alignment);
    *misaligned |= address % parameter->vector_alignment != 0;
    return true;
}

bool verify_scalars(const struct verified *verified, const int64_t *scalars, struct error *error) {
    for (uint32_t i = 0; i < verified->scalar_count; i++) {
        const struct fact *fact = &verified->facts[verified->scalars[i]];
        wide value = value_as_number(verified->program.uops[verified->scalars[i]].dtype,
                                     (uint64_t)scalars[i]);
        if (value < fact->least || value > fact->most)
            return fail(error, UOPD_INVALID, "scalar %u is %ld, outside %ld to %ld", i, scalars[i],
                        (int64_t)fact->least, (int64_t)fact->most);
    }
    return true;
}

#include "device/translate/values.h"

#include "device/kernel/target_cpu.h"

#include "device/kernel/evaluate.h"

uint64_t value_of_const(const struct uop *uop) {
    u64 bits = (u64)uop->immediate[0];
    if (uop->dtype == DTYPE_F64) return bits;
    return convert(uop->dtype, dtype_is_float(uop->dtype) ? DTYPE_F64 : DTYPE_U64, bits);
}

uint64_t value_of_arithmetic(const struct program *program, const struct uop *uop,
                             const uint64_t *values) {
    const uint32_t *sources = uop_sources(program, uop);
    u64 operands[3] = {0};
    for (unsigned i = 0; i < uop->source_count; i++) operands[i] = values[sources[i]];
    return evaluate(uop->op, uop->dtype, program->uops[sources[0]].dtype, operands[0], operands[1],
                    operands[2]);
}

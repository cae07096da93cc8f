/* The arithmetic ops on registers: the plain definition of what each means. */
#ifndef UOPD_EVALUATE_H
#define UOPD_EVALUATE_H

#include "device/kernel/arithmetic.h"
#include "protocol/wire/ops.h"

/* Bit masks by dtype stand in for a table, which would cost a GPU a load. */
#define FLOAT_BIT(NAME, name, bytes, kind) | (u32)((kind) == KIND_FLOAT) << DTYPE_##NAME
#define SIGNED_BIT(NAME, name, bytes, kind) | (u32)((kind) == KIND_SIGNED) << DTYPE_##NAME
#define SIZE_BITS(NAME, name, bytes, kind)                                                         \
    | (u64)(((bytes) > 1) + ((bytes) > 2) + ((bytes) > 4)) << 2 * DTYPE_##NAME

DEVICE flag is_float(u32 dtype) {
    return (0 DTYPES(FLOAT_BIT)) >> dtype & 1;
}
DEVICE flag is_signed(u32 dtype) {
    return (0 DTYPES(SIGNED_BIT)) >> dtype & 1;
}
DEVICE u32 size_log2(u32 dtype) {
    return (0 DTYPES(SIZE_BITS)) >> 2 * dtype & 3;
}

/* The register that holds the low bits of `bits` as a value of `dtype`. */
DEVICE u64 wrap(u32 dtype, u64 bits) {
    u32 spare = 64 - (8 << size_log2(dtype));
    if (dtype == DTYPE_BOOL) return (u8)bits != 0;
    return is_signed(dtype) ? (u64)((i64)(bits << spare) >> spare) : bits << spare >> spare;
}

#define WIDEN_CASE(NAME, name)                                                                     \
    if (dtype == DTYPE_##NAME) return widen_##name((name)bits);
#define NARROW_CASE(NAME, name)                                                                    \
    if (dtype == DTYPE_##NAME) return narrow_##name(x);

DEVICE_CALL f32 widen_any(u32 dtype, u64 bits) {
    NARROW_FLOATS(WIDEN_CASE)
    return 0;
}
DEVICE_CALL u64 narrow_any(u32 dtype, f32 x) {
    NARROW_FLOATS(NARROW_CASE)
    return 0;
}
DEVICE f32 widen(u32 dtype, u64 bits) {
    return dtype == DTYPE_F32 ? f32_of_bits((u32)bits) : widen_any(dtype, bits);
}
DEVICE u64 narrow(u32 dtype, f32 x) {
    return dtype == DTYPE_F32 ? f32_bits(x) : narrow_any(dtype, x);
}

DEVICE u64 convert_float(u32 to, f64 x) {
    switch (to) {
    case DTYPE_BOOL: return x != 0;
    case DTYPE_U32: return u32_of_f64(x);
    case DTYPE_I64: return (u64)i64_of_f64(x);
    case DTYPE_U64: return u64_of_f64(x);
    case DTYPE_F32: return f32_bits((f32)x);
    case DTYPE_F64: return f64_bits(x);
    default: return is_float(to) ? narrow_any(to, odd_f32(x)) : wrap(to, (u64)i32_of_f64(x));
    }
}

DEVICE u64 convert(u32 to, u32 from, u64 a) {
    if (is_float(from))
        return convert_float(to, from == DTYPE_F64 ? f64_of_bits(a) : (f64)widen(from, a));
    if (to == DTYPE_F64) return f64_bits(is_signed(from) ? (f64)(i64)a : (f64)a);
    if (is_float(to)) return narrow(to, is_signed(from) ? (f32)(i64)a : (f32)a);
    return to == DTYPE_BOOL ? a != 0 : wrap(to, a);
}

#define FLOAT_OPS(F, suffix)                                                                       \
    DEVICE F evaluate_##F(u32 op, F a, F b, F c) {                                                 \
        switch (op) {                                                                              \
        case OP_LT: return a < b;                                                                  \
        case OP_EQ: return a == b;                                                                 \
        case OP_NE: return a != b;                                                                 \
        case OP_NEG: return -a;                                                                    \
        case OP_ADD: return a + b;                                                                 \
        case OP_SUB: return a - b;                                                                 \
        case OP_MUL: return a * b;                                                                 \
        case OP_DIV: return a / b;                                                                 \
        case OP_MAX: return max_##F(a, b);                                                         \
        case OP_EXP2_FTZ: return exp2_ftz_##F(a);                                                  \
        case OP_FMA: return FLOAT_FUNCTION(fma##suffix)(a, b, c);                                  \
        case OP_RECIP: return recip_##F(a);                                                        \
        case OP_SQRT: return sqrt_##F(a);                                                          \
        case OP_EXP2: return FLOAT_FUNCTION(exp2##suffix)(a);                                      \
        case OP_LOG2: return FLOAT_FUNCTION(log2##suffix)(a);                                      \
        case OP_SIN: return FLOAT_FUNCTION(sin##suffix)(a);                                        \
        default: return FLOAT_FUNCTION(trunc##suffix)(a);                                          \
        }                                                                                          \
    }
FLOAT_OPS(f32, f)
FLOAT_OPS(f64, )

DEVICE u64 evaluate_integer(u32 op, flag sign, u64 a, u64 b) {
    switch (op) {
    case OP_LT: return sign ? (i64)a < (i64)b : a < b;
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_NEG: return 0 - a;
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return sign ? (u64)div_i64((i64)a, (i64)b) : div_u64(a, b);
    case OP_MOD: return sign ? (u64)mod_i64((i64)a, (i64)b) : mod_u64(a, b);
    case OP_MAX: return (sign ? (i64)a < (i64)b : a < b) ? b : a;
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SHL: return shl_u64(a, b);
    default: return sign ? (u64)shr_i64((i64)a, b) : shr_u64(a, b);
    }
}

/* `from` is the dtype of the first source. */
DEVICE u64 evaluate(u32 op, u32 dtype, u32 from, u64 a, u64 b, u64 c) {
    if (op == OP_WHERE) return a ? b : c;
    if (op == OP_BITCAST) return wrap(dtype, a);
    if (op == OP_CAST) return convert(dtype, from, a);
    if (!is_float(from)) return wrap(dtype, evaluate_integer(op, is_signed(from), a, b));
    if (from == DTYPE_F64) {
        f64 result = evaluate_f64(op, f64_of_bits(a), f64_of_bits(b), f64_of_bits(c));
        return dtype == DTYPE_BOOL ? result != 0 : f64_bits(result);
    }
    f32 result = evaluate_f32(op, widen(from, a), widen(from, b), widen(from, c));
    return dtype == DTYPE_BOOL ? result != 0 : narrow(dtype, result);
}

#endif

/* The arithmetic that C leaves undefined or lacks. Both tiers use it, and so agree bit for bit. */
#ifndef UOPD_ARITHMETIC_H
#define UOPD_ARITHMETIC_H

#include "device/kernel/abi.h"

/* Floats narrower than f32 are held as their bits, and computed with as f32. */
typedef u16 f16;
typedef u16 bf16;
typedef u8 e4m3;
typedef u8 e5m2;
typedef u8 e4m3fnuz;
typedef u8 e5m2fnuz;

#define BITCAST(name, to, from)                                                                    \
    DEVICE to name(from value) {                                                                   \
        to result;                                                                                 \
        copy_bits(&result, &value, sizeof result);                                                 \
        return result;                                                                             \
    }
BITCAST(f32_bits, u32, f32)
BITCAST(f64_bits, u64, f64)
BITCAST(f32_of_bits, f32, u32)
BITCAST(f64_of_bits, f64, u64)

/* x / 0 is 0, x % 0 is x, and the least integer over -1 is itself. A shift by the width or more
 * shifts every bit out. */
#define INTEGER_OPS(I, U, width)                                                                   \
    DEVICE I div_##I(I a, I b) {                                                                   \
        return b == 0 ? 0 : b == -1 ? (I)(0 - (U)a) : a / b;                                       \
    }                                                                                              \
    DEVICE I mod_##I(I a, I b) {                                                                   \
        return b == 0 ? a : b == -1 ? 0 : a % b;                                                   \
    }                                                                                              \
    DEVICE U div_##U(U a, U b) {                                                                   \
        return b ? a / b : 0;                                                                      \
    }                                                                                              \
    DEVICE U mod_##U(U a, U b) {                                                                   \
        return b ? a % b : a;                                                                      \
    }                                                                                              \
    DEVICE U shl_##U(U a, u64 count) {                                                             \
        return count < (width) ? a << count : 0;                                                   \
    }                                                                                              \
    DEVICE U shr_##U(U a, u64 count) {                                                             \
        return count < (width) ? a >> count : 0;                                                   \
    }                                                                                              \
    DEVICE I shr_##I(I a, u64 count) {                                                             \
        return a >> (count < (width) ? count : (width)-1);                                         \
    }
INTEGER_OPS(i32, u32, 32)
INTEGER_OPS(i64, u64, 64)

/* A float becomes the nearest integer toward zero that the dtype holds; NaN becomes 0. */
#define SATURATE(I, F, least, most, beyond)                                                        \
    DEVICE I I##_of_##F(F x) {                                                                     \
        return x >= (F)(beyond) ? (most) : x > (F)(least) ? (I)x : x == x ? (least) : 0;           \
    }
#define SATURATE_ALL(F)                                                                            \
    SATURATE(i32, F, -0x7fffffff - 1, 0x7fffffff, 2147483648.0)                                    \
    SATURATE(u32, F, 0U, ~0U, 4294967296.0)                                                        \
    SATURATE(i64, F, -0x7fffffffffffffffL - 1, 0x7fffffffffffffffL, 9223372036854775808.0)         \
    SATURATE(u64, F, 0UL, ~0UL, 18446744073709551616.0)
SATURATE_ALL(f32)
SATURATE_ALL(f64)

/* A maximum passes over a NaN, and takes -0 to be less than 0. */
#define SOFTMAX_OPS(F, suffix)                                                                     \
    DEVICE F max_##F(F a, F b) {                                                                   \
        return a == b ? F##_of_bits(F##_bits(a) & F##_bits(b)) : a > b || b != b ? a : b;          \
    }                                                                                              \
    DEVICE F exp2_ftz_##F(F x) {                                                                   \
        return x < -126 ? 0 : FLOAT_FUNCTION(exp2##suffix)(x);                                     \
    }
#ifndef TARGET_HAS_SOFTMAX_OPS
SOFTMAX_OPS(f32, f)
#endif
SOFTMAX_OPS(f64, )

#define NORM_OPS(F, suffix)                                                                        \
    DEVICE F recip_##F(F x) {                                                                      \
        return 1 / x;                                                                              \
    }                                                                                              \
    DEVICE F sqrt_##F(F x) {                                                                       \
        return FLOAT_FUNCTION(sqrt##suffix)(x);                                                    \
    }
#ifndef TARGET_HAS_NORM_OPS /* a target's own round just as these do */
NORM_OPS(f32, f)
#endif
NORM_OPS(f64, )

/* Rounds to odd, so that rounding once more, to a narrower float, equals rounding directly. */
DEVICE f32 odd_f32(f64 x) {
    f32 near = (f32)x;
    if (near == x || x != x) return near;
    flag beyond = x < 0 ? near < x : near > x;
    return f32_of_bits((f32_bits(near) - beyond) | 1);
}

/* What a small float does with its highest codes. */
enum specials {
    SPECIALS_IEEE, /* the top exponent is infinity and NaN */
    SPECIALS_NAN,  /* no infinity; all ones is NaN */
    SPECIALS_FNUZ, /* no infinity; what would be -0 is NaN */
};

DEVICE f32 widen_small(u32 bits, u32 width, u32 mantissa, u32 bias, enum specials specials) {
    u32 sign_bit = 1U << (width - 1), magnitude = bits & (sign_bit - 1), shift = 23 - mantissa;
    u32 sign = (bits & sign_bit) << (32 - width), infinity = sign_bit - (1U << mantissa);
    if (specials == SPECIALS_IEEE && magnitude >= infinity)
        return f32_of_bits(sign | 0x7f800000 | magnitude << shift | (magnitude > infinity) << 22);
    if (specials == SPECIALS_NAN ? magnitude == sign_bit - 1
                                 : specials == SPECIALS_FNUZ && bits == sign_bit)
        return f32_of_bits(0x7fc00000);
    /* Scaling rebases the exponent, of subnormals too. */
    return f32_of_bits(sign | magnitude << shift) * f32_of_bits((254 - bias) << 23);
}

/* Rounds to nearest, ties to even. Too large a finite value gives infinity in f16, and the largest
 * finite value in the 8-bit floats, as in tinygrad. */
DEVICE u32 narrow_small(f32 x, u32 width, u32 mantissa, u32 bias, enum specials specials) {
    u32 sign_bit = 1U << (width - 1), magnitude = f32_bits(x) & 0x7fffffff, shift = 23 - mantissa;
    u32 sign = f32_bits(x) >> 31 << (width - 1), infinity = sign_bit - (1U << mantissa), code;
    if (magnitude >= 0x7f800000) {
        if (specials == SPECIALS_FNUZ) return sign_bit;
        if (specials == SPECIALS_NAN) return sign | (sign_bit - 1);
        if (magnitude == 0x7f800000) return sign | infinity;
        return sign | infinity | 1U << (mantissa - 1) | (magnitude & 0x7fffff) >> shift;
    }
    if (magnitude < (128 - bias) << 23) { /* subnormal: adding a large number does the rounding */
        u32 large = (128 - bias + shift) << 23;
        code = f32_bits(f32_of_bits(magnitude) + f32_of_bits(large)) - large;
    } else {
        magnitude -= (127 - bias) << 23;
        code = (magnitude + (1U << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift;
    }
    u32 most = specials == SPECIALS_IEEE ? infinity - (width == 8)
                                         : sign_bit - 1 - (specials == SPECIALS_NAN);
    code = code < most ? code : most;
    return specials == SPECIALS_FNUZ && code == 0 ? 0 : sign | code;
}

#define SMALL_FLOAT(name, ...)                                                                     \
    DEVICE f32 widen_##name(name bits) {                                                           \
        return widen_small(bits, __VA_ARGS__);                                                     \
    }                                                                                              \
    DEVICE name narrow_##name(f32 x) {                                                             \
        return (name)narrow_small(x, __VA_ARGS__);                                                 \
    }
#ifndef TARGET_HAS_F16
SMALL_FLOAT(f16, 16, 10, 15, SPECIALS_IEEE)
#endif
#ifndef TARGET_HAS_F16_OPS /* a target's own round just as these do */
#define F16_OP(name, operator)                                                                     \
    DEVICE f16 name##_f16(f16 a, f16 b) {                                                          \
        return narrow_f16(widen_f16(a) operator widen_f16(b));                                     \
    }
F16_OP(add, +)
F16_OP(sub, -)
F16_OP(mul, *)
DEVICE f16 recip_f16(f16 a) {
    return narrow_f16(1 / widen_f16(a));
}
#endif
SMALL_FLOAT(e4m3, 8, 3, 7, SPECIALS_NAN)
SMALL_FLOAT(e5m2, 8, 2, 15, SPECIALS_IEEE)
SMALL_FLOAT(e4m3fnuz, 8, 3, 8, SPECIALS_FNUZ)
SMALL_FLOAT(e5m2fnuz, 8, 2, 16, SPECIALS_FNUZ)

DEVICE f32 widen_bf16(bf16 bits) {
    return f32_of_bits((u32)bits << 16);
}
#ifndef TARGET_HAS_BF16
DEVICE bf16 narrow_bf16(f32 x) {
    u32 bits = f32_bits(x);
    return (bf16)((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#endif

#ifndef TARGET_NARROWS_TWICE /* in one instruction */
#define NARROW_TWICE(name)                                                                         \
    DEVICE void narrow_##name##_twice(u16 *results, f32 a, f32 b) {                                \
        results[0] = narrow_##name(a), results[1] = narrow_##name(b);                              \
    }
NARROW_TWICE(f16)
NARROW_TWICE(bf16)
#endif

#define NARROW_FLOATS(X)                                                                           \
    X(F16, f16)                                                                                    \
    X(BF16, bf16) X(E4M3, e4m3) X(E5M2, e5m2) X(E4M3FNUZ, e4m3fnuz) X(E5M2FNUZ, e5m2fnuz)

#endif

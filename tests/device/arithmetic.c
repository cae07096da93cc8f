/* The arithmetic that both tiers share, against references written from the formats' definitions.
 */
#include <criterion/criterion.h>
#include <math.h>

#include "device/kernel/target_cpu.h"
#include "protocol/wire/program.h"

#include "device/kernel/evaluate.h"

static const struct format {
    unsigned dtype;
    int mantissa, bias;
    u32 largest;    /* the code of the largest finite value */
    u32 infinity;   /* its code, or 0 */
    bool saturates; /* a finite value never rounds to infinity */
    bool has_negative_zero;
} formats[] = {
    {DTYPE_F16, 10, 15, 0x7bff, 0x7c00, false, true},
    {DTYPE_BF16, 7, 127, 0x7f7f, 0x7f80, false, true},
    {DTYPE_E4M3, 3, 7, 0x7e, 0, true, true},
    {DTYPE_E5M2, 2, 15, 0x7b, 0x7c, true, true},
    {DTYPE_E4M3FNUZ, 3, 8, 0x7f, 0, true, false},
    {DTYPE_E5M2FNUZ, 2, 16, 0x7f, 0, true, false},
};

static u32 sign_bit(const struct format *format) {
    return 1U << (8 * dtype_info[format->dtype].size - 1);
}

/* As if no code were special. */
static double magnitude_of(const struct format *format, u32 code) {
    int one = 1 << format->mantissa, exponent = (int)code / one, fraction = (int)code % one;
    return ldexp(exponent ? one + fraction : fraction,
                 MAX(exponent, 1) - format->bias - format->mantissa);
}

static double meaning_of(const struct format *format, u32 code) {
    u32 magnitude = code % sign_bit(format);
    if (code == sign_bit(format) && !format->has_negative_zero) return NAN;
    double value = magnitude <= format->largest    ? magnitude_of(format, magnitude)
                   : magnitude == format->infinity ? INFINITY
                                                   : NAN;
    return code == magnitude ? value : -value;
}

static double widened(const struct format *format, u64 code) {
    return f64_of_bits(convert(DTYPE_F64, format->dtype, code));
}

Test(arithmetic, every_small_float_widens_to_what_its_bits_mean) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++)
        for (u32 code = 0; code < 2 * sign_bit(format); code++) {
            double found = widened(format, code), meant = meaning_of(format, code);
            if (isnan(meant) ? !isnan(found) : f64_bits(found) != f64_bits(meant))
                cr_assert_fail("%s %#x gives %a", dtype_info[format->dtype].name, code, found);
        }
}

/* With either sign, from f64, and from f32 if that holds it. */
static void expect_code(const struct format *format, double value, u32 code) {
    for (unsigned negative = 0; negative < 2; negative++) {
        if (negative) value = -value;
        if (negative && (code || format->has_negative_zero)) code |= sign_bit(format);
        if (convert(format->dtype, DTYPE_F64, f64_bits(value)) != code ||
            ((f32)value == value && narrow(format->dtype, (f32)value) != code))
            cr_assert_fail("%a does not become %s %#x", value, dtype_info[format->dtype].name,
                           code);
    }
}

Test(arithmetic, narrowing_rounds_once_to_nearest_and_ties_to_even_between_all_neighbours) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++)
        for (u32 code = 0; code <= format->largest; code++) {
            u32 next = code == format->largest && format->saturates ? code : code + 1;
            double middle = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
            expect_code(format, magnitude_of(format, code), code);
            expect_code(format, nextafterf((f32)middle, 0), code);
            expect_code(format, nextafter(middle, 0), code);
            expect_code(format, middle, code % 2 ? next : code);
            expect_code(format, nextafter(middle, INFINITY), next);
            expect_code(format, nextafterf((f32)middle, INFINITY), next);
        }
}

Test(arithmetic, narrowing_keeps_nan_and_overflows_as_each_format_says) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        expect_code(format, 1e300, format->saturates ? format->largest : format->infinity);
        expect_code(format, 1e-300, 0);
        if (format->infinity)
            expect_code(format, INFINITY, format->infinity);
        else
            cr_expect(isnan(widened(format, narrow(format->dtype, INFINITY))));
        cr_expect(isnan(widened(format, narrow(format->dtype, f32_of_bits(0x7f800001)))));
        cr_expect(isnan(widened(format, narrow(format->dtype, -NAN))));
    }
}

static i64 apply(unsigned op, unsigned dtype, i64 a, i64 b) {
    return (i64)evaluate(op, dtype, dtype, (u64)a, (u64)b, 0);
}

Test(arithmetic, integer_ops_are_total_at_every_width) {
    for (unsigned dtype = DTYPE_I8; dtype <= DTYPE_I64; dtype += 2) {
        i64 width = 8L * dtype_info[dtype].size, least = (i64)(~0UL << (width - 1));
        cr_expect_eq(apply(OP_DIV, dtype, -21, 5), -4);
        cr_expect_eq(apply(OP_MOD, dtype, -21, 5), -1);
        cr_expect_eq(apply(OP_DIV, dtype, least, -1), least);
        cr_expect_eq(apply(OP_MOD, dtype, least, -1), 0);
        cr_expect_eq(apply(OP_ADD, dtype, ~least, 1), least);
        cr_expect_eq(apply(OP_SHR, dtype, -8, width), -1);
        for (unsigned either = dtype; either < dtype + 2; either++) {
            cr_expect_eq(apply(OP_DIV, either, 7, 0), 0);
            cr_expect_eq(apply(OP_MOD, either, 7, 0), 7);
            cr_expect_eq(apply(OP_SHL, either, 1, width), 0);
            cr_expect_eq(apply(OP_SHL, either, 1, -1), 0);
            cr_expect_eq(apply(OP_SHR, either, 8, -1), 0);
        }
    }
}

static i64 truncated(unsigned dtype, f32 value) {
    return (i64)convert(dtype, DTYPE_F32, f32_bits(value));
}

Test(arithmetic, floats_saturate_to_wide_integers_and_narrow_ones_take_the_low_bits) {
    cr_expect_eq(truncated(DTYPE_I32, -2.9F), -2);
    cr_expect_eq(truncated(DTYPE_I32, 3e9F), INT32_MAX);
    cr_expect_eq(truncated(DTYPE_I32, -INFINITY), INT32_MIN);
    cr_expect_eq(truncated(DTYPE_U32, 3e9F), 3000000000);
    cr_expect_eq(truncated(DTYPE_U32, -1), 0);
    cr_expect_eq(truncated(DTYPE_I64, 0x1p63F), INT64_MAX);
    cr_expect_eq(truncated(DTYPE_U64, INFINITY), -1);
    cr_expect_eq(truncated(DTYPE_U8, 300), 44);
    cr_expect_eq(truncated(DTYPE_U8, -1), 255);
    for (unsigned dtype = DTYPE_I8; dtype <= DTYPE_U64; dtype++)
        cr_expect_eq(truncated(dtype, NAN), 0);
    cr_expect_eq(truncated(DTYPE_BOOL, NAN), 1);
}

static double of_doubles(unsigned op, unsigned dtype, double a, double b) {
    u64 left = convert(dtype, DTYPE_F64, f64_bits(a)),
        right = convert(dtype, DTYPE_F64, f64_bits(b));
    return f64_of_bits(convert(DTYPE_F64, dtype, evaluate(op, dtype, dtype, left, right, 0)));
}

Test(arithmetic, a_maximum_passes_over_a_nan_and_orders_zeros) {
    for (unsigned dtype = DTYPE_F16; dtype <= DTYPE_F64; dtype++) {
        cr_expect_eq(of_doubles(OP_MAX, dtype, NAN, -2), -2);
        cr_expect_eq(of_doubles(OP_MAX, dtype, -2, NAN), -2);
        cr_expect_eq(of_doubles(OP_MAX, dtype, -INFINITY, -2), -2);
        cr_expect_eq(f64_bits(of_doubles(OP_MAX, dtype, -0.0, 0)), 0);
        cr_expect_eq(f64_bits(of_doubles(OP_MAX, dtype, 0, -0.0)), 0);
    }
    cr_expect_eq(evaluate(OP_MAX, DTYPE_I32, DTYPE_I32, ~0UL, 1, 0), 1);
    cr_expect_eq(evaluate(OP_MAX, DTYPE_U64, DTYPE_U64, ~0UL, 1, 0), ~0UL);
}

Test(arithmetic, a_flushing_power_of_two_is_never_subnormal) {
    cr_expect_eq(of_doubles(OP_EXP2_FTZ, DTYPE_F32, -126, 0), 0x1p-126);
    cr_expect_eq(of_doubles(OP_EXP2_FTZ, DTYPE_F32, -126.5, 0), 0);
    cr_expect(isnan(of_doubles(OP_EXP2_FTZ, DTYPE_F32, NAN, 0)));
}

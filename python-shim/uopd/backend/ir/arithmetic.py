"""Builds the elementwise ops, so that each gives one set of bits whichever schedule computes it.

A value that is compared must be the same in every kernel. So all programs get their arithmetic
from here, those that tinygrad lowers too, and no multiply is fused with an add that a script wrote.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tinygrad.dtype import DType, dtypes

from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import Value

FLOAT, BITS = dtypes.float32, dtypes.int32
BIAS, MANTISSA = 127, 23  # of float32
ROUNDING = 1.5 * 2**MANTISSA  # what is added to this is rounded to a whole number, in its low bits
# 2^x is the sum of these times powers of x, to within 1e-8 for x between -1/2 and 1/2.
TAYLOR = [math.log(2) ** power / math.factorial(power) for power in range(8)]
ROOT_OF_HALF = 0x3F3504F3  # the bits of sqrt(1/2)
# log2(m) = t * (sum of these times powers of t * t), with t = (m - 1) / (m + 1)
ATANH = [2 / math.log(2) / (2 * power + 1) for power in range(5)]


def computed(builder: Builder, op: str, dtype: DType, *operands: Value) -> Value:
    """Builds one of the wire's elementwise ops, or what stands for it."""
    last = operands[-1]
    if op == "neg" and last.op == "neg":  # a fence, which has done its work
        return source_of(last)
    if op == "sub" and last.op == "neg":
        return builder.pure("add", dtype, operands[0], source_of(last))
    if builder.on_cpu and op in POLYNOMIALS and dtype is not dtypes.float64:
        return builder.cast(POLYNOMIALS[op](builder, builder.cast(last, FLOAT)), dtype)
    if op == "exp2" and dtype is dtypes.half:  # the cast makes that cheaper
        return builder.cast(builder.pure(op, FLOAT, builder.cast(last, FLOAT)), dtype)
    return builder.pure(op, dtype, *operands)


def source_of(value: Value) -> Value:
    (source,) = value.operands
    assert isinstance(source, Value)
    return source


def power_of_two(builder: Builder, exponent: Value, flushes: bool = False) -> Value:
    """Builds exp2: a polynomial of the exponent's fraction, times 2 to its whole part.

    The whole part is applied in two halves, so that results may be subnormal or infinite. With
    `flushes` it is applied at once: that gives 0 below -126, and allows no exponent above 127.
    """
    add, sub, mul, fma, shl = map(builder.op, ("add", "sub", "mul", "fma", "shl"))

    def number(value: float) -> Value:
        return builder.constant(FLOAT, value)

    def less(left: Value, right: Value) -> Value:
        return builder.pure("lt", dtypes.bool, left, right)

    least, most = number(-BIAS if flushes else -2 * BIAS + 2), number(2 * BIAS)
    rest = builder.where(less(exponent, least), least, exponent)
    if not flushes:
        rest = builder.where(less(most, rest), most, rest)
    halved = mul(rest, number(0.5))
    rounding = number(ROUNDING + BIAS)
    first_half = add(halved, rounding)
    result = number(TAYLOR[-1])
    parts = []  # each has a whole number in its low bits, biased as a float's exponent is
    if not flushes:
        parts.append(first_half)
        rest = sub(rest, sub(first_half, rounding))
    parts.append(add(rest, rounding))
    fraction = sub(rest, sub(parts[-1], rounding))
    for coefficient in reversed(TAYLOR[:-1]):
        result = fma(result, fraction, number(coefficient))
    for part in parts:
        bits = shl(builder.pure("bitcast", BITS, part), builder.constant(BITS, MANTISSA))
        result = mul(result, builder.pure("bitcast", FLOAT, bits))
    return result


def logarithm(builder: Builder, value: Value) -> Value:
    """Builds log2(m * 2^e) = log2(m) + e, with the mantissa m between sqrt(1/2) and sqrt(2)."""
    add, sub, mul, div = map(builder.op, ("add", "sub", "mul", "div"))
    fma, shl, shr = map(builder.op, ("fma", "shl", "shr"))

    def number(constant: float, dtype: DType = FLOAT) -> Value:
        return builder.constant(dtype, constant)

    def test(op: str, left: Value, right: Value) -> Value:
        return builder.pure(op, dtypes.bool, left, right)

    is_subnormal = test("lt", value, number(2.0 ** (1 - BIAS)))
    places = number(MANTISSA, BITS)
    normal = builder.where(is_subnormal, mul(value, number(2.0**MANTISSA)), value)
    bits = builder.pure("bitcast", BITS, normal)
    exponent = shr(sub(bits, number(ROOT_OF_HALF, BITS)), places)
    mantissa = builder.pure("bitcast", FLOAT, sub(bits, shl(exponent, places)))
    ratio = div(sub(mantissa, number(1)), add(mantissa, number(1)))
    series = number(ATANH[-1])
    for coefficient in reversed(ATANH[:-1]):
        series = fma(series, mul(ratio, ratio), number(coefficient))
    exponent = builder.where(is_subnormal, sub(exponent, places), exponent)
    result = fma(series, ratio, builder.cast(exponent, FLOAT))
    result = builder.where(test("lt", value, number(math.inf)), result, value)
    otherwise = builder.where(test("eq", value, number(0)), number(-math.inf), number(math.nan))
    return builder.where(test("lt", number(0), value), result, otherwise)


# On a CPU the wire's ops are a library's, which a SIMD group would call for each thread in turn.
POLYNOMIALS: dict[str, Callable[[Builder, Value], Value]] = {
    "exp2": power_of_two,
    "log2": logarithm,
}

"""One set of bits for each elementwise op, whichever schedule computes it.

A value that is compared must be the same in every kernel. So all programs get their arithmetic
from here, those that tinygrad lowers too, and no multiply is fused with an add that a script wrote.
"""

from __future__ import annotations

import math

from tinygrad.dtype import DType, dtypes

from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import Value

FLOAT, BITS = dtypes.float32, dtypes.int32
BIAS, MANTISSA = 127, 23  # of float32
ROUNDING = 1.5 * 2**MANTISSA  # what is added to this is rounded to a whole number, in its low bits
TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(8)]  # within a half, to 1e-8
ROOT_OF_HALF = 0x3F3504F3  # its bits
# log2(m) = t * (sum of these times powers of t * t), with t = (m - 1) / (m + 1)
ATANH = [2 / math.log(2) / (2 * n + 1) for n in range(5)]


def computed(builder: Builder, op: str, dtype: DType, *operands: Value) -> Value:
    """Builds one of the wire's elementwise ops, or what stands for it."""
    last = operands[-1]
    if op == "neg" and last.op == "neg":  # a fence, which has done its work
        return source_of(last)
    if op == "sub" and last.op == "neg":
        return builder.pure("add", dtype, operands[0], source_of(last))
    if builder.on_cpu and op in POLYNOMIALS and dtype is not dtypes.float64:
        return builder.cast(POLYNOMIALS[op](builder, builder.cast(last, FLOAT)), dtype)
    return builder.pure(op, dtype, *operands)


def source_of(value: Value) -> Value:
    (source,) = value.operands
    assert isinstance(source, Value)
    return source


def power_of_two(builder: Builder, x: Value, flushes: bool = False) -> Value:
    """If it `flushes`, it gives 0 below -126, and x must not be above 127."""
    add, sub, mul, fma, shl = map(builder.op, ("add", "sub", "mul", "fma", "shl"))

    def number(n: float) -> Value:
        return builder.constant(FLOAT, n)

    def less(left: Value, right: Value) -> Value:
        return builder.pure("lt", dtypes.bool, left, right)

    least, most = number(-BIAS if flushes else -2 * BIAS + 2), number(2 * BIAS)
    x = builder.where(less(x, least), least, x)
    x = x if flushes else builder.where(less(most, x), most, x)
    half = add(mul(x, number(0.5)), number(ROUNDING + BIAS))
    result, rest, parts = number(TAYLOR[-1]), x, []
    for first in (False,) if flushes else (True, False):
        parts.append(half if first else add(rest, number(ROUNDING + BIAS)))
        rest = sub(rest, sub(parts[-1], number(ROUNDING + BIAS)))
    for coefficient in TAYLOR[-2::-1]:
        result = fma(result, rest, number(coefficient))
    for part in parts:
        bits = shl(builder.pure("bitcast", BITS, part), builder.constant(BITS, MANTISSA))
        result = mul(result, builder.pure("bitcast", FLOAT, bits))
    return result


def logarithm(builder: Builder, x: Value) -> Value:
    """log2(m * 2^e) = log2(m) + e, where m is within a factor of the root of 2 from 1."""
    add, sub, mul, div = map(builder.op, ("add", "sub", "mul", "div"))
    fma, shl, shr = map(builder.op, ("fma", "shl", "shr"))

    def number(n: float, dtype: DType = FLOAT) -> Value:
        return builder.constant(dtype, n)

    def test(op: str, left: Value, right: Value) -> Value:
        return builder.pure(op, dtypes.bool, left, right)

    is_subnormal, places = test("lt", x, number(2.0 ** (1 - BIAS))), number(MANTISSA, BITS)
    normal = builder.where(is_subnormal, mul(x, number(2.0**MANTISSA)), x)
    bits = builder.pure("bitcast", BITS, normal)
    exponent = shr(sub(bits, number(ROOT_OF_HALF, BITS)), places)
    m = builder.pure("bitcast", FLOAT, sub(bits, shl(exponent, places)))
    t = div(sub(m, number(1)), add(m, number(1)))
    series = number(ATANH[-1])
    for coefficient in ATANH[-2::-1]:
        series = fma(series, mul(t, t), number(coefficient))
    exponent = builder.where(is_subnormal, sub(exponent, places), exponent)
    result = fma(series, t, builder.cast(exponent, FLOAT))
    result = builder.where(test("lt", x, number(math.inf)), result, x)
    otherwise = builder.where(test("eq", x, number(0)), number(-math.inf), number(math.nan))
    return builder.where(test("lt", number(0), x), result, otherwise)


# On a CPU the wire's ops are a library's, which a gang would call for each thread in turn.
POLYNOMIALS = {"exp2": power_of_two, "log2": logarithm}

"""Elementwise operators, reductions and matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto
from tinygrad.dtype import dtypes
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops

from uopd.onnx.graph import attributes_of
from uopd.onnx.operators.table import Site, only, operator, tinygrads, widened
from uopd.onnx.values import DTYPES, shape_of

SMALL = 0.1  # below this, a series takes the place of a difference that would cancel
SERIES_TERMS = 16
LARGE = 1e9  # beside its square, 1 is lost even in float64
JUST_OVER_ONE = 1 + 2.0**-46  # keeps a whole root, such as that of 64, from being rounded down
EXPONENT_BITS = 6  # with a larger exponent, any base but 0, 1 and -1 overflows


def exact_quotient(x: Tensor, y: Tensor) -> Tensor:
    """tinygrad multiplies by a reciprocal, so that 49 / 49 is below 1. Doing that in float64 gives
    the narrower types their rightly rounded quotient."""
    return (x.double() / y.double()).cast(x.dtype)


def _rounds(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return dtypes.is_int(DTYPES.get(attributes_of(node)["to"], dtypes.float32))
    return node.op_type in ("Floor", "Ceil", "Round")


@operator("Div")
def divide(site: Site, x: Tensor, y: Tensor) -> Tensor:
    if dtypes.is_int(x.dtype):
        return x.div(y, rounding_mode="trunc")
    is_rounded = any(_rounds(node) for node, _ in site.readers.get(site.node.output[0], ()))
    return exact_quotient(x, y) if is_rounded else x / y


@operator("Mod")
def remainder(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    if dtypes.is_int(x.dtype):
        return x.fmod(y) if fmod else x % y
    x, y = x.double(), y.double()
    rest = x.fmod(y)
    rest = (rest.abs() >= y.abs()).where(
        rest - rest.sign() * y.abs(), rest
    )  # as 49 / 49 is below 1
    rest = (y.isinf() & x.isfinite()).where(x, rest)
    return rest if fmod else (rest.ne(0) & (rest < 0).ne(y < 0)).where(rest + y, rest)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    """tinygrad raises integers through logarithms, which is not exact."""
    if dtypes.is_float(x.dtype):
        return x.pow(y)
    exponent = y.cast(dtypes.int64)
    product, square = x.const_like(1), x
    for bit in range(EXPONENT_BITS):
        product = (exponent & (1 << bit)).ne(0).where(product * square, product)
        square = square * square
    vanishes = (x.eq(0) & (exponent > 0)) | ((x.abs() > 1) & (exponent < 0))
    whole = vanishes.where(0, product)
    if dtypes.is_int(y.dtype):
        return whole
    real = (x.double().log2() * y.double()).exp2() * JUST_OVER_ONE
    return y.eq(y.trunc()).where(whole, real.cast(x.dtype))


@operator("Log")
def log(x: Tensor) -> Tensor:
    """Takes a sum of halves before it is rounded, which near 1 would lose all of its logarithm."""
    is_rounded_sum = x.uop.op is Ops.CAST and x.uop.src[0].base.op is Ops.REDUCE
    if is_rounded_sum and x.dtype.itemsize == 2 and x.uop.src[0].dtype == dtypes.float32:
        return Tensor(x.uop.src[0]).log()
    return x.log()


@operator("Gemm")
def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise NotImplementedError("its operands are not matrices")
    return tinygrads("Gemm")(a, b, c, **attributes)


@operator("Cast")
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only 8-bit floats."""
    if to not in DTYPES:
        raise NotImplementedError(f"the type {TensorProto.DataType.Name(to)} is not supported")
    return x.cast(DTYPES[to])


@operator("CastLike", measured=[1])
def cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, to: int) -> Tensor:
    if dtypes.bool in (x.dtype, DTYPES[to]):
        return x.cast(DTYPES[to])
    return x.bitcast(DTYPES[to])


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, direction: str) -> Tensor:
    last_bit = 8 * x.dtype.itemsize - 1
    within = (amount >= 0) & (amount <= last_bit)
    bounded = within.where(amount, 0)
    if direction == "LEFT":
        return within.where(x.lshift(bounded), 0)
    sign = (x < 0).cast(x.dtype).neg()
    return within.where(x.rshift(bounded), sign)


def _series(x: Tensor, coefficients: list[float]) -> Tensor:
    """Returns the sum of the powers of x from the first on, each times its coefficient."""
    total = x.const_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total * x


@operator("Log1p")
def log1p(x: Tensor) -> Tensor:
    x = widened(x)
    near_zero = _series(x, [(-1) ** (n + 1) / n for n in range(1, SERIES_TERMS)])
    return (x.abs() < SMALL).where(near_zero, (x + 1).log())


@operator("Expm1")
def expm1(x: Tensor) -> Tensor:
    x = widened(x)
    near_zero = _series(x, [1 / math.factorial(n) for n in range(1, SERIES_TERMS)])
    return (x.abs() < SMALL).where(near_zero, x.exp() - 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    """tinygrad clips by a difference of two ramps, which cancels to nothing for a large input."""
    return x.mul((x / 6 + 0.5).clip(0, 1))


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.relu().add((1 + widened(x).abs().neg().exp()).log())


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x.mul(softplus(x).tanh())


@operator("Asinh", "Acosh")
def inverse_hyperbolic(site: Site, x: Tensor) -> Tensor:
    """Where the square would overflow, both are the logarithm of twice the input."""
    x = widened(x)
    if site.node.op_type == "Acosh":
        return (x > LARGE).where(x.log() + math.log(2), x.acosh())
    return (x.abs() > LARGE).where(x.sign() * (x.abs().log() + math.log(2)), x.asinh())


@operator("Shrink")
def shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return (x < -lambd).where(x + bias, (x > lambd).where(x - bias, 0))


@operator("Dropout", known=[2], arrays=[1])
def dropout(
    x: Tensor, ratio: Any = 0.5, training_mode: Any = False, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if only(training_mode) and (not isinstance(ratio, np.ndarray) or ratio.any()):
        raise ValueError("it is in training mode, and random results cannot be checked")
    return x, x.const_like(True, dtypes.bool)


# ---- Reductions ----


@operator("ArgMin")
def arg_min(x: Tensor, **attributes: int) -> Any:
    """Negation would not reverse the order of unsigned integers, or of the least signed one."""
    return tinygrads("ArgMax")(-x if dtypes.is_float(x.dtype) else ~x, **attributes)


@operator("ReduceLogSumExp", known=[1])
def reduce_log_sum_exp(
    x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not axes and noop_with_empty_axes:
        return x
    x, over = widened(x), tuple(axes or range(x.ndim))
    greatest = x.max(over, keepdim=True)
    shift = greatest.isfinite().where(greatest, 0)
    total = (x - shift).exp().sum(over, keepdim=bool(keepdims))
    return total.log() + shift.reshape(total.shape)


@operator("ReduceMean", known=[1])
def reduce_mean(x: Tensor, axes: list[int] | None = None, **attributes: int) -> Any:
    if dtypes.is_float(x.dtype):
        return tinygrads("ReduceMean")(x, axes, **attributes)
    total = tinygrads("ReduceSum")(x.cast(dtypes.int64), axes, **attributes)
    return total.div(x.numel() // total.numel(), rounding_mode="trunc")


@operator("CumProd", known=[1])
def cumulative_product(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x = x.transpose(only(axis), -1)
    x = x.flip(-1) if reverse else x
    if exclusive:
        x = x.pad((1, 0), value=1)[..., :-1]
    products = x.cumprod(-1)
    return (products.flip(-1) if reverse else products).transpose(only(axis), -1)


@operator("TopK", known=[1])
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Results that need not be sorted may be."""
    return tinygrads("TopK")(x, k, axis, largest)


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(site: Site, x: Tensor, axis: int | None = None) -> Any:
    """Halves are rounded only at the end. Before opset 13, these work on all the axes from `axis`
    on, taken as one."""
    function, x = tinygrads(site.node.op_type), widened(x)
    if site.opset >= 13:
        return function(x, -1 if axis is None else axis)
    rows = x.flatten(1 if axis is None else axis)
    return function(rows, -1).reshape(shape_of(x))

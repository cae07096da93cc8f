"""Quantising, dequantising, and products of quantised arrays."""

from __future__ import annotations

from typing import Any

from tinygrad.dtype import DType, dtypes
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops

from uopd.onnx.operators.arithmetic import exact_quotient
from uopd.onnx.operators.table import along, operator
from uopd.onnx.operators.windows import conv
from uopd.onnx.values import DTYPES


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shapes a scale or zero point, for a whole array, an axis or blocks, to broadcast over x."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).shrink_to(x.shape)
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - _spread(zero, x, axis, block_size)


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    """Divides exactly, so that ties round rightly, unless x comes from a sum. Such values are
    seldom ties, and float64 in an epilogue would slow the sum several times."""
    kernel = x.uop.toposort(gate=lambda uop: uop.op is not Ops.CONTIGUOUS)
    is_summed = any(uop.op is Ops.REDUCE and uop.arg[0] is Ops.ADD for uop in kernel)
    return x / scale if is_summed else exact_quotient(x, scale)


def _codes(scaled: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    """Rounds ties to even, and saturates."""
    return (scaled.float().round() + zero).clamp(dtype.min, dtype.max).cast(dtype)


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, dtypes.uint8) if zero is None else zero.dtype
    x = x.cast(DTYPES.get(precision, scale.dtype))
    scaled = _scaled(x, _spread(scale, x, axis, block_size))
    offset = 0 if zero is None else _spread(zero, x, axis, block_size)
    return _codes(scaled, offset, dtype).contiguous()


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    values = _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)
    return values.cast(DTYPES.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.min().minimum(0), x.max().maximum(0)
    scale = most.eq(least).where(1, _scaled(most - least, most.const_like(255)))
    zero = _codes(_scaled(-least, scale), 0, dtypes.uint8)
    return _codes(_scaled(x, scale), zero, dtypes.uint8), scale, zero


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("ConvInteger")
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Any:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **attributes)


@operator("QLinearMatMul")
def quantised_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    scale = _spread(a_scale, sums, -2).float() * _spread(b_scale, sums, -1).float()
    return _requantised(sums, scale, y_scale, y_zero)


@operator("QLinearConv")
def quantised_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = integer_conv(x, w, x_zero, w_zero, bias, **attributes)
    return _requantised(sums, x_scale.reshape(()) * _spread(w_scale, sums, 1), y_scale, y_zero)


def _requantised(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = exact_quotient(scale, _spread(y_scale, sums, -2))
    return _codes(sums.float() * factor, _spread(y_zero, sums, -2), y_zero.dtype)

"""Operators that make constants, measure arrays, or move elements without reading them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad.dtype import dtypes, least_upper_dtype
from tinygrad.helpers import ceildiv
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array
from uopd.onnx.operators.indexing import take
from uopd.onnx.operators.table import Site, only, operator, tinygrads
from uopd.onnx.values import DTYPES, shape_of, tinygrad_dtype

ENDLESS = 2**31 - 1, 2**63 - 1  # ONNX Runtime takes these for no end, in either direction
MOST_JOINED = 32  # arrays in one kernel, since each of its elements chooses among them all


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.numel()] or parts
    while len(parts) > MOST_JOINED:
        groups = (parts[at : at + MOST_JOINED] for at in range(0, len(parts), MOST_JOINED))
        parts = [Tensor.cat(*group, dim=axis).contiguous() for group in groups]
    return Tensor.cat(*parts, dim=axis) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([part.unsqueeze(axis) for part in parts], axis)


# ---- Constants and sizes ----


@operator("Constant")
def constant(**attributes: Any) -> Array:
    ((kind, value),) = attributes.items()
    if kind == "sparse_value" or kind.startswith("value_string"):
        raise NotImplementedError(f'the attribute "{kind}" is not supported')
    return np.asarray(value, np.float32 if kind.startswith("value_float") else None)


@operator("ConstantOfShape", known=[0])
def constant_of_shape(site: Site, shape: list[int], value: Array | None = None) -> Tensor:
    filler = np.zeros((), np.float32) if value is None else value.reshape(())
    return site.tensor(filler).expand(shape)


@operator("Range", known=[0, 1, 2], arrays=[0])
def arange(start: Array, limit: Any, delta: Any, stash_type: int = 1) -> Tensor:
    first, step = start.item(), only(delta)
    dtype = tinygrad_dtype(start.dtype)
    if dtypes.is_int(dtype):
        return Tensor.arange(first, only(limit), step).cast(dtype)
    count = max(math.ceil((only(limit) - first) / step), 0)
    counted = Tensor.arange(count).cast(least_upper_dtype(dtype, dtypes.float32))
    return counted.mul(step).add(first).cast(dtype)


@operator("EyeLike", measured=[0])
def eye_like(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = shape_of(x)
    diagonal = (Tensor.arange(rows).unsqueeze(1) + k).eq(Tensor.arange(columns))
    return diagonal.cast(x.dtype if dtype is None else DTYPES[dtype])


@operator("Shape", measured=[0])
def shape(x: Tensor, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape_of(x)[start:end], np.int64)


@operator("Size", measured=[0])
def size(x: Tensor) -> Array:
    return np.array(x.numel(), np.int64)


# ---- Movement ----


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return concatenate(parts, axis)


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(shape_of(x)[:axis]), math.prod(shape_of(x)[axis:]))


@operator("Squeeze", known=[1])
def squeeze(x: Tensor, axes: list[int] | int | None = None) -> Tensor:
    if axes is None or axes == []:
        return x.squeeze()
    dropped = {axis % x.ndim for axis in np.ravel(axes)}
    return x.reshape([size for axis, size in enumerate(shape_of(x)) if axis not in dropped])


@operator("Unsqueeze", known=[1])
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    added = np.ravel(axes).tolist()
    rank = x.ndim + len(added)
    for axis in sorted(axis % rank for axis in added):
        x = x.unsqueeze(axis)
    return x


@operator("Slice", known=[1, 2, 3, 4])
def slice_axes(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    """Backwards, ONNX clamps a start to the first element, where Python would take nothing."""
    slices = [slice(None)] * x.ndim
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[place] if axes else place, steps[place] if steps else 1
        slices[axis] = slice(max(start, -shape_of(x)[axis]), None if end in ENDLESS else end, step)
    return x[tuple(slices)]


@operator("Split", known=[1])
def split(
    site: Site, x: Tensor, split: list[int] | None = None, num_outputs: int = 0, axis: int = 0
) -> tuple[Tensor, ...]:
    if not split:
        whole, count = shape_of(x)[axis], len(site.node.output)
        part = ceildiv(whole, count)
        split = [max(min(part, whole - number * part), 0) for number in range(count)]
    return x.split(split, axis)


@operator("Pad", known=[1, 3], arrays=[2])
def pad(
    site: Site,
    x: Tensor,
    pads: list[int],
    constant_value: Tensor | Array | None = None,
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Any:
    if isinstance(constant_value, np.ndarray) and constant_value.size:
        value = constant_value.item()
    if mode == "wrap":  # tinygrad's goes round only once
        for axis, *ends in zip(axes or range(x.ndim), pads, pads[len(pads) // 2 :], strict=False):
            kept = np.arange(-min(ends[0], 0), shape_of(x)[axis] + min(ends[1], 0))
            x = take(site, x, np.pad(kept, np.maximum(ends, 0), "wrap"), axis)
        return x
    if mode != "constant":
        return tinygrads("Pad")(x, pads, None, axes, mode)

    def padded(x: Tensor, value: float) -> Any:
        """Adds before it crops, since more may be cropped than there was."""
        grown = tinygrads("Pad")(x, [max(each, 0) for each in pads], value, axes)
        return tinygrads("Pad")(grown, [min(each, 0) for each in pads], None, axes)

    if not isinstance(constant_value, Tensor):
        return padded(x, value)
    inside = padded(x.const_like(True, dtypes.bool), False)
    return inside.where(padded(x, 0), constant_value.reshape(()))


@operator("Trilu", arrays=[1])
def triangle(x: Tensor, k: Tensor | Array | int = 0, upper: int = 1) -> Any:
    if not isinstance(k, Tensor):
        return tinygrads("Trilu")(x, only(k), upper)
    rows, columns = shape_of(x)[-2:]
    diagonal = Tensor.arange(columns) - Tensor.arange(rows).unsqueeze(1)
    return (diagonal >= k if upper else diagonal <= k).where(x, x.const_like(0))

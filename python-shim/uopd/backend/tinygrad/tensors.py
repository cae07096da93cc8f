"""Where the values of tinygrad's Tensors lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tinygrad.helpers import all_int
from tinygrad.tensor import Tensor, all_tensors
from tinygrad.uop.ops import GroupOp, Ops, UOp


def live_tensors() -> list[Tensor]:
    return [tensor for reference in list(all_tensors) if (tensor := reference()) is not None]


def buffers_under(uops: Iterable[UOp]) -> set[UOp]:
    everything = UOp.sink(*uops).toposort(enter_calls=False)
    return {uop for uop in everything if uop.op is Ops.BUFFER and not uop.is_variable}


def home_of(uop: UOp) -> UOp | None:
    """The buffer that holds a Tensor's values once its assignments have run, if there is one."""
    uop = uop.base
    while uop.op in (Ops.AFTER, Ops.BITCAST):
        uop = uop.src[0].base
    return uop if uop.op is Ops.BUFFER and not uop.is_variable else None


def awaits_assignment(uop: UOp) -> bool:
    uop = uop.base
    return awaits_assignment(uop.src[0]) if uop.op is Ops.BITCAST else uop.op is Ops.AFTER


def without_assignments(uop: UOp) -> UOp:
    """The same view, as it will be once its assignments have run."""
    if uop.op not in (Ops.AFTER, Ops.BITCAST, Ops.DETACH, *GroupOp.Movement):
        return uop
    source = without_assignments(uop.src[0])
    return source if uop.op is Ops.AFTER else uop.replace(src=(source, *uop.src[1:]))


def described(uop: UOp) -> str:
    return f"{uop.dtype.name} {list(uop.shape)}"


class Layout(NamedTuple):
    """Element `index` of a view is element `offset + dot(index, strides)` of its buffer."""

    offset: int
    strides: tuple[int, ...]


def layout_of(uop: UOp) -> Layout | None:
    """The layout of a view in its home, or None if it has none, as one that is padded has not."""
    if uop.op is Ops.BUFFER:
        return Layout(0, (1,))
    if uop.op not in (Ops.AFTER, Ops.DETACH, Ops.RESHAPE, Ops.PERMUTE, Ops.SHRINK, Ops.FLIP):
        return None
    source = uop.src[0]
    if not all_int(uop.shape) or (layout := layout_of(source)) is None:
        return None
    offset, strides = layout
    if uop.op is Ops.RESHAPE:
        reshaped = _reshaped(tuple(map(int, source.shape)), strides, uop.shape)
        return None if reshaped is None else Layout(offset, reshaped)
    if uop.op is Ops.PERMUTE:
        return Layout(offset, tuple(strides[axis] for axis in uop.marg))
    if uop.op is Ops.SHRINK:
        starts = [start for start, _ in uop.marg]
        skipped = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return Layout(offset + skipped, strides) if all_int(starts) else None
    if uop.op is Ops.FLIP:
        axes = list(zip(uop.marg, uop.shape, strides, strict=True))
        offset += sum((extent - 1) * stride for flips, extent, stride in axes if flips)
        return Layout(offset, tuple(-stride if flips else stride for flips, _, stride in axes))
    return layout


def _reshaped(
    shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]
) -> tuple[int, ...] | None:
    """Axes that follow each other in memory make a run, and each new axis must lie in one."""
    if not math.prod(shape):
        return None
    runs: list[tuple[int, int]] = []  # extent and stride, from the outermost
    for extent, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = runs[-1][0] * extent, stride
        elif extent > 1:
            runs.append((extent, stride))
    found, left, stride = [], 1, 1
    for extent in reversed(new_shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        found.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(found))

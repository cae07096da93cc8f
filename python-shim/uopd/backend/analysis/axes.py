"""How an index moves along each axis.

An axis is one of tinygrad's RANGEs. An access is an INDEX: a buffer, and an index that may have a
gate. `slope` is the one measure of movement, and all else here follows from it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.chip import VECTOR_BYTES

Axes = tuple[UOp, ...]  # innermost first


def size(axis: UOp) -> int:
    """Returns an axis's length, or the largest that it can be if it is symbolic."""
    return int(axis.vmax) + 1


def points(axes: Iterable[UOp]) -> int:
    """Counts the points of the space that the axes span."""
    return math.prod(map(size, axes))


def is_fixed(axis: UOp) -> bool:
    return axis.src[0].op is Ops.CONST


def conjuncts(condition: UOp) -> list[UOp]:
    """Returns the conditions whose AND a condition is, without those that always hold."""
    return [part for part in condition.split_uop(Ops.AND) if part.vmin is not True]


def reads_of(expression: UOp) -> list[UOp]:
    return [uop for uop in expression.toposort() if uop.op is Ops.INDEX]


def is_linear(index: UOp) -> bool:
    scales = index.op is Ops.MUL and index.src[1].op is Ops.CONST
    return index.dtype is dtypes.weakint and (index.op is Ops.ADD or scales)


def linear_form(index: UOp) -> Counter[UOp]:
    """Returns the coefficient of each part of an index that is no sum. A constant is a multiple of
    1, so 3 * i + j + 5 gives {i: 3, j: 1, 1: 5}."""
    if index.op is Ops.CONST and index.dtype is dtypes.weakint and not index.is_invalid:
        return Counter({UOp.const(1): index.arg})
    if not is_linear(index):
        return Counter({index: 1})
    form = linear_form(index.src[0])
    if index.op is Ops.MUL:
        return Counter({part: multiple * index.src[1].arg for part, multiple in form.items()})
    form.update(linear_form(index.src[1]))
    return form


def slope(index: UOp, axis: UOp) -> float:
    """Estimates how far `index` moves with one step along `axis`. An index that is read from memory
    is taken to move by more than a vector."""
    if index is axis:
        return 1.0
    if axis not in index.ranges:
        return 0.0
    if index.op is Ops.WHERE:
        return max(slope(branch, axis) for branch in index.src[1:])
    if index.op is Ops.INDEX:
        return VECTOR_BYTES
    first = slope(index.src[0], axis)
    if index.op is Ops.ADD:
        return first + slope(index.src[1], axis)
    if index.op is Ops.MUL:
        left, right = index.src
        pairs = (first, right), (slope(right, axis), left)
        step = sum(abs(moves * other.vmax) for moves, other in pairs if moves)
        return step if math.isfinite(step) else VECTOR_BYTES  # floats have no bounds
    if index.op is Ops.FLOORDIV:
        return first / max(float(index.src[1].vmax), 1)
    return first


def spacing(access: UOp, axis: UOp) -> float:
    """Returns the slope of an access's index, or infinity along an axis that does not move it."""
    return slope(access.src[1], axis) or math.inf


def densest(access: UOp) -> UOp | None:
    """Returns the axis along which an access's elements lie closest, if any moves it."""
    moving = [axis for axis in access.ranges if spacing(access, axis) < math.inf]
    return min(moving, key=lambda axis: spacing(access, axis), default=None)


def is_contiguous(access: UOp, axis: UOp) -> bool:
    """Says whether every step along `axis` leads to the next element, under the same gate."""
    index = access.src[1]
    moved = [term for term in index.get_idx().split_uop(Ops.ADD) if axis in term.ranges]
    return moved == [axis] and axis not in index.get_valid().ranges


def vector_lanes(access: UOp, axis: UOp) -> int:
    """Returns how many of an access's elements along `axis` make an aligned vector."""
    if not (is_fixed(axis) and is_contiguous(access, axis)):
        return 1
    terms = access.src[1].get_idx().split_uop(Ops.ADD)
    factors = (term.const_factor() for term in terms if term is not axis)
    return math.gcd(VECTOR_BYTES // access.dtype.itemsize, size(axis), *factors)


def stride_of(access: UOp, axes: Axes) -> int | None:
    """Returns the stride with which `axes` move an access as one axis would, or None if they do
    not."""
    terms = list(access.src[1].get_idx().split_uop(Ops.ADD))
    strides = []
    for axis in axes:
        own = [term for term in terms if axis in term.ranges]
        if len(own) != 1 or own[0] not in (axis, axis * own[0].const_factor()):
            return None
        strides.append(own[0].const_factor())
    joined = all(each == strides[0] * points(axes[:at]) for at, each in enumerate(strides))
    return strides[0] if joined and strides[0] > 0 else None


def is_always_inside(access: UOp) -> bool:
    """Says whether an index lies in its buffer for all values of its integers and axes, however
    those are paired."""
    index = access.src[1].get_idx()
    return bool(index.vmin >= 0 and index.vmax < access.src[0].max_numel())


def clamped(number: UOp, least: int, most: int) -> UOp:
    """Makes an index of an integer that was read from memory, with bounds that can be proved."""
    index: UOp = most - (most - number.cast(dtypes.weakint).maximum(least)).maximum(0)
    return index


def footprint(access: UOp) -> int:
    """Estimates how many different bytes an access touches."""
    return int(min(points(access.ranges), access.src[0].max_numel()) * access.dtype.itemsize)


def is_window(access: UOp) -> bool:
    """Says whether an access comes to the same elements again and again along its own axes, as a
    convolution's sliding window does."""
    return points(access.ranges) >= 2 * access.src[0].max_numel()


def in_memory_order(axes: Iterable[UOp], access: UOp) -> Axes:
    """Sorts axes by their spacing in an access, innermost first. An axis of symbolic length goes
    last, where it changes no other's stride."""

    def rank(axis: UOp) -> tuple[object, ...]:
        return not is_fixed(axis), spacing(access, axis), -size(axis), axis.arg[:-1]

    return tuple(sorted(axes, key=rank))


def collected(root: UOp) -> UOp:
    """Collects like terms in every sum of indices, so that what cancels is gone."""
    moved: dict[UOp, UOp] = {}
    for uop in root.toposort():
        moved[uop] = new = uop.replace(src=tuple(map(moved.__getitem__, uop.src)))
        if is_linear(new):
            form = linear_form(new)
            constant = UOp.const(form.pop(UOp.const(1), 0))
            terms = [part * multiple for part, multiple in form.items() if multiple]
            moved[uop] = UOp.usum(*terms, constant)
    return moved[root]


def split_divided_axes(store: UOp) -> UOp:
    """Splits each output axis that appears as `axis // group` into two. Heads that share their keys
    look like that: the group is a batch axis, and the heads within it are rows."""
    parts: dict[UOp, UOp] = {}
    for uop in store.toposort():
        if uop.op is not Ops.FLOORDIV or uop.src[1].op is not Ops.CONST:
            continue
        axis, group = uop.src[0], uop.src[1].arg
        if axis not in store.ranges or axis in parts or not is_fixed(axis):
            continue
        if group > 1 and size(axis) % group == 0:
            outer, inner = halves_of(axis, group)
            parts |= {uop: outer, axis: outer * group + inner}
    return store.substitute(parts) if parts else store


def halves_of(axis: UOp, group: int) -> tuple[UOp, UOp]:
    """Returns two new axes to replace one: the number of the group, and the place within it."""
    return resized(axis, size(axis) // group), resized(axis, group, 1)


def resized(axis: UOp, count: int, part: int = 0) -> UOp:
    """Returns a new axis of `count` points, numbered as a `part` of the given one."""
    return axis.replace(src=(UOp.const(count),), arg=(*axis.arg[:-1], part, axis.arg[-1]))

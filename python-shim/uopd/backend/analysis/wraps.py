"""Drops a modulo that never wraps where an access's gate is open.

tinygrad pads before it strides, and then takes the index modulo the size to keep it in bounds.
That hides that neighbouring pixels are neighbours.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from uopd.backend.analysis.axes import conjuncts, is_fixed, linear_form, points, size

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_TRIED = 1 << 21  # points of a mask: the samples of a sound, times a window's taps
IN_NUMPY = {
    Ops.ADD: "add",
    Ops.MUL: "multiply",
    Ops.FLOORDIV: "floor_divide",
    Ops.FLOORMOD: "mod",
    Ops.MAX: "maximum",
    Ops.CMPLT: "less",
    Ops.CMPNE: "not_equal",
    Ops.CMPEQ: "equal",
    Ops.AND: "bitwise_and",
    Ops.OR: "bitwise_or",
    Ops.WHERE: "where",
}
COMPUTABLE = {Ops.RANGE, Ops.CONST, *IN_NUMPY}


def is_computable(uop: UOp, axes: Sequence[UOp]) -> bool:
    """Says whether `tabulate` can evaluate a UOp from these axes alone."""
    plain = (each.op in COMPUTABLE and not each.is_invalid for each in uop.toposort())
    return {*uop.ranges} <= {*axes} and all(plain)


def is_small(axes: Sequence[UOp]) -> bool:
    return all(map(is_fixed, axes)) and points(axes) <= MOST_TRIED


def tabulate(values: Sequence[UOp], axes: Sequence[UOp]) -> list[NDArray[Any]]:
    """Evaluates each value at every point of the axes."""
    import numpy as np  # a new process with no convolution need not wait for it

    shape = tuple(map(size, axes))
    columns: dict[UOp, Any] = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
    for uop in list(UOp.sink(*values).toposort())[:-1]:
        if uop.op is Ops.CONST:
            columns[uop] = uop.arg
        elif uop.op is Ops.CAST:
            columns[uop] = np.asarray(columns[uop.src[0]]).astype(uop.dtype.fmt or np.int64)
        elif uop not in columns:
            columns[uop] = getattr(np, IN_NUMPY[uop.op])(*map(columns.get, uop.src))
    return [np.broadcast_to(columns[value], shape).ravel() for value in values]


def tabulate_under(
    values: Sequence[UOp], mask: Sequence[UOp], axes: Sequence[UOp]
) -> list[NDArray[Any]]:
    """Evaluates each value at those points of the axes where the mask holds. Parts of the mask that
    need other axes are left out."""
    known = [UOp.const(True), *(part for part in mask if is_computable(part, axes))]
    columns = tabulate([*values, *known], axes)
    live = functools.reduce(operator.and_, columns[len(values) :])
    return [column[live] for column in columns[: len(values)]]


def bounds_under(index: UOp, gate: Sequence[UOp]) -> tuple[int, int]:
    """Returns the least and the most that an index can be where its gate is open. It tries each
    point of the axes that one of the gate's parts ties together."""
    form = linear_form(index)
    least = most = 0
    for axes in sorted(dict.fromkeys(tuple(part.ranges) for part in gate), key=len, reverse=True):
        own = [part for part in form if part.ranges and is_computable(part, axes)]
        if own and is_small(axes):
            total = UOp.const(0).usum(*(part * form.pop(part) for part in own))
            (live,) = tabulate_under([total], gate, axes)
            if live.size:
                least += int(live.min())
                most += int(live.max())
    rest = UOp.const(0).usum(*(part * multiple for part, multiple in form.items()))
    return least + int(rest.vmin), most + int(rest.vmax)


def unwrapped(access: UOp, index: UOp) -> UOp | None:
    """Applies x // n = q and x % n = x - q * n, where n is positive and x // n has the one value q
    wherever the access's gate is open."""
    place, gate = index.get_idx(), index.get_valid()
    if place is index:
        return None
    for uop in place.toposort(gate=lambda uop: uop.op is not Ops.INDEX):
        if uop.op in (Ops.FLOORDIV, Ops.FLOORMOD) and uop.src[1].op is Ops.CONST:
            dividend, divisor = uop.src[0], uop.src[1].arg
            least, most = (bound // divisor for bound in bounds_under(dividend, conjuncts(gate)))
            if least == most and divisor > 0:
                plain = dividend - least * divisor if uop.op is Ops.FLOORMOD else UOp.const(least)
                new_index = place.substitute({uop: plain}).valid(gate)
                return access.replace(src=(access.src[0], new_index))
    return None


idle_wraps = PatternMatcher(
    [(UPat(Ops.INDEX, src=(UPat(), UPat(Ops.WHERE, name="index")), name="access"), unwrapped)]
)

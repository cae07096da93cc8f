"""Drops a modulo that never wraps where an access's gate is open.

tinygrad pads before it strides, and then takes the index modulo the size to keep it in bounds.
That hides that neighbouring pixels are neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, exec_alu

from uopd.backend.analysis.axes import conjuncts, is_fixed, linear_form, points, size

MOST_TRIED = 1 << 13  # points of a mask
COMPUTABLE = {Ops.RANGE, Ops.CONST, *GroupOp.ALU}


def is_computable(uop: UOp, axes: Sequence[UOp]) -> bool:
    return {*uop.ranges} <= {*axes} and {each.op for each in uop.toposort()} <= COMPUTABLE


def is_small(axes: Sequence[UOp]) -> bool:
    return all(map(is_fixed, axes)) and points(axes) <= MOST_TRIED


def tabulate(values: Sequence[UOp], axes: Sequence[UOp]) -> list[tuple[Any, ...]]:
    """A row of the values for each point of the axes."""
    grid = list(itertools.product(*(range(size(axis)) for axis in axes)))
    columns: dict[UOp, Sequence[Any]] = dict(zip(axes, zip(*grid, strict=True), strict=True))
    for uop in list(UOp.sink(*values).toposort())[:-1]:
        if uop.op is Ops.CONST:
            columns[uop] = [uop.arg] * len(grid)
        elif uop not in columns:
            operands = zip(*(columns[source] for source in uop.src), strict=True)
            columns[uop] = [exec_alu(uop.op, uop.dtype, each, False) for each in operands]
    return list(zip(*(columns[value] for value in values), strict=True))


def bounds_under(index: UOp, gate: Sequence[UOp]) -> tuple[int, int]:
    """Tries each point of the axes that one of the gate's parts ties together."""
    form, least, most = linear_form(index), 0, 0
    for axes in dict.fromkeys(tuple(part.ranges) for part in gate):
        own = [part for part in form if part.ranges and is_computable(part, axes)]
        if own and is_small(axes):
            total = UOp.const(0).usum(*(part * form.pop(part) for part in own))
            rows = tabulate([total, *(c for c in gate if is_computable(c, axes))], axes)
            live = [value for value, *conditions in rows if all(conditions)]
            least, most = least + min(live, default=0), most + max(live, default=0)
    rest = UOp.const(0).usum(*(part * multiple for part, multiple in form.items()))
    return least + int(rest.vmin), most + int(rest.vmax)


def unwrapped(access: UOp, index: UOp) -> UOp | None:
    place, gate = index.get_idx(), index.get_valid()
    for uop in (
        place.toposort(gate=lambda uop: uop.op is not Ops.INDEX) if place is not index else ()
    ):
        if uop.op in (Ops.FLOORDIV, Ops.FLOORMOD) and uop.src[1].op is Ops.CONST:
            dividend, divisor = uop.src[0], uop.src[1].arg
            least, most = (n // divisor for n in bounds_under(dividend, conjuncts(gate)))
            if least == most and divisor > 0:
                plain = dividend - least * divisor if uop.op is Ops.FLOORMOD else UOp.const(least)
                return access.replace(
                    src=(access.src[0], place.substitute({uop: plain}).valid(gate))
                )
    return None


idle_wraps = PatternMatcher(
    [(UPat(Ops.INDEX, src=(UPat(), UPat(Ops.WHERE, name="index")), name="access"), unwrapped)]
)

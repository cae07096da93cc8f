"""Frees the weights of a convolution's input gradient from the pixel.

tinygrad finds tap and position as divmod(r * S + pixel, S + d), and sums over r. If the mask fails
wherever pixel < r * d, those are just r and pixel - r * d.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tinygrad.uop.ops import GroupOp, Ops, UOp, exec_alu

from uopd.backend.analysis.axes import is_fixed, points, size

MOST_TRIED = 1 << 12  # points of a mask
COMPUTABLE = {Ops.RANGE, Ops.CONST, *GroupOp.ALU}


def unwind_windows(whole: UOp) -> UOp:
    """`whole` is a sink of a sum's term, a sink of its axes and a sink of its mask."""
    for quotient in [uop for uop in whole.toposort() if uop.op is Ops.FLOORDIV]:
        dividend, period = quotient.src
        taps = [axis for axis in whole.src[1].src if axis in dividend.ranges]
        if len(taps) != 1 or period.op is not Ops.CONST or len(dividend.ranges) != 2:
            continue
        position = (dividend - taps[0] * period).simplify()
        if tap_count := count_taps(whole.src[2].src, taps[0], position, period.arg):
            whole = whole.replace(src=(*whole.src[:2], UOp.sink(*whole.src[2].src, position > -1)))
            whole = whole.substitute({quotient: taps[0], dividend % period: position})
            fewer = taps[0].replace(src=(UOp.const(tap_count),))
            return unwind_windows(whole.substitute({taps[0]: fewer}))
    return whole


def count_taps(mask: Sequence[UOp], tap: UOp, position: UOp, period: int) -> int:
    """How many taps the mask ever lets through; 0 if it does with a position outside the period."""
    axes = list(position.ranges)

    def is_computable(uop: UOp) -> bool:
        return {*uop.ranges} <= {*axes} and {each.op for each in uop.toposort()} <= COMPUTABLE

    small = all(map(is_fixed, axes)) and points(axes) <= MOST_TRIED
    if not (tap in axes and small and is_computable(position)):
        return 0
    rows = tabulate([tap, position, *filter(is_computable, mask)], axes)
    live = [(number, at) for number, at, *conditions in rows if all(conditions)]
    if not all(0 <= at < period for _, at in live):
        return 0
    return max((number + 1 for number, _ in live), default=0)


def tabulate(values: Sequence[UOp], axes: Sequence[UOp]) -> list[tuple[Any, ...]]:
    """A row of the values for each point of the axes."""
    grid = list(itertools.product(*(range(size(axis)) for axis in axes)))
    columns: dict[UOp, Sequence[Any]] = dict(zip(axes, zip(*grid, strict=True), strict=True))
    for uop in list(UOp.sink(*values).toposort())[:-1]:
        if uop.op is Ops.CONST:
            columns[uop] = [uop.arg] * len(grid)
        elif uop not in columns:
            operands = zip(*(columns[source] for source in uop.src), strict=True)
            columns[uop] = [exec_alu(uop.op, uop.dtype, each) for each in operands]
    return list(zip(*(columns[value] for value in values), strict=True))

"""Finds the masks among the ops that lead from attention's scores to its weights.

A tile whose weights are all zero adds nothing, and may be skipped. That hides any NaN within it,
which a mask is allowed to do.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import Attention, has_score
from uopd.backend.analysis.factors import product
from uopd.backend.analysis.numbers import FLOAT, uncast


class Masks:
    """The masks of an attention pass give two tests. `void` holds where a weight is zero whatever
    the score. All of `idle` hold where no mask changes the weight."""

    def __init__(self, attention: Attention, statistics: set[UOp]) -> None:
        """Finds the masks, which read neither scores nor any of the buffers in `statistics`."""
        self.statistics = statistics
        self.unmasked: dict[UOp, UOp] = {}  # each masking op, and what it gives where it is idle
        self.idle: list[UOp] = []
        if attention.softmax:
            self.void = self.is_minus_infinity(attention.softmax.score)
        elif attention.reduction.arg is Ops.MAX:
            self.void = self.is_minus_infinity(attention.factors[0])
        else:
            self.void = self.is_zero(product(each.cast(FLOAT) for each in attention.factors))

    def is_mask(self, uop: UOp) -> bool:
        return not has_score(uop) and self.statistics.isdisjoint(uop.toposort())

    def is_minus_infinity(self, uop: UOp) -> UOp:
        """Returns a condition under which a value is minus infinity, whatever the score."""
        if not has_score(uop):
            return uop.eq(-math.inf) if self.is_mask(uop) else UOp.const(False)
        scales = uop.op is Ops.MUL and uop.src[1].op is Ops.CONST and uop.src[1].arg > 0
        if uncast(uop) is not uop or scales:
            return self.is_minus_infinity(uop.src[0])
        if uop.op is Ops.ADD:
            for bias, rest in (uop.src, uop.src[::-1]):
                if uncast(bias).op in (Ops.WHERE, Ops.INDEX) and self.is_mask(bias):
                    self.note(uop, rest, bias.eq(0))
                    return self.is_minus_infinity(bias) | self.is_minus_infinity(rest)
            scored = filter(has_score, uop.src)
            return UOp.const(False).usum(*map(self.is_minus_infinity, scored))
        return self.chosen(uop, self.is_minus_infinity)

    def is_zero(self, uop: UOp) -> UOp:
        """Returns a condition under which a value is zero, whatever the score."""
        if not has_score(uop):
            return UOp.const(uop.op is Ops.CONST and uop.arg == 0)
        if uop.op is Ops.EXP2:
            return self.is_minus_infinity(uop.src[0])
        if uop.op in (Ops.CAST, Ops.MUL):
            return UOp.const(False).usum(*map(self.is_zero, uop.src))
        return self.chosen(uop, self.is_zero)

    def chosen(self, uop: UOp, test: Callable[[UOp], UOp]) -> UOp:
        """Applies a test to both sides of a `where` whose condition is a mask."""
        if uop.op is not Ops.WHERE or not self.is_mask(uop.src[0]):
            return UOp.const(False)
        condition, yes, no = uop.src
        if has_score(yes) != has_score(no):
            self.note(uop, yes if has_score(yes) else no, condition.eq(has_score(yes)))
        return condition.where(test(yes), test(no))

    def note(self, masking: UOp, unmasked: UOp, idle: UOp) -> None:
        self.unmasked[masking] = unmasked.cast(masking.dtype)
        self.idle.append(idle)

"""Evaluates what follows from a score in float32 throughout, in as few instructions as it can."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.sweeps import FLOAT, has_score
from uopd.backend.ir.expression import Evaluator, Number


def unrounded(uop: UOp) -> UOp:
    """In float32. Constant factors are gathered, and go into sums whose other term is shared."""
    if uop.op is Ops.CAST and uop.src[0].op is Ops.INDEX and uop.src[0].dtype is FLOAT:
        return uop.src[0]
    if not has_score(uop) or uop.op is Ops.REDUCE or not dtypes.is_float(uop.dtype):
        return uop.cast(FLOAT) if uop.op is not Ops.CONST else UOp.const(float(uop.arg))
    if uop.op is Ops.CAST and dtypes.is_float(uop.src[0].dtype):
        return unrounded(uop.src[0])
    if uop.op is Ops.WHERE:
        return uop.src[0].where(*(unrounded(each).cast(FLOAT) for each in uop.src[1:]))
    if uop.op not in (Ops.ADD, Ops.MUL, Ops.EXP2, Ops.RECIPROCAL):
        return uop.cast(FLOAT)
    first, *rest = map(unrounded, uop.src)
    if uop.op is Ops.MUL and rest[0].op is Ops.CONST:
        return times(first, rest[0].arg)
    return first.alu(uop.op, *rest)


def times(uop: UOp, factor: float) -> UOp:
    if uop.op is Ops.MUL and uop.src[1].op is Ops.CONST:
        return uop.src[0] * (uop.src[1].arg * factor)
    if uop.op is Ops.ADD and not has_score(uop.src[1]):
        return times(uop.src[0], factor) + uop.src[1] * factor
    return uop * factor


class ScoreEvaluator(Evaluator):
    def general(self, uop: UOp) -> Sequence[Number]:
        builder = self.builder
        if uop.dtype is not FLOAT or not has_score(uop):
            return super().general(uop)
        if uop.op is Ops.EXP2:
            return [
                builder.pure("exp2_ftz", FLOAT, each) for each in self.values(uop.src[0], FLOAT)
            ]
        for product, rest in (uop.src, uop.src[::-1]) if uop.op is Ops.ADD else ():
            if product.op is Ops.MUL and has_score(product):
                columns = (self.values(each, FLOAT) for each in (*product.src, rest))
                return [builder.pure("fma", FLOAT, *each) for each in zip(*columns, strict=True)]
        return super().general(uop)

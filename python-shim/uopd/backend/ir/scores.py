"""Evaluates what follows from an attention score in float32, in as few instructions as it can.

That skips roundings, so it is only for a softmax whose scores nothing compares.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes, truncate
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import has_score
from uopd.backend.analysis.factors import is_moderate_constant
from uopd.backend.analysis.numbers import FLOAT, FLOATS, uncast
from uopd.backend.ir.expression import Evaluator, Number

STEEPEST = 16  # a factor up to this leaves float32's rounding of any half well below 1


def unrounded(uop: UOp) -> UOp:
    """Returns the expression in float32 throughout, with its constant factors gathered."""
    if uop.op is Ops.CONST:
        return UOp.const(float(truncate.get(uop.dtype, float)(uop.arg)))
    if uncast(uop).op is Ops.INDEX and uncast(uop).dtype is FLOAT:
        return uncast(uop)
    if uop.op is Ops.MUL and uop.src[1].op is Ops.CONST and uop.dtype in FLOATS:
        return times(uop.src[0], uop.src[1])
    if not has_score(uop) or uop.dtype not in FLOATS:
        return uop.cast(FLOAT)
    if uncast(uop) is not uop:
        return unrounded(uncast(uop))
    if uop.op is Ops.WHERE:
        return uop.src[0].where(*(unrounded(each).cast(FLOAT) for each in uop.src[1:]))
    if uop.op in (Ops.ADD, Ops.MUL, Ops.EXP2, Ops.RECIPROCAL):
        first, *rest = map(unrounded, uop.src)
        return first.alu(uop.op, *rest)
    return uop.cast(FLOAT)


def times(written: UOp, constant: UOp) -> UOp:
    """Multiplies by a constant, and distributes it over a sum where that is safe.

    (score + shared) * c = score * c + shared * c is one multiply-add for each score. That is safe
    only if the shared term is small: it is a half, or a constant within half's range.
    """
    value = unrounded(written)
    if value.op is not Ops.ADD or has_score(value.src[1]) or not is_moderate_constant(constant):
        return gathered(value, constant)
    is_small = uncast(written).dtype is dtypes.half or is_moderate_constant(value.src[1])
    if is_small and abs(constant.arg) <= STEEPEST:
        return gathered(value.src[0], constant) + gathered(value.src[1], constant)
    return value * constant.arg


def gathered(value: UOp, constant: UOp) -> UOp:
    """Multiplies by a constant, as (x * a) * b = x * (a * b) if a * b is of moderate size."""
    if value.op is not Ops.MUL or value.src[1].op is not Ops.CONST:
        return value * constant.arg
    both = value.src[1].arg * constant.arg
    return value.src[0] * both if is_moderate_constant(UOp.const(both)) else value * constant.arg


class ScoreEvaluator(Evaluator):
    def general(self, uop: UOp) -> Sequence[Number]:
        builder = self.builder
        if uop.dtype is not FLOAT or not has_score(uop):
            return super().general(uop)
        if uop.op is Ops.EXP2:
            exponents = self.values(uop.src[0], FLOAT)
            return [builder.pure("exp2_ftz", FLOAT, exponent) for exponent in exponents]
        if uop.op is not Ops.ADD:
            return super().general(uop)
        for product, rest in (uop.src, uop.src[::-1]):
            if product.op is Ops.MUL and has_score(product):
                columns = (self.values(each, FLOAT) for each in (*product.src, rest))
                return [builder.pure("fma", FLOAT, *each) for each in zip(*columns, strict=True)]
        return super().general(uop)

"""Finds from the corners of a box of indices whether a condition holds anywhere in it.

Take the causal mask `key <= row`, and a tile of rows 0 to 63 and keys 64 to 127. The least of `key
- row` is 1, at a corner, so the mask holds nowhere in that tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import linear_form, reads_of
from uopd.backend.analysis.numbers import may_wrap

MOST_COMPARISONS = 4

Box = Mapping[UOp, tuple[UOp, int]]  # along each of some axes, where it starts and its length


def as_index(number: UOp) -> UOp:
    """Returns an integer as an index, without the casts that hide the terms of a sum. A cast or a
    sum that may wrap round stays as it is."""
    if number.op is Ops.CONST:
        return UOp.const(int(number.arg))
    if number.op is Ops.CAST and dtypes.is_int(number.src[0].dtype):
        return number.cast(dtypes.weakint) if may_wrap(number) else as_index(number.src[0])
    if number.op in (Ops.ADD, Ops.MUL) and not (may_wrap(number) or number.overflows(dtypes.int32)):
        return as_index(number.src[0]).alu(number.op, as_index(number.src[1]))
    return number.cast(dtypes.weakint)


def extremes(comparison: UOp, box: Box) -> tuple[UOp, UOp] | None:
    """Returns the least and the most by which a comparison's left side exceeds its right within the
    box, or None if that difference is not linear."""
    left, right = map(as_index, comparison.src)
    least = most = UOp.const(0)
    for part, multiple in linear_form((left - right).simplify()).items():
        if part not in box and not part.ranges.keys().isdisjoint(box):
            return None
        first, length = box.get(part, (part, 1))
        least += first * multiple + min(multiple * (length - 1), 0)
        most += first * multiple + max(multiple * (length - 1), 0)
    return least, most


def may_hold(condition: UOp, box: Box) -> UOp | None:
    """Returns a test that is true for each box in which the condition holds somewhere, and perhaps
    for others. Returns None if the corners cannot tell."""
    comparisons = [
        uop
        for uop in condition.toposort()
        if uop.op is Ops.CMPLT and dtypes.is_int(uop.src[0].dtype) and {*uop.ranges} & {*box}
    ]
    if reads_of(condition) or len(comparisons) > MOST_COMPARISONS:
        return None
    spans = list(filter(None, (extremes(each, box) for each in comparisons)))
    if len(spans) < len(comparisons):
        return None
    found = UOp.const(False)
    for truths in itertools.product((True, False), repeat=len(spans)):
        rest = condition.substitute(dict(zip(comparisons, map(UOp.const, truths), strict=True)))
        if {*rest.simplify().ranges} & {*box}:
            return None
        pairs = zip(truths, spans, strict=True)
        found |= rest.uprod(*(least < 0 if truth else most > -1 for truth, (least, most) in pairs))
    return found.simplify()

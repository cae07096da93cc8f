"""Finds sums that are scatters: each term counts for just the one result that an index names.

The gradient of an embedding is one: out[row] = sum over i of where(index[i] == row, grad[i], 0).
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, reads_of, size
from uopd.backend.analysis.masked_sums import is_nothing
from uopd.backend.analysis.numbers import may_wrap

LEAST_ROWS = 64  # with fewer, trying every term for every result costs little


class Scatter(NamedTuple):
    """A scatter is the sum of `value` over the terms in which `axis` equals the index that is
    `named`."""

    axis: UOp
    named: UOp
    value: UOp
    misses: UOp  # the comparison, as it was written


def scatter_of(reduction: UOp) -> Scatter | None:
    term = reduction.src[0]
    if reduction.arg != (Ops.ADD, 0) or any(uop.op is Ops.REDUCE for uop in term.backward_slice):
        return None
    widened = term.op is Ops.CAST and term.src[0].op in (Ops.MUL, Ops.WHERE)
    narrow_term = term.src[0] if widened else term
    for factor in narrow_term.split_uop(Ops.MUL):
        misses, kept = selection(factor)
        if misses is None or misses.op is not Ops.CMPNE:
            continue
        value = term.substitute({factor: kept.cast(factor.dtype)}, walk=True)
        for axis, index in (misses.src, misses.src[::-1]):
            if axis.op is Ops.CAST and dtypes.is_int(axis.dtype) and not may_wrap(axis):
                axis = axis.src[0]
            counts = axis in reduction.ranges and is_fixed(axis) and size(axis) >= LEAST_ROWS
            if counts and reads_of(index) and axis not in (*index.ranges, *value.ranges):
                return Scatter(axis, index, value, misses)
    return None


def selection(factor: UOp) -> tuple[UOp | None, UOp]:
    """Returns the condition under which a factor is zero, if it has one, and what the factor is
    otherwise."""
    if factor.op is Ops.CAST and factor.src[0].dtype is dtypes.bool:
        return opposite(factor.src[0]), UOp.const(1).cast(factor.dtype)
    if factor.op is Ops.WHERE and is_nothing(factor.src[1]):
        return factor.src[0], factor.src[2]
    if factor.op is Ops.WHERE and is_nothing(factor.src[2]):
        return opposite(factor.src[0]), factor.src[1]
    return None, factor


def opposite(condition: UOp) -> UOp | None:
    """Returns what a condition negates, or None if it is no negation."""
    negates = condition.op is Ops.CMPNE and condition.src[1].arg is True
    return condition.src[0] if negates else None

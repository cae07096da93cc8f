"""Finds sums that are scatters: each term counts for just the one result that an index names."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, reads_of, size
from uopd.backend.analysis.masked_sums import is_nothing

LEAST_ROWS = 64  # with fewer, trying every term for every result costs little


class Scatter(NamedTuple):
    """The sum of `value`, over the terms in which `axis` equals what is `named`."""

    axis: UOp
    named: UOp
    value: UOp
    misses: UOp  # the comparison, as it was written


def scatter_of(reduction: UOp) -> Scatter | None:
    term = reduction.src[0]
    if reduction.arg != (Ops.ADD, 0) or any(u.op is Ops.REDUCE for u in term.backward_slice):
        return None
    widened = term.op is Ops.CAST and term.src[0].op in (Ops.MUL, Ops.WHERE)
    factors = list((term.src[0] if widened else term).split_uop(Ops.MUL))
    for at, factor in enumerate(factors):
        misses, kept = selection(factor)
        if misses is None or misses.op is not Ops.CMPNE:
            continue
        value = functools.reduce(operator.mul, factors[:at] + factors[at + 1 :], kept)
        for axis, index in (misses.src, misses.src[::-1]):
            axis = axis.src[0] if axis.op is Ops.CAST and dtypes.is_int(axis.dtype) else axis
            counts = axis in reduction.ranges and is_fixed(axis) and size(axis) >= LEAST_ROWS
            if counts and reads_of(index) and axis not in (*index.ranges, *value.ranges):
                return Scatter(axis, index, value.cast(term.dtype), misses)
    return None


def selection(factor: UOp) -> tuple[UOp | None, UOp]:
    """When it is zero, and what it is otherwise."""
    if factor.op is Ops.CAST and factor.src[0].dtype is dtypes.bool:
        return opposite(factor.src[0]), UOp.const(1).cast(factor.dtype)
    if factor.op is Ops.WHERE and is_nothing(factor.src[1]):
        return factor.src[0], factor.src[2]
    if factor.op is Ops.WHERE and is_nothing(factor.src[2]):
        return opposite(factor.src[0]), factor.src[1]
    return None, factor


def opposite(condition: UOp) -> UOp | None:
    negates = condition.op is Ops.CMPNE and condition.src[1].arg is True
    return condition.src[0] if negates else None

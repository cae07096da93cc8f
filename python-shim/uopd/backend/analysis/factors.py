"""Takes a product apart into two operands, without changing where it overflows.

(a * b) * c equals (a * c) * b only while neither partial product leaves the range of its dtype. So
factors stay grouped as they were written, unless their ranges show that another grouping is safe.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from uopd.backend.analysis.numbers import FLOAT, FLOAT_REACH, HALF_REACH, reach, unwidened


def product(factors: Iterable[UOp]) -> UOp:
    return functools.reduce(operator.mul, factors)


def factors_of(term: UOp) -> list[UOp]:
    """Lists all of a term's factors, each from before it was widened."""
    term = unwidened(term)
    if term.op is not Ops.MUL:
        return [term]
    return [factor for source in term.src for factor in factors_of(source)]


def depends_on(uop: UOp, axes: Collection[UOp]) -> bool:
    return not uop.ranges.keys().isdisjoint(axes)


def separated(term: UOp, axes: Collection[UOp]) -> tuple[UOp, UOp] | None:
    """Returns two factors of the term, of which only the second depends on the axes. Returns None
    if there are no such factors, or if they could overflow where the term does not."""
    term = unwidened(term)
    if term.op is not Ops.MUL:
        return None
    moving = [each for each in factors_of(term) if depends_on(each, axes)]
    moving_axes = {axis for each in moving for axis in each.ranges}
    for left, right in (term.src, term.src[::-1]):
        is_pure = depends_on(right, axes) and right.ranges.keys() <= moving_axes
        if is_pure and not depends_on(left, axes):
            return left, right

    def groups(uop: UOp) -> list[UOp]:
        is_pure = not depends_on(uop, axes) or all(factor in moving for factor in factors_of(uop))
        return (
            [uop] if is_pure else [each for source in unwidened(uop).src for each in groups(source)]
        )

    first = regrouped([each for each in groups(term) if not depends_on(each, axes)])
    second = regrouped([each for each in groups(term) if depends_on(each, axes)])
    return None if first is None or second is None else (first, second)


def regrouped(factors: list[UOp]) -> UOp | None:
    """Returns the product of the factors, or None if some values of theirs could make it
    overflow."""
    if len(factors) <= 1:
        return next(iter(factors), None)
    if len(factors) == 2 and factors[1].op is Ops.CONST and abs(factors[1].arg) <= 1:
        return product(factors)
    *others, widest = sorted(map(reach, factors))
    is_safe = sum(others) == 0 or sum(others) + widest <= FLOAT_REACH
    return product(each.cast(FLOAT) for each in factors) if is_safe else None


def without(term: UOp, is_unwanted: Callable[[UOp], bool]) -> tuple[UOp | None, list[UOp]]:
    """Returns the term without its unwanted factors, with the rest grouped as before, and a list of
    the factors that were taken out."""
    if is_unwanted(term):
        return None, [term]
    if term.op is not Ops.MUL:
        return term, []
    left, from_left = without(term.src[0], is_unwanted)
    right, from_right = without(term.src[1], is_unwanted)
    kept = [each for each in (left, right) if each is not None]
    return product(kept) if kept else None, from_left + from_right


def is_moderate_constant(uop: UOp) -> bool:
    is_constant = uop.op is Ops.CONST and not uop.is_invalid
    return is_constant and 2.0**-HALF_REACH <= abs(uop.arg) <= 2.0**HALF_REACH


def with_factors_outside(total: UOp, term: UOp) -> UOp | None:
    """Applies sum(x * c) = sum(x) * c to a sum of floats, where c does not change along the sum.
    tinygrad does this itself, but it regroups the other factors from left to right."""
    if not dtypes.is_float(total.dtype) or total.dtype is not term.dtype:
        return None
    inside, outside = without(term, lambda factor: not depends_on(factor, total.src[1:]))
    if inside is None or not outside:
        return None
    return total.replace(src=(inside, *total.src[1:])) * product(outside)


def with_constant_outside(total: UOp, term: UOp) -> UOp | None:
    """Applies sum(x * w * c) = sum(x * w) * c to a float32 sum of narrower terms, where c is a
    constant without which the sum cannot overflow. tinygrad writes (x * c) * w as (x * w) * c, and
    this makes a plain matmul of it."""
    if term.dtype not in (dtypes.half, dtypes.bfloat16) or total.dtype is not FLOAT:
        return None
    rest, last = term.src
    if rest.op is not Ops.MUL or not is_moderate_constant(last):
        return None
    if term.dtype is not dtypes.half and abs(last.arg) < 1:
        return None
    constant = UOp.const(last.arg).cast(term.dtype).cast(FLOAT)
    return total.replace(src=(rest.cast(FLOAT), *total.src[1:])) * constant


def sum_of(term: UPat) -> UPat:
    return UPat(Ops.REDUCE, src=(term,), arg=(Ops.ADD, 0), allow_any_len=True, name="total")


invariant_factors = PatternMatcher(
    [
        (sum_of(UPat(Ops.MUL, name="term")), with_factors_outside),
        (sum_of(UPat(Ops.MUL, name="term").cast()), with_constant_outside),
    ]
)

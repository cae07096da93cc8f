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
    """Lists all of its factors, each from before it was widened."""
    term = unwidened(term)
    return [f for each in term.src for f in factors_of(each)] if term.op is Ops.MUL else [term]


def depends_on(uop: UOp, axes: Collection[UOp]) -> bool:
    return not uop.ranges.keys().isdisjoint(axes)


def separated(term: UOp, axes: Collection[UOp]) -> tuple[UOp, UOp] | None:
    """Gives two factors of the term, of which only the second depends on the axes. None if there
    are no such, or if they could overflow where the term does not."""
    term = unwidened(term)
    if term.op is not Ops.MUL:
        return None
    moving = [each for each in factors_of(term) if depends_on(each, axes)]
    theirs = {axis for each in moving for axis in each.ranges}
    for left, right in (term.src, term.src[::-1]):
        is_pure = depends_on(right, axes) and right.ranges.keys() <= theirs
        if is_pure and not depends_on(left, axes):
            return left, right

    def groups(uop: UOp) -> list[UOp]:
        is_pure = not depends_on(uop, axes) or all(f in moving for f in factors_of(uop))
        return [uop] if is_pure else [each for s in unwidened(uop).src for each in groups(s)]

    first, second = (
        regrouped([each for each in groups(term) if depends_on(each, axes) is side])
        for side in (False, True)
    )
    return None if first is None or second is None else (first, second)


def regrouped(factors: list[UOp]) -> UOp | None:
    """Multiplies them, if no values of theirs can make that overflow."""
    if len(factors) <= 1:
        return next(iter(factors), None)
    if len(factors) == 2 and factors[1].op is Ops.CONST and abs(factors[1].arg) <= 1:
        return product(factors)
    *others, widest = sorted(map(reach, factors))
    is_safe = sum(others) == 0 or sum(others) + widest <= FLOAT_REACH
    return product(each.cast(FLOAT) for each in factors) if is_safe else None


def without(term: UOp, is_unwanted: Callable[[UOp], bool]) -> tuple[UOp | None, list[UOp]]:
    """Gives the term without some of its factors, with the rest grouped as before; and those."""
    if is_unwanted(term):
        return None, [term]
    if term.op is not Ops.MUL:
        return term, []
    (left, first), (right, second) = (without(each, is_unwanted) for each in term.src)
    kept = [each for each in (left, right) if each is not None]
    return product(kept) if kept else None, first + second


def is_moderate_constant(uop: UOp) -> bool:
    is_constant = uop.op is Ops.CONST and not uop.is_invalid
    return is_constant and 2.0**-HALF_REACH <= abs(uop.arg) <= 2.0**HALF_REACH


def with_factors_outside(total: UOp, term: UOp) -> UOp | None:
    """sum(x * c) = sum(x) * c, if c does not change along the sum. tinygrad does this itself, but
    it multiplies the other factors together again from left to right."""
    if not dtypes.is_float(total.dtype) or total.dtype is not term.dtype:
        return None
    inside, outside = without(term, lambda factor: not depends_on(factor, total.src[1:]))
    if inside is None or not outside:
        return None
    return total.replace(src=(inside, *total.src[1:])) * product(outside)


def with_constant_outside(total: UOp, term: UOp) -> UOp | None:
    """The same for a narrow term's last factor, if that is a constant and the sum cannot overflow
    without it. tinygrad writes (x * c) * w as (x * w) * c, and this makes a plain product of it."""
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

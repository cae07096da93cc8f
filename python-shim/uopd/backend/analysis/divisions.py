"""Simplifies a division by a symbolic size, which tinygrad leaves behind when it reshapes one.

With `i` running below `n`, `(a * n + i) // n` is `a` and `(a * n + i) % n` is `i`. Left in, they
cost a real division for each element and hide that neighbouring elements are neighbours.
"""

from __future__ import annotations

from collections import Counter
from math import prod

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

MOST_TERMS = 64

# The coefficient of each product of factors.
Polynomial = Counter[tuple[UOp, ...]]


def expand(value: UOp, known: dict[UOp, Polynomial]) -> Polynomial:
    """Multiplies out the sums and products in a value, and remembers the result in `known`."""
    if value in known:
        return known[value]
    if value.op is Ops.CONST:
        return Counter({(): value.arg})
    total: Polynomial = Counter()
    if value.op in (Ops.ADD, Ops.MUL):
        first, second = (expand(source, known) for source in value.src)
        if value.op is Ops.ADD:
            total.update(first)
            total.update(second)
        else:
            for left, left_coefficient in first.items():
                for right, right_coefficient in second.items():
                    total[left + right] += left_coefficient * right_coefficient
    if not 0 < len(total) <= MOST_TERMS:
        total = Counter({(value,): 1})
    return known.setdefault(value, total)


def divide(division: UOp, dividend: UOp, divisor: UOp) -> UOp | None:
    """Applies (a * n + i) // n = a or (a * n + i) % n = i, where n is at least 1 and i is either
    absent or an axis of length n. Returns None for any other division."""
    if divisor.op is Ops.CONST or divisor.vmin < 1:
        return None
    known: dict[UOp, Polynomial] = {divisor: Counter({(divisor,): 1})}
    if divisor.op is Ops.ADD and divisor.src[1].op is Ops.CONST:
        known[divisor.src[0]] = Counter({(divisor,): 1, (): -divisor.src[1].arg})
    quotient: UOp = UOp.const(0)
    remainder: UOp | None = None
    for factors, coefficient in expand(dividend, known).items():
        if divisor in factors or not coefficient:
            others = list(factors)
            if coefficient:
                others.remove(divisor)
            quotient += prod(others, start=UOp.const(coefficient))
        elif (
            remainder is None
            and coefficient == 1
            and len(factors) == 1
            and factors[0].op is Ops.RANGE
            and factors[0].src[0] is divisor
        ):
            remainder = factors[0]
        else:
            return None
    if division.op is Ops.FLOORDIV:
        return quotient
    return quotient.const_like(0) if remainder is None else remainder


symbolic_divisions = PatternMatcher(
    [
        (
            UPat(
                (Ops.FLOORDIV, Ops.FLOORMOD),
                dtypes.weakint,
                (UPat.var("dividend"), UPat.var("divisor")),
                name="division",
            ),
            divide,
        )
    ]
)

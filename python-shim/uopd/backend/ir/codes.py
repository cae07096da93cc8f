"""Turns the codes of quantised weights into floats, in as few instructions as a GPU allows.

Converting an integer is slow. But a masked word is a subnormal float already, and a GPU multiplies
those at full speed: the word 0x50, which has the code 5 at bit 4, is the float 5 * 2^4 * 2^-149.
All of this is exact.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.numbers import FLOAT, fenced
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.dequantise import SignedByte, Term
from uopd.backend.ir.fields import WORD, Field, Words, ones
from uopd.backend.ir.values import Value

LINEAR_BITS = 24  # below 2^24, a word taken as a float is that number times 2^-SUNK
SUNK = 149
HALF_LINEAR_BITS, HALF_SUNK = 11, 24  # likewise for a half
HALVES = 0x10001  # repeats a mask in both halves of a word
LIFT = 104
TINY = (SUNK - LIFT + 1) << 23  # the bits of 2^-81


class Codes(Words):
    def multiply(self, first: Value, second: Value) -> Value:
        return self.builder.pure("mul", FLOAT, first, second)

    def scaled(self, value: Value, factor: float) -> Value:
        return value if factor == 1 else self.multiply(value, self.builder.constant(FLOAT, factor))

    def add_product(self, total: Value | None, first: Value, second: Value) -> Value:
        if total is None:
            return self.multiply(first, second)
        return self.builder.pure("fma", FLOAT, first, second, total)

    def masked(self, code: Field) -> tuple[Value, int]:
        """Returns the float code * 2^(start - SUNK), and `start`."""
        dropped = 8 if code.start + code.width > LINEAR_BITS else 0
        start = code.start - dropped
        word = self.apply("and", self.shifted(code.word, -dropped), ones(code.width, start))
        value = self.builder.pure("bitcast", FLOAT, word)
        return self.signed(code, value, 2.0 ** (start - SUNK)), start

    def converted(self, code: Field | Value) -> tuple[Value, float]:
        """Returns a normal float and a factor, whose product is the code. It goes by way of a
        half, so that one mask serves both halves of a word."""
        if isinstance(code, Value):
            return code, 1
        builder = self.builder
        which_half, start = divmod(code.start, 16)
        highest = HALF_LINEAR_BITS - code.width  # at which the code may start
        dropped = next(bits for bits in (0, 8, start) if 0 <= start - bits <= highest)
        start -= dropped
        mask = ones(code.width, start) * HALVES
        both = self.apply("and", self.shifted(code.word, -dropped), mask)
        own = builder.cast(self.shifted(both, -16 * which_half), dtypes.uint16)
        value = builder.cast(builder.pure("bitcast", dtypes.half, own), FLOAT)
        return self.signed(code, value, 2.0 ** (start - HALF_SUNK)), 2.0 ** (HALF_SUNK - start)

    def signed(self, code: Field, value: Value, unit: float) -> Value:
        """Takes a signed code's bias off its value, in which a code of 1 is `unit`."""
        if isinstance(code, SignedByte):
            return self.builder.add(value, self.builder.constant(FLOAT, -128 * unit))
        return value

    def coded(self, term: Term) -> tuple[Value, float]:
        """Returns a value and a factor, whose product is the term without its scales."""
        values, factors = zip(*map(self.converted, term.codes), strict=True)
        return functools.reduce(self.multiply, values), term.constant * math.prod(factors)

    def weight(self, terms: list[Term]) -> Value:
        """Dequantises one weight, which is the sum of the terms. The factor from converting a code
        goes to its scale, which many share, unless that could overflow."""
        total = None
        for term in sorted(terms, key=lambda term: bool(term.codes)):
            codes, constant = self.coded(term) if term.codes else (None, term.constant)
            if term.scales:
                scale = functools.reduce(self.multiply, term.scales)
                may_overflow = abs(constant) > 2.0 ** (127 - term.reach)
                if codes and may_overflow and constant != term.constant:
                    codes, constant = self.scaled(codes, constant / term.constant), term.constant
                scale = self.scaled(scale, constant)
            else:
                scale = self.builder.constant(FLOAT, constant)
            if codes is None or (not term.scales and constant == 1):
                total = self.builder.add(total, codes or scale)
            else:
                total = self.add_product(total, codes, scale)
        assert total is not None
        return total

    def grouped(self, weights: Sequence[list[Term]]) -> Sequence[list[Term]]:
        """Returns the weights in the form in which a dot product should take them.

        Integers with no scale are data, and their sum should be as exact as the plain one. So they
        are worked out one by one, and not as codes and an offset.
        """
        if has_scales(weights):
            return weights
        return [[Term(1, (), (self.weight(terms),))] for terms in weights]


def has_scales(weights: Iterable[list[Term]]) -> bool:
    return any(term.scales and term.codes for terms in weights for term in terms)


class DotProducts(Codes):
    """Builds the dot products of rows of weights with one thread's inputs.

    A code stays subnormal, and its input is raised by 2^LIFT to match. That is exact for inputs
    from TINY to 2^24. Larger ones overflow, and `guarded` makes NaNs of smaller ones. So a result
    that is finite is right, and the caller must compute any other again.
    """

    def __init__(self, builder: Builder, inputs: Sequence[Value]) -> None:
        super().__init__(builder)
        self.inputs = inputs

    def of(self, weights: Sequence[list[Term]]) -> Value:
        return self.in_groups(weights) if has_scales(weights) else self.one_by_one(weights)

    def one_by_one(self, weights: Sequence[list[Term]]) -> Value:
        total = None
        for terms, given in zip(weights, self.inputs, strict=True):
            total = self.add_product(total, self.weight(terms), given)
        assert total is not None
        return total

    def in_groups(self, weights: Sequence[list[Term]]) -> Value:
        """Sums the terms that share their scales first, and applies those scales once."""
        groups: dict[tuple[Value, ...], dict[float, Value]] = defaultdict(dict)
        for terms, given in zip(weights, self.inputs, strict=True):
            for term in terms:
                codes, raised, constant = self.factors(term, given)
                parts = groups[term.scales]
                if codes is None:  # then all rows share the part
                    parts[constant] = self.builder.add(parts.get(constant), raised)
                else:
                    parts[constant] = self.add_product(parts.get(constant), codes, raised)
        total = None
        for scales, parts in groups.items():
            terms = [Term(constant, (), (part,)) for constant, part in parts.items()]
            if scales:
                scale = functools.reduce(self.multiply, scales)
                total = self.add_product(total, scale, self.weight(terms))
            else:
                total = self.builder.add(total, self.weight(terms))
        assert total is not None
        return total

    def factors(self, term: Term, given: Value) -> tuple[Value | None, Value, float]:
        """Returns three factors of a term without its scales: its codes if it has any, what
        multiplies those in every row, and a constant."""
        if not term.codes:
            return None, given, term.constant
        code = term.codes[0]
        if len(term.codes) > 1 or isinstance(code, Value):
            codes, constant = self.coded(term)
            return codes, given, constant
        masked, start = self.masked(code)
        return masked, self.scaled(given, 2.0 ** (LIFT - start)), term.constant * 2 ** (SUNK - LIFT)


def guarded(inputs: UOp) -> UOp:
    """Returns NaN for an input so small that its product with a subnormal code would lose bits."""
    value = fenced(inputs)
    doubled = value.bitcast(WORD) << 1  # without its sign
    return (fenced(doubled - 1) < TINY << 1).where(math.nan, value)

"""Turns the codes of quantised weights into floats, in as few instructions as a GPU allows.

Converting an integer is slow. But a masked word is a subnormal float already, and a GPU multiplies
those at full speed: the word 0x50, which has the code 5 at bit 4, is the float 5 * 2^4 * 2^-149.
All of this is exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.dequantise import SignedByte, Term
from uopd.backend.ir.fields import WORD, Field, Words, ones
from uopd.backend.ir.values import Value

LINEAR_BITS = 24  # below 2^24, a word taken as a float is that number times 2^-SUNK
SUNK = 149
RAISED = 126  # a subnormal code is multiplied by 2^RAISED, or its input is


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
        if isinstance(code, SignedByte):
            bias = self.builder.constant(FLOAT, -128 * 2.0 ** (start - SUNK))
            value = self.builder.add(value, bias)
        return value, start

    def converted(self, code: Field | Value) -> tuple[Value, float]:
        """Returns a normal float and a factor, whose product is the code."""
        if isinstance(code, Value):
            return code, 1
        masked, start = self.masked(code)
        return self.scaled(masked, 2.0 ** (RAISED - start)), 2.0 ** (SUNK - RAISED)

    def coded(self, term: Term) -> tuple[Value, float]:
        """Returns a value and a factor, whose product is the term without its scales."""
        values, factors = zip(*map(self.converted, term.codes), strict=True)
        return functools.reduce(self.multiply, values), term.constant * math.prod(factors)

    def weight(self, terms: list[Term]) -> Value:
        """Dequantises one weight, which is the sum of the terms."""
        total = None
        for term in sorted(terms, key=lambda term: bool(term.codes)):
            codes, constant = self.coded(term) if term.codes else (None, term.constant)
            if term.scales:
                scale = self.scaled(functools.reduce(self.multiply, term.scales), constant)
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

    A code stays subnormal, and its input is raised to match. To leave room for that, inputs are
    first divided by a power of two near the largest.
    """

    def __init__(self, builder: Builder, inputs: Sequence[Value]) -> None:
        super().__init__(builder)
        self.inputs = inputs
        bits = (builder.pure("bitcast", WORD, given) for given in inputs)
        exponents = (self.apply("and", each, ones(8, 23)) for each in bits)
        largest = functools.reduce(functools.partial(self.apply, "max"), exponents)
        largest = self.apply("max", largest, 127 << 23)  # the bits of 1.0
        inverse = self.apply("sub", builder.constant(WORD, (254 + RAISED) << 23), largest)
        self.largest = builder.pure("bitcast", FLOAT, largest)
        self.raising = builder.pure("bitcast", FLOAT, inverse)  # 2^RAISED / largest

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
        groups: dict[tuple[Value, ...], list[tuple[Term, Value]]] = {}
        for terms, given in zip(weights, self.inputs, strict=True):
            for term in terms:
                groups.setdefault(term.scales, []).append((term, given))
        total = None
        for scales, members in groups.items():
            part = self.uncoded([(term, given) for term, given in members if not term.codes])
            for term, given in members:
                if term.codes:
                    part = self.add_product(part, *self.factors(term, given))
            assert part is not None
            if scales:
                total = self.add_product(total, functools.reduce(self.multiply, scales), part)
            else:
                total = self.builder.add(total, part)
        assert total is not None
        return self.multiply(self.scaled(total, 2.0 ** (SUNK - RAISED)), self.largest)

    def factors(self, term: Term, given: Value) -> tuple[Value, Value]:
        """Returns the term's codes, and what multiplies those, which all rows have in common."""
        code = term.codes[0]
        if len(term.codes) > 1 or isinstance(code, Value) or abs(term.constant) > 1:
            codes, constant = self.coded(term)
            return codes, self.lowered(given, constant)
        masked, start = self.masked(code)
        return masked, self.multiply(given, self.scaled(self.raising, term.constant / 2**start))

    def uncoded(self, members: list[tuple[Term, Value]]) -> Value | None:
        """Returns the sum of the terms that have no code, which is the same for every row."""
        sums: dict[float, Value] = {}
        for term, given in members:
            sums[term.constant] = self.builder.add(sums.get(term.constant), given)
        parts = (self.lowered(total, constant) for constant, total in sums.items())
        return functools.reduce(self.builder.add, parts, None)

    def lowered(self, given: Value, constant: float) -> Value:
        """Returns given * constant, brought to the scale of the products with subnormal codes."""
        lowering = self.scaled(self.scaled(self.raising, 2.0**-RAISED), 2.0 ** (RAISED - SUNK))
        return self.multiply(given, self.scaled(lowering, constant))

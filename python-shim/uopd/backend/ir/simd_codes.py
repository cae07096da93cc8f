"""Takes quantised weights apart, and multiplies them by their inputs, as suits a CPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.gemv import varies_with_each_step
from uopd.backend.analysis.numbers import FLOAT, HALF_REACH, reach
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import AddingUp, Dequantiser, Term, may_be_negative, times
from uopd.backend.ir.expression import Point
from uopd.backend.ir.fields import Field, Reader
from uopd.backend.ir.values import Value

Weights = Sequence[list[Term]]  # a thread's, in a stretch of one row


class SimdDequantiser(Dequantiser):
    def __init__(
        self, reader: Reader, points: Sequence[Point], value: UOp, add_up: AddingUp | None
    ) -> None:
        super().__init__(reader, points, value, add_up)
        self.wide_scales: set[Value] = set()  # those that may be very large, or very small

    def terms(self, uop: UOp, along: UOp) -> list[list[Term]]:
        """Keeps the factors of a product of scales apart, since one serves many of the others."""
        if varies_with_each_step(uop, along):
            return super().terms(uop, along)
        if reach(uop) > 2 * HALF_REACH:
            self.wide_scales.update(self.values(uop, FLOAT))
        elif uop.op is Ops.MUL and uop.dtype is FLOAT:
            pairs = zip(*(self.terms(each, along) for each in uop.src), strict=True)
            return [[times(first, second)] for (first,), (second,) in pairs]
        return super().terms(uop, along)

    def codes(self, uop: UOp) -> list[list[Term]] | None:
        """Leaves a signed byte whole, since a CPU widens it as it loads it."""
        if uop.dtype is dtypes.int8 and may_be_negative(uop, self.fields(uop)):
            return [[Term(1, (), (value,))] for value in self.values(uop, FLOAT)]
        return super().codes(uop)

    def is_code(self, code: Field | Value) -> bool:
        if isinstance(code, Field) or code in self.offset_codes:
            return True
        source = code.operands[0]
        return code.op == "cast" and isinstance(source, Value) and source.dtype is dtypes.int8

    def may_scale(self, terms: list[Term]) -> bool:
        """Allows only codes, since other weights could overflow if their factors met in another
        order. Scales are applied one at a time, so a wide one must be alone: a sum could vanish
        under it before the next made up for that."""
        among_others = (scale for term in terms if len(term.scales) > 1 for scale in term.scales)
        return self.is_coded(terms) and self.wide_scales.isdisjoint(among_others)


class CpuCodes(Codes):
    """A CPU converts integers quickly, and multiplies subnormals slowly."""

    def converted(self, code: Field | Value) -> tuple[Value, float]:
        if isinstance(code, Value):
            return code, 1
        integer = self.builder.cast(self.number((code,)), dtypes.int32)
        return self.builder.cast(integer, FLOAT), 1

    def one_by_one(
        self, totals: list[Value], rows: Iterable[Weights], inputs: Iterable[list[Value]]
    ) -> list[Value]:
        """Dequantises each weight, and adds its product with each token's input."""
        for *weights, given in zip(*rows, inputs, strict=True):
            pairs = itertools.product(map(self.weight, weights), given)
            totals = [
                self.add_product(total, *pair) for total, pair in zip(totals, pairs, strict=True)
            ]
        return totals

    def in_groups(
        self, totals: list[Value], rows: Iterable[Weights], inputs: Iterable[list[Value]]
    ) -> list[Value]:
        """Sums one token's inputs times their codes, and applies the scales after. Those sums may
        overflow where the plain ones would not, so a result that is not finite is in doubt."""
        given = [value for (value,) in inputs]
        sums = []
        for total, weights in zip(totals, rows, strict=True):
            pairs = zip(self.grouped(weights), given, strict=True)
            sums.append(self.dot(total, ((term, value) for each, value in pairs for term in each)))
        return sums

    def dot(self, total: Value | None, terms: Iterable[tuple[Term, Value]]) -> Value:
        """Adds each term times its input. What the terms have in common is factored out."""
        groups: dict[Value | float, list[tuple[Term, Value]]] = {}
        for term, given in terms:
            if term.scales:
                inner = term._replace(scales=term.scales[1:])
                groups.setdefault(term.scales[0], []).append((inner, given))
            elif term.constant != 1:
                groups.setdefault(term.constant, []).append((term._replace(constant=1), given))
            elif term.codes:
                total = self.add_product(total, self.coded(term)[0], given)
            else:
                total = self.builder.add(total, given)
        for factor, members in groups.items():
            scale = factor if isinstance(factor, Value) else self.builder.constant(FLOAT, factor)
            total = self.add_product(total, scale, self.dot(None, members))
        assert total is not None
        return total

"""Writes program text line by line, for kernels whose order of instructions matters.

Indices stay sums of terms until an access needs them. That shows which accesses are neighbours,
keeps what a loop does not change outside it, and leaves bounds that the verifier can follow.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes

from uopd.backend.text import DTYPES, literal

VECTOR_BYTES = 16
INT32 = (-(2**31), 2**31 - 1)


class UnsupportedError(Exception):
    """The kernel holds something that tiles cannot, and is left to another schedule."""


@dataclass(eq=False, slots=True)
class Value:
    label: int
    dtype: DType
    depth: int  # of the loop that it is made in
    bounds: tuple[int, int] = INT32
    zero_unless: Value | None = None


class Sum(NamedTuple):
    """An int32: a constant plus multiples of values, in the order in which those were made."""

    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()

    @staticmethod
    def of(value: Value) -> Sum:
        return Sum(0, ((value, 1),))

    def plus(self, other: Sum | int, factor: int = 1) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + other * factor, self.terms)
        terms = dict(self.terms)
        for value, multiple in other.terms:
            terms[value] = terms.get(value, 0) + multiple * factor
        kept = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].label)
        return Sum(self.constant + other.constant * factor, tuple(kept))

    def times(self, factor: int) -> Sum:
        return Sum().plus(self, factor)

    def bounds(self) -> tuple[int, int]:
        least = most = self.constant
        for value, multiple in self.terms:
            least += multiple * value.bounds[multiple < 0]
            most += multiple * value.bounds[multiple > 0]
        return least, most

    def within(self, least: int, most: int) -> bool:
        low, high = self.bounds()
        return least <= low and high <= most

    def split(self, unit: int) -> tuple[Sum, Sum]:
        """High and low parts, such that this is high * unit + low."""
        high = tuple((value, n // unit) for value, n in self.terms if n % unit == 0)
        low = tuple(term for term in self.terms if term[1] % unit)
        return Sum(self.constant // unit, high), Sum(self.constant % unit, low)


class Run(NamedTuple):
    """Neighbouring elements that one access can move."""

    start: Sum
    gate: Value
    users: list[list[int]]  # for each lane, the positions in the request that name it


def runs(indices: Sequence[Sum], gates: Sequence[Value], dtype: DType) -> Iterator[Run]:
    families: dict[tuple[Sum, Value], dict[int, list[int]]] = defaultdict(dict)
    for position, (index, gate) in enumerate(zip(indices, gates, strict=True)):
        families[Sum(0, index.terms), gate].setdefault(index.constant, []).append(position)
    for (base, gate), users in families.items():
        widest = math.gcd(VECTOR_BYTES // dtype.itemsize, *(n for _, n in base.terms))
        for start in sorted(users):
            lanes = math.gcd(widest, start)
            while lanes and not all(start + lane in users for lane in range(lanes)):
                lanes //= 2
            if lanes:
                yield Run(base.plus(start), gate, [users.pop(start + i) for i in range(lanes)])


class Builder:
    def __init__(self) -> None:
        self.loops: list[list[str]] = [[]]  # the text of the program, then of each open loop
        self.count = 0
        self.known: dict[tuple[object, ...], Value] = {}
        self.vectors: dict[tuple[Value, ...], Value] = {}  # by their lanes
        self.false, self.true = self.constant(dtypes.bool, 0), self.constant(dtypes.bool, 1)

    def text(self) -> str:
        return "\n".join(self.loops[0])

    def label(self, dtype: DType, depth: int = 0) -> Value:
        self.count += 1
        return Value(self.count - 1, dtype, depth)

    def effect(self, op: str, *operands: object) -> None:
        self.write(len(self.loops) - 1, op, operands)

    def write(self, depth: int, start: str, operands: Iterable[object]) -> None:
        words = (f"%{word.label}" if isinstance(word, Value) else str(word) for word in operands)
        self.loops[depth].append(" ".join(("  " * depth + start, *words)))

    def define(self, depth: int, op: str, dtype: DType, lanes: int, *operands: object) -> Value:
        value = self.label(dtype, depth)
        kind = f"{DTYPES[dtype]}x{lanes}" if lanes > 1 else DTYPES[dtype]
        self.write(depth, f"%{value.label} = {op} {kind}", operands)
        return value

    def pinned(self, op: str, dtype: DType, *operands: object, lanes: int = 1) -> Value:
        """An op that stays where it is written."""
        return self.define(len(self.loops) - 1, op, dtype, lanes, *operands)

    def pure(self, op: str, dtype: DType, *operands: object, lanes: int = 1) -> Value:
        """An op that is written once, outside every loop that it does not depend on."""
        key = (op, dtype, lanes, *operands)
        if key not in self.known:
            depth = max((word.depth for word in operands if isinstance(word, Value)), default=0)
            self.known[key] = self.define(depth, op, dtype, lanes, *operands)
        return self.known[key]

    def constant(self, dtype: DType, number: float) -> Value:
        return self.pure("const", dtype, literal(dtype, number))

    @contextmanager
    def loop(self, count: Sum) -> Iterator[Sum]:
        limit = self.integer(count)
        self.loops.append([])
        counter = self.pinned("range", dtypes.int32, limit)
        counter.bounds = (0, count.bounds()[1] - 1)
        yield Sum.of(counter)
        self.effect("end", counter)
        body = self.loops.pop()
        self.loops[-1] += body

    def bounded(self, least: int, most: int, op: str, *operands: object) -> Sum:
        """A pure op on int32, whose result is known to lie between `least` and `most`."""
        if least == most:
            return Sum(least)
        value = self.pure(op, dtypes.int32, *operands)
        value.bounds = (least, most)
        return Sum.of(value)

    def integer(self, total: Sum) -> Value:
        """Adds up each loop's terms apart, so that sums can share them."""
        parts: dict[int, Value] = {}
        for value, multiple in total.terms:
            if multiple != 1:
                value = self.pure("mul", dtypes.int32, value, self.integer(Sum(multiple)))
            parts[value.depth] = self.add(parts.get(value.depth), value)
        result = None
        for depth in sorted(parts):
            result = self.add(result, parts[depth])
        if result is None or total.constant:
            result = self.add(result, self.constant(dtypes.int32, total.constant))
        return result

    def add(self, total: Value | None, term: Value) -> Value:
        return self.pure("add", term.dtype, total, term) if total else term

    def divide(self, total: Sum, divisor: int) -> tuple[Sum, Sum]:
        """Python's divmod. Low bits that cannot carry bypass it, so neighbours stay neighbours."""
        high, low = total.split(divisor)
        if low.within(0, divisor - 1):
            return high, low
        unit = divisor & -divisor
        while not (parts := total.split(unit))[1].within(0, unit - 1):
            unit //= 2
        (high, low), divisor = parts, divisor // unit
        least, most = high.bounds()
        skipped = least // divisor
        high = high.plus(skipped, -divisor)
        if most // divisor == skipped:
            return Sum(skipped), low.plus(high, unit)
        if not high.within(*INT32):  # it could wrap round, and a quotient would not
            raise UnsupportedError
        operands = self.integer(high), self.integer(Sum(divisor))
        quotient = self.bounded(0, most // divisor - skipped, "div", *operands)
        return quotient.plus(skipped), low.plus(
            self.bounded(0, divisor - 1, "mod", *operands), unit
        )

    def less(self, left: Sum, right: Sum) -> Value:
        difference = left.plus(right, -1)
        if not difference.within(*INT32):
            return self.pure("lt", dtypes.bool, self.integer(left), self.integer(right))
        least, most = difference.bounds()
        if most < 0 or least >= 0:
            return self.true if most < 0 else self.false
        # Rounded so, the lanes of a vector that lies wholly on one side get the same answer.
        high, _ = difference.split(math.gcd(*(n for _, n in difference.terms)))
        limit = self.integer(Sum(-high.constant))
        return self.pure("lt", dtypes.bool, self.integer(Sum(0, high.terms)), limit)

    def all(self, conditions: Iterable[Value]) -> Value:
        result = self.true
        for condition in sorted(set(conditions) - {self.true}, key=lambda c: (c.depth, c.label)):
            if condition is self.false:
                return condition
            first = result is self.true
            result = condition if first else self.pure("and", dtypes.bool, result, condition)
        return result

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        if condition is self.false:
            return no
        if condition is self.true or (
            condition is yes.zero_unless and no is self.constant(yes.dtype, 0)
        ):
            return yes
        return self.pure("where", yes.dtype, condition, yes, no)

    def stack(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        known = self.vectors.get(tuple(lanes))
        return known or self.pure("stack", lanes[0].dtype, *lanes, lanes=len(lanes))

    def stacks(self, values: Sequence[Value], lanes: int) -> list[Value]:
        return [self.stack(values[at : at + lanes]) for at in range(0, len(values), lanes)]

    def lanes(self, vector: Value, count: int) -> list[Value]:
        if count == 1:
            return [vector]
        lanes = [self.pure("lane", vector.dtype, vector, lane) for lane in range(count)]
        self.vectors[tuple(lanes)] = vector
        return lanes

    def load(
        self, memory: Value, dtype: DType, indices: Sequence[Sum], gates: Sequence[Value] = ()
    ) -> list[Value]:
        """Reads in as few accesses as it can. What is gated off reads as zero. Only loads that
        come with gates may be moved or shared, so those are for memory that does not change."""
        loaded: dict[int, Value] = {}
        for start, gate, users in runs(indices, gates or [self.true] * len(indices), dtype):
            zeros = [self.constant(dtype, 0)] * len(users)
            gating = () if gate is self.true else (gate, self.stack(zeros))
            operands = memory, self.integer(Sum(0, start.terms)), *gating, start.constant
            vector = (self.pure if gates else self.pinned)(
                "load", dtype, *operands, lanes=len(users)
            )
            for lane, positions in zip(self.lanes(vector, len(users)), users, strict=True):
                lane.zero_unless = gate
                loaded |= dict.fromkeys(positions, lane)
        return [loaded[position] for position in range(len(indices))]

    def store(
        self,
        memory: Value,
        indices: Sequence[Sum],
        values: Sequence[Value],
        gates: Sequence[Value] = (),
    ) -> None:
        gates = gates or [self.true] * len(indices)
        for start, gate, users in runs(indices, gates, values[0].dtype):
            if gate is not self.false:
                vector = self.stack([values[positions[0]] for positions in users])
                gating = () if gate is self.true else (gate,)
                index = self.integer(Sum(0, start.terms))
                self.effect("store", memory, index, vector, *gating, start.constant)

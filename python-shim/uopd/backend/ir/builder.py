"""Builds a program, an instruction at a time.

Indices stay sums of terms until an access needs them. That shows which accesses are neighbours,
keeps what a loop does not change outside it, and leaves bounds that the verifier can follow.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tinygrad.dtype import AddrSpace, DType, dtypes, truncate
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.ir.values import INT32, Program, Sum, Value, concrete


class Run(NamedTuple):
    """A run is a stretch of neighbouring elements that one access can move."""

    start: Sum
    gate: Value
    users: list[list[int]]  # for each lane, the positions in the request that name it


def runs(indices: Sequence[Sum], gates: Sequence[Value], dtype: DType) -> Iterator[Run]:
    """Joins the indices into aligned vectors: 4i, 4i + 1 and 4i + 2 make runs of two and of one."""
    families: dict[tuple[Sum, Value], dict[int, list[int]]] = defaultdict(dict)
    for position, (index, gate) in enumerate(zip(indices, gates, strict=True)):
        families[Sum(0, index.terms), gate].setdefault(index.constant, []).append(position)
    for (base, gate), users in families.items():
        widest = math.gcd(VECTOR_BYTES // dtype.itemsize, *(multiple for _, multiple in base.terms))
        for start in sorted(users):
            lanes = math.gcd(widest, start)
            while lanes and not all(start + lane in users for lane in range(lanes)):
                lanes //= 2
            if lanes:
                positions = [users.pop(start + lane) for lane in range(lanes)]
                yield Run(base.plus(start), gate, positions)


class Builder:
    def __init__(self, on_cpu: bool = False) -> None:
        self.program = Program()
        self.on_cpu = on_cpu
        self.loops = [self.program.body]  # its instructions, then those of each open loop
        self.labels = itertools.count()
        self.known: dict[tuple[object, ...], Value] = {}
        self.vectors: dict[tuple[Value, ...], Value] = {}  # by their lanes
        self.false, self.true = self.constant(dtypes.bool, 0), self.constant(dtypes.bool, 1)

    def parameter(self, uop: UOp) -> Value:
        """Returns the buffer or scalar for one of tinygrad's PARAMs."""
        parameters = self.program.parameters
        if uop not in parameters:
            dtype = concrete(uop.dtype)
            label = next(self.labels)
            if uop.arg.addrspace is AddrSpace.ALU:
                bounds = int(uop.vmin), int(uop.vmax)
                parameters[uop] = Value("scalar", dtype, 1, bounds, label, 0, bounds=bounds)
            else:
                parameters[uop] = Value("buffer", dtype, 1, (uop.max_numel(),), label, 0)
        return parameters[uop]

    def hoisted(self, op: str, dtype: DType, *operands: object, lanes: int = 1) -> Value:
        """Adds an op outside every loop that it does not depend on."""
        depth = 0
        for operand in operands:
            if type(operand) is Value and operand.depth > depth:
                depth = operand.depth
        self.loops[depth].append(Value(op, dtype, lanes, operands, next(self.labels), depth))
        return self.loops[depth][-1]

    def pure(self, op: str, dtype: DType, *operands: object, lanes: int = 1) -> Value:
        """Adds a hoisted op, unless the same one has been made before."""
        key = (op, dtype, lanes, *operands)
        value = self.known.get(key)
        if value is None:
            value = self.known[key] = self.hoisted(op, dtype, *operands, lanes=lanes)
        return value

    def pinned(self, op: str, dtype: DType, *operands: object, lanes: int = 1) -> Value:
        """Adds an op that stays where it is made."""
        value = Value(op, dtype, lanes, operands, next(self.labels), len(self.loops) - 1)
        self.loops[-1].append(value)
        return value

    def effect(self, op: str, *operands: object) -> None:
        self.pinned(op, dtypes.void, *operands).is_effect = True

    def constant(self, dtype: DType, number: float) -> Value:
        if dtypes.is_float(dtype):
            return self.pure("const", dtype, repr(float(truncate[dtype](float(number)))))
        whole = number if dtype is dtypes.bool else int(number)
        return self.pure("const", dtype, int(truncate[dtype](whole)))

    def open_loop(self, op: str, dtype: DType, *operands: object) -> Value:
        self.loops.append([])
        return self.pinned(op, dtype, *operands)

    def close_loop(self, *operands: object) -> None:
        self.effect("end", *operands)
        body = self.loops.pop()
        self.loops[-1] += body

    @contextmanager
    def loop(self, count: Sum) -> Iterator[Sum]:
        counter = self.open_loop("range", dtypes.int32, self.integer(count))
        counter.bounds = (0, count.bounds()[1] - 1)
        yield Sum.of(counter)
        self.close_loop(counter)

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[Sum]:
        """Opens a loop of at most one round. What depends on the zero that it gives stays
        inside."""
        with self.loop(self.bounded(0, 1, "cast", condition)) as zero:
            yield zero

    def grid(self, axis: int, count: Sum) -> Sum:
        """Returns this block's place among `count` along one of the grid's axes."""
        last = count.bounds()[1] - 1
        return self.bounded(0, last, "block", self.integer(count), axis)

    def bounded(self, least: int, most: int, op: str, *operands: object) -> Sum:
        """Adds a pure op on int32, whose result is known to lie between `least` and `most`."""
        if least == most:
            return Sum(least)
        value = self.pure(op, dtypes.int32, *operands)
        value.bounds = (least, most)
        return Sum.of(value)

    def integer(self, total: Sum) -> Value:
        """Turns a sum into a value. Each loop's terms are added apart, so that sums share them."""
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

    def op(self, name: str) -> Callable[..., Value]:
        """Returns a function that builds the named op, with a result of its operands' dtype."""
        return lambda *operands: self.pure(name, operands[0].dtype, *operands)

    def cast(self, value: Value, dtype: DType) -> Value:
        source = value.operands[0] if value.op == "cast" else None
        was_widened = value.dtype is dtypes.float32 and dtype in (dtypes.half, dtypes.bfloat16)
        if was_widened and isinstance(source, Value) and source.dtype is dtype:
            return source
        if value.op == "exp2" and value.dtype is dtypes.float32 and dtype is dtypes.half:
            value = self.pure("exp2_ftz", value.dtype, *value.operands)  # which is the same in half
        return value if value.dtype is dtype else self.pure("cast", dtype, value)

    def add(self, total: Value | None, term: Value) -> Value:
        return self.pure("add", term.dtype, total, term) if total else term

    def divide(self, total: Sum, divisor: int) -> tuple[Sum, Sum]:
        """Builds divmod. Low bits that cannot carry bypass it, so neighbours stay neighbours."""
        high, low = total.split(divisor)
        if low.within(0, divisor - 1):
            return high, low
        unit = divisor & -divisor  # the largest power of two that divides it
        high, low = total.split(unit)
        while not low.within(0, unit - 1):
            unit //= 2
            high, low = total.split(unit)
        divisor //= unit
        least, most = high.bounds()
        skipped = least // divisor
        high = high.plus(skipped, -divisor)
        if most // divisor == skipped:
            return Sum(skipped), low.plus(high, unit)
        if not high.within(*INT32):  # it could wrap round, and a quotient would not
            raise UnsupportedError("an index needs more than 32 bits")
        operands = self.integer(high), self.integer(Sum(divisor))
        quotient = self.bounded(0, most // divisor - skipped, "div", *operands)
        remainder = self.bounded(0, divisor - 1, "mod", *operands)
        return quotient.plus(skipped), low.plus(remainder, unit)

    def less(self, left: Sum, right: Sum) -> Value:
        difference = left.plus(right, -1)
        if not difference.within(*INT32):
            return self.pure("lt", dtypes.bool, self.integer(left), self.integer(right))
        least, most = difference.bounds()
        if most < 0:
            return self.true
        if least >= 0:
            return self.false
        # Rounded so, the lanes of a vector that lies wholly on one side get the same answer.
        high, _ = difference.split(math.gcd(*(multiple for _, multiple in difference.terms)))
        limit = self.integer(Sum(-high.constant))
        return self.pure("lt", dtypes.bool, self.integer(Sum(0, high.terms)), limit)

    def larger(self, left: Sum, right: Sum) -> Sum:
        """Builds the maximum of two sums that fit in 32 bits."""
        least, most = map(max, left.bounds(), right.bounds())
        return self.bounded(least, most, "max", self.integer(left), self.integer(right))

    def is_finite(self, value: Value) -> Value:
        """Tests a float32."""
        bits, mask = self.pure("bitcast", dtypes.int32, value), self.integer(Sum(INT32[1]))
        size = self.pure("bitcast", value.dtype, self.pure("and", dtypes.int32, bits, mask))
        return self.pure("lt", dtypes.bool, size, self.constant(value.dtype, math.inf))

    def all(self, conditions: Iterable[Value]) -> Value:
        result = self.true
        unknown = set(conditions) - {self.true}
        for condition in sorted(unknown, key=lambda value: (value.depth, value.label)):
            if condition is self.false:
                return condition
            if result is self.true:
                result = condition
            else:
                result = self.pure("and", dtypes.bool, result, condition)
        return result

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        if condition is self.false:
            return no
        if condition is self.true:
            return yes
        if condition is yes.zero_unless and no is self.constant(yes.dtype, 0):
            return yes
        return self.pure("where", yes.dtype, condition, yes, no)

    def either(self, condition: Value, yes: Sum, no: Sum) -> Sum:
        """Does for two sums what `where` does for two values."""
        if condition in (self.true, self.false):
            return yes if condition is self.true else no
        ends_of_yes, ends_of_no = yes.bounds(), no.bounds()
        least = max(min(ends_of_yes[0], ends_of_no[0]), INT32[0])
        most = min(max(ends_of_yes[1], ends_of_no[1]), INT32[1])
        return self.bounded(least, most, "where", condition, self.integer(yes), self.integer(no))

    def shuffle_reduce(
        self, value: Value, combine: Callable[..., Value], apart: int, lanes: int
    ) -> Value:
        """Reduces a value across a wave by shuffles, within each group of `lanes` threads. With
        `apart` 2 and `lanes` 8, threads 0, 2, 4 and 6 get one result, and 1, 3, 5 and 7 another."""
        while apart < lanes:
            value = combine(value, self.pinned("shuffle", value.dtype, value, apart))
            apart *= 2
        return value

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
        add_op = self.pure if gates else self.pinned
        for start, gate, users in runs(indices, gates or [self.true] * len(indices), dtype):
            zeros = [self.constant(dtype, 0)] * len(users)
            gating = () if gate is self.true else (gate, self.stack(zeros))
            operands = memory, self.integer(Sum(0, start.terms)), *gating, start.constant
            vector = add_op("load", dtype, *operands, lanes=len(users))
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

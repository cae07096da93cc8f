"""The one multiply-accumulate, sums += a @ b, on each kind of matrix unit.

An operand is a *factor*: a function from the number of a slice along k to this thread's fragment of
that slice, or of each of its bfloat16 pieces. So a slice is read, or dequantised, only just before
it is multiplied.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.bfloat16s import WHOLE, Pairs, pieces_of
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.layout import Tiling
from uopd.backend.ir.tile import Registers, Tile
from uopd.backend.ir.values import Value

Fragment = TypeVar("Fragment")  # a Tile for waves; for warpgroups a `tile` op or private memory
Factor = Callable[[int], Sequence[Fragment]]
Totals = list[Value]  # a thread's float32 sums


class Accumulator(Registers, Generic[Fragment]):
    """This thread's part of a tile of float32 sums. Its factors have so many `slices`."""

    def __init__(self, builder: Builder, count: int, slices: int, pairs: Pairs) -> None:
        super().__init__(builder, FLOAT, count)
        self.slices, self.pairs = slices, pairs

    def add(self, a: Factor[Fragment], b: Factor[Fragment], gates: Sequence[Value] = ()) -> None:
        """With a gate for each sum, it changes only those whose gates are open."""
        if not gates:
            self.write(self.matmul(a, b, self.read()))
            return
        fresh, sums = self.matmul(a, b), self.read()
        self.write([*map(self.builder.where, gates, map(self.builder.add, sums, fresh), sums)])

    def matmul(
        self, a: Factor[Fragment], b: Factor[Fragment], sums: Totals | None = None
    ) -> Totals:
        """Gives its part of a @ b, added to `sums` if there are any.

        Matrix units round toward zero, so products of pieces are summed afresh for each slice. The
        sum of the small ones is kept finite: where it is not, the main one has the answer."""
        for number in range(self.slices):
            left, right = a(number), b(number)
            *small, main = ((left[of_a], right[of_b]) for of_a, of_b in self.pairs)
            if small:
                fresh = self.multiply([main], list(map(self.finite, self.multiply(small, None))))
                sums = list(map(self.builder.add, sums, fresh)) if sums else fresh
            else:
                sums = self.multiply([main], sums)
        assert sums
        return sums

    def multiply(self, terms: Sequence[tuple[Fragment, Fragment]], sums: Totals | None) -> Totals:
        """Gives the sum of the terms' products, and of `sums` if there are any."""
        raise NotImplementedError

    def finite(self, value: Value) -> Value:
        """`max` passes over a NaN, and negating costs a GPU nothing."""
        larger, negated = self.builder.op("max"), self.builder.op("neg")
        lowest = self.builder.constant(FLOAT, -(2.0**127))
        return negated(larger(negated(larger(value, lowest)), lowest))


class WaveAccumulator(Accumulator[Tile]):
    """For the instructions that one wave executes: mma, wmma, mfma, and plain multiply-adds. A
    fragment has first the elements of one instruction, and then the repeats along m or n."""

    def __init__(self, builder: Builder, tiling: Tiling, pairs: Pairs = WHOLE) -> None:
        count = 1 << len(tiling.sums_layout.registers)
        super().__init__(builder, count, 1 << tiling.repeats.k, pairs)
        self.unit = tiling.unit

    def multiply(self, terms: Sequence[tuple[Tile, Tile]], sums: Totals | None) -> Totals:
        builder, unit = self.builder, self.unit
        op, *layout = ("fma",) if unit.name == "fma" else ("wmma", unit.name)
        of_a, of_b, lanes = (1 << len(unit.layouts[lacking].registers) for lacking in "nmk")
        vectors = builder.stacks(sums or [builder.constant(FLOAT, 0)] * len(self.slots), lanes)
        for a, b in terms:
            pairs = itertools.product(
                builder.stacks(a.values, of_a), builder.stacks(b.values, of_b)
            )
            vectors = [
                builder.pinned(op, FLOAT, *pair, vector, *layout, lanes=lanes)
                for pair, vector in zip(pairs, vectors, strict=True)
            ]
        return [lane for vector in vectors for lane in builder.lanes(vector, lanes)]


class WarpgroupAccumulator(Accumulator[Value]):
    """For `wgmma`, which sums 64 rows of so many `columns`, in slices of some `depth`."""

    def __init__(
        self, builder: Builder, columns: int, depth: int, pairs: Pairs, slices: int = 1
    ) -> None:
        super().__init__(builder, columns // 2, slices, pairs)
        self.depth = depth

    def multiply(self, terms: Sequence[tuple[Value, Value]], sums: Totals | None) -> Totals:
        target = Registers(self.builder, FLOAT, len(self.slots))
        if sums:
            target.write(sums)
        for number, (a, b) in enumerate(terms):
            self.builder.effect("wgmma", target.memory, a, b, self.depth, int(bool(sums or number)))
        return target.read()


def cut(
    builder: Builder, values: Sequence[Value], dtype: DType, count: int, exact: DType = FLOAT
) -> list[list[Value]]:
    """Gives each of `count` pieces of the values, which the dtype `exact` could hold. One piece is
    just a cast to `dtype`."""
    if count == 1:
        return [[builder.cast(value, dtype) for value in values]]
    hole = UOp(Ops.NOOP, exact)
    evaluator = Evaluator(
        builder, [{hole.cast(FLOAT): builder.cast(each, FLOAT)} for each in values]
    )
    return [evaluator.values(piece, dtype) for piece in pieces_of(hole, count)]


def in_registers(builder: Builder, pieces: Sequence[Sequence[Value]]) -> list[Value]:
    """Gives private memory with each piece, as `wgmma` takes its A."""
    held = [Registers(builder, piece[0].dtype, len(piece)) for piece in pieces]
    for registers, piece in zip(held, pieces, strict=True):
        registers.write(piece)
    return [registers.memory for registers in held]

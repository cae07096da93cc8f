"""The one multiply-accumulate, sums += a @ b, on each kind of matrix unit.

An operand is a function that gives this thread's fragment of one slice along k. So a slice is read,
or dequantised, only just before it is multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.bfloat16s import Pair
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.layout import Tiling
from uopd.backend.ir.tile import Element, Registers, Share, Tile, each
from uopd.backend.ir.values import Value

Factor = TypeVar("Factor")
# Given values for the tiling's repeats along k, it has this thread's elements: first those of one
# matrix instruction, and then the repeats along m or n.
WaveFactor = Callable[[Element], Tile]
# Given a slice's first k, and then the number of a piece, it has a `tile` op or private memory.
WarpgroupFactor = Callable[[int], Callable[[int], Value]]

WHOLE: Sequence[Pair] = [(0, 0)]  # the one pair of operands that are not in pieces


class Accumulator(Registers, Generic[Factor]):
    """This thread's part of a tile of float32 sums."""

    def add(self, a: Factor, b: Factor) -> None:
        raise NotImplementedError

    def matmul(self, a: Factor, b: Factor) -> Sequence[Value]:
        """Gives its part of a @ b alone. What it held is lost."""
        raise NotImplementedError


class WaveAccumulator(Accumulator[WaveFactor]):
    """For the instructions that one wave executes: mma, wmma, mfma, and plain multiply-adds."""

    def __init__(self, builder: Builder, tiling: Tiling, share: Share) -> None:
        super().__init__(builder, FLOAT, len(share.elements))
        self.tiling, self.share = tiling, share

    def add(self, a: WaveFactor, b: WaveFactor) -> None:
        self.write(self.added(a, b, self.read()))

    def matmul(self, a: WaveFactor, b: WaveFactor) -> Sequence[Value]:
        return self.added(a, b, [self.builder.constant(FLOAT, 0)] * len(self.slots))

    def added(self, a: WaveFactor, b: WaveFactor, sums: list[Value]) -> list[Value]:
        builder, unit = self.builder, self.tiling.unit
        op, *layout = ("fma",) if unit.name == "fma" else ("wmma", unit.name)
        of_a, of_b, lanes = (1 << len(unit.layouts[lacking].registers) for lacking in "nmk")
        vectors = builder.stacks(sums, lanes)
        for k in each(self.tiling.repeat_bits("k"), {}):
            lefts, rights = builder.stacks(a(k).values, of_a), builder.stacks(b(k).values, of_b)
            vectors = [
                builder.pinned(op, FLOAT, left, right, vector, *layout, lanes=lanes)
                for (left, right), vector in zip(
                    itertools.product(lefts, rights), vectors, strict=True
                )
            ]
        return [lane for vector in vectors for lane in builder.lanes(vector, lanes)]


class WarpgroupAccumulator(Accumulator[WarpgroupFactor]):
    """For `wgmma`, which sums 64 rows of so many `columns`. It takes the `depth` in slices, and
    for each slice the `pairs` of its operands' pieces, smallest first."""

    def __init__(
        self,
        builder: Builder,
        columns: int,
        depth: int,
        slice_depth: int,
        pairs: Sequence[Pair] = WHOLE,
    ) -> None:
        super().__init__(builder, FLOAT, columns // 2)
        self.depth, self.slice_depth, self.pairs = depth, slice_depth, pairs

    def add(self, a: WarpgroupFactor, b: WarpgroupFactor) -> None:
        """Products of pieces are summed afresh, since a large sum would cut the small ones off."""
        if len(self.pairs) == 1:
            self.multiply(a, b, [self], replaces=False)
            return
        fresh = Registers(self.builder, FLOAT, len(self.slots))
        self.multiply(a, b, [fresh] * len(self.pairs), replaces=True)
        self.write(list(map(self.builder.add, self.read(), fresh.read())))

    def matmul(self, a: WarpgroupFactor, b: WarpgroupFactor) -> Sequence[Value]:
        self.multiply(a, b, [self] * len(self.pairs), replaces=True)
        return self.read()

    def multiply(
        self, a: WarpgroupFactor, b: WarpgroupFactor, targets: Sequence[Registers], replaces: bool
    ) -> None:
        """Each pair of pieces has its target."""
        for k in range(0, self.depth, self.slice_depth):
            left, right = a(k), b(k)
            for (of_a, of_b), target in zip(self.pairs, targets, strict=True):
                operands = target.memory, left(of_a), right(of_b), self.slice_depth
                self.builder.effect("wgmma", *operands, int(not replaces))
                replaces = False


class SplitAccumulator(WarpgroupAccumulator):
    """Keeps the products of the small pieces apart from the main one. An infinite weight makes a
    NaN of those, and then the main one alone has the answer."""

    def __init__(
        self, builder: Builder, columns: int, depth: int, slice_depth: int, pairs: Sequence[Pair]
    ) -> None:
        super().__init__(builder, columns, depth, slice_depth, pairs)
        self.small = Registers(builder, FLOAT, len(self.slots))

    def add(self, a: WarpgroupFactor, b: WarpgroupFactor) -> None:
        self.multiply(a, b, [self.small if any(pair) else self for pair in self.pairs], False)

    def read(self) -> list[Value]:
        return list(map(self.joined, super().read(), self.small.read()))

    def joined(self, main: Value, small: Value) -> Value:
        builder = self.builder
        least, most = (builder.constant(FLOAT, end) for end in (-math.inf, math.inf))
        within = (
            builder.pure("lt", dtypes.bool, *pair) for pair in ((least, small), (small, most))
        )
        return builder.where(builder.all(within), builder.add(main, small), main)


class RegisterFactor:
    """Room for a `wgmma`'s A in registers, where float32s go as so many pieces of a dtype."""

    def __init__(self, builder: Builder, dtype: DType, depth: int, pairs: Sequence[Pair]) -> None:
        self.builder = builder
        self.pieces = [Registers(builder, dtype, depth // 2) for _ in {own for own, _ in pairs}]

    def holding(self, values: Sequence[Value]) -> Callable[[int], Value]:
        """Rounds them to the first piece, what that left over to the second, and so on."""
        builder = self.builder
        for registers in self.pieces:
            piece = [builder.cast(value, registers.dtype) for value in values]
            registers.write(piece)
            taken = (builder.cast(value, FLOAT) for value in piece)
            values = list(map(builder.op("sub"), values, taken))
        return lambda piece: self.pieces[piece].memory

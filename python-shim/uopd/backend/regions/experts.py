"""Groups rows by the expert that each chose, so that an expert's weights are read once for many.

A *pair* is a row and one of its choices. Pairs are sorted into *tiles* of a few columns, all of one
expert, and each tile is a matmul. With tiles of 2, and the choices 1, 0, 1, 1:

    tile      0      1      2
    expert    0      1      1
    pairs     1 -    0 2    3 -

Columns do not mix, so what lies in the empty ones does not matter. Each pair's sum has the terms
that it had, and goes back to its place under its own mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import cast

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import Axes, clamped, in_memory_order, is_fixed, points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import Gemv, gemv_of
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Matmul, Operand, exact_dtype
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.ir.values import Program
from uopd.backend.regions.parts import Part, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import matmul_direct, ranking

WIDTHS = 8, 16, 32  # of a tile
MOST_BYTES = 1 << 30  # of the sorted rows, or of their sums


def ways(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[list[Part]]:
    gemv = gemv_of(kernel)
    if gemv is None or not is_routed(gemv):
        return
    for width in WIDTHS:
        tiles = Tiles(gemv, width, scratch)
        if tiles.slots * max(gemv.depth, points(gemv.rows)) * FLOAT.itemsize > MOST_BYTES:
            continue
        if parts := tiles.parts(kernel, chip):
            yield parts


def is_routed(gemv: Gemv) -> bool:
    """Says whether a GEMV is one projection of pairs whose weights differ only by a choice."""
    projection, *others = gemv.projections
    pairs = *gemv.batch, *gemv.tokens
    if others or gemv.statistics or gemv.copies or len(projection.choices) != 1:
        return False
    are_apart = projection.weights.ranges.keys().isdisjoint(pairs)
    return are_apart and points(pairs) > 1 and sum(not is_fixed(axis) for axis in pairs) <= 1


def count(condition: UOp, *axes: UOp) -> UOp:
    return condition.cast(dtypes.int32).reduce(*axes, arg=Ops.ADD)


class Tiles:
    def __init__(self, gemv: Gemv, width: int, scratch: Scratch) -> None:
        self.gemv, self.width, self.scratch = gemv, width, scratch
        (self.projection,) = gemv.projections
        ((self.expert, number),) = self.projection.choices.items()
        self.experts = size(self.expert)
        self.pairs: Axes = tuple(sorted((*gemv.batch, *gemv.tokens), key=is_fixed, reverse=True))
        self.choice = clamped(number, 0, self.experts - 1)
        total = points(self.pairs)
        self.tile = UOp.range(min(total, (total + self.experts * (width - 1)) // width), -10)
        self.slots = size(self.tile) * width
        self.kernels: list[Part] = []

    def stored(self, value: UOp, axes: Axes) -> UOp:
        """Adds a kernel that stores integers, and returns a read of them."""
        place = self.scratch.array(dtypes.int32, axes)
        self.kernels.append(kernel_of(place.store(value.cast(dtypes.int32))))
        return place

    def sort(self) -> tuple[UOp, UOp]:
        """Returns each pair's slot, and each tile's expert: past the last, if it has none."""
        others = tuple(
            UOp.range(a.src[0], -20 - n, AxisType.REDUCE) for n, a in enumerate(self.pairs)
        )
        theirs = self.choice.substitute(dict(zip(self.pairs, others, strict=True)), walk=True)
        own, other = UOp.range(self.experts, -11), UOp.range(self.experts, -12, AxisType.REDUCE)
        is_ahead = theirs.eq(self.choice) & (flat(others) < flat(self.pairs))
        rank = self.stored(count(is_ahead, *others), self.pairs)
        tiles = self.stored((count(theirs.eq(own), *others) + self.width - 1) // self.width, (own,))
        earlier = (other < own).where(tiles.substitute({own: other}), 0)
        first = self.stored(earlier.reduce(other, arg=Ops.ADD), (own,))
        has_ended = (first + tiles).substitute({own: other}) <= self.tile
        expert = self.stored(count(has_ended, other), (self.tile,))
        slot = first.substitute({own: self.choice}, walk=True) * self.width + rank
        return clamped(slot, 0, self.slots - 1), expert

    def parts(self, kernel: Kernel, chip: Chip) -> list[Part]:
        """Returns none if the device has no matmul for a tile."""
        projection, rows, column = self.projection, self.gemv.rows, UOp.range(self.width, -13)
        inputs, weights, k = unwidened(projection.inputs), projection.weights, projection.k
        slot, expert = self.sort()
        sorted_inputs = self.scratch.buffer(inputs.dtype, self.slots * points(k))
        sums = self.scratch.buffer(FLOAT, self.slots * points(rows))
        in_tile, along = self.tile * self.width + column, in_memory_order(rows, kernel.target)

        def input_at(slot: UOp) -> UOp:
            return sorted_inputs.index(flat(k) + slot * points(k))

        def sum_at(slot: UOp) -> UOp:
            return sums.index(flat(along) + slot * points(rows))

        operands = Operand(weights, ()), Operand(input_at(in_tile).cast(FLOAT), ())
        total, dtype = UOp(Ops.NOOP, FLOAT), exact_dtype(operands)
        matmuls, sides = (Matmul(total, operands, k, dtype),), ((self.tile,), rows, (column,))
        whole = Contraction(sum_at(in_tile).store(total), matmuls, dtype, *sides)
        task = matmul_direct.Task(whole, {self.expert: expert}, expert < self.experts)
        for name, work, write in ranking.ranked(matmul_direct.offers(task, chip), chip):
            writing = cast("Callable[[], Program]", write)
            matmul = Planned(name, work, (self.tile, column, *rows, *k), 2, writing)
            result = UOp.const(True).uprod(*projection.mask).where(sum_at(slot), 0)
            unsorting = kernel_of(kernel.stores[0].substitute({projection.reduction: result}))
            return [*self.kernels, kernel_of(input_at(slot).store(inputs)), matmul, unsorting]
        return []

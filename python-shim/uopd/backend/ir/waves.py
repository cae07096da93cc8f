"""A block whose waves each multiply a part of its tile, which a linear layout gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, reads_of
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.layout import OTHER, Bit, Layout, Tiling, log2
from uopd.backend.ir.pipeline import Block, Job
from uopd.backend.ir.tile import ZERO, Element, Share, Tile, elements_over, number
from uopd.backend.ir.values import Sum


class Side(NamedTuple):
    """Where one side of a tile lies in the kernel."""

    axes: Axes  # taken as one
    order: Sequence[Bit]  # lowest first
    start: Sum = ZERO

    def of_tile(self, tile: Sum) -> Side:
        """Gives the same side of the tile with that number."""
        return self._replace(start=tile.times(1 << len(self.order)))

    def numbers(self, elements: Sequence[Element]) -> list[Sum]:
        return [number(self.order, element, self.start) for element in elements]


class Waves(Block):
    """It has one job: a tile of the output, with sides m and n, at a point of the `batch` axes."""

    def __init__(self, batch: Axes, m: Side, n: Side, threads: int) -> None:
        super().__init__()
        builder = self.builder
        column = builder.grid(0, self.tile_count(n.axes, 1 << len(n.order)))
        row = builder.grid(1, self.tile_count(m.axes, 1 << len(m.order)))
        member = builder.grid(2, self.tile_count(batch, 1))
        self.sides = {"m": m.of_tile(row), "n": n.of_tile(column)}
        self.job = Job(self.point(batch, member), {"m": row, "n": column}, builder.true)
        thread = self.thread(column.plus(row).plus(member), threads)
        self.thread_bits = self.unravel(thread, [2] * log2(threads))

    def jobs(self) -> Iterator[Job]:
        yield self.job

    def share(self, layout: Layout) -> Share:
        """Says which elements this thread holds."""
        pairs = zip(layout.threads, self.thread_bits, strict=True)
        return Share(layout.registers, {bit: at for bit, at in pairs if bit})

    def slices(self, tiling: Tiling, axis: str) -> list[Share]:
        """Says which elements of A ("m") or of B ("n") this thread hands to the matrix unit, for
        each slice along k. A unit knows an operand's layout by the axis that it lacks."""
        registers = tiling.unit.layouts[OTHER[axis]].registers + tiling.repeat_bits(axis)
        fixed = self.share(tiling.operand_layout(axis)).fixed
        return [Share(registers, at) for at in elements_over(tiling.repeat_bits("k"), fixed)]

    def results_in(self, tile: Tile) -> Results:
        rows, columns = (self.sides[axis].numbers(tile.share.elements) for axis in "mn")
        return Results([*tile.values], rows, columns, tile.share.exists)

    def locate(self, elements: Sequence[Element], side: Side) -> list[Mapping[UOp, Number]]:
        """Gives the values of the side's axes for each element."""
        numbers = side.numbers(elements)
        points = {each: self.point(side.axes, each) for each in dict.fromkeys(numbers)}
        return [points[each] for each in numbers]

    def load(
        self, value: UOp, mask: Sequence[UOp], share: Share, lines: Side, terms: Side
    ) -> Callable[[DType], Tile]:
        """Issues the loads for a tile of `value`, and gives a function that makes the tile of them.
        That applies the prologue, and so should be called as late as it can be. The tile is zero
        where the mask fails, and past the end of the `terms`."""
        builder, elements = self.builder, share.elements
        places = zip(self.locate(elements, lines), self.locate(elements, terms), strict=True)
        evaluator = Evaluator(builder, [{**self.job.batch, **line, **k} for line, k in places])
        extent = self.extent(terms.axes)
        inside = [builder.less(k, extent) for k in terms.numbers(elements)]
        for read in reads_of(UOp.sink(value, *mask)):
            evaluator.numbers(read)

        def tile_of(dtype: DType) -> Tile:
            gates, zero = evaluator.gates(mask, inside), builder.constant(dtype, 0)
            pairs = zip(gates, evaluator.values(value, dtype), strict=True)
            return Tile(share, [builder.where(*pair, zero) for pair in pairs])

        return tile_of

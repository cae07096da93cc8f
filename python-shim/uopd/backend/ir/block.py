"""A block's place in a kernel's output, and the loads and stores of its tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, reads_of, vector_lanes
from uopd.backend.analysis.matmul import Operand
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import OTHER, Bit, Layout, Tiling, cell_order, loader, log2, swizzled
from uopd.backend.ir.tile import Element, Share, Shared, Tile, number
from uopd.backend.ir.values import Sum, Value

STORED_AT_ONCE = 16


class Side(NamedTuple):
    """Where one side of a tile lies in the kernel."""

    axes: Axes  # taken as one
    order: Sequence[Bit]  # by rising weight
    start: Sum


class Block(Grid):
    """Takes one tile of the output, which has sides m and n, at one point of the `batch` axes."""

    def __init__(
        self, batch: Axes, m: Axes, n: Axes, orders: Mapping[str, Sequence[Bit]], threads: int
    ) -> None:
        super().__init__()
        builder = self.builder
        self.place: dict[str, Sum] = {}  # which tile it is, along each side
        self.sides: dict[str, Side] = {}
        for at, (name, axes) in enumerate((("n", n), ("m", m))):
            length = 1 << len(orders[name])
            self.place[name] = builder.grid(at, self.tile_count(axes, length))
            self.sides[name] = Side(axes, orders[name], self.place[name].times(length))
        member = builder.grid(2, self.tile_count(batch, 1))
        self.batch = self.point(batch, member)
        thread = self.thread(self.place["n"].plus(self.place["m"]).plus(member), threads)
        self.thread_bits = self.unravel(thread, [2] * log2(threads))

    def share(self, layout: Layout) -> Share:
        """This thread's."""
        pairs = zip(layout.threads, self.thread_bits, strict=True)
        return Share(layout.registers, {bit: at for bit, at in pairs if bit})

    def locate(
        self, elements: Sequence[Element], side: Side
    ) -> tuple[list[dict[UOp, Number]], list[Value]]:
        """For each element, the values of the side's axes, and whether it lies within them."""
        flats = [number(side.order, element, side.start) for element in elements]
        found = {flat: self.point(side.axes, flat) for flat in dict.fromkeys(flats)}
        extent = self.extent(side.axes)
        return [found[flat] for flat in flats], [self.builder.less(flat, extent) for flat in flats]

    def load(
        self, value: UOp, mask: Sequence[UOp], share: Share, side: Side, depth: Side
    ) -> Callable[[DType], Tile]:
        """Starts the reads of a tile of `value`. The result does the rest, and so should be called
        as late as it can be. The tile is zero where the mask fails, and past the end of `depth`."""
        builder, elements = self.builder, share.elements
        (lines, _), (depths, inside) = (self.locate(elements, each) for each in (side, depth))
        at = [self.batch | line | k for line, k in zip(lines, depths, strict=True)]
        evaluator = Evaluator(builder, at)
        for read in reads_of(UOp.sink(value, *mask)):
            evaluator.numbers(read)

        def finish(dtype: DType) -> Tile:
            gates, zero = evaluator.gates(mask, inside), builder.constant(dtype, 0)
            pairs = zip(gates, evaluator.values(value, dtype), strict=True)
            return Tile(share, [builder.where(*pair, zero) for pair in pairs])

        return finish

    def store_tiles(self, store: UOp, tiles: Mapping[UOp, Tile]) -> None:
        """Does a kernel's store, in whose value each of `tiles` stands for its key."""
        builder = self.builder
        share, *others = (tile.share for tile in tiles.values())
        assert all(other == share for other in others)
        elements, exists = share.elements, share.exists or builder.true
        for first in range(0, len(elements), STORED_AT_ONCE):
            some = elements[first : first + STORED_AT_ONCE]
            (rows, in_rows), (columns, in_columns) = (
                self.locate(some, self.sides[s]) for s in "mn"
            )
            at = [self.batch | row | column for row, column in zip(rows, columns, strict=True)]
            for key, tile in tiles.items():
                for point, held in zip(at, tile.values[first:], strict=False):
                    point[key] = builder.cast(held, key.dtype)
            inside = zip(in_rows, in_columns, strict=True)
            self.store(store, at, [builder.all((*each, exists)) for each in inside])


class Stage:
    """One operand's way from its buffers, through local memory, to the threads that multiply."""

    def __init__(
        self,
        block: Block,
        tiling: Tiling,
        axis: str,
        operand: Operand,
        side: Side,
        depth: Side,
        room: Shared,
    ) -> None:
        """It lays out the `room` as it likes."""
        self.block, self.operand, self.side, self.depth = block, operand, side, depth
        along, across = (
            (depth, side) if operand.runs_along_k(side.axes, depth.axes) else (side, depth)
        )
        lanes, itemsize = vector_lanes(operand.main, along.axes[0]), room.dtype.itemsize
        bits = cell_order(tiling, axis, itemsize)
        loading = loader(bits, along.order, across.order, lanes, tiling.threads, itemsize)
        self.loaded = block.share(loading)
        self.multiplied = Share(
            tiling.unit.layouts[OTHER[axis]].registers + tiling.repeat_bits(axis),
            block.share(tiling.held(OTHER[axis])).fixed,
        )
        self.copy_size = (tiling.side("m") + tiling.side("n")) * tiling.side("k")
        self.shared = replace(room, cells=swizzled(bits, loading, itemsize))

    def copy(self, number: Sum) -> Shared:
        return self.shared.at(self.shared.start.plus(number, self.copy_size))

    def fetch(self, line: Sum, term: Sum) -> Callable[[Sum], None]:
        """Starts the loads of the tile that lies so far on. The result stores it, in one of two
        copies."""
        dtype, depth = self.shared.dtype, self.depth._replace(start=term)
        side = self.side._replace(start=self.side.start.plus(line))
        finish = self.block.load(
            self.operand.narrowed(dtype), self.operand.mask, self.loaded, side, depth
        )
        return lambda copy: self.copy(copy).write(finish(dtype))

    def read(self, k: Element, copy: Sum) -> Tile:
        """This thread's elements of the slice at `k`."""
        return self.copy(copy).read(self.multiplied._replace(fixed=self.multiplied.fixed | k))

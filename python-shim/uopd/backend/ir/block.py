"""A block's place in a kernel's output, and the loads and stores of its tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, is_fixed, points, reads_of, size
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.layout import Bit, Layout, log2
from uopd.backend.ir.tile import ZERO, Element, Share, Tile, number
from uopd.backend.ir.values import INT32, Sum, Value

STORED_AT_ONCE = 16


class Side(NamedTuple):
    """Where one side of a tile lies in the kernel."""

    axes: Axes  # taken as one
    order: Sequence[Bit]  # by rising weight
    start: Sum


class Block:
    """Takes one tile of the output, which has sides m and n, at one point of the `batch` axes."""

    def __init__(
        self, batch: Axes, m: Axes, n: Axes, orders: Mapping[str, Sequence[Bit]], threads: int
    ) -> None:
        builder = self.builder = Builder()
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

    def extent(self, axes: Axes) -> Sum:
        """How many points the axes have in this run."""
        if not axes:
            return Sum(1)
        builder, most = self.builder, size(axes[-1])
        last = Evaluator(builder, [{}]).sums(axes[-1].src[0])[0]
        if not last.within(0, most):  # it is, and these ops show that to the verifier too
            operands = builder.integer(last), builder.integer(Sum(INT32[1]))
            last = builder.divide(builder.bounded(0, INT32[1], "and", *operands), most + 1)[1]
        return last.times(points(axes[:-1]))

    def tile_count(self, axes: Axes, side: int) -> Sum:
        return self.builder.divide(self.extent(axes).plus(side - 1), side)[0]

    def thread(self, block: Sum, threads: int) -> Sum:
        """The thread's number, plus a zero that compilers take to change with the block. Otherwise
        they work out all of its addresses ahead of the loop over blocks, and spill them."""
        builder = self.builder
        beyond = Sum(block.bounds()[1] + 1)
        zero = builder.pure("div", dtypes.int32, builder.integer(block), builder.integer(beyond))
        own = builder.pure("thread", dtypes.int32, 0, threads)
        return builder.bounded(0, threads - 1, "add", own, zero)

    def unravel(self, flat: Sum, extents: Iterable[int]) -> list[Sum]:
        """Past the end it wraps round, so what lies beyond a ragged edge is safe to load."""
        parts = []
        for extent in extents:
            flat, part = self.builder.divide(flat, extent)
            parts.append(part)
        return parts

    def point(self, axes: Axes, flat: Sum) -> dict[UOp, Number]:
        builder, parts = self.builder, self.unravel(flat, map(size, axes))
        if axes and not is_fixed(axes[-1]):
            inside = builder.less(parts[-1], self.extent(axes[-1:]))
            operands = inside, builder.integer(parts[-1]), builder.integer(ZERO)
            parts[-1] = builder.bounded(0, size(axes[-1]) - 1, "where", *operands)
        return dict(zip(axes, parts, strict=True))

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

    def store(self, store: UOp, tiles: Mapping[UOp, Tile]) -> None:
        """Does a kernel's store, in whose value each of `tiles` stands for its key."""
        builder, (target, value) = self.builder, store.src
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
            evaluator = Evaluator(builder, at)
            values = evaluator.values(value, target.dtype)
            indices, gates = evaluator.address(target, in_rows, in_columns, [exists] * len(some))
            builder.store(builder.parameter(target.src[0]), indices, values, gates)

"""What every tiled program has: a block's place in the output, and the work after the sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.tile_builder import INT32, Builder, Sum, Value
from uopd.backend.tile_contraction import Axes, Contraction, is_symbolic, size
from uopd.backend.tile_expression import Evaluator, Number, Parameters
from uopd.backend.tile_layout import Bit, log2

Element = dict[Bit, Sum]  # the value of each of its bits; one that is missing is 0

# A block is a whole workgroup. Smaller ones would share its barriers, and so gain nothing.
THREADS = 512
ZERO = Sum(0)
FINISHED_AT_ONCE = 16


def each(bits: Sequence[Bit], fixed: Mapping[Bit, Sum]) -> list[Element]:
    """Every element that differs from `fixed` in `bits`, of which the first changes fastest."""
    choices = itertools.product((ZERO, Sum(1)), repeat=len(bits))
    return [{**fixed, **dict(zip(bits[::-1], choice, strict=True))} for choice in choices]


def number(bits: Iterable[Bit], element: Element, start: Sum = ZERO) -> Sum:
    """`start`, plus what the element's `bits` spell, lowest first."""
    for place, bit in enumerate(bits):
        start = start.plus(element.get(bit, 0), 1 << place)
    return start


class Share(NamedTuple):
    """The results that a thread finishes."""

    kept: list[Bit]  # in which its registers differ
    fixed: Element
    exists: Value


class Block:
    """A subclass writes its program into `builder`, all but its `parameters`' declarations.

    `orders` has the bits of each of the tile's sides, by rising weight."""

    def __init__(
        self, contraction: Contraction, orders: dict[str, list[Bit]], threads: int
    ) -> None:
        self.contraction, self.orders = contraction, orders
        self.builder = Builder()
        self.parameters = Parameters(self.builder)
        self.axes = {"m": contraction.m, "n": contraction.n}
        sides = {axis: 1 << len(orders[axis]) for axis in "nm"}
        self.tile = {a: self.block(at, self.axes[a], sides[a]) for at, a in enumerate("nm")}
        self.corner = {axis: self.tile[axis].times(sides[axis]) for axis in "nm"}
        batch = self.block(2, contraction.batch, 1)
        self.batch = self.point(contraction.batch, batch)
        thread = self.thread(self.tile["n"].plus(self.tile["m"]).plus(batch), threads)
        self.thread_bits = self.unravel(thread, [2] * log2(threads))

    def extent(self, axes: Axes) -> Sum:
        """How many points the axes have in this run."""
        if not axes:
            return Sum(1)
        builder, most = self.builder, size(axes[-1:])
        last = Evaluator(self.parameters, [{}]).sums(axes[-1].src[0])[0]
        if not last.within(0, most):  # it is, and these ops show that to the verifier too
            operands = builder.integer(last), builder.integer(Sum(INT32[1]))
            last = builder.divide(builder.bounded(0, INT32[1], "and", *operands), most + 1)[1]
        return last.times(size(axes[:-1]))

    def tile_count(self, axes: Axes, side: int) -> Sum:
        return self.builder.divide(self.extent(axes).plus(side - 1), side)[0]

    def block(self, dimension: int, axes: Axes, side: int) -> Sum:
        count = self.tile_count(axes, side)
        last, extent = count.bounds()[1] - 1, self.builder.integer(count)
        return self.builder.bounded(0, last, "block", extent, dimension)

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
        builder, parts = self.builder, self.unravel(flat, (size([axis]) for axis in axes))
        if axes and is_symbolic(axes[-1]):
            inside = builder.less(parts[-1], self.extent(axes[-1:]))
            operands = inside, builder.integer(parts[-1]), builder.integer(ZERO)
            parts[-1] = builder.bounded(0, size(axes[-1:]) - 1, "where", *operands)
        return dict(zip(axes, parts, strict=True))

    def locate(
        self, elements: Sequence[Element], axis: str, axes: Axes, corner: Sum
    ) -> tuple[list[dict[UOp, Number]], list[Value]]:
        """For each element, the values of the kernel's `axes`, and whether it lies within them."""
        flats = [number(self.orders[axis], element, corner) for element in elements]
        points = {flat: self.point(axes, flat) for flat in dict.fromkeys(flats)}
        extent = self.extent(axes)
        return [points[flat] for flat in flats], [self.builder.less(flat, extent) for flat in flats]

    def finish(self, sums: Mapping[UOp, list[Value]], share: Share) -> None:
        kept, fixed, has_share = share
        target, value = self.contraction.store.src
        elements = each(kept, fixed)
        for first in range(0, len(elements), FINISHED_AT_ONCE):
            some = elements[first : first + FINISHED_AT_ONCE]
            rows, in_rows = self.locate(some, "m", self.axes["m"], self.corner["m"])
            columns, in_columns = self.locate(some, "n", self.axes["n"], self.corner["n"])
            points = [self.batch | row | column for row, column in zip(rows, columns, strict=True)]
            for reduction, totals in sums.items():
                for point, total in zip(points, totals[first:], strict=False):
                    narrow = reduction.dtype is not total.dtype
                    point[reduction] = (
                        self.builder.pure("cast", reduction.dtype, total) if narrow else total
                    )
            evaluator = Evaluator(self.parameters, points)
            values = evaluator.values(value, target.dtype)
            indices, gates = evaluator.address(target, in_rows, in_columns, [has_share] * len(some))
            self.builder.store(self.parameters[target.src[0]], indices, values, gates)

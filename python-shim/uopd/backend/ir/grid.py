"""Maps the numbers of blocks and threads to the points of a kernel's axes.

With axes of sizes 4 and 3, the innermost first, number 6 is the point (2, 1).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, is_fixed, points, size
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Number, Point
from uopd.backend.ir.values import INT32, Sum, Value


class Grid:
    """A grid holds a program that is being built, and makes indices that the verifier can bound."""

    evaluator = Evaluator  # of its stores

    def __init__(self, on_cpu: bool = False) -> None:
        self.builder = Builder(on_cpu)

    def extent(self, axes: Axes) -> Sum:
        """Returns how many points the axes have in this run."""
        if not axes:
            return Sum(1)
        builder = self.builder
        most = size(axes[-1])
        last = Evaluator(builder, [{}]).sums(axes[-1].src[0])[0]
        if not last.within(0, most):  # it is, and these ops show that to the verifier too
            operands = builder.integer(last), builder.integer(Sum(INT32[1]))
            non_negative = builder.bounded(0, INT32[1], "and", *operands)
            _, last = builder.divide(non_negative, most + 1)
        return last.times(points(axes[:-1]))

    def tile_count(self, axes: Axes, side: int) -> Sum:
        return self.builder.divide(self.extent(axes).plus(side - 1), side)[0]

    def thread(self, block: Sum, threads: int) -> Sum:
        """Returns the thread's number, plus a zero that compilers take to change with the block.
        Otherwise they work out all its addresses ahead of the loop over blocks, and spill them."""
        builder = self.builder
        beyond = Sum(block.bounds()[1] + 1)
        zero = builder.pure("div", dtypes.int32, builder.integer(block), builder.integer(beyond))
        own = builder.pure("thread", dtypes.int32, 0, threads)
        return builder.bounded(0, threads - 1, "add", own, zero)

    def at_most(self, number: Sum, most: int) -> Sum:
        """Returns min(number, most)."""
        least, largest = number.bounds()
        if largest <= most:
            return number
        operands = self.builder.integer(Sum(most).plus(number, -1)), self.builder.integer(Sum(0))
        below = self.builder.bounded(0, max(most - least, 0), "max", *operands)
        kept = self.builder.integer(Sum(most)), self.builder.integer(below)
        return self.builder.bounded(min(least, most), most, "sub", *kept)

    def clamped(self, number: Sum, most: int) -> Sum:
        """Returns the number, brought between 0 and `most`."""
        least, largest = number.bounds()
        if least < 0:
            operands = self.builder.integer(number), self.builder.integer(Sum(0))
            number = self.builder.bounded(0, max(largest, 0), "max", *operands)
        return self.at_most(number, most)

    def chosen(self, at: Point, choices: dict[UOp, UOp]) -> dict[UOp, Number]:
        """Extends a point with the axes that choose weights by a number read from memory, such as
        an expert's. That number is clamped, since the matmul's mask rules out any other."""
        evaluator = Evaluator(self.builder, [at])
        named = {
            axis: self.clamped(evaluator.sums(choice)[0], size(axis) - 1)
            for axis, choice in choices.items()
        }
        return {**at, **named}

    def as_one_term(self, number: Sum, most: int) -> Sum:
        """Returns the number as one term, so that addresses have the same form in every round."""
        zero = self.builder.integer(Sum(0))
        value = self.builder.pure("or", dtypes.int32, self.builder.integer(number), zero)
        value.bounds = (0, most)
        return Sum.of(value)

    def store(self, store: UOp, at: Sequence[Point], gates: Sequence[Value]) -> None:
        """Does one of a kernel's stores, at those of the points whose gates are open."""
        evaluator = self.evaluator(self.builder, at)
        target, value = store.src
        values = evaluator.values(value, target.dtype)
        indices, gates = evaluator.address(target, gates)
        self.builder.store(self.builder.parameter(target.src[0]), indices, values, gates)

    def unravel(self, flat: Sum, extents: Iterable[int]) -> list[Sum]:
        """Splits a flat number into one for each extent, the innermost first. Past the end it wraps
        round, so what lies beyond a ragged edge is safe to load."""
        parts = []
        for extent in extents:
            flat, part = self.builder.divide(flat, extent)
            parts.append(part)
        return parts

    def point(self, axes: Axes, flat: Sum) -> dict[UOp, Number]:
        """Returns the point of the axes that has the number `flat`."""
        builder = self.builder
        parts = self.unravel(flat, map(size, axes))
        if axes and not is_fixed(axes[-1]):
            inside = builder.less(parts[-1], self.extent(axes[-1:]))
            operands = inside, builder.integer(parts[-1]), builder.integer(Sum(0))
            parts[-1] = builder.bounded(0, size(axes[-1]) - 1, "where", *operands)
        return dict(zip(axes, parts, strict=True))

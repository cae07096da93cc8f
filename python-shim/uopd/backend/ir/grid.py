"""From the numbers of blocks and threads to the points of a kernel's axes."""

from __future__ import annotations

from collections.abc import Iterable

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, is_fixed, points, size
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.values import INT32, Sum


class Grid:
    """A program that is being built. The verifier can follow the bounds of all that this gives."""

    def __init__(self) -> None:
        self.builder = Builder()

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
            operands = inside, builder.integer(parts[-1]), builder.integer(Sum(0))
            parts[-1] = builder.bounded(0, size(axes[-1]) - 1, "where", *operands)
        return dict(zip(axes, parts, strict=True))

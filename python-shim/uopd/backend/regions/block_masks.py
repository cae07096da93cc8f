"""Makes attention's block mask, which says of each tile of scores whether the masks leave any of it
live, and whether they change any of it.

Under a causal mask, with a row of tiles on each line:

    LIVE | MASKED   void            void
    LIVE            LIVE | MASKED   void
    LIVE            LIVE            LIVE | MASKED
"""

from __future__ import annotations

import functools
import operator

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import Axes, points, reads_of, size
from uopd.backend.analysis.boxes import may_hold
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.masks import Masks
from uopd.backend.ir.block_mask import LIVE, MASKED, BlockMask
from uopd.backend.regions.parts import Scratch, kernel_of


def counter_of(axes: Axes, side: int, number: int) -> UOp:
    """Returns an axis that counts tiles of `side` points along the flattened axes."""
    extent = UOp.const(1).uprod(*(axis.src[0] for axis in axes))
    counter: UOp = UOp.range(((extent + side - 1) // side).simplify(), number)
    return counter


def digits(flat: UOp, axes: Axes) -> dict[UOp, UOp]:
    """Returns the place along each axis of the point whose number is `flat`."""
    found = {}
    for axis in axes[:-1]:
        found[axis] = flat % size(axis)
        flat = flat // size(axis)
    return found | {axes[-1]: flat}


def entry_of(live: UOp, masked: UOp) -> UOp:
    return live.cast(dtypes.int32) * LIVE + masked.cast(dtypes.int32) * MASKED


class BlockMasks:
    """This makes the block mask of an attention pass, for tiles of so many rows and keys."""

    def __init__(
        self, attention: Attention, masks: Masks, rows: int, keys: int, chip: Chip
    ) -> None:
        self.attention, self.rows, self.keys = attention, rows, keys
        self.tile = counter_of((attention.row,), rows, -2)
        self.step = counter_of(attention.keys, keys, -4)
        idle = functools.reduce(operator.and_, masks.idle, UOp.const(True))
        self.tests = masks.void.ne(True), idle.ne(True)  # whether a score is live, and is masked
        self.pays = bool(masks.idle) and chip.pays(points(attention.keys), 2 * keys + 1)
        self.chip = chip

    def computed(self) -> BlockMask | None:
        """Returns a block mask that needs no memory, if the masks follow from indices alone."""
        keys = self.attention.keys
        first, *others = keys
        if not self.pays or (others and size(first) % self.keys):
            return None
        box = {axis: (start, 1) for axis, start in digits(self.step * self.keys, keys).items()}
        box[first] = box[first][0], self.keys
        box[self.attention.row] = self.tile * self.rows, self.rows
        live, masked = (may_hold(test, box) for test in self.tests)
        if live is None or masked is None:
            return None
        return BlockMask(entry_of(live, masked), self.tile, self.step)

    def stored(self, scratch: Scratch, before: list[Kernel]) -> BlockMask | None:
        """Returns a block mask in scratch, and adds the kernels that fill it to `before`. Returns
        None if those would take about as long as they could save."""
        attention, tests = self.attention, UOp.sink(*self.tests)
        scores = points((*attention.batch, attention.row, *attention.keys))
        is_cheap = not reads_of(tests) or self.chip.pays(scores, 2 * points(tests.ranges))
        if not (self.pays and is_cheap):
            return None
        key = UOp.range(self.keys, -5, AxisType.REDUCE)
        flat = (self.step * self.keys + key).minimum(points(attention.keys) - 1)
        at_key = tests.substitute(digits(flat, attention.keys), walk=True).src
        entry = self.stored_any(at_key, key, scratch, before)
        if attention.row in entry.ranges:
            row = UOp.range(self.rows, -3, AxisType.REDUCE)
            last = attention.row.src[0] - 1
            entry = entry.substitute({attention.row: (self.tile * self.rows + row).minimum(last)})
            at_row = tuple((entry & bit).ne(0) for bit in (LIVE, MASKED))
            entry = self.stored_any(at_row, row, scratch, before)
        return BlockMask(entry, self.tile, self.step)

    def stored_any(
        self, tests: tuple[UOp, ...], axis: UOp, scratch: Scratch, before: list[Kernel]
    ) -> UOp:
        """Adds a kernel that stores whether each of the two tests holds anywhere along the axis,
        and returns the read of that entry."""
        bits = (test.cast(dtypes.int32).simplify() for test in tests)
        live, masked = (
            bit.reduce(axis, arg=Ops.MAX) if axis in bit.ranges else bit for bit in bits
        )
        entry = entry_of(live, masked)
        axes = sorted(entry.ranges, key=lambda each: (each is not self.step, each.arg[:-1]))
        place = scratch.array(dtypes.int32, tuple(axes))
        before.append(kernel_of(place.store(entry)))
        return place

"""Takes a product of float32 and half to the matrix units, which multiply halves only.

Each line of the float32 operand is scaled by a power of two that brings its largest element near
half's largest. It then goes in as two lines: its rounding, and what that left over. Together those
have 22 bits, and the sums are in float32 as before.
"""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import in_memory_order, is_fixed, points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Contraction, Operand, contraction_of
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matrices import matrix_of
from uopd.backend.ir.staging import PANEL, STAGED_BYTES
from uopd.backend.ir.unpacking import has_codes
from uopd.backend.regions.matrices import masked, multiplied
from uopd.backend.regions.pieces import Part, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import prompts
from uopd.backend.schedules.product import RUN
from uopd.backend.schedules.tiles import matrix_unit

FLOAT, HALF, BITS = dtypes.float32, dtypes.half, dtypes.uint32
BIAS, MANTISSA = 127, 23  # of float32
HIGHEST = 14  # the exponent to which the largest element is brought
MOST_SUMS = 1 << 28  # that go through scratch


def of(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[Halves]:
    """One, if it is such a product."""
    try:
        contraction = contraction_of(kernel) if matrix_unit(HALF, chip) else None
    except UnsupportedError:
        return
    if contraction and len(contraction.products) == 1:
        operands = contraction.products[0].operands
        for wide, narrow in (operands, operands[::-1]):
            pays = contraction.dtype is FLOAT or has_codes(narrow.value)
            if pays and narrow.narrowed(HALF).dtype is HALF:
                yield Halves(contraction, wide, narrow, scratch)
                return


def power_of_two(biased: UOp) -> UOp:
    return (biased << MANTISSA).bitcast(FLOAT)


class Halves:
    def __init__(
        self, whole: Contraction, wide: Operand, narrow: Operand, scratch: Scratch
    ) -> None:
        self.whole, self.product, self.scratch = whole, whole.products[0], scratch
        self.inputs, self.weights = masked(wide, wide.value.dtype).cast(FLOAT), masked(narrow, HALF)
        self.k = in_memory_order(self.product.k, wide.main)
        moved = self.product.reduction.ranges
        self.lines = in_memory_order((a for a in moved if a in self.inputs.ranges), wide.main)
        self.rows = in_memory_order(moved.keys() - {*self.lines}, narrow.main)
        self.which = UOp.range(2, -1, AxisType.WEAK)
        self.exponent = scratch.array(BITS, self.lines)
        self.halves = scratch.lines(HALF, self.k, (self.which, *self.lines), RUN)

    def before(self, place: UOp) -> list[Part]:
        """Writes the two lines to `place`."""
        largest = (self.inputs.bitcast(BITS) >> MANTISSA & 0xFF).reduce(*self.k, arg=Ops.MAX)
        finding = self.exponent.store(largest.maximum(HIGHEST + 1))
        scaled = self.inputs * power_of_two(2 * BIAS + HIGHEST - self.exponent)
        rest = (self.exponent <= 2 * BIAS).where(scaled - scaled.cast(HALF).cast(FLOAT), 0)
        return [
            kernel_of(finding),
            kernel_of(place.store((self.which < 1).where(scaled, rest).cast(HALF))),
        ]

    def summed(self, first: UOp, second: UOp) -> UOp:
        """An infinite weight makes a NaN of a remainder that is zero."""
        return second.ne(second).where(first, first + second)

    def store_of(self, total: UOp) -> UOp:
        total = (total * power_of_two(self.exponent - HIGHEST)).cast(self.product.reduction.dtype)
        return self.whole.store.substitute({self.product.reduction: total})

    def plainly(self) -> tuple[list[Part], Kernel, Kernel] | None:
        """What comes before a product of halves, that product, and what comes after."""
        axes = (*self.rows, self.which, *self.lines)
        if points(axes) > MOST_SUMS:
            return None
        sums = self.scratch.array(FLOAT, axes)
        product = sums.store(
            multiplied(self.halves, self.weights, self.k, self.product).cast(FLOAT)
        )
        total = self.summed(*(sums.substitute({self.which: UOp.const(i)}) for i in range(2)))
        return self.before(self.halves), kernel_of(product), kernel_of(self.store_of(total))

    def in_stages(self, chip: Chip) -> list[Part] | None:
        rows, lines, k = self.rows, self.lines, self.k
        alone = not self.whole.batch and all(map(is_fixed, (*rows, *k, *lines[:-1])))
        if chip.staging_bytes < STAGED_BYTES or not alone or points(k) % PANEL:
            return None
        plan, cycles = prompts.plan_of(self.weights, points(rows), points(lines), points(k), chip)
        side = (self.which, *lines)
        inputs = matrix_of(Operand(self.halves, ()), side, k, HALF, chip)
        first, second = (UOp(Ops.NOOP, FLOAT, arg=each) for each in range(2))
        task = prompts.Task(self.weights, inputs, rows, lines, k, first, second)
        part, total, after = UOp.range(plan.parts, -2), self.summed(first, second), []
        store = self.store_of(total)
        if plan.parts > 1:
            sums = self.scratch.array(FLOAT, (*rows, *lines, part))
            parts = (sums.substitute({part: UOp.const(i)}) for i in range(plan.parts))
            store, after = sums.store(total), [kernel_of(self.store_of(UOp.usum(*parts)))]
        name, axes = f"prompts_{plan.tokens}x{plan.step}x{plan.parts}", (*lines, *rows, *k)
        writing = Planned(
            name, cycles, axes, 2, lambda: prompts.Writer(task, plan).write(store, part)
        )
        shuffled = prompts.place_of(flat(k)) + flat(side, points(k))
        return [*self.before(inputs.buffer.index(shuffled.simplify())), writing, *after]

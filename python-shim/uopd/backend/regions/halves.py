"""Takes products with float32 operands to the matrix units, which multiply halves only.

Each line of such an operand is scaled by a power of two that brings its largest element near
half's largest. It then goes in as two pieces: its rounding, and what that left over. Together those
have 22 bits or more, and the sums are in float32 as before. With ALLOW_TF32 the rounding will do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.helpers import ALLOW_TF32
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    in_memory_order,
    is_fixed,
    points,
    reads_of,
    size,
    spacing,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Contraction, Operand, Product, contraction_of
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.analysis.sweeps import Sweep
from uopd.backend.analysis.windows import without_overlaps
from uopd.backend.ir.staging import PANEL, STAGED_BYTES, rounded
from uopd.backend.ir.unpacking import has_codes
from uopd.backend.regions.matrices import copied, masked
from uopd.backend.regions.pieces import Part, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import prompts
from uopd.backend.schedules.product import RUN, SHAPES
from uopd.backend.schedules.tiles import matrix_unit

FLOAT, HALF, BITS = dtypes.float32, dtypes.half, dtypes.uint32
BIAS, MANTISSA = 127, 23  # of float32
LEAST_SIDE = min(map(min, SHAPES))  # of a tile
HIGHEST = 14  # the exponent to which the largest element is brought


def power_of_two(biased: UOp) -> UOp:
    return (biased << MANTISSA).bitcast(FLOAT)


def is_finite(value: UOp) -> UOp:
    return value.abs() < math.inf


class Scaled:
    """A float32 value, with a scale for each point of `lines`."""

    def __init__(self, value: UOp, lines: Axes, scratch: Scratch) -> None:
        self.exponent = scratch.array(BITS, lines)
        above = (value.bitcast(BITS) >> MANTISSA) + 1 & 0xFF  # 0 for an infinity or a NaN
        once = without_overlaps(above, tuple(axis for axis in above.ranges if axis not in lines))
        others = (axis for axis in once.ranges if axis not in lines)
        largest = once.reduce(*others, arg=Ops.MAX).maximum(HIGHEST + 2) - 1
        self.finding = kernel_of(self.exponent.store(largest))
        self.whole = value * power_of_two(2 * BIAS + HIGHEST - self.exponent)
        # An infinity would make a NaN of a remainder, its own or the other operand's.
        self.finite = above.ne(0).where(self.whole, 0)
        self.rest = self.finite - self.finite.cast(HALF).cast(FLOAT)
        self.unit = power_of_two(self.exponent - HIGHEST)  # what takes the scale out again

    def piece(self, which: UOp) -> UOp:
        return (which < 1).where(self.whole, self.rest).cast(HALF)


def contraction_for(kernel: Kernel, chip: Chip) -> Contraction | None:
    try:
        return contraction_of(kernel) if matrix_unit(HALF, chip) else None
    except UnsupportedError:
        return None


def lines_of(operand: Operand, k: Axes) -> Axes:
    """Without the axes along which its lines overlap, as a window's do."""

    def within(axis: UOp, other: UOp) -> bool:
        step = spacing(operand.main, other)
        return step <= spacing(operand.main, axis) < step * size(other)

    own = (axis for axis in operand.value.ranges if axis not in k)
    apart = (a for a in own if not any(within(a, b) or within(b, a) for b in k))
    return in_memory_order(apart, operand.main)


class Pieces:
    """A product whose float32 operands are scaled."""

    def __init__(self, product: Product, number: int, scratch: Scratch) -> None:
        self.product, self.number = product, number
        self.factors = [masked(operand, HALF) for operand in product.operands]
        self.scaled = {
            side: Scaled(self.factors[side].cast(FLOAT), lines_of(operand, product.k), scratch)
            for side, operand in enumerate(product.operands)
            if self.factors[side].dtype is not HALF
        }
        self.finding = [each.finding for each in self.scaled.values()]

    def in_depth(self, remainders: list[int]) -> UOp:
        """A sum over those sides' remainders, which meet no infinity, and last the roundings."""
        count, factors = len(remainders), self.factors
        piece = [UOp.range(count + 1, -1 - self.number, AxisType.REDUCE)] * bool(count)
        factors = [(piece[0].eq(count) | is_finite(f)).where(f, 0) if count else f for f in factors]
        for side, each in self.scaled.items():
            value = each.whole
            for at, owner in reversed(list(enumerate(remainders))):
                own = each.rest if owner == side else each.finite
                value = (piece[0] < at + 1).where(own, value)
            factors[side] = value.cast(HALF)
        return self.summed(*factors, *piece)

    def side_by_side(self, side: int, which: UOp) -> UOp:
        """Two sums, of which the second has that side's remainder."""
        narrow, wide = self.scaled[side], self.scaled[1 - side]
        piece = UOp.range(2, -1 - self.number, AxisType.REDUCE)
        rounding = (piece < 1).where(narrow.whole, narrow.finite)
        return self.summed(
            (which < 1).where(rounding, narrow.rest).cast(HALF), wide.piece(piece), piece
        )

    def summed(self, left: UOp, right: UOp, *pieces: UOp) -> UOp:
        return (left.cast(FLOAT) * right.cast(FLOAT)).reduce(*self.product.k, *pieces, arg=Ops.ADD)

    def unscaled(self, total: UOp) -> UOp:
        """In even parts, so that nothing overflows on the way."""
        raised = [each.exponent - HIGHEST for each in self.scaled.values()]
        for part in range(len(raised)):
            total *= power_of_two((UOp.usum(*raised) + part) >> (len(raised) - 1))
        return total.cast(self.product.reduction.dtype)


def joined(first: UOp, second: UOp) -> UOp:
    """A sum and that of the remainders. An infinite operand may give the two opposite signs."""
    return is_finite(second).where(first + second, first)


def in_pieces(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[list[Kernel]]:
    """Each way has kernels that find the scales, and then one whose sums run over pairs of pieces.
    A side that would leave half of a tile empty can fill it with its remainders instead."""
    if (contraction := contraction_for(kernel, chip)) is None or contraction.dtype is not FLOAT:
        return
    products = [Pieces(each, at, scratch) for at, each in enumerate(contraction.products)]
    finding = [each for product in products for each in product.finding]

    def storing(*totals: UOp) -> Kernel:
        sums = {p.product.reduction: p.unscaled(t) for p, t in zip(products, totals, strict=True)}
        return kernel_of(contraction.store.substitute(sums, walk=True))

    yield [*finding, storing(*(p.in_depth([] if ALLOW_TF32 else [*p.scaled]) for p in products))]
    if ALLOW_TF32 or len(products) > 1 or len(finding) < 2:
        return
    for side, lines in enumerate((contraction.m, contraction.n)):
        if 2 * points(lines) <= LEAST_SIDE:
            which, total = UOp.range(2, -2, AxisType.WEAK), products[0].product.reduction
            axes = list(in_memory_order(total.ranges, kernel.target))
            axes.insert(axes.index(lines[-1]) + 1, which)
            sums = scratch.array(FLOAT, tuple(axes))
            both = (sums.substitute({which: UOp.const(i)}) for i in range(2))
            multiplying = kernel_of(sums.store(products[0].side_by_side(side, which)))
            yield [*finding, multiplying, storing(joined(*both))]


def sweep_in_pieces(
    sweep: Sweep, scratch: Scratch, chip: Chip
) -> tuple[Sweep, dict[UOp, Matrix], list[Kernel]]:
    """A matrix for each operand, with a line's pieces side by side; the kernels that make those;
    and a sweep that takes their scales out. A head's keys share a scale. An operand that was half
    before it was widened, as a cache often is, is one piece with no scale."""
    softmax, (score, *others), values = sweep.softmax, sweep.scores, sweep.values
    if not (softmax and matrix_unit(HALF, chip)) or others or values is None:
        raise UnsupportedError("it is not a softmax of one product")
    if sweep.factors or len(sweep.stores) > 1:
        raise UnsupportedError("it has gradients, or weights of any size")
    matrices, before = dict[UOp, Matrix](), list[Kernel]()

    def unit_of(operand: UOp, side: Axes, k: UOp, sharing: Axes) -> UOp:
        along: Axes = (UOp.range(rounded(size(k), PANEL), -1),)
        piece, unit = Operand(operand, ()).narrowed(HALF), UOp.const(1.0)
        if piece.dtype is not HALF:
            lines = in_memory_order(operand.ranges.keys() - {*sharing}, reads_of(operand)[-1])
            scaled, along = Scaled(operand.cast(FLOAT), lines, scratch), (*along, UOp.range(2, -2))
            piece, unit = scaled.piece(along[1]), scaled.unit
            before.append(scaled.finding)
        piece = piece.substitute({k: along[0].minimum(size(k) - 1)}, walk=True)
        place, copying = copied((along[0] < size(k)).where(piece, 0), along, side, scratch)
        matrices[operand] = matrix_of(Operand(place, ()), side, along, HALF, chip)
        before.extend(copying)
        return unit

    units = unit_of(score.rows, (sweep.row,), score.depth, (score.depth,))
    units *= unit_of(score.keys, sweep.keys, score.depth, (*sweep.keys, score.depth))
    total = sweep.reduction * unit_of(values, sweep.keys, sweep.columns[0], sweep.keys)
    scores = softmax.score.substitute({score.node: score.node * units}, walk=True)
    result = sweep.stores[0].substitute({sweep.reduction: total}, walk=True)
    return (
        replace(sweep, stores=(result,), softmax=softmax._replace(score=scores)),
        matrices,
        before,
    )


def in_stages(kernel: Kernel, scratch: Scratch, chip: Chip) -> list[Part] | None:
    """For weights that are half, or are packed and unpack to that."""
    contraction = contraction_for(kernel, chip)
    if contraction and len(contraction.products) == 1:
        operands = contraction.products[0].operands
        for wide, narrow in (operands, operands[::-1]):
            pays = contraction.dtype is FLOAT or has_codes(narrow.value)
            if pays and narrow.narrowed(HALF).dtype is HALF:
                return Prompt(contraction, wide, narrow, scratch).parts(chip)
    return None


class Prompt:
    """Each line of its inputs goes in as two lines."""

    def __init__(
        self, whole: Contraction, wide: Operand, narrow: Operand, scratch: Scratch
    ) -> None:
        self.whole, self.product, self.scratch = whole, whole.products[0], scratch
        inputs, self.weights = masked(wide, wide.value.dtype).cast(FLOAT), masked(narrow, HALF)
        self.k = in_memory_order(self.product.k, wide.main)
        moved = self.product.reduction.ranges
        self.lines = in_memory_order((a for a in moved if a in inputs.ranges), wide.main)
        self.rows = in_memory_order(moved.keys() - {*self.lines}, narrow.main)
        self.which, self.inputs = (
            UOp.range(2, -1, AxisType.WEAK),
            Scaled(inputs, self.lines, scratch),
        )
        self.halves = scratch.lines(HALF, self.k, (self.which, *self.lines), RUN)

    def before(self, place: UOp) -> list[Part]:
        """Writes the two lines to `place`."""
        return [self.inputs.finding, kernel_of(place.store(self.inputs.piece(self.which)))]

    def store_of(self, total: UOp) -> UOp:
        total = (total * self.inputs.unit).cast(self.product.reduction.dtype)
        return self.whole.store.substitute({self.product.reduction: total})

    def parts(self, chip: Chip) -> list[Part] | None:
        rows, lines, k = self.rows, self.lines, self.k
        alone = not self.whole.batch and all(map(is_fixed, (*rows, *k, *lines[:-1])))
        if chip.staging_bytes < STAGED_BYTES or not alone or points(k) % PANEL:
            return None
        plan, cycles = prompts.plan_of(self.weights, points(rows), points(lines), points(k), chip)
        side = (self.which, *lines)
        inputs = matrix_of(Operand(self.halves, ()), side, k, HALF, chip)
        first, second = (UOp(Ops.NOOP, FLOAT, arg=each) for each in range(2))
        task = prompts.Task(self.weights, inputs, rows, lines, k, first, second)
        part, total, after = UOp.range(plan.parts, -2), joined(first, second), []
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

"""Groups rows by the expert that each chose, so that an expert's weights are read once for many.

A *pair* is a row and one of its choices. Pairs are sorted into *groups* of a few columns, all of
one expert, and each group is a matmul. With groups of 2, and the choices 1, 0, 1, 1:

    group     0      1      2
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
from uopd.backend.analysis.bfloat16s import PIECE
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import Gemv, Projection, gemv_of
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Matmul, Operand, exact_dtype
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.analysis.packing import Packing, packing_of
from uopd.backend.ir.values import Program
from uopd.backend.regions.parts import Part, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import matmul_direct, ranking
from uopd.backend.schedules.matmul_common import matrix_unit

WIDTHS = 8, 16, 32  # of a group
MOST_BYTES = 1 << 30  # of the sorted rows, or of their sums


def ways(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[list[Part]]:
    gemv = gemv_of(kernel)
    if gemv is None or not is_routed(gemv) or not chip.has("tiles"):
        return
    for width in WIDTHS:
        groups = Groups(gemv, width, scratch)
        if groups.columns * max(gemv.depth, points(gemv.rows)) * FLOAT.itemsize > MOST_BYTES:
            continue
        along = in_memory_order(gemv.rows, kernel.target)
        found = (
            (each.reduction, groups.add_matmul(each, along, chip)) for each in gemv.projections
        )
        sums = {reduction: read for reduction, read in found if read is not None}
        if len(sums) == len(gemv.projections):
            yield [*groups.parts, kernel_of(kernel.stores[0].substitute(sums))]


def is_routed(gemv: Gemv) -> bool:
    """Says whether a GEMV is of several pairs, whose weights differ only by one choice."""
    pairs, choices = (*gemv.batch, *gemv.tokens), gemv.projections[0].choices
    if gemv.statistics or gemv.copies or len(choices) != 1 or points(pairs) == 1:
        return False
    return sum(not is_fixed(axis) for axis in pairs) <= 1 and all(
        each.choices == choices and each.weights.ranges.keys().isdisjoint(pairs)
        for each in gemv.projections
    )


def count(condition: UOp, *axes: UOp) -> UOp:
    return condition.cast(dtypes.int32).reduce(*axes, arg=Ops.ADD)


class Groups:
    """Collects the `parts` that sort the pairs and multiply the groups. Its new axes have numbers
    from -10 down, which are below those of a kernel's own axes and of a GEMV's choices."""

    def __init__(self, gemv: Gemv, width: int, scratch: Scratch) -> None:
        self.gemv, self.width, self.scratch = gemv, width, scratch
        ((self.expert, number),) = gemv.projections[0].choices.items()
        self.experts = size(self.expert)
        self.pairs: Axes = tuple(sorted((*gemv.batch, *gemv.tokens), key=is_fixed, reverse=True))
        self.choice = clamped(number, 0, self.experts - 1)
        total = points(self.pairs)
        self.group = UOp.range(min(total, (total + self.experts * (width - 1)) // width), -10)
        self.columns = size(self.group) * width
        self.in_group = UOp.range(width, -13)
        self.parts: list[Part] = []
        self.copies: dict[UOp, UOp] = {}  # the buffer of each input's sorted copy
        self.column, self.expert_of_group = self.sort()

    def stored(self, value: UOp, axes: Axes) -> UOp:
        """Adds a kernel that stores integers, and returns a read of them."""
        place = self.scratch.array(dtypes.int32, axes)
        self.parts.append(kernel_of(place.store(value.cast(dtypes.int32))))
        return place

    def sort(self) -> tuple[UOp, UOp]:
        """Returns each pair's column, and each group's expert: past the last, if it has none."""
        others = tuple(
            UOp.range(a.src[0], -20 - n, AxisType.REDUCE) for n, a in enumerate(self.pairs)
        )
        theirs = self.choice.substitute(dict(zip(self.pairs, others, strict=True)), walk=True)
        own, other = UOp.range(self.experts, -11), UOp.range(self.experts, -12, AxisType.REDUCE)
        is_ahead = theirs.eq(self.choice) & (flat(others) < flat(self.pairs))
        rank = self.stored(count(is_ahead, *others), self.pairs)
        groups = self.stored(
            (count(theirs.eq(own), *others) + self.width - 1) // self.width, (own,)
        )
        earlier = (other < own).where(groups.substitute({own: other}), 0)
        first = self.stored(earlier.reduce(other, arg=Ops.ADD), (own,))
        has_ended = (first + groups).substitute({own: other}) <= self.group
        expert = self.stored(count(has_ended, other), (self.group,))
        # As it was given, a choice may need more than 32 bits, which few schedules take.
        choice = clamped(self.stored(self.choice, self.pairs), 0, self.experts - 1)
        start = clamped(first.substitute({own: choice}, walk=True), 0, size(self.group) - 1)
        column = start * self.width + clamped(rank, 0, self.columns - 1)
        return clamped(column, 0, self.columns - 1), expert

    def sorted_inputs(self, projection: Projection, packing: Packing) -> UOp:
        """Returns a group's inputs, in which what a wave loads at once lies side by side.
        Projections of the same ones share their copy."""
        inputs = packing.moved(unwidened(projection.inputs))
        place = flat((*packing.inner, self.in_group, *packing.outer, self.group))
        common = {axis: UOp.range(size(axis), -30 - at) for at, axis in enumerate(packing.k)}
        key = UOp.sink(inputs, place).substitute(common, walk=True).simplify()
        if key not in self.copies:
            self.copies[key] = self.scratch.buffer(inputs.dtype, self.columns * self.gemv.depth)
            own = {self.in_group: self.column % self.width, self.group: self.column // self.width}
            target = self.copies[key].index(place.substitute(own, walk=True))
            self.parts.append(kernel_of(target.store(inputs)))
        return self.copies[key].index(place).cast(FLOAT)

    def add_matmul(self, projection: Projection, along: Axes, chip: Chip) -> UOp | None:
        """Adds a part that stores each pair's sum, with its rows in the order `along`. Returns a
        read of that, or None if the device has no matmul for a group."""
        rows, total = self.gemv.rows, UOp(Ops.NOOP, FLOAT)
        sums = self.scratch.buffer(FLOAT, self.columns * points(rows))
        store = sums.index(flat((*along, self.in_group, self.group))).store(total)
        unit = matrix_unit(PIECE, chip)
        packing = packing_of(projection.weights, projection.k, len(unit.k_lanes) if unit else 0)
        k, inputs = packing.k, self.sorted_inputs(projection, packing)
        operands = Operand(packing.moved(projection.weights), ()), Operand(inputs, ())
        matmul = Matmul(total, operands, k, unwidened(projection.reduction.src[0]).dtype)
        sides = (self.group,), rows, (self.in_group,)
        whole = Contraction(store, (matmul,), exact_dtype(operands), *sides)
        expert = self.expert_of_group
        task = matmul_direct.Task(whole, {self.expert: expert}, expert < self.experts)
        offers = list(matmul_direct.offers(task, chip))
        if not offers:
            return None
        name, work, write = ranking.best(offers, chip)
        axes, writing = (self.group, self.in_group, *rows, *k), cast("Callable[[], Program]", write)
        self.parts.append(Planned(name, work, axes, operations=2, write=writing))
        own = sums.index(flat(along) + self.column * points(rows))
        return UOp.const(True).uprod(*projection.mask).where(own, 0)

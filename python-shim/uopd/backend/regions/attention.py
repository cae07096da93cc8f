"""Keeps attention's scores out of memory, forward and backward.

Each kernel that reads them becomes a sweep, which computes them again. A softmax's maximum, its
sum, and the sum that it weights become one. Where a device has no schedule for sweeps, scores that
would take very much memory are made a strip at a time.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import Axes, points, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Operand
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, read_kernel
from uopd.backend.analysis.matrices import Matrix, matrix_of, plain_matrix
from uopd.backend.analysis.sweeps import FLOAT, Masks, Sweep, sweep_of
from uopd.backend.ir.staging import STAGED_BYTES
from uopd.backend.ir.values import Program
from uopd.backend.ir.visits import LIVE, MASKED, Table
from uopd.backend.regions import strips
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.matrices import copied
from uopd.backend.regions.pieces import (
    Part,
    Piece,
    Planned,
    Scratch,
    calls_of,
    cycles_of,
    kernel_of,
    unless_refused,
    written,
)
from uopd.backend.regions.squares import (
    OWN_AXES,
    Group,
    Inliner,
    Member,
    members_of,
    with_whole_axes,
)
from uopd.backend.schedules import attention, decoding
from uopd.backend.schedules.attention import Plan

LEAST_ROWS = 32

Parts = tuple[tuple[Part, ...], ...]  # those that replace each reader
STORED = "scores are stored"


def plan(flow: Flow, group: Group, chip: Chip) -> tuple[Parts | None, list[UOp]]:
    """And the group's arguments."""
    arguments: list[UOp] = []
    squares, readers = (members_of(flow, numbers, arguments) for numbers in group)
    inside = {*group.squares, *group.readers}
    private = tuple(set() < {*flow.readers(number)} <= inside for number in group.readers)
    return parts_of(squares, readers, private, chip), arguments


def fuse(flow: Flow, group: Group, renderer: Renderer, chip: Chip) -> dict[int, list[UOp]]:
    """What replaces each of the group's calls, or nothing."""
    parts, arguments = plan(flow, group, chip)
    if not (pieces := parts and pieces_of(parts, renderer)):
        return {}
    replacements: dict[int, list[UOp]] = {number: [] for number in group.squares}
    given = dict(enumerate(arguments))
    for number, own in zip(group.readers, pieces, strict=True):
        replacements[number] = calls_of(own, flow.calls[number], given)
    return replacements


@functools.lru_cache(maxsize=64)
def pieces_of(parts: Parts, renderer: Renderer) -> list[list[Piece]] | None:
    write = functools.cache(functools.partial(written, renderer=renderer))
    return unless_refused(lambda: [list(map(write, each)) for each in parts], STORED)


@functools.lru_cache(maxsize=64)
def parts_of(
    squares: tuple[Member, ...], readers: tuple[Member, ...], private: tuple[bool, ...], chip: Chip
) -> Parts | None:
    """`private` says of each reader whether its result is used within the group alone."""
    inliner = unless_refused(lambda: Inliner(squares, readers), STORED)
    if inliner is None:
        return None
    parts = unless_refused(Sweeper(inliner, private, chip).sweeps, STORED) if chip.is_gpu else None
    if strips.is_vast(inliner, chip):
        parts = parts or unless_refused(lambda: strips.of(inliner, chip), STORED)
    elif parts:
        apart = (kernel for ast, _ in squares + readers if (kernel := read_kernel(ast)))
        parts = parts if cycles_of(itertools.chain(*parts), chip) < cycles_of(apart, chip) else None
    return tuple(map(tuple, parts)) if parts else None


class Sweeper:
    def __init__(self, inliner: Inliner, private: tuple[bool, ...], chip: Chip) -> None:
        self.inliner, self.private, self.chip = inliner, private, chip
        self.bodies = list(map(inliner.rejoined, inliner.readers))
        self.scratch = Scratch(self.bodies[0].target.src[0])
        self.copies: dict[UOp, UOp] = {}

    def sweeps(self) -> list[list[Part]]:
        self.stores = [self.inliner.inlined(body.stores[0]) for body in self.bodies]
        sweeps: dict[int, Sweep | None] = {}
        for number in range(len(self.bodies)):
            sweeps |= self.with_softmax(number)
        for number, store in enumerate(self.stores):
            if number not in sweeps:
                sweeps[number] = sweep_of(with_whole_axes(store))
        return [self.parts(sweep) if sweep else [] for _, sweep in sorted(sweeps.items())]

    def with_softmax(self, number: int) -> dict[int, Sweep | None]:
        """One sweep for this reader and two earlier ones, if it is the first to use those."""
        for peak, total in itertools.combinations(
            filter(self.private.__getitem__, range(number)), 2
        ):
            users = {
                n for n in range(len(self.stores)) if self.reads(n, peak) + self.reads(n, total)
            }
            statistics = [self.statistic(number, each) for each in (peak, total)]
            if min(users - {total}, default=None) == number and None not in statistics:
                whole = UOp.sink(self.stores[number], *statistics)
                whole = with_whole_axes(self.inliner.inlined(whole))
                try:
                    sweep = sweep_of(whole.src[0], whole.src[1:])
                except UnsupportedError:
                    continue
                if max(users) == number:
                    sweep = replace(sweep, stores=sweep.stores[:1])
                return {peak: None, total: None, number: sweep}
        return {}

    def reads(self, user: int, maker: int) -> list[UOp]:
        made = self.bodies[maker].target.src[0]
        return [read for read in reads_of(self.stores[user].src[1]) if read.src[0] is made]

    def statistic(self, user: int, maker: int) -> UOp | None:
        """The maker's store, at the user's row and along the user's keys."""
        reads, body = self.reads(user, maker), self.bodies[maker]
        keys, own = self.bodies[user].reductions[0].src[1:], body.reductions[0].src[1:]
        if (
            len(reads) != 1
            or len(keys) != 1
            or body.strides is None
            or [axis.src for axis in own] != [keys[0].src]
        ):
            return None
        value = body.value_at(reads[0].src[1], {}, OWN_AXES // 4)
        renamed = own[0].replace(arg=(OWN_AXES // 4, own[0].arg[-1]))
        return reads[0].store(value.substitute({renamed: keys[0]}, walk=True))

    def parts(self, sweep: Sweep) -> list[Part]:
        staged = self.chip.staging_bytes >= STAGED_BYTES and size(sweep.row) >= LEAST_ROWS
        return self.in_stages(sweep) if staged and sweep.in_halves else self.in_parts(sweep)

    def in_parts(self, sweep: Sweep) -> list[Part]:
        plan, softmax = decoding.plan_of(sweep, self.chip), sweep.softmax
        assert softmax
        if len(sweep.stores) > 1:
            raise UnsupportedError("it has gradients, and is not in halves or has few rows")
        axis, lines = UOp.range(plan.parts, -2), (sweep.row, *sweep.batch)
        shapes = (axis, *lines), (axis, *lines), (*sweep.columns, axis, *lines)
        parts = decoding.Parts(axis, *(self.scratch.array(FLOAT, shape) for shape in shapes))
        peaks, totals, sums = (
            [place.substitute({axis: UOp.const(i)}) for i in range(plan.parts)]
            for place in parts[1:]
        )
        peak = functools.reduce(UOp.maximum, peaks)
        if plan.parts > 1:
            repairs = [((each - peak) * softmax.rate).exp2() for each in peaks]
            totals, sums = (list(map(operator.mul, repairs, each)) for each in (totals, sums))
        found = {
            softmax.peak: peak,
            softmax.total: UOp.usum(*totals),
            sweep.reduction: UOp.usum(*sums),
        }
        combining = kernel_of(sweep.stores[0].substitute(found, walk=True))
        name, cycles = f"decoding_{plan.rows}x{plan.parts}", decoding.cycles(sweep, plan, self.chip)
        return [
            planned(sweep, name, cycles, lambda: decoding.Writer(sweep, plan, parts).write()),
            combining,
        ]

    def in_stages(self, sweep: Sweep) -> list[Part]:
        before: list[Kernel] = []
        shapes: dict[UOp, tuple[Axes, Axes]] = {
            score.rows: ((sweep.row,), (score.depth,)) for score in sweep.scores
        }
        shapes |= {score.keys: (sweep.keys, (score.depth,)) for score in sweep.scores}
        shapes |= {} if sweep.values is None else {sweep.values: (sweep.keys, sweep.columns)}
        matrices = {each: self.matrix(each, *shape, before) for each, shape in shapes.items()}
        plan = attention.plan_of(sweep, matrices)
        masks = Masks(sweep, {body.target.src[0] for body in self.bodies})
        table = self.table(sweep, masks, plan, before)
        cycles = attention.cycles(sweep, plan, self.chip) * (0.6 if table else 1)
        writer = functools.partial(attention.Writer, sweep, matrices, plan, masks, table, self.chip)
        name = f"attention_{plan.rows}x{plan.keys}"
        return [*before, planned(sweep, name, cycles, lambda: writer().write())]

    def matrix(self, operand: UOp, side: Axes, k: Axes, before: list[Kernel]) -> Matrix:
        """With lines along k. Matrices that are the same compare as equal."""
        depth = UOp.range(size(k[0]), -1, AxisType.REDUCE)
        operand = operand.substitute({k[0]: depth})
        shape = side, (depth,), operand.dtype, self.chip
        found = plain_matrix(Operand(operand, ()), *shape)
        if not (found and found.strides[1] == 1):
            if operand not in self.copies:
                self.copies[operand], kernels = copied(operand, (depth,), side, self.scratch)
                before += kernels
            found = matrix_of(Operand(self.copies[operand], ()), *shape)
        return found._replace(start=tuple(sorted(found.start, key=lambda term: term.key)))

    def table(self, sweep: Sweep, masks: Masks, plan: Plan, before: list[Kernel]) -> Table | None:
        """None if it would take about as long to make as it could save."""
        if not masks.idle:
            return None
        tests = UOp.sink(masks.void.ne(True), functools.reduce(operator.and_, masks.idle).ne(True))
        scores = points((*sweep.batch, sweep.row, *sweep.keys))
        if points(sweep.keys) <= 2 * plan.keys or (
            reads_of(tests) and 2 * points(tests.ranges) > scores
        ):
            return None
        sides = (sweep.row,), sweep.keys
        (tile, in_tile, rows), (step, in_step, keys) = map(
            tiled, sides, (plan.rows, plan.keys), (-2, -4)
        )
        entry = UOp.const(0).cast(dtypes.int32)
        for test, bit in zip(
            tests.substitute(rows | keys, walk=True).src, (LIVE, MASKED), strict=True
        ):
            bits = test.cast(dtypes.int32).simplify()
            own = [axis for axis in (in_tile, in_step) if axis in bits.ranges]
            entry += (bits.reduce(*own, arg=Ops.MAX) if own else bits) * bit
        axes = sorted(entry.ranges, key=lambda axis: (axis is not step, axis.arg[:-1]))
        place = self.scratch.array(dtypes.int32, tuple(axes))
        before.append(kernel_of(place.store(entry)))
        return Table(place, tile, step)


def tiled(axes: Axes, side: int, number: int) -> tuple[UOp, UOp, dict[UOp, UOp]]:
    """An axis for the tile, one within it, and the old axes in terms of those."""
    extent = UOp.const(1).uprod(*(axis.src[0] for axis in axes))
    outer = UOp.range(((extent + side - 1) // side).simplify(), number)
    inner = UOp.range(side, number - 1, AxisType.REDUCE)
    flat, moves = outer * side + inner, {}
    flat = flat.minimum(points(axes) - 1) if points(axes) % side else flat
    for axis in axes:
        moves[axis], flat = flat % size(axis), flat // size(axis)
    return outer, inner, moves


def planned(sweep: Sweep, schedule: str, cycles: float, write: Callable[[], Program]) -> Planned:
    depth = points(sweep.columns) + sum(size(score.depth) for score in sweep.scores)
    return Planned(schedule, cycles, (*sweep.batch[::-1], sweep.row, *sweep.keys), 2 * depth, write)

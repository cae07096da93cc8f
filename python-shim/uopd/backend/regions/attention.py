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

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, UOp

from uopd.backend.analysis.axes import Axes, points, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Operand
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, read_kernel
from uopd.backend.analysis.matrices import Matrix, matrix_of, plain_matrix
from uopd.backend.analysis.sweeps import FLOAT, Masks, Sweep, sweep_of
from uopd.backend.ir.staging import STAGED_BYTES
from uopd.backend.ir.values import Program
from uopd.backend.regions import gradients, strips
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.mask_tables import Tables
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
from uopd.backend.schedules import attention, decoding, gang_sweeps, tiled_sweeps

LEAST_ROWS = 32
LIVE_SHARE = 0.6  # of the tiles, as a guess, where some can be skipped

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
    parts = unless_refused(Sweeper(inliner, private, chip).sweeps, STORED)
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
        kernels: dict[int, list[Part]] = {number: [] for number in sweeps}
        for first, later in itertools.combinations(sorted(sweeps), 2):
            forward, sweep = sweeps[first], sweeps[later]
            if (
                forward
                and sweep
                and (found := gradients.from_results(sweep, forward, self.scratch))
            ):
                sweeps[first], sweeps[later], kernels[later] = found[0], None, [found[1]]
        return [self.parts(sweep) if sweep else kernels[n] for n, sweep in sorted(sweeps.items())]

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
        if not self.chip.is_gpu:
            return self.in_gangs(sweep)
        if not sweep.in_halves or size(sweep.row) < LEAST_ROWS:
            return self.in_parts(sweep)
        made = {body.target.src[0] for body in self.bodies}
        sweep, before = gradients.with_keys_prepared(sweep, self.scratch, made)
        masks = Masks(sweep, made | {each.target.src[0] for each in before})
        staged = self.chip.staging_bytes >= STAGED_BYTES
        last = (self.in_stages if staged else self.in_tiles)(sweep, masks, before)
        return [*before, last]

    def in_gangs(self, sweep: Sweep) -> list[Part]:
        plan = gang_sweeps.plan_of(sweep, self.chip)
        masks = Masks(sweep, {body.target.src[0] for body in self.bodies})
        table = Tables(sweep, masks, plan.rows, gang_sweeps.KEYS).computed()
        cycles = gang_sweeps.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        name = f"attention_{plan.rows}x{gang_sweeps.KEYS}"
        return [
            planned(sweep, name, cycles, lambda: gang_sweeps.Writer(sweep, plan, table).write())
        ]

    def in_tiles(self, sweep: Sweep, masks: Masks, before: list[Kernel]) -> Part:
        plan = tiled_sweeps.plan_of(sweep, self.chip)
        tables = Tables(sweep, masks, plan.rows, tiled_sweeps.KEYS)
        table = tables.computed() or tables.stored(self.scratch, before)
        cycles = tiled_sweeps.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(tiled_sweeps.Writer, sweep, plan, masks, table)
        name = f"attention_{plan.rows}x{tiled_sweeps.KEYS}"
        return planned(sweep, name, cycles, lambda: writer().write())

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

    def in_stages(self, sweep: Sweep, masks: Masks, before: list[Kernel]) -> Part:
        shapes: dict[UOp, tuple[Axes, Axes]] = {
            score.rows: ((sweep.row,), (score.depth,)) for score in sweep.scores
        }
        shapes |= {score.keys: (sweep.keys, (score.depth,)) for score in sweep.scores}
        shapes |= {} if sweep.values is None else {sweep.values: (sweep.keys, sweep.columns)}
        matrices = {each: self.matrix(each, *shape, before) for each, shape in shapes.items()}
        plan = attention.plan_of(sweep, matrices)
        tables = Tables(sweep, masks, plan.rows, plan.keys)
        table = tables.computed() or tables.stored(self.scratch, before)
        cycles = attention.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(attention.Writer, sweep, matrices, plan, masks, table, self.chip)
        return planned(
            sweep, f"attention_{plan.rows}x{plan.keys}", cycles, lambda: writer().write()
        )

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


def planned(sweep: Sweep, schedule: str, cycles: float, write: Callable[[], Program]) -> Planned:
    depth = points(sweep.columns) + sum(size(score.depth) for score in sweep.scores)
    return Planned(schedule, cycles, (*sweep.batch[::-1], sweep.row, *sweep.keys), 2 * depth, write)

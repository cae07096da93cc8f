"""Schedules attention on Hopper, where TMA feeds `wgmma`.

A warpgroup takes 64 rows, and its weights stay in registers between the two matmuls. Blocks are
persistent. Operands in float32 come as bfloat16 pieces side by side in one matrix, and the weights
are cut likewise. If a head has few rows, a block takes several heads at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import is_fixed, points, size
from uopd.backend.analysis.bfloat16s import WHOLE, Pairs, counts_in
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.attention_rows import Layout, Places
from uopd.backend.ir.expression import Point
from uopd.backend.ir.mma import Factor, WarpgroupAccumulator, cut, in_registers
from uopd.backend.ir.operand import HeadsLoader, Slicing, TmaLoader
from uopd.backend.ir.pipeline import Job
from uopd.backend.ir.tile import ZERO
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.warpgroups import (
    LINES,
    MOST_COLUMNS,
    PANEL,
    STAGED_BYTES,
    WARPGROUPS,
    Warpgroups,
)
from uopd.backend.schedules import ranking
from uopd.backend.schedules.attention import AttentionBlock
from uopd.backend.schedules.cost import Phase, Work

MOST_HELD = 100  # of a thread's 128 registers, for sums and scores
MOST_STAGES, MOST_SLOTS, WIDEST = 4, 8, 256
ROOM = STAGED_BYTES - 1024  # following a block mask takes a little local memory
FOR_A_PIECE = 12  # instructions on a score, for each piece but the first


class Plan(NamedTuple):
    heads: int  # of a job
    rows: int  # of each. With fewer than a block could take, warpgroups share out the columns
    keys: int  # of a step
    part: int  # keys in one wgmma
    columns: int  # of a warpgroup
    slots: int
    row_slots: int
    pairs: Pairs
    work: Work

    @property
    def names(self) -> tuple[str]:
        return (f"attention_{'x'.join(map(str, self.sizes))}",)

    @property
    def sizes(self) -> tuple[int, ...]:
        tile = self.rows, self.keys, self.part
        return (self.heads, *tile) if self.heads > 1 else tile

    @property
    def cycles(self) -> float:
        return self.work.cycles


def plan_of(attention: Attention, matrices: dict[UOp, Matrix], pairs: Pairs, chip: Chip) -> Plan:
    """Gives the best of the plans that fit. `matrices` has one for each operand."""
    pieces, _ = counts_in(pairs)
    widths = {matrix: round_up(points(matrix.k), PANEL) for matrix in matrices.values()}
    row_bytes = sum(2 * n for matrix, n in widths.items() if matrix.side == (attention.row,))
    key_bytes = 2 * sum(widths.values()) - row_bytes
    width, plans = points(attention.columns) if attention.columns else 0, []
    sharings = [(1, 1), (1, 2), *((heads, 1) for heads in (2, 4) if are_short(attention, heads))]
    for (heads, shares), keys, part in itertools.product(sharings, (128, 64, 32), (128, 64, 32)):
        rows = LINES * WARPGROUPS // shares // heads
        columns = round_up(ceildiv(width, shares), 32 if shares > 1 else 8)
        scoring = part // 2 * len(attention.scores) + (part // 4 if attention.factors else 0)
        summing = pieces * part // 4 + (0 if pairs == WHOLE else columns // 2)
        held = columns // 2 + max(scoring, summing) + part // 16  # some weights beside scores
        is_too_wide = columns > MOST_COLUMNS or shares * columns > round_up(width, PANEL)
        if is_too_wide or part > keys or held > MOST_HELD or (shares > 1 and columns == 96):
            continue
        room = ROOM // heads
        row_slots = 2 if 2 * (rows * row_bytes + keys * key_bytes) <= room else 1
        fitting = (room - row_slots * rows * row_bytes) // (keys * key_bytes)
        slots = min(fitting, 256 // keys, MOST_SLOTS // heads) // 2 * 2
        if slots >= 2 and (heads == 1 or keys >= LINES):  # or its copies would be too small
            plan = Plan(
                heads, rows, keys, part, columns, slots, row_slots, pairs, Work(chip, 0, ())
            )
            plans.append(plan._replace(work=work_of(attention, plan, chip)))
    if not plans or len(widths) > MOST_STAGES or max(widths.values()) > WIDEST * pieces:
        raise UnsupportedError("its heads are too wide")
    return ranking.best(plans, chip)


def are_short(attention: Attention, heads: int) -> bool:
    """Says whether all the rows of so many heads fit in a block."""
    come_evenly = all(map(is_fixed, attention.batch)) and points(attention.batch) % heads == 0
    return come_evenly and heads * size(attention.row) <= LINES * WARPGROUPS


def work_of(attention: Attention, plan: Plan, chip: Chip) -> Work:
    depth = plan.columns + sum(size(score.depth) for score in attention.scores)
    parts, steps = (ceildiv(points(attention.keys), side) for side in (plan.part, plan.keys))
    scores = LINES * WARPGROUPS * parts * plan.part
    instructions = attention.work + FOR_A_PIECE * (counts_in(plan.pairs)[0] - 1)
    passing = Phase(len(plan.pairs) * depth * scores, instructions * scores)
    waiting = Phase(trips=5), Phase(barriers=parts + steps * plan.heads)
    jobs = ceildiv(size(attention.row), plan.rows) * points(attention.batch) // plan.heads
    return Work(chip, jobs, (passing, *waiting), Phase(trips=5))


class Block(Warpgroups, AttentionBlock[Value]):
    """If rows differ in how many keys they visit, as under a causal mask, the jobs `are_uneven`."""

    def __init__(
        self,
        attention: Attention,
        matrices: dict[UOp, Matrix],
        plan: Plan,
        are_uneven: bool,
    ) -> None:
        super().__init__()
        builder, self.attention, self.plan = self.builder, attention, plan
        self.keys_a_step = plan.keys
        counts = {
            "m": self.tile_count((attention.row,), plan.rows),
            "batch": builder.divide(self.extent(attention.batch), plan.heads)[0],
        }
        if are_uneven:  # then the longest of all heads come first
            counts = dict(reversed(counts.items()))
        self.deal(attention.batch, counts, plan.work.cycles_of_block, plan.work.chip)
        beyond, down = builder.divide(self.warpgroup, plan.rows // LINES)
        self.head, across = (beyond, ZERO) if plan.heads > 1 else (ZERO, beyond)
        self.first_row, self.first_column = down.times(LINES), across.times(plan.columns)
        self.layout = Layout(
            block_rows=plan.rows,
            rows=[self.first_row.plus(row) for row in self.own_rows],
            scores=self.elements(plan.part),
            sums=[(row, at.plus(self.first_column)) for row, at in self.elements(plan.columns)],
            partners=[1, 2],
            leads=builder.less(across.plus(self.in_quad), Sum(1)),
        )

        loaders = {matrix: self.loader(matrix) for matrix in dict.fromkeys(matrices.values())}
        self.loader_of = {operand: loaders[matrix] for operand, matrix in matrices.items()}
        self.row_loaders = [
            *dict.fromkeys(self.loader_of[score.rows] for score in attention.scores)
        ]
        self.loaders = [loader for loader in loaders.values() if loader not in self.row_loaders]

        depths = (round_up(size(score.depth), 16) for score in attention.scores)
        self.scores = [WarpgroupAccumulator(builder, plan.part, n, plan.pairs) for n in depths]
        self.sums = WarpgroupAccumulator(builder, plan.columns, plan.part, plan.pairs)

    def loader(self, matrix: Matrix) -> HeadsLoader:
        """A step of the rows' loader is a job's tile of them."""
        plan, holds_rows = self.plan, matrix.side == (self.attention.row,)
        slots, lines = (plan.row_slots, plan.rows) if holds_rows else (plan.slots, plan.keys)
        pieces, _ = counts_in(plan.pairs)
        width = round_up(points(matrix.k), PANEL) // pieces
        slicing = Slicing(matrix.buffer.dtype, pieces, width, width, width)

        def corner(job: Job, step: Sum) -> tuple[Sum, Sum]:
            return step.times(lines), ZERO

        def heads_of(job: Job) -> list[Point]:
            first = job.place["batch"].times(plan.heads)
            return [self.point(self.batch_axes, first.plus(head)) for head in range(plan.heads)]

        copier = TmaLoader(self, matrix, slots * plan.heads, lines, slicing, corner)
        return HeadsLoader(copier, plan.heads, heads_of, self.head)

    def batch_at(self, number: Sum) -> Point:
        """Gives this warpgroup's head, among those of a job."""
        return super().batch_at(self.head.plus(number, self.plan.heads))

    def first_job(self) -> Job:
        job = self.job_at(ZERO)
        self.load_rows(replace(job, exists=self.builder.true), ZERO)
        return job

    def load_rows(self, job: Job, number: Sum) -> None:
        for loader in self.row_loaders:
            loader.finish(job, number, job.place["m"], job.exists)

    @contextmanager
    def queries(self, job: Job) -> Iterator[Sequence[Factor[Value]]]:
        """The following job's rows are loaded as soon as there is a slot for them."""
        assert job.following
        if self.plan.row_slots > 1:
            self.load_rows(job.following, self.job_number.plus(1))
        yield [
            self.factor(score.rows, self.job_number, self.first_row)
            for score in self.attention.scores
        ]
        if self.plan.row_slots == 1:
            self.load_rows(job.following, ZERO)

    def parts(self, step: Sum, is_masked: bool) -> Iterator[Sum]:
        plan = self.plan
        count = Sum(plan.keys // plan.part)
        if is_masked and count != Sum(1):  # the last step may be short
            left = self.tile_count(self.attention.keys, plan.part).plus(step, -count.constant)
            count = self.clamped(left, count.constant)
        with self.builder.loop(count) as part:
            yield part.times(plan.part)

    def keys(self, turn: Sum, within: Sum) -> list[Factor[Value]]:
        return [self.factor(score.keys, turn, within) for score in self.attention.scores]

    def values(self, turn: Sum, within: Sum) -> Factor[Value]:
        assert self.attention.values is not None
        loader = self.loader_of[self.attention.values]
        return lambda _: loader.views(turn, within, self.first_column, transposed=True)

    def factor(self, operand: UOp, turn: Sum, line: Sum) -> Factor[Value]:
        return lambda _: self.loader_of[operand].views(turn, line, ZERO)

    def results(self, sums: Sequence[Value]) -> tuple[Sequence[Value], Places]:
        target, along = self.attention.stores[0].src[0], self.attention.columns[0]
        found = list(self.for_storing(sums, target, along, keeps_rows=True))
        places = [(bits["m", 3].constant, self.first_column.plus(at)) for _, bits, at in found]
        return [value for value, _, _ in found], places

    def as_factor(self, weights: Sequence[Value]) -> Factor[Value]:
        dtype, pieces, *_ = self.row_loaders[0].copier.slicing
        return lambda _: in_registers(self.builder, cut(self.builder, weights, dtype, pieces))

"""Schedules attention on Hopper, where TMA feeds `wgmma`.

A warpgroup takes 64 rows, and its weights stay in registers between the two matmuls. Blocks are
persistent. Operands in float32 come as three bfloat16 pieces side by side in one matrix, and the
weights are cut likewise.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.bfloat16s import Pair, pairs_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.attention_rows import Layout
from uopd.backend.ir.mma import WHOLE, RegisterFactor, WarpgroupAccumulator, WarpgroupFactor
from uopd.backend.ir.operand import TmaLoader
from uopd.backend.ir.pipeline import Job
from uopd.backend.ir.tile import ZERO
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.warpgroups import (
    LINES,
    MOST_COLUMNS,
    PANEL,
    STAGED_BYTES,
    WARPGROUPS,
    Persistent,
)
from uopd.backend.schedules import cost
from uopd.backend.schedules.attention import AttentionBlock

MOST_HELD = 88  # of a thread's 128 registers, for sums, scores and weights
MOST_SLOTS, MOST_STAGES, WIDEST = 4, 4, 256
START_CYCLES, TILE_CYCLES = 5000, 4000


class Plan(NamedTuple):
    rows: int  # of a block. With fewer than it could take, warpgroups share out the columns
    keys: int  # of a step
    part: int  # keys in one wgmma
    columns: int  # of a warpgroup
    slots: int
    row_slots: int
    pairs: Sequence[Pair]  # of pieces, for each of its matmuls
    is_full: bool  # its stages leave no local memory, which following a block mask needs


def plan_of(attention: Attention, matrices: dict[UOp, Matrix]) -> Plan:
    """Gives the largest tiles that fit. `matrices` has one for each operand."""
    widths = {matrix: round_up(points(matrix.k), PANEL) for matrix in matrices.values()}
    if len(widths) > MOST_STAGES or max(widths.values()) > WIDEST:
        raise UnsupportedError("its heads are too wide")
    row_bytes = sum(2 * n for matrix, n in widths.items() if matrix.side == (attention.row,))
    key_bytes = 2 * sum(widths.values()) - row_bytes
    pairs = WHOLE if attention.in_halves else pairs_of(3, 3, allows_tf32=False)
    width = points(attention.columns) if attention.columns else 0
    for shares in (1, 2):
        rows = LINES * WARPGROUPS // shares
        columns = round_up(ceildiv(width, shares), PANEL if shares > 1 else 8)
        if columns > MOST_COLUMNS or shares * columns > round_up(width, PANEL):
            continue
        has_room = columns // 2 + 32 * len(attention.scores) + 16 <= MOST_HELD
        part = 64 if has_room and attention.in_halves else 32
        for keys in (128, 64, 32):
            row_slots = 2 if 2 * (rows * row_bytes + keys * key_bytes) <= STAGED_BYTES else 1
            room = STAGED_BYTES - row_slots * rows * row_bytes
            slots = min(room // (keys * key_bytes), MOST_SLOTS) // 2 * 2
            if slots >= 2:
                is_full = slots * keys * key_bytes == room
                return Plan(rows, keys, min(part, keys), columns, slots, row_slots, pairs, is_full)
    raise UnsupportedError("its heads are too wide")


def cycles_of_tile(attention: Attention, plan: Plan, chip: Chip) -> float:
    depth = sum(size(score.depth) for score in attention.scores)
    multiplying = len(plan.pairs) * (plan.columns + depth) / chip.matrix_multiply_adds
    key = LINES * WARPGROUPS * (multiplying + attention.work / chip.vector_multiply_adds)
    key += cost.of_staging(points(attention.columns) + depth, chip)
    return TILE_CYCLES + round_up(points(attention.keys), plan.part) * key


def cycles(attention: Attention, plan: Plan, chip: Chip) -> float:
    tiles = ceildiv(size(attention.row), plan.rows) * points(attention.batch)
    return START_CYCLES + ceildiv(tiles, chip.workgroups) * cycles_of_tile(attention, plan, chip)


class Block(Persistent, AttentionBlock[WarpgroupFactor]):
    """If rows differ in how many keys they visit, as under a causal mask, the jobs `are_uneven`."""

    def __init__(
        self,
        attention: Attention,
        matrices: dict[UOp, Matrix],
        plan: Plan,
        are_uneven: bool,
        chip: Chip,
    ) -> None:
        super().__init__()
        builder, self.attention, self.plan = self.builder, attention, plan
        self.keys_a_step = plan.keys
        counts = {
            "m": self.tile_count((attention.row,), plan.rows),
            "batch": self.extent(attention.batch),
        }
        if are_uneven:  # then the longest of all heads come first
            counts = dict(reversed(counts.items()))
        self.deal(attention.batch, counts, cycles_of_tile(attention, plan, chip), chip)
        across, down = builder.divide(self.warpgroup, plan.rows // LINES)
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
        self.scores = [WarpgroupAccumulator(builder, plan.part, n, n, plan.pairs) for n in depths]
        self.sums = WarpgroupAccumulator(builder, plan.columns, plan.part, plan.part, plan.pairs)
        dtype = self.row_loaders[0].matrix.buffer.dtype
        self.weights = RegisterFactor(builder, dtype, plan.part, plan.pairs)

    def loader(self, matrix: Matrix) -> TmaLoader:
        """A step of the rows' loader is a job's tile of them."""
        plan, holds_rows = self.plan, matrix.side == (self.attention.row,)
        slots, lines = (plan.row_slots, plan.rows) if holds_rows else (plan.slots, plan.keys)
        shape = lines, round_up(points(matrix.k), PANEL)
        return TmaLoader(self, matrix, slots, shape, lambda _, step: (step.times(lines), ZERO))

    def first_job(self) -> Job:
        job = self.job_at(ZERO)
        self.load_rows(job, ZERO)
        return job

    def load_rows(self, job: Job, number: Sum) -> None:
        for loader in self.row_loaders:
            loader.finish(job, number, job.place["m"], job.exists)

    @contextmanager
    def queries(self, job: Job) -> Iterator[Sequence[WarpgroupFactor]]:
        """The following job's rows are loaded as soon as there is a slot for them."""
        assert job.following
        if self.plan.row_slots > 1:
            self.load_rows(job.following, self.job_number.plus(1))
        yield [
            self.factor(score.rows, self.job_number, self.first_row, size(score.depth))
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

    def keys(self, turn: Sum, within: Sum) -> list[WarpgroupFactor]:
        return [
            self.factor(each.keys, turn, within, size(each.depth)) for each in self.attention.scores
        ]

    def values(self, turn: Sum, within: Sum) -> WarpgroupFactor:
        assert self.attention.values is not None
        loader = self.loader_of[self.attention.values]
        pitch = round_up(points(self.attention.columns), PANEL)
        return lambda _: (
            lambda piece: loader.view(
                turn, within, self.first_column.plus(piece * pitch), transposed=True
            )
        )

    def factor(self, operand: UOp, turn: Sum, line: Sum, width: int) -> WarpgroupFactor:
        loader, pitch = self.loader_of[operand], round_up(width, PANEL)
        return lambda _: lambda piece: loader.view(turn, line, Sum(piece * pitch))

    def as_factor(self, weights: Sequence[Value]) -> WarpgroupFactor:
        return lambda _: self.weights.holding(weights)

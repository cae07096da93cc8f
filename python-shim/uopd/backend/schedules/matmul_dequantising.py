"""Schedules a matmul whose weights are dequantised on their way to `wgmma`, as a prompt's are.

The weights are A, in registers. The inputs are B, which regions/float32_matmuls.py first copies in
the order that the weights' loader needs. Unless the inputs are half, both are bfloat16 pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points, size
from uopd.backend.analysis.bfloat16s import Pair
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import bytes_per_weight
from uopd.backend.analysis.matmul import Matmul
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.mma import (
    Accumulator,
    RegisterFactor,
    SplitAccumulator,
    WarpgroupAccumulator,
    WarpgroupFactor,
)
from uopd.backend.ir.operand import DequantisingLoader, TmaLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.values import Sum
from uopd.backend.ir.warpgroups import LINES, PANEL, STAGED_BYTES, WARPGROUPS, Warpgroups
from uopd.backend.schedules import cost, ranking
from uopd.backend.schedules.matmul import MatmulBlock

ROWS = LINES * WARPGROUPS  # of the weights, in a block
LOADED_BYTES = 60  # by a thread in a step
MOST_TOKENS = 64  # of a block, if each has two sums
MOST_SLOTS, MOST_PARTS = 4, 16
START_CYCLES = 11_000
DEQUANTISING, CUTTING = 11, 3  # the instructions that a weight takes as long as, and its pieces


class Task(NamedTuple):
    weights: UOp
    inputs: Matrix  # which the axis `piece` moves
    piece: UOp
    pairs: list[Pair]  # a piece of a weight and one of an input; the main pair comes last
    rows: Axes
    tokens: Axes
    k: Axes

    def room(self, tokens: int) -> int:
        """Says how far along k the stages can hold all pieces of so many tokens."""
        return STAGED_BYTES // (size(self.piece) * tokens * self.inputs.buffer.dtype.itemsize)


class Plan(NamedTuple):
    tokens: int  # of a block
    step: int  # along k
    parts: int  # blocks that share a sum, as split-K
    cycles: float

    @property
    def names(self) -> tuple[str]:
        return (f"wgmma_{self.tokens}x{self.step}x{self.parts}",)


def plan_of(task: Task, longest: int, chip: Chip) -> Plan | None:
    """No block sums more than the `longest` number of terms. The depth is a multiple of PANEL."""
    most = MOST_TOKENS if len(task.pairs) > 1 else 2 * MOST_TOKENS
    counts = range(min(most, round_up(points(task.tokens), 8)), 0, -8)
    offered = [plan for tokens in counts for plan in plans(task, tokens, longest, chip)]
    return ranking.best(offered, chip) if offered else None


def plans(task: Task, held: int, longest: int, chip: Chip) -> Iterator[Plan]:
    """Offers each split of k, for blocks that hold so many tokens."""
    rows, tokens, depth = map(points, (task.rows, task.tokens, task.k))
    widest = min(LOADED_BYTES * 2 / bytes_per_weight(task.weights), task.room(held) // 2)
    step = next((n for n in (256, 128) if depth % n == 0 and n <= widest), PANEL)
    instructions = DEQUANTISING + CUTTING if len(task.pairs) > 1 else DEQUANTISING
    weight = len(task.pairs) * held / chip.matrix_multiply_adds
    weight += instructions / chip.vector_multiply_adds
    term = ROWS * weight + cost.of_staging(size(task.piece) * held, chip)
    tiles = ceildiv(rows, ROWS) * ceildiv(tokens, held)
    for parts in range(1, MOST_PARTS + 1):
        if depth // step % parts or depth > parts * longest:
            continue
        cycles = ceildiv(tiles * parts, chip.workgroups) * (START_CYCLES + depth // parts * term)
        if parts > 1:
            moved_bytes = parts * rows * tokens * 8
            cycles += cost.of_wait(chip) + moved_bytes / chip.workgroups / chip.memory_bytes
        yield Plan(held, step, parts, cycles)


class Block(Warpgroups, MatmulBlock[WarpgroupFactor]):
    """It takes one part of the sum, whose number is the store's axis `part`."""

    def __init__(self, task: Task, plan: Plan, part: UOp) -> None:
        super().__init__()
        builder, self.task, self.plan = self.builder, task, plan
        self.m, self.n = task.rows, task.tokens
        column = builder.grid(0, self.tile_count(task.tokens, plan.tokens))
        own_part = builder.grid(1, Sum(plan.parts))
        row = builder.grid(2, self.tile_count(task.rows, ROWS))
        self.number_threads(column.plus(own_part).plus(row))
        self.job = Job({part: own_part}, {"m": row, "n": column}, builder.true)
        self.length = points(task.k) // plan.step // plan.parts
        self.first_term = own_part.times(self.length * plan.step)
        self.first_token = column.times(plan.tokens)
        self.rows = [own.plus(self.warpgroup, LINES).plus(row, ROWS) for own in self.own_rows]

    def jobs(self) -> Iterator[Job]:
        yield self.job

    def loaders(self, matmul: Matmul) -> tuple[DequantisingLoader, TmaLoader]:
        task, (tokens, depth, *_) = self.task, self.plan

        def corner(job: Job, step: Sum) -> tuple[Sum, Sum]:
            return self.first_token, self.first_term.plus(step, depth)

        slots = min(task.room(tokens) // depth, MOST_SLOTS, self.length)
        pieces = [{task.piece: Sum(number)} for number in range(size(task.piece))]
        inputs = TmaLoader(self, task.inputs, slots, (tokens, depth), corner, pieces=pieces)
        factor = RegisterFactor(self.builder, task.inputs.buffer.dtype, PANEL, task.pairs)
        rows = [self.point(task.rows, row) for row in self.rows]
        along_k = task.k, self.first_term, self.length, depth
        return DequantisingLoader(self, task.weights, rows, *along_k, factor), inputs

    def steps(self, matmul: Matmul) -> Steps:
        return Steps(Sum(self.length))

    def accumulator(self) -> WarpgroupAccumulator:
        kind = SplitAccumulator if len(self.task.pairs) > 1 else WarpgroupAccumulator
        return kind(self.builder, self.plan.tokens, self.plan.step, PANEL, self.task.pairs)

    def results(self, job: Job, matmul: Matmul, sums: Accumulator[WarpgroupFactor]) -> Results:
        elements = self.elements(self.plan.tokens)
        rows = [self.rows[row] for row, _ in elements]
        return Results(sums.read(), rows, [self.first_token.plus(each) for _, each in elements])

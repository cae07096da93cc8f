"""Schedules a product whose weights are unpacked on their way to the matrix units: a prompt's.

A thread unpacks its own part of a wgmma's A in its registers. It loads the next step's words once
it has multiplied: any sooner, they would spill, and the other warpgroups hide the wait.

The inputs are staged as B. They come as pairs of lines of halves, which regions/halves.py writes in
the order that lets a thread take eight neighbouring weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.analysis.streams import bytes_a_weight
from uopd.backend.ir.dots import Codes
from uopd.backend.ir.expression import Number
from uopd.backend.ir.fields import Ahead, Fetch, Reader
from uopd.backend.ir.staging import (
    LINES,
    MOST_COLUMNS,
    PANEL,
    STAGED_BYTES,
    WARPGROUPS,
    ZERO,
    Registers,
    Stage,
    Warpgroups,
)
from uopd.backend.ir.unpacking import FLOAT, Unpacker
from uopd.backend.ir.values import Program, Sum
from uopd.backend.schedules import cost

ROWS = LINES * WARPGROUPS  # of the weights, in a block
SHUFFLED = 32  # the order of k changes within so many

LOADED_BYTES = 60  # by a thread in a step
START_CYCLES = 11_000
UNPACKING = 11  # the instructions that a weight takes as long as


class Task(NamedTuple):
    """Stores `first` and `second`, the sums for each line of a pair, by way of `store`."""

    weights: UOp
    inputs: Matrix
    rows: Axes
    tokens: Axes
    k: Axes
    first: UOp
    second: UOp


class Plan(NamedTuple):
    tokens: int  # of a block
    step: int  # along k
    parts: int  # blocks that share a sum


def place_of(k: UOp) -> UOp:
    """Where in its line an input goes."""
    return k // SHUFFLED * SHUFFLED + k % 2 + k // 8 % 4 * 2 + k // 2 % 4 * 8


def plan_of(weights: UOp, rows: int, tokens: int, depth: int, chip: Chip) -> tuple[Plan, float]:
    """And its cycles. `depth` is a multiple of PANEL."""
    held = min(-(-tokens // 4) * 4, MOST_COLUMNS // 2)
    loaded = LOADED_BYTES * 2 / bytes_a_weight(weights)
    step = max(n for n in (PANEL, 128, 256) if n == PANEL or (depth % n == 0 and n <= loaded))
    tiles, steps = -(-rows // ROWS) * -(-tokens // held), depth // step

    def cycles(parts: int) -> float:
        work = 2 * held / chip.matrix_multiply_adds + UNPACKING / chip.vector_multiply_adds
        block = START_CYCLES + steps // parts * step * ROWS * work
        block += cost.of_staging(2 * held * depth // parts, chip)
        combining = (
            cost.of_wait(chip) + parts * rows * tokens * 8 / chip.workgroups / chip.memory_bytes
        )
        return -(-tiles * parts // chip.workgroups) * block + combining * (parts > 1)

    parts = min((n for n in range(1, 17) if steps % n == 0), key=cycles)
    return Plan(held, step, parts), cycles(parts)


class Writer(Warpgroups):
    def __init__(self, task: Task, plan: Plan) -> None:
        super().__init__()
        builder, self.task, self.plan = self.builder, task, plan
        tile = builder.grid(0, self.tile_count(task.tokens, plan.tokens))
        self.part = builder.grid(1, Sum(plan.parts))
        block = builder.grid(2, self.tile_count(task.rows, ROWS))
        self.number_threads(tile.plus(self.part).plus(block))
        self.first_token, self.steps = (
            tile.times(plan.tokens),
            points(task.k) // plan.step // plan.parts,
        )
        self.rows = [own.plus(self.warpgroup, LINES).plus(block, ROWS) for own in self.own_rows]
        slots = min(STAGED_BYTES // (4 * plan.tokens * plan.step), 4, self.steps)
        self.stage = Stage(self, task.inputs, slots, 2 * plan.tokens, plan.step)

    def write(self, store: UOp, part: UOp) -> Program:
        """`part` is the store's axis for the part of the sum."""
        builder, task, plan = self.builder, self.task, self.plan
        sums, unpacked = (
            Registers(builder, FLOAT, plan.tokens),
            Registers(builder, dtypes.half, PANEL // 2),
        )
        ahead = Ahead(Reader(builder))
        self.unpacker(ZERO, ahead.first)
        for step in range(self.stage.slots):
            self.fetch(Sum(step))
        with builder.loop(Sum(self.steps)) as step_:
            weights = self.unpacker(step_, ahead.taking())
            terms, codes = weights.terms(task.weights, task.k[0]), Codes(builder)
            for panel in range(plan.step // PANEL):
                own = terms[panel * PANEL // 2 :][: PANEL // 2]
                unpacked.write([builder.cast(codes.weight(each), dtypes.half) for each in own])
                sums.multiply(
                    unpacked.memory, self.stage.tile(step_, column=Sum(panel * PANEL)), PANEL, True
                )
            if self.steps > 1:
                self.unpacker(self.at_most(step_.plus(1), self.steps - 1), ahead.renewing())
            self.fetch(step_.plus(self.stage.slots))
        at, gates, totals = [], [], sums.read()
        for i in range(0, plan.tokens, 2):
            row, token = self.rows[i // 2 % 2], self.first_token.plus(self.in_quad).plus(i // 4 * 4)
            found: dict[UOp, Number] = {
                task.first: totals[i],
                task.second: totals[i + 1],
                part: self.part,
            }
            at.append(self.point(task.rows, row) | self.point(task.tokens, token) | found)
            inside = (
                builder.less(row, self.extent(task.rows)),
                builder.less(token, self.extent(task.tokens)),
            )
            gates.append(builder.all(inside))
        self.store(store, at, gates)
        return builder.program

    def start_of(self, step: Sum) -> Sum:
        return step.plus(self.part, self.steps).times(self.plan.step)

    def fetch(self, step: Sum) -> None:
        wanted = self.builder.less(step, Sum(self.steps))
        self.stage.copy(step, {}, self.first_token.times(2), self.start_of(step), wanted)

    def unpacker(self, step: Sum, fetch: Fetch) -> Unpacker:
        """Of this thread's elements of A, panel by panel."""
        first = self.start_of(self.named(step, self.steps - 1)).plus(self.in_quad, 8)
        rows = [self.point(self.task.rows, row) for row in self.rows]
        offsets: Sequence[tuple[int, int]] = [
            (i // 2 % 2, i // 16 * SHUFFLED + i // 4 % 4 * 2 + i % 2)
            for i in range(self.plan.step // 2)
        ]
        at = [rows[row] | self.point(self.task.k, first.plus(k)) for row, k in offsets]
        return Unpacker(Reader(self.builder, fetch), at, self.task.weights)

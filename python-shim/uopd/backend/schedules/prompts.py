"""Schedules a product whose weights are unpacked on their way to the matrix units: a prompt's.

A thread unpacks its own part of a wgmma's A in its registers. It loads the next step's words once
it has multiplied: any sooner, they would spill, and the other warpgroups hide the wait.

The inputs are staged as B. regions/wide_products.py copies them in the order that lets a thread
take eight neighbouring weights. Unless they are half, they and the weights are bfloat16 pieces.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points, size
from uopd.backend.analysis.bfloat16s import Pair
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import bytes_a_weight
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import Dequantiser
from uopd.backend.ir.expression import Number
from uopd.backend.ir.fields import Ahead, Fetch, Reader
from uopd.backend.ir.staging import (
    LINES,
    PANEL,
    STAGED_BYTES,
    WARPGROUPS,
    ZERO,
    Registers,
    Stage,
    Warpgroups,
    pieces_of,
    rounded,
)
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost, ranking

ROWS = LINES * WARPGROUPS  # of the weights, in a block
SHUFFLED = 32  # the order of k changes within so many

LOADED_BYTES = 60  # by a thread in a step
MOST_TOKENS = 64  # of a block, if each has two sums
START_CYCLES = 11_000
DEQUANTISING, CUTTING = 11, 3  # the instructions that a weight takes as long as, and its pieces


class Task(NamedTuple):
    """Stores the sum of the `main` pair's products, and that of the `rest`, by way of a store."""

    weights: UOp
    inputs: Matrix  # which the axis `piece` moves
    piece: UOp
    pairs: list[Pair]  # a piece of a weight and one of an input; the main pair comes last
    rows: Axes
    tokens: Axes
    k: Axes
    main: UOp
    rest: UOp


class Plan(NamedTuple):
    tokens: int  # of a block
    step: int  # along k
    parts: int  # blocks that share a sum
    cycles: float

    @property
    def names(self) -> tuple[str]:
        return (f"wgmma_{self.tokens}x{self.step}x{self.parts}",)


def place_of(k: UOp) -> UOp:
    """Where in its line an input goes."""
    return k // SHUFFLED * SHUFFLED + k % 2 + k // 8 % 4 * 2 + k // 2 % 4 * 8


def plan_of(task: Task, longest: int, chip: Chip) -> Plan | None:
    """No block sums more than the `longest` number of terms. The depth is a multiple of PANEL."""
    rows, tokens, depth = map(points, (task.rows, task.tokens, task.k))
    in_pieces = len(task.pairs) > 1
    dequantising = (DEQUANTISING + CUTTING * in_pieces) / chip.vector_multiply_adds

    def plans(held: int) -> Iterator[Plan]:
        widest = min(LOADED_BYTES * 2 / bytes_a_weight(task.weights), room_of(task, held) // 2)
        step = max(n for n in (PANEL, 128, 256) if n == PANEL or (depth % n == 0 and n <= widest))
        tiles = ceildiv(rows, ROWS) * ceildiv(tokens, held)
        term = ROWS * (len(task.pairs) * held / chip.matrix_multiply_adds + dequantising)
        term += cost.of_staging(size(task.piece) * held, chip)
        for parts in (n for n in range(1, 17) if depth // step % n == 0 and depth <= n * longest):
            block = START_CYCLES + depth // parts * term
            summed = parts * rows * tokens * 8 / chip.workgroups / chip.memory_bytes
            combining = cost.of_wait(chip) + summed if parts > 1 else 0
            yield Plan(
                held, step, parts, ceildiv(tiles * parts, chip.workgroups) * block + combining
            )

    most = min(MOST_TOKENS if in_pieces else 2 * MOST_TOKENS, rounded(tokens, 8))
    offered = [plan for held in range(most, 0, -8) for plan in plans(held)]
    return ranking.best(offered, chip) if offered else None


def room_of(task: Task, tokens: int) -> int:
    """Says how far along k the stages can hold all pieces of so many tokens."""
    return STAGED_BYTES // (size(task.piece) * tokens * task.inputs.buffer.dtype.itemsize)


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
        self.slots = min(room_of(task, plan.tokens) // plan.step, 4, self.steps)
        self.stages = [
            Stage(self, task.inputs, self.slots, plan.tokens, plan.step)
            for _ in range(size(task.piece))
        ]
        self.main, self.rest = (Registers(builder, FLOAT, plan.tokens // 2) for _ in range(2))
        self.pieces = [
            Registers(builder, task.inputs.buffer.dtype, PANEL // 2)
            for _ in {own for own, _ in task.pairs}
        ]

    def write(self, store: UOp, part: UOp) -> Program:
        """`part` is the store's axis for the part of the sum."""
        builder, task, plan = self.builder, self.task, self.plan
        ahead = Ahead(Reader(builder))
        self.dequantiser(ZERO, ahead.first)
        for slot in range(self.slots):
            self.fetch(Sum(slot))
        with builder.loop(Sum(self.steps)) as step:
            weights = self.dequantiser(step, ahead.taking())
            terms, codes = weights.terms(task.weights, task.k[0]), Codes(builder)
            for panel in range(plan.step // PANEL):
                own = terms[panel * PANEL // 2 :][: PANEL // 2]
                self.multiply(list(map(codes.weight, own)), step, Sum(panel * PANEL))
            if self.steps > 1:
                self.dequantiser(self.at_most(step.plus(1), self.steps - 1), ahead.renewing())
            self.fetch(step.plus(self.slots))
        at, gates = [], []
        sums = zip(self.elements(plan.tokens), self.main.read(), self.rest.read(), strict=True)
        for (own_row, column), main, rest in sums:
            row, token = self.rows[own_row], self.first_token.plus(column)
            found: dict[UOp, Number] = {task.main: main, task.rest: rest, part: self.part}
            at.append(self.point(task.rows, row) | self.point(task.tokens, token) | found)
            inside = (
                builder.less(row, self.extent(task.rows)),
                builder.less(token, self.extent(task.tokens)),
            )
            gates.append(builder.all(inside))
        self.store(store, at, gates)
        return builder.program

    def multiply(self, weights: list[Value], step: Sum, column: Sum) -> None:
        """Adds the products of one panel."""
        pieces = pieces_of(self.builder, weights, self.pieces[0].dtype, len(self.pieces))
        for registers, values in zip(self.pieces, pieces, strict=True):
            registers.write(values)
        for own, other in self.task.pairs:
            sums = self.rest if own or other else self.main
            tile = self.stages[other].tile(step, column=column)
            sums.multiply(self.pieces[own].memory, tile, PANEL, adds=True)

    def start_of(self, step: Sum) -> Sum:
        return step.plus(self.part, self.steps).times(self.plan.step)

    def fetch(self, step: Sum) -> None:
        wanted = self.builder.less(step, Sum(self.steps))
        for number, stage in enumerate(self.stages):
            at = {self.task.piece: Sum(number)}
            stage.copy(step, at, self.first_token, self.start_of(step), wanted)

    def dequantiser(self, step: Sum, fetch: Fetch) -> Dequantiser:
        """Of this thread's elements of A, panel by panel."""
        first = self.start_of(self.named(step, self.steps - 1)).plus(self.in_quad, 8)
        rows = [self.point(self.task.rows, row) for row in self.rows]
        offsets: Sequence[tuple[int, int]] = [
            (i // 2 % 2, i // 16 * SHUFFLED + i // 4 % 4 * 2 + i % 2)
            for i in range(self.plan.step // 2)
        ]
        at = [rows[row] | self.point(self.task.k, first.plus(k)) for row, k in offsets]
        return Dequantiser(Reader(self.builder, fetch), at, self.task.weights)

"""Schedules a sweep in the wire's stages and wgmmas, so that no score reaches memory.

A warpgroup takes 64 rows, and goes along the keys a step at a time: it multiplies for the scores,
makes weights of them in its registers, and multiplies those with the values. A block takes several
tiles of rows in turn, and the next one's operands arrive while it works on the last. Operands in
float32 come as three bfloat16 pieces side by side, and the weights are cut likewise.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.bfloat16s import Pair, pairs_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.block_mask import BlockMask, KeyBlocks
from uopd.backend.ir.expression import Point
from uopd.backend.ir.softmax import Weigher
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
    pieces_of,
    rounded,
)
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost

MOST_HELD = 88  # of a thread's 128 registers, for sums, scores and weights
MOST_SLOTS, MOST_STAGES, WIDEST = 4, 4, 256
START_CYCLES, TILE_CYCLES = 5000, 4000


@dataclass(frozen=True)
class Plan:
    rows: int  # of a block. With fewer than it could take, warpgroups share out the columns
    keys: int  # of a step
    part: int  # keys in one wgmma
    columns: int  # of a warpgroup
    slots: int
    row_slots: int
    pairs: list[Pair]  # of pieces, for each of its products
    is_full: bool  # its stages leave no local memory, which following a table of masks needs


def plan_of(attention: Attention, matrices: dict[UOp, Matrix]) -> Plan:
    """`matrices` has one for each operand."""
    held, streamed = (
        sum(
            2 * rounded(points(each.k), PANEL)
            for each in {*matrices.values()}
            if (each.side == (attention.row,)) is own
        )
        for own in (True, False)
    )
    pairs = [(0, 0)] if attention.in_halves else pairs_of(3, 3, allows_tf32=False)
    widths = [points(each.k) for each in {*matrices.values()}]
    for shares in (1, 2) if len(widths) <= MOST_STAGES and max(widths) <= WIDEST else ():
        rows, width = (
            LINES * WARPGROUPS // shares,
            points(attention.columns) * bool(attention.columns),
        )
        columns = rounded(-(-width // shares), PANEL if shares > 1 else 8)
        has_room = columns // 2 + 32 * len(attention.scores) + 16 <= MOST_HELD
        part = 64 if has_room and attention.in_halves else 32
        fits = columns <= MOST_COLUMNS and shares * columns <= rounded(width, PANEL)
        for keys in (128, 64, 32) if fits else ():
            row_slots = 1 + (2 * (rows * held + keys * streamed) <= STAGED_BYTES)
            slots = min((STAGED_BYTES - row_slots * rows * held) // (keys * streamed), MOST_SLOTS)
            if slots >= 2:
                sizes = rows, keys, min(part, keys), columns, slots & ~1, row_slots
                staged = row_slots * rows * held + (slots & ~1) * keys * streamed
                return Plan(*sizes, pairs, staged == STAGED_BYTES)
    raise UnsupportedError("its heads are too wide")


def cycles_of_tile(attention: Attention, plan: Plan, chip: Chip) -> float:
    depth = len(plan.pairs) * (plan.columns + sum(size(each.depth) for each in attention.scores))
    key = (
        LINES
        * WARPGROUPS
        * (depth / chip.matrix_multiply_adds + attention.work / chip.vector_multiply_adds)
    )
    width = points(attention.columns) + sum(size(each.depth) for each in attention.scores)
    key += cost.of_staging(width, chip)
    return TILE_CYCLES + rounded(points(attention.keys), plan.part) * key


def cycles(attention: Attention, plan: Plan, chip: Chip) -> float:
    tiles = -(-size(attention.row) // plan.rows) * points(attention.batch)
    return START_CYCLES + -(-tiles // chip.workgroups) * cycles_of_tile(attention, plan, chip)


class Tile(NamedTuple):
    exists: Value
    batch: Point
    top: Sum
    key_blocks: KeyBlocks


class Writer(Warpgroups):
    def __init__(
        self,
        attention: Attention,
        matrices: dict[UOp, Matrix],
        plan: Plan,
        masks: Masks,
        table: BlockMask | None,
        chip: Chip,
    ) -> None:
        super().__init__()
        self.attention, self.plan, self.masks, self.table = attention, plan, masks, table
        builder, self.tiles = self.builder, self.tile_count((attention.row,), plan.rows)
        # Under a causal mask later rows take longer, so they all come first.
        self.by_tiles = bool(table and table.tile in table.entry.ranges)
        counts = [self.tiles, self.extent(attention.batch)][:: -1 if self.by_tiles else 1]
        self.turns = self.share_out(counts, cycles_of_tile(attention, plan, chip), chip)
        share, self.team = builder.divide(self.warpgroup, plan.rows // LINES)
        self.first_column, self.leads = share.times(plan.columns), share.plus(self.in_quad)
        stages = {each: self.stage(each) for each in dict.fromkeys(matrices.values())}
        self.stages = {operand: stages[matrix] for operand, matrix in matrices.items()}
        self.held = [*dict.fromkeys(self.stages[score.rows] for score in attention.scores)]
        self.streams = [stage for stage in stages.values() if stage not in self.held]
        self.scores = [Registers(builder, FLOAT, plan.part // 2) for _ in attention.scores]
        dtype, pieces = self.held[0].matrix.buffer.dtype, {own for own, _ in plan.pairs}
        self.weights = [Registers(builder, dtype, plan.part // 2) for _ in pieces]
        columns = [(row, at.plus(self.first_column)) for row, at in self.elements(plan.columns)]
        self.weigher = Weigher(self, attention, masks, len(self.own_rows), columns, [1, 2])

    def stage(self, matrix: Matrix) -> Stage:
        plan = self.plan
        holds = matrix.side == (self.attention.row,)
        shape = (plan.row_slots, plan.rows) if holds else (plan.slots, plan.keys)
        return Stage(self, matrix, *shape, rounded(points(matrix.k), PANEL))

    def write(self) -> Program:
        first = self.tile_at(ZERO)
        self.fetch_rows(first, ZERO)
        for slot in range(self.plan.slots):
            self.fetch(first, Sum(slot))
        with self.builder.loop(self.turns) as self.turn:
            self.this, self.following = self.tile_at(self.turn), self.tile_at(self.turn.plus(1))
            self.take_tile()
        return self.builder.program

    def tile_at(self, turn: Sum) -> Tile:
        number, member = self.item(turn)[:: -1 if self.by_tiles else 1]
        batch, last = self.point(self.attention.batch, member), self.tiles.plus(-1)
        number = self.clamped(last.plus(number, -1), last.bounds()[1])
        key_blocks = KeyBlocks(self, self.attention.keys, self.plan.keys, bool(self.masks.idle))
        if self.table:
            key_blocks.follow(self.table, self.lane, batch | {self.table.tile: number})
        return Tile(
            self.builder.less(turn, self.turns), batch, number.times(self.plan.rows), key_blocks
        )

    def fetch_rows(self, tile: Tile, turn: Sum) -> None:
        for stage in self.held:
            stage.copy(turn, tile.batch, tile.top, ZERO, tile.exists)

    def fetch(self, tile: Tile, turn: Sum, *conditions: Value) -> None:
        wanted = self.builder.all(
            (tile.exists, self.builder.less(turn, tile.key_blocks.count), *conditions)
        )
        for stage in self.streams:
            stage.copy(
                turn, tile.batch, tile.key_blocks.step_at(turn).times(self.plan.keys), ZERO, wanted
            )

    def pass_on(self, turn: Sum) -> None:
        """Gives a slot to the next tile, if this one has no use for it at `turn` or after."""
        spent = self.builder.less(self.this.key_blocks.count, turn.plus(1))
        self.fetch(self.following, self.streams[0].slot(turn), spent)

    def take_tile(self) -> None:
        plan, top = self.plan, self.this.top.plus(self.team, LINES)
        if plan.row_slots > 1:
            self.fetch_rows(self.following, self.turn.plus(1))
        for slot in range(plan.slots):
            self.pass_on(Sum(slot))
        self.weigher.start(self.this.batch, [top.plus(row) for row in self.own_rows])
        self.this.key_blocks.take_steps(self.take_step)
        if plan.row_slots == 1:
            self.fetch_rows(self.following, ZERO)
        self.weigher.finish(self.builder.less(self.leads, Sum(1)))

    def take_step(self, turn: Sum, step: Sum, masked: bool) -> None:
        plan, first = self.plan, step.times(self.plan.keys)
        parts = Sum(plan.keys // plan.part)
        if masked and parts != Sum(1):
            left = self.tile_count(self.attention.keys, plan.part).plus(step, -parts.constant)
            parts = self.clamped(left, parts.constant)
        with self.builder.loop(parts) as part:
            self.take_part(turn, first, part.times(plan.part), masked)
        self.fetch(self.this._replace(exists=self.builder.true), turn.plus(plan.slots))
        self.pass_on(turn.plus(plan.slots))

    def take_part(self, turn: Sum, first: Sum, within: Sum, masked: bool) -> None:
        attention, plan, top = self.attention, self.plan, self.team.times(LINES)
        places = [(row, key.plus(first).plus(within)) for row, key in self.elements(plan.part)]
        self.weigher.start_reads(places)
        for score, registers in zip(attention.scores, self.scores, strict=True):
            depth = size(score.depth)
            for number, (own, other) in enumerate(plan.pairs):
                rows = self.stages[score.rows].tile(
                    self.turn, top, Sum(own * rounded(depth, PANEL))
                )
                keys = self.stages[score.keys].tile(
                    turn, within, Sum(other * rounded(depth, PANEL))
                )
                registers.multiply(rows, keys, rounded(depth, 16), adds=number > 0)
        weights = self.weigher.weigh([each.read() for each in self.scores], places, masked)
        if attention.values is not None:
            self.add_values(self.stages[attention.values], weights, turn, within)

    def add_values(self, values: Stage, weights: list[Value], turn: Sum, within: Sum) -> None:
        """Products of pieces are summed afresh, since a large sum would cut the small ones off."""
        builder, plan, sums = self.builder, self.plan, self.weigher.sums
        pieces = pieces_of(builder, weights, self.weights[0].dtype, len(self.weights))
        for registers, piece in zip(self.weights, pieces, strict=True):
            registers.write(piece)
        width = rounded(points(self.attention.columns), PANEL)
        target = sums if self.attention.in_halves else Registers(builder, FLOAT, len(sums.slots))
        for number, (own, other) in enumerate(plan.pairs):
            tile = values.tile(turn, within, self.first_column.plus(other * width), turned=True)
            target.multiply(self.weights[own].memory, tile, plan.part, target is sums or number > 0)
        if target is not sums:
            sums.write(list(map(builder.add, sums.read(), target.read())))

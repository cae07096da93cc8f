"""Schedules a sweep in the wire's stages and wgmmas, so that no score reaches memory.

A warpgroup takes 64 rows, and goes along the keys a step at a time: it multiplies for the scores,
makes weights of them in its registers, and multiplies those with the values. A block takes several
tiles of rows in turn, and the next one's operands arrive while it works on the last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.analysis.sweeps import FLOAT, LOWEST, Masks, Sweep, has_score, product
from uopd.backend.ir.expression import Evaluator, Number, Point
from uopd.backend.ir.scores import ScoreEvaluator, unrounded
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
    rounded,
)
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.ir.visits import Table, Visit

MOST_HELD = 88  # of a thread's 128 registers, for sums, scores and weights
MOST_SLOTS, MOST_STAGES, WIDEST = 4, 4, 256
START_CYCLES, TILE_CYCLES = 5000, 4000
SLACK = 8  # weights may rise to this power of two before the sums are repaired


@dataclass(frozen=True)
class Plan:
    rows: int  # of a block. With fewer than it could take, warpgroups share out the columns
    keys: int  # of a step
    part: int  # keys in one wgmma
    columns: int  # of a warpgroup
    slots: int
    row_slots: int


def plan_of(sweep: Sweep, matrices: dict[UOp, Matrix]) -> Plan:
    """`matrices` has one for each operand."""
    held, streamed = (
        sum(
            2 * rounded(points(each.k), PANEL)
            for each in {*matrices.values()}
            if (each.side == (sweep.row,)) is own
        )
        for own in (True, False)
    )
    widths = [points(each.k) for each in {*matrices.values()}]
    for shares in (1, 2) if len(widths) <= MOST_STAGES and max(widths) <= WIDEST else ():
        rows, width = LINES * WARPGROUPS // shares, points(sweep.columns) * bool(sweep.columns)
        columns = rounded(-(-width // shares), PANEL if shares > 1 else 8)
        part = 64 if columns // 2 + 32 * len(sweep.scores) + 16 <= MOST_HELD else 32
        fits = columns <= MOST_COLUMNS and shares * columns <= rounded(width, PANEL)
        for keys in (128, 64, 32) if fits else ():
            row_slots = 1 + (2 * (rows * held + keys * streamed) <= STAGED_BYTES)
            slots = min((STAGED_BYTES - row_slots * rows * held) // (keys * streamed), MOST_SLOTS)
            if slots >= 2:
                return Plan(rows, keys, min(part, keys), columns, slots & ~1, row_slots)
    raise UnsupportedError("its heads are too wide")


def cycles_of_tile(sweep: Sweep, plan: Plan, chip: Chip) -> float:
    weights = UOp.sink(*sweep.factors, *(sweep.softmax or ())[:1]).toposort(gate=has_score)
    work = 14 + sum(uop.op in GroupOp.ALU for uop in weights) - 3 * len(sweep.scores)
    depth = plan.columns + sum(size(score.depth) for score in sweep.scores)
    key = (
        LINES * WARPGROUPS * (depth / chip.matrix_multiply_adds + work / chip.vector_multiply_adds)
    )
    return TILE_CYCLES + rounded(points(sweep.keys), plan.part) * key


def cycles(sweep: Sweep, plan: Plan, chip: Chip) -> float:
    tiles = -(-size(sweep.row) // plan.rows) * points(sweep.batch)
    return START_CYCLES + -(-tiles // chip.workgroups) * cycles_of_tile(sweep, plan, chip)


class Tile(NamedTuple):
    exists: Value
    batch: Point
    top: Sum
    visit: Visit


class Writer(Warpgroups):
    def __init__(
        self,
        sweep: Sweep,
        matrices: dict[UOp, Matrix],
        plan: Plan,
        masks: Masks,
        table: Table | None,
        chip: Chip,
    ) -> None:
        super().__init__()
        self.sweep, self.plan, self.masks, self.table = sweep, plan, masks, table
        builder, self.tiles = self.builder, self.tile_count((sweep.row,), plan.rows)
        # Under a causal mask later rows take longer, so they all come first.
        self.by_tiles = bool(table and table.tile in table.entry.ranges)
        counts = [self.tiles, self.extent(sweep.batch)][:: -1 if self.by_tiles else 1]
        self.turns = self.share_out(counts, cycles_of_tile(sweep, plan, chip), chip)
        share, self.team = builder.divide(self.warpgroup, plan.rows // LINES)
        self.first_column, self.leads = share.times(plan.columns), share.plus(self.in_quad)
        stages = {each: self.stage(each) for each in dict.fromkeys(matrices.values())}
        self.stages = {operand: stages[matrix] for operand, matrix in matrices.items()}
        self.held = [*dict.fromkeys(self.stages[score.rows] for score in sweep.scores)]
        self.streams = [stage for stage in stages.values() if stage not in self.held]
        self.scores = [Registers(builder, FLOAT, plan.part // 2) for _ in sweep.scores]
        self.weights = Registers(builder, sweep.dtype, plan.part // 2)
        self.sums = Registers(builder, FLOAT, plan.columns // 2 or 2)
        self.peaks, self.totals = (Registers(builder, FLOAT, 2) for _ in range(2))
        self.identity = -math.inf if sweep.reduction.arg is Ops.MAX else 0
        self.op = builder.op
        self.combine = builder.op(sweep.reduction.arg.name.lower())

    def number(self, number: float) -> Value:
        return self.builder.constant(FLOAT, number)

    def stage(self, matrix: Matrix) -> Stage:
        plan = self.plan
        holds = matrix.side == (self.sweep.row,)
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
        batch, last = self.point(self.sweep.batch, member), self.tiles.plus(-1)
        number = self.clamped(last.plus(number, -1), last.bounds()[1])
        visit = Visit(self, self.sweep.keys, self.plan.keys, bool(self.masks.idle))
        if self.table:
            visit.follow(self.table, batch | {self.table.tile: number})
        return Tile(self.builder.less(turn, self.turns), batch, number.times(self.plan.rows), visit)

    def fetch_rows(self, tile: Tile, turn: Sum) -> None:
        for stage in self.held:
            stage.copy(turn, tile.batch, tile.top, ZERO, tile.exists)

    def fetch(self, tile: Tile, turn: Sum, *conditions: Value) -> None:
        wanted = self.builder.all(
            (tile.exists, self.builder.less(turn, tile.visit.count), *conditions)
        )
        for stage in self.streams:
            stage.copy(
                turn, tile.batch, tile.visit.step_at(turn).times(self.plan.keys), ZERO, wanted
            )

    def pass_on(self, turn: Sum) -> None:
        """Gives a slot to the next tile, if this one has no use for it at `turn` or after."""
        spent = self.builder.less(self.this.visit.count, turn.plus(1))
        self.fetch(self.following, self.streams[0].slot(turn), spent)

    def take_tile(self) -> None:
        builder, sweep, plan, visit = self.builder, self.sweep, self.plan, self.this.visit
        self.rows = [self.this.top.plus(self.team, LINES).plus(row) for row in self.own_rows]
        self.at = [{**self.this.batch, **self.point((sweep.row,), row)} for row in self.rows]
        if plan.row_slots > 1:
            self.fetch_rows(self.following, self.turn.plus(1))
        for slot in range(plan.slots):
            self.pass_on(Sum(slot))
        self.sums.fill(self.identity)
        self.peaks.fill(LOWEST)
        self.totals.fill(0)
        if visit.plain != ZERO:
            with builder.loop(visit.plain) as turn:
                last = points(sweep.keys) // plan.keys - 1
                self.take_step(turn, self.at_most(visit.first_plain.plus(turn), last), False)
        if (rest := visit.count.plus(visit.plain, -1)) != ZERO:
            with builder.loop(self.clamped(rest, visit.most)) as number:
                turn = visit.plain.plus(number)
                self.take_step(turn, visit.step_at(turn), True)
        if plan.row_slots == 1:
            self.fetch_rows(self.following, ZERO)
        self.finish()

    def take_step(self, turn: Sum, step: Sum, masked: bool) -> None:
        plan, first = self.plan, step.times(self.plan.keys)
        parts = Sum(plan.keys // plan.part)
        if masked and parts != Sum(1):
            left = self.tile_count(self.sweep.keys, plan.part).plus(step, -parts.constant)
            parts = self.clamped(left, parts.constant)
        with self.builder.loop(parts) as part:
            self.take_part(turn, first, part.times(plan.part), masked)
        self.fetch(self.this._replace(exists=self.builder.true), turn.plus(plan.slots))
        self.pass_on(turn.plus(plan.slots))

    def take_part(self, turn: Sum, first: Sum, within: Sum, masked: bool) -> None:
        builder, sweep, plan = self.builder, self.sweep, self.plan
        for score, registers in zip(sweep.scores, self.scores, strict=True):
            rows = self.stages[score.rows].tile(self.turn, self.team.times(LINES))
            keys = self.stages[score.keys].tile(turn, within)
            registers.multiply(rows, keys, rounded(size(score.depth), 16), adds=False)
        places = [(row, key.plus(first).plus(within)) for row, key in self.elements(plan.part)]
        at = [self.at[row] | self.point(sweep.keys, key) for row, key in places]
        for score, registers in zip(sweep.scores, self.scores, strict=True):
            for point, value in zip(at, registers.read(), strict=True):
                point[score.node] = value
        inside = [
            builder.less(key, self.extent(sweep.keys)) if masked else builder.true
            for _, key in places
        ]
        weights = self.weigh(ScoreEvaluator(builder, at), inside, masked)
        if sweep.values is not None:
            self.weights.write([builder.cast(weight, sweep.dtype) for weight in weights])
            tile = self.stages[sweep.values].tile(turn, within, self.first_column, turned=True)
            self.sums.multiply(self.weights.memory, tile, plan.part, adds=True)
        else:
            self.sums.write(by_rows(self.combine, weights, self.sums.read()))

    def weigh(self, evaluator: Evaluator, inside: list[Value], masked: bool) -> list[Value]:
        """Where a mask is at work, scores are rounded as written, since it may count on that."""
        sweep, where = self.sweep, self.builder.where

        def form(uop: UOp) -> UOp:
            exact = masked and self.masks.idle
            return uop if exact else unrounded(uop.substitute(self.masks.unmasked))

        def kept(values: list[Value], otherwise: float) -> list[Value]:
            return [
                where(*pair, self.number(otherwise)) for pair in zip(inside, values, strict=True)
            ]

        factors = []
        if sweep.factors:
            rest = form(product(each.cast(FLOAT) for each in sweep.factors))
            factors.append(kept(evaluator.values(rest, FLOAT), self.identity))
        if sweep.softmax:
            score, scale = form(sweep.softmax.score), 1.0
            if score.op is Ops.MUL and score.src[1].op is Ops.CONST and score.src[1].arg > 0:
                score, scale = score.src[0], score.src[1].arg
            bare = score is sweep.scores[0].node
            factors.append(
                self.softmax(kept(evaluator.values(score, FLOAT), -math.inf), scale, bare)
            )
        return [functools.reduce(self.op("mul"), each) for each in zip(*factors, strict=True)]

    def softmax(self, scores: list[Value], scale: float, bare: bool) -> list[Value]:
        """Of `scale` times the scores. Unless they are `bare` products they may be near the end of
        float32's range, and are lowered before they are multiplied."""
        assert self.sweep.softmax
        builder, rate, before = self.builder, self.sweep.softmax.rate, self.peaks.read()
        mul, sub, most, fma, power = map(self.op, ("mul", "sub", "max", "fma", "exp2_ftz"))
        peaks = [
            mul(builder.across(p, most, 1, 4), self.number(scale)) for p in by_rows(most, scores)
        ]
        for store in self.sweep.stores[1:2]:  # others will take the total as relative to this
            peaks = [builder.cast(builder.cast(p, store.src[0].dtype), FLOAT) for p in peaks]
        slack = self.number(SLACK / rate if len(self.sweep.stores) == 1 else 0)
        rises = [
            builder.pure("lt", dtypes.bool, slack, sub(*pair))
            for pair in zip(peaks, before, strict=True)
        ]
        peaks = list(map(builder.where, rises, peaks, before))
        with builder.only_if(self.op("or")(*rises)):
            repairs = [
                power(mul(sub(*pair), self.number(rate)))
                for pair in zip(self.peaks.read(), peaks, strict=True)
            ]
            sums = self.sums.read()
            rows = [i // 2 % 2 for i in range(len(sums))] if self.sweep.columns else range(2)
            self.sums.write([mul(each, repairs[row]) for each, row in zip(sums, rows, strict=True)])
            self.totals.write(list(map(mul, self.totals.read(), repairs)))
            self.peaks.write(peaks)
        weights = []
        for i, score in enumerate(scores):
            lowering = mul(peaks[i // 2 % 2], self.number(-rate if bare else -1))
            exponent = fma(score, self.number(scale * rate if bare else scale), lowering)
            weights.append(power(exponent if bare else mul(exponent, self.number(rate))))
        self.totals.write(by_rows(self.op("add"), weights, self.totals.read()))
        return weights

    def finish(self) -> None:
        builder, sweep, sums = self.builder, self.sweep, self.sums.read()
        at: list[dict[UOp, Number]] = [dict(each) for each in self.at]
        exist = [builder.less(row, self.extent((sweep.row,))) for row in self.rows]
        once = [builder.all((each, builder.less(self.leads, Sum(1)))) for each in exist]
        if sweep.softmax:
            for point, peak, total in zip(at, self.peaks.read(), self.totals.read(), strict=True):
                point[sweep.softmax.peak] = peak
                point[sweep.softmax.total] = builder.across(total, self.op("add"), 1, 4)
        for store in sweep.stores[1:]:
            self.store(store, at, once)
        if not sweep.columns:
            totals = ({sweep.reduction: builder.across(each, self.combine, 1, 4)} for each in sums)
            self.store(sweep.stores[0], [a | b for a, b in zip(at, totals, strict=True)], once)
            return
        results, gates = [], []
        for (row, column), total in zip(self.elements(self.plan.columns), sums, strict=True):
            column = column.plus(self.first_column)
            results.append(at[row] | self.point(sweep.columns, column) | {sweep.reduction: total})
            gates.append(
                builder.all((exist[row], builder.less(column, self.extent(sweep.columns))))
            )
        self.store(sweep.stores[0], results, gates)


def by_rows(
    combine: Callable[[Value, Value], Value], values: list[Value], first: Sequence[Value] = ()
) -> list[Value]:
    """Combines a thread's elements in each of its two rows."""
    rows = ([each for i, each in enumerate(values) if i // 2 % 2 == row] for row in range(2))
    return [functools.reduce(combine, [*first[i : i + 1], *row]) for i, row in enumerate(rows)]

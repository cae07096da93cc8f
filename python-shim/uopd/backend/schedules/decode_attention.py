"""Schedules attention from a few rows to many keys, which is bound by memory: a token's.

Several blocks share a row's keys. A few neighbouring threads take a key between them, and keep a
softmax of their own going. A block leaves its peak, its total and its sums, for the next kernel to
combine with the others'.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import LOWEST, Attention
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.chip import LOCAL_BYTES, THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import log2
from uopd.backend.ir.staging import Registers
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost

MOST_PARTS = 8  # with more, combining them is a kernel of its own
MOST_HELD = 32  # elements of its rows, in a thread
LOADED_BYTES = 128  # by a thread in a step
WAVES = THREADS // WAVE


class Plan(NamedTuple):
    run: int  # neighbouring elements of a key that a thread takes
    lanes: int  # threads that share a key
    rows: int  # of a block
    parts: int  # blocks that share those
    keys: int  # of a thread, in a step


class Parts(NamedTuple):
    """Where blocks leave their results: accesses, which have an axis for the part."""

    axis: UOp
    maximum: UOp
    total: UOp
    sums: UOp


def plan_of(attention: Attention, chip: Chip) -> Plan:
    if not attention.softmax or attention.values is None or len(attention.scores) > 1:
        raise UnsupportedError("it is no softmax of one score, with values")
    widths, itemsize = (
        (size(attention.scores[0].depth), points(attention.columns)),
        attention.values.dtype.itemsize,
    )
    run = math.gcd(16 // itemsize, *widths)
    lanes = min(1 << log2(max(widths) // run), WAVE)
    held = -(-max(widths) // (run * lanes)) * run
    if held > MOST_HELD:
        raise UnsupportedError("its heads are too wide")
    lines = size(attention.row) * points(attention.batch)
    most = min(MOST_HELD // held, LOCAL_BYTES // 4 // WAVES // (widths[1] + 4), size(attention.row))
    rows = max(min(-(-lines // chip.workgroups), most), 1)
    passes = -(-points(attention.keys) * lanes // THREADS)
    parts = max(min(chip.workgroups * rows // lines, passes // 2, MOST_PARTS), 1)
    keys = max(LOADED_BYTES // (2 * held * itemsize * (1 + rows // 3)), 1)
    return Plan(run, lanes, rows, parts, min(keys, -(-passes // parts)))


def cycles(attention: Attention, plan: Plan, chip: Chip) -> float:
    width = size(attention.scores[0].depth) + points(attention.columns)
    working = (plan.rows * (width + 16 * plan.lanes) + width) / chip.vector_multiply_adds
    key = max(working, width * attention.scores[0].keys.dtype.itemsize / cost.FETCHED_BYTES)
    blocks = -(-size(attention.row) // plan.rows) * points(attention.batch) * plan.parts
    block = 3 * cost.TRIP_CYCLES + points(attention.keys) / plan.parts * key
    return -(-blocks // chip.workgroups) * block


class Writer(Grid):
    def __init__(self, attention: Attention, plan: Plan, parts: Parts) -> None:
        super().__init__()
        assert attention.softmax and attention.values is not None
        builder, self.attention, self.plan, self.parts = self.builder, attention, plan, parts
        self.softmax, self.values, self.score = (
            attention.softmax,
            attention.values,
            attention.scores[0],
        )
        self.part = builder.grid(0, Sum(plan.parts))
        tile = builder.grid(1, self.tile_count((attention.row,), plan.rows))
        member = builder.grid(2, self.extent(attention.batch))
        self.batch = self.point(attention.batch, member) | {parts.axis: self.part}
        self.own = self.thread(self.part.plus(tile).plus(member), THREADS)
        self.group, self.lane = builder.divide(self.own, plan.lanes)
        self.top = tile.times(plan.rows)
        self.rows = [self.row(self.top.plus(i)) for i in range(plan.rows)]
        self.depths, self.columns = map(self.shares, (self.score.depth, *attention.columns))
        self.add, self.mul, self.most, self.fma = map(builder.op, ("add", "mul", "max", "fma"))

    def row(self, number: Sum) -> dict[UOp, Number]:
        return self.batch | self.point((self.attention.row,), number)

    def shares(self, axis: UOp) -> list[tuple[Sum, Value]]:
        """This thread's positions along it, and whether each exists."""
        run, lanes, runs = self.plan.run, self.plan.lanes, size(axis) // self.plan.run
        return [
            (
                self.at_most(number, runs - 1).times(run).plus(i),
                self.builder.less(number, Sum(runs)),
            )
            for number in map(self.lane.plus, range(0, runs, lanes))
            for i in range(run)
        ]

    def power(self, score: Value, maximum: Value) -> Value:
        op, rate = self.builder.op, self.builder.constant(FLOAT, self.softmax.rate)
        return op("exp2_ftz")(self.mul(op("sub")(score, maximum), rate))

    def along(
        self,
        value: UOp,
        axis: UOp,
        at: Sequence[dict[UOp, Number]],
        shares: list[tuple[Sum, Value]],
    ) -> list[list[Value]]:
        """For each point, this thread's share of the value. What does not exist is zero."""
        evaluator = Evaluator(self.builder, [each | {axis: i} for each in at for i, _ in shares])
        values, zero = iter(evaluator.values(value, FLOAT)), self.builder.constant(FLOAT, 0)
        return [
            [self.builder.where(exists, next(values), zero) for _, exists in shares] for _ in at
        ]

    def write(self) -> Program:
        builder, plan = self.builder, self.plan
        self.queries = self.along(self.score.rows, self.score.depth, self.rows, self.depths)
        self.states = [Registers(builder, FLOAT, 2 + len(self.columns)) for _ in self.rows]
        for state in self.states:
            state.write([builder.constant(FLOAT, LOWEST), *state.read()[1:]])
        groups = THREADS // plan.lanes
        with builder.loop(
            self.tile_count(self.attention.keys, groups * plan.parts * plan.keys)
        ) as step:
            passes = (
                step.times(plan.keys).plus(i).times(plan.parts).plus(self.part)
                for i in range(plan.keys)
            )
            self.take_step([self.group.plus(each, groups) for each in passes])
        self.finish()
        return builder.program

    def take_step(self, numbers: list[Sum]) -> None:
        """Past the last key it reads that again, which is in cache, and gives it no weight."""
        builder, attention, extent = self.builder, self.attention, self.extent(self.attention.keys)
        inside = [builder.less(number, extent) for number in numbers]
        last, most = builder.integer(extent.plus(-1)), points(attention.keys) - 1
        kept = (
            builder.where(c, builder.integer(n), last) for c, n in zip(inside, numbers, strict=True)
        )
        at = [self.batch | self.point(attention.keys, self.clamped(Sum.of(n), most)) for n in kept]
        keys = self.along(self.score.keys, self.score.depth, at, self.depths)
        values = self.along(self.values, attention.columns[0], at, self.columns)
        for row, query, state in zip(self.rows, self.queries, self.states, strict=True):
            dots = (
                builder.across(self.dot(query, key), self.add, 1, self.plan.lanes) for key in keys
            )
            evaluator = Evaluator(
                builder, [row | p | {self.score.node: d} for p, d in zip(at, dots, strict=True)]
            )
            nothing = builder.constant(FLOAT, -math.inf)
            scores = [
                builder.where(*pair, nothing)
                for pair in zip(inside, evaluator.values(self.softmax.score, FLOAT), strict=True)
            ]
            before, total, *sums = state.read()
            maximum = functools.reduce(self.most, scores, before)
            rescale, weights = (
                self.power(before, maximum),
                [self.power(each, maximum) for each in scores],
            )
            total = functools.reduce(self.add, weights, self.mul(total, rescale))
            for factor in attention.factors:
                weights = list(map(self.mul, weights, evaluator.values(factor, FLOAT)))
            columns = zip(sums, zip(*values, strict=True), strict=True)
            state.write(
                [maximum, total, *(self.dot([rescale, *weights], [s, *c]) for s, c in columns)]
            )

    def dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        total = self.mul(left[0], right[0])
        for pair in zip(left[1:], right[1:], strict=True):
            total = self.fma(*pair, total)
        return total

    def finish(self) -> None:
        """Groups combine their states within a wave by shuffles, and waves in local memory."""
        builder, plan, width = self.builder, self.plan, points(self.attention.columns)
        pitch, groups = width + 4, (plan.lanes, WAVE)
        memory = builder.pinned("local", FLOAT, plan.rows * WAVES * pitch)
        wave, lane = builder.divide(self.own, WAVE)
        first, leads = builder.less(lane, Sum(plan.lanes)), builder.less(lane, Sum(1))
        for held, state in enumerate(self.states):
            own, *rest = state.read()
            rescale = self.power(own, maximum := builder.across(own, self.most, *groups))
            total, *sums = (
                builder.across(self.mul(each, rescale), self.add, *groups) for each in rest
            )
            start = wave.plus(held * WAVES).times(pitch)
            cells = [start.plus(4).plus(i) for i, _ in self.columns]
            builder.store(memory, cells, sums, [builder.all((first, e)) for _, e in self.columns])
            builder.store(memory, [start, start.plus(1)], [maximum, total], [leads] * 2)
        builder.effect("barrier")
        for number in map(self.own.plus, range(0, plan.rows * width, THREADS)):
            with builder.only_if(builder.less(number, Sum(plan.rows * width))):
                row, column = builder.divide(self.at_most(number, plan.rows * width - 1), width)
                starts = [row.times(WAVES).plus(i).times(pitch) for i in range(WAVES)]
                cells = [
                    start.plus(i) for start in starts for i in (Sum(0), Sum(1), column.plus(4))
                ]
                found = builder.load(memory, FLOAT, cells)
                self.leave(self.top.plus(row), column, found[::3], found[1::3], found[2::3])

    def leave(self, row: Sum, column: Sum, maxima: list[Value], *others: list[Value]) -> None:
        builder, at = self.builder, self.row(row) | {self.attention.columns[0]: column}
        maximum = functools.reduce(self.most, maxima)
        rescales = [self.power(each, maximum) for each in maxima]
        exists = builder.less(row, self.extent((self.attention.row,)))
        once = builder.all((exists, builder.less(column, Sum(1))))
        results = maximum, *(self.dot(rescales, each) for each in others)
        for place, value, gate in zip(self.parts[1:], results, (once, once, exists), strict=True):
            self.store(
                place.store(self.attention.reduction),
                [at | {self.attention.reduction: value}],
                [gate],
            )

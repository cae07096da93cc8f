"""Schedules attention on a CPU. Each thread holds a few rows, so a softmax needs no other thread.

A block goes along the keys a step at a time. It multiplies its rows with them, makes weights of the
scores, and multiplies those with the values, all within the first cache.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import LOWEST, Attention, Score
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.factors import product
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import Operand
from uopd.backend.ir.block_mask import LIVE, BlockMask
from uopd.backend.ir.simd import FLOAT, PRIVATE_FLOATS, Simd, Span, tile_height
from uopd.backend.ir.softmax import SoftmaxInProgram
from uopd.backend.ir.tile import ZERO
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Phase, Work

KEYS = 48  # of a step, which tiles of any height divide
WIDEST = 256  # a step's keys or values must fit in local memory
WEIGHT_CYCLES = 12  # for a softmax's exponential


class Plan(NamedTuple):
    width: int  # of a SIMD group
    vectors: int  # rows of a thread

    @property
    def rows(self) -> int:
        return self.width * self.vectors


def plan_of(attention: Attention, chip: Chip) -> Plan:
    widths = [points(attention.columns), *(size(score.depth) for score in attention.scores)]
    most = PRIVATE_FLOATS // (sum(widths) + (len(widths) + 2) * 2 * KEYS)
    if not most or 2 * size(attention.row) <= chip.simd_width or max(widths) > WIDEST:
        raise UnsupportedError("it has few rows, or its heads are too wide")
    plans = (
        Plan(chip.simd_width, n) for n in range(min(most, 4 if chip.simd_width > 8 else 2), 0, -1)
    )
    return min(plans, key=lambda plan: work_of(attention, plan, chip).cycles)


def work_of(attention: Attention, plan: Plan, chip: Chip) -> Work:
    depth = points(attention.columns) + sum(size(score.depth) for score in attention.scores)
    key = depth * (plan.vectors / 2 + 0.3) + plan.vectors * (WEIGHT_CYCLES + attention.work / 2)
    blocks = ceildiv(size(attention.row), plan.rows) * points(attention.batch)
    instructions = points(attention.keys) * key + depth * plan.rows
    return Work(chip, blocks, (Phase(instructions=instructions),))


class Writer(Simd):
    def __init__(self, attention: Attention, plan: Plan, block_mask: BlockMask | None) -> None:
        super().__init__(plan.width)
        builder, self.attention, self.block_mask, self.vectors = (
            self.builder,
            attention,
            block_mask,
            plan.vectors,
        )
        self.online = SoftmaxInProgram(builder, attention.softmax.rate if attention.softmax else 1)
        # Under a causal mask later rows take longer, so a core gets those of whole heads.
        self.tile = builder.grid(0, self.tile_count((attention.row,), plan.rows))
        self.at = self.point(attention.batch, builder.grid(1, self.extent(attention.batch)))
        self.first_row = self.own.plus(self.tile, plan.rows)
        self.rows = [self.first_row.plus(i * plan.width) for i in range(plan.vectors)]
        self.height = min(tile_height(plan.width, plan.vectors), points(attention.keys))
        self.queries = [
            self.private(size(score.depth) * plan.vectors) for score in attention.scores
        ]
        # Before a step's scores there is room for those of a tile that overlaps the last step.
        self.scores = [self.private((self.height + KEYS) * plan.vectors) for _ in attention.scores]
        self.weights = self.private(KEYS * plan.vectors)
        self.sums = self.private(points(attention.columns) * plan.vectors)
        self.maxima, self.totals = self.private(plan.vectors), self.private(plan.vectors)

    def line(self, memory: Value, number: Sum = ZERO) -> list[Value]:
        return self.load(memory, number.times(self.vectors), self.vectors)

    def write_line(self, memory: Value, values: Sequence[Value], number: Sum = ZERO) -> None:
        self.keep(memory, number.times(self.vectors), values)

    def fill(self, memory: Value, number: float) -> None:
        self.write_line(memory, [self.builder.constant(FLOAT, number)] * self.vectors)

    def write(self) -> Program:
        builder, attention = self.builder, self.attention
        for score, memory in zip(attention.scores, self.queries, strict=True):
            with builder.loop(Sum(size(score.depth))) as k:
                evaluator = self.along(self.at | {score.depth: k}, (attention.row,), self.rows)
                self.write_line(memory, evaluator.values(score.rows, FLOAT), k)
        self.fill(self.maxima, LOWEST)
        self.fill(self.sums, -math.inf if attention.reduction.arg is Ops.MAX else 0)
        with builder.loop(self.tile_count(attention.keys, KEYS)) as step, self.if_live(step):
            first = step.times(KEYS)
            count = self.clamped(self.extent(attention.keys).plus(first, -1), KEYS)
            for each in zip(attention.scores, self.queries, self.scores, strict=True):
                self.find_scores(*each, first, count)
            rescales = self.find_maxima(first, count) if attention.softmax else None
            self.find_weights(first, count)
            if attention.values is not None:
                self.add_values(attention.values, first, count, rescales)
        self.finish()
        return builder.program

    @contextlib.contextmanager
    def if_live(self, step: Sum) -> Iterator[None]:
        if (block_mask := self.block_mask) is None:
            yield
            return
        at = self.at | {block_mask.tile: self.tile, block_mask.step: step}
        (live,) = self.evaluator(self.builder, [at]).values(
            (block_mask.entry & LIVE).ne(0), dtypes.bool
        )
        with self.builder.only_if(live):
            yield

    def find_scores(
        self, score: Score, queries: Value, scores: Value, first: Sum, count: Sum
    ) -> None:
        builder, attention, height, depth = (
            self.builder,
            self.attention,
            self.height,
            size(score.depth),
        )
        held = min(KEYS, points(attention.keys))
        start = self.at_most(first, points(attention.keys) - held)
        keys = Span(attention.keys, start, held), Span((score.depth,), Sum(0), depth)
        key_at = self.shared(Operand(score.keys, ()), self.at, *keys)
        with builder.loop(builder.divide(count.plus(height - 1), height)[0]) as tile:
            top = self.clamped(first.plus(tile, height).plus(start, -1), held - height)
            totals = self.multiply(
                [self.zero] * (height * self.vectors),
                Sum(depth),
                lambda k: [key_at(top.plus(i), k) for i in range(height)],
                functools.partial(self.line, queries),
            )
            slot = self.clamped(top.plus(start).plus(first, -1).plus(height), KEYS)
            self.write_line(scores, totals, slot)

    def evaluated(self, uop: UOp, first: Sum, key: Sum) -> list[Value]:
        """Evaluates it at one key, for each of the thread's rows."""
        attention = self.attention
        at = self.at | self.point(attention.keys, first.plus(key))
        evaluator = self.along(at, (attention.row,), self.rows)
        for score, memory in zip(attention.scores, self.scores, strict=True):
            evaluator.known[score.node] = [*self.line(memory, key.plus(self.height))]
        return evaluator.values(uop, FLOAT)

    def find_maxima(self, first: Sum, count: Sum) -> list[Value]:
        """Leaves the softmax's scores in place of the weights. Returns the sums' rescales."""
        assert self.attention.softmax
        builder, before = self.builder, self.line(self.maxima)
        with builder.loop(count) as key:
            self.write_line(
                self.weights,
                scores := self.evaluated(self.attention.softmax.score, first, key),
                key,
            )
            self.write_line(
                self.maxima, list(map(self.online.larger, self.line(self.maxima), scores))
            )
        rescales = list(map(self.online.weight, before, self.line(self.maxima)))
        for memory in [self.totals] if self.attention.columns else [self.totals, self.sums]:
            self.write_line(memory, list(map(builder.op("mul"), self.line(memory), rescales)))
        return rescales

    def find_weights(self, first: Sum, count: Sum) -> None:
        builder, attention, maxima = self.builder, self.attention, self.line(self.maxima)
        with builder.loop(count) as key:
            factors = []
            if attention.softmax:
                powers = list(map(self.online.weight, self.line(self.weights, key), maxima))
                self.write_line(self.totals, list(map(builder.add, self.line(self.totals), powers)))
                factors.append(self.online.lowered(powers, attention.softmax.headroom))
            if attention.factors:
                rest = product(each.cast(FLOAT) for each in attention.factors)
                factors.append(self.evaluated(rest, first, key))
            weights = [functools.reduce(builder.op("mul"), f) for f in zip(*factors, strict=True)]
            if attention.columns:
                self.write_line(self.weights, weights, key)
            else:
                combine = self.online.larger if attention.reduction.arg is Ops.MAX else builder.add
                self.write_line(self.sums, list(map(combine, self.line(self.sums), weights)))

    def add_values(self, values: UOp, first: Sum, count: Sum, rescales: list[Value] | None) -> None:
        builder, attention, columns = self.builder, self.attention, points(self.attention.columns)
        most = tile_height(self.width, self.vectors)
        height = max(n for n in range(1, most + 1) if columns % n == 0)
        spans = Span(attention.keys, first, KEYS), Span(attention.columns, Sum(0), columns)
        value_at = self.shared(Operand(values, ()), self.at, *spans)
        with builder.loop(Sum(columns // height)) as tile:
            sums = self.load(self.sums, tile.times(height * self.vectors), height * self.vectors)
            sums = self.multiply(
                list(map(builder.op("mul"), sums, rescales * height)) if rescales else sums,
                count,
                lambda key: [value_at(key, tile.times(height).plus(i)) for i in range(height)],
                functools.partial(self.line, self.weights),
            )
            self.write_line(self.sums, sums, tile.times(height))

    def finish(self) -> None:
        builder, attention = self.builder, self.attention
        with builder.loop(Sum(self.vectors)) as vector:
            row = self.first_row.plus(vector, self.width)
            at = self.at | self.point((attention.row,), row)
            exists = [builder.less(row, self.extent((attention.row,)))]
            if attention.softmax:
                (at[attention.softmax.maximum],) = self.load(self.maxima, vector)
                (at[attention.softmax.total],) = self.load(self.totals, vector)
            for store in attention.stores:
                wide = attention.reduction in store.backward_slice
                with builder.loop(Sum(points(attention.columns) if wide else 1)) as column:
                    (total,) = self.load(self.sums, vector.plus(column, self.vectors))
                    place = (
                        at | self.point(attention.columns, column) | {attention.reduction: total}
                    )
                    self.store(store, [place], exists)

"""Schedules decode attention: from a few rows to many keys, which is bound by memory.

Several blocks share a row's keys. A few neighbouring threads take a key between them, and keep an
online softmax of their own. A block merges those, and leaves the result for the next kernel to
merge with the other blocks'. If the keys are ragged, it goes only as far as its own.
decode_attention_mma has other steps, for several rows in halves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import LOWEST, Attention
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.chip import LOCAL_BYTES, THREADS, VECTOR_BYTES, WAVE, Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import log2
from uopd.backend.ir.softmax import Partial, SoftmaxInProgram
from uopd.backend.ir.tile import Registers
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Phase, Work
from uopd.backend.schedules.matmul_common import matrix_unit

MOST_PARTS = 8  # with more, merging them is a kernel of its own
MOST_HELD = 32  # elements of its rows, in a thread
LOADED_BYTES = 128  # by a thread in a step
WAVES = THREADS // WAVE
HEADER = 4  # floats before a wave's sums in local memory: its maximum, its total, and padding
MOST_REREAD_BYTES = 8 << 20  # of keys and values, if each row is to read them by itself
MMA, MMA_KEYS, MMA_WIDEST, QUAD, QUADS, RUN = "nv_k16", 16, 128, 4, 8, 8

Share = list[tuple[Sum, Value]]  # a thread's positions along an axis, and whether each exists


class Plan(NamedTuple):
    run: int  # neighbouring elements of a key that a thread takes
    lanes: int  # threads that share a key
    rows: int  # of a block
    parts: int  # blocks that share those
    keys: int  # of a thread, in a step
    on_mma: bool

    def __str__(self) -> str:
        return f"decode_{'mma_' if self.on_mma else ''}{self.rows}x{self.parts}"


def plan_of(attention: Attention, chip: Chip) -> Plan:
    if not attention.softmax or attention.values is None or len(attention.scores) > 1:
        raise UnsupportedError("it is no softmax of one score, with values")
    depth, width = size(attention.scores[0].depth), points(attention.columns)
    itemsize = attention.values.dtype.itemsize
    run = math.gcd(VECTOR_BYTES // itemsize, depth, width)
    lanes = min(1 << log2(max(depth, width) // run), WAVE)
    held = ceildiv(max(depth, width), run * lanes) * run
    if held > MOST_HELD:
        raise UnsupportedError("its heads are too wide")
    all_rows = size(attention.row) * points(attention.batch)
    room = LOCAL_BYTES // FLOAT.itemsize // WAVES // (HEADER + width)
    most_rows = min(MOST_HELD // held, room, size(attention.row))
    are_long = points(attention.keys) * (depth + width) * itemsize > MOST_REREAD_BYTES
    least_parts = MOST_PARTS if are_long and attention.length is None else 1
    rows = max(min(ceildiv(all_rows * least_parts, chip.workgroups), most_rows), 1)
    passes = ceildiv(points(attention.keys) * lanes, THREADS)
    parts = max(min(chip.workgroups * rows // all_rows, passes // 2, MOST_PARTS), 1)
    keys = max(LOADED_BYTES // (2 * held * itemsize * (1 + rows // 3)), 1)
    on_mma = rows > 1 and fits_mma(attention, chip)
    return Plan(run, lanes, rows, parts, min(keys, ceildiv(passes, parts)), on_mma)


def fits_mma(attention: Attention, chip: Chip) -> bool:
    depth, width = size(attention.scores[0].depth), points(attention.columns)
    unit = matrix_unit(attention.dtype, chip) if attention.in_halves else None
    in_runs = not (depth % (QUAD * RUN) or width % (QUADS * RUN))
    return bool(unit and unit.name == MMA and in_runs and max(depth, width) <= MMA_WIDEST)


def work_of(attention: Attention, plan: Plan, chip: Chip) -> Work:
    width = size(attention.scores[0].depth) + points(attention.columns)
    keys = points(attention.keys) / plan.parts
    by_rows = 0 if plan.on_mma else plan.rows * (width + 16 * plan.lanes)
    passing = Phase(
        instructions=keys * (by_rows + width),
        fetched_bytes=keys * width * attention.scores[0].keys.dtype.itemsize,
    )
    blocks = ceildiv(size(attention.row), plan.rows) * points(attention.batch) * plan.parts
    return Work(chip, blocks, (Phase(trips=3), passing))


class Writer(Grid):
    """A block leaves its maximum, its total and its sums in three `places`, which move with the
    axis for the `part`. How its waves take their steps is left to a subclass."""

    def __init__(self, attention: Attention, plan: Plan, part: UOp, places: list[UOp]) -> None:
        super().__init__()
        assert attention.softmax and attention.values is not None
        builder, self.attention, self.plan, self.places = self.builder, attention, plan, places
        self.softmax, self.values, self.score = (
            attention.softmax,
            attention.values,
            attention.scores[0],
        )
        self.online = SoftmaxInProgram(builder, attention.softmax.rate)
        self.part = builder.grid(0, Sum(plan.parts))
        tile = builder.grid(1, self.tile_count((attention.row,), plan.rows))
        member = builder.grid(2, self.extent(attention.batch))
        self.batch = self.point(attention.batch, member) | {part: self.part}
        self.own = self.thread(self.part.plus(tile).plus(member), THREADS)
        self.top = tile.times(plan.rows)
        self.length = self.own_length()

    def own_length(self) -> Sum:
        """Counts this block's keys. Its threads must agree on a length that they read."""
        builder, extent = self.builder, self.extent(self.attention.keys)
        if self.attention.length is None:
            return extent
        (length,) = Evaluator(builder, [self.batch]).sums(self.attention.length)
        shorter = builder.either(builder.less(length, extent), length, extent)
        agreed = builder.pinned("broadcast", dtypes.int32, builder.integer(shorter))
        return self.clamped(Sum.of(agreed), points(self.attention.keys))

    def row(self, number: Sum) -> dict[UOp, Number]:
        return self.batch | self.point((self.attention.row,), number)

    def write(self) -> Program:
        """Only the last step can pass the last key, and so only that one is masked."""
        builder, per_step = self.builder, self.start() * self.plan.parts
        whole, rest = builder.divide(self.length, per_step)
        if whole.bounds()[1]:
            with builder.loop(whole) as step:
                self.take_step(step, is_masked=False)
        if rest.bounds()[1]:
            with builder.loop(builder.divide(rest.plus(per_step - 1), per_step)[0]):
                self.take_step(whole, is_masked=True)
        self.finish()
        return builder.program

    def start(self) -> int:
        """Loads the queries, and says how many keys the block takes in a step."""
        raise NotImplementedError

    def take_step(self, step: Sum, is_masked: bool) -> None:
        raise NotImplementedError

    def deposit(self) -> None:
        """Puts the wave's partial for each row in local memory."""
        raise NotImplementedError

    def keys_at(
        self, numbers: list[Sum], is_masked: bool
    ) -> tuple[list[Value], list[dict[UOp, Number]]]:
        """Says which exist, and where to read. Past the last key that is read again, from cache."""
        builder, keys, extent = self.builder, self.attention.keys, self.length
        inside, at = [builder.less(n, extent) if is_masked else builder.true for n in numbers], []
        for number, exists in zip(numbers, inside, strict=True):
            kept = builder.where(exists, builder.integer(number), builder.integer(extent.plus(-1)))
            at.append(self.batch | self.point(keys, self.clamped(Sum.of(kept), points(keys) - 1)))
        return inside, at

    def scores(
        self,
        row: dict[UOp, Number],
        at: list[dict[UOp, Number]],
        inside: list[Value],
        dots: list[Value],
    ) -> tuple[Evaluator, list[Value]]:
        """A key that does not exist gets no weight."""
        builder = self.builder
        scored = [row | key | {self.score.node: dot} for key, dot in zip(at, dots, strict=True)]
        evaluator, nothing = Evaluator(builder, scored), builder.constant(FLOAT, -math.inf)
        scores = zip(inside, evaluator.values(self.softmax.score, FLOAT), strict=True)
        return evaluator, [builder.where(exists, score, nothing) for exists, score in scores]

    def existing(self, inside: list[Value], by_key: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """Gives zeros for a key that does not exist, whose weight would make NaN of an infinity."""
        builder = self.builder
        return [
            [builder.where(exists, each, builder.constant(each.dtype, 0)) for each in values]
            for exists, values in zip(inside, by_key, strict=True)
        ]

    def weighed(
        self, weights: list[Value], inside: list[Value], evaluator: Evaluator
    ) -> list[Value]:
        """Returns the weights as they multiply the values."""
        weights = self.online.lowered(weights, self.softmax.headroom)
        for factor in self.attention.factors:
            factors = self.existing(inside, [[each] for each in evaluator.values(factor, FLOAT)])
            weights = list(map(self.builder.op("mul"), weights, itertools.chain(*factors)))
        return weights

    def deposit_at(self, row: Sum) -> Sum:
        return self.builder.divide(self.own, WAVE)[0].plus(row, WAVES).times(self.pitch)

    def deposit_header(self, row: Sum, maximum: Value, total: Value, gate: Value) -> None:
        start = self.deposit_at(row)
        self.builder.store(self.memory, [start, start.plus(1)], [maximum, total], [gate] * 2)

    def deposit_sums(
        self, row: Sum, columns: Sequence[Sum], sums: Sequence[Value], gates: Sequence[Value]
    ) -> None:
        cells = [self.deposit_at(row).plus(HEADER).plus(column) for column in columns]
        self.builder.store(self.memory, cells, sums, gates)

    def finish(self) -> None:
        """Waves merge their partials in local memory."""
        builder, plan, width = self.builder, self.plan, points(self.attention.columns)
        self.pitch, results = HEADER + width, plan.rows * width
        self.memory = builder.pinned("local", FLOAT, plan.rows * WAVES * self.pitch)
        self.deposit()
        builder.effect("barrier")
        for number in map(self.own.plus, range(0, results, THREADS)):
            with builder.only_if(builder.less(number, Sum(results))):
                row, column = builder.divide(self.at_most(number, results - 1), width)
                starts = [row.times(WAVES).plus(i).times(self.pitch) for i in range(WAVES)]
                offsets = Sum(0), Sum(1), column.plus(HEADER)
                found = builder.load(
                    self.memory, FLOAT, [s.plus(i) for s in starts for i in offsets]
                )
                partials = [
                    Partial(found[i], found[i + 1 : i + 3]) for i in range(0, len(found), 3)
                ]
                self.leave(self.top.plus(row), column, self.online.merged(partials))

    def leave(self, row: Sum, column: Sum, partial: Partial[Value]) -> None:
        builder, attention = self.builder, self.attention
        at, mark = self.row(row) | {attention.columns[0]: column}, attention.reduction
        exists = builder.less(row, self.extent((attention.row,)))
        once = builder.all((exists, builder.less(column, Sum(1))))
        values = partial.maximum, *partial.sums
        for place, value, gate in zip(self.places, values, (once, once, exists), strict=True):
            self.store(place.store(mark), [at | {mark: value}], [gate])


class FmaWriter(Writer):
    def share_of(self, axis: UOp) -> Share:
        run, runs = self.plan.run, size(axis) // self.plan.run
        share: Share = []
        for number in map(self.lane.plus, range(0, runs, self.plan.lanes)):
            first, exists = (
                self.at_most(number, runs - 1).times(run),
                self.builder.less(number, Sum(runs)),
            )
            share += [(first.plus(i), exists) for i in range(run)]
        return share

    def along(
        self, value: UOp, axis: UOp, at: Sequence[dict[UOp, Number]], share: Share
    ) -> list[list[Value]]:
        """Gives this thread's share of the value at each point. What does not exist is zero."""
        evaluator = Evaluator(self.builder, [each | {axis: i} for each in at for i, _ in share])
        values, zero = iter(evaluator.values(value, FLOAT)), self.builder.constant(FLOAT, 0)
        return [[self.builder.where(exists, next(values), zero) for _, exists in share] for _ in at]

    def start(self) -> int:
        builder, plan = self.builder, self.plan
        self.group, self.lane = builder.divide(self.own, plan.lanes)
        self.rows = [self.row(self.top.plus(i)) for i in range(plan.rows)]
        self.depths, self.columns = map(self.share_of, (self.score.depth, *self.attention.columns))
        self.queries = self.along(self.score.rows, self.score.depth, self.rows, self.depths)
        self.states = [Registers(builder, FLOAT, 2 + len(self.columns)) for _ in self.rows]
        for state in self.states:
            state.write([builder.constant(FLOAT, LOWEST), *state.read()[1:]])
        return THREADS // plan.lanes * plan.keys

    def take_step(self, step: Sum, is_masked: bool) -> None:
        builder, plan, online = self.builder, self.plan, self.online
        add, mul, groups = builder.op("add"), builder.op("mul"), THREADS // plan.lanes
        passes = (
            self.part.plus(step.times(plan.keys).plus(i), plan.parts) for i in range(plan.keys)
        )
        inside, at = self.keys_at([self.group.plus(each, groups) for each in passes], is_masked)
        keys = self.along(self.score.keys, self.score.depth, at, self.depths)
        values = self.existing(
            inside, self.along(self.values, self.attention.columns[0], at, self.columns)
        )
        for row, query, state in zip(self.rows, self.queries, self.states, strict=True):
            dots = [builder.shuffle_reduce(online.dot(query, k), add, 1, plan.lanes) for k in keys]
            evaluator, scores = self.scores(row, at, inside, dots)
            before, total, *sums = state.read()
            maximum, (rescale, *weights) = online.weights([before, *scores])
            total = functools.reduce(add, weights, mul(total, rescale))
            weights = self.weighed(weights, inside, evaluator)
            columns = zip(sums, *values, strict=True)
            state.write([maximum, total, *(online.dot([rescale, *weights], c) for c in columns)])

    def deposit(self) -> None:
        """Groups first merge their partials within the wave, by shuffles."""
        builder, lanes = self.builder, self.plan.lanes
        _, lane = builder.divide(self.own, WAVE)
        in_first_group, leads = builder.less(lane, Sum(lanes)), builder.less(lane, Sum(1))
        gates = [builder.all((in_first_group, exists)) for _, exists in self.columns]
        for row, state in enumerate(self.states):
            own, *rest = state.read()
            maximum, (total, *sums) = self.online.across_lanes(Partial(own, rest), lanes, WAVE)
            self.deposit_sums(Sum(row), [column for column, _ in self.columns], sums, gates)
            self.deposit_header(Sum(row), maximum, total, leads)

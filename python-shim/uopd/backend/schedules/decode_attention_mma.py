"""Takes decode attention's steps on NVIDIA's `mma`, for up to 8 rows in halves.

A wave takes 16 keys in a step, straight from memory into the registers that `mma` reads. Its
threads form 8 quads, and each holds:

                  for its quad's number      for its own place in the quad
    queries, A    a row                      runs along the depth
    keys, B       a key of each 8            the same runs
    scores        a row                      two keys of each 8
    values, A     runs of columns            the same keys
    weights, B    a row                      the same keys
    sums          the same columns           two rows

So the second product is the transpose of attention's, and the scores are its B as they lie.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import LOWEST
from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.chip import WAVE
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.tile import Registers
from uopd.backend.ir.values import Sum, Value
from uopd.backend.schedules.decode_attention import MMA, MMA_KEYS, QUAD, QUADS, RUN, WAVES, Writer

# A's upper 8 rows would be idle. They take the second half of each run, in the order of A's lanes.
BOTH_HALVES = 0, 1, 4, 5, 2, 3, 6, 7


class MmaWriter(Writer):
    def start(self) -> int:
        builder, width = self.builder, points(self.attention.columns)
        self.wave, lane = builder.divide(self.own, WAVE)
        self.quad, self.place = builder.divide(lane, QUAD)
        self.depths = self.runs(self.place, QUAD, size(self.score.depth))
        self.columns = self.runs(self.quad, QUADS, width)
        self.own_row = self.row(self.top.plus(self.at_most(self.quad, self.plan.rows - 1)))
        (self.queries,) = self.halves(
            self.score.rows, self.score.depth, [self.own_row], self.depths
        )
        self.sums = Registers(builder, FLOAT, 2 * len(self.columns))
        # The total and the maximum of the scores' row, and the maxima of the sums' two rows.
        self.state = Registers(builder, FLOAT, 4)
        self.state.write([builder.constant(FLOAT, each) for each in (0, LOWEST, LOWEST, LOWEST)])
        return WAVES * MMA_KEYS

    def runs(self, number: Sum, sharers: int, length: int) -> list[Sum]:
        starts = range(0, length, sharers * RUN)
        return [number.times(RUN).plus(start + i) for start in starts for i in range(RUN)]

    def halves(
        self, value: UOp, axis: UOp, at: Sequence[dict[UOp, Number]], share: list[Sum]
    ) -> list[Sequence[Value]]:
        evaluator = Evaluator(self.builder, [each | {axis: i} for each in at for i in share])
        values = evaluator.values(unwidened(value), self.attention.dtype)
        return [values[start : start + len(share)] for start in range(0, len(values), len(share))]

    def mma(self, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        operands = map(self.builder.stack, (a, b, sums))
        return self.builder.lanes(self.builder.pinned("wmma", FLOAT, *operands, MMA, lanes=4), 4)

    def dots(self, key: Sequence[Value]) -> list[Value]:
        """Gives this thread's two, of the 8 keys that the wave has."""
        first = second = [self.builder.constant(FLOAT, 0)] * 4
        for start in range(0, len(key), RUN):
            query = [self.queries[start + i] for i in BOTH_HALVES]
            first = self.mma(query, key[start : start + 4], first)
            second = self.mma(query, key[start + 4 : start + RUN], second)
        return list(map(self.builder.add, first[:2], second[2:]))

    def take_step(self, step: Sum, is_masked: bool) -> None:
        builder, attention, online = self.builder, self.attention, self.online
        add, mul = builder.op("add"), builder.op("mul")
        first = self.wave.plus(self.part.plus(step, self.plan.parts), WAVES).times(MMA_KEYS)
        _, read = self.keys_at([first.plus(self.quad).plus(eight) for eight in (0, 8)], is_masked)
        inside, at = self.keys_at(
            [first.plus(self.place, 2).plus(i) for i in (0, 1, 8, 9)], is_masked
        )
        keys = self.halves(self.score.keys, self.score.depth, read, self.depths)
        values = self.existing(
            inside, self.halves(self.values, attention.columns[0], at, self.columns)
        )

        dots = [dot for key in keys for dot in self.dots(key)]
        evaluator, scores = self.scores(self.own_row, at, inside, dots)
        total, before, *of_sums = self.state.read()
        own = functools.reduce(online.larger, scores)
        maximum = online.larger(before, builder.shuffle_reduce(own, online.larger, 1, QUAD))
        weights = [online.weight(score, maximum) for score in scores]
        total = functools.reduce(add, weights, mul(total, online.weight(before, maximum)))
        b = [
            builder.cast(each, attention.dtype) for each in self.weighed(weights, inside, evaluator)
        ]

        maxima = [self.of_row(self.place.times(2).plus(i), maximum) for i in (0, 1)]
        rescales = itertools.cycle(map(online.weight, of_sums, maxima))
        sums, summed = list(map(mul, self.sums.read(), rescales)), []
        for column in range(0, len(self.columns), 2):
            pairs = values[:2], values[2:]
            a = [key[column + i] for pair in pairs for i in (0, 1) for key in pair]
            summed += self.mma(a, b, sums[2 * column : 2 * column + 4])
        self.sums.write(summed)
        self.state.write([total, maximum, *maxima])

    def is_same(self, left: Sum, right: Sum) -> Value:
        builder = self.builder
        return builder.all((builder.less(left, right.plus(1)), builder.less(right, left.plus(1))))

    def of_row(self, row: Sum, maximum: Value) -> Value:
        """Fetches the maximum of a row from the quad that has its scores."""
        builder = self.builder
        nothing = builder.constant(FLOAT, -math.inf)
        offered = builder.where(self.is_same(self.quad, row), maximum, nothing)
        return builder.shuffle_reduce(offered, self.online.larger, QUAD, WAVE)

    def deposit(self) -> None:
        builder, rows, sums = self.builder, Sum(self.plan.rows), self.sums.read()
        own, maximum, _, _ = self.state.read()
        total = builder.shuffle_reduce(own, builder.op("add"), 1, QUAD)
        leads = builder.all((builder.less(self.place, Sum(1)), builder.less(self.quad, rows)))
        self.deposit_header(self.at_most(self.quad, self.plan.rows - 1), maximum, total, leads)
        for i in 0, 1:
            row = self.place.times(2).plus(i)
            gates = [builder.less(row, rows)] * len(self.columns)
            self.deposit_sums(
                self.at_most(row, self.plan.rows - 1), self.columns, sums[i::2], gates
            )

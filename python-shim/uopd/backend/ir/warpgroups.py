"""A persistent block of four warpgroups, each of which multiplies 64 rows by `wgmma`.

There is about one such block for each workgroup, and it takes many jobs in turn. They are dealt out
to and fro, so that if they get shorter, all workgroups are done together.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, spacing, vector_lanes
from uopd.backend.analysis.chip import WAVE, Chip
from uopd.backend.analysis.matrices import PANEL_BYTES
from uopd.backend.ir.expression import Point
from uopd.backend.ir.layout import log2
from uopd.backend.ir.pipeline import Block, Job
from uopd.backend.ir.tile import ZERO, Element, Share, Tile, number, traded
from uopd.backend.ir.values import Sum, Value

WARPGROUP, WARPGROUPS = 128, 4
LINES = 64  # of A, that a warpgroup multiplies
PANEL = PANEL_BYTES // 2  # of elements of 16 bits
MOST_COLUMNS = 128  # of a warpgroup's sums
STAGED_BYTES = 208 << 10  # the most that a program may have
USUAL_STAGED_BYTES = 144 << 10  # more would leave the workgroup little cache of its own
LONGEST_CYCLES = 200_000  # of a block with several jobs, since other clients wait for it
ROW_BYTES = 64  # that neighbouring threads should store side by side

# A wave's sums, as docs/programs.md has them: what each bit of a lane stands for, and of the
# first registers.
LANE_BITS = [("n", 1), ("n", 2), ("m", 0), ("m", 1), ("m", 2)]
REGISTER_BITS = [("n", 0), ("m", 3)]
ROW_BITS = [("m", bit) for bit in range(4)]


class Warpgroups(Block):
    def number_threads(self, block: Sum) -> None:
        builder = self.builder
        self.wave, self.lane = builder.divide(self.thread(block, WARPGROUP), WAVE)
        quad, self.in_quad = builder.divide(self.lane, 4)
        self.warpgroup = builder.bounded(0, WARPGROUPS - 1, "thread", 1, WARPGROUPS)
        self.own_rows = [quad.plus(self.wave, 16).plus(below) for below in (0, 8)]

    def elements(self, columns: int) -> list[tuple[int, Sum]]:
        """Says which of its two rows each of this thread's sums is in, and in which column."""
        first = self.in_quad.times(2)
        return [(i // 2 % 2, first.plus(i // 4 * 8 + i % 2)) for i in range(columns // 2)]

    def for_storing(
        self, values: Sequence[Value], target: UOp, along: UOp, keeps_rows: bool = False
    ) -> Iterator[tuple[Value, Element, Sum]]:
        """Takes the sums of a warpgroup's tile, whose columns move the target `along` an axis. Its
        threads trade them until each holds whole vectors, and its neighbours the next ones. Gives
        each sum with its bits of m, and its column."""
        columns, itemsize = 2 * len(values), target.dtype.itemsize
        group = math.gcd(columns, ROW_BYTES // itemsize if spacing(target, along) == 1 else 8)
        n = [("n", bit) for bit in range(log2(group))]
        in_lanes = n[log2(min(vector_lanes(target, along), group // 4)) :]
        entering = [bit for bit in in_lanes[::-1] if bit not in LANE_BITS]
        leaving = [bit for bit in LANE_BITS[: 2 if keeps_rows else None] if bit not in in_lanes]
        lane = dict(zip(LANE_BITS, self.unravel(self.lane, [2] * len(LANE_BITS)), strict=True))
        for first in range(0, columns, group):
            tile = Tile(Share(REGISTER_BITS + n[3:], lane), values[first // 2 :][: group // 2])
            for register, bit in zip(entering, leaving, strict=False):
                tile = traded(self.builder, tile, register, bit, 1 << LANE_BITS.index(bit))
            for value, element in zip(tile.values, tile.share.elements, strict=True):
                yield value, element, number(n, element, Sum(first))

    def deal(self, batch: Axes, counts: dict[str, Sum], cycles: float, chip: Chip) -> None:
        """`counts` has the number of tiles along "m" and "n", and of points in the "batch", with
        the one that changes fastest first. A job takes so many `cycles`."""
        builder, self.batch_axes, self.counts = self.builder, batch, counts
        most = math.prod(count.bounds()[1] for count in counts.values())
        self.seats = min(chip.workgroups, most)
        rounds = ceildiv(most, self.seats)
        blocks = ceildiv(rounds, max(int(LONGEST_CYCLES / cycles), 1))
        rounds_each = ceildiv(rounds, blocks)
        self.first_round = builder.grid(0, Sum(blocks)).times(rounds_each)
        self.seat = builder.grid(1, Sum(self.seats))
        self.number_threads(self.seat.plus(self.first_round))
        whole, rest = builder.divide(functools.reduce(self.times, counts.values()), self.seats)
        in_last = builder.bounded(0, 1, "cast", builder.less(self.place_in(whole), rest))
        self.job_count = self.clamped(whole.plus(in_last).plus(self.first_round, -1), rounds_each)

    def first_job(self) -> Job | None:
        return self.job_at(ZERO)

    def jobs(self) -> Iterator[Job]:
        with self.builder.loop(self.job_count) as self.job_number:
            job = self.job_at(self.job_number)
            yield replace(job, following=self.job_at(self.job_number.plus(1)))

    def job_at(self, number: Sum) -> Job:
        """Tiles along m come last first, since under a causal mask later rows take longer."""
        round_ = self.first_round.plus(number)
        digits = self.digits(
            self.place_in(round_).plus(round_, self.seats), [*self.counts.values()]
        )
        place, last = dict(zip(self.counts, digits, strict=True)), self.counts["m"].plus(-1)
        place["m"] = self.clamped(last.plus(place["m"], -1), last.bounds()[1])
        return Job(self.batch_at(place["batch"]), place, self.builder.less(number, self.job_count))

    def batch_at(self, number: Sum) -> Point:
        return self.point(self.batch_axes, number)

    def place_in(self, round_: Sum) -> Sum:
        builder, back = self.builder, Sum(self.seats - 1).plus(self.seat, -1)
        is_even = builder.less(builder.divide(round_, 2)[1], Sum(1))
        return builder.either(is_even, self.seat, back)

    def times(self, left: Sum, right: Sum) -> Sum:
        if not (left.terms and right.terms):
            return left.times(right.constant) if left.terms else right.times(left.constant)
        most = left.bounds()[1] * right.bounds()[1]
        return self.builder.bounded(0, most, "mul", *map(self.builder.integer, (left, right)))

    def digits(self, number: Sum, counts: Sequence[Sum]) -> list[Sum]:
        """Takes a number apart by counts that may be symbolic, of which the first is the lowest."""
        builder, digits = self.builder, []
        for count in counts:
            if count.terms:
                operands = builder.integer(number), builder.integer(count)
                number = self.clamped(Sum.of(builder.op("div")(*operands)), number.bounds()[1])
                digit = self.clamped(Sum.of(builder.op("mod")(*operands)), count.bounds()[1] - 1)
            else:
                number, digit = builder.divide(number, count.constant)
            digits.append(digit)
        return digits

"""The wire's ops on whole tiles, which docs/programs.md describes: matrices, stages and wgmmas."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.axes import points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Sum, Value

WARPGROUP, WARPGROUPS = 128, 4
LINES = 64  # of A, that a warpgroup multiplies
PANEL = 64  # a stage's columns come in multiples of this
MOST_COLUMNS = 128  # of a warpgroup's sums
STAGED_BYTES = 144 << 10
LONGEST_CYCLES = 200_000  # of a block with several items: others wait for it
ZERO = Sum(0)


def rounded(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def start_of(builder: Builder, matrix: Matrix, at: Point) -> Sum:
    buffer, terms, side, k, strides = matrix
    start, evaluator = Sum(), Evaluator(builder, [at])
    for term in terms:
        start = start.plus(evaluator.sums(term)[0])
    reach = (points(side) - 1) * strides[0] + (points(k) - 1) * strides[1]
    if buffer.max_numel() >= 2**31 or not start.within(0, buffer.max_numel() - 1 - reach):
        raise UnsupportedError("an operand cannot be proved to lie within its buffer")
    return start


def declare(grid: Grid, matrix: Matrix, start: Sum) -> Value:
    builder, (buffer, _, side, k, strides) = grid.builder, matrix
    numbers = map(builder.integer, (start, grid.extent(side), grid.extent(k)))
    return builder.pinned("matrix", dtypes.void, builder.parameter(buffer), *numbers, *strides)


def pieces_of(
    builder: Builder, values: Sequence[Value], dtype: DType, count: int
) -> list[list[Value]]:
    """Rounds float32s to a narrower dtype, and then what that left over, so many times in all."""
    pieces = [[builder.cast(value, dtype) for value in values]]
    while len(pieces) < count:
        taken = (builder.cast(piece, dtypes.float32) for piece in pieces[-1])
        values = list(map(builder.op("sub"), values, taken))
        pieces.append([builder.cast(value, dtype) for value in values])
    return pieces


class Stage:
    """Room for the tiles of a matrix that several steps take in turn."""

    def __init__(self, grid: Grid, matrix: Matrix, slots: int, rows: int, columns: int) -> None:
        self.builder, self.matrix, self.slots = grid.builder, matrix, slots
        operands = declare(grid, matrix, ZERO), self.builder.integer(Sum(slots))
        self.stage = self.builder.pinned("stage", dtypes.void, *operands, rows, columns)

    def slot(self, step: Sum) -> Sum:
        return self.builder.divide(step, self.slots)[1]

    def copy(self, step: Sum, at: Point, row: Sum, column: Sum, gate: Value) -> None:
        """From the matrix that is `at` a point of the batch."""
        builder, shift = self.builder, start_of(self.builder, self.matrix, at)
        numbers = map(builder.integer, (self.slot(step), shift, row, column))
        if gate is not builder.false:
            builder.effect("copy", self.stage, *numbers, *[gate] * (gate is not builder.true))

    def tile(self, step: Sum, row: Sum = ZERO, column: Sum = ZERO, turned: bool = False) -> Value:
        numbers = map(self.builder.integer, (self.slot(step), row, column))
        return self.builder.pinned("tile", dtypes.void, self.stage, *numbers, int(turned))


class Registers:
    """A thread's own values, which last from one round of a loop to the next."""

    def __init__(self, builder: Builder, dtype: DType, count: int) -> None:
        self.builder, self.dtype, self.slots = builder, dtype, list(map(Sum, range(count)))
        self.memory = builder.pinned("private", dtype, count)

    def read(self) -> list[Value]:
        return self.builder.load(self.memory, self.dtype, self.slots)

    def write(self, values: Sequence[Value]) -> None:
        self.builder.store(self.memory, self.slots, values)

    def fill(self, number: float) -> None:
        self.write([self.builder.constant(self.dtype, number)] * len(self.slots))

    def multiply(self, a: Value, b: Value, depth: int, adds: bool) -> None:
        """Takes its part of its warpgroup's a @ b."""
        self.builder.effect("wgmma", self.memory, a, b, depth, int(adds))


class Warpgroups(Grid):
    """A block of four. Each thread holds two rows of a wgmma's sums, and pairs of its columns."""

    def number_threads(self, block: Sum) -> None:
        builder = self.builder
        wave, self.lane = builder.divide(self.thread(block, WARPGROUP), 32)
        quad, self.in_quad = builder.divide(self.lane, 4)
        self.warpgroup = builder.bounded(0, WARPGROUPS - 1, "thread", 1, WARPGROUPS)
        self.own_rows = [quad.plus(wave, 16).plus(below) for below in (0, 8)]

    def share_out(self, counts: Sequence[Sum], cycles: float, chip: Chip) -> Sum:
        """Deals out items, which take `cycles` each, and returns how many this block gets. They go
        to and fro among the workgroups, so that if they get shorter, all are done together."""
        builder, self.item_counts = self.builder, counts
        most = math.prod(count.bounds()[1] for count in counts)
        self.seats = min(chip.workgroups, most)
        rounds = -(-most // self.seats)
        blocks = -(-rounds // max(int(LONGEST_CYCLES / cycles), 1))
        self.first = builder.grid(0, Sum(blocks)).times(each := -(-rounds // blocks))
        self.seat = builder.grid(1, Sum(self.seats))
        self.number_threads(self.seat.plus(self.first))
        whole, rest = builder.divide(functools.reduce(self.times, counts), self.seats)
        last = builder.bounded(0, 1, "cast", builder.less(self.place_in(whole), rest))
        return self.clamped(whole.plus(last).plus(self.first, -1), each)

    def times(self, left: Sum, right: Sum) -> Sum:
        if not (left.terms and right.terms):
            return left.times(right.constant) if left.terms else right.times(left.constant)
        most = left.bounds()[1] * right.bounds()[1]
        return self.builder.bounded(0, most, "mul", *map(self.builder.integer, (left, right)))

    def place_in(self, round_: Sum) -> Sum:
        builder, back = self.builder, Sum(self.seats - 1).plus(self.seat, -1)
        even = builder.less(builder.divide(round_, 2)[1], Sum(1))
        return builder.either(even, self.seat, back)

    def item(self, turn: Sum) -> list[Sum]:
        """Its digit for each of the counts, of which the first changes fastest."""
        builder, round_, digits = self.builder, self.first.plus(turn), []
        rest = self.place_in(round_).plus(round_, self.seats)
        for count in self.item_counts:
            if count.terms:
                operands = builder.integer(rest), builder.integer(count)
                rest = self.clamped(Sum.of(builder.op("div")(*operands)), rest.bounds()[1])
                digit = self.clamped(Sum.of(builder.op("mod")(*operands)), count.bounds()[1] - 1)
            else:
                rest, digit = builder.divide(rest, count.constant)
            digits.append(digit)
        return digits

    def elements(self, columns: int) -> list[tuple[int, Sum]]:
        """Which of its rows each of this thread's elements is in, and its column."""
        first = self.in_quad.times(2)
        return [(i // 2 % 2, first.plus(i // 4 * 8 + i % 2)) for i in range(columns // 2)]

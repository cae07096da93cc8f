"""The wire's ops on whole tiles, which docs/programs.md describes: matrices, stages and wgmmas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.axes import points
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
ZERO = Sum(0)


def declare(grid: Grid, matrix: Matrix, at: Point) -> Value:
    builder, (buffer, terms, side, k, strides) = grid.builder, matrix
    start, evaluator = Sum(), Evaluator(builder, [at])
    for term in terms:
        start = start.plus(evaluator.sums(term)[0])
    reach = (points(side) - 1) * strides[0] + (points(k) - 1) * strides[1]
    if buffer.max_numel() >= 2**31 or not start.within(0, buffer.max_numel() - 1 - reach):
        raise UnsupportedError("an operand cannot be proved to lie within its buffer")
    numbers = map(builder.integer, (start, grid.extent(side), grid.extent(k)))
    return builder.pinned("matrix", dtypes.void, builder.parameter(buffer), *numbers, *strides)


class Stage:
    """Room for the tiles of a matrix that several steps take in turn."""

    def __init__(
        self, builder: Builder, matrix: Value, slots: int, rows: int, columns: int
    ) -> None:
        self.builder, self.slots = builder, slots
        count = builder.integer(Sum(slots))
        self.stage = builder.pinned("stage", dtypes.void, matrix, count, rows, columns)

    def slot(self, step: Sum) -> Sum:
        return self.builder.divide(step, self.slots)[1]

    def copy(self, step: Sum, row: Sum, column: Sum, *gate: Value) -> None:
        numbers = map(self.builder.integer, (self.slot(step), ZERO, row, column))
        self.builder.effect("copy", self.stage, *numbers, *gate)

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

    def elements(self, columns: int) -> list[tuple[int, Sum]]:
        """Which of its rows each of this thread's elements is in, and its column."""
        first = self.in_quad.times(2)
        return [(i // 2 % 2, first.plus(i // 4 * 8 + i % 2)) for i in range(columns // 2)]

    def across(self, value: Value, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
        """Of so many neighbouring threads. Four share a row."""
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, self.builder.pinned("shuffle", value.dtype, value, 1 << bit))
        return value

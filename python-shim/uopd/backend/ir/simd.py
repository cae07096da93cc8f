"""What the CPU's programs are built from, where they are not left to tinygrad to lower.

The daemon runs a block of 8 or 16 threads as a gang, with a thread in each element of a vector.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, points, spacing, stride_of
from uopd.backend.analysis.matmul import Operand
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Sum, Value

FLOAT = dtypes.float32
PRIVATE_FLOATS = 2048  # of a thread, as in docs/programs.md


class SimdEvaluator(Evaluator):
    axes: Axes = ()  # along which threads lie,
    inside: Sequence[Value] = ()  # and for each point, whether a thread is within them

    def address(self, access: UOp, *others: Sequence[Value]) -> tuple[list[Sum], list[Value]]:
        """Threads past the end would wrap round, and so part a vector."""
        moves = not access.ranges.keys().isdisjoint(self.axes)
        return super().address(access, *others, *[self.inside] * moves)

    def masked(self, operand: Operand) -> list[Value]:
        pairs = zip(self.gates(operand.mask), self.values(operand.value, FLOAT), strict=True)
        return [self.builder.where(*pair, self.builder.constant(FLOAT, 0)) for pair in pairs]


class Span(NamedTuple):
    """A stretch of some axes, taken as one."""

    axes: Axes
    first: Sum
    length: int


def strides_of(operand: Operand, *sides: Axes) -> list[int] | None:
    """Along each side, if it needs no work."""
    read = operand.value
    if read.op is not Ops.INDEX or read.dtype is not FLOAT or operand.mask:
        return None
    strides = [stride_of(read, side) or 0 for side in sides]
    return strides if all(strides) and read.src[1].get_idx() is read.src[1] else None


class Simd(Grid):
    evaluator = SimdEvaluator

    def __init__(self, width: int) -> None:
        super().__init__(on_cpu=True)
        self.width, self.own = width, self.builder.bounded(0, width - 1, "thread", 0, width)
        self.zero = self.builder.constant(FLOAT, 0)

    def along(self, at: Point, axes: Axes, numbers: Sequence[Sum]) -> SimdEvaluator:
        """For this thread's points of the axes."""
        points = [{**at, **self.point(axes, number)} for number in numbers]
        evaluator = SimdEvaluator(self.builder, points)
        evaluator.axes = axes
        evaluator.inside = [self.builder.less(number, self.extent(axes)) for number in numbers]
        return evaluator

    def private(self, count: int) -> Value:
        return self.builder.pinned("private", FLOAT, count)

    def load(self, memory: Value, first: Sum, count: int = 1, step: int = 1) -> list[Value]:
        """A gang keeps together only if its accesses have one lane."""
        return [self.builder.load(memory, FLOAT, [first.plus(i * step)])[0] for i in range(count)]

    def keep(self, memory: Value, first: Sum, values: Iterable[Value], step: int = 1) -> None:
        for number, value in enumerate(values):
            self.builder.store(memory, [first.plus(number * step)], [value])

    def shared(self, operand: Operand, at: Point, *spans: Span) -> Callable[..., Value]:
        """Gives all threads the operand's element at a place within each of two spans: from its
        buffer, or if it needs work, from local memory. That lasts until this is next called."""
        builder = self.builder
        if strides := strides_of(operand, *(span.axes for span in spans)):
            buffer, index = operand.value.src
            corner = {**at, **{axis: Sum(0) for span in spans for axis in span.axes}}
            memory, (start,) = builder.parameter(buffer), Evaluator(builder, [corner]).sums(index)
            ends = [points(span.axes) - 1 for span in spans]
        else:
            memory, start, strides = self.staging, Sum(0), self.stage(operand, at, spans)
            spans = tuple(span._replace(first=Sum(0)) for span in spans)
            ends = [span.length - 1 for span in spans]

        def element(*places: Sum) -> Value:
            index = start
            for span, place, stride, end in zip(spans, places, strides, ends, strict=True):
                index = index.plus(self.at_most(span.first.plus(place), end), stride)
            return self.load(memory, index)[0]

        return element

    @functools.cached_property
    def staging(self) -> Value:
        return self.builder.hoisted("local", FLOAT, 0)

    def stage(self, operand: Operand, at: Point, spans: Sequence[Span]) -> list[int]:
        """Threads lie along the span in which its elements are closer. Returns the strides."""
        builder = self.builder
        along, across = sorted(spans, key=lambda span: spacing(operand.main, span.axes[0]))
        steps = -(-along.length // self.width)
        pitch, (room,) = steps * self.width, self.staging.operands
        assert isinstance(room, int)
        self.staging.operands = (max(room, pitch * across.length),)
        builder.effect("barrier")
        with builder.loop(Sum(across.length)) as line, builder.loop(Sum(steps)) as step:
            own = self.own.plus(step, self.width)
            place = {**at, **self.point(across.axes, across.first.plus(line))}
            values = self.along(place, along.axes, [along.first.plus(own)]).masked(operand)
            self.keep(self.staging, own.plus(line, pitch), values)
        builder.effect("barrier")
        return [1 if span is along else pitch for span in spans]

    def multiply(
        self,
        sums: Sequence[Value],
        terms: Sum,
        shared: Callable[[Sum], list[Value]],
        own: Callable[[Sum], list[Value]],
    ) -> list[Value]:
        """Adds each of a term's factors that all threads share, times each of a thread's own, to
        a tile of sums. The tile is meant to stay in registers."""
        held, fma = self.private(len(sums)), self.builder.op("fma")
        self.keep(held, Sum(0), sums)
        with self.builder.loop(terms) as k:
            owned = own(k)
            pairs = zip(itertools.product(shared(k), owned), range(len(sums)), strict=True)
            for pair, i in pairs:
                self.keep(held, Sum(i), [fma(*pair, *self.load(held, Sum(i)))])
        return self.load(held, Sum(0), len(sums))


def tile_height(width: int, vectors: int) -> int:
    """As many rows of sums as leave registers for their factors: 32 if they are wide, or 16."""
    return min((24 if width > 8 else 12) // vectors, 12)

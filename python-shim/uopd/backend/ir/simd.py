"""Provides the parts of those CPU programs that are not left to tinygrad to lower.

The daemon runs a block of 8 or 16 threads as a SIMD group, with a thread in each lane of a vector.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, points, spacing, stride_of
from uopd.backend.analysis.chip import PRIVATE_BYTES
from uopd.backend.analysis.matmul import Operand
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Sum, Value

FLOAT = dtypes.float32
PRIVATE_FLOATS = PRIVATE_BYTES // FLOAT.itemsize


class SimdEvaluator(Evaluator):
    axes: Axes = ()  # along which threads lie
    inside: Sequence[Value] = ()  # for each point, whether the thread is within those axes

    def address(self, access: UOp, *others: Sequence[Value]) -> tuple[list[Sum], list[Value]]:
        """Gates off the threads past the end, which would wrap round and so split a vector."""
        if access.ranges.keys().isdisjoint(self.axes):
            return super().address(access, *others)
        return super().address(access, *others, self.inside)

    def masked(self, operand: Operand) -> list[Value]:
        pairs = zip(self.gates(operand.mask), self.values(operand.value, FLOAT), strict=True)
        return [self.builder.where(*pair, self.builder.constant(FLOAT, 0)) for pair in pairs]


class Span(NamedTuple):
    """A span is a stretch of some axes, which are taken as one."""

    axes: Axes
    first: Sum
    length: int


def strides_of(operand: Operand, *sides: Axes) -> list[int] | None:
    """Returns an operand's stride along each side, or None unless it is a plain float32 read."""
    read = operand.value
    if read.op is not Ops.INDEX or read.dtype is not FLOAT or operand.mask:
        return None
    strides = [stride_of(read, side) or 0 for side in sides]
    return strides if all(strides) and read.src[1].get_idx() is read.src[1] else None


class Simd(Grid):
    evaluator = SimdEvaluator

    def __init__(self, width: int) -> None:
        super().__init__(on_cpu=True)
        self.width = width
        self.own = self.builder.bounded(0, width - 1, "thread", 0, width)
        self.zero = self.builder.constant(FLOAT, 0)

    def along(self, at: Point, axes: Axes, numbers: Sequence[Sum]) -> SimdEvaluator:
        """Returns an evaluator for this thread's points of the axes, which have these `numbers`."""
        points = [{**at, **self.point(axes, number)} for number in numbers]
        evaluator = SimdEvaluator(self.builder, points)
        evaluator.axes = axes
        evaluator.inside = [self.builder.less(number, self.extent(axes)) for number in numbers]
        return evaluator

    def private(self, count: int) -> Value:
        return self.builder.pinned("private", FLOAT, count)

    def load(self, memory: Value, first: Sum, count: int = 1, step: int = 1) -> list[Value]:
        """Loads floats one by one, since a SIMD group stays together only on scalar accesses."""
        indices = (first.plus(number * step) for number in range(count))
        return [self.builder.load(memory, FLOAT, [index])[0] for index in indices]

    def keep(self, memory: Value, first: Sum, values: Iterable[Value], step: int = 1) -> None:
        for number, value in enumerate(values):
            self.builder.store(memory, [first.plus(number * step)], [value])

    def shared(self, operand: Operand, at: Point, *spans: Span) -> Callable[..., Value]:
        """Returns a function that gives all threads the operand's element at a place within each of
        two spans. It reads the operand's buffer, or if there is a prologue, a copy in local memory.
        That copy lasts until this is next called."""
        builder = self.builder
        strides = strides_of(operand, *(span.axes for span in spans))
        if strides:
            buffer, index = operand.value.src
            corner = {**at, **{axis: Sum(0) for span in spans for axis in span.axes}}
            memory = builder.parameter(buffer)
            (start,) = Evaluator(builder, [corner]).sums(index)
            ends = [points(span.axes) - 1 for span in spans]
        else:
            memory = self.staging
            start = Sum(0)
            strides = self.stage(operand, at, spans)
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
        """Copies two spans of an operand to local memory, and returns their strides there. Threads
        lie along the span in which the operand's elements are closer."""
        builder = self.builder
        along, across = sorted(spans, key=lambda span: spacing(operand.main, span.axes[0]))
        steps = ceildiv(along.length, self.width)
        pitch = steps * self.width
        (room,) = self.staging.operands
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
        """Runs a matmul's inner loop. For each k, it adds the outer product of `shared(k)`, which
        all threads have, and `own(k)` to a tile of sums that is meant to stay in registers."""
        held = self.private(len(sums))
        fma = self.builder.op("fma")
        self.keep(held, Sum(0), sums)
        with self.builder.loop(terms) as k:
            owned = own(k)
            pairs = itertools.product(shared(k), owned)
            for slot, pair in zip(map(Sum, range(len(sums))), pairs, strict=True):
                (total,) = self.load(held, slot)
                self.keep(held, slot, [fma(*pair, total)])
        return self.load(held, Sum(0), len(sums))


def tile_height(width: int, vectors: int) -> int:
    """Returns how many rows of sums leave registers for their factors. A CPU has 32 vector
    registers if they are wider than 8 floats, and otherwise 16."""
    for_sums = 24 if width > 8 else 12
    return min(for_sums // vectors, 12)

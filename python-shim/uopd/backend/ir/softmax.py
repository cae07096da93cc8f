"""The one online softmax.

For any m, sum(exp(s - m) * v) = exp(n - m) * sum(exp(s - n) * v). So sums can be taken against the
largest score seen so far, and rescaled when that rises. Sums that different threads or blocks took
over different keys are merged in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.arithmetic import power_of_two
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import Value

Real = TypeVar("Real", Value, UOp)


class Partial(NamedTuple, Generic[Real]):
    """What a row has gathered from some of the keys."""

    maximum: Real
    sums: Sequence[Real]  # of its weights, and then of its weighted values


class OnlineSoftmax(Generic[Real]):
    """Weights are powers of two: exp2((score - maximum) * rate)."""

    def larger(self, maximum: Real, score: Real) -> Real:
        raise NotImplementedError

    def weight(self, score: Real, maximum: Real) -> Real:
        raise NotImplementedError

    def dot(self, left: Sequence[Real], right: Sequence[Real]) -> Real:
        raise NotImplementedError

    def weights(self, scores: Sequence[Real]) -> tuple[Real, list[Real]]:
        """Gives their maximum, and the weight of each against it. An earlier maximum may be among
        them, and its weight then rescales what was summed against it."""
        maximum = functools.reduce(self.larger, scores)
        return maximum, [self.weight(score, maximum) for score in scores]

    def merged(self, partials: Sequence[Partial[Real]]) -> Partial[Real]:
        if len(partials) == 1:
            return partials[0]
        maximum, rescales = self.weights([partial.maximum for partial in partials])
        columns = zip(*(partial.sums for partial in partials), strict=True)
        return Partial(maximum, [self.dot(rescales, column) for column in columns])


class SoftmaxInProgram(OnlineSoftmax[Value]):
    def __init__(self, builder: Builder, rate: float) -> None:
        self.builder, self.rate = builder, rate

    def larger(self, maximum: Value, score: Value) -> Value:
        builder = self.builder
        if builder.on_cpu:  # its vectors have no `max` that passes over a NaN
            return builder.where(builder.pure("lt", dtypes.bool, maximum, score), score, maximum)
        return builder.op("max")(maximum, score)

    def weight(self, score: Value, maximum: Value) -> Value:
        op, rate = self.builder.op, self.builder.constant(FLOAT, self.rate)
        return self.power(op("mul")(op("sub")(score, maximum), rate))

    def power(self, exponent: Value) -> Value:
        if self.builder.on_cpu:
            return power_of_two(self.builder, exponent, flushes=True)
        return self.builder.op("exp2_ftz")(exponent)

    def lowered(self, weights: Sequence[Value], headroom: int) -> list[Value]:
        factor = self.builder.constant(FLOAT, 2.0**-headroom)
        return [self.builder.op("mul")(each, factor) if headroom else each for each in weights]

    def dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        total = self.builder.op("mul")(left[0], right[0])
        for pair in zip(left[1:], right[1:], strict=True):
            total = self.builder.op("fma")(*pair, total)
        return total

    def across_lanes(self, own: Partial[Value], apart: int, lanes: int) -> Partial[Value]:
        """Merges the partials of those among so many `lanes` of a wave that lie so far `apart`."""
        builder = self.builder
        maximum = builder.shuffle_reduce(own.maximum, self.larger, apart, lanes)
        rescale = self.weight(own.maximum, maximum)
        rescaled = (builder.op("mul")(each, rescale) for each in own.sums)
        return Partial(
            maximum, [builder.shuffle_reduce(s, builder.op("add"), apart, lanes) for s in rescaled]
        )


class SoftmaxInKernel(OnlineSoftmax[UOp]):
    """For a merge that is a kernel's expression, and so may be fused into what reads it."""

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def larger(self, maximum: UOp, score: UOp) -> UOp:
        return maximum.maximum(score)

    def weight(self, score: UOp, maximum: UOp) -> UOp:
        return ((score - maximum) * self.rate).exp2()

    def dot(self, left: Sequence[UOp], right: Sequence[UOp]) -> UOp:
        return UOp.usum(*(a * b for a, b in zip(left, right, strict=True)))

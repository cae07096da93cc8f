"""A GPU thread's rows of attention: from their scores to their weights, and from their sums to the
stores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import LOWEST, SLACK, Attention, Softmax
from uopd.backend.analysis.factors import is_moderate_constant, product
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.pipeline import Job
from uopd.backend.ir.scores import STEEPEST, ScoreEvaluator, unrounded
from uopd.backend.ir.softmax import SoftmaxInProgram
from uopd.backend.ir.tile import ZERO, Registers
from uopd.backend.ir.values import Sum, Value

BELOW_HALF = -(
    2.0**64
)  # the first maximum for scores in half, which can be scaled without overflow

Places = Sequence[tuple[int, Sum]]  # of a thread's elements: which of its rows, and where along it
Combine = Callable[[Value, Value], Value]


class Layout(NamedTuple):
    """Which scores and sums of a job's tile this thread holds."""

    block_rows: int
    rows: Sequence[Sum]
    scores: Places
    sums: Places
    partners: list[int]  # it shares its rows with the threads whose numbers differ by these
    leads: Value  # whether it stores what a row has only one of


class Rows:
    """A pass with no values reduces its weights alone, and does not use the `sums`."""

    def __init__(
        self, grid: Grid, attention: Attention, masks: Masks, layout: Layout, sums: Registers
    ) -> None:
        self.grid, self.builder, self.op = grid, grid.builder, grid.builder.op
        self.attention, self.masks, self.layout = attention, masks, layout
        count = len(layout.rows)
        self.sums, self.columns = sums, layout.sums
        if not attention.columns:
            self.sums = Registers(self.builder, FLOAT, count)
            self.columns = [(row, ZERO) for row in range(count)]
        self.maxima, self.totals = (Registers(self.builder, FLOAT, count) for _ in range(2))
        self.identity = -math.inf if attention.reduction.arg is Ops.MAX else 0
        self.combine = self.op(attention.reduction.arg.name.lower())

    def start(self, job: Job) -> None:
        attention, layout = self.attention, self.layout
        self.rows = [row.plus(job.place["m"], layout.block_rows) for row in layout.rows]
        self.at = [{**job.batch, **self.grid.point((attention.row,), row)} for row in self.rows]
        self.sums.fill(self.identity)
        self.maxima.fill(BELOW_HALF if attention.softmax and attention.softmax.in_half else LOWEST)
        self.totals.fill(0)

    def go_to(self, first_key: Sum) -> None:
        """Also loads what gradients take for each row or key, to arrive while scores are made."""
        attention = self.attention
        self.places = [(row, key.plus(first_key)) for row, key in self.layout.scores]
        self.points = [
            self.at[row] | self.grid.point(attention.keys, key) for row, key in self.places
        ]
        evaluator = Evaluator(self.builder, self.points)
        for uop in UOp.sink(*attention.factors).toposort(lambda uop: uop.op is not Ops.REDUCE):
            if uop.op is Ops.INDEX and not {attention.row, *attention.keys} <= uop.ranges.keys():
                evaluator.numbers(uop)

    def weigh(self, scores: Sequence[Sequence[Value]], is_masked: bool) -> list[Value]:
        """Gives a weight for each place. A pass with no values also adds them to its sums."""
        builder, attention = self.builder, self.attention
        for matmul, values in zip(attention.scores, scores, strict=True):
            for point, value in zip(self.points, values, strict=True):
                point[matmul.node] = value
        evaluator = (ScoreEvaluator if attention.unrounded else Evaluator)(builder, self.points)
        extent = self.grid.extent(attention.keys)
        inside = [
            builder.less(key, extent) if is_masked else builder.true for _, key in self.places
        ]

        def evaluated(uop: UOp, outside: float) -> list[Value]:
            pairs = zip(inside, evaluator.values(uop, FLOAT), strict=True)
            return [builder.where(*pair, self.number(outside)) for pair in pairs]

        factors = []
        if attention.factors:
            rest = product(each.cast(FLOAT) for each in attention.factors)
            factors.append(evaluated(self.simplest(rest, is_masked), self.identity))
        if softmax := attention.softmax:
            score, scale = self.simplest(softmax.score, is_masked), self.number(1)
            is_scaled = score.op is Ops.MUL and score.dtype is FLOAT
            if is_scaled and may_fuse(softmax, score.src[1], is_masked):
                score, scale = score.src[0], evaluator.values(score.src[1], FLOAT)[0]
            is_bare = score is attention.scores[0].node
            factors.append(self.powers(softmax, evaluated(score, -math.inf), scale, is_bare))
        weights = [functools.reduce(self.op("mul"), each) for each in zip(*factors, strict=True)]
        if not attention.columns:
            own = self.by_rows(self.combine, weights)
            self.sums.write(list(map(self.combine, self.sums.read(), own)))
        return weights

    def simplest(self, uop: UOp, is_masked: bool) -> UOp:
        """Leaves out masks where they change nothing, and roundings where that is allowed. Where a
        mask is at work, a lone pass rounds as written, since the mask may count on that."""
        attention = self.attention
        if not (is_masked and self.masks.idle):
            uop = uop.substitute(self.masks.unmasked)
        elif attention.softmax and len(attention.stores) == 1:
            return uop
        return unrounded(uop) if attention.unrounded else uop

    def powers(
        self, softmax: Softmax, scores: list[Value], scale: Value, is_bare: bool
    ) -> list[Value]:
        """Takes one step of the online softmax of `scale` times the scores. If those are small and
        come bare from their matmul, an exponent takes one multiply-add, and otherwise two."""
        online, (mul, fma) = (
            SoftmaxInProgram(self.builder, softmax.rate),
            map(self.op, ("mul", "fma")),
        )
        largest = self.with_partners(online.larger, self.by_rows(online.larger, scores))
        maxima = self.raised(online, [mul(each, scale) for each in largest])
        in_one = is_bare and is_gentle(softmax) and not softmax.headroom
        # Beside the rounding of a narrow weight, that of its exponent is nothing.
        lowered = softmax.headroom if self.attention.in_halves else 0
        rate, weights = softmax.rate if in_one else 1, []
        for (row, _), score in zip(self.places, scores, strict=True):
            slope, offset = mul(scale, self.number(rate)), mul(maxima[row], self.number(-rate))
            exponent = fma(score, slope, offset)
            if not in_one:
                exponent = fma(exponent, self.number(softmax.rate), self.number(-lowered))
            weights.append(online.power(exponent))
        pairs = zip(self.by_rows(self.op("add"), weights), self.totals.read(), strict=True)
        self.totals.write([fma(own, self.number(2.0**lowered), total) for own, total in pairs])
        return online.lowered(weights, softmax.headroom - lowered)

    def raised(self, online: SoftmaxInProgram, maxima: list[Value]) -> list[Value]:
        """Takes those of the new maxima that rise enough, and rescales the sums for them."""
        builder, before, mul = self.builder, self.maxima.read(), self.op("mul")
        slack = self.number(SLACK / online.rate if self.may_lag else 0)
        rises = [
            builder.pure("lt", dtypes.bool, slack, rise)
            for rise in map(self.op("sub"), maxima, before)
        ]
        maxima = list(map(builder.where, rises, maxima, before))
        with builder.only_if(functools.reduce(self.op("or"), rises)):
            rescales = list(map(online.weight, self.maxima.read(), maxima))
            pairs = zip(self.sums.read(), self.columns, strict=True)
            self.sums.write([mul(each, rescales[row]) for each, (row, _) in pairs])
            self.totals.write(list(map(mul, self.totals.read(), rescales)))
            self.maxima.write(maxima)
        return maxima

    @property
    def may_lag(self) -> bool:
        """Says whether the running maximum may stay a little below the largest score. Nothing must
        see it, and the weights must have no other factor, with which they could overflow."""
        attention, softmax = self.attention, self.attention.softmax
        is_unseen = softmax and softmax.is_normalised and len(attention.stores) == 1
        return bool(is_unseen) and not attention.factors and attention.in_halves

    def store(self, hand_over: Callable[[Sequence[Value]], tuple[Sequence[Value], Places]]) -> None:
        builder, grid, attention = self.builder, self.grid, self.attention
        rows: list[dict[UOp, Number]] = [dict(each) for each in self.at]
        exist = [builder.less(row, grid.extent((attention.row,))) for row in self.rows]
        if softmax := attention.softmax:
            totals = self.with_partners(self.op("add"), self.totals.read())
            for point, maximum, total in zip(rows, self.maxima.read(), totals, strict=True):
                point |= {softmax.maximum: maximum, softmax.total: total}
        if attention.columns:
            sums, places = hand_over(self.sums.read())
        else:
            sums, places = self.with_partners(self.combine, self.sums.read()), self.columns
        results, gates, width = [], [], grid.extent(attention.columns)
        for (row, column), total in zip(places, sums, strict=True):
            point = rows[row] | grid.point(attention.columns, column)
            results.append(point | {attention.reduction: total})
            is_own = builder.less(column, width) if attention.columns else self.layout.leads
            gates.append(builder.all((exist[row], is_own)))
        for store in attention.stores:
            if attention.reduction in store.backward_slice:
                grid.store(store, results, gates)
            else:
                grid.store(store, rows, [builder.all((each, self.layout.leads)) for each in exist])

    def by_rows(self, combine: Combine, values: Sequence[Value]) -> list[Value]:
        """Combines a thread's scores or weights in each of its rows, as a tree."""
        rows: list[list[Value]] = [[] for _ in self.rows]
        for (row, _), value in zip(self.places, values, strict=True):
            rows[row].append(value)
        for queue in rows:
            while len(queue) > 1:
                queue.append(combine(queue.pop(0), queue.pop(0)))
        return [queue[0] for queue in rows]

    def with_partners(self, combine: Combine, values: Sequence[Value]) -> list[Value]:
        """Combines each row's value with those of the other threads that hold the row."""
        for partner in self.layout.partners:
            others = [self.builder.pinned("shuffle", FLOAT, each, partner) for each in values]
            values = list(map(combine, values, others))
        return list(values)

    def number(self, number: float) -> Value:
        return self.builder.constant(FLOAT, number)


def is_gentle(softmax: Softmax) -> bool:
    """Says whether float32's rounding of a score hardly changes its weight."""
    return softmax.in_half and softmax.rate <= STEEPEST


def may_fuse(softmax: Softmax, scale: UOp, is_masked: bool) -> bool:
    """In fma(score, scale, -maximum) the largest score leaves the rounding error of its product.
    That is nothing if the scale is a power of two, and little if the softmax is gentle."""
    if scale.op is Ops.MUL and scale.src[0] is scale.src[1] and not scale.ranges:
        # A square is not negative. But it may be 0, which would make a NaN of a ragged end's fill.
        return is_gentle(softmax) and not is_masked
    if not is_moderate_constant(scale) or scale.arg < 0:
        return False
    return is_gentle(softmax) or math.frexp(scale.arg)[0] == 0.5

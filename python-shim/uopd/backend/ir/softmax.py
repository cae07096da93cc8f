"""What a GPU's schedules for a sweep have in common: from a thread's scores to its weights, and
from its sums to the stores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import LOWEST, Attention
from uopd.backend.analysis.axes import points
from uopd.backend.analysis.factors import is_moderate_constant, product
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.expression import Evaluator, Number, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import log2
from uopd.backend.ir.scores import STEEPEST, ScoreEvaluator, unrounded
from uopd.backend.ir.staging import Registers
from uopd.backend.ir.values import Sum, Value

SLACK = 8  # weights may rise to this power of two before the sums are repaired
BELOW_HALF = -(2.0**64)  # the first peak for scores in half, which can be scaled without overflow

Places = Sequence[tuple[int, Sum]]  # of a thread's elements: which of its rows, and where along it
Combine = Callable[[Value, Value], Value]


class Weigher:
    """A thread has a few rows, which it shares with those whose numbers differ by `partners`."""

    def __init__(
        self,
        grid: Grid,
        attention: Attention,
        masks: Masks,
        rows: int,
        columns: Places,
        partners: list[int],
    ) -> None:
        self.grid, self.builder, self.attention, self.masks = grid, grid.builder, attention, masks
        self.columns = columns if attention.columns else [(row, Sum(0)) for row in range(rows)]
        self.partners, self.op = partners, grid.builder.op
        self.sums = Registers(self.builder, FLOAT, len(self.columns))
        self.maxima, self.totals = (Registers(self.builder, FLOAT, rows) for _ in range(2))
        self.identity = -math.inf if attention.reduction.arg is Ops.MAX else 0
        self.combine = self.op(attention.reduction.arg.name.lower())

    def number(self, number: float) -> Value:
        return self.builder.constant(FLOAT, number)

    def start(self, batch: Point, rows: Sequence[Sum]) -> None:
        self.rows = rows
        self.at = [{**batch, **self.grid.point((self.attention.row,), row)} for row in rows]
        self.sums.fill(self.identity)
        softmax = self.attention.softmax
        self.maxima.fill(BELOW_HALF if softmax and softmax.in_half else LOWEST)
        self.totals.fill(0)

    def by_rows(self, combine: Combine, values: Sequence[Value]) -> list[Value]:
        """Combines a thread's scores or weights in each of its rows, as a tree."""
        pairs = list(zip(self.places, values, strict=True))
        rows = [[each for (own, _), each in pairs if own == row] for row in range(len(self.rows))]
        for row in rows:
            while len(row) > 1:
                row[:] = [*row[2:], combine(*row[:2])]
        return [row[0] for row in rows]

    def shared(self, combine: Combine, values: Sequence[Value]) -> list[Value]:
        """Combines each row's value with the partners'."""
        for partner in self.partners:
            others = [self.builder.pinned("shuffle", FLOAT, each, partner) for each in values]
            values = list(map(combine, values, others))
        return list(values)

    def points(self, places: Places) -> list[dict[UOp, Number]]:
        return [
            {**self.at[row], **self.grid.point(self.attention.keys, key)} for row, key in places
        ]

    def start_reads(self, places: Places) -> None:
        """Loads what gradients take for each row or key, to arrive while the scores are made."""
        attention, evaluator = self.attention, Evaluator(self.builder, self.points(places))
        for uop in UOp.sink(*attention.factors).toposort(lambda uop: uop.op is not Ops.REDUCE):
            if uop.op is Ops.INDEX and not {attention.row, *attention.keys} <= uop.ranges.keys():
                evaluator.numbers(uop)

    def weigh(self, scores: Sequence[Sequence[Value]], places: Places, masked: bool) -> list[Value]:
        """If the sweep has no values, this also adds the weights to the sums. Where a mask is at
        work, a lone sweep rounds its scores as written, since the mask may count on that."""
        builder, grid, attention, self.places = self.builder, self.grid, self.attention, places
        at = self.points(places)
        for (node, *_), values in zip(attention.scores, scores, strict=True):
            for point, value in zip(at, values, strict=True):
                point[node] = value
        evaluator = (ScoreEvaluator if attention.unrounded else Evaluator)(builder, at)
        extent, is_alone = (
            grid.extent(attention.keys),
            attention.softmax and len(attention.stores) == 1,
        )
        inside = [builder.less(key, extent) if masked else builder.true for _, key in places]

        def form(uop: UOp) -> UOp:
            at_work = masked and self.masks.idle
            uop = uop if at_work else uop.substitute(self.masks.unmasked)
            return unrounded(uop) if attention.unrounded and not (at_work and is_alone) else uop

        def kept(uop: UOp, otherwise: float) -> list[Value]:
            pairs = zip(inside, evaluator.values(uop, FLOAT), strict=True)
            return [builder.where(*pair, self.number(otherwise)) for pair in pairs]

        factors = []
        if attention.factors:
            factors.append(
                kept(form(product(f.cast(FLOAT) for f in attention.factors)), self.identity)
            )
        if attention.softmax:
            score, scale = form(attention.softmax.score), 1.0
            if score.op is Ops.MUL and score.dtype is FLOAT and self.may_fuse(score.src[1]):
                score, scale = score.src[0], score.src[1].arg
            bare = score is attention.scores[0].node and self.is_gentle and not self.headroom
            factors.append(self.softmax(kept(score, -math.inf), scale, bare))
        weights = [functools.reduce(self.op("mul"), each) for each in zip(*factors, strict=True)]
        if not attention.columns:
            own = self.by_rows(self.combine, weights)
            self.sums.write(list(map(self.combine, self.sums.read(), own)))
        return weights

    def may_fuse(self, scale: UOp) -> bool:
        """In fma(score, scale, -peak) the largest score leaves the rounding error of its product.
        That is nothing if the scale is a power of two, and little if the scores are small."""
        if not is_moderate_constant(scale) or scale.arg < 0:
            return False
        return self.is_gentle or math.frexp(scale.arg)[0] == 0.5

    @property
    def is_gentle(self) -> bool:
        """Whether float32's rounding of a score hardly changes its weight."""
        softmax = self.attention.softmax
        return bool(softmax and softmax.in_half and softmax.rate <= STEEPEST)

    def softmax(self, scores: list[Value], scale: float, bare: bool) -> list[Value]:
        """Of `scale` times the scores. Unless they are `bare` products within half's range, they
        are lowered before they are multiplied by the rate."""
        assert self.attention.softmax
        rate = self.attention.softmax.rate
        add, mul, most, fma, power = map(self.op, ("add", "mul", "max", "fma", "exp2_ftz"))
        maxima = [mul(p, self.number(scale)) for p in self.shared(most, self.by_rows(most, scores))]
        maxima = self.raised(maxima, rate)
        weights = []
        for (row, _), score in zip(self.places, scores, strict=True):
            lowering = mul(maxima[row], self.number(-rate if bare else -1))
            exponent = fma(score, self.number(scale * rate if bare else scale), lowering)
            if not bare:
                exponent = fma(exponent, self.number(rate), self.number(-self.headroom))
            weights.append(power(exponent))
        self.totals.write(list(map(add, self.totals.read(), self.by_rows(add, weights))))
        return weights

    @property
    def may_lag(self) -> bool:
        """Whether the peak may stay a little below the largest score. Nothing must see it, and the
        weights must have no other factor, with which they could overflow."""
        attention = self.attention
        is_unseen = (
            attention.softmax and attention.softmax.is_normalised and len(attention.stores) == 1
        )
        return bool(is_unseen) and not attention.factors and attention.in_halves

    @property
    def headroom(self) -> float:
        """Values in bfloat16 may be near the end of float32's range. Their weights are lowered by
        this power of two, which cancels like the peak, so that no sum of them overflows."""
        is_wide = self.may_lag and self.attention.dtype is not dtypes.half
        return SLACK + log2(points(self.attention.keys)) if is_wide else 0

    def raised(self, maxima: list[Value], rate: float) -> list[Value]:
        """Takes those of the new peaks that rise enough, and repairs the sums for them."""
        builder, before = self.builder, self.maxima.read()
        mul, sub, power = map(self.op, ("mul", "sub", "exp2_ftz"))
        slack = self.number(SLACK / rate if self.may_lag else 0)
        rises = [builder.pure("lt", dtypes.bool, slack, rise) for rise in map(sub, maxima, before)]
        maxima = list(map(builder.where, rises, maxima, before))
        with builder.only_if(functools.reduce(self.op("or"), rises)):
            falls = map(sub, self.maxima.read(), maxima)
            rescales = [power(mul(fall, self.number(rate))) for fall in falls]
            pairs = zip(self.sums.read(), self.columns, strict=True)
            self.sums.write([mul(each, rescales[row]) for each, (row, _) in pairs])
            self.totals.write(list(map(mul, self.totals.read(), rescales)))
            self.maxima.write(maxima)
        return maxima

    def finish(self, leads: Value) -> None:
        """Of the threads that have a row, one `leads`, and stores what there is one of."""
        builder, grid, attention, sums = self.builder, self.grid, self.attention, self.sums.read()
        at: list[dict[UOp, Number]] = [dict(each) for each in self.at]
        exist = [builder.less(row, grid.extent((attention.row,))) for row in self.rows]
        if attention.softmax:
            totals = self.shared(self.op("add"), self.totals.read())
            for point, maximum, total in zip(at, self.maxima.read(), totals, strict=True):
                point |= {attention.softmax.maximum: maximum, attention.softmax.total: total}
        results, gates = [], []
        sums = sums if attention.columns else self.shared(self.combine, sums)
        for (row, column), total in zip(self.columns, sums, strict=True):
            results.append(
                at[row] | grid.point(attention.columns, column) | {attention.reduction: total}
            )
            inside = (
                builder.less(column, grid.extent(attention.columns)) if attention.columns else leads
            )
            gates.append(builder.all((exist[row], inside)))
        for store in attention.stores:
            if attention.reduction in store.backward_slice:
                grid.store(store, results, gates)
            else:
                grid.store(store, at, [builder.all((each, leads)) for each in exist])

"""What a GPU's schedules for a sweep have in common: from a thread's scores to its weights, and
from its sums to the stores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.sweeps import FLOAT, LOWEST, Masks, Sweep, product
from uopd.backend.ir.expression import Number, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.scores import ScoreEvaluator, unrounded
from uopd.backend.ir.staging import Registers
from uopd.backend.ir.values import Sum, Value

SLACK = 8  # weights may rise to this power of two before the sums are repaired

Places = Sequence[tuple[int, Sum]]  # of a thread's elements: which of its rows, and where along it
Combine = Callable[[Value, Value], Value]


class Weigher:
    """A thread has a few rows, which it shares with those whose numbers differ by `partners`."""

    def __init__(
        self,
        grid: Grid,
        sweep: Sweep,
        masks: Masks,
        rows: int,
        columns: Places,
        partners: list[int],
    ) -> None:
        self.grid, self.builder, self.sweep, self.masks = grid, grid.builder, sweep, masks
        self.columns = columns if sweep.columns else [(row, Sum(0)) for row in range(rows)]
        self.partners, self.op = partners, grid.builder.op
        self.sums = Registers(self.builder, FLOAT, len(self.columns))
        self.peaks, self.totals = (Registers(self.builder, FLOAT, rows) for _ in range(2))
        self.identity = -math.inf if sweep.reduction.arg is Ops.MAX else 0
        self.combine = self.op(sweep.reduction.arg.name.lower())

    def number(self, number: float) -> Value:
        return self.builder.constant(FLOAT, number)

    def start(self, batch: Point, rows: Sequence[Sum]) -> None:
        self.rows = rows
        self.at = [{**batch, **self.grid.point((self.sweep.row,), row)} for row in rows]
        self.sums.fill(self.identity)
        self.peaks.fill(LOWEST)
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
        return [{**self.at[row], **self.grid.point(self.sweep.keys, key)} for row, key in places]

    def start_reads(self, places: Places) -> None:
        """Loads what gradients take for each row or key, to arrive while the scores are made."""
        sweep, evaluator = self.sweep, ScoreEvaluator(self.builder, self.points(places))
        for uop in UOp.sink(*sweep.factors).toposort(lambda uop: uop.op is not Ops.REDUCE):
            if uop.op is Ops.INDEX and not {sweep.row, *sweep.keys} <= uop.ranges.keys():
                evaluator.numbers(uop)

    def weigh(self, scores: Sequence[Sequence[Value]], places: Places, masked: bool) -> list[Value]:
        """If the sweep has no values, this also adds the weights to the sums. Where a mask is at
        work, scores are rounded as written, since it may count on that."""
        builder, grid, sweep, self.places = self.builder, self.grid, self.sweep, places
        at = self.points(places)
        for (node, *_), values in zip(sweep.scores, scores, strict=True):
            for point, value in zip(at, values, strict=True):
                point[node] = value
        evaluator, extent = ScoreEvaluator(builder, at), grid.extent(sweep.keys)
        inside = [builder.less(key, extent) if masked else builder.true for _, key in places]

        def form(uop: UOp) -> UOp:
            exact = masked and self.masks.idle
            return uop if exact else unrounded(uop.substitute(self.masks.unmasked))

        def kept(uop: UOp, otherwise: float) -> list[Value]:
            pairs = zip(inside, evaluator.values(uop, FLOAT), strict=True)
            return [builder.where(*pair, self.number(otherwise)) for pair in pairs]

        factors = []
        if sweep.factors:
            factors.append(kept(form(product(f.cast(FLOAT) for f in sweep.factors)), self.identity))
        if sweep.softmax:
            score, scale = form(sweep.softmax.score), 1.0
            if score.op is Ops.MUL and score.src[1].op is Ops.CONST and score.src[1].arg > 0:
                score, scale = score.src[0], score.src[1].arg
            bare = score is sweep.scores[0].node
            factors.append(self.softmax(kept(score, -math.inf), scale, bare))
        weights = [functools.reduce(self.op("mul"), each) for each in zip(*factors, strict=True)]
        if not sweep.columns:
            own = self.by_rows(self.combine, weights)
            self.sums.write(list(map(self.combine, self.sums.read(), own)))
        return weights

    def softmax(self, scores: list[Value], scale: float, bare: bool) -> list[Value]:
        """Of `scale` times the scores. Unless they are `bare` products they may be near the end of
        float32's range, and are lowered before they are multiplied."""
        assert self.sweep.softmax
        builder, rate = self.builder, self.sweep.softmax.rate
        add, mul, most, fma, power = map(self.op, ("add", "mul", "max", "fma", "exp2_ftz"))
        peaks = [mul(p, self.number(scale)) for p in self.shared(most, self.by_rows(most, scores))]
        for store in self.sweep.stores[1:2]:  # others will take the total as relative to this
            peaks = [builder.cast(builder.cast(p, store.src[0].dtype), FLOAT) for p in peaks]
        peaks = self.raised(peaks, rate)
        weights = []
        for (row, _), score in zip(self.places, scores, strict=True):
            lowering = mul(peaks[row], self.number(-rate if bare else -1))
            exponent = fma(score, self.number(scale * rate if bare else scale), lowering)
            weights.append(power(exponent if bare else mul(exponent, self.number(rate))))
        self.totals.write(list(map(add, self.totals.read(), self.by_rows(add, weights))))
        return weights

    def raised(self, peaks: list[Value], rate: float) -> list[Value]:
        """Takes those of the new peaks that rise enough, and repairs the sums for them."""
        builder, before = self.builder, self.peaks.read()
        mul, sub, power = map(self.op, ("mul", "sub", "exp2_ftz"))
        slack = self.number(SLACK / rate if len(self.sweep.stores) == 1 else 0)
        rises = [builder.pure("lt", dtypes.bool, slack, rise) for rise in map(sub, peaks, before)]
        peaks = list(map(builder.where, rises, peaks, before))
        with builder.only_if(functools.reduce(self.op("or"), rises)):
            falls = map(sub, self.peaks.read(), peaks)
            repairs = [power(mul(fall, self.number(rate))) for fall in falls]
            pairs = zip(self.sums.read(), self.columns, strict=True)
            self.sums.write([mul(each, repairs[row]) for each, (row, _) in pairs])
            self.totals.write(list(map(mul, self.totals.read(), repairs)))
            self.peaks.write(peaks)
        return peaks

    def finish(self, leads: Value) -> None:
        """Of the threads that have a row, one `leads`, and stores what there is one of."""
        builder, grid, sweep, sums = self.builder, self.grid, self.sweep, self.sums.read()
        at: list[dict[UOp, Number]] = [dict(each) for each in self.at]
        exist = [builder.less(row, grid.extent((sweep.row,))) for row in self.rows]
        if sweep.softmax:
            totals = self.shared(self.op("add"), self.totals.read())
            for point, peak, total in zip(at, self.peaks.read(), totals, strict=True):
                point |= {sweep.softmax.peak: peak, sweep.softmax.total: total}
        results, gates = [], []
        sums = sums if sweep.columns else self.shared(self.combine, sums)
        for (row, column), total in zip(self.columns, sums, strict=True):
            results.append(at[row] | grid.point(sweep.columns, column) | {sweep.reduction: total})
            inside = builder.less(column, grid.extent(sweep.columns)) if sweep.columns else leads
            gates.append(builder.all((exist[row], inside)))
        for store in sweep.stores:
            if sweep.reduction in store.backward_slice:
                grid.store(store, results, gates)
            else:
                grid.store(store, at, [builder.all((each, leads)) for each in exist])

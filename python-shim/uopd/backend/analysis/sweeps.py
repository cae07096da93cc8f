"""Reads attention, and each of its gradients, as a sweep.

A sweep stores f(reduction over keys of weight(row, key) * value(key, column)). A weight is any
elementwise expression of one or two scores, each of them a short product of a row and a key. The
value may be missing. In the gradient of the keys, the queries are the "keys".
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import Axes, is_fixed, reads_of, size
from uopd.backend.analysis.contraction import FLOATS, outer_reductions, side_of
from uopd.backend.analysis.kernel import UnsupportedError

FLOAT = dtypes.float32
LOWEST = -3.4028234663852886e38  # the first peak: with an infinity, a void row's repair is NaN
HALVES = ({dtypes.half}, {dtypes.bfloat16})


class Score(NamedTuple):
    node: UOp  # in the weights
    rows: UOp
    keys: UOp
    depth: UOp


class Softmax(NamedTuple):
    """A weight has the factor exp2((score - peak) * rate), with the row's own largest score as its
    peak. The sweep finds that as it goes, and repairs its sums whenever that rises."""

    score: UOp
    rate: float
    power: UOp  # that factor, as it was written
    peak: UOp  # what stands for it in the stores
    total: UOp  # likewise, for the sum of those factors


@dataclass(frozen=True)
class Sweep:
    stores: tuple[UOp, ...]  # the result's, and then those of what its gradients need
    reduction: UOp  # what stands for it in those, with its op as the `arg`
    factors: tuple[UOp, ...]  # of a weight, but for a softmax's
    scores: tuple[Score, ...]
    values: UOp | None
    batch: Axes
    row: UOp
    keys: Axes
    columns: Axes  # one, if it has values
    in_halves: bool  # whether both products are of halves, or both of bfloat16s
    softmax: Softmax | None = None

    @property
    def dtype(self) -> DType:
        return self.scores[0].rows.dtype

    @property
    def work(self) -> int:
        """About how many instructions make a weight."""
        weights = UOp.sink(*self.factors, *(self.softmax or ())[:1]).toposort(gate=has_score)
        return 14 + sum(uop.op in GroupOp.ALU for uop in weights) - 3 * len(self.scores)


def has_score(uop: UOp) -> bool:
    return bool(uop.op_in_backward_slice_with_self(Ops.REDUCE))


def uncast(uop: UOp) -> UOp:
    is_cast = uop.op is Ops.CAST and dtypes.is_float(uop.src[0].dtype)
    return uncast(uop.src[0]) if is_cast else uop


def factors_of(term: UOp) -> list[UOp]:
    """Each from before it was widened."""
    if term.op is Ops.CAST and term.dtype is FLOAT and dtypes.is_float(term.src[0].dtype):
        return factors_of(term.src[0])
    return [f for each in term.src for f in factors_of(each)] if term.op is Ops.MUL else [term]


def product(factors: Iterable[UOp]) -> UOp:
    return functools.reduce(operator.mul, factors)


def scaled(value: UOp, factors: Iterable[UOp]) -> UOp:
    return product((value.cast(FLOAT), *(each.cast(FLOAT) for each in factors))).cast(value.dtype)


def score_of(node: UOp, keys: Axes) -> tuple[Score, UOp]:
    """And what stands for the node, which has factors outside that do not change along it."""
    term, *depth = node.src
    if node.arg != (Ops.ADD, 0) or len(depth) != 1 or not is_fixed(depth[0]) or has_score(term):
        raise UnsupportedError("a score is no sum along one axis")
    inside = [each for each in factors_of(term) if depth[0] in each.ranges]
    sides = [
        [f for f in inside if f.ranges.keys().isdisjoint(keys) is own] for own in (True, False)
    ]
    if not all(sides) or not all(map(reads_of, inside)):
        raise UnsupportedError("a score is no product of a row and a key")
    rows, others = map(product, sides)
    bare = (rows.cast(FLOAT) * others.cast(FLOAT)).reduce(*depth, arg=Ops.ADD)
    outside = (each for each in factors_of(term) if each not in inside)
    return Score(bare, rows, others, depth[0]), scaled(bare, outside).cast(node.dtype)


def sweep_of(store: UOp, statistics: Sequence[UOp] = ()) -> Sweep:
    """`statistics` are the stores of a softmax's peak and total, to the places that `store` reads.
    Raises UnsupportedError for anything else."""
    reduction, *others = outer_reductions(store)
    term, op = reduction.src[0], reduction.arg[0]
    if statistics and (guards := list(filter(replaces_nan, map(uncast, factors_of(term))))):
        return guarded(store, guards[0], statistics)
    inner = [uop for uop in term.toposort() if uop.op is Ops.REDUCE]
    if others or not 0 < len(inner) <= 2 or op not in (Ops.ADD, Ops.MAX):
        raise UnsupportedError("it is not one reduction over scores")
    scores, forms = zip(*(score_of(node, reduction.src[1:]) for node in inner), strict=True)
    keys = side_of(reduction.src[1:], reads_of(scores[0].keys)[-1])
    columns = tuple(a for a in reduction.ranges if not any(a in s.node.ranges for s in scores))
    values, weights, outside = sorted_factors(factors_of(term), keys, columns)
    operands = [*values, *(each for score in scores for each in (score.rows, score.keys))]
    kinds = {each.dtype for each in operands + weights * bool(values)}
    if not kinds <= {*FLOATS, dtypes.weakfloat}:
        raise UnsupportedError("it is not in float32 or narrower floats")
    if statistics:  # a softmax in float32 may be rounded after it is divided by its total
        parts = [part for each in weights for part in factors_of(uncast(each))]
        values, weights, outside = sorted_factors(values + parts + outside, keys, columns)
    elif op is Ops.MAX:
        values, weights, outside = [], [term], []
    if len(columns) != bool(values) or any(map(has_score, values)):
        raise UnsupportedError("its sum is no product of weights and values")
    row, total = row_of(scores, values, keys), UOp(Ops.NOOP, FLOAT, arg=op)
    batch = side_of(store.ranges.keys() - {row, *columns}, store.src[0])
    whole = store.substitute({reduction: scaled(total, outside).cast(reduction.dtype)}, walk=True)
    value = product(values) if values else None
    sweep = Sweep(
        (whole,), total, (*weights,), scores, value, batch, row, keys, columns, kinds in HALVES
    )
    sweep = with_softmax(sweep, *statistics) if statistics else sweep

    def plain(uop: UOp) -> UOp:
        return uop.substitute(dict(zip(inner, forms, strict=True)), walk=True)

    if softmax := sweep.softmax:
        softmax = softmax._replace(score=plain(softmax.score), power=plain(softmax.power))
    return replace(sweep, factors=tuple(map(plain, sweep.factors)), softmax=softmax)


def replaces_nan(uop: UOp) -> bool:
    is_choice = uop.op is Ops.WHERE and uop.src[0].op is Ops.CMPNE
    return is_choice and {*uop.src[0].src} == {uop.src[2]} and not has_score(uop.src[1])


def guarded(store: UOp, guard: UOp, statistics: Sequence[UOp]) -> Sweep:
    """PyTorch's exports put a number in place of each weight that is NaN. Either all of a row's
    are or none is, so such a row gets another sum, which needs no scores."""
    sweep = sweep_of(store.substitute({guard: guard.src[2]}, walk=True), statistics)
    softmax, other = sweep.softmax, store.src[1].substitute({guard: guard.src[1]}, walk=True)
    assert softmax
    divisors = [f for f in map(uncast, factors_of(uncast(guard.src[2]))) if not has_score(f)]
    is_plain = [each.op for each in divisors] == [Ops.RECIPROCAL] and not sweep.factors
    if not (
        is_plain
        and uncast(divisors[0].src[0]) is statistics[1].src[0]
        and uncast(sweep.stores[2].src[1]) is softmax.total
        and not any(sweep.row in each.ranges for each in outer_reductions(other.sink()))
    ):
        raise UnsupportedError("what it guards is no plain softmax")
    target, value = sweep.stores[0].src
    result = target.store((softmax.total > 0).where(value, other))
    return replace(sweep, stores=(result, *sweep.stores[1:]))


def sorted_factors(
    factors: list[UOp], keys: Axes, columns: Axes
) -> tuple[list[UOp], list[UOp], list[UOp]]:
    """The values, the weights, and those that can stand outside the sum."""
    if not all(map(is_fixed, columns)):
        raise UnsupportedError("its values have a symbolic width")
    outside = [each for each in factors if each.ranges.keys().isdisjoint(keys)]
    values = [f for f in factors if f not in outside and not f.ranges.keys().isdisjoint(columns)]
    return values, [each for each in factors if each not in (*outside, *values)], outside


def row_of(scores: Sequence[Score], values: list[UOp], keys: Axes) -> UOp:
    streamed = [score.keys for score in scores] + values
    rows = [
        axis
        for axis in scores[0].rows.ranges
        if all(axis in s.rows.ranges for s in scores)
        and all(axis not in s.ranges for s in streamed)
    ]
    if not all({*keys} <= {*each.ranges} for each in streamed):
        raise UnsupportedError("its scores and values have different shapes")
    return max(rows, key=size, default=UOp.range(1, -1))


def with_softmax(sweep: Sweep, peak_store: UOp, total_store: UOp) -> Sweep:
    (peak, largest), (total, summed) = peak_store.src, total_store.src
    largest, sums = uncast(largest), outer_reductions(total_store)
    if largest.op is not Ops.REDUCE or largest.arg[0] is not Ops.MAX or len(sums) != 1:
        raise UnsupportedError("its statistics are not a maximum and a sum")
    power, score = uncast(sums[0].src[0]), largest.src[0]
    exponent = uncast(power.src[0]) if power.op is Ops.EXP2 else power
    rate = exponent.src[1].arg if exponent.op is Ops.MUL and exponent.src[1].op is Ops.CONST else 0
    terms = set(map(uncast, uncast(exponent.src[0]).src)) if rate > 0 else set()
    lowered = {term for term in terms if term.op is Ops.MUL and term.src[1].arg == -1}
    rest = [each for each in sweep.factors if uncast(each) is not power]
    if not (
        sums[0].arg[0] is Ops.ADD
        and uncast(exponent.src[0]).op is Ops.ADD
        and terms - lowered == {uncast(score)}
        and [uncast(term.src[0]) for term in lowered] == [peak]
        and len(rest) == len(sweep.factors) - 1
        and {*largest.src[1:]} == {*sums[0].src[1:]} == {*sweep.keys}
        and {*peak.ranges} == {*total.ranges} == sweep.stores[0].ranges.keys() - {*sweep.columns}
        and not {peak.src[0], total.src[0]} & {*UOp.sink(score, *rest).toposort()}
    ):
        raise UnsupportedError("its weights are no softmax of its own scores")
    softmax = Softmax(
        score, rate, power, *(UOp(Ops.NOOP, FLOAT, arg=name) for name in ("peak", "total"))
    )
    found = {peak: softmax.peak.cast(peak.dtype)}
    found[total] = summed.substitute(
        {sums[0]: softmax.total.cast(sums[0].dtype), **found}, walk=True
    )
    target, value = sweep.stores[0].src
    stores = (
        target.store(value.substitute(found, walk=True)),
        *(a.store(b) for a, b in found.items()),
    )
    return replace(sweep, stores=stores, factors=tuple(rest), softmax=softmax)


class Masks:
    """Finds where a weight is nothing whatever the score, and where no mask changes it."""

    def __init__(self, sweep: Sweep, statistics: set[UOp]) -> None:
        """A mask reads none of the buffers in `statistics`."""
        self.statistics = statistics
        self.unmasked: dict[UOp, UOp] = {}  # each masking op, and what it gives where it is idle
        self.idle: list[UOp] = []
        if sweep.softmax:
            self.void = self.lowest(sweep.softmax.score)
        elif sweep.reduction.arg is Ops.MAX:
            self.void = self.lowest(sweep.factors[0])
        else:
            self.void = self.zero(product(each.cast(FLOAT) for each in sweep.factors))

    def is_mask(self, uop: UOp) -> bool:
        return not has_score(uop) and self.statistics.isdisjoint(uop.toposort())

    def lowest(self, uop: UOp) -> UOp:
        """When it is minus infinity."""
        if not has_score(uop):
            return uop.eq(-math.inf) if self.is_mask(uop) else UOp.const(False)
        scales = uop.op is Ops.MUL and uop.src[1].op is Ops.CONST and uop.src[1].arg > 0
        if uop.op is Ops.CAST or scales:
            return self.lowest(uop.src[0])
        if uop.op is Ops.ADD:
            for bias, rest in (uop.src, uop.src[::-1]):
                if uncast(bias).op in (Ops.WHERE, Ops.INDEX) and self.is_mask(bias):
                    self.note(uop, rest, bias.eq(0))
                    return self.lowest(bias) | self.lowest(rest)
            return UOp.const(False).usum(
                *(self.lowest(each) for each in uop.src if has_score(each))
            )
        return self.chosen(uop, self.lowest)

    def zero(self, uop: UOp) -> UOp:
        if not has_score(uop):
            return UOp.const(uop.op is Ops.CONST and uop.arg == 0)
        if uop.op is Ops.EXP2:
            return self.lowest(uop.src[0])
        if uop.op in (Ops.CAST, Ops.MUL):
            return UOp.const(False).usum(*map(self.zero, uop.src))
        return self.chosen(uop, self.zero)

    def chosen(self, uop: UOp, test: Callable[[UOp], UOp]) -> UOp:
        if uop.op is not Ops.WHERE or not self.is_mask(condition := uop.src[0]):
            return UOp.const(False)
        yes, no = uop.src[1:]
        if has_score(yes) != has_score(no):
            self.note(uop, yes if has_score(yes) else no, condition.eq(has_score(yes)))
        return condition.where(test(yes), test(no))

    def note(self, masking: UOp, unmasked: UOp, idle: UOp) -> None:
        self.unmasked[masking] = unmasked.cast(masking.dtype)
        self.idle.append(idle)

"""Reads attention, and each of its gradients, as a sweep.

A sweep stores f(reduction over keys of weight(row, key) * value(key, column)). A weight is any
elementwise expression of one or two scores, each of them a short product of a row and a key. The
value may be missing. In the gradient of the keys, the queries are the "keys".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import Axes, is_fixed, reads_of, size
from uopd.backend.analysis.factors import (
    depends_on,
    factors_of,
    is_moderate_constant,
    product,
    separated,
)
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import outer_reductions, side_of
from uopd.backend.analysis.numbers import FLOAT, FLOATS, uncast, unwidened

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
    maximum: UOp  # what stands for it in the stores
    total: UOp  # likewise, for the sum of those factors
    in_half: bool  # the script rounds its scores to half, so a finite one is small
    is_normalised: bool = False  # only sum / total is used, in which the peak cancels


@dataclass(frozen=True)
class Attention:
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
    # Whether roundings to a narrower float may be skipped between a score and its weight. Sweeps
    # that share a peak must agree on this.
    unrounded: bool = False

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


def scaled(value: UOp, factors: Iterable[UOp]) -> UOp:
    return product((value.cast(FLOAT), *(each.cast(FLOAT) for each in factors))).cast(value.dtype)


def score_of(node: UOp, keys: Axes) -> Score:
    term, *depth = node.src
    if node.arg != (Ops.ADD, 0) or len(depth) != 1 or not is_fixed(depth[0]) or has_score(term):
        raise UnsupportedError("a score is no sum along one axis")
    rows, others = map(unwidened, separated(term, keys) or (term, term))
    if rows is others or not all(reads_of(f) and depth[0] in f.ranges for f in (rows, others)):
        raise UnsupportedError("a score is no product of a row and a key")
    bare = (rows.cast(FLOAT) * others.cast(FLOAT)).reduce(*depth, arg=Ops.ADD)
    return Score(bare, rows, others, depth[0])


def attention_of(store: UOp, statistics: Sequence[UOp] = ()) -> Attention:
    """`statistics` are the stores of a softmax's peak and total, to the places that `store` reads.
    Raises UnsupportedError for anything else."""
    reduction, *others = outer_reductions(store)
    term, op = reduction.src[0], reduction.arg[0]
    if statistics and (guards := list(filter(replaces_nan, map(uncast, factors_of(term))))):
        return guarded(store, guards[0], statistics)
    inner = [uop for uop in term.toposort() if uop.op is Ops.REDUCE]
    if others or not 0 < len(inner) <= 2 or op not in (Ops.ADD, Ops.MAX):
        raise UnsupportedError("it is not one reduction over scores")
    scores = tuple(score_of(node, reduction.src[1:]) for node in inner)
    keys = side_of(reduction.src[1:], reads_of(scores[0].keys)[-1])
    columns = tuple(a for a in reduction.ranges if not any(a in s.node.ranges for s in scores))
    if op is Ops.MAX and (columns or statistics):
        raise UnsupportedError("it is a maximum of weighted values")
    weights, values, constants = weights_and_values(term, columns)
    operands = [each for score in scores for each in (score.rows, score.keys)]
    operands += [] if values is None else [weights, values]
    if not {each.dtype for each in (reduction, *inner, *operands)} <= {*FLOATS}:
        raise UnsupportedError("it is not in float32 or narrower floats")
    row, total = row_of(scores, values, keys), UOp(Ops.NOOP, FLOAT, arg=op)
    batch = side_of(store.ranges.keys() - {row, *columns}, store.src[0])
    whole = store.substitute({reduction: scaled(total, constants).cast(reduction.dtype)}, walk=True)
    in_halves = {each.dtype for each in operands} in HALVES
    attention = Attention(
        (whole,), total, (weights,), scores, values, batch, row, keys, columns, in_halves
    )
    attention = with_softmax(attention, *statistics) if statistics else attention
    bare = {node: score.node.cast(node.dtype) for node, score in zip(inner, scores, strict=True)}

    def plain(uop: UOp) -> UOp:
        return uop.substitute(bare, walk=True)

    if softmax := attention.softmax:
        softmax = softmax._replace(score=plain(softmax.score), power=plain(softmax.power))
    return replace(attention, factors=tuple(map(plain, attention.factors)), softmax=softmax)


def weights_and_values(term: UOp, columns: Axes) -> tuple[UOp, UOp | None, list[UOp]]:
    """Gives the two factors of a term as they were written, and constants that scale their sum."""
    if not columns:
        return unwidened(term), None, []
    operands = separated(term, columns)
    if len(columns) > 1 or not is_fixed(columns[0]) or operands is None or has_score(operands[1]):
        raise UnsupportedError("its sum is no product of weights and values of a fixed width")
    weights, values = map(unwidened, operands)
    constants = []
    while weights.op is Ops.MUL and is_moderate_constant(weights.src[1]):
        if weights.dtype is values.dtype is not dtypes.half:
            break  # nothing is gained, and the sum could overflow without it
        constants.append(weights.src[1].cast(weights.dtype))
        weights = unwidened(weights.src[0])
    return weights, values, constants


def replaces_nan(uop: UOp) -> bool:
    is_choice = uop.op is Ops.WHERE and uop.src[0].op is Ops.CMPNE
    return is_choice and {*uop.src[0].src} == {uop.src[2]} and not has_score(uop.src[1])


def guarded(store: UOp, guard: UOp, statistics: Sequence[UOp]) -> Attention:
    """PyTorch's exports put a number in place of each weight that is NaN. Either all of a row's
    are or none is, so such a row gets another sum, which needs no scores."""
    attention = attention_of(store.substitute({guard: guard.src[2]}, walk=True), statistics)
    softmax, other = attention.softmax, store.src[1].substitute({guard: guard.src[1]}, walk=True)
    assert softmax
    divisors = [f for f in map(uncast, factors_of(uncast(guard.src[2]))) if not has_score(f)]
    is_plain = [each.op for each in divisors] == [Ops.RECIPROCAL] and not attention.factors
    if not (
        is_plain
        and uncast(divisors[0].src[0]) is statistics[1].src[0]
        and uncast(attention.stores[2].src[1]) is softmax.total
        and not any(attention.row in each.ranges for each in outer_reductions(other.sink()))
    ):
        raise UnsupportedError("what it guards is no plain softmax")
    target, value = attention.stores[0].src
    result = target.store((softmax.total > 0).where(value, other))
    return replace(attention, stores=(result, *attention.stores[1:]))


def row_of(scores: Sequence[Score], values: UOp | None, keys: Axes) -> UOp:
    streamed = [score.keys for score in scores] + ([] if values is None else [values])
    rows = [
        axis
        for axis in scores[0].rows.ranges
        if all(axis in s.rows.ranges for s in scores)
        and all(axis not in s.ranges for s in streamed)
    ]
    if not all({*keys} <= {*each.ranges} for each in streamed):
        raise UnsupportedError("its scores and values have different shapes")
    return max(rows, key=size, default=UOp.range(1, -1))


def softmax_of(maximum_store: UOp, total: UOp) -> Softmax:
    """Checks that the store is of max(score), and the total sum(exp2((score - peak) * rate))."""
    maximum, largest = maximum_store.src[0], uncast(maximum_store.src[1])
    is_maximum = largest.op is Ops.REDUCE and largest.arg[0] is Ops.MAX
    if not is_maximum or total.arg[0] is not Ops.ADD or {*largest.src[1:]} != {*total.src[1:]}:
        raise UnsupportedError("its statistics are not a maximum and a sum")
    score, power = largest.src[0], uncast(total.src[0])
    exponent = uncast(power.src[0]) if power.op is Ops.EXP2 else None
    if exponent is None or exponent.op is not Ops.MUL or not is_moderate_constant(exponent.src[1]):
        raise UnsupportedError("it sums no exponentials")
    difference, rate = uncast(exponent.src[0]), exponent.src[1].arg
    terms = set(map(uncast, difference.src))
    negated = {term for term in terms if term.op is Ops.MUL and term.src[1].arg == -1}
    if not (
        difference.op is Ops.ADD
        and rate > 0
        and terms - negated == {uncast(score)}
        and [uncast(term.src[0]) for term in negated] == [maximum]
        and maximum.dtype is score.dtype is difference.dtype
    ):
        raise UnsupportedError("its exponents are not its scores less their maximum")
    marks = (UOp(Ops.NOOP, FLOAT, arg=name) for name in ("peak", "total"))
    return Softmax(score, rate, power, next(marks), next(marks), score.dtype is dtypes.half)


def with_softmax(attention: Attention, maximum_store: UOp, total_store: UOp) -> Attention:
    """Takes a softmax online. sum(exp(s - m) * v) = exp(n - m) * sum(exp(s - n) * v) for any n, so
    a sweep can use the largest score so far, and rescale its sums when that rises.

    A weight is that exponential, times functions of the total, which move outside the sum, and
    times at most one other factor, so that no two are multiplied that the script kept apart."""
    maximum, (total, summed) = maximum_store.src[0], total_store.src
    sums = outer_reductions(total_store)
    if len(sums) != 1:
        raise UnsupportedError("its total is not one sum")
    softmax, weights = softmax_of(maximum_store, sums[0]), attention.factors[0]
    factors = factors_of(uncast(weights))
    outside = [
        f for f in factors if {*reads_of(f)} == {total} and not depends_on(f, attention.keys)
    ]
    inside = [each for each in factors if each not in outside]
    rest = [each for each in inside if uncast(each) is not softmax.power]
    if not (
        len(rest) == len(inside) - 1 <= 1
        and all(each.dtype in (weights.dtype, dtypes.weakfloat) for each in rest)
        and {*sums[0].src[1:]} == {*attention.keys}
        and {*maximum.ranges}
        == {*total.ranges}
        == attention.stores[0].ranges.keys() - {*attention.columns}
        and not {maximum.src[0], total.src[0]} & {*UOp.sink(softmax.score, *rest).toposort()}
    ):
        raise UnsupportedError("its weights are no softmax of its own scores")
    # A row whose scores are all minus infinity never leaves the first peak.
    found = {maximum: softmax.total.ne(0).where(softmax.maximum, -math.inf).cast(maximum.dtype)}
    found[total] = summed.substitute(
        {sums[0]: softmax.total.cast(sums[0].dtype), **found}, walk=True
    )
    target, value = attention.stores[0].src
    value = value.substitute({attention.reduction: scaled(attention.reduction, outside)}, walk=True)
    value = value.substitute(found, walk=True)
    softmax = softmax._replace(is_normalised=is_normalised(value, attention.reduction, softmax))
    stores = (target.store(value), *(a.store(b) for a, b in found.items()))
    return replace(attention, stores=stores, factors=tuple(rest), softmax=softmax, unrounded=True)


def is_normalised(value: UOp, weighted: UOp, softmax: Softmax) -> bool:
    """Whether the value sees a softmax's sum, total and peak only as the sum over the total."""

    def is_quotient(uop: UOp) -> bool:
        factors = [uncast(each) for each in factors_of(uop) if each.op is not Ops.CONST]
        divisors = [uncast(each.src[0]) for each in factors if each.op is Ops.RECIPROCAL]
        return len(factors) == 2 and weighted in factors and divisors == [softmax.total]

    others = value.toposort(gate=lambda uop: not is_quotient(uop))
    return others.keys().isdisjoint((weighted, softmax.total, softmax.maximum))

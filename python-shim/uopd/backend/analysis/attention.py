"""Recognises attention, and each of its gradients, as an attention pass.

An attention pass stores

    epilogue(reduction over keys of weight(row, key) * value(key, column))

A weight is any elementwise expression of one or two scores, and a score is a short dot product of a
row and a key. In softmax(Q @ K.T) @ V the rows are Q, the keys K and the values V. The values may
be missing, as in a softmax's maximum. In the gradient of K the roles are swapped, and the queries
are the "keys".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import Axes, is_fixed, points, reads_of, size
from uopd.backend.analysis.factors import (
    depends_on,
    factors_of,
    is_moderate_constant,
    product,
    separated,
)
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import outer_reductions, side_of
from uopd.backend.analysis.numbers import FLOAT, FLOATS, reach, uncast, unwidened
from uopd.backend.analysis.ragged import length_of, without_masks

# The running maximum starts at the lowest finite float32. From minus infinity, the rescale of a
# fully masked row would be NaN.
LOWEST = -3.4028234663852886e38
SLACK = 8  # in halves, weights may rise to this power of two before the sums are rescaled
HALVES = ({dtypes.half}, {dtypes.bfloat16})


class Score(NamedTuple):
    """A score is the sum along `depth` of `rows * keys`."""

    node: UOp  # that sum, as it appears in the weights
    rows: UOp
    keys: UOp
    depth: UOp


class Softmax(NamedTuple):
    """An online softmax gives each weight the factor exp2((score - maximum) * rate), where the
    maximum is the row's largest score. The pass keeps a running maximum, and rescales its sums
    whenever that rises."""

    score: UOp
    rate: float
    power: UOp  # that factor, as it was written
    maximum: UOp  # stands for the row's maximum in the stores
    total: UOp  # stands for the row's sum of those factors in the stores
    in_half: bool  # the script rounds its scores to half, so a finite one is small
    is_normalised: bool = False  # only sum / total is used, in which the maximum cancels
    # The pass's weighted sum is 2^-headroom of the true one. So it cannot overflow before it is
    # divided, though values be near the end of float32's range.
    headroom: int = 0


@dataclass(frozen=True)
class Attention:
    stores: tuple[UOp, ...]  # the result's, and then those of what its gradients need
    reduction: UOp  # stands for the reduction over keys in the stores, with its op as the `arg`
    factors: tuple[UOp, ...]  # of a weight, apart from the softmax's exponential
    scores: tuple[Score, ...]
    values: UOp | None
    batch: Axes
    row: UOp
    keys: Axes
    columns: Axes  # one axis if there are values, and otherwise none
    in_halves: bool  # whether both matmuls are of halves, or both of bfloat16s
    softmax: Softmax | None = None
    # Whether roundings to a narrower float may be skipped between a score and its weight. Passes
    # that share a maximum must agree on this.
    unrounded: bool = False
    length: UOp | None = None  # if only so many keys count, which may differ along the batch

    @property
    def dtype(self) -> DType:
        return self.scores[0].rows.dtype

    @property
    def work(self) -> int:
        """Estimates how many instructions make a weight from its scores."""
        roots = [*self.factors, self.softmax.score] if self.softmax else self.factors
        steps = UOp.sink(*roots).toposort(gate=has_score)
        return 14 + sum(uop.op in GroupOp.ALU for uop in steps) - 3 * len(self.scores)


def has_score(uop: UOp) -> bool:
    return bool(uop.op_in_backward_slice_with_self(Ops.REDUCE))


def scaled(value: UOp, factors: Iterable[UOp]) -> UOp:
    return product((value.cast(FLOAT), *(each.cast(FLOAT) for each in factors))).cast(value.dtype)


def score_of(node: UOp, keys: Axes) -> Score:
    term, *depth = node.src
    if node.arg != (Ops.ADD, 0) or len(depth) != 1 or not is_fixed(depth[0]) or has_score(term):
        raise UnsupportedError("a score is no sum along one axis")
    rows, others = map(unwidened, separated(term, keys) or (term, term))
    if rows is others or not all(
        reads_of(each) and depth[0] in each.ranges for each in (rows, others)
    ):
        raise UnsupportedError("a score is no dot product of a row and a key")
    bare = (rows.cast(FLOAT) * others.cast(FLOAT)).reduce(*depth, arg=Ops.ADD)
    return Score(bare, rows, others, depth[0])


def attention_of(store: UOp, statistics: Sequence[UOp] = ()) -> Attention:
    """Returns the attention pass that does a store, or raises UnsupportedError if there is none.
    `statistics` are the stores of a softmax's maximum and total, to the places that `store`
    reads."""
    reduction, *others = outer_reductions(store)
    if statistics and (length := length_of(reduction)) is not None:
        return ragged(length, store, statistics)
    term, op = reduction.src[0], reduction.arg[0]
    guards = [factor for factor in map(uncast, factors_of(term)) if replaces_nan(factor)]
    if statistics and guards:
        return guarded(store, guards[0], statistics)
    inner = [uop for uop in term.toposort() if uop.op is Ops.REDUCE]
    if others or not 0 < len(inner) <= 2 or op not in (Ops.ADD, Ops.MAX):
        raise UnsupportedError("it is not one reduction over scores")
    scores = tuple(score_of(node, reduction.src[1:]) for node in inner)
    keys = side_of(reduction.src[1:], reads_of(scores[0].keys)[-1])
    columns = tuple(
        axis for axis in reduction.ranges if not any(axis in score.node.ranges for score in scores)
    )
    if op is Ops.MAX and (columns or statistics):
        raise UnsupportedError("it is a maximum of weighted values")
    weights, values, constants = weights_and_values(term, columns)
    operands = [each for score in scores for each in (score.rows, score.keys)]
    if values is not None:
        operands += [weights, values]
    if not {each.dtype for each in (reduction, *inner, *operands)} <= {*FLOATS}:
        raise UnsupportedError("it is not in float32 or narrower floats")
    row = row_of(scores, values, keys)
    total = UOp(Ops.NOOP, FLOAT, arg=op)
    batch = side_of(store.ranges.keys() - {row, *columns}, store.src[0])
    whole = store.substitute({reduction: scaled(total, constants).cast(reduction.dtype)}, walk=True)
    in_halves = {each.dtype for each in operands} in HALVES
    attention = Attention(
        (whole,), total, (weights,), scores, values, batch, row, keys, columns, in_halves
    )
    if statistics:
        attention = with_softmax(attention, *statistics)
    bare = {node: score.node.cast(node.dtype) for node, score in zip(inner, scores, strict=True)}

    def plain(uop: UOp) -> UOp:
        return uop.substitute(bare, walk=True)

    softmax = attention.softmax
    if softmax:
        softmax = softmax._replace(score=plain(softmax.score), power=plain(softmax.power))
    return replace(attention, factors=tuple(map(plain, attention.factors)), softmax=softmax)


def ragged(length: UOp, store: UOp, statistics: Sequence[UOp]) -> Attention:
    """Returns the pass for a softmax whose three reductions all end at one length."""
    store, *statistics = (without_masks(length, each) for each in (store, *statistics))
    attention = attention_of(store, statistics)
    if attention.length is not None or not {*length.ranges} <= {*attention.batch}:
        raise UnsupportedError("its rows have keys of different lengths")
    return replace(attention, length=length)


def weights_and_values(term: UOp, columns: Axes) -> tuple[UOp, UOp | None, list[UOp]]:
    """Returns the weights and the values of a term as they were written, and the constants that may
    scale their sum instead of each term."""
    if not columns:
        return unwidened(term), None, []
    operands = separated(term, columns)
    if len(columns) > 1 or not is_fixed(columns[0]) or operands is None or has_score(operands[1]):
        raise UnsupportedError("its sum is no matmul of weights and values of a fixed width")
    weights, values = map(unwidened, operands)
    constants = []
    while weights.op is Ops.MUL and is_moderate_constant(weights.src[1]):
        rest, constant = unwidened(weights.src[0]), weights.src[1]
        may_overflow = abs(constant.arg) < 1 and {rest.dtype, values.dtype} != {dtypes.half}
        if may_overflow or weights.dtype is values.dtype is not dtypes.half:
            break  # the sum could overflow without it, or nothing is gained
        constants.append(constant.cast(weights.dtype))
        weights = rest
    return weights, values, constants


def replaces_nan(uop: UOp) -> bool:
    """Says whether a value is where(x != x, number, x)."""
    is_choice = uop.op is Ops.WHERE and uop.src[0].op is Ops.CMPNE
    return is_choice and {*uop.src[0].src} == {uop.src[2]} and not has_score(uop.src[1])


def guarded(store: UOp, guard: UOp, statistics: Sequence[UOp]) -> Attention:
    """Returns the pass for a softmax whose NaN weights are replaced by a number, as in PyTorch's
    exports. Either all of a row's weights are NaN or none is, so such a row gets another sum, which
    needs no scores."""
    attention = attention_of(store.substitute({guard: guard.src[2]}, walk=True), statistics)
    softmax = attention.softmax
    assert softmax
    fallback = store.src[1].substitute({guard: guard.src[1]}, walk=True)
    divisors = [
        factor for factor in map(uncast, factors_of(uncast(guard.src[2]))) if not has_score(factor)
    ]
    is_plain = [each.op for each in divisors] == [Ops.RECIPROCAL] and not attention.factors
    if not (
        is_plain
        and uncast(divisors[0].src[0]) is statistics[1].src[0]
        and uncast(attention.stores[2].src[1]) is softmax.total
        and not any(attention.row in each.ranges for each in outer_reductions(fallback.sink()))
    ):
        raise UnsupportedError("what it guards is no plain softmax")
    target, value = attention.stores[0].src
    result = target.store((softmax.total > 0).where(value, fallback))
    return replace(attention, stores=(result, *attention.stores[1:]))


def row_of(scores: Sequence[Score], values: UOp | None, keys: Axes) -> UOp:
    """Returns the longest axis that moves the rows of every score, and no keys or values."""
    along_keys = [score.keys for score in scores]
    if values is not None:
        along_keys.append(values)
    rows = [
        axis
        for axis in scores[0].rows.ranges
        if all(axis in score.rows.ranges for score in scores)
        and all(axis not in operand.ranges for operand in along_keys)
    ]
    if not all({*keys} <= {*operand.ranges} for operand in along_keys):
        raise UnsupportedError("its scores and values have different shapes")
    return max(rows, key=size, default=UOp.range(1, -1))


def softmax_of(maximum_store: UOp, total: UOp) -> Softmax:
    """Returns the softmax whose store is of max(score), and whose total is sum(exp2((score -
    maximum) * rate)). Raises UnsupportedError if they are anything else."""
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
    return Softmax(
        score,
        rate,
        power,
        maximum=UOp(Ops.NOOP, FLOAT, arg="maximum"),
        total=UOp(Ops.NOOP, FLOAT, arg="total"),
        in_half=score.dtype is dtypes.half,
    )


def with_softmax(attention: Attention, maximum_store: UOp, total_store: UOp) -> Attention:
    """Returns the pass with an online softmax. sum(exp(s - m) * v) = exp(n - m) * sum(exp(s - n) *
    v) for any n, so a pass can subtract the running maximum, and rescale its sums when that rises.

    A weight must be that exponential, times functions of the total, which move outside the sum, and
    times at most one other factor, so that no two are multiplied that the script kept apart."""
    maximum = maximum_store.src[0]
    total, summed = total_store.src
    sums = outer_reductions(total_store)
    if len(sums) != 1:
        raise UnsupportedError("its total is not one sum")
    softmax = softmax_of(maximum_store, sums[0])
    weights = attention.factors[0]
    factors = factors_of(uncast(weights))
    outside = [
        factor
        for factor in factors
        if {*reads_of(factor)} == {total} and not depends_on(factor, attention.keys)
    ]
    inside = [each for each in factors if each not in outside]
    rest = [each for each in inside if uncast(each) is not softmax.power]
    row_axes = attention.stores[0].ranges.keys() - {*attention.columns}
    if not (
        len(rest) == len(inside) - 1
        and len(rest) <= 1
        and all(each.dtype in (weights.dtype, dtypes.weakfloat) for each in rest)
        and {*sums[0].src[1:]} == {*attention.keys}
        and {*maximum.ranges} == {*total.ranges} == row_axes
        and not {maximum.src[0], total.src[0]} & {*UOp.sink(softmax.score, *rest).toposort()}
    ):
        raise UnsupportedError("its weights are no softmax of its own scores")
    # In a row whose scores are all minus infinity, the running maximum stays at LOWEST.
    statistics = {
        maximum: softmax.total.ne(0).where(softmax.maximum, -math.inf).cast(maximum.dtype)
    }
    statistics[total] = summed.substitute(
        {sums[0]: softmax.total.cast(sums[0].dtype), **statistics}, walk=True
    )
    target, value = attention.stores[0].src
    softmax = softmax._replace(headroom=headroom_of(attention, rest))
    whole = scaled(attention.reduction, [*outside, UOp.const(2.0**softmax.headroom)])
    value = value.substitute({attention.reduction: whole}, walk=True)
    value = value.substitute(statistics, walk=True)
    softmax = softmax._replace(is_normalised=is_normalised(value, attention.reduction, softmax))
    stores = (
        target.store(value),
        *(place.store(statistic) for place, statistic in statistics.items()),
    )
    return replace(attention, stores=stores, factors=tuple(rest), softmax=softmax, unrounded=True)


def with_scale_outside(attention: Attention) -> Attention | None:
    """Applies dot(q * s, k * s) = dot(q, k) * s^2, so that TMA can read the q and k of an ONNX file
    as they are. All must be halves, whose products cannot overflow, and s the same throughout."""
    score, softmax = attention.scores[0], attention.softmax
    operands = score.rows, score.keys
    are_scaled = all(each.op is Ops.MUL and each.dtype is dtypes.half for each in operands)
    if not softmax or not are_scaled:
        return None
    (rows, scale), (keys, other) = (each.src for each in operands)
    if scale is not other or scale.ranges or scale.dtype is not dtypes.half:
        return None
    node = (rows.cast(FLOAT) * keys.cast(FLOAT)).reduce(score.depth, arg=Ops.ADD)
    square = scale.cast(FLOAT) * scale.cast(FLOAT)
    moved = {score.node: node * square}
    return replace(
        attention,
        scores=(Score(node, rows, keys, score.depth), *attention.scores[1:]),
        factors=tuple(each.substitute(moved, walk=True) for each in attention.factors),
        softmax=softmax._replace(score=softmax.score.substitute(moved, walk=True)),
    )


def headroom_of(attention: Attention, factors: Sequence[UOp]) -> int:
    """Returns the power of two by which a sum of weighted values may exceed the largest value. The
    weights have these `factors` beside their exponential."""
    if attention.values is None or (attention.in_halves and attention.dtype is dtypes.half):
        return 0
    growth = math.log2(points(attention.keys)) + sum(map(reach, factors))
    if growth == math.inf:
        raise UnsupportedError("its weights have a factor with which their sum could overflow")
    return math.ceil(growth) + (SLACK if attention.in_halves else 0)


def is_normalised(value: UOp, weighted: UOp, softmax: Softmax) -> bool:
    """Says whether a value uses a softmax's weighted sum, total and maximum only in the quotient
    sum / total."""

    def is_quotient(uop: UOp) -> bool:
        factors = [uncast(each) for each in factors_of(uop) if each.op is not Ops.CONST]
        divisors = [uncast(each.src[0]) for each in factors if each.op is Ops.RECIPROCAL]
        return len(factors) == 2 and weighted in factors and divisors == [softmax.total]

    others = value.toposort(gate=lambda uop: not is_quotient(uop))
    return others.keys().isdisjoint((weighted, softmax.total, softmax.maximum))

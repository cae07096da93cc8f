"""Softmax and attention, and their near misses."""

import math

import numpy as np
from tinygrad import Tensor

from differential.bounded import FLOATS, Bounded
from differential.graph import Value
from differential.program import gradient, lowered, motif, normalised


def masked(p, scores):
    rows, columns = scores.shape
    seen = p.pick(np.tri(rows, columns, columns - rows), p.random.random(scores.shape) < 0.7) > 0
    seen[1 : p.pick(1, 2)] = False
    lowest = -FLOATS[scores.dtype][1]
    causal = Bounded(np.tri(rows, columns), "bool")
    return p.pick(
        scores,
        Value(causal, lambda: Tensor.arange(rows)[:, None] >= Tensor.arange(columns)).where(
            scores, -math.inf
        ),
        p.given(seen, "bool").where(scores, -math.inf),
        scores + p.given(np.where(seen, 0, p.pick(lowest, -math.inf)), scores.dtype),
    )


@motif("flash", "flash", "pieces", "decode", "chunks", weight=5)
def softmax(p):
    columns = p.pick(p.columns, 150)
    q, k, v = (p.operand(n, p.depth) for n in (p.rows, columns, columns))
    scores = masked(
        p, p.pick(q @ k.T, (q @ k.T).scaled(0.3), (q @ k.T).cast("float32").scaled(0.25))
    )
    powers, maximum = lowered(scores).call("exp"), scores.reduced("max", -1, True)
    weights, total = normalised(powers), powers.reduced("sum", -1, True)
    one = p.given([1], scores.dtype)

    def mixed(weights):
        return (weights.cast(v.dtype) @ v).hiding_nans()

    def unless_void(result):
        void = Bounded(maximum.expected.value == -np.inf, "bool", 0 * maximum.expected.error)
        return Value(void, lambda m: m == -math.inf, maximum).where(p.given([0], v.dtype), result)

    variants = (
        lambda: mixed(weights),
        lambda: mixed(weights),
        lambda: mixed(powers * (total + one).call("reciprocal")),
        lambda: mixed(powers),
        lambda: mixed(weights * p.data(scores.dtype, columns, kind="normal")),
        lambda: mixed(normalised(lowered(scores).scaled(0.5))),
        lambda: mixed(weights.apply(lambda w: w.isnan().where(0, w), lambda w: w)),
        lambda: unless_void(mixed(weights)),
        lambda: weights.reduced("max", -1),
        lambda: -(-weights).reduced("max", -1),
        lambda: (weights * scores).reduced("sum", -1).hiding_nans(),
        lambda: total.call("log") + maximum,
    )
    return [p.pick(*variants)()]


@motif("flash", "flash", "flash", "decode")
def shared_keys(p):
    """A few rows of each head attend to the same keys, as in a language model's token."""
    heads, rows, keys = p.pick((2, 4, 300), (34, 4, 130), (20, 7, 270))
    q, k = (p.data(p.dtype, heads, n, 32) for n in (rows, keys))
    scores = (q @ k.T).scaled(0.125)
    scores = p.pick(scores, p.mask(heads, rows, keys).where(scores, -math.inf))
    weights = normalised(lowered(scores).call("exp"))
    return [(weights @ p.data(p.dtype, heads, keys, 64)).hiding_nans()]


@motif("flash", "flash", "flash")
def padded_attention(p):
    """Some rows are wholly masked, by an infinity or by the lowest finite number."""
    q, k, v = (p.data(p.dtype, n, p.depth, kind="normal") for n in (40, 64, 64))
    seen = np.arange(64) < p.random.integers(-16, 64, (40, 1))
    fill = p.pick(-math.inf, -FLOATS[p.dtype][1] / (2 if p.dtype == "half" else 1))
    scores = (q @ k.T).scaled(0.25) + p.given(np.where(seen, 0, fill), p.dtype)
    result = normalised(lowered(scores).call("exp")) @ v
    if fill > -math.inf:
        return [Value(Bounded(np.ones(result.shape), "bool"), Tensor.isfinite, result)]
    is_void = Bounded(~seen.any(-1, keepdims=True), "bool")
    void = Value(is_void, lambda s: s.max(-1, keepdim=True) == -math.inf, scores)
    return [void.where(p.given([0], p.dtype), result)]


@motif("flash", "flash", "flash")
def scaled_operands(p):
    """Queries and keys are each scaled by a number from memory, as in an ONNX file."""
    q, k, v = (p.data("half", n, p.depth, kind="normal") for n in (40, p.columns, p.columns))
    scale = p.given([p.pick(0.4, 0.4, -0.4, 0, 1e-6)], "half")
    scores = masked(p, (q * scale) @ (k * p.pick(scale, scale, -scale)).T)
    return [(normalised(lowered(scores).call("exp")) @ v).hiding_nans()]


@motif("flash", "flash")
def shared_softmax(p):
    """Its users take different rows of it, or its maximum."""
    q, k, v = (p.data(p.dtype, 64, p.depth, kind="normal") for _ in "qkv")
    scores = (q @ k.T).scaled(0.25)
    weights, maxima = normalised(lowered(scores).call("exp")), scores.reduced("max", -1, True)
    second = p.pick(weights[32:] @ k, weights.T @ (v * maxima), weights.reduced("sum", 0))
    return [p.pick(weights, weights[:32]) @ v, second]


@motif("flash", "flash", "chunks", weight=2)
def attention_gradients(p):
    kinds = "normal", "normal", "normal", "ties", "large"
    shapes = [(n, p.depth) for n in (40, p.columns, p.columns, 40)]
    q, k, v, pushed = (p.data(p.dtype, *shape, kind=p.pick(*kinds)) for shape in shapes)
    weights = normalised(lowered(masked(p, (q @ k.T).scaled(0.25))).call("exp"))
    out, w = weights @ v, weights.expected
    pulled = pushed.expected @ v.T.expected
    slopes = (w * (pulled - (w * pulled).sum(-1, True))).cast(p.dtype, 4).scaled(0.25)
    expected = slopes @ k.expected, transposed(slopes) @ q.expected, transposed(w) @ pushed.expected
    pairs = zip(expected, (q, k, v), strict=True)
    return [out.hiding_nans(), *(gradient(e.without_nans(), out, x, pushed) for e, x in pairs)]


def transposed(matrix):
    return matrix.moved(np.transpose)

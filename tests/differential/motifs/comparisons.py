"""Values that reach a comparison or an index."""

import numpy as np
from tinygrad import Tensor

from differential.bounded import Bounded
from differential.graph import Value
from differential.program import gradient, motif


@motif("flash", weight=3)
def ranking(p):
    """Whichever way rounding breaks a tie, an index must lead to the value that was found."""
    if p.chance(0.5):
        p.rows, p.columns = p.pick(2, 8), p.pick(4, 8, 32)
    x = p.scores()
    sort = p.columns <= 8
    largest = x.expected.ordered(lambda a: -np.sort(-a, -1)[:, : 1 + sort])
    largest = Bounded(largest.value, x.dtype, largest.error + 0 * x.expected.max(-1, True).error)
    if sort:
        found = Value(largest, lambda x: x.gather(-1, x.topk(2)[1]), x)
    else:
        found = Value(largest, lambda x: x.gather(-1, x.argmax(-1, keepdim=True)), x)
    ones = Bounded(np.ones(p.rows), x.dtype, 0.05 + 0 * largest.error[:, 0])
    shares = Value(ones, lambda x: x.max(-1).sum().gradient(x)[0].sum(-1), x)
    p.columns = max(p.columns, 32)
    return p.pick([found], [shares], [found, shares])


@motif("flash", "flash")
def nearest_centre(p):
    """Each distance is rounded three times, and must be found again among those."""
    x, w = (p.data(p.dtype, n, p.depth, kind="normal") for n in (40, p.columns))
    offsets = p.data(p.dtype, 40, 1, kind="normal"), p.data(p.dtype, p.columns, kind="normal")
    scores = (x @ w.T).scaled(0.7) + offsets[0] + offsets[1]
    found = Bounded(np.ones(40), "bool")
    searches = (
        lambda scores: scores.argmax(-1) < scores.shape[-1],
        lambda scores: (scores == scores.max(-1, keepdim=True)).float().sum(-1) > 0,
    )
    return [Value(found, p.pick(*searches), scores)]


@motif("flash")
def hashing(p):
    signs = p.operand(p.rows, p.depth) @ p.operand(32, p.depth).T > p.given([0], p.dtype)
    powers = 1 << np.arange(32)
    codes = Bounded(signs.expected.value @ powers, "uint32", signs.expected.error.max(-1))
    return [Value(codes, lambda s, bits: (s * bits).sum(-1), signs, p.given(powers, "uint32"))]


@motif("rows", "flat")
def whole_and_fraction(p):
    """Two kernels use one value, and agree on which side of a whole number it lies. Or each works
    out a multiply-add, and one finds the other's maximum."""
    if p.chance(0.5):
        x, w, b = (p.data("float32", *shape, kind="normal") for shape in ((16, 64), (64,), (64,)))

        def finds(y):
            return (y == y.max(-1, keepdim=True)).contiguous().any(-1)

        return [Value(Bounded(np.ones(16), "bool"), finds, x * w + b)]
    x = p.data("float32", 8, p.depth, kind="normal").call("relu")
    share = x * x.reduced("sum", -1, True).call("reciprocal").stored()
    total = share.reduced("sum", -1).stored()

    def agree(total):
        below, above = (total < 1).contiguous(), (total[:, None] >= 1).expand(8, 64).contiguous()
        return below[:, None] != above

    return [
        Value(Bounded(np.ones((8, 64)), "bool", 0 * total.expected.error[:, None]), agree, total)
    ]


@motif("scatter")
def lookup(p):
    ids = p.random.integers(0, 70, p.columns)
    table, pushed = p.operand(70, p.depth), p.operand(p.columns, p.depth)
    rows = Value(
        table.expected.moved(lambda a: a[ids]), Tensor.__getitem__, table, p.given(ids, "int32")
    )
    named = Bounded((np.arange(70)[:, None] == ids)[..., None], "bool")
    pulled = named.where(pushed.expected, Bounded(0, p.dtype)).sum(1)
    return [rows, gradient(pulled, rows, table, pushed)]

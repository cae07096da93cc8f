"""Reductions, norms and elementwise steps."""

import numpy as np

from differential.bounded import Bounded
from differential.graph import Value
from differential.program import lowered, motif, normalised


@motif("split-k", weight=3)
def reduction(p):
    x, axis = p.scores(), p.pick(-1, -1, 0)
    x = x.stored() if p.chance(0.7) else x
    mean = x.reduced("sum", axis, True).scaled(1 / 32)
    return [
        p.pick(
            x.reduced("max", axis), -(-x).reduced("max", axis), x.call("relu").reduced("sum", axis)
        ),
        p.pick(x - mean, ((x - mean) * (x - mean)).reduced("sum", axis)),
    ]


@motif(weight=2)
def norm(p):
    """Its statistics may have other readers, or be those of columns or of long rows."""
    shape = (3, p.pick(1601, 2048)) if p.chance(0.3) else (p.rows, p.columns)
    x, axis = p.operand(*shape).stored(), p.pick(-1, -1, -1, 0)
    mean = x.reduced("sum", axis, True).scaled(1 / 32)
    spread = ((x - mean) * (x - mean)).reduced("sum", axis, True)
    result = p.pick((x - mean) * spread.call("reciprocal"), normalised(lowered(x).call("exp")))
    return [result, *([mean] if p.chance(0.2) else [])]


@motif()
def common_sum(p):
    """Two kernels take the same sum, or nearly."""
    x, w, other = (p.data(p.dtype, 40, p.depth) for _ in range(3))
    terms = (x * p.pick(w, w, other)).moved(lambda x: x.reshape(40, -1, 8))
    sums = (x * w).reduced("sum", -1), terms.reduced("sum", (1, 2))
    return [total * p.data(p.dtype, 40, kind="normal") for total in sums]


@motif()
def repeated(p):
    """Each layer makes the same small result for itself."""
    x, w = p.operand(p.rows, p.depth), p.operand(p.depth, p.depth)
    first, second = (x.moved(view).reduced("sum", -1, True).stored() for view in VIEWS)
    return [(x * first) @ w, x + second]


VIEWS = lambda x: x, lambda x: x[None][0:1].reshape(x.shape)


@motif()
def stored_steps(p):
    """What is stored is rounded and wraps round, even if it is then computed where it is used."""
    x, large = p.data("float32", p.columns, kind="normal"), Bounded(2.0**24, "float32")
    raised = Bounded((x.expected.value + large.value).astype(np.float32), "float32")
    high = Value(raised, lambda x: (x + 2.0**24).contiguous(), x)
    small = p.given(p.random.integers(0, 256, p.columns), "uint8")
    wrapped = Bounded((small.expected.value + 200) % 256 < 100, "bool")
    return [
        high.apply(lambda x: x - 2.0**24, lambda x: x - large),
        Value(wrapped, lambda x: (x + 200).contiguous() < 100, small),
    ]


@motif("elements", "simd", "*_on_*")
def integers(p):
    data = p.random.integers(0, 256, (p.columns, 64))
    signed, divisor = data.astype(np.int8), p.pick(2, 4, 8)
    quotients = Value(
        Bounded(signed // divisor, "int8"),
        lambda x: x.cast("int8") // divisor,
        p.given(data, "uint8"),
    )
    a, b = (p.random.integers(-(2**31), 2**31, (n, p.depth)) for n in (p.rows, p.columns))
    wrapped = Bounded((a @ b.T).astype(np.int32), "int32")
    return [
        quotients,
        Value(wrapped, lambda a, b: a @ b.T, p.given(a, "int32"), p.given(b, "int32")),
    ]

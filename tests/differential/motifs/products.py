"""Matmuls, with plain, masked, quantised and chosen weights."""

import numpy as np
from tinygrad import Tensor

from differential.bounded import Bounded
from differential.graph import Value
from differential.program import motif


@motif("pieces", "planes", "copies", "tma", "tma", "split-k", "registers", "simd", weight=3)
def product(p):
    depth = p.pick(p.depth, p.depth, 64, 128)
    x = p.operand(p.rows, depth, dtype=p.pick(p.dtype, "float32"))
    w = p.operand(depth, p.columns) if p.chance(0.5) else p.operand(p.columns, depth).T
    x = p.pick(x, x, x.call("relu"), x.scaled(0.3), x * p.data(x.dtype, depth, kind="normal"))
    y = x @ w
    return [p.pick(y, y, y.call("relu"), y + p.operand(p.columns))]


@motif("pieces", "planes", "registers", "gemv")
def selection(p):
    """Rows are chosen exactly, whatever the others hold."""
    ones = p.data(p.pick("float32", "half"), p.pick(p.rows, 64), 64, kind="sparse")
    table = p.data("float32", 64, p.pick(1, 16, p.columns), kind=p.pick("fill", "wide", "large"))
    return [ones @ table if p.chance(0.5) else table.T @ ones.T]


@motif("registers", "registers")
def few_rows(p):
    x = p.data("float32", p.pick(8, 16, 32), p.pick(64, 100, 128))
    return [x @ p.data(p.dtype, p.columns, x.shape[1]).T]


@motif("singles", "singles", "tma")
def several_products(p):
    first, second, *rest = (
        p.data(p.dtype, 33, p.depth) @ p.data(p.dtype, p.columns, p.depth).T
        for _ in range(p.pick(3, 3, 7))
    )
    return [p.pick(first + second, sum(rest, first + second), first * second)]


@motif("*_on_*", "simd")
def three_factors(p):
    """Two large factors must not meet before the small one."""
    large = 300 if p.dtype == "half" else 1e20
    a = p.given(p.random.uniform(1, 2, (1, p.columns, p.depth)) / large / 3, p.dtype)
    b, c = (p.given(p.random.uniform(1, 2, (40, 1, p.depth)) * large / 2, p.dtype) for _ in "bc")
    return [(b * a * c).cast("float32").reduced("sum", -1)]


@motif("masks", "*_on_*", "simd")
def masked_terms(p):
    rows, shape = max(p.rows, 33), (p.columns, p.depth)
    x, w = p.data(p.dtype, rows, 1, p.depth, kind="normal"), p.data(p.dtype, *shape, kind="special")
    mask = p.pick(p.mask(rows, 1, p.depth), p.mask(p.depth), p.mask(rows, 1, 1), p.mask(*shape))
    return [mask.where(x * w, 0).reduced("sum", -1)]


@motif("concatenations", "copies", "copies", weight=2)
def chained_products(p):
    w = p.operand(p.depth, p.depth)
    first, second = (p.operand(rows, p.depth) @ w for rows in (24, 16))
    both = first.apply(Tensor.cat, lambda *pair: joined(*pair), second)
    batched = p.operand(2, 20, p.depth) @ p.operand(2, p.depth, 16)
    turned = batched.moved(lambda x: x.transpose(0, 1), lambda a: a.swapaxes(0, 1))
    return [both, turned.moved(lambda x: x.reshape(20, 32)) @ p.operand(32, p.columns)]


def joined(first, second):
    values, errors = (
        np.vstack([getattr(each, name) for each in (first, second)]) for name in NAMES
    )
    return Bounded(values, first.dtype, errors)


NAMES = "value", "error"


@motif("gemv", "registers", "registers", "gemv", "dequant", "direct", "inputs", weight=4)
def quantised(p):
    """Codes with a scale for each 32, or integer data that only looks like them."""
    shape, dtype = (p.columns, 4, 32), p.pick("half", "half", "float32")
    kind, least, count, middle = p.pick(
        ("uint8", 0, 16, 8),
        ("uint8", 0, 256, 128),
        ("int8", -128, 256, 0),
        ("int8", 0, 2, 0),
        ("uint16", 30000, 10, 30004.5),
        ("int32", 16000000, 9, 16000004),
    )
    dtype = dtype if kind.endswith("8") else "float32"
    codes = p.given(p.random.integers(least, least + count, shape), kind).cast(dtype)
    w = codes.apply(lambda x: x - middle, lambda x: x - Bounded(middle, dtype))
    w = w * w if p.chance(0.5 if kind == "uint16" else 0.1) else w
    is_scaled = p.chance(0.6) and count > 2
    w = w * p.given(p.random.uniform(0.01, 0.02, (p.columns, 4, 1)), dtype) if is_scaled else w
    kinds = ("normal", "ties") if is_scaled else ("wide", "normal", "large")
    x = p.data(p.pick("float32", dtype), p.pick(1, 1, 3, 8, 20), 128, kind=p.pick(*kinds))
    if is_scaled and kind.endswith("8") and p.chance(0.4):  # beyond the range of a GEMV's quick way
        x = p.given(p.random.standard_normal((1, 128)) * p.pick(1e-30, 1e30), "float32")
    y = p.pick(x, x, x.call("relu")) @ w.moved(lambda x: x.reshape(-1, 128)).T
    if is_scaled and kind.endswith("8"):  # an offset may be applied once for each group
        offsets = 128 * 0.02 * abs(x.expected.value).sum(-1, keepdims=True) * 2.0**-20
        y = y.apply(lambda y: y, lambda y: Bounded(y.value, y.dtype, y.error + offsets))
    return [y]


def chosen(table, ids):
    rows = table.expected.moved(lambda array: array[ids.expected.value.astype(int)])
    return Value(rows, Tensor.__getitem__, table, ids)


def scaled_codes(p, codes):
    """Gives weights in half, with a scale for each 32 of their last axis."""
    shape = codes.shape
    scales = p.given(p.random.uniform(0.01, 0.02, (*shape[:-1], shape[-1] // 32, 1)), "half")
    groups = codes.moved(lambda x: x.reshape(*shape[:-1], -1, 32)) * scales
    return groups.moved(lambda x: x.reshape(shape))


def some_codes(p, *shape):
    """Gives signed bytes, or nibbles of which a byte holds two that lie some way apart."""
    if p.chance(0.4):
        return p.given(p.random.integers(-128, 128, shape), "int8").cast("half")
    apart = p.pick(1, 4, 8, 16, 32)
    data = p.random.integers(0, 256, (*shape[:-1], shape[-1] // apart // 2, apart))
    expected = Bounded(np.stack([data & 15, data >> 4], -2).reshape(shape), "uint8")

    def unpacked(data):
        return Tensor.stack(data & 15, data >> 4, dim=-2).reshape(shape)

    return Value(expected, unpacked, p.given(data, "uint8")).cast("half")


@motif("registers", "registers", "direct")
def packed_codes(p):
    x = p.data(p.pick("half", "float32"), p.pick(3, 8, 20), 256, kind=p.pick("normal", "special"))
    return [x @ scaled_codes(p, some_codes(p, p.columns, 256)).T]


@motif("experts", "experts", "direct", weight=2)
def experts(p):
    """Rows crowd to one expert or spread. In a near miss, the choice is one for all rows."""
    count, rows = p.pick(3, 8), p.pick(2, 9, 20)
    w = scaled_codes(p, some_codes(p, count, 24, 128))
    ids = p.random.integers(p.pick(0, -count), p.pick(1, count), (p.pick(rows, rows, rows, 1), 2))
    kind = p.pick("normal", "ties", "wide", "large", "special", "fill")
    x = p.data(p.pick("half", "half", "float32"), rows, 1, 1, 128, kind=kind)
    return [x @ chosen(w, p.given(ids, "int32")).T]


@motif("gemv", weight=2)
def scattered_choices(p):
    """Experts are chosen as tinygrad's language model does. Some places get none, or several."""
    places, rows = p.random.integers(-1, 20, (p.pick(1, 3), 20)), np.arange(20)
    ids = np.where(places[:, None] == rows[:2, None], rows, 0).max(-1)

    def scattered(places):
        numbers = Tensor.arange(20).float().expand(places.shape)
        return numbers.const_like(0).scatter(-1, places, numbers)[:, :2].int()

    picked = Value(Bounded(ids, "int32"), scattered, p.given(places, "int32"))
    return [p.data(p.dtype, len(places), 1, 1, 64) @ chosen(p.data(p.dtype, 20, 24, 64), picked).T]


@motif("direct", "gemv", "inputs", weight=2)
def tables(p):
    """Weights are looked up, and stored. In the near misses they are also compared, or returned."""
    codes = p.given(p.random.integers(0, 16, (p.columns, 128)), "uint8")
    table = p.given(p.random.integers(-127, 128, 16), "half")
    w = scaled_codes(p, chosen(table, codes)).stored()
    x = p.data(p.pick("half", "float32"), p.pick(1, 3, 8), 128)
    y = p.pick(x, x.call("relu")) @ w.T
    return [y, *p.pick([], [], [], [w], [w > p.given([0], "half")])]

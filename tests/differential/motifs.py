"""The pieces that random programs are composed of.

Each motif takes operands that earlier ones made, where their shapes fit, and most have variants
that nearly match what a rewrite looks for. The references for gradients are written out by hand.
"""

import math

import numpy as np
from tinygrad import Tensor

from differential.bounded import FLOATS, Bounded
from differential.graph import Graph, Value

MOTIFS = []


def motif(*wishes, weight=1):
    """`wishes` are rewrites and schedules that it could take, and would seldom get by chance."""

    def register(function):
        MOTIFS.extend([(function, wishes)] * weight)
        return function

    return register


class Program(Graph):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick("float32", "float32", "half", "half", "bfloat16")
        self.rows, self.depth = self.pick(1, 5, 33, 40, 64), self.pick(16, 24, 32, 64)
        self.columns = self.pick(32, 40, 64, 77)
        self.made, self.outputs, self.names, self.wishes = [], [], [], []
        for _ in range(self.pick(1, 2, 2, 3)):
            function, wishes = self.pick(*MOTIFS)
            self.names.append(function.__name__)
            self.wishes += [wish for wish in wishes if self.chance(0.5)]
            results = function(self)
            self.made += [each for each in results if each.dtype in FLOATS]
            self.outputs += results
        used = {source for value in self.outputs for source in ancestors(value)}
        self.outputs = [each for each in self.outputs if each not in used or self.chance(0.3)]

    def operand(self, *shape, dtype=None):
        fitting = [each for each in self.made if each.shape == shape]
        if fitting and self.chance(0.7):
            return self.pick(*fitting).cast(dtype or self.dtype)
        return self.data(dtype or self.dtype, *shape)

    def scores(self):
        """Gives a product, or an elementwise expression of the same shape."""
        if self.chance(0.3):
            x = self.operand(self.rows, self.columns)
            return x * self.operand(self.columns) + self.operand(self.columns)
        return self.operand(self.rows, self.depth) @ self.operand(self.columns, self.depth).T

    def function(self, **tensors):
        built = dict(
            zip(self.inputs, (tensors[f"in{n}"] for n in range(len(tensors))), strict=True)
        )
        results = [each.tensor(built) for each in self.outputs]
        results = [each.float() if each.is_floating_point() else each for each in results]
        named = {f"out{n}": each.clone() for n, each in enumerate(results)}
        Tensor.realize(*named.values())
        return named


def ancestors(value):
    return {each for source in value.sources for each in (source, *ancestors(source))}


def gradient(expected, result, of, pushed):
    return Value(expected, lambda y, x, g: y.gradient(x, gradient=g)[0], result, of, pushed)


# ---- Products ----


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
    first, second, third = (
        p.data(p.dtype, 33, p.depth) @ p.data(p.dtype, p.columns, p.depth).T for _ in range(3)
    )
    return [p.pick(first + second, first + second + third, first * second)]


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


@motif("experts", "experts", "direct", weight=2)
def experts(p):
    """Rows crowd to one expert or spread. In a near miss, the choice is one for all rows."""
    count, rows = p.pick(3, 8), p.pick(2, 9, 20)
    w = scaled_codes(
        p, p.given(p.random.integers(-128, 128, (count, 24, 128)), "int8").cast("half")
    )
    ids = p.random.integers(p.pick(0, -count), p.pick(1, count), (p.pick(rows, rows, rows, 1), 2))
    kind = p.pick("normal", "ties", "wide", "large", "special")  # codes times a fill would overflow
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


# ---- Reductions ----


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
    """Its statistics may have other readers, or be those of columns."""
    x, axis = p.operand(p.rows, p.columns).stored(), p.pick(-1, -1, -1, 0)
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


# ---- Comparisons ----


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


# ---- Softmax, and its near misses ----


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


def lowered(scores):
    return scores.apply(lambda s: s - s.max(-1, keepdim=True).detach(), Bounded.less_its_maximum)


def normalised(powers):
    return powers * powers.reduced("sum", -1, True).call("reciprocal")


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


# ---- Windows ----


@motif(
    "masks",
    "overlaps",
    "overlaps",
    "activations",
    "activations",
    "factors",
    "*_on_*",
    "simd",
    weight=4,
)
def convolution(p):
    taps, stride, side = p.pick(2, 3, 3), p.pick(1, 1, 2), p.pick(6, 8)
    groups, inputs, outputs = p.pick((1, 8, 16), (1, 8, 16), (8, 1, 1))
    x = p.data(p.dtype, groups, inputs, side, side, kind=p.pick("normal", "wide"))
    w = p.data(p.dtype, groups, outputs, inputs, taps, taps, kind=p.pick("normal", "special"))
    x = x.call("relu") if p.chance(0.6) else x
    # For each output pixel and tap, the number of the pixel that it sees, or 0 in the padding.
    numbers = np.pad(np.arange(1, side * side + 1).reshape(side, side), 1)
    sources = np.lib.stride_tricks.sliding_window_view(numbers, (taps, taps))[::stride, ::stride]
    flat = x.expected.moved(
        lambda a: np.pad(a.reshape(groups, inputs, -1), [(0, 0), (0, 0), (1, 0)])
    )
    patches = flat.moved(
        lambda a: a[:, None, :, sources].reshape(groups, 1, inputs, *sources.shape)
    )
    weights = w.expected.moved(lambda a: a[:, :, :, None, None])

    def convolve(x, w):
        images, filters = x.reshape(1, -1, side, side), w.reshape(-1, inputs, taps, taps)
        y = images.conv2d(filters, groups=groups, stride=stride, padding=1)
        return y.reshape(groups, outputs, *y.shape[2:])

    y = Value((patches * weights).sum((2, 5, 6)), convolve, x, w)
    pushed = p.data(p.dtype, *y.shape, kind="normal")
    slopes = pushed.expected.moved(lambda a: a[:, :, None, :, :, None, None])
    parts = (slopes * weights).sum(1).moved(lambda a: a.reshape(groups, inputs, 1, -1))
    sees = Bounded(sources.ravel() == np.arange(1, side * side + 1)[:, None], "bool")
    pulled = sees.where(parts, Bounded(0, p.dtype)).sum(-1).moved(lambda a: a.reshape(x.shape))
    edges = [(0, 0), (0, 0), (1, 1), (1, 1)]
    return [
        y.moved(lambda x: x.pad(edges), lambda a: np.pad(a, edges)),
        gradient(pulled, y, x, pushed),
        gradient((slopes * patches).sum((3, 4)), y, w, pushed),
    ]


@motif("copies", "copies", "tma", "shifts", "registers", weight=2)
def stacked_convolutions(p):
    """What lies between them may have its channels moved last."""
    channels, rows, columns = p.pick(16, 64, 64), p.pick(3, 5), p.pick(4, 6)
    x = p.data(p.dtype, 2, 8, rows, columns, kind=p.pick("normal", "wide", "special"))
    wide = convolved(x, p.data(p.dtype, channels, 8, 1, 1, kind="normal"))
    wide = p.pick(wide, wide.call("relu"))
    narrow = convolved(wide, p.data(p.dtype, 16, channels, 3, 3, kind=p.pick("normal", "special")))
    result = convolved(narrow, p.data(p.dtype, 16, 16, 1, 1, kind="normal")) + narrow
    return [result, *([wide.reduced("max", 1)] if p.chance(0.3) else [])]


@motif("shifts", "shifts", "shifts", weight=2)
def channels_last(p):
    kinds = "normal", "special", "wide"
    dtype = p.pick("half", "bfloat16")
    x = p.data(dtype, 2, 3, p.pick(4, 5), 64, kind=p.pick(*kinds))
    image = x.moved(lambda x: x.permute(0, 3, 1, 2), lambda a: a.transpose(0, 3, 1, 2))
    return [convolved(image, p.data(dtype, 16, 64, 3, 3, kind=p.pick(*kinds)))]


@motif()
def pointwise_gradient(p):
    x, w = p.data(p.dtype, 2, 8, 4, 5), p.data(p.dtype, 16, 8, 1, 1)
    y, pushed = convolved(x, w), p.data(p.dtype, 2, 16, 4, 5)
    pulled = convolved(pushed, w.moved(lambda w: w.transpose(0, 1), lambda a: a.swapaxes(0, 1)))
    return [gradient(pulled.expected, y, x, pushed)]


def convolved(x, w):
    """With a stride of 1, and so much padding that the image keeps its size."""
    taps, edge = w.shape[-1], (w.shape[-1] // 2,) * 2

    def patches(image):
        padded = np.pad(image, [(0, 0), (0, 0), edge, edge])
        return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))[:, None]

    terms = x.expected.moved(patches) * w.expected.moved(lambda a: a[:, :, None, None])
    return Value(terms.sum((2, 5, 6)), lambda x, w: x.conv2d(w, padding=taps // 2), x, w)


@motif()
def resize(p):
    before = p.pick(20, 24, 29)
    after = p.pick(2, 3) * before + p.pick(0, 7)
    x, pushed = p.operand(4, before), p.operand(4, after)
    places = (np.arange(after, dtype=np.float32) * np.float32(before / after)).astype(int)
    y = x.moved(lambda x: x.interpolate((after,), "nearest"), lambda a: a[:, places])
    takes = Bounded(places == np.arange(before)[:, None], "bool")
    pulled = takes.where(pushed.expected.moved(lambda a: a[:, None]), Bounded(0, p.dtype)).sum(-1)
    return [y, gradient(pulled, y, x, pushed)]

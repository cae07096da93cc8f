"""Plain programs that a rewrite would get wrong if it assumed what it should check.

On a real card they run at full size, under the default settings. The CPU poses as an H100 at small
sizes, and is made to take the rewrites that the full sizes would.
"""

import math
from contextlib import contextmanager

import numpy as np
import pytest
from harness import GPU
from running import every_way
from tinygrad import Context, Tensor, TinyJit, Variable, dtypes
from tinygrad.helpers import Target

IS_POSED = GPU.startswith("cpu")
LOWEST = np.finfo(np.float32).min


class Bench:
    """The default device is a CPU or a GPU, while `on` lasts."""

    def __init__(self, devices):
        self.devices, self.random = devices, np.random.default_rng(0)

    @contextmanager
    def on(self, kind, *force, card="sm_90"):
        self.is_small = kind == "gpu" and IS_POSED
        device = self.devices["cpu" if kind == "cpu" else "cpu:gpu", "compile"]
        if self.is_small:
            from forcing import forcing

            context = forcing(self.devices["cpu:gpu", "interpret"], *force, card=card)
        else:
            context = Context(DEV=Target(device))
        with context, np.errstate(all="ignore"):
            yield

    def size(self, full, small):
        return small if self.is_small else full

    def normal(self, *shape, dtype=np.float32):
        return self.random.standard_normal(shape, np.float32).astype(dtype)


@pytest.fixture
def bench(devices):
    return Bench(devices)


def results(function, *arrays):
    """Gives the function's result eagerly, in a replay, and frozen."""

    def named(**tensors):
        return {"result": function(*tensors.values()).contiguous().realize()}

    tensors = {f"in{n}": Tensor(array).realize() for n, array in enumerate(arrays)}
    return [each["result"] for each in every_way(named, **tensors).values()]


def check(function, arrays, expected, tolerance=0):
    for found in results(function, *arrays):
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def exact(*arrays):
    return [each.astype(np.float64) for each in arrays]


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


both = pytest.mark.parametrize("kind", ["cpu", "gpu"])


# ---- A value that is compared has one set of bits ----


def test_the_top_two_of_a_product(bench):
    with bench.on("gpu"):
        x, w = bench.normal(8, 1024), bench.normal(1024, 8)
        expected = np.argsort(-np.matmul(*exact(x, w)))[:, :2]
        check(lambda x, w: (x @ w).topk(2)[1], (x, w), expected)


@both
def test_the_top_four_of_a_multiply_and_an_add(bench, kind):
    with bench.on(kind, "elements"):
        x, w, b = bench.normal(bench.size(4096, 8), 32), bench.normal(32), bench.normal(32)
        expected = np.argsort(-(x * w + b))[:, :4]
        check(lambda x, w, b: (x * w + b).topk(4)[1], (x, w, b), expected)


@both
def test_the_gradient_of_the_maximum_of_a_multiply_and_an_add(bench, kind):
    with bench.on(kind, "elements"):
        x, w, b = bench.normal(bench.size(256, 16), 512), bench.normal(512), bench.normal(512)
        expected = w * (x * w + b == (x * w + b).max(-1, keepdims=True))
        check(lambda x, w, b: (x * w + b).max(-1).sum().gradient(x)[0], (x, w, b), expected)


@both
@pytest.mark.parametrize("op", ["exp", "log", "sin", "reciprocal"])
def test_the_index_of_the_largest_of_a_function_of_a_product(bench, kind, op):
    def gathered(x, w):
        y = x * getattr(x @ w, op)().contiguous().abs().log2().exp2() / (x * x + 1)
        return y.gather(-1, y.argmax(-1, keepdim=True)) == y.max(-1, keepdim=True)

    with bench.on(kind, "elements"):
        check(gathered, (abs(bench.normal(64, 64)), abs(bench.normal(64, 64)) / 64), True)


def test_the_nearest_centre_in_half(bench):
    def nearest(x, w):
        x2, w2 = (each.square().sum(-1) for each in (x, w))
        return (x2[:, None] - 2 * x @ w.T + w2).argmin(-1)

    with bench.on("gpu", "flash"):
        x, w = (bench.normal(bench.size(n, 64), 64, dtype=np.float16) for n in (32768, 1024))
        rows, centres = exact(x, w)
        distances = (rows**2).sum(-1)[:, None] - 2 * rows @ centres.T + (centres**2).sum(-1)
        for found in results(nearest, x, w):
            assert ((found >= 0) & (found < len(w))).all()
            np.testing.assert_allclose(distances[range(len(x)), found], distances.min(-1), 1e-2)


def test_a_ceiling_sees_each_rounding(bench):
    with bench.on("cpu"):
        places = (np.arange(7, dtype=np.float32) + 0.5) * np.float32(1 / 3.5) - 1
        found = ((Tensor.arange(7) + 0.5) / 3.5 - 0.5 - 0.5).ceil().clone().numpy()
        np.testing.assert_array_equal(found, np.ceil(places))
        assert found.tolist() == [0, 0, 0, 0, 1, 1, 1]


# ---- Softmax, and what only looks like attention ----


def test_a_classifiers_confidence(bench):
    with bench.on("cpu"):
        x, w = bench.normal(256, 64), bench.normal(100, 64) / 8
        expected = softmax(np.inner(*exact(x, w))).max(-1)
        check(lambda x, w: (x @ w.T).softmax(-1).max(-1), (x, w), expected, 1e-5)


def test_the_least_probability_in_half(bench):
    with bench.on("gpu", "flash"):
        x = bench.normal(bench.size(8192, 64), 64, dtype=np.float16)
        w = bench.normal(bench.size(2048, 64), 64, dtype=np.float16) / 32
        expected = softmax(np.inner(*exact(x, w))).min(-1)
        check(lambda x, w: (x @ w.T).softmax(-1).min(-1), (x, w), expected, expected.max() / 100)


def heads(bench, dtype=np.float16):
    shape = bench.size(16, 1), bench.size(1024, 72), 64
    return [bench.normal(*shape, dtype=dtype) for _ in "qkv"]


def scores_of(q, k):
    return q @ (k.transpose(-1, -2) if isinstance(k, Tensor) else k.swapaxes(-1, -2)) / 8


def test_attention_with_one_added_to_its_total(bench):
    def attend(q, k, v):
        powers = (scores_of(q, k) - scores_of(q, k).max(-1, keepdim=True)).exp()
        return powers / (1 + powers.sum(-1, keepdim=True)) @ v

    with bench.on("gpu", "flash"):
        q, k, v = heads(bench)
        scores = scores_of(*exact(q * 4, k))
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        check(attend, (q * 4, k, v), powers / (1 + powers.sum(-1, keepdims=True)) @ v, 3e-2)


@both
def test_wholly_masked_rows_that_are_told_by_their_maximum(bench, kind):
    def attend(q, k, v, seen):
        scores = seen.where(scores_of(q, k), -math.inf)
        return (scores.max(-1, keepdim=True) == -math.inf).where(0, scores.softmax(-1) @ v)

    with bench.on(kind, "flash", "pieces"):
        q, k, v = heads(bench, np.float32)
        seen = np.tri(q.shape[1], k=-5, dtype=bool)
        expected = softmax(np.where(seen, scores_of(*exact(q, k)), -np.inf)) @ v
        check(attend, (q, k, v, seen), np.nan_to_num(expected), 1e-4)


def test_bfloat16_rows_that_are_wholly_masked_by_the_lowest_float(bench):
    def attend(q, k, v, seen):
        q, k, v, seen = (each.cast(dtypes.bfloat16).contiguous() for each in (q, k, v, seen))
        lowest = -(2 - 2.0**-7) * 2.0**127
        out = (scores_of(q, k) + (1 - seen) * lowest).softmax(-1) @ v
        return Tensor.stack(out, *out.sum().gradient(q, k, v)).float()

    with bench.on("gpu", "flash"):
        q, k, v = heads(bench, np.float32)
        seen = np.tri(q.shape[1], k=-q.shape[1] // 2, dtype=np.float32)
        expected = softmax(scores_of(*exact(q, k)) + (1 - seen) * LOWEST) @ v
        for found in results(attend, q, k, v, seen):
            assert np.isfinite(found).all()
            np.testing.assert_allclose(found[0], expected, atol=5e-2)


@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_vast_scores_choose_one_value_and_give_it_the_whole_gradient(bench, dtype):
    def attend(q, k, v):
        q, k, v = (each.cast(dtype).contiguous() for each in (q, k, v))
        out = (q @ k.transpose(-1, -2) * 0.3).softmax(-1) @ v
        return Tensor.stack(out, out.sum().gradient(v)[0]).float()

    with bench.on("gpu", "flash"):
        _, k, v = heads(bench, np.float32)
        k = np.sign(k) * (21 if dtype == "half" else 12345)
        check(attend, (k, k, v), np.stack([v, np.ones_like(v)]), 2e-2)


def test_masked_keys_and_values_may_be_vast(bench):
    def attend(q, k, v, seen):
        return seen.where(scores_of(q, k), -math.inf).softmax(-1) @ v

    with bench.on("gpu", "flash", "pieces"):
        q, k, v = heads(bench, np.float32)
        seen = np.arange(k.shape[1]) < k.shape[1] - 20
        k[:, ~seen] = v[:, ~seen] = 1e20
        expected = softmax(scores_of(*exact(q, k[:, seen]))) @ v[:, seen]
        check(attend, (q, k, v, seen), expected, 1e-5)


# ---- Integers are exact ----


@both
def test_bits_that_are_summed_into_a_hash(bench, kind):
    with bench.on(kind, "flash"):
        dtype, bits = np.float32 if kind == "cpu" else np.float16, 1 << np.arange(32)
        x, w = (np.sign(bench.normal(n, 64, dtype=dtype)) for n in (bench.size(65536, 64), 32))
        w[:, 0] /= 2  # so that no product is 0
        arrays, expected = (x, w, bits.astype(np.uint32)), (np.inner(*exact(x, w)) > 0) @ bits
        check(lambda x, w, bits: ((x @ w.T > 0) * bits).sum(-1), arrays, expected)


def test_the_quotient_of_a_byte_that_wraps_round(bench):
    with bench.on("gpu", "elements"):
        data = np.full(bench.size(1 << 20, 8192), 255, np.uint8)
        check(lambda x: x.cast(dtypes.int8) // 4, [data], -1)


@both
def test_bools_from_a_table_choose_terms(bench, kind):
    def total(table, codes, x):
        return (table[codes] > 3).contiguous().where(x, 0).sum(1)

    with bench.on(kind):
        codes = bench.random.integers(0, 16, (1024, 256), np.uint8)
        table, x = (np.arange(count, dtype=np.float32) for count in (16, 256))
        check(total, (table, codes, x), (codes > 3) @ x)


@both
@pytest.mark.parametrize(
    ("table", "stored", "used"),
    [
        (np.arange(16, dtype=np.int8) * 8, lambda w: w + 100, lambda w: w < 0),
        (np.arange(16, dtype=np.float32) * 1e-30, lambda w: w * 1e30, lambda w: w * 1e20),
    ],
    ids=["wrapping round", "constants"],
)
def test_weights_from_a_table_are_what_was_stored(bench, kind, table, stored, used):
    def total(table, codes, x):
        return (used(stored(table[codes]).contiguous()) * x).sum(1)

    with bench.on(kind):
        codes = bench.random.integers(0, 16, (1024, 256), np.uint8)
        x = bench.random.integers(0, 3, 256).astype(np.float32)
        expected = used(stored(table[codes])) @ exact(x)[0]
        check(total, (table, codes, x), expected, 1e-5 * expected.max())


def test_squares_of_integers_are_not_multiplied_out(bench):
    with bench.on("cpu"):
        a, w = bench.random.integers(30000, 30010, (512, 512), np.uint16), bench.normal(512, 8)
        expected = np.square(a - 30004.5) @ w
        check(lambda a, w: (a.float() - 30004.5).square() @ w, (a, w), expected, 1e-2)
        check(lambda a, w: (a.float() - 30004.5) ** 8 @ w, (a, w), (a - 30004.5) ** 8 @ w, 1e2)


@both
@pytest.mark.parametrize("columns", [1, 8])
def test_large_integers_lose_their_offset_before_they_are_summed(bench, kind, columns):
    with bench.on(kind, "gemv"):
        a = bench.random.integers(16000000, 16000009, (bench.size(512, 16), 512), np.int32)
        w = bench.normal(512, columns)
        check(lambda a, w: (a.float() - 16000004) @ w, (a, w), (a - 16000004.0) @ w, 1e-3)


# ---- float32 is float32 ----


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_row_is_chosen_exactly_beside_one_of_the_lowest_floats(bench, dtype):
    with bench.on("gpu", "registers"):
        count = bench.size(1024, 64)
        table, chosen = bench.normal(count, count), bench.random.integers(1, count, count)
        table[0], table[1, 0] = LOWEST, LOWEST
        check(Tensor.matmul, (np.eye(count, dtype=dtype)[chosen], table), table[chosen])


@pytest.mark.parametrize(("tf32", "tolerance"), [(0, 1e-4), (1, 0.2)])
def test_features_of_very_different_sizes(bench, tf32, tolerance):
    with bench.on("gpu", "planes"), Context(ALLOW_TF32=tf32):
        count = bench.size(1024, 64)
        sizes = np.geomspace(1e-6, 1e6, count, dtype=np.float32)
        x, w = bench.normal(count, count) * sizes, bench.normal(count, count) / sizes[:, None]
        check(Tensor.matmul, (x, w), np.matmul(*exact(x, w)), tolerance * 3)


def test_whole_numbers_are_permuted_exactly(bench):
    with bench.on("gpu", "planes"):
        count = bench.size(1024, 64)
        numbers = bench.random.integers(0, 1 << 24, (count, count)).astype(np.float32)
        order = bench.random.permutation(count)
        check(Tensor.matmul, (np.eye(count, dtype=np.float32)[order], numbers), numbers[order])


def test_infinity_times_a_tiny_number(bench):
    with bench.on("gpu", "planes"):
        count = bench.size(1024, 64)
        x, w = bench.normal(count, count), bench.normal(count, count)
        x[3, 5], w[5], w[5, 0] = np.inf, 1e-13, 1e-42
        check(Tensor.matmul, (x, w), np.matmul(*exact(x, w)), 1e-3)


@pytest.mark.parametrize(
    ("way", "card"), [("planes", "sm_90"), ("registers", "sm_90"), ("pieces", "sm_80")]
)
def test_a_term_that_overflows_is_infinite_with_its_sign(bench, way, card):
    """Each factor's two largest pieces have opposite signs, and all their products overflow."""
    with bench.on("gpu", way, card=card):
        x, w = np.ones((2, *[bench.size(1024, 64)] * 2), np.float32)
        x[0, 0], x[1, 0], w[0, 0] = np.float32([1, -1, 1]) * 0.999 * 2.0**100
        for found in results(Tensor.matmul, x, w):
            np.testing.assert_allclose(found, np.matmul(*exact(x, w)).astype(np.float32), 1e-6)


def test_a_long_sum_of_positive_terms_is_as_exact_as_a_plain_one(bench):
    with bench.on("gpu", "planes"):
        count, depth = bench.size(1024, 16), bench.size(16384, 4100)
        x, w = abs(bench.normal(count, depth)), abs(bench.normal(depth, count))
        expected = np.matmul(*exact(x, w))
        plain = np.cumsum(x[:16, :, None] * w[:, :256], 1, np.float32)[:, -1]
        worst = abs(plain / expected[:16, :256] - 1).max()
        for found in results(Tensor.matmul, x, w):
            assert abs(found / expected - 1).max() <= 4 * worst


@pytest.mark.parametrize(
    ("way", "product"), [("planes", Tensor.matmul), ("registers", lambda x, w: x.abs() @ w)]
)
def test_tf32_does_not_outlast_its_context(bench, way, product):
    with bench.on("gpu", way):
        x, w = (bench.normal(*[bench.size(1536, 48)] * 2) for _ in "xw")
        x = abs(x)
        with Context(ALLOW_TF32=1):
            check(product, (x, w), np.matmul(*exact(x, w)), 0.5)
        sizes = np.matmul(*exact(x, abs(w)))
        for found in results(product, x, w):
            assert (abs(found - np.matmul(*exact(x, w))) / sizes).max() < 5e-7


# ---- Masks and factors ----


@both
def test_a_mask_keeps_out_the_logarithm_of_zero(bench, kind):
    def entropy(p, q):
        return (p[:, None] > 0).where(p[:, None] * q[None].log(), 0).sum(-1)

    with bench.on(kind, "masks", "*_on_*"):
        p, q = (bench.random.random([bench.size(256, 40)] * 2, np.float32) for _ in "pq")
        p[:, 7] = q[:, 7] = 0
        check(entropy, (p, q), p @ np.log(np.where(q > 0, q, 1)).T, 1e-3)


@both
def test_large_factors_do_not_meet_before_a_small_one(bench, kind):
    def total(a, b, c):
        return (b[:, None] * a[None] * c[:, None]).sum(-1)

    with bench.on(kind, "*_on_*"):
        shape = [bench.size(256, 40)] * 2
        a, b, c = ((n * (1 + bench.normal(*shape) / 20)).astype("e") for n in (1e-3, 300, 300))
        expected = np.multiply(*exact(b, c)) @ exact(a)[0].T
        check(total, (a, b, c), expected, expected.max() / 500)


def test_a_small_constant_is_applied_before_bfloat16_terms_are_summed(bench):
    def total(x):
        return (x.cast("bfloat16") * x.cast("bfloat16") * 2.0**-10).sum().float()

    with bench.on("cpu"):
        check(total, [np.full(16, 2.0**63, np.float32)], 2.0**120)


def test_a_large_input_that_meets_a_signed_code_of_zero(bench):
    with bench.on("gpu", "gemv"):
        codes = bench.random.integers(-128, 128, (bench.size(4096, 16), 64, 32), np.int8)
        x, scales = bench.normal(2048), abs(bench.normal(len(codes), 64, 1))
        codes[:, 0, 5], x[5] = 0, 1e8
        expected = (codes * exact(scales)[0]).reshape(-1, 2048) @ x
        check(lambda c, s, x: (c * s).reshape(-1, 2048) @ x, (codes, scales, x), expected, 1e-2)


@pytest.mark.parametrize(
    ("other", "chosen", "scale"),
    [(1e30, 1.2345678e-10, 1), (0, 1.2345678e20, 1e-36), (0, 1.2345678e-36, 1), (1, 1.5, 1e-36)],
)
def test_a_code_of_one_picks_an_input_of_any_size(bench, other, chosen, scale):
    with bench.on("gpu", "gemv"):
        rows, depth = bench.size(4096, 64), bench.size(2048, 256)
        x, codes = np.zeros((1, depth), np.float32), np.zeros((rows, depth // 32, 32), np.uint8)
        x[0, :2], codes[:, 0, 1] = (other, chosen), 1
        scales = np.full((rows, depth // 32, 1), scale, np.float32)
        expected = np.full((1, rows), x[0, 1] * scales[0, 0, 0])
        check(lambda x, c, s: x @ (c.float() * s).flatten(1).T, (x, codes, scales), expected)


@both
@pytest.mark.parametrize("first", [2.0**100, 2.0**-100])
def test_two_scales_that_make_up_for_each_other(bench, kind, first):
    def project(x, codes, first, second):
        return x @ (codes.float() * first * second).flatten(1).T

    with bench.on(kind, "gemv"):
        codes = bench.random.integers(0, 16, (bench.size(1024, 16), 16, 32), np.uint8)
        scales = [np.full((len(codes), 16, 1), each, np.float32) for each in (first, 1 / first)]
        x = np.full((1, 512), 2.0**-70, np.float32)
        check(project, (x, codes, *scales), x @ codes.reshape(-1, 512).T)


@pytest.mark.parametrize("is_factored", [True, False])
@pytest.mark.parametrize(
    ("kind", "schedule", "rows"),
    [
        ("cpu", "gemv", 1),
        ("cpu", "gemv", 4),
        ("cpu", "dequant", 19),
        ("gpu", "gemv", 1),
        ("gpu", "direct", 4),
        ("gpu", "registers", 32),
    ],
)
def test_an_infinite_scale_of_codes_with_an_offset(bench, kind, schedule, rows, is_factored):
    def weights(codes, scales):
        whole = (codes - 8) * scales if is_factored else codes * scales + scales * -8
        return whole.reshape(-1, 256)

    def project(x, codes, scales):
        return x @ weights((codes & 15).float(), scales.float()).T

    with bench.on(kind, schedule):
        codes = np.full((bench.size(1024, 64), 8, 32), 9, np.uint8)
        x, scales = np.ones((rows, 256), np.float32), np.ones((len(codes), 8, 1), np.float16)
        scales[3, 0] = np.inf
        check(project, (x, codes, scales), x @ weights(*exact(codes, scales)).T)


@both
def test_a_padded_row_meets_an_infinite_weight(bench, kind):
    def project(x, codes, scales):
        return x.pad(((0, 1), (0, 0))) @ (codes.float() * scales).flatten(1).T

    with bench.on(kind, "gemv"):
        codes = bench.random.integers(1, 16, (bench.size(1024, 16), 16, 32), np.uint8)
        x, scales = np.ones((2, 512), np.float32), np.ones((len(codes), 16, 1), np.float32)
        scales[3, 0] = np.inf
        weights = (codes * scales).reshape(-1, 512)
        check(project, (x, codes, scales), (np.pad(x, ((0, 1), (0, 0)))[:, None] * weights).sum(-1))


def test_bfloat16_attention_to_a_value_near_the_lowest_float(bench):
    def attend(*arrays):
        q, k, v = (each.cast("bfloat16").contiguous() for each in arrays)
        return (scores_of(q, k).softmax(-1) @ v).float()

    with bench.on("gpu", "flash"):
        q, k, v = heads(bench, np.float32)
        v[:, :, 3] = -(2.0**127)
        for found in results(attend, q, k, v):
            np.testing.assert_allclose(found[:, :, 3], -(2.0**127), 2e-2)


@pytest.mark.parametrize(("kind", "rows"), [("cpu", 512), ("gpu", 512), ("gpu", 1)])
def test_values_near_the_lowest_float_count_for_nothing_once_a_later_key_wins(bench, kind, rows):
    with bench.on(kind, "flash", "pieces"):
        q, k, v = np.zeros((3, 1, bench.size(16, 1), bench.size(1024, 256), 64), np.float32)
        q[..., 0], k[..., -1, 0] = 8, 500
        v[..., :-1, :], v[..., -1, :] = -(2.0**127), 3
        q = q[:, :, :rows]
        check(Tensor.scaled_dot_product_attention, (q, k, v), np.full_like(q, 3))


def test_a_very_sharp_softmax_of_scores_in_half(bench):
    def attend(q, k, v):
        scores = q @ k.transpose(-1, -2)
        powers = ((scores - scores.max(-1, keepdim=True)).float() * 3e4).exp()
        return (powers / powers.sum(-1, keepdim=True)).half() @ v

    with bench.on("gpu", "flash"):
        q, k, v = heads(bench, np.float16)
        for found in results(attend, q * 30, k * 30, v):
            assert abs(found).max() <= abs(v).max()


# ---- Symbolic lengths ----


def test_what_lies_past_an_assignments_symbolic_length_is_kept(bench):
    with bench.on("gpu"):
        cache, x = Tensor.zeros(8).contiguous().realize(), Tensor(np.ones(8, np.float32)).realize()

        @TinyJit
        def step(x, length):
            cache[:length].assign(x[:length] * 2).realize()
            return (cache + 1).realize()

        for _ in range(3):
            assert step(x, Variable("length", 1, 8).bind(3)).tolist() == [3] * 3 + [1] * 5


def test_reductions_of_no_terms(bench):
    with bench.on("gpu", "rows"):
        nothing = Tensor(bench.normal(32, 4)).realize()[: Variable("length", 0, 32).bind(0)]
        assert (nothing.max(0).tolist(), nothing.prod(0).tolist()) == ([-math.inf] * 4, [1] * 4)

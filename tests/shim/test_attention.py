"""Attention and its gradients, fused and in chunks, against NumPy in float64."""

import math

import numpy as np
import pytest
from forcing import forcing, random_tensor, run, run_named
from tinygrad import Tensor, Variable, dtypes

from uopd.backend.ir.warpgroups import STAGED_BYTES
from uopd.backend.schedules import attention_waves


@pytest.fixture(params=["warpgroups", "waves", "simd"])
def fusing(devices, request):
    """Each schedule for attention. A device that has no stages emulates them."""
    device = devices["cpu" if request.param == "simd" else "cpu:gpu", "compile"]
    staging_bytes = STAGED_BYTES * (request.param == "warpgroups")
    with forcing(device, "flash", "pieces", staging_bytes=staging_bytes, workgroups=2):
        yield request.param


def softmax(scores):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def scores_of(q, k):
    return q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5


def with_gradients(weights, q, k, v, pushed, slope=1.0):
    """The result, and the gradients of q, k and v. `slope` is that of a change to the scores."""
    pulled = pushed @ v.swapaxes(-1, -2)
    scores = weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
    scores *= slope / q.shape[-1] ** 0.5
    return weights @ v, scores @ k, scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ pushed


def operands(seed, heads, rows, keys, width, dtype=dtypes.half, groups=1):
    random = np.random.default_rng(seed)
    shapes = (1, heads * groups, rows, width), *[(1, heads, keys, width)] * 2
    return zip(*(random_tensor(random, dtype, *shape) for shape in shapes), strict=True)


def check(result, expected, tolerance=4e-3):
    (found,), schedules = run(result)
    assert schedules.count("attention") == 1, schedules
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("rows", "keys", "width", "dtype"),
    [(70, 100, 40, dtypes.half), (33, 192, 128, dtypes.bfloat16), (40, 205, 200, dtypes.half)],
)
def test_ragged_cross_attention(fusing, rows, keys, width, dtype):
    width = min(width, 72) if fusing == "waves" and width > attention_waves.WIDEST else width
    (q, k, v), (a, b, c) = operands(0, 2, rows, keys, width, dtype)
    tolerance = 4e-3 if dtype is dtypes.half else 3e-2
    check(q.scaled_dot_product_attention(k, v), softmax(scores_of(a, b)) @ c, tolerance)


@pytest.mark.parametrize("scale", [0.4, -0.4, 0, 6e-8, math.nan])
def test_queries_and_keys_with_one_scale_need_no_copy(fusing, scale):
    (q, k, v), (a, b, c) = operands(0, 2, 70, 100, 64)
    factor = Tensor([scale], dtype=dtypes.half).realize()
    (found,), schedules = run(((q * factor) @ (k * factor).transpose(-1, -2)).softmax() @ v)
    assert schedules == ["attention"]
    np.testing.assert_allclose(found, softmax(8 * scale**2 * scores_of(a, b)) @ c, atol=6e-3)


def test_a_scale_of_zero_makes_a_nan_of_an_infinite_key(fusing):
    q, k = np.ones((1, 70, 64), np.float16), np.ones((1, 128, 64), np.float16)
    k[0, 5, 9] = -np.inf
    q, k, zero = (Tensor(each).realize() for each in (q, k, np.zeros(1, np.float16)))
    check(((q * zero) @ (k * zero).transpose(-1, -2)).softmax() @ k.relu().realize(), math.nan)


def test_causal_with_heads_that_share_their_keys(fusing):
    (q, k, v), (a, b, c) = operands(1, 1, 520, 520, 32, groups=2)
    weights = softmax(np.where(np.tri(520, dtype=bool), scores_of(a, b), -np.inf))
    check(q.scaled_dot_product_attention(k, v, is_causal=True, enable_gqa=True), weights @ c)


def test_by_hand_with_a_soft_cap_and_a_window(fusing):
    (q, k, v), (a, b, c) = operands(2, 1, 300, 300, 32)
    lead = Tensor.arange(300)[:, None] - Tensor.arange(300)
    capped = (q @ k.transpose(-1, -2) / 32**0.5 / 2).tanh() * 2
    inside = np.tri(300, dtype=bool) & ~np.tri(300, k=-40, dtype=bool)
    expected = softmax(np.where(inside, np.tanh(scores_of(a, b) / 2) * 2, -np.inf)) @ c
    check(((lead >= 0) & (lead < 40)).where(capped, -math.inf).softmax(-1) @ v, expected)


def test_a_mask_from_memory_with_gaps_a_void_row_and_a_nan(fusing):
    (q, k, v), (a, b, c) = operands(3, 2, 48, 330, 32)
    mask = np.ones((48, 330), bool)
    mask[:, :64] = mask[:, 130:140] = mask[5] = False
    a[0, 1, 7, 3] = np.nan
    q = Tensor(a.astype(np.float16)).realize()
    expected = softmax(np.where(mask, scores_of(a, b), -np.inf)) @ c
    assert np.isnan(expected).any(-1).sum() == 3
    check(q.scaled_dot_product_attention(k, v, Tensor(mask).realize()), expected)


def test_turned_keys_a_bias_and_the_lowest_float_as_a_mask(fusing):
    (q, _, v), (a, b, c) = operands(4, 2, 40, 200, 32)
    turned = Tensor(b.swapaxes(-1, -2).astype(np.float16).copy()).realize()
    bias = np.random.default_rng(4).standard_normal((2, 1, 200)).astype(np.float32)
    bias[0, :, 150:] = bias[1] = np.finfo(np.float32).min
    scores = (q @ turned).float() / 32**0.5 + Tensor(bias).realize()
    check(scores.softmax(-1).half() @ v, softmax(scores_of(a, b) + bias) @ c)


@pytest.mark.parametrize("length", [3, 150])
def test_a_symbolic_number_of_keys(fusing, length):
    (q, k, v), (a, b, c) = operands(5, 2, 40, 200, 32)
    keys = Variable("keys", 1, 200).bind(length)
    expected = softmax(scores_of(a, b[:, :, :length])) @ c[:, :, :length]
    check(q.scaled_dot_product_attention(k[:, :, :keys], v[:, :, :keys]), expected)


@pytest.mark.parametrize(
    ("rows", "groups", "width", "length"), [(1, 4, 64, 700), (1, 1, 24, 5), (9, 2, 128, 333)]
)
def test_a_few_rows_of_float32_on_a_long_cache(devices, rows, groups, width, length):
    with forcing(devices["cpu:gpu", "compile"], "flash", "decode", workgroups=8):
        (q, k, v), (a, b, c) = operands(9, 2, rows, 700, width, groups=groups)
        b, c = (each[:, :, :length].repeat(groups, 1) for each in (b, c))
        keys = Variable("keys", rows, 700).bind(length)
        k, v, seen = k[:, :, :keys], v[:, :, :keys], np.tri(rows, 700, length - rows, bool)
        mask, q = Tensor(seen).realize()[:, :keys], (q.float() * 1.1).realize()
        (found,), schedules = run(q.scaled_dot_product_attention(k, v, mask, enable_gqa=True))
    assert schedules.count("decode") == 1
    expected = softmax(np.where(seen[:, :length], scores_of(a * 1.1, b), -np.inf)) @ c
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("groups", "width", "length", "dtype", "workgroups"),
    [(4, 128, 333, dtypes.half, 2), (7, 64, 1, dtypes.half, 3), (3, 64, 700, dtypes.bfloat16, 5)],
)
def test_heads_in_halves_that_share_a_cache(devices, groups, width, length, dtype, workgroups):
    """A NaN in one head's query stays out of the others, an infinity in the last key's values
    stays one, and scores rise along the keys."""
    with forcing(devices["cpu:gpu", "compile"], "flash", card="sm_80", workgroups=workgroups):
        _, (a, b, c) = operands(11, 2, 1, 700, width, dtype, groups)
        a[0, 1, 0, 3], b = np.nan, b * 2.0 ** (np.arange(700)[:, None] // 256)
        b[0, 1, length - 1], c[0, 1, length - 1, 5] = 0, np.inf
        q, k, v = (Tensor(each.astype(np.float32)).cast(dtype).realize() for each in (a, b, c))
        keys = Variable("keys", 1, 700).bind(length)
        result = q.scaled_dot_product_attention(k[:, :, :keys], v[:, :, :keys], enable_gqa=True)
        (found,), schedules = run_named(result)
    assert sum("decode_mma" in name for name in schedules) == 1, schedules
    b, c = (each[:, :, :length].repeat(groups, 1) for each in (b, c))
    tolerance = 8e-3 if dtype is dtypes.half else 6e-2
    np.testing.assert_allclose(found, softmax(scores_of(a, b)) @ c, atol=tolerance)


@pytest.mark.parametrize("fusing", ["warpgroups", "simd"], indirect=True)
@pytest.mark.parametrize("width", [40, 64])
def test_float32_keeps_its_precision_and_range_and_a_masked_nan_stays_out(fusing, width):
    _, (a, b, c) = operands(10, 2, 40, 150, width, dtypes.float32)
    a, b, c = a * 2.0**-70, b * 2.0**70, c * 2.0 ** np.arange(-60, 60)[np.arange(width) % 120]
    seen = np.random.default_rng(10).random((40, 150)) < 0.7
    seen[:, 9], b[0, 1, 9, 2] = False, np.nan
    q, k, v = (Tensor(each.astype(np.float32)).realize() for each in (a, b, c))
    scores = Tensor(seen).realize().where(q @ k.transpose(-1, -2) / width**0.5, -math.inf)
    (found,), schedules = run(scores.softmax(-1) @ v)
    assert schedules.count("attention") == 1, schedules
    expected, unit = (
        softmax(np.where(seen, scores_of(a, b), -np.inf)) @ c,
        abs(c).max(2)[:, :, None],
    )
    np.testing.assert_allclose(found / unit, expected / unit, atol=2e-6)


@pytest.mark.parametrize(("heads", "rows", "keys"), [(4, 49, 49), (2, 100, 200), (4, 33, 150)])
def test_short_heads_share_a_block(devices, heads, rows, keys):
    device, schedule = devices["cpu:gpu", "compile"], f"attention_{heads}x{256 // heads}x"
    with forcing(device, "flash", f"{schedule}*", staging_bytes=STAGED_BYTES, workgroups=1):
        (q, k, v), (a, b, c) = operands(3, 3 * heads, rows, keys, 32)
        seen = np.random.default_rng(3).random((3 * heads, rows, keys)) < 0.7
        result = q.scaled_dot_product_attention(k, v, Tensor(seen).realize())
        (found,), names = run_named(result)
    assert names[-1].startswith(schedule)
    expected = softmax(np.where(seen, scores_of(a, b), -np.inf)) @ c
    np.testing.assert_allclose(found, expected, atol=4e-3)


@pytest.mark.parametrize("fusing", ["warpgroups"], indirect=True)
@pytest.mark.parametrize(("halves", "width"), [("kv", 64), ("k", 56), ("qv", 40)])
def test_a_half_beside_float32_loses_nothing(fusing, halves, width):
    _, exact = operands(12, 2, 40, 150, width, dtypes.float32)
    kinds = [np.float16 if name in halves else np.float32 for name in "qkv"]
    given = [each.astype(kind) for each, kind in zip(exact, kinds, strict=True)]
    given[1][:, :, 131:] = given[2][:, :, 131:] = np.nan  # past the end of what the cache holds
    q, k, v = (Tensor(each).realize().float() for each in given)
    a, b, c = (each[:, :, :131].astype(np.float64) for each in given)
    keys = Variable("keys", 1, 150).bind(131)
    (found,), schedules = run(q.scaled_dot_product_attention(k[:, :, :keys], v[:, :, :keys]))
    assert schedules.count("attention") == 1, schedules
    np.testing.assert_allclose(found, softmax(scores_of(a, b)) @ c, atol=2e-6)


def test_a_number_in_place_of_weights_that_are_nan(fusing):
    (q, k, v), (a, b, c) = operands(11, 2, 40, 70, 32)
    bias = np.zeros((40, 70), np.float16)
    bias[3], bias[4, :30], bias[5, 6] = -np.inf, -np.inf, np.nan
    weights = (q @ k.transpose(-1, -2) / 32**0.5 + Tensor(bias).realize()).softmax(-1)
    expected = np.nan_to_num(softmax(scores_of(a, b) + bias), nan=0.125) @ c
    check(weights.isnan().where(0.125, weights) @ v, expected)


@pytest.mark.parametrize("seed", range(2))
def test_random_shapes_masks_and_changes_to_the_scores_with_gradients(fusing, seed):
    random = np.random.default_rng([seed, len(fusing), ord(fusing[0])])
    rows, keys = (int(each) for each in random.integers(65, 140, 2))
    (q, k, v), (a, b, c) = operands(seed, 2, rows, keys, int(random.choice([32, 48, 64])))
    pushed, d = random_tensor(random, dtypes.half, *a.shape)
    scores, exact, slope = q @ k.transpose(-1, -2) / a.shape[-1] ** 0.5, scores_of(a, b), 1.0
    if cap := int(random.integers(3)):
        scores, exact = (scores / cap).tanh() * cap, np.tanh(exact / cap) * cap
        slope = 1 - (exact / cap) ** 2
    if random.integers(2):
        bias, added = random_tensor(random, dtypes.half, 2, 1, keys)
        scores, exact = scores + bias, exact + added
    lead, reach = np.arange(rows)[:, None] * keys // rows - np.arange(keys), random.integers(1, 90)
    seen = [abs(lead) < reach, lead >= 0, (lead == 0) | (random.random(lead.shape) < 0.5)][
        random.integers(3)
    ]
    out = Tensor(seen).realize().where(scores, -math.inf).softmax(-1) @ v
    found, schedules = run(out, *out.gradient(q, k, v, gradient=pushed))
    assert "attention" in schedules
    expected = with_gradients(softmax(np.where(seen, exact, -np.inf)), a, b, c, d, slope)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-2, rtol=1e-2)


def test_weights_that_are_kept_are_stored(fusing):
    (q, k, v), (a, b, c) = operands(6, 1, 40, 40, 32)
    weights = (q @ k.transpose(-1, -2) / 32**0.5).softmax(-1).contiguous()
    (found, out), schedules = run(weights, weights @ v)
    assert "attention" not in schedules
    np.testing.assert_allclose(found, softmax(scores_of(a, b)), atol=2e-3)
    np.testing.assert_allclose(out, softmax(scores_of(a, b)) @ c, atol=5e-3)


def check_gradients(length, dtype, tolerance):
    (q, k, v), (a, b, c) = operands(7, 2, length, length, 32, dtype)
    pushed, d = random_tensor(np.random.default_rng(8), dtype, *a.shape)
    out = q.scaled_dot_product_attention(k, v, is_causal=True)
    found, schedules = run(out, *out.gradient(q, k, v, gradient=pushed))
    weights = softmax(np.where(np.tri(length, dtype=bool), scores_of(a, b), -np.inf))
    for pair in zip(found, with_gradients(weights, a, b, c, d), strict=True):
        np.testing.assert_allclose(*pair, atol=tolerance, rtol=tolerance)
    return schedules


def test_gradients_as_passes(fusing):
    assert check_gradients(300, dtypes.half, 8e-3).count("attention") == 4


def test_vast_scores_that_no_sweep_takes_are_made_in_chunks(devices):
    with forcing(devices["cpu:gpu", "interpret"], "chunks"):
        assert len(check_gradients(90, dtypes.float32, 1e-4)) > 7 * 6


def test_a_short_projection_does_not_keep_the_attention_after_it_from_being_fused(fusing):
    random = np.random.default_rng(4)
    (x, a), (w, b) = (random_tensor(random, dtypes.half, *s) for s in [(4, 49, 32), (32, 96)])
    q, k, v = ((x @ w) / 8).contiguous().chunk(3, -1)
    a, b, c = np.split(a @ b / 8, 3, -1)
    check(q.scaled_dot_product_attention(k, v), softmax(scores_of(a, b)) @ c)


def test_an_infinity_in_the_last_of_few_keys_stays_one(devices):
    with forcing(devices["cpu:gpu", "interpret"], "flash", "decode", workgroups=8):
        (q, k, _), (a, b, c) = operands(12, 1, 4, 150, 64, dtypes.float32)
        c[0, 0, -1, 3] = np.inf
        v = Tensor(c.astype(np.float32)).realize()
        (found,), schedules = run(q.scaled_dot_product_attention(k, v))
    assert "decode" in schedules
    np.testing.assert_allclose(found, softmax(scores_of(a, b)) @ c, atol=1e-5)

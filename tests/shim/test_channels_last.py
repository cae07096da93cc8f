"""Buffers whose channels are moved last, and convolutions that read them as shifted matrices."""

from random import Random

import numpy as np
import pytest
from forcing import forcing, random_tensor, run
from test_splitting import convolved
from tinygrad import Context, Tensor, dtypes

from uopd.backend.settings import applied

HALF = dtypes.half


@pytest.fixture
def hopper(devices):
    with forcing(devices["cpu:gpu", "interpret"], "tma", "shifts", card="sm_90"):
        yield


def is_near(found, expected):
    return np.allclose(found, expected, atol=4e-3 * abs(expected).max())


def on_pixels(x, w, **options):
    """Convolves an image that has its channels last."""
    return x.permute(0, 3, 1, 2).conv2d(w, **options).permute(0, 2, 3, 1)


def shifted(x, w, **options):
    before = applied["shifts"]
    (found,), _ = run(on_pixels(x, w, **options))
    assert applied["shifts"] > before
    return found


@pytest.mark.parametrize(("taps", "padding", "channels"), [(3, 1, 64), (3, 1, 128), (5, 2, 64)])
def test_a_convolution_reads_its_image_in_place(hopper, taps, padding, channels):
    random = np.random.default_rng(taps)
    x, a = random_tensor(random, HALF, 2, 5, 7, channels)
    w, b = random_tensor(random, HALF, 16, channels, taps, taps)
    found = shifted(x, w, padding=padding)
    assert is_near(found.transpose(0, 3, 1, 2), convolved(a.transpose(0, 3, 1, 2), b, 1, padding))


def test_a_nan_does_not_wrap_round_the_edge_of_an_image(hopper):
    image = np.ones((2, 6, 6, 64), np.float16)
    image[0, 2, 5, 0] = image[1, 0, 0, 9] = np.nan
    w = Tensor(np.ones((16, 64, 3, 3), np.float16)).realize()
    found = shifted(Tensor(image).realize(), w, padding=1)
    expected = convolved(image.transpose(0, 3, 1, 2).astype(float), np.ones(w.shape), 1, 1)
    np.testing.assert_array_equal(found.transpose(0, 3, 1, 2), expected)


@pytest.mark.parametrize(("dtype", "channels"), [(HALF, 64), (dtypes.float32, 32)])
def test_padding_times_a_weight_that_is_not_finite_is_nan(hopper, dtype, channels):
    image, w = np.ones((2, 5, 6, channels), np.float32), np.ones((16, channels, 3, 3), np.float32)
    w[0, 3, 0, 0], w[1, 9, 2, 1], w[2, 0, 1, 1], w[3, 31, 1, 2] = np.inf, -np.inf, np.inf, np.nan
    with Context(ALLOW_TF32=1):
        found = shifted(*(Tensor(each).cast(dtype).realize() for each in (image, w)), padding=1)
    with np.errstate(invalid="ignore"):
        expected = convolved(image.transpose(0, 3, 1, 2).astype(float), w.astype(float), 1, 1)
    assert np.isnan(expected[0, 0, 0]).all() and np.isinf(expected[0, 0, 1:, 1:]).all()
    np.testing.assert_array_equal(found.transpose(0, 3, 1, 2), expected)


@pytest.mark.parametrize("schedule", ["rows", "columns", "simd", "tinygrad"])
def test_padding_keeps_its_nans_where_a_cpu_unrolls_the_taps(devices, schedule):
    image, w = np.ones((2, 3, 5, 64), np.float32), np.ones((16, 64, 3, 3), np.float32)
    w[4, 12, 2, 2] = np.inf
    with forcing(devices["cpu", "interpret"], schedule):
        (found,), _ = run(on_pixels(Tensor(image).realize(), Tensor(w).realize(), padding=1))
    with np.errstate(invalid="ignore"):
        expected = convolved(image.transpose(0, 3, 1, 2).astype(float), w.astype(float), 1, 1)
    np.testing.assert_array_equal(found.transpose(0, 3, 1, 2), expected)


@pytest.mark.parametrize(
    "crop",
    [np.s_[1:], np.s_[:, 1:], np.s_[:, :, 1:], np.s_[..., :64], np.s_[..., 64:], np.s_[:, ::2]],
    ids=str,
)
def test_part_of_an_image(hopper, crop):
    random = np.random.default_rng(0)
    x, a = random_tensor(random, HALF, 3, 4, 5, 128)
    w, b = random_tensor(random, HALF, 16, a[crop].shape[-1], 3, 3)
    (found,), _ = run(on_pixels(x[crop], w, padding=1))
    assert is_near(found.transpose(0, 3, 1, 2), convolved(a[crop].transpose(0, 3, 1, 2), b, 1, 1))


@pytest.mark.parametrize("seed", range(6))
def test_a_residual_block(devices, seed):
    choose, random, before = Random(seed), np.random.default_rng(seed), applied["channels"]
    stride, taps, groups = choose.choice((1, 2)), choose.choice((2, 3)), choose.choice((1, 1, 16))
    shapes = (2, 8, 6, 7), (16, 8, 1, 1), (16, 16 // groups, taps, taps), (16, 16, 1, 1)
    (x, *weights), (a, b, c, d) = zip(
        *(random_tensor(random, HALF, *s) for s in shapes), strict=True
    )
    device = devices["cpu:gpu", "interpret"]
    with forcing(device, seed):
        x, first, middle, last = (each.to(device).realize() for each in (x, *weights))
        inner = x.conv2d(first).relu().conv2d(middle, stride=stride, padding=1, groups=groups)
        (found,), _ = run(inner.conv2d(last) + inner)
    inner = convolved(np.maximum(convolved(a, b, 1, 0), 0), c, stride, 1, groups)
    assert is_near(found, convolved(inner, d, 1, 0) + inner)
    assert applied["channels"] > before


def test_an_image_that_is_written_in_parts(hopper):
    random, before = np.random.default_rng(0), applied["channels"]
    shapes = (4, 8, 6, 7), (32, 8, 1, 1), (32, 8, 3, 3), (16, 64, 3, 3)
    (x, left, right, last), (a, b, c, d) = zip(
        *(random_tensor(random, HALF, *s) for s in shapes), strict=True
    )
    joined = x.conv2d(left).cat(x.conv2d(right, padding=1), dim=1)
    (found,), _ = run(joined.conv2d(last, padding=1))
    joined = np.concatenate([convolved(a, b, 1, 0), convolved(a, c, 1, 1)], axis=1)
    assert is_near(found, convolved(joined, d, 1, 1))
    assert applied["channels"] > before


def test_a_result_that_the_script_keeps_stays_as_it_is_laid_out(hopper):
    random = np.random.default_rng(0)
    shapes = (2, 8, 6, 6), (16, 8, 1, 1), (16, 16, 3, 3)
    (x, first, last), (a, b, c) = zip(
        *(random_tensor(random, HALF, *s) for s in shapes), strict=True
    )
    inner = x.conv2d(first).contiguous()
    (kept, found), _ = run(inner, inner.conv2d(last, padding=1))
    assert is_near(kept, convolved(a, b, 1, 0))
    assert is_near(found, convolved(kept, c, 1, 1))

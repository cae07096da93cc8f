"""Buffers whose channels are moved last, and convolutions that read them as shifted matrices."""

from random import Random

import numpy as np
import pytest
from redrawing import random_tensor, redrawing, run
from test_splitting import convolved
from tinygrad import Tensor, dtypes

from uopd.backend.settings import applied

HALF = dtypes.half


@pytest.fixture
def hopper(devices):
    with redrawing(devices["cpu:gpu", "interpret"], "tma", "copies", card="sm_90"):
        yield


def is_near(found, expected):
    return np.allclose(found, expected, atol=4e-3 * abs(expected).max())


def on_pixels(x, w, **options):
    """Convolves an image that has its channels last."""
    return x.permute(0, 3, 1, 2).conv2d(w, **options).permute(0, 2, 3, 1)


@pytest.mark.parametrize(("taps", "padding", "channels"), [(3, 1, 64), (3, 1, 128), (5, 2, 64)])
def test_a_convolution_copies_only_its_weights(hopper, taps, padding, channels):
    random = np.random.default_rng(taps)
    x, a = random_tensor(random, HALF, 2, 5, 7, channels)
    w, b = random_tensor(random, HALF, 16, channels, taps, taps)
    (found,), schedules = run(on_pixels(x, w, padding=padding))
    assert schedules[1:] == ["tma"]
    assert is_near(found.transpose(0, 3, 1, 2), convolved(a.transpose(0, 3, 1, 2), b, 1, padding))


def test_a_nan_does_not_wrap_round_the_edge_of_an_image(hopper):
    image = np.ones((2, 6, 6, 64), np.float16)
    image[0, 2, 5, 0] = image[1, 0, 0, 9] = np.nan
    w = Tensor(np.ones((16, 64, 3, 3), np.float16)).realize()
    (found,), schedules = run(on_pixels(Tensor(image).realize(), w, padding=1))
    assert schedules[1:] == ["tma"]
    expected = convolved(image.transpose(0, 3, 1, 2).astype(float), np.ones(w.shape), 1, 1)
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
    with redrawing(device, seed):
        x, first, middle, last = (each.to(device).realize() for each in (x, *weights))
        inner = x.conv2d(first).relu().conv2d(middle, stride=stride, padding=1, groups=groups)
        (found,), _ = run(inner.conv2d(last) + inner)
    inner = convolved(np.maximum(convolved(a, b, 1, 0), 0), c, stride, 1, groups)
    assert is_near(found, convolved(inner, d, 1, 0) + inner)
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

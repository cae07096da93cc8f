"""Random convolutions, pools and resizes with their gradients, against NumPy in float64.

Choices are random here, so that each way to split a kernel and each schedule is taken now and then.
"""

import itertools
import os
from random import Random

import numpy as np
import pytest
from forcing import forcing, random_tensor, run
from tinygrad import dtypes

SEEDS = range(2 * int(os.environ.get("SCALE", "1")))


@pytest.fixture(
    params=[(kind, seed) for kind in ("cpu", "cpu:gpu") for seed in SEEDS],
    ids=lambda p: f"{p[0]}-{p[1]}",
)
def choose(devices, request):
    kind, seed = request.param
    figures = {"staging_bytes": seed % 2, "workgroups": 1} if kind == "cpu:gpu" else {}
    with forcing(devices[kind, "interpret"], seed, **figures):
        yield Random(seed)


def tensors(choose, dtype, *shapes):
    random = np.random.default_rng(choose.getrandbits(32))
    return zip(*(random_tensor(random, dtype, *shape) for shape in shapes), strict=True)


def check(results, expected, dtype):
    for found, wanted in zip(run(*results)[0], expected, strict=True):
        tolerance = 4e-3 if dtype is dtypes.half else 1e-5
        np.testing.assert_allclose(found, wanted, atol=tolerance * abs(wanted).max())


def taps_of(padded, size, stride, dilation=1):
    """For each tap, a view of what it sees."""
    rows, columns = ((n - dilation * (size - 1) - 1) // stride + 1 for n in padded.shape[-2:])
    for r, s in itertools.product(range(size), repeat=2):
        view = padded[..., r * dilation :: stride, s * dilation :: stride]
        yield (..., r, s), view[..., :rows, :columns]


def pad(x, padding, value=0):
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2, constant_values=value)


def cut(x, padding):
    return x[..., padding : x.shape[-2] - padding, padding : x.shape[-1] - padding]


def convolution(x, w, pushed, groups, stride, dilation, padding):
    """Its result, and the gradients of x and w."""
    grouped, weights = (
        x.reshape(len(x), groups, -1, *x.shape[2:]),
        w.reshape(groups, -1, *w.shape[1:]),
    )
    padded, pushed = pad(grouped, padding), pushed.reshape(len(x), groups, -1, *pushed.shape[2:])
    out, pulled, learnt = 0, np.zeros_like(padded), np.zeros_like(weights)
    views = (taps_of(each, w.shape[-1], stride, dilation) for each in (padded, pulled))
    for (tap, seen), (_, target) in zip(*views, strict=True):
        out += np.einsum("ngchw,goc->ngohw", seen, weights[tap])
        target += np.einsum("ngohw,goc->ngchw", pushed, weights[tap])
        learnt[tap] = np.einsum("ngchw,ngohw->goc", seen, pushed)
    out = out.reshape(len(x), -1, *out.shape[3:])
    return out, cut(pulled, padding).reshape(x.shape), learnt.reshape(w.shape)


def test_a_convolution(choose):
    dtype, size = choose.choice((dtypes.half, dtypes.float)), choose.randint(1, 5)
    groups, inputs, outputs = choose.choice(
        [(1, 3, 16), (1, 16, 3), (2, 8, 8), (6, 1, 1), (1, 8, 16)]
    )
    options = groups, choose.randint(1, 3), choose.choice((1, 1, 2)), choose.randint(0, size // 2)
    image = 2, groups * inputs, choose.choice((9, 12)), choose.choice((12, 13, 18))
    (x, w), (a, b) = tensors(choose, dtype, image, (groups * outputs, inputs, size, size))
    out = x.relu().conv2d(w, None, *options)
    (pushed,), (c,) = tensors(choose, dtype, out.shape)
    expected, pulled, learnt = convolution(np.maximum(a, 0), b, c, *options)
    results = out.pad((1, 1, 1, 1)), *out.gradient(x, w, gradient=pushed)
    check(results, (pad(expected, 1), pulled * (a > 0), learnt), dtype)


def test_a_transposed_convolution(choose):
    dtype, stride = choose.choice((dtypes.half, dtypes.float)), choose.randint(2, 3)
    size, padding = stride + choose.randint(0, 3), choose.randint(0, 1)
    shapes = (2, 8, choose.randint(4, 6), 6), (8, choose.choice((3, 16)), size, size)
    (x, w), (a, b) = tensors(choose, dtype, *shapes)
    out = x.conv_transpose2d(w, stride=stride, padding=padding)
    (pushed,), (c,) = tensors(choose, dtype, out.shape)
    pulled, expected, learnt = convolution(c, b, a, 1, stride, 1, padding)
    check((out, *out.gradient(x, w, gradient=pushed)), (expected, pulled, learnt), dtype)


def test_a_pool(choose):
    size, stride = choose.randint(2, 4), choose.randint(1, 3)
    shape, padding = (
        (2, 3, choose.randint(8, 12), choose.choice((12, 17))),
        choose.randint(0, size // 2),
    )
    (x,), (a,) = tensors(choose, dtypes.float, shape)
    out = x.tanh().max_pool2d(size, stride, padding=padding)
    (pushed,), (c,) = tensors(choose, dtypes.float, out.shape)
    padded = pad(np.tanh(a), padding, -np.inf)
    seen, pulled = [view for _, view in taps_of(padded, size, stride)], np.zeros_like(padded)
    for view, (_, target) in zip(seen, taps_of(pulled, size, stride), strict=True):
        target += c * (view == np.max(seen, 0))
    expected = np.max(seen, 0), cut(pulled, padding) / np.cosh(a) ** 2
    check((out, *out.gradient(x, gradient=pushed)), expected, dtypes.float)


def test_a_resize(choose):
    before, mode = choose.randint(17, 30), choose.choice(("linear", "nearest"))
    after = choose.randint(before + 1, 4 * before)
    (x, pushed), (a, c) = tensors(choose, dtypes.float, (3, 4, before), (3, 4, after))
    if mode == "nearest":
        places = (np.arange(after, dtype=np.float32) * np.float32(before / after)).astype(int)
    else:
        places = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
    weights = np.maximum(1 - abs(places[:, None] - np.arange(before)), 0)
    out = x.interpolate((after,), mode)
    check((out, *out.gradient(x, gradient=pushed)), (a @ weights.T, c @ weights), dtypes.float)

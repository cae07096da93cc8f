"""Kernels that are split, and the schedules for what is left, against NumPy in float64."""

import math
from random import Random

import numpy as np
import pytest
from forcing import forcing, random_tensor, run
from numpy.lib.stride_tricks import sliding_window_view
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.codegen import to_program
from tinygrad.helpers import Context

from uopd.backend.ir.warpgroups import STAGED_BYTES
from uopd.backend.settings import applied


@pytest.fixture
def gpu(devices):
    return devices["cpu:gpu", "interpret"]


@pytest.fixture(params=["cpu", "cpu:gpu"])
def any_kind(devices, request):
    return devices[request.param, "interpret"]


def check(result, expected, tolerance=1e-4):
    (found,), schedules = run(result)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)
    return schedules


def convolved(x, w, stride, padding, groups=1):
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    patches = sliding_window_view(x, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    patches = patches.reshape(len(x), groups, -1, *patches.shape[2:])
    out = np.einsum("ngchwrs,gocrs->ngohw", patches, w.reshape(groups, -1, *w.shape[1:]))
    return out.reshape(len(x), -1, *out.shape[3:])


@pytest.mark.parametrize("seed", range(3))
def test_a_product_inside_another_reduction(any_kind, seed):
    random = np.random.default_rng(seed)
    batch, rows, depth, columns = map(int, random.integers((1, 5, 16, 4), (4, 30, 40, 30)))
    with forcing(any_kind):
        x, a = random_tensor(random, dtypes.float, batch, rows, depth)
        w, b = random_tensor(random, dtypes.float, depth, columns)
        assert len(check((x @ w).relu().mean(1), np.maximum(a @ b, 0).mean(1))) == 2
        assert len(check((x @ w).sin().max(2), np.sin(a @ b).max(2))) == 2


def test_products_that_are_concatenated(any_kind):
    random = np.random.default_rng(0)
    with forcing(any_kind):
        (x, a), (y, b), (w, c) = (random_tensor(random, dtypes.float, n, 20) for n in (24, 17, 18))
        assert len(check((x @ w.T).cat(y @ w.T + 1), np.vstack([a @ c.T, b @ c.T + 1]))) == 2


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.int64])
def test_an_embeddings_gradient_is_a_scatter(any_kind, dtype):
    random = np.random.default_rng(0)
    chosen = np.array([3, 3, 69, 0, -1, 70, 3, 41, 2**32 + 5 if dtype is dtypes.int64 else 5] * 2)
    with forcing(any_kind, "scatter"):
        (x, a), (y, b) = (random_tensor(random, dtypes.float, n, 12) for n in (len(chosen), 70))
        hot = Tensor.arange(70, dtype=dtype)[:, None] == Tensor(chosen, dtype=dtype).realize()
        expected = (np.arange(70)[:, None] == chosen) @ a
        assert check(hot[..., None].where(x, 0).sum(1), expected) == ["scatter"]
        assert "scatter" in check(hot.float() @ x + y, expected + b)


def test_a_scatter_of_many_indices_adds_them_in_order(gpu):
    random = np.random.default_rng(0)
    chosen = np.where(random.random(700) < 0.3, 7, random.integers(0, 300, 700))
    with forcing(gpu, "scatter", workgroups=2):
        (x, a), expected = random_tensor(random, dtypes.float, 700, 24), np.zeros((300, 24), "f")
        np.add.at(expected, chosen, a.astype("f"))
        hot = Tensor.arange(300)[:, None] == Tensor(chosen, dtype=dtypes.int32).realize()
        assert check(hot[..., None].where(x, 0).sum(1), expected, 0) == ["scatter"]


@pytest.mark.parametrize("length", [2048, 2053])
def test_a_long_reduction_in_parts(gpu, length):
    with forcing(gpu, "split-k", workgroups=8, matrix_forms=""):
        (x, a), (w, b) = (
            random_tensor(np.random.default_rng(n), dtypes.float, n, length) for n in (16, 17)
        )
        assert len(check((-x.abs()).max(1), (-abs(a)).max(1))) == 2
        assert len(check((x @ w.T).relu(), np.maximum(a @ b.T, 0), 1e-3)) == 2


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_as_plain_matrices(gpu, seed):
    choose, random = Random(seed), np.random.default_rng(seed)
    size, stride, padding = choose.choice([(3, 1, 1), (3, 2, 1), (5, 2, 2), (3, 1, 0), (4, 3, 1)])
    side, way = choose.randint(7, 12), "overlaps" if seed % 3 else "copies"
    before = applied[way]
    with forcing(gpu, way, "tma", staging_bytes=STAGED_BYTES):
        x, a = random_tensor(random, dtypes.half, 2, 8, side, side + seed)
        w, b = random_tensor(random, dtypes.half, 16, 8, size, size)
        expected = convolved(a, b, stride, padding)
        y, c = random_tensor(random, dtypes.half, *expected.shape)
        result = x.conv2d(w, stride=stride, padding=padding, dtype=dtypes.float) + y
        assert check(result, expected + c, 1e-3)[-1] == "tma"
    assert applied[way] == before + 1


def test_a_timed_run_has_all_of_its_blocks(gpu):
    with forcing(gpu, "elements", workgroups=1), Context(DEBUG=2):
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, 50_000)
        assert check(x + 1, a + 1) == ["elements"]


def test_a_copy_is_made_by_the_kernel_before(gpu):
    random, before = np.random.default_rng(0), applied.copy()
    with forcing(gpu, "copies", staging_bytes=STAGED_BYTES):
        shapes = (3, 16, 16), (3, 16, 16), (48, 16)
        (x, a), (y, b), (w, c) = (random_tensor(random, dtypes.half, *each) for each in shapes)
        result = (x @ y).transpose(0, 1).reshape(16, 48) @ w
        assert len(check(result, (a @ b).swapaxes(0, 1).reshape(16, 48) @ c, 0.1)) == 2
    assert [(applied - before)[name] for name in ("copies", "layouts")] == [1, 1]


def test_many_sums_in_one_kernel_fit_in_local_memory(gpu):
    """As when a model's layers each add to the gradient of one norm."""
    with forcing(gpu, without="splitting", workgroups=132):
        linear, _ = sum(Tensor.empty(4096, 768).sum(0) for _ in range(8)).linear_with_vars()
        text = to_program(linear.src[-1].src[0], Device[gpu].renderer).src[2].arg
    assert "__rows" in text and Device[gpu].session.program_create(text)


def test_a_sum_whose_mask_reads_what_its_term_does(gpu):
    with forcing(gpu):
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, 40)
        (gradient,) = x.cummax(0)[0].sum().gradient(x)
        check(gradient, (a[:, None] == np.maximum.accumulate(a)).sum(1), 1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_elements_in_any_shape(gpu, seed):
    choose, random = Random(seed), np.random.default_rng(seed)
    dtype, tolerance = choose.choice([(dtypes.float, 1e-4), (dtypes.half, 2e-2)])
    c, h, w, stride = (
        choose.choice((6, 8)),
        choose.randint(12, 16),
        choose.randint(14, 20),
        1 + seed % 2,
    )

    def same(result, expected):
        assert check(result, expected, tolerance) == ["elements"]

    with forcing(gpu, seed, "elements", without="splitting", workgroups=1):
        (x, a), (k, b) = (random_tensor(random, dtype, *s) for s in [(2, c, h, w), (c, 1, 3, 3)])
        same(x * x[:1, :, :1] + 1, a * a[:1, :, :1] + 1)
        same(x.permute(0, 3, 2, 1) * 2, a.transpose(0, 3, 2, 1) * 2)
        check(x.interpolate((2 * h, 2 * w), mode="nearest"), a.repeat(2, 2).repeat(2, 3), 0)
        same(x.pad((1, 2)) + 1, np.pad(a, [(0, 0)] * 3 + [(1, 2)]) + 1)
        same(x.max_pool2d(3, 1), sliding_window_view(a, (3, 3), (2, 3)).max((4, 5)))
        same(x.conv2d(k, groups=c, stride=stride, padding=1), convolved(a, b, stride, 1, c))
        flat, rows = x.reshape(-1, w), choose.randint(1, 2 * c * h)
        some = Variable("rows", 1, 2 * c * h).bind(rows)
        flat[:some].assign(flat[:some] * 3).realize()
        a.reshape(-1, w)[:rows] *= 3
        np.testing.assert_allclose(x.numpy(), a, rtol=tolerance)
    assert math.prod(a.shape) > 512


def test_a_pointwise_convolutions_gradient_sums_over_channels_alone(gpu):
    random, before = np.random.default_rng(0), applied["bounds"]
    with forcing(gpu):
        shapes = (2, 16, 4, 4), (32, 16, 1, 1), (2, 32, 4, 4)
        (x, _), (w, b), (pushed, c) = (random_tensor(random, dtypes.float, *s) for s in shapes)
        check(x.conv2d(w).gradient(x, gradient=pushed)[0], convolved(c, b.swapaxes(0, 1), 1, 0))
    assert applied["bounds"] > before


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_sum_that_two_kernels_share_is_taken_once_unless_its_terms_change(gpu, is_changed):
    with forcing(gpu, without="fusion"):
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, 40, 64)
        before, first = applied["repeats"], (x.sum(1) * 2).contiguous()
        if is_changed:
            x = x.assign(x + first[:, None])
        found, _ = run(first, x.reshape(40, 8, 8).sum((1, 2)) + 1)
    later = a.sum(1) * (1 + 128 * is_changed) + 1
    np.testing.assert_allclose(found, [a.sum(1) * 2, later], atol=1e-2)
    assert applied["repeats"] - before == (not is_changed)


def test_a_copy_of_weights_goes_ahead_of_the_matmul_before_its_own(gpu):
    random = np.random.default_rng(0)
    with forcing(gpu, "copies", "tma", card="sm_90"):
        shapes = (64, 64), (64, 64), (64, 65)
        (x, a), (first, b), (last, c) = (random_tensor(random, dtypes.half, *s) for s in shapes)
        schedules = check(
            (x @ first.T).contiguous() @ last[:, 1:].T / 64, a @ b.T @ c[:, 1:].T / 64, 1e-2
        )
    assert schedules[1:] == ["tma", "tma"]


def test_random_numbers_are_those_of_tinygrads_own_kernel(gpu):
    def drawn():
        Tensor.manual_seed(3)
        return run(Tensor.rand(64, 130))

    with forcing(gpu, "elements"):
        (found,), schedules = drawn()
        with Context(NOOPT=1):
            (expected,), _ = drawn()
    assert schedules[-1] == "elements"
    np.testing.assert_array_equal(found, expected)

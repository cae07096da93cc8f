"""Matmuls with weights in GGUF's blocks, against NumPy in float64 on the dequantised weights."""

import math

import numpy as np
import pytest
from forcing import forcing, random_tensor, run, run_named
from tinygrad import Tensor, TinyJit, Variable, dtypes
from tinygrad.helpers import Context
from tinygrad.llm import gguf

from uopd.backend.ir.warpgroups import STAGED_BYTES

FORMATS = gguf._GGML_QUANT  # by number: the weights in a block, and its bytes
Q4_0, Q8_0, Q4_K, Q6_K = 2, 8, 12, 14
IN_FOURS = 18, 21  # a code stands for four weights, which are too few for a CPU's vector
IQ4_XS, MXFP4 = 23, 39
IN_TABLES = *IN_FOURS, 22, IQ4_XS, MXFP4  # tinygrad looks these up in a kernel apart


def quantised(kind, *shape, offset=0):
    """Weights as tinygrad's loader gives them, and their values: random blocks of sane sizes."""
    (count, size), random = FORMATS[kind], np.random.default_rng(kind)
    blocks = random.integers(0, 256, (4096, size), np.uint8)
    values = gguf.ggml_data_to_tensor(Tensor(blocks.ravel()), len(blocks) * count, kind).numpy()
    largest = abs(values).reshape(len(blocks), -1).max(1)
    sane = np.flatnonzero((largest > 0.1) & (largest < 30))
    chosen = random.choice(sane, math.prod(shape) // count)
    data = Tensor(np.pad(blocks[chosen].ravel(), (offset, 0))).realize()[offset:]
    weights = gguf.ggml_data_to_tensor(data, math.prod(shape), kind).reshape(shape).half()
    return weights, values.reshape(-1, count)[chosen].reshape(shape).astype(np.float64)


def check(result, expected, schedule):
    """Weights may or may not be rounded to half."""
    (found,), schedules = run(result)
    assert schedule in schedules
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 1e-3


@pytest.fixture
def streaming(devices):
    with forcing(devices["cpu:gpu", "interpret"], "gemv", workgroups=2):
        yield


@pytest.fixture
def staging(devices):
    device = devices["cpu:gpu", "interpret"]
    with forcing(device, "registers", staging_bytes=STAGED_BYTES, workgroups=2):
        yield


@pytest.mark.parametrize(
    ("kind", "schedule", "tokens"),
    [(kind, "gemv", tokens) for kind in FORMATS if kind not in IN_FOURS for tokens in (1, 3)]
    + [(kind, "dequant", 19) for kind in FORMATS if kind not in IN_TABLES],
)
def test_on_a_cpu(devices, kind, schedule, tokens):
    tier = "compile" if kind in (Q8_0, Q4_K, IQ4_XS, MXFP4) else "interpret"
    with forcing(devices["cpu", tier], schedule, simd_width=8 if kind % 3 else 16):
        w, b = quantised(kind, 37, 512)
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, tokens, 512)
        check(x @ w.T, a @ b.T, schedule)


@pytest.mark.parametrize(("tokens", "depth"), [(1, 19 << 8), (8, 7 << 8), (11, 43 << 5)])
def test_a_cpu_takes_tokens_and_long_sums_in_ragged_parts(devices, tokens, depth):
    with forcing(devices["cpu", "compile"], "gemv", simd_width=8):
        w, b = quantised(Q8_0, 70, depth)
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, tokens, depth)
        check(x @ w.T, a @ b.T, "gemv")


@pytest.mark.parametrize("tier", ["interpret", "compile"])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_cpu_scales_codes_before_they_overflow(devices, tier, tokens):
    """The last token's inputs are finite times a weight, and not times its code."""
    random = np.random.default_rng(0)
    codes = random.integers(-128, 128, (40, 8, 32), np.int8)
    scales = np.full((40, 8, 1), 2.0**-10, np.float16)
    scales[3, 2] = np.inf  # times codes of both signs
    a = random.standard_normal((tokens, 256)).astype(np.float32)
    a[-1, [5, 200]] = np.finfo(np.float32).max
    with forcing(devices["cpu", tier], "gemv"):
        w = Tensor(codes).realize().half() * Tensor(scales).realize()
        (found,), schedules = run(Tensor(a).realize() @ w.reshape(40, 256).T)
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ (codes * scales.astype(np.float64)).reshape(40, 256).T
    assert schedules == ["gemv"]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("schedule", ["gemv", "dequant"])
def test_experts_and_symbolic_lengths_on_a_cpu(devices, schedule):
    with forcing(devices["cpu", "compile"], schedule):
        assert schedule in extreme_product(40, 300, 96)
        (w, b), chosen = quantised(Q6_K, 5, 24, 256), np.array([[4, 0], [2, 2]], np.int32)
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, 2, 1, 1, 256)
        result = x @ w[Tensor(chosen).realize()].transpose(-1, -2)
        check(result, a @ b[chosen].swapaxes(-1, -2), schedule)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_token(streaming, kind):
    (w, b), (x, a) = (
        quantised(kind, 37, 512),
        random_tensor(np.random.default_rng(0), dtypes.float, 512),
    )
    check(w @ x, b @ a, "gemv")


@pytest.mark.parametrize(("rows", "depth"), [(37, 2048), (150, 200), (5, 9000)])
def test_a_token_with_halves_from_a_files_bytes(streaming, rows, depth):
    random = np.random.default_rng(0)
    b = random.standard_normal((rows, depth)).astype(np.float16)
    data = Tensor(b.view(np.uint8).ravel()).realize()
    x, a = random_tensor(random, dtypes.float, depth)
    check(gguf.ggml_data_to_tensor(data, b.size, 1).reshape(b.shape) @ x, b @ a, "gemv")


@pytest.mark.parametrize("dtype", [dtypes.half, dtypes.bfloat16, dtypes.float])
def test_a_token_with_large_plain_weights(streaming, dtype):
    random = np.random.default_rng(0)
    (w, b), (x, a) = random_tensor(random, dtype, 1027, 1032), random_tensor(random, dtype, 1032)
    check(w.float() @ x.float(), b @ a, "gemv")


def test_plain_weights_in_columns_are_not_streamed(streaming):
    random = np.random.default_rng(0)
    w, x = (random_tensor(random, dtypes.float, *shape)[0] for shape in ((1024, 1024), (1024,)))
    assert "gemv" not in run(x @ w)[1]


@pytest.mark.parametrize(
    ("kind", "rows", "depth"), [(Q4_K, 300, 768), (Q8_0, 3, 17 << 10), (Q4_0, 70, 96)]
)
def test_a_few_tokens_of_any_size(streaming, kind, rows, depth):
    w, b = quantised(kind, rows, depth)
    a = np.random.default_rng(0).standard_normal((3, depth)) * [[1], [1e30], [1e-25]]
    check(Tensor(a.astype(np.float32)).realize() @ w.T, a @ b.T, "gemv")


@pytest.mark.parametrize("tier", ["interpret", "compile"])
def test_weights_at_an_odd_address(devices, tier):
    with forcing(devices["cpu:gpu", tier], "gemv", workgroups=2):
        w, b = quantised(Q4_K, 20, 256, offset=3)
        x, a = random_tensor(np.random.default_rng(0), dtypes.float, 256)
        check(w @ x, b @ a, "gemv")


def test_experts_chosen_by_data(streaming):
    (w, b), chosen = quantised(Q6_K, 5, 24, 256), np.array([[4, 0], [2, 2]], np.int32)
    x, a = random_tensor(np.random.default_rng(0), dtypes.float, 2, 1, 1, 256)
    result = x @ w[Tensor(chosen).realize()].transpose(-1, -2)
    check(result, a @ b[chosen].swapaxes(-1, -2), "gemv")


def test_a_norm_and_two_products_as_one_kernel(streaming):
    (gate, b), (up, c) = quantised(Q4_K, 64, 256), quantised(Q6_K, 64, 256)
    x, a = random_tensor(np.random.default_rng(0), dtypes.float, 256)

    @TinyJit
    def step(x):
        x = x * (x.square().mean() + 1).rsqrt().contiguous()
        return ((gate @ x).relu().contiguous() * (up @ x)).realize()

    for _ in range(3):
        found = step(x).numpy()
    a /= np.sqrt((a * a).mean() + 1)
    expected = np.maximum(b @ a, 0) * (c @ a)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert len(step.captured.linear.src) == 1 and step.captured.linear.src[0].src[0].arg != "graph"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_prompt(staging, kind):
    (w, b), (x, a) = (
        quantised(kind, 20, 256),
        random_tensor(np.random.default_rng(0), dtypes.float, 3, 256),
    )
    check(x @ w.T, a @ b.T, "wgmma")


def extreme_product(tokens, rows, depth):
    """Of halves with a symbolic number of lines of all sizes, to float32's precision."""
    b = np.random.default_rng(0).standard_normal((rows, depth)).astype(np.float16)
    b[1, 9] = np.inf
    w, out = Tensor(b).realize(), Tensor.zeros(tokens, rows)
    scales = np.geomspace(1e-30, 1e30, tokens)[:, None]
    a = (np.random.default_rng(1).standard_normal((tokens, depth)) * scales).astype(np.float32)
    a[2, 5], a[3, 7], a[4] = np.inf, np.nan, 0
    some, out = Variable("tokens", 1, tokens).bind(tokens - 1), out.contiguous().realize()
    _, schedules = run(out[:some].assign(Tensor(a).realize()[:some] @ w.T).sum())
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b.T
    expected[-1] = 0
    np.testing.assert_allclose(out.numpy() / scales, expected / scales, atol=1e-4)
    return schedules


def test_float32_times_half_in_stages(staging):
    assert "wgmma" in extreme_product(7, 260, 192)


@pytest.mark.parametrize("tiling", ["*x64", "*x64_ahead32", "*x64_ahead64", "*x128_ahead64"])
def test_weights_in_registers_with_and_without_a_prefetch(staging, tiling):
    with Context(UOPD_FORCE=f"registers,{tiling}"):
        assert "wgmma" in extreme_product(8, 260, 384)


def test_a_long_sum_in_stages(staging):
    random = np.random.default_rng(0)
    (w, b), (x, a) = (
        random_tensor(random, dtypes.half, 8, 8192),
        random_tensor(random, dtypes.float, 6, 8192),
    )
    (found,), schedules = run_named(x @ w.T)
    assert any(name.startswith("wgmma") for name in schedules)
    np.testing.assert_allclose(found, a @ b.T, atol=1e-3)


@pytest.fixture
def in_pieces(devices):
    with forcing(devices["cpu:gpu", "interpret"], "pieces", "nv"):
        yield


def test_float32_times_half_in_tiles(in_pieces):
    assert "pieces" in extreme_product(20, 24, 100)


@pytest.mark.parametrize(("tf32", "tolerance"), [(0, 3e-6), (1, 2e-2)])
def test_float32_times_float32_keeps_its_range_and_precision(in_pieces, tf32, tolerance):
    scales = np.geomspace(1e-30, 1e35, 20), np.geomspace(1e-2, 1e2, 24)
    random = np.random.default_rng(0)
    a, b = ((random.standard_normal((len(s), 40)) * s[:, None]).astype(np.float32) for s in scales)
    a[2, 5], b[9, 6], b[3, 7], a[4] = np.inf, -np.inf, np.nan, 0
    with Context(ALLOW_TF32=tf32):
        (found,), schedules = run(Tensor(a).realize() @ Tensor(b).realize().T)
    with np.errstate(invalid="ignore"):
        expected, sizes = a.astype(np.float64) @ b.T, np.outer(*scales)
    assert {"nv", "pieces"} & {*schedules}
    np.testing.assert_allclose(found / sizes, expected / sizes, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, 2), (2, 1)])
def test_a_convolution_in_pieces_keeps_small_values_beside_large_ones(in_pieces, stride, padding):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(s).astype(np.float32) for s in ((4, 3, 9, 9), (8, 3, 3, 3)))
    x[0, 0, 0, 0] = x[1, 2, 8, 8] = x[2, 1, 0, 8] = x[3, 2, 4, 5] = 100
    images, weights = Tensor(x).realize(), Tensor(w).realize()
    (found,), schedules = run(images.conv2d(weights, stride=stride, padding=padding))
    padded = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(padding, padding)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("ncyxij,ocij->noyx", windows[:, :, ::stride, ::stride], w)
    assert {"nv", "pieces"} & {*schedules}
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)

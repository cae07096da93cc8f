"""Tiled contractions, on the CPU posing as a GPU, against NumPy in float64."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from forcing import forcing, run_named
from kernels import (
    GFX942,
    GFX1100,
    GFX1201,
    SM75,
    SM80,
    lines_of,
    schedule_of,
    text_of,
)
from numpy.lib.stride_tricks import sliding_window_view
from tinygrad import Tensor, Variable, dtypes
from tinygrad.helpers import Context

from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.layout import UNITS
from uopd.backend.ir.pipeline import FEW_STEPS
from uopd.backend.ir.values import INT32

MATRIX_UNITS = ["nv_k16", "nv_k8", "rdna3", "rdna4", "cdna_k16"]


class Trial:
    """Seeded inputs, and a tiling picked at random for every contraction, however small."""

    def __init__(self, seed, device):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.seed, self.device, self.tilings = seed, device, []

    def forcing(self, *patterns, unit=None):
        """Prefers the tilings that the patterns name, and those of the matrix `unit`."""
        dtypes = ["f32"] if unit == "nv_tf32" else ["f16", "bf16"]
        forms = {"matrix_forms": "/".join(f"{unit}.{d}.f32" for d in dtypes)} if unit else {}
        return forcing(self.device, self.seed, "*_on_*", *patterns, without="splitting", **forms)

    def sides(self, count, most=70):
        """Half of them suit vectors, and the others are ragged."""
        choose = self.random.randint
        return [choose(1, most // 8) * 8 if choose(0, 1) else choose(2, most) for _ in range(count)]

    def tensor(self, *shape, dtype=dtypes.float32):
        """Eighths, which every dtype holds, in a view with random strides."""
        values = self.numbers.integers(-16, 17, shape) / 8
        order = self.random.sample(range(len(shape)), len(shape))
        margins = [(self.random.choice((0, 0, 1, 8)),) * 2 for _ in shape]
        stored = np.pad(values.transpose(order), margins, constant_values=np.nan)
        tensor = Tensor(stored.astype(np.float32)).cast(dtype).realize()
        inner = [(a, size - b) for (a, b), size in zip(margins, stored.shape, strict=True)]
        return tensor.shrink(inner).permute(np.argsort(order).tolist()), values

    def check(self, tensor, expected, tolerance=1e-5):
        (found,), schedules = run_named(tensor)
        self.tilings = [name for name in schedules if "_on_" in name]
        assert self.tilings, "no kernel was tiled"
        limit = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, 0, limit, err_msg=str(self.tilings[-1]))


@pytest.fixture
def tier():
    return "interpret"


@pytest.fixture
def seed():
    return 0


@pytest.fixture
def trial(seed, tier, devices):
    trial = Trial(seed, devices["cpu:gpu", tier])
    with trial.forcing():
        yield trial


def windows(x, kernel, stride, padding, dilation):
    padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    span = dilation * (kernel - 1) + 1
    views = sliding_window_view(padded, (span, span), (2, 3))
    return views[:, :, ::stride, ::stride, ::dilation, ::dilation]


@pytest.mark.parametrize("seed", range(8))
def test_float_products_of_any_shape_and_stride(trial):
    batch, (m, n, k) = trial.random.randint(1, 2), trial.sides(3)
    (a, x), (b, y) = trial.tensor(batch, m, k), trial.tensor(batch, k, n)
    trial.check(a @ b, x @ y)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("unit", MATRIX_UNITS)
def test_every_matrix_unit_multiplies_narrow_floats(trial, unit, seed):
    dtype = (dtypes.half, dtypes.bfloat16)[seed % 2]
    m, n, k = trial.sides(3)
    (a, x), (b, y) = trial.tensor(m, k, dtype=dtype), trial.tensor(k, n, dtype=dtype)
    # The tiles are small, since a real card needs local memory to emulate another's instruction.
    with trial.forcing("*_[136][246]x[136][246]x[13][26]_on_*", unit=unit):
        trial.check(a.float() @ b.float(), x @ y)
    assert trial.tilings[0].startswith(unit)


@pytest.mark.parametrize("seed", range(2))
def test_matrix_units_sum_over_many_steps(trial):
    (a, x), (b, y) = (trial.tensor(*shape, dtype=dtypes.half) for shape in [(20, 2400), (2400, 9)])
    with trial.forcing("*x??_on_*"):
        trial.check(a.matmul(b, dtype="float"), x @ y)
    assert FEW_STEPS * int(re.search(r"(\d+)_on_", trial.tilings[0])[1]) < 2400


def test_tf32_multiplies_floats(trial):
    (a, x), (b, y) = trial.tensor(40, 36), trial.tensor(36, 21)
    with trial.forcing(unit="nv_tf32"), Context(ALLOW_TF32=1):
        trial.check(a @ b, x @ y)
    assert trial.tilings[0].startswith("nv_tf32")


def test_half_is_widened_where_there_is_no_matrix_unit(trial):
    (a, x), (b, y) = (trial.tensor(*shape, dtype=dtypes.half) for shape in [(24, 48), (48, 30)])
    with Context(TC=0):
        trial.check(a @ b, x @ y, 1e-3)
    assert trial.tilings[-1].startswith("fma")


@pytest.mark.parametrize("seed", range(3))
def test_work_is_fused_before_and_after(trial):
    m, n, k = trial.sides(3)
    (a, x), (b, y), (scale, s), (bias, c) = (
        trial.tensor(*shape) for shape in [(m, k), (k, n), (k,), (n,)]
    )
    found = ((a.exp() * scale) @ (b.relu() + 1) + bias).tril().maximum(-1)
    expected = np.maximum(np.tril((np.exp(x) * s) @ (np.maximum(y, 0) + 1) + c), -1)
    trial.check(found, expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_sum_is_shared_among_waves_and_added_in_place(trial):
    (a, x), (b, y) = trial.tensor(9, 1500), trial.tensor(1500, 12)
    total = Tensor.ones(9, 12).contiguous().realize()
    with trial.forcing("*x[248]"):
        trial.check(total.assign(total + a @ b), 1 + x @ y)
    assert not trial.tilings[0].endswith("x1")


def test_two_products_share_a_kernel(trial):
    (a, x), (b, y), (c, z), (d, w) = (
        trial.tensor(*shape) for shape in [(20, 40), (40, 36), (20, 9), (9, 36)]
    )
    trial.check((a @ b) * (c @ d), (x @ y) * (z @ w))
    assert len(trial.tilings) == 1


@pytest.mark.parametrize(
    "seed, kernel, stride, padding, dilation",
    [(0, 2, 1, 0, 1), (1, 3, 1, 1, 1), (2, 3, 2, 1, 1), (3, 2, 2, 0, 2), (4, 2, 2, 0, 1)],
)
def test_convolutions_and_their_gradients(trial, kernel, stride, padding, dilation):
    choose = trial.random.randint
    (image, x) = trial.tensor(2, choose(2, 5), *(choose(3, 4) * 2 for _ in "hw"))
    (weights, w) = trial.tensor(choose(2, 9), x.shape[1], kernel, kernel)
    weights = weights.contiguous().realize()
    out = image.conv2d(weights, stride=stride, padding=padding, dilation=dilation)
    slope, g = trial.tensor(*out.shape)
    to_image, to_weights = out.gradient(image, weights, gradient=slope.contiguous().realize())

    shape = kernel, stride, padding, dilation
    trial.check(out, np.einsum("bchwij,ocij->bohw", windows(x, *shape), w))
    trial.check(to_weights, np.einsum("bchwij,bohw->ocij", windows(x, *shape), g))
    sources = windows(np.arange(1, x.size + 1).reshape(x.shape), *shape)
    parts = np.einsum("bohw,ocij->bchwij", g, w)
    expected = np.bincount(sources.ravel(), parts.ravel(), x.size + 1)[1:]
    with forcing(trial.device, trial.seed, "*_on_*", "masks"):
        trial.check(to_image, expected.reshape(x.shape))


def test_heads_that_share_keys_from_a_variable_position(trial):
    (queries, q), (keys, k) = trial.tensor(4, 6, 16), trial.tensor(2, 30, 16)
    start = Variable("start", 0, 10).bind(7)
    shared = keys[:, start : start + 20].repeat_interleave(2, 0)
    trial.check(queries @ shared.transpose(1, 2), q @ k[:, 7:27].repeat(2, 0).swapaxes(1, 2))


@pytest.mark.parametrize("seed", range(2))
def test_symbolic_sides_are_those_of_each_run(trial):
    (a, x), (b, y) = trial.tensor(3, 70, 150), trial.tensor(150, 24)
    out = Tensor.zeros(3, 70, 24).contiguous().realize()
    for rows, depth in (70, 150), (1, 1), (33, 65):
        m, k = Variable("m", 1, 70).bind(rows), Variable("k", 1, 150).bind(depth)
        out.assign(Tensor.zeros(3, 70, 24)).realize()
        out[:, :m].assign(a[:, :m, :k] @ b[:k])
        expected = np.pad(x[:, :rows, :depth] @ y[:depth], [(0, 0), (0, 70 - rows), (0, 0)])
        trial.check(out, expected, 0)


def test_weights_of_four_bits_are_unpacked_on_the_way(trial):
    packed = trial.numbers.integers(0, 256, (24, 32), np.uint8)
    (a, x), (scales, s) = trial.tensor(10, 64), trial.tensor(24, 1, dtype=dtypes.half)
    codes = Tensor(packed).realize()
    weights = ((codes & 15).cat(codes >> 4, dim=1).half() - 8) * scales
    trial.check(a @ weights.T, x @ ((np.hstack([packed & 15, packed >> 4]) - 8.0) * s).T)


@pytest.mark.parametrize("tier", ["compile"])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.half], ids=str)
def test_compiled_tiles(trial, dtype):
    (a, x), (b, y) = trial.tensor(33, 200, dtype=dtype), trial.tensor(200, 24, dtype=dtype)
    trial.check((a @ b).relu(), np.maximum(x @ y, 0), 1e-3)


def product(m, n, k, dtype=dtypes.float32):
    return Tensor.empty(m, k, dtype=dtype) @ Tensor.empty(k, n, dtype=dtype)


@pytest.mark.parametrize(
    "architecture, unit",
    [
        (SM75, "nv_k8"),
        (SM80, "nv_k16"),
        (GFX1100, "rdna3"),
        (GFX1201, "rdna4"),
        (GFX942, "cdna_k16"),
    ],
)
def test_half_takes_the_matrix_unit_of_its_architecture(architecture, unit):
    text = text_of(product(1024, 1024, 1024, dtypes.half), architecture)
    assert {line.split()[-1] for line in lines_of(text, "wmma")} == {unit}
    assert not lines_of(text, "load f16 ")


def test_tilings_follow_the_figures_of_the_card():
    def tiling(**figures):
        figures["matrix_forms"] = [["rdna3", "f16", "f32"]]
        chip = Chip.reported("gfx1100", 32, 48, figures)
        assert Chip.parse(str(chip)) == chip
        return schedule_of(product(600, 600, 600, dtypes.half), str(chip))

    assert tiling(matrix_multiply_adds=2048) != tiling(matrix_multiply_adds=64)


def test_tf32_is_used_only_if_allowed():
    assert not lines_of(text_of(product(256, 256, 256)), "wmma")
    with Context(ALLOW_TF32=1):
        assert "nv_tf32" in lines_of(text_of(product(256, 256, 256)), "wmma")[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: product(1, 4096, 4096),
        lambda: product(8, 4096, 4096),
        lambda: product(32, 32, 32),
        lambda: product(256, 256, 256, dtypes.int32),
        lambda: product(256, 256, 256, dtypes.float64),
        lambda: (Tensor.empty(256, 1, 256) - Tensor.empty(256, 256)).abs().sum(-1),
    ],
    ids=["vector", "few rows", "tiny", "integers", "doubles", "no product"],
)
def test_other_kernels_keep_their_schedules(make):
    assert "_on_" not in text_of(make()).splitlines()[0]


def test_the_units_have_the_layouts_of_the_wire():
    header = (Path(__file__).parents[2] / "protocol" / "wire" / "ops.h").read_text()
    header = header.replace("NV_C)", re.search(r'#define NV_C (".*")', header)[1] + ")")
    for unit in UNITS.values():
        maps = ", ".join(f'"{text}"' for text in unit.maps)
        assert unit.name == "fma" or re.search(
            rf"{unit.name}, {unit.threads}, [\d, ]+{maps}", header
        )


def test_a_sum_that_could_overflow_is_not_divided():
    builder = Builder()
    counter = builder.bounded(0, INT32[1], "block", builder.true, 0)
    assert builder.divide(counter, 3)[0].bounds() == (0, INT32[1] // 3)
    with pytest.raises(UnsupportedError):
        builder.divide(counter.plus(2), 3)

"""The `product` op, and when the shim takes it. TEST_DEVICE=cuda tries a GPU's own schedule."""

import os
import random

import numpy as np
import pytest
from harness import Daemon
from kernels import lines_of, text_of
from products import check_product, eighths, program, run_program
from tinygrad import Device, Tensor, Variable, dtypes

from uopd.backend import tiles
from uopd.backend.tile_block import THREADS
from uopd.backend.tile_product import RUN, SHAPES

DEVICE = os.environ.get("TEST_DEVICE", "cpu:gpu")
SCALE = 1 if DEVICE.startswith("cpu") else 8  # of the depth, and of the number of seeds


@pytest.fixture(scope="module")
def tiers():
    with Daemon(DEVICE, "interpret") as interpreting, Daemon(DEVICE, "compile") as compiling:
        yield interpreting, compiling


@pytest.mark.parametrize("seed", range(len(SHAPES) * SCALE))
def test_matrices_of_any_size_stride_and_alignment(tiers, seed):
    check_product(tiers, seed, 80 * SCALE)


@pytest.mark.parametrize("length, depth", [(0, 64), (24, 0)])
def test_an_empty_matrix_gives_zeros(tiers, length, depth):
    operand = np.ones(24 * 64, np.float16).tobytes(), 0, "64 1"
    text, _ = program(SHAPES[-1], "f16", [operand] * 2, (24, 24), depth)
    text = text.replace("%12 = const i32 24", f"%12 = const i32 {length}")
    for daemon in tiers:
        assert not run_program(daemon, text, [(operand[0], 0)] * 2, 64 * 128).any()


@pytest.mark.parametrize("strides", [(8, 1), (1, 8), (0, 1), (3, 2)])
def test_lines_may_overlap(tiers, strides):
    values, lines, depth = eighths(0, 1000), 40, 70
    matrix = np.lib.stride_tricks.as_strided(values, (lines, depth), np.multiply(strides, 8))
    operand = values.astype(np.float16).tobytes(), 0, "{} {}".format(*strides)
    text, _ = program(SHAPES[-1], "f16", [operand] * 2, (lines, lines), depth)
    for daemon in tiers:
        found = run_program(daemon, text, [(operand[0], 0)] * 2, 64 * 128)
        found = found.reshape(THREADS, -1, RUN).swapaxes(0, 1).reshape(64, 128)
        np.testing.assert_array_equal(found[:lines, :lines], matrix @ matrix.T)


def multiply_tensors(seed):
    """Runs in a process of its own, where every product that can takes the op."""
    choose, shapes = random.Random(seed), []

    def any_shape(contraction, *_):
        shapes.append(choose.choice(SHAPES[2 * (len(contraction.products) - 1) :]))
        return shapes[-1]

    tiles.LEAST_WORK, tiles.shape_for = 0, any_shape
    tiles.STAGE_PRODUCTS["cpu"] = True
    dtype = (dtypes.half, dtypes.bfloat16)[seed % 2]

    def tensor(*shape):
        values = eighths(choose.getrandbits(32), *shape)
        return Tensor(values.astype(np.float32)).cast(dtype).realize(), values

    def check(make, expected):
        assert lines_of(text_of(make(), Device.default.renderer.target.arch), "product")
        np.testing.assert_array_equal(make().numpy(), expected, str(shapes[-1]))

    def dot(a, b):
        return a.float() @ b.float()

    m, n, k = choose.randint(16, 140), choose.randint(2, 18) * 8, choose.randint(2, 9 * SCALE) * 8
    (a, x), (b, y), (w, z), (bias, c) = (
        tensor(2, m, k),
        tensor(2, k, n),
        tensor(n + 3, k),
        tensor(n),
    )
    check(lambda: (dot(a, b) + bias).relu(), np.maximum(x @ y + c, 0))
    check(lambda: dot(a, w.T), x @ z.T)
    check(lambda: dot(b[1].T, a[0, 1:].T if m > 16 else a[0].T), y[1].T @ x[0, m > 16 :].T)
    check(lambda: dot(a[0], b[0]) - dot(a[1], w[:n].T), x[0] @ y[0] - x[1] @ z[:n].T)

    out, before = Tensor.zeros(m, n).contiguous().realize(), len(shapes)
    rows, depth = choose.randint(1, m), choose.randint(1, k)
    height, width = Variable("m", 1, m).bind(rows), Variable("k", 1, k).bind(depth)
    out[:height].assign(dot(a[0, :height, :width], b[0, :width])).realize()
    expected = np.pad(x[0, :rows, :depth] @ y[0, :depth], [(0, m - rows), (0, 0)])
    np.testing.assert_array_equal(out.numpy(), expected)
    return len(shapes) - before


@pytest.mark.parametrize("seed", range(min(SCALE, 3)))
def test_tensors_batched_transposed_fused_and_symbolic(tiers, seed):
    assert tiers[0].call(multiply_tensors, seed) == 1


def multiply_a_window(shape):
    """Its length is the lesser of two, whose bounds no sum of terms shows."""
    tiles.LEAST_WORK, tiles.shape_for = 0, lambda *_: shape
    tiles.STAGE_PRODUCTS["cpu"] = True
    x = eighths(0, 32, 32)
    a, depth = Tensor(x.astype(np.float16)).realize(), Variable("n", 1, 500).bind(20).minimum(32)
    found = a[:, :depth].matmul(a[:depth], dtype="float").numpy()
    return np.array_equal(found, x[:, :20] @ x[:20])


@pytest.mark.parametrize("shape", [SHAPES[-1], None], ids=["product", "own tiles"])
def test_a_size_may_be_any_expression(tiers, shape):
    assert tiers[0].call(multiply_a_window, shape)


def half(*shape):
    return Tensor.empty(*shape, dtype=dtypes.half)


@pytest.mark.parametrize("arch", ["sm_90,32,132", "gfx942,64,304"])
def test_plain_matrices_take_the_op_where_it_has_a_schedule(arch):
    assert lines_of(text_of((half(2048, 1024) @ half(3001, 1024).T).gelu(), arch), "product")


@pytest.mark.parametrize(
    "make, arch",
    [
        (lambda: half(2048, 1024) @ half(1024, 2048), "sm_89,32,128"),
        (lambda: half(2048, 1024) @ half(1024, 2048), "gfx942,64,304"),
        (lambda: half(2048, 1024).relu() @ half(1024, 2048), "sm_90,32,132"),
        (lambda: half(2048, 1001) @ half(1001, 2048), "sm_90,32,132"),
        (lambda: half(2048, 1032)[:, 1:1025] @ half(1024, 2048), "sm_90,32,132"),
        (lambda: half(2048, 1000).pad((0, 24)) @ half(1024, 2048), "sm_90,32,132"),
        (lambda: half(64, 8192) @ half(8192, 64), "sm_90,32,132"),
    ],
    ids=[
        "another card",
        "across k",
        "work before",
        "odd stride",
        "odd start",
        "padded",
        "few results",
    ],
)
def test_other_products_stage_their_own_tiles(make, arch):
    assert lines_of(text_of(make(), arch), "wmma")

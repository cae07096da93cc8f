"""When the shim has TMA bring a matmul's operands, and that it is right then."""

import random

import numpy as np
import pytest
from forcing import forcing, run
from kernels import GFX942, HOPPER, SM80, lines_of, text_of
from products import eighths
from tinygrad import Tensor, Variable, dtypes

from uopd.backend.ir.warpgroups import STAGED_BYTES


def staging(devices, *force):
    """A device that takes stages, whether it has a schedule for them or emulates them."""
    figures = {"staging_bytes": STAGED_BYTES, "workgroups": 2}
    return forcing(devices["cpu:gpu", "interpret"], *force, without="splitting", **figures)


@pytest.mark.parametrize("seed", range(4))
def test_tensors_batched_transposed_fused_and_symbolic(devices, seed):
    with staging(devices, seed, "tma"):
        multiply_tensors(random.Random(seed), (dtypes.half, dtypes.bfloat16)[seed % 2])


def multiply_tensors(choose, dtype):
    def tensor(*shape):
        values = eighths(choose.getrandbits(32), *shape)
        return Tensor(values.astype(np.float32)).cast(dtype).realize(), values

    def check(make, expected):
        (found,), schedules = run(make())
        assert "tma" in schedules
        np.testing.assert_array_equal(found, expected)

    def dot(a, b):
        return a.float() @ b.float()

    m, n, k = choose.randint(16, 140), choose.randint(2, 18) * 8, choose.randint(2, 9) * 8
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

    out = Tensor.zeros(m, n).contiguous().realize()
    rows, depth = choose.randint(1, m), choose.randint(1, k)
    height, width = Variable("m", 1, m).bind(rows), Variable("k", 1, k).bind(depth)
    out[:height].assign(dot(a[0, :height, :width], b[0, :width]))
    check(lambda: out, np.pad(x[0, :rows, :depth] @ y[0, :depth], [(0, m - rows), (0, 0)]))


@pytest.mark.parametrize("schedule", ["tma", "nv"])
def test_a_size_may_be_any_expression(devices, schedule):
    """This length is the lesser of two, whose bounds no sum of terms shows."""
    x, depth = eighths(0, 32, 32), Variable("n", 1, 500).bind(20).minimum(32)
    with staging(devices, schedule):
        a = Tensor(x.astype(np.float16)).realize()
        (found,), schedules = run(a[:, :depth].matmul(a[:depth], dtype="float"))
    assert schedules == [schedule]
    np.testing.assert_array_equal(found, x[:, :20] @ x[:20])


def half(*shape):
    return Tensor.empty(*shape, dtype=dtypes.half)


def test_plain_matrices_are_staged_on_hopper():
    assert lines_of(text_of((half(2048, 1024) @ half(3001, 1024).T).gelu(), HOPPER), "stage")


@pytest.mark.parametrize(
    "make, arch",
    [
        (lambda: half(2048, 1024) @ half(1024, 2048), SM80),
        (lambda: half(2048, 1024) @ half(1024, 2048), GFX942),
        (lambda: half(2048, 1024).relu() @ half(1024, 2048), HOPPER),
        (lambda: half(2048, 1001) @ half(1001, 2048), HOPPER),
        (lambda: half(2048, 1032)[:, 1:1025] @ half(1024, 2048), HOPPER),
        (lambda: half(2048, 1000).pad((0, 24)) @ half(1024, 2048), HOPPER),
        (lambda: half(256, 8192) @ half(8192, 256), HOPPER),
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
def test_other_matmuls_stage_their_own_tiles(make, arch):
    assert lines_of(text_of(make(), arch), "wmma")

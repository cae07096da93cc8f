"""Reductions of the same large rows in one kernel, and whole norms, on the CPU posing as a GPU."""

import numpy as np
import pytest
from forcing import forcing
from kernels import lines_of
from tinygrad import Context, Tensor, TinyJit, Variable

from uopd.backend.tinygrad.capture import flattened


@pytest.fixture(autouse=True)
def posing(devices):
    with forcing(devices["cpu:gpu", "interpret"], without="fusion,splitting", workgroups=2):
        yield


def replay(function, reference, shape, dtype=np.float32, tolerance=1e-4):
    """Checks a jitted function on new data each time, and returns its programs."""
    jit = TinyJit(lambda x: function(x).contiguous().realize())
    for seed in range(4):
        x = np.random.default_rng(seed).normal(seed, 2, shape).astype(dtype)
        expected = reference(x.astype(np.float64))
        np.testing.assert_allclose(jit(Tensor(x)).numpy(), expected, tolerance, tolerance)
    return [call.src[0].src[2].arg for call in flattened(jit.captured.linear)]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [5, 40, 77, 256, 1700, 2048])
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-6), (np.float16, 2e-3)])
def test_a_softmax_is_one_kernel(length, dtype, tolerance):
    programs = replay(Tensor.softmax, softmax, (9, 14, length), dtype, tolerance)
    assert len(programs) == 1


def layernorm(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def test_a_norm_loads_each_element_once():
    (program,) = replay(Tensor.layernorm, layernorm, (64, 512))
    assert len(lines_of(program, "load")) == len(lines_of(program, "store")) == 4


def test_a_row_too_long_to_hold_gets_its_mean_and_its_variance_at_once_from_one_wave():
    both, _ = replay(Tensor.layernorm, layernorm, (32, 25_000))
    assert len(lines_of(both, "shuffle")) == 2 * 5


@pytest.mark.parametrize("shape", [(70, 21), (8, 1601)])
def test_a_nan_or_a_masked_row_stays_within_its_row(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[3, 0], x[4, -1], x[5], x[6, 1:], x[-1, 7] = np.nan, np.nan, -np.inf, -np.inf, np.inf
    jit = TinyJit(lambda x: x.softmax().contiguous().realize())
    found = [jit(Tensor(x)).numpy() for _ in range(3)]
    assert len(list(flattened(jit.captured.linear))) == 1
    np.testing.assert_allclose(found[-1], found[0], rtol=1e-5)


def test_rows_may_have_a_symbolic_length():
    @TinyJit
    def log_sum(x, length):
        largest = x[:, :length].max(1, keepdim=True).realize()
        return largest, (x[:, :length] - largest).exp().sum(1).realize()

    x = np.random.default_rng(0).normal(size=(128, 70)).astype(np.float32)
    for length in (70, 5, 33, 1):
        poisoned = Tensor(np.where(np.arange(70) < length, x, np.nan).astype(np.float32))
        largest, total = log_sum(poisoned, Variable("n", 1, 70).bind(length))
        np.testing.assert_equal(largest.numpy(), x[:, :length].max(1, keepdims=True))
        np.testing.assert_allclose(total.numpy(), 1 / softmax(x[:, :length]).max(1), 1e-5)
    assert len(list(flattened(log_sum.captured.linear))) == 1


@pytest.mark.parametrize(("shape", "kernels"), [((2, 4096), 1), ((2, 25_000), 3)])
def test_a_few_long_rows_take_a_block_each_or_else_stay_apart(shape, kernels):
    with Context(UOPD_FORCE=""):
        assert len(replay(Tensor.softmax, softmax, shape)) == kernels


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: (x - x.max(1, keepdim=True).contiguous().flip(0)).sum(1), (128, 64)),
        (lambda x: (x - x.max(1).contiguous()).sum(1), (64, 64)),
        (lambda x: (x - x.max(0).contiguous()).sum(0), (64, 128)),
        (lambda x: x - x.max(1).contiguous(), (64, 64)),
        (lambda x: x[:, :32] - x.max(1, keepdim=True).contiguous(), (64, 64)),
    ],
    ids=["another row's result", "every row's result", "columns", "a norm across", "half a norm"],
)
@pytest.mark.clang
def test_other_reductions_stay_apart(function, shape):
    def reference(x):
        return function(Tensor(x, device="CPU")).numpy()

    assert len(replay(function, reference, shape)) == 2

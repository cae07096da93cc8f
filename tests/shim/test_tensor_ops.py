"""Tensor operations agree with NumPy on every device and tier."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows
from tinygrad import Tensor, dtypes
from tinygrad.dtype import truncate
from tinygrad.helpers import Context


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def same(function, *shapes):
    return function, function, shapes


# name: (in tinygrad, in NumPy, the inputs' shapes)
OPS = {
    "arithmetic": same(lambda a, b: (a - b) * a / (b * b + 1), (7, 12), (12,)),
    "exp and log": (
        lambda a: (a.exp() + 1).log(),
        lambda a: np.log(np.exp(a) + 1),
        [(40,)],
    ),
    "sin and sqrt": (lambda a: a.abs().sqrt().sin(), lambda a: np.sin(np.sqrt(abs(a))), [(9,)]),
    "floor": (lambda a: (a * 5).floor(), lambda a: np.floor(a * 5), [(33,)]),
    "where": (lambda a, b: (a < b).where(a, -b), lambda a, b: np.where(a < b, a, -b), [(50,)] * 2),
    "sum of all": same(lambda a: (a * a).sum(), (70001,)),
    "sums of rows": same(lambda a: a.sum(1), (12, 768)),
    "maxima of columns": same(lambda a: a.max(0), (130, 24)),
    "product": same(lambda a: a.prod(1), (5, 6)),
    "argmax": same(lambda a: a.argmax(1), (3, 1024)),
    "cumsum": same(lambda a: a.cumsum(0), (300,)),
    "softmax": (Tensor.softmax, softmax, [(6, 64)]),
    "layer norm": (
        Tensor.layernorm,
        lambda a: (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5),
        [(4, 128)],
    ),
    "matrix by vector": same(lambda a, b: a @ b, (48, 512), (512,)),
    "vector by matrix": same(lambda a, b: a @ b, (64,), (64, 48)),
    "batched product": same(lambda a, b: a @ b, (3, 17, 20), (3, 20, 9)),
    "convolution": (
        lambda x, w: x.conv2d(w, padding=1, stride=2),
        lambda x, w: np.einsum(
            "nchwij,ocij->nohw",
            windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2],
            w,
        ),
        [(2, 3, 9, 9), (4, 3, 3, 3)],
    ),
    "pooling": (Tensor.max_pool2d, lambda x: x.reshape(2, 4, 2, 3, 2).max((2, 4)), [(2, 8, 6)]),
    "attention": (
        Tensor.scaled_dot_product_attention,
        lambda q, k, v: softmax(q @ k.swapaxes(-1, -2) / 4) @ v,
        [(2, 8, 16)] * 3,
    ),
    "strides": same(lambda a: a.T[::-2, 1:5] + 1, (6, 7)),
    "pad": (lambda a: a.pad(((1, 2), (4, 4))), lambda a: np.pad(a, ((1, 2), (4, 4))), [(3, 8)]),
    "cat": (Tensor.cat, lambda *parts: np.concatenate(parts), [(3, 4), (5, 4)]),
    "gather": same(lambda table, keys: table[keys.argmax(1)], (10, 8), (6, 10)),
    "sort": (lambda a: a.sort()[0], np.sort, [(8,)]),
    "triu": (Tensor.triu, np.triu, [(6, 6)]),
}


@pytest.mark.parametrize("name", OPS)
def test_op_agrees_with_numpy(device, name):
    ours, reference, shapes = OPS[name]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    expected = reference(*(array.astype(np.float64) for array in arrays))
    np.testing.assert_allclose(ours(*map(Tensor, arrays)).numpy(), expected, rtol=1e-4, atol=3e-5)


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_wrap_and_shift_as_in_numpy(device, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(1)
    a, b = random.integers(limits.min, limits.max, (2, 32), dtype, endpoint=True)
    counts = random.integers(0, limits.bits, 32, dtype)

    def compute(a, b, counts):
        return [a * b + a, (a & b) ^ (a | counts), a // (b | 1), a << counts, a >> counts]

    ours = Tensor.stack(*compute(Tensor(a), Tensor(b), Tensor(counts))).numpy()
    np.testing.assert_array_equal(ours, np.stack(compute(a, b, counts)), strict=True)


@pytest.mark.parametrize("dtype", dtypes.floats, ids=lambda dtype: dtype.name)
def test_floats_round_to_nearest_at_each_step(device, dtype):
    rounded = np.vectorize(lambda value: truncate[dtype](float(value)))
    a, b = np.random.default_rng(2).uniform(-8, 8, (2, 64)).astype(np.float32)
    product = Tensor(a).cast(dtype).realize() * Tensor(b).cast(dtype).realize()
    expected = rounded(rounded(a) * rounded(b))
    np.testing.assert_array_equal(product.realize().double().numpy(), expected)


def test_64_bit_integers_may_be_emulated(device):
    values = np.array([1, -2, 3 << 40, 4], np.int64)
    with Context(EMULATED_DTYPES="long"):
        np.testing.assert_array_equal((Tensor(values) + Tensor(values * 2)).numpy(), values * 3)


def test_a_half_precision_product_agrees_with_numpy(device):
    a, b = np.random.default_rng(3).standard_normal((2, 64, 64)).astype(np.float16)
    ours = Tensor(a).matmul(Tensor(b), dtype="float").numpy()
    np.testing.assert_allclose(ours, a.astype(float) @ b.astype(float), atol=2e-2)


@pytest.mark.clang
def test_random_numbers_are_those_of_tinygrads_cpu(device):
    def drawn(device):
        Tensor.manual_seed(5)
        return Tensor.rand(100, device=device).numpy()

    np.testing.assert_array_equal(drawn(device), drawn("CPU"))


def test_empty_tensors_work(device):
    empty = Tensor(np.zeros((0, 3), np.float32))
    assert (empty + 1).numpy().shape == (0, 3)
    assert empty.sum(0).tolist() == [0, 0, 0]
    assert empty.cat(Tensor([[1.0, 2.0, 3.0]])).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(("count", "margin"), [(3, 2), (37, 3), (8192, 4)])
def test_what_an_index_chose_may_be_padded_and_summed(device, count, margin):
    table, rows = np.arange(10, 18, dtype=np.int32), np.arange(count, dtype=np.int32) % 7
    chosen = Tensor(table).realize()[Tensor(rows).realize()]
    np.testing.assert_equal(chosen.pad((margin, margin)).numpy(), np.pad(table[rows], margin))
    assert chosen.sum().item() == table[rows].sum()

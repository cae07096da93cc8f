"""The GPU's schedules for reductions, and the fusion of a capture, on the CPU posing as a GPU."""

import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, UOp
from tinygrad.helpers import Context, Target
from tinygrad.uop.ops import AxisType, graph_rewrite

from uopd.backend.analysis.divisions import symbolic_divisions
from uopd.backend.tinygrad.capture import flattened

STEPS = 16


@pytest.fixture(autouse=True)
def posing(devices):
    with Context(DEV=Target(device=devices["cpu:gpu", "interpret"])):
        yield


def calls_of(jit):
    return len(list(flattened(jit.captured.linear)))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(16))
def test_a_reduction_of_any_shape_agrees_with_numpy(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 7, 8, 24, 33, 64], 3)
    axes = tuple(random.permutation(3)[: random.integers(1, 4)].tolist())
    data = (normal(seed, *shape) * 9).astype([np.float32, np.float16, np.int32, np.int8][seed % 4])
    np.testing.assert_equal(Tensor(data).max(axes).numpy(), data.max(axes))
    total = Tensor(data).float().sum(axes).numpy()
    np.testing.assert_allclose(total, data.astype(np.float64).sum(axes), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("shape", [(72, 576), (7, 13), (1, 5000), (600, 3), (512, 64)], ids=str)
def test_a_matrix_times_a_vector_from_either_side(shape):
    matrix, right, left = (
        normal(0, *shape).astype(np.float16),
        normal(1, shape[1]),
        normal(2, shape[0]),
    )
    np.testing.assert_allclose((Tensor(matrix) @ Tensor(right)).numpy(), matrix @ right, atol=1e-3)
    np.testing.assert_allclose((Tensor(left) @ Tensor(matrix)).numpy(), left @ matrix, atol=1e-3)


def test_what_lies_past_a_symbolic_length_does_not_count():
    data = normal(0, 3, 70)
    for length in (1, 31, 33, 70):
        poisoned = np.where(np.arange(70) < length, data, np.nan).astype(np.float32)
        part = Tensor(poisoned).realize()[:, : UOp.variable("n", 1, 70).bind(length)]
        np.testing.assert_allclose(part.sum(1).numpy(), data[:, :length].sum(1), atol=1e-4)


@pytest.mark.parametrize("least", [0, 1])
def test_nothing_is_read_before_the_start_of_a_reversed_symbolic_slice(least):
    data = normal(0, 130, 8)
    part = Tensor(data).realize()[: UOp.variable("n", least, 130).bind(41)]
    expected = (data[:41][::-1] * data[:41]).sum(0)
    np.testing.assert_allclose((part.flip(0) * part).sum(0).numpy(), expected, atol=1e-4)


def test_a_division_by_a_symbolic_size_is_undone_only_when_it_is_exact():
    position = UOp.variable("position", 0, 99)
    size = position + 1
    row, column = UOp.range(4, 0), UOp.range(size, 1, AxisType.LOOP)
    flat = (position * 8 + 8) * row + column
    assert graph_rewrite(flat % size, symbolic_divisions) is column
    assert graph_rewrite(flat // size, symbolic_divisions).simplify() is (row * 8).simplify()
    assert graph_rewrite((flat + 1) % size, symbolic_divisions) is (flat + 1) % size


def test_norms_and_softmaxes_are_computed_inside_the_products_that_use_them():
    weights, layers = normal(0, 64, 64) / 4, 4
    held = Tensor(weights).realize()

    @TinyJit
    def model(x):
        for _ in range(layers):
            x = (held @ (x / x.square().mean().sqrt())).contiguous()
            x = (x.softmax() @ held).contiguous()
        return x.realize()

    for x in normal(1, 4, 64):
        result = model(Tensor(x)).numpy()
        for _ in range(layers):
            x = np.exp(weights @ (x / np.sqrt(np.square(x).mean())))
            x = x / x.sum() @ weights
        np.testing.assert_allclose(result, x, atol=1e-4)
    assert calls_of(model) <= 3 * layers  # of six


def test_even_a_few_calls_are_fused():
    jit = TinyJit(lambda x: (x - x.mean()).realize())
    for x in normal(0, 3, 64):
        np.testing.assert_allclose(jit(Tensor(x)).numpy(), x - x.mean(), atol=1e-6)
    assert calls_of(jit) == 1


def test_a_fused_result_is_rounded_as_if_it_had_been_stored():
    @TinyJit
    def count_in_half_precision(x):
        for _ in range(STEPS):
            x = (x.float() + 1).half().contiguous()
        return x.realize()

    for _ in range(3):
        assert count_in_half_precision(Tensor([2040.0], dtype="half")).numpy() == 2048
    assert calls_of(count_in_half_precision) < STEPS


def test_a_sum_may_choose_the_terms_of_a_shorter_one():
    weights, table = np.arange(24, dtype=np.int32), np.arange(8, dtype=np.int32) ** 2
    held_weights, held_table = Tensor(weights).realize(), Tensor(table).realize()

    @TinyJit
    def walk(x):
        for _ in range(STEPS):
            chosen = (((held_weights ^ x).sum() >> 2) + Tensor.arange(3)) & 7
            x = held_table[chosen].sum().contiguous()
        return x.realize()

    for x in range(3):
        result = walk(Tensor([x])).item()
        for _ in range(STEPS):
            x = table[(((weights ^ x).sum() >> 2) + np.arange(3)) & 7].sum()
        assert result == x


def test_steps_may_each_look_up_a_row_of_one_input_in_a_row_of_another():
    keys = np.random.default_rng(0).integers(0, 8, (STEPS, 8), np.int32)
    tables = normal(0, STEPS, 8)
    held_keys = Tensor(keys).realize()

    @TinyJit
    def total(tables):
        result = tables[0]
        for step in range(STEPS):
            result = (result + tables[step][held_keys[step] & 7]).contiguous()
        return result.realize()

    expected = tables[0] + np.take_along_axis(tables, keys, 1).sum(0)
    for _ in range(3):
        np.testing.assert_allclose(total(Tensor(tables)).numpy(), expected, atol=1e-5)


def random_step(choice, a, b, state, matrix):
    """One of several steps that mean the same on Tensors and on arrays."""
    return [
        lambda: a * 0.5 + b,
        lambda: a[::-1] - b * 0.25,
        lambda: a - a.max(),
        lambda: matrix @ a,
        lambda: b * 0.1 + a.sum() * 0.01,
        lambda: a * 0.5 + state,
    ][choice]()


@pytest.mark.parametrize("seed", range(8))
def test_a_random_capture_that_assigns_to_its_state_agrees_with_numpy(seed):
    steps = np.random.default_rng(seed).integers(0, (6, 3, 3, 5), (2 * STEPS, 4))
    matrix, state = normal(seed, 16, 16) / 8, normal(seed + 1, 16)
    held_matrix, held_state = Tensor(matrix).realize(), Tensor(state.copy()).realize()

    @TinyJit
    def captured(x):
        values = [x] * 3
        for choice, a, b, assigns in steps:
            value = random_step(choice, values[~a], values[~b], held_state, held_matrix)
            values.append(value.contiguous().realize())
            if assigns == 0:
                held_state.assign(values[-2] * 0.5).realize()
        return values[-1]

    for x in normal(seed + 2, 4, 16):
        values = [x] * 3
        for choice, a, b, assigns in steps:
            values.append(random_step(choice, values[~a], values[~b], state, matrix))
            state = values[-2] * 0.5 if assigns == 0 else state
        np.testing.assert_allclose(captured(Tensor(x)).numpy(), values[-1], rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(held_state.numpy(), state, rtol=1e-3, atol=1e-3)
    assert calls_of(captured) < len(steps) + np.count_nonzero(steps[:, 3] == 0)

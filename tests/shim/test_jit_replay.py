"""TinyJit captures, replayed from stored batches."""

import pickle
import random

import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, UOp, nn
from tinygrad.engine import jit as tiny_jit
from tinygrad.engine.realize import graph_cache
from tinygrad.helpers import Context
from tinygrad.uop.ops import Ops

from uopd.backend.tinygrad.capture import Input, describe


def graphs_of(jit):
    return [
        graph_cache[call.src[0]] for call in jit.captured.linear.src if call.src[0] in graph_cache
    ]


def doubling(steps):
    @TinyJit
    def function(x):
        for _ in range(steps):
            x = (x * 2 % 1000).contiguous().realize()
        return x

    return function


@Context(NOOPT=1)  # or the steps would be fused into one kernel
def assert_doubles(jit, steps, starts=range(1, 5)):
    for start in starts:
        assert jit(Tensor([start])).item() == start * 2**steps % 1000


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("unfused", [0, 1])
def test_a_view_of_an_input_in_another_dtype_follows_it(device, start, unfused):
    @TinyJit
    def function(x):
        return ((x[start:].bitcast("int32").contiguous() + 1).contiguous() - 3).realize()

    for shift in range(4):
        x = np.arange(shift, shift + 8, dtype=np.float32)
        with Context(NOOPT=unfused):
            found = function(Tensor(x).realize())
        assert found.tolist() == (x[start:].view(np.int32) - 2).tolist()


def test_a_jitted_model_follows_new_inputs(device):
    random = np.random.default_rng(0)
    first, second = random.standard_normal((2, 64, 64), np.float32)
    weights = Tensor(first).realize(), Tensor(second).realize()
    model = TinyJit(lambda x: ((x @ weights[0]).relu() @ weights[1]).realize())
    for x in random.standard_normal((5, 2, 64), np.float32):
        expected = np.maximum(x @ first, 0) @ second
        np.testing.assert_allclose(model(Tensor(x)).numpy(), expected, atol=1e-3)


def test_training_agrees_with_gradients_worked_by_hand(device):
    random = np.random.default_rng(1)
    x, y = random.standard_normal((16, 8), np.float32), random.standard_normal((16, 2), np.float32)
    first = random.standard_normal((8, 12), np.float32) / 3
    second = random.standard_normal((12, 2), np.float32) / 3
    weights = [Tensor(first.copy()).realize(), Tensor(second.copy()).realize()]
    optimizer = nn.optim.SGD(weights, lr=0.1)

    @TinyJit
    def step(x, y):
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss = ((x @ weights[0]).relu() @ weights[1] - y).square().mean().backward()
            return loss.realize(*optimizer.schedule_step())

    losses = []
    for _ in range(10):
        hidden = np.maximum(x @ first, 0)
        error = hidden @ second - y
        losses.append(step(Tensor(x), Tensor(y)).item())
        assert losses[-1] == pytest.approx(np.mean(error**2), rel=1e-4)
        first -= 0.1 * x.T @ (error @ second.T * (hidden > 0)) * 2 / error.size
        second -= 0.1 * hidden.T @ error * 2 / error.size
    assert losses[-1] < 0.7 * losses[0]
    np.testing.assert_allclose(weights[0].numpy(), first, atol=1e-5)


def test_a_symbolic_sum_gives_each_length_its_own(device):
    values = Tensor([1, 10, 100, 1000, 10000]).realize()
    total = TinyJit(lambda x: (x + x).contiguous().sum().realize())
    lengths = (UOp.variable("length", 1, 5).bind(n) for n in range(1, 6))
    assert [total(values[:length]).item() for length in lengths] == [2, 22, 222, 2222, 22222]


@pytest.mark.parametrize(
    "each_daemon", [("cpu", "interpret"), ("cpu:gpu", "compile")], indirect=True, ids="-".join
)
def test_a_thousand_dependent_additions_need_no_launch_each(device, each_daemon):
    @TinyJit
    def count(x):
        for _ in range(1000):
            x = (x + 1).contiguous()
        return x.realize()

    assert [count(Tensor([start])).item() for start in (0, 1)] == [1000, 1001]
    before = each_daemon.status()["launches"]
    assert count(Tensor([5])).item() == 1005
    assert each_daemon.status()["launches"] - before < 10


def test_a_capture_is_one_batch(device):
    assert_doubles(jit := doubling(40), 40)
    (graph,) = graphs_of(jit)
    assert len(graph.steps) == 1


def test_intermediates_may_cross_batches(device):
    with Context(JIT_BATCH_SIZE=4):
        assert_doubles(jit := doubling(12), 12)
    assert len(graphs_of(jit)) == 2


def test_a_description_has_the_whole_capture(device):
    with Context(JIT_BATCH_SIZE=4):
        assert_doubles(jit := doubling(5), 5)
    given = Tensor([1]).realize()
    description = describe(jit.captured.linear, [given.uop.base])
    assert len(description.calls) == 5 and len(description.scratch) == 1
    assert description.calls[0].extents[1].owner == Input(0)


def test_a_pickled_jit_replays(device):
    assert_doubles(jit := doubling(6), 6)
    pickled = pickle.dumps(jit)
    del jit
    assert_doubles(pickle.loads(pickled), 6, [7, 8])


def test_a_jit_replays_after_its_intermediates_are_freed(device):
    assert_doubles(jit := doubling(6), 6)
    jit.captured.free_intermediates()
    assert_doubles(jit, 6, [9])


def test_host_data_inside_a_capture_is_copied_on_each_replay(device):
    @TinyJit
    def function(x):
        x = ((x + 1).contiguous() * 2).contiguous().realize()
        return ((x + Tensor([10, 20])).contiguous() * 3).realize()

    for n in range(4):
        assert function(Tensor([n, n])).tolist() == [(2 * n + 12) * 3, (2 * n + 22) * 3]


def test_a_list_is_uploaded_once_unless_it_is_written(devices):
    device = devices["cpu", "interpret"]

    def looking_up(x):
        return (Tensor([5, 6, 7], device=device)[x] * 2).contiguous().realize().max().realize()

    def counting(x):
        count = Tensor([1, 2], device=device).realize()
        return count.assign(count + x).realize().sum().realize()

    looks_up, counts = TinyJit(looking_up), TinyJit(counting)
    for n in 0, 1, 2, 1, 0:
        x = Tensor([n, 0], device=device).realize()
        assert (looks_up(x).item(), counts(x).item()) == (10 + 2 * n, 3 + n)
    assert not any(uop.op is Ops.COPY for uop in looks_up.captured.linear.toposort())


def test_inputs_are_described_as_tinygrad_describes_them():
    def described(describe_inputs, args, kwargs):
        try:
            return describe_inputs(args, kwargs)
        except (tiny_jit.JitError, RuntimeError) as error:
            return type(error)

    def made(*shape, dtype="float", device=None):
        return Tensor(np.ones(shape), dtype=dtype, device=device).contiguous().realize()

    count, only = UOp.variable("count", 1, 6), UOp.variable("only", 6, 6).bind(6)
    line, square = made(6), made(2, 3)
    values = [line, made(6), made(6, dtype="int"), made(6, device="UOPD:1"), made(), square]
    values += [made(3, 2), square.T, line.reshape(2, 3), line[1:], line[: count.bind(2)]]
    values += [made(6).reshape(only, 1), made(6, 1), made(6).shard(("UOPD", "UOPD:1"), 0).realize()]
    values += [Tensor(1.0), count.bind(2), count.bind(3), [made(6)], {"x": line}, 7, None]
    choose = random.Random(0).choices
    with Context(DEV="UOPD"):
        for _ in range(500):
            given = tuple(choose(values, k=2)), dict(zip("ba", choose(values, k=2), strict=True))
            given = given if choose([0, 1])[0] else (given[0], {})
            ours = described(tiny_jit._prepare_jit_inputs, *given)
            assert ours == described(tiny_jit._prepare_jit_inputs.__wrapped__, *given), given

"""Each way in which work could escape freezing, and random functions of all of them."""

from __future__ import annotations

import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
from batches import onnx_model
from tinygrad import Context, Tensor, TinyJit, nn
from tinygrad.nn.onnx import OnnxRunner

import uopd
from uopd import UopdError

pytestmark = pytest.mark.usefixtures("on_cpu")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def captured(function, calls=3):
    inner = TinyJit(function)
    for _ in range(calls):
        inner(Tensor(X).realize())
    return inner


@pytest.mark.parametrize("calls", [0, 1, 3])
def test_an_inner_jit_gives_each_inputs_own_result(calls: int):
    inner = captured(lambda x: (x * 2).realize(), calls)
    step = uopd.freeze(lambda x: inner(x) + 1, x=X * 0)
    np.testing.assert_array_equal(step(x=X), X * 2 + 1)
    for scale in 1, 2, 3:
        np.testing.assert_array_equal(inner(Tensor(X * scale)).numpy(), X * scale * 2)


def test_work_that_runs_outside_the_capture_is_an_error():
    unpickled = pickle.loads(pickle.dumps(captured(lambda x: (x * 2).realize())))
    with pytest.raises(UopdError, match="unpickled TinyJit"):
        uopd.freeze(lambda x: unpickled(x) + 1, x=X)
    uncaptured = Context(CAPTURING=0)(lambda x: (x * 2).realize())
    with pytest.raises(UopdError, match="does not capture"):
        uopd.freeze(lambda x: uncaptured(x) + 1, x=X)


def test_state_that_is_left_unrealized_moves():
    frozen, plain = nn.BatchNorm(3), nn.BatchNorm(3)
    with Context(TRAINING=1):
        step = uopd.freeze(lambda x: frozen(x), x=X)
        for scale in 1, 2, 3:
            plain(Tensor(X * scale)).realize()
    step(x=X), step(x=X * 2), step(x=X * 3)
    np.testing.assert_allclose(frozen.running_mean.numpy(), plain.running_mean.numpy(), rtol=1e-6)
    assert frozen.num_batches_tracked.item() == 3


@pytest.mark.parametrize("realized", [False, True])
@pytest.mark.parametrize("how", ["rebinds", "replaces"])
def test_state_that_moves_to_another_tensor_is_an_error(how: str, realized: bool):
    state = [Tensor(X).realize()]

    def step(x: Tensor) -> Tensor:
        new = (state[0] + x).realize() if realized else state[0] + x
        state[0] = new if how == "rebinds" else state[0].replace(new)
        return new * 2

    with pytest.raises(UopdError, match=r"Tensor \(float \[2, 3\]\).* assign\(\)"):
        uopd.freeze(step, x=X)


@pytest.mark.parametrize("realized", [False, True])
def test_an_assignment_to_fresh_weights_shows(realized: bool):
    layer = nn.Linear(3, 2)
    step = uopd.freeze(lambda x: layer(x), x=X)
    assert step(x=X).any()
    assigned = [tensor.assign(tensor.zeros_like()) for tensor in (layer.weight, layer.bias)]
    if realized:
        Tensor.realize(*assigned)
    assert not step(x=X).any()


def test_each_store_to_a_weight_shows_however_it_was_made():
    weight = Tensor(X).realize()
    step = uopd.freeze(lambda x: x + weight, x=X)
    for times in (2, 3, 2):
        weight.replace(Tensor(weight.uop.after(weight.uop.store(Tensor(X * times).uop))))
        np.testing.assert_array_equal(step(x=X), X * (times + 1))
        weight.assign(Tensor(X))
        np.testing.assert_array_equal(step(x=X), X * 2)


def test_a_tensor_that_is_computed_from_a_weight_follows_it():
    weight = Tensor.uniform(2, 3)
    doubled = weight * 2
    step = uopd.freeze(lambda x: x + doubled, x=X)
    weight.assign(Tensor(X)).realize()
    np.testing.assert_array_equal(step(x=X), X * 3)


def test_quantised_weights_stay_quantised(tmp_path: Path):
    dequantised = Tensor(np.ones(4096, np.uint8)).float() * 0.5
    step = uopd.freeze(lambda x: (x * dequantised).sum(), x=[1.0])
    step.save(tmp_path / "m.json")
    assert step(x=[2.0]) == 4096 and (tmp_path / "m.safetensors").stat().st_size < 2 * 4096


def make_training():
    Tensor.manual_seed(0)
    layer = nn.Linear(3, 1)
    optimiser = nn.optim.SGD(nn.state.get_parameters(layer), 0.01)

    def evaluate(x: Tensor) -> Tensor:
        return (layer(x) - 1).square().mean()

    def accumulate(x: Tensor) -> None:
        evaluate(x).backward()

    @Context(TRAINING=1)
    def update() -> None:
        optimiser.step()
        optimiser.zero_grad()

    return layer, evaluate, accumulate, update


def test_an_evaluation_frozen_before_its_training_improves():
    _, evaluate, accumulate, update = make_training()
    loss = uopd.freeze(evaluate, x=X)
    before = loss(x=X)
    list(uopd.freeze(lambda x: accumulate(x) or update(), x=X).loop(20, inputs={"x": X}))
    assert loss(x=X) < before / 3


def test_a_step_may_end_by_clearing_gradients_that_were_made_before_it():
    _, evaluate, accumulate, update = make_training()
    before = evaluate(Tensor(X)).item()
    accumulate(Tensor(X))
    step = uopd.freeze(update)
    assert evaluate(Tensor(X)).item() == pytest.approx(before)
    step()
    after = evaluate(Tensor(X)).item()
    step()
    assert evaluate(Tensor(X)).item() == after < before


def test_gradients_accumulate_across_frozen_steps():
    plain, _, accumulate, update = make_training()
    for scales in [1], [2, 3], [1, 2]:
        for scale in scales:
            accumulate(Tensor(X * scale))
        update()
    frozen, _, accumulate, update = make_training()
    accumulate, update = uopd.freeze(accumulate, x=X), uopd.freeze(update)
    for scales in [1], [2, 3], [1, 2]:
        for scale in scales:
            accumulate(x=X * scale)
        update()
    np.testing.assert_allclose(frozen.weight.numpy(), plain.weight.numpy(), rtol=1e-4)


def test_inputs_that_python_reads_are_named(tmp_path: Path):
    inputs = {"x": ("f32", [8]), "start": ("i64", [1]), "end": ("i64", [1])}
    path = onnx_model(tmp_path / "m.onnx", inputs, ["y"], [("Slice", list(inputs), ["y"])])
    runner = OnnxRunner(path)
    examples = {"x": np.arange(8, dtype="f4"), "start": np.int64([0]), "end": np.int64([2])}
    with pytest.raises(UopdError, match='values of "end", "start" on the host'):
        uopd.freeze(lambda **given: runner(given), **examples)
    with pytest.warns(UserWarning, match='no call reads "end", "start"'):
        uopd.freeze(lambda **given: runner(given), **examples)  # the runner has kept their values


def test_a_value_that_comes_from_an_input_is_traced_to_it():
    kept = {}

    def step(x: Tensor, y: Tensor) -> Tensor:
        total = (y + 1).realize().sum()
        return x * (kept.get("total") or kept.setdefault("total", total.item())) + y

    with pytest.raises(UopdError, match='values of "y" on the host'):
        uopd.freeze(step, x=X, y=X)


@pytest.mark.parametrize("example", [np.float32(2), np.array(2, "f4"), np.array(2, ">f4"), 2.0])
def test_an_example_may_be_a_scalar(example):
    assert uopd.freeze(lambda x: x * 2, x=example)(x=np.float32(4)) == 8


def random_step(seed: int):
    """A step on two Tensors of state, and those Tensors. Small integers keep it exact."""
    choose = random.Random(seed).choice
    makers = (
        lambda: Tensor([1, 2, 3, 4]).realize(),
        lambda: Tensor([4, 3, 2, 1]),
        lambda: Tensor.ones(4, dtype="int32"),
        lambda: Tensor([0, 1, 0, 1]) * 3 + 1,
    )
    state = [choose(makers)() for _ in range(2)]
    inner = TinyJit(lambda x: (x * 3 % 7).realize())
    for _ in range(choose([0, 1, 3])):
        inner(Tensor([0, 0, 0, 0]).realize())
    reads = (
        lambda value, own: (value + own) % 11,
        lambda value, own: value + own.flip(0),
        lambda value, own: value * own[1] % 13,
        lambda value, own: inner((value + own).clone().realize()).clone(),
    )
    writes = (
        lambda value, own: own.assign(value),
        lambda value, own: own.assign(value).realize(),
        lambda value, own: own.realize()[1:3].assign(value[:2]),
        lambda value, own: own.realize().reshape(2, 2)[0].assign(value[2:]).realize(),
    )
    plan = [(choose(reads), choose(writes), own) for own in (state[0], choose(state), state[1])]

    def step(x: Tensor) -> dict[str, Tensor]:
        for read, write, own in plan:
            write(x := read(x, own).clone().realize(), own)
        return {"whole": x, "part": x[1:3]}

    return step, state


@pytest.mark.parametrize("seed", range(8))
def test_a_frozen_function_does_what_it_does_unfrozen(seed: int):
    inputs = np.random.default_rng(seed).integers(0, 9, (4, 4), np.int32)
    plain, plain_state = random_step(seed)
    expected = [{k: v.tolist() for k, v in plain(Tensor(x)).items()} for x in inputs]
    function, state = random_step(seed)
    with warnings.catch_warnings(action="error"):
        step = uopd.freeze(function, x=inputs[0])
    assert [{k: v.tolist() for k, v in step(x=x).items()} for x in inputs] == expected
    assert [own.tolist() for own in state] == [own.tolist() for own in plain_state]

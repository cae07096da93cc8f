"""uopd.freeze, against tinygrad itself."""

from __future__ import annotations

import gc
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from batches import command
from harness import ROOT, Daemon
from tinygrad import Context, Tensor, TinyJit, Variable, dtypes, nn

import uopd
from uopd import UopdError

Kind = tuple[str, str]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_file_runs_on_every_device(device, shared_daemons: dict[Kind, Daemon], tmp_path: Path):
    Tensor.manual_seed(0)
    first, second = nn.Linear(3, 64), nn.Linear(64, 5)

    def network(x: Tensor) -> Tensor:
        return second(first(x).relu().contiguous()).softmax()

    step = uopd.freeze(network, x=Tensor.zeros(2, 3))
    expected = network(Tensor(X)).numpy()
    np.testing.assert_allclose(step(x=X), expected, rtol=1e-5)
    step.save(tmp_path / "m.json")
    kinds = [buffer["kind"] for buffer in json.loads((tmp_path / "m.json").read_text())["buffers"]]
    assert sorted(kinds) == ["scratch", *["stored"] * 4, "zeros"]
    for kind in ("cpu", "interpret"), ("cpu:gpu", "interpret"):
        with warnings.catch_warnings(action="ignore"):
            loaded = uopd.load(tmp_path / "m.json", shared_daemons[kind].socket)
        assert bool(loaded.warning) == (
            loaded.session.device.wave_size != step.session.device.wave_size
        )
        np.testing.assert_allclose(loaded(x=X), expected, rtol=1e-5)


def test_state_is_shared_with_tinygrad_and_freezing_leaves_it_alone(on_cpu, cpu, tmp_path: Path):
    total = Tensor.zeros(2, 3).contiguous()
    step = uopd.freeze(lambda x: total.assign(total + x), x=np.ones_like(X))
    np.testing.assert_array_equal(step(x=X), X)
    np.testing.assert_array_equal(total.numpy(), X)
    total.assign(total * 2).realize()
    step.save(tmp_path / "m.json")
    np.testing.assert_array_equal(uopd.load(tmp_path / "m.json", cpu.socket)(x=X), 3 * X)


def test_weights_outlive_their_tensors(on_cpu):
    weight = Tensor(X).realize()
    step = uopd.freeze((lambda w: lambda x: x + w)(weight), x=X)
    del weight
    gc.collect()
    others = [Tensor(-X).realize() for _ in range(8)]
    np.testing.assert_array_equal(step(x=X), 2 * X)
    assert all(np.array_equal(other.numpy(), -X) for other in others)


@pytest.mark.clang
def test_outputs_may_be_views_inputs_constants_or_host_data(on_cpu, cpu: Daemon, tmp_path: Path):
    def function(x: Tensor, unused: Tensor) -> dict[str, Tensor]:
        doubled = (x * 2).realize()
        return {
            "x": x,
            "row": x[1],
            "doubled": doubled,
            "last": doubled[1],
            "transposed": doubled.T,
            "constant": Tensor(7),
            "ones": Tensor.ones(2),
            "host": x + Tensor([1.0, 2.0, 3.0]) + Tensor(X),
            "flags": x > 2,
        }

    with pytest.warns(UserWarning, match='no call reads "unused"'):
        uopd.freeze(function, x=X * 0, unused=[1]).save(tmp_path / "m.json")
    results = uopd.load(tmp_path / "m.json", cpu.socket)(x=X, unused=[1])
    for name, expected in function(Tensor(X), Tensor([1])).items():
        np.testing.assert_array_equal(results[name], expected.numpy(), err_msg=name)


def test_an_example_may_be_a_view_and_is_left_alone(on_cpu):
    example = Tensor(X).realize()
    step = uopd.freeze(lambda a, b: a.assign(a + b.T), a=example, b=example.T)
    np.testing.assert_array_equal(example.numpy(), X)
    np.testing.assert_array_equal(step(a=X, b=2 * X.T), 3 * X)


def test_bfloat16_travels_as_bits(on_cpu):
    step = uopd.freeze(lambda x: x * 2, x=Tensor([1.0]).cast(dtypes.bfloat16))
    assert step(x=np.uint16([0x3FC0])).tolist() == [0x4040]
    with pytest.raises(UopdError, match="bits of bf16"):
        step(x=[2.0])


def test_an_integer_input_is_a_symbolic_size(device):
    step = uopd.freeze(lambda x, n: x[:n].sum(), x=X.ravel(), n=Variable("length", 1, 6).bind(2))
    assert [step(x=X.ravel(), n=n) for n in range(1, 7)] == [0, 1, 3, 6, 10, 15]


def test_a_decoder_loops_as_it_steps(device):
    def make_decoder():
        cache = Tensor.zeros(32, dtype=dtypes.int32).contiguous().realize()

        def decode(token: Tensor, position) -> Tensor:
            cache[position : position + 1].assign(token).realize()
            return ((cache[: position + 1].sum() * 7 + 3) % 101).reshape(1)

        return uopd.freeze(decode, token=[0], position=Variable("position", 0, 31).bind(0))

    step, tokens = make_decoder(), [5]
    for position in range(32):
        tokens += step(token=tokens[-1:], position=position).tolist()
    assert tokens[1:] == [(sum(tokens[: i + 1]) * 7 + 3) % 101 for i in range(32)]
    inputs = {"token": [5], "position": 0}
    rounds = make_decoder().loop(32, inputs=inputs, feed={"token": "out"}, advance={"position": 1})
    assert [token.item() for token in rounds] == tokens[1:]


def test_a_training_step_lowers_its_loss_as_the_jitted_one_does(on_cpu, cpu, tmp_path: Path):
    x = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int32)

    def make_trainer():
        Tensor.manual_seed(0)
        layers = [nn.Linear(4, 8), Tensor.relu, nn.Linear(8, 2)]
        optimiser = nn.optim.Adam(nn.state.get_parameters(layers), 0.05)

        def train(x: Tensor, y: Tensor) -> Tensor:
            with Context(TRAINING=1):
                optimiser.zero_grad()
                loss = x.sequential(layers).sparse_categorical_crossentropy(y).backward()
                return loss.realize(*optimiser.schedule_step())

        return train

    jitted = TinyJit(make_trainer())
    expected = [jitted(Tensor(x), Tensor(y)).item() for _ in range(20)]
    step = uopd.freeze(make_trainer(), x=x, y=y)
    losses = [step(x=x, y=y) for _ in range(10)]
    step.save(tmp_path / "m.json")
    losses += uopd.load(tmp_path / "m.json", cpu.socket).loop(10, inputs={"x": x, "y": y})
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < expected[0] / 3


def test_random_numbers_differ_between_calls(on_cpu):
    step = uopd.freeze(lambda: Tensor.rand(4))
    assert not np.array_equal(step(), step())


def test_a_function_may_return_nothing(on_cpu):
    count = Tensor([0]).realize()

    def tick() -> None:
        count.assign(count + 1).realize()

    step = uopd.freeze(TinyJit(tick))
    assert [step(), *step.loop(3)] == [{}] * 4
    assert count.item() == 4


N = Variable("n", 1, 2).bind(1)


@pytest.mark.parametrize(
    ("function", "examples", "message"),
    [
        (lambda x: (x, x), {"x": X}, "returned a tuple"),
        (lambda x: {"y": 1}, {"x": X}, 'output "y": expected a Tensor, found int'),
        (lambda x, n: x, {"x": X, "n": 3}, 'input "n": an integer needs its range'),
        (lambda x, n: x[:n], {"x": X, "n": N}, 'output "out" has a symbolic shape'),
        (lambda x: x[:N].sum(), {"x": X}, 'the Variable "n", which is not among its inputs'),
        (lambda x: x.to("PYTHON") + 1, {"x": X}, "all on one uopd daemon"),
        (lambda x: x + x.sum().item(), {"x": X}, "reads a Tensor's value"),
        (lambda: None, {}, "computes nothing"),
    ],
)
def test_what_cannot_be_frozen_says_why(on_cpu, function, examples, message: str):
    with pytest.raises(UopdError, match=message):
        uopd.freeze(function, **examples)


def test_a_saved_resnet_gives_tinygrads_answer_without_python(daemon: Daemon, tmp_path: Path):
    hub = pytest.importorskip("huggingface_hub", reason="the weights are downloaded with it")
    try:
        weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    rows, columns = np.mgrid[:224, :224]
    image = np.float32([[np.sin(rows / 9), np.cos(columns / 5), np.sin((rows + columns) / 7)]])
    np.save(tmp_path / "image.npy", image)
    image.tofile(tmp_path / "image.raw")
    script = """
        import os, sys, numpy, uopd
        sys.path.append(sys.argv[1])
        os.chdir(sys.argv[2])
        from resnet import Tensor, load_model
        model, image = load_model(sys.argv[3]), Tensor(numpy.load("image.npy"))
        if os.environ["DEV"] == "UOPD":
            uopd.freeze(model, image=image * 0).save("m.json")
        else:
            numpy.save("expected.npy", model(image).numpy())
    """
    for device in "UOPD", "CPU":
        daemon.run(
            script, str(ROOT / "scripts/examples"), str(tmp_path), weights, env={"DEV": device}
        )
    expected, model = np.load(tmp_path / "expected.npy"), tmp_path / "m.json"
    done = command(daemon, "submit", model, "--in", f"image={tmp_path}/image.npy", "--json")
    np.testing.assert_allclose(json.loads(done.stdout)["outputs"]["out"], expected, atol=1e-3)
    words = command(daemon, model, tmp_path / "image.raw", program="run_model").stdout.split()
    assert words[3] == b"%d," % expected.argmax()
    assert float(words[4]) == pytest.approx(expected.max(), abs=1e-3)

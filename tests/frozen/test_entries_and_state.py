"""Models of several entries, and state that has names."""

import json

import numpy as np
import pytest
from frozen import models
from frozen.batches import command, onnx_model
from tinygrad import Context, Tensor, nn

import uopd

pytestmark = pytest.mark.usefixtures("on_cpu")


class Net:
    def __init__(self):
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.tied = nn.Linear(3, 3, bias=False)
        self.tied.weight = self.last.weight
        self.unused = Tensor.ones(2)

    def __call__(self, x):
        return (self.tied(self.last(self.first(x).dropout(0.3).relu())) - x).square().mean()


def trainer(net):
    optimizer = nn.optim.Adam([net.first.weight, net.first.bias, net.last.weight], 0.01)

    @Context(TRAINING=1)
    def train(x):
        optimizer.zero_grad()
        return net(x).backward().realize(*optimizer.schedule_step())

    x = Tensor.ones(4, 3)
    steps = {"train": uopd.freeze(train, x=x), "evaluate": uopd.freeze(lambda x: net(x), x=x)}
    return uopd.bundle(**steps).name(nn.state.get_state_dict(net))


def test_training_resumes_from_a_file_with_the_same_losses_and_tinygrad_reads_it(cpu, tmp_path):
    Tensor.manual_seed(1)
    net, path = Net(), tmp_path / "net.json"
    data = np.random.default_rng(0).normal(size=(12, 4, 3)).astype(np.float32)
    model = trainer(net)
    before = model["evaluate"](x=data[0])
    for x in data[:6]:
        model["train"](x=x)
    assert model["evaluate"](x=data[0]) != before
    np.testing.assert_array_equal(model.state["first.weight"], net.first.weight.numpy())
    model.save(path)
    losses = [model["train"](x=x) for x in data[6:]]

    loaded = uopd.load(path, cpu.socket)
    assert loaded.entries == ("train", "evaluate")
    for _ in range(2):
        assert [loaded["train"](x=x) for x in data[6:]] == losses
        loaded.reset()
    loaded.seed(3)
    reseeded = [loaded["train"](x=x) for x in data[6:]]
    assert reseeded != losses
    with pytest.raises(uopd.UopdError, match='"train" and "evaluate" both fit'):
        loaded(x=data[0])

    np.save(tmp_path / "x.npy", data[6:])
    flags = f"--each=x={tmp_path}/x.npy", f"--out=out={tmp_path}/y.npy", "--entry=train"
    command(cpu, "submit", path, *flags, "--seed=3")
    assert np.load(tmp_path / "y.npy").tolist() == reseeded
    command(cpu, "submit", path, *flags, f"--save={tmp_path}/later.json")
    fresh = Net()
    nn.state.load_state_dict(
        fresh, nn.state.safe_load(tmp_path / "later.safetensors"), verbose=False
    )
    for name, tensor in nn.state.get_state_dict(fresh).items():
        np.testing.assert_array_equal(tensor.numpy(), model.state[name])


def test_state_is_written_by_name_and_a_reset_undoes_that(cpu, tmp_path):
    model = uopd.load(models.running_sum(tmp_path / "m.json", 2), cpu.socket)
    assert list(model.state) == ["factor", "total"]
    model.state["factor"] = [5]
    assert model(x=[[1, 2, 3, 4]]).tolist() == [[5, 10, 15, 20]]
    with pytest.raises(uopd.UopdError, match=r'array "total": expected int32 \[4\]'):
        model.state["total"] = [1]
    model.reset()
    assert {name: each.tolist() for name, each in model.state.items()} == {
        "factor": [2],
        "total": [0, 0, 0, 0],
    }


def test_a_call_goes_to_the_entry_that_fits_or_is_padded_to_the_next(cpu, tmp_path):
    x = np.arange(20, dtype=np.int32).reshape(5, 4)
    exact = uopd.load(models.rows(tmp_path / "m.json", 2), cpu.socket)
    assert np.array_equal(exact(x=x[:2]), 2 * x[:2])
    with pytest.raises(uopd.UopdError, match=r"i32 \[1, 4\] or i32 \[2, 4\] or i32 \[8, 4\]"):
        exact(x=x)
    with pytest.raises(uopd.UopdError, match='no entry "rows5"; the model has "rows1"'):
        exact["rows5"]
    padded = uopd.load(models.rows(tmp_path / "m.json", 2, pad=True), cpu.socket)
    assert np.array_equal(padded(x=x), 2 * x)
    assert np.array_equal(list(padded.loop(2, inputs={"x": x}, feed={"x": "out"}))[1], 4 * x)
    with pytest.raises(uopd.UopdError, match="at most"):
        padded(x=np.zeros((9, 4), np.int32))


def test_an_onnx_file_becomes_entries_with_one_copy_of_the_weights(cpu, tmp_path):
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    nodes = [("MatMul", ["x", "w"], ["h"]), ("Relu", ["h"], ["y"])]
    inputs, path = {"x": ("f32", ["batch", "length", 64])}, tmp_path / "m.json"
    source = str(onnx_model(tmp_path / "m.onnx", inputs, ["y"], nodes, {"w": weight}))
    said = cpu.run("-m", "uopd.onnx", source, str(path), "--dim", "length=2,8", "--pad").stderr
    assert "batch is taken to be 1" in said and "[2/2] batch=1,length=8" in said
    assert path.with_suffix(".safetensors").stat().st_size < 1.1 * weight.nbytes
    assert len(json.loads(path.read_text())["entries"]) == 2
    model = uopd.load(path, cpu.socket)
    for length in (1, 2, 5):
        x = np.random.default_rng(length).normal(size=(1, length, 64)).astype(np.float32)
        np.testing.assert_allclose(model(x=x)["y"], np.maximum(x @ weight, 0), atol=1e-4)
    failed = cpu.run("-m", "uopd.onnx", source, str(path), "--dim", "width=2", check=False)
    assert failed.returncode == 1 and "they have batch, length" in failed.stderr


def test_parts_of_some_state_can_be_named_without_the_whole(on_cpu):
    total = Tensor([1.0, 2, 3, 4]).realize()
    model = uopd.freeze(lambda x: total.assign(total + x) + 0.5, x=[0.0] * 4)
    model.name({"low": total[:2], "high": total[2:]})(x=[1.0] * 4)
    assert model.state["high"].tolist() == [4, 5]

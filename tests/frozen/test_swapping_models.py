"""What becomes of those who are attached when a name is loaded again."""

import json
import os

import numpy as np
import pytest
from frozen import models
from frozen.batches import command, write_batch
from tinygrad import Tensor, Variable
from trials import eventually

import uopd

X = np.array([[1, 2, 3, 4]], np.int32)


@pytest.fixture
def load(cpu, request):
    """Loads a file under a name of this test's own, and returns what `uopd load` said."""
    name = f"m{id(request)}"

    def load_file(path, *flags):
        return command(cpu, "load", name, path, *flags).stderr.decode()

    def listed():
        every = json.loads(command(cpu, "models", "--json").stdout)
        return [model for model in every if model["name"] == name]

    load_file.attach, load_file.listed = lambda: uopd.attach(name, cpu.socket), listed
    load_file.name = name
    yield load_file
    uopd.unload(name, cpu.socket)


CHANGES = {
    "keys in another order": models.reverse_keys,
    "entries in another order": lambda document: document["entries"].reverse(),
    "buffers in another order": lambda document: document["buffers"].reverse(),
    "one more entry": lambda document: document["entries"].insert(
        0, {"name": "more", "inputs": [models.array("y", 3)], "calls": []}
    ),
    "one more buffer": lambda document: document["buffers"].insert(
        0, models.array("more", 3, kind="zeros")
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_client_moves_to_a_model_that_has_its_entries(load, tmp_path, change):
    load(models.rows(tmp_path / "m.json", 2))
    model = load.attach()
    assert model(x=X)[0, 0] == 2
    assert not load(models.edit(models.rows(tmp_path / "m.json", 5), CHANGES[change]))
    assert model(x=np.vstack([X, X])).tolist() == [[5, 10, 15, 20]] * 2
    assert [each[0, 0] for each in model.loop(2, inputs={"x": X}, feed={"x": "out"})] == [5, 25]
    assert model.state["factor"] == 5


@pytest.mark.parametrize("change", CHANGES)
def test_a_client_with_state_moves_at_its_reset_and_saves_the_new_model(
    load, cpu, tmp_path, change
):
    load(models.running_sum(tmp_path / "m.json", 2))
    model = load.attach()
    said = load(models.edit(models.running_sum(tmp_path / "m.json", 5), CHANGES[change]))
    assert "until they reset: 1" in said and model(x=X)[0, 0] == 2
    model.reset()
    assert model(x=X)[0, 0] == 5
    model.save(tmp_path / "m.safetensors")
    assert uopd.load(tmp_path / "m.json", cpu.socket)(x=X)[0, 0] == 10


@pytest.mark.usefixtures("on_cpu")
def test_a_client_moves_to_a_model_that_was_frozen_with_its_inputs_in_another_order(load, tmp_path):
    def save(factor, order):
        weight, kept = Tensor([factor]).realize(), []

        def step(x, y, a, b):
            kept[:] = [(x * weight).realize()]
            return kept[0] + y * 10 + Tensor(a) * 100 + Tensor(b) * 1000

        integers = {name: Variable(name, 0, 9).bind(0) for name in "ab"}
        examples = {"x": [0], "y": [0], **integers}
        uopd.freeze(step, **{name: examples[name] for name in order}).save(tmp_path / "m.json")
        return tmp_path / "m.json"

    load(save(2, "xyab"))
    model, inputs = load.attach(), {"x": [1], "y": [2], "a": 3, "b": 4}
    assert model(**inputs) == 4322
    load(save(5, "bayx"))
    assert list(model.loop(2, inputs=inputs, advance={"b": 1})) == [4325, 5325]


def test_load_says_who_cannot_move_and_models_lists_what_they_hold(load, cpu, tmp_path):
    load(models.rows(tmp_path / "m.json", 2))
    model = load.attach()
    fewer = models.rows(tmp_path / "m.json", 5, sizes=(1,))
    assert f"pid {os.getpid()} of user {os.geteuid()} cannot move" in load(fewer)
    with pytest.warns(UserWarning, match="cannot move"):
        uopd.publish(load.name, fewer, socket=cpu.socket)
    assert model(x=X)[0, 0] == 2
    assert [(each["old"], each["clients"]) for each in load.listed()] == [(True, 1), (False, 0)]
    assert b"an old version" in command(cpu, "models").stdout
    load(models.rows(tmp_path / "m.json", 7))
    assert model(x=X)[0, 0] == 7
    assert eventually(lambda: [each["old"] for each in load.listed()] == [False])


def test_a_model_stays_shared_until_it_is_loaded_as_private(load, cpu, tmp_path):
    path = models.rows(tmp_path / "m.json", 2)
    load(path, "--share")
    load(path)
    uopd.publish(load.name, path, socket=cpu.socket)
    assert load.listed()[0]["shared"]
    load(path, "--private")
    assert not load.listed()[0]["shared"]


def test_a_load_whose_scratch_passes_the_quota_fails_and_calls_go_on(start_daemon, tmp_path):
    def add_scratch(document):
        document["buffers"].append(models.array("room", 1 << 20, kind="scratch"))
        document["entries"][0]["calls"].append({"copy": "x", "to": ["room", 0, 16]})

    daemon = start_daemon(None, "interpret", "--limit=memory=3M")
    command(daemon, "load", "m", models.rows(tmp_path / "m.json", 2))
    model = uopd.attach("m", daemon.socket)
    large = models.edit(models.rows(tmp_path / "m.json", 5), add_scratch)
    assert b"scratch" in command(daemon, "load", "m", large, code=1).stderr
    assert model(x=X)[0, 0] == 2


@pytest.mark.usefixtures("on_cpu")
def test_each_client_has_a_random_stream_of_its_own_until_it_seeds(load, cpu, tmp_path):
    uopd.freeze(lambda: Tensor.rand(4)).save(tmp_path / "m.json")
    load(tmp_path / "m.json")
    clients = [load.attach() for _ in range(3)]
    draws = [client().tolist() for client in clients]
    assert len(set(map(tuple, draws))) == 3
    clients[0].reset()
    assert clients[0]().tolist() == draws[0] and not clients[0].keeps_state
    clients.append(uopd.load(tmp_path / "m.json", cpu.socket))
    for client in clients:
        client.seed(7)
    assert len({tuple(client()) for client in clients}) == 1


def test_an_attached_loop_gives_each_round_an_input_that_the_last_one_changed(load, tmp_path):
    calls = [{"program": "count", "views": ["x"]}, {"copy": "x", "to": "out"}]
    ports = {"inputs": [models.array("x")], "outputs": [models.array("out")]}
    load(write_batch(tmp_path / "m.json", calls=calls, programs={"count": models.COUNT}, **ports))
    assert list(load.attach().loop(3, inputs={"x": 5})) == [6, 6, 6]


def test_load_publish_and_attach_warn_of_a_model_for_another_device(load, cpu, tmp_path):
    other = {"name": "another card", "architecture": "gfx0", "wave_size": 64}
    path = models.edit(
        models.rows(tmp_path / "m.json", 2), lambda each: each.update(made_for=other)
    )
    assert "made for another card" in load(path)
    with pytest.warns(UserWarning, match="made for another card"):
        uopd.publish(load.name, path, socket=cpu.socket)
    with pytest.warns(UserWarning, match="made for another card"):
        load.attach()

"""A saved model gets its own weights, with all its state, or is refused."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from frozen import models
from frozen.batches import VERSION1, command, write_batch
from harness import BINARY, ROOT

import uopd
from uopd import UopdError
from uopd.resident import load_shared

X = [[1, 1, 1, 1]]
ENDINGS = ".json", ".safetensors"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(cpu, tmp_path):
    """A running sum that has taken one step."""
    loaded = uopd.load(models.running_sum(tmp_path / "start.json", 1), cpu.socket)
    loaded(x=X)
    return loaded


@pytest.fixture
def steps_in(cpu):
    return lambda path: uopd.load(path, cpu.socket).state["total"][0]


# ---- Pairs of files ----


@pytest.mark.parametrize("move", [shutil.copy, os.rename])
def test_a_pair_that_is_copied_or_renamed_keeps_its_own_weights(cpu, model, steps_in, move):
    model.save("last.json")
    for ending in ENDINGS:
        move(f"last{ending}", f"best{ending}")
    model(x=X)
    model.save("last.json")
    assert (steps_in("best.json"), steps_in("last.json")) == (1, 2)
    first = load_shared("best.json", cpu.socket)
    model.save("best.safetensors")
    assert (first(x=X)[0, 0], load_shared("best.json", cpu.socket)(x=X)[0, 0]) == (2, 3)


@pytest.mark.parametrize("move", [shutil.copy, os.rename])
def test_a_batch_file_that_is_copied_or_renamed_alone_is_refused(model, steps_in, move):
    model.save("last.json")
    move("last.json", "best.json")
    model(x=X)
    model.save("last.json")
    with pytest.raises(UopdError, match=r"best\.safetensors.*copied or renamed together"):
        steps_in("best.json")


def test_a_copied_pair_keeps_its_own_weights_on_standard_input(cpu, model):
    model.save("last.json")
    for ending in ENDINGS:
        shutil.copy(f"last{ending}", f"best{ending}")
    model(x=X)
    model.save("last.json")
    np.save("x.npy", np.int32(X))
    with open("best.json") as text:
        words = [BINARY, "submit", "-", "--in=x=x.npy", "--json"]
        printed = subprocess.check_output(words, env=cpu.env, stdin=text)
    assert json.loads(printed)["outputs"]["out"] == [[2] * 4]


def test_the_weights_of_another_checkpoint_of_the_same_model_are_refused(model, steps_in):
    model.save("a.json")
    model(x=X)
    model.save("b.json")
    shutil.copy("b.safetensors", "a.safetensors")
    with pytest.raises(UopdError, match="saved with another batch file"):
        steps_in("a.json")


def test_a_copy_of_a_pair_that_an_earlier_release_saved_keeps_its_own_weights(cpu):
    for stem in "d800f8e", "best":
        for ending in ENDINGS:
            shutil.copy(ROOT / f"tests/service/saved/d800f8e{ending}", stem + ending)
    model = uopd.load("d800f8e.json", cpu.socket)
    best = model.state["weight"].tolist()
    model.state["weight"] = np.zeros((2, 2), np.float32)
    for target in "d800f8e.safetensors", "d800f8e.json":
        model.save(target)
        assert uopd.load("best.json", cpu.socket).state["weight"].tolist() == best


@pytest.mark.parametrize("names", [("run", "run.json"), ("run.json", "run")], ids=" then ".join)
def test_saves_whose_names_differ_only_by_json_have_weights_of_their_own(model, steps_in, names):
    for turn in range(2):
        for name in names:
            model.save(name)
            model(x=X)
        assert [steps_in(name) for name in names] == [2 * turn + 1, 2 * turn + 2]


def test_weights_that_were_saved_alone_are_replaced_by_the_next_save(model, steps_in):
    model.save("ck.json")
    model.save("ck.safetensors")
    model(x=X)
    model.save("ck.json")
    assert models.read_weights(Path("ck.safetensors"))["total"][0] == steps_in("ck.json") == 2


def test_a_link_and_an_edited_name_lead_to_the_weights_that_they_mean(model, steps_in):
    model.save("one.json")
    model(x=X)
    model.save("only.safetensors")
    Path("latest.json").symlink_to("one.json")
    assert steps_in("latest.json") == 1
    models.edit(Path("one.json"), lambda document: document.update(weights="only.safetensors"))
    assert steps_in("one.json") == 2


def test_a_version_1_file_is_saved_in_the_present_version(cpu):
    uopd.load(VERSION1, cpu.socket).save("m.json")
    assert json.loads(Path("m.json").read_text())["uopd_batch"] == 3


# ---- Resetting ----


@pytest.mark.parametrize("size_differs", [False, True])
def test_a_reset_is_refused_whole_once_the_weights_are_overwritten(model, size_differs):
    before = os.stat("start.safetensors")
    data = Path("start.safetensors").read_bytes()
    Path("start.safetensors").write_bytes(data[:-8] if size_differs else data[:-4] + b"else")
    os.utime("start.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UopdError, match="overwritten"):
        model.reset()
    assert model(x=X).tolist() == [[2] * 4]


def test_a_reset_goes_back_to_what_was_loaded_after_a_save_over_it(model):
    model.save("start.safetensors")
    model.reset()
    assert model(x=X).tolist() == X


# ---- State of kind zeros ----

STORE_AT = "%0 = buffer i32 2\n%1 = scalar i32 0 1\n%2 = const i32 7\nstore %0 %1 %2"
ZEROS = {
    "a buffer": {
        "buffers": [models.array("count", kind="zeros")],
        "outputs": [models.array("out")],
        "calls": [{"program": "count", "views": ["count"]}, {"copy": "count", "to": "out"}],
    },
    "an output": {
        "outputs": [models.array("out")],
        "calls": [{"program": "count", "views": ["out"]}],
    },
    "an output that is written in part": {
        "outputs": [models.array("out", 2)],
        "calls": [{"program": "store", "views": ["out"], "scalars": ["at"]}],
    },
}


@pytest.mark.parametrize("kind", ZEROS)
def test_state_of_kind_zeros_is_saved_reset_and_made_resident(cpu, tmp_path, kind):
    path = write_batch(
        tmp_path / "m.json",
        inputs=[{"name": "at", "least": 0, "most": 1}],
        programs={"count": models.COUNT, "store": STORE_AT.splitlines()},
        **ZEROS[kind],
    )
    model = uopd.load(path, cpu.socket)
    model(at=0)
    model.save("later.json")
    expected = model(at=1).tolist()
    uopd.publish("zeros", "later.json", socket=cpu.socket)
    for resumed in uopd.load("later.json", cpu.socket), uopd.attach("zeros", cpu.socket):
        assert resumed(at=1).tolist() == expected
        resumed.reset()
        assert resumed(at=1).tolist() == expected
    uopd.unload("zeros", cpu.socket)


def test_finding_one_array_does_not_go_through_all_of_them(cpu, tmp_path, monkeypatch):
    weights = {f"w{number}": [number] for number in range(100)}
    path = models.write(tmp_path / "m.json", weights, [], entries=[{"name": "a", "calls": []}])
    model, made = uopd.load(path, cpu.socket), []
    monkeypatch.setattr(
        "uopd.frozen.Port", lambda *given: made.append(0) or uopd.ports.Port(*given)
    )
    assert {name: model.state[name].tolist() for name in weights} == weights
    assert len(made) == len(weights)


# ---- From the shell ----


@pytest.mark.parametrize(
    "flags",
    [
        "--in=x=x.npy --save=later.json --out=out=later.safetensors",
        "--each=x=data.npy --save=data.npy",
        "--each=x=data.npy --save=./link.npy",
        "--each=x=data.npy --out=out=data.npy",
        "--in=x=x.npy --save=x.npy",
        "--in=x=x.safetensors --save=x.json",
    ],
)
def test_a_save_that_would_destroy_a_file_of_the_same_command_is_refused(cpu, model, flags):
    model.save("later.json")
    np.save("x.npy", np.int32(X)), np.save("data.npy", np.int32([X]))
    Path("link.npy").symlink_to("data.npy")
    shutil.copy("x.npy", "x.uopd.safetensors"), shutil.copy("x.npy", "x.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert b"would replace" in command(cpu, "submit", "start.json", *flags.split(), code=3).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.harmful
@pytest.mark.parametrize("source", ["m.json", "--model=counters"])
def test_a_late_failure_saves_the_state_of_the_rows_before_it(cpu, tmp_path, source):
    command(cpu, "load", "counters", models.counters(tmp_path / "m.json"))
    np.save("x.npy", np.int32([1, 1, 1, -1, 1]))
    flags = "--each=x=x.npy", "--in=spins=0", "--save=saved.safetensors"
    assert b"after the first 3 runs" in command(cpu, "submit", source, *flags, code=1).stderr
    command(cpu, "unload", "counters")
    saved = models.read_weights(Path("saved.safetensors"))
    assert saved["first"] == saved["last"] == [3]


def test_a_reader_that_leaves_does_not_lose_the_save(cpu, model, steps_in):
    np.save("x.npy", np.int32([X] * 3))
    reader, writer = os.pipe()
    os.close(reader)
    words = [BINARY, "submit", "start.json", "--each=x=x.npy", "--save=later.json"]
    done = subprocess.run(words, env=cpu.env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 3 and steps_in("later.json") == 1

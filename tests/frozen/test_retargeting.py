"""Saved models, scheduled again for another device."""

import copy
import json
import os
import random
import shutil
import warnings
from pathlib import Path

import models
import numpy as np
import pytest
from harness import ROOT
from tinygrad import Context, Tensor, UOp, dtypes
from tinygrad.helpers import Target
from tinygrad.uop.ops import AxisType, KernelInfo

import uopd
from uopd import UopdError
from uopd.retarget.command import retarget

CPU, GPU = ("cpu", "interpret"), ("cpu:gpu", "interpret")
WIDTH, CONTEXT = 32, 128
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(2, WIDTH, WIDTH)).astype(np.float32) / 4
XS = RANDOM.normal(size=(6, WIDTH)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("error:.*made for")


@pytest.fixture(scope="module")
def on(devices):
    return lambda kind, **settings: Context(DEV=Target(device=devices[kind]), **settings)


def attender():
    """It has named weights and a view of them, a cache that grows, a literal, and random draws."""
    Tensor.manual_seed(3)
    weights, cache = Tensor(WEIGHTS).realize(), Tensor.zeros(CONTEXT, WIDTH).contiguous().realize()

    def step(x, at):
        cache[at : at + 1].assign((x @ weights[1].contiguous()).reshape(1, WIDTH)).realize()
        seen = cache[: at + 1]
        mixed = (seen @ (x @ weights[0])).softmax() @ seen
        return {"y": mixed * Tensor([2.0, -0.0] * (WIDTH // 2)), "draw": Tensor.rand(2), "x": x}

    at = UOp.variable("position", 0, CONTEXT - 1).bind(0)
    token = uopd.freeze(step, x=XS[0], at=at).name({"w": weights, "first": weights[0]})
    return uopd.bundle(token=token.together(4), total=uopd.freeze(lambda: cache.sum(0)))


def run(model, start, stop):
    results = [model["token"](x=XS[at], at=at) for at in range(start, stop)]
    return np.concatenate([*(v for each in results for v in each.values()), model["total"]()])


@pytest.fixture(scope="module")
def saved(on, tmp_path_factory):
    """For each device, the model as it was frozen there, saved after three steps."""
    paths = {kind: tmp_path_factory.mktemp("saved") / "m.json" for kind in (CPU, GPU)}
    for kind, path in paths.items():
        with on(kind):
            model = attender()
            run(model, 0, 3)
            model.save(path)
    return paths


def programs_of(path):
    document = json.loads(path.read_text())
    return [sorted(each["programs"].values()) for each in (document, document["together"])]


@pytest.mark.parametrize(("old", "new"), [(CPU, GPU), (GPU, CPU)], ids=["to a GPU", "to the CPU"])
def test_a_retargeted_model_is_like_one_frozen_there(saved, on, shared_daemons, tmp_path, old, new):
    path, socket = tmp_path / "new.json", shared_daemons[new].socket
    with pytest.warns(UserWarning, match="python -m uopd.retarget"):
        uopd.load(saved[old], socket)
    with on(new):
        retarget(saved[old], path)
    assert programs_of(path) == programs_of(saved[new])
    expected = run(uopd.load(saved[new], socket), 3, 6)
    loaded = uopd.load(path, socket)
    np.testing.assert_allclose(run(loaded, 3, 6), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(loaded.state["first"], WEIGHTS[0])

    name = f"retargeted-to-{new[0][-3:]}"
    uopd.publish(name, path, socket=socket)
    attached = uopd.attach(name, socket).fork()
    found = attached["token"](x=XS[3], at=3)["y"]
    np.testing.assert_allclose(found, expected[:WIDTH], rtol=1e-4, atol=1e-5)
    uopd.unload(name, socket)

    with on(old):
        retarget(path, path)
    assert programs_of(path) == programs_of(saved[old])


def test_the_command_takes_a_model_to_fewer_workgroups(saved, start_daemon, tmp_path):
    small, path = start_daemon("cpu:gpu", "interpret", "--workgroups", "3"), tmp_path / "m.json"
    with pytest.warns(UserWarning, match=r"on .* 3 workgroups\); .* python -m uopd.retarget"):
        uopd.load(saved[GPU], small.socket)
    small.run("-m", "uopd.retarget", str(saved[GPU]), str(path))
    assert uopd.load(path, small.socket).warning is None


def test_tf32_is_allowed_as_it_was_at_freezing(on, tmp_path):
    def frozen():
        weights = Tensor.empty(256, 256).realize()
        return uopd.freeze(lambda x: x @ weights, x=Tensor.empty(256, 256))

    for allowed in 0, 1:
        with on(CPU, ALLOW_TF32=allowed):
            frozen().save(tmp_path / "m.json")
        with on(GPU, ALLOW_TF32=1 - allowed):
            retarget(tmp_path / "m.json", tmp_path / "m.json")
        assert ("tf32" in str(json.loads((tmp_path / "m.json").read_text())["programs"])) == allowed


def test_an_external_buffer_stays_external(on, shared_daemons, tmp_path):
    file, path, socket = tmp_path / "bytes", tmp_path / "m.json", shared_daemons[GPU].socket
    file.write_bytes(np.arange(64, dtype=np.int32).tobytes())
    with on(CPU):
        data = Tensor(file.read_bytes()).clone().realize()
        step = uopd.freeze(lambda x: data[128:].bitcast(dtypes.int32) + x, x=[1])
        step.external(data).save(path)
    with on(GPU):
        retarget(path, path)
    uopd.publish("external-retargeted", path, external=file, socket=socket)
    assert uopd.attach("external-retargeted", socket)(x=[5]).tolist() == list(range(37, 69))
    uopd.unload("external-retargeted", socket)


@pytest.mark.parametrize(("release", "version"), [("ad1f5df", 1), ("d800f8e", 2)])
def test_an_older_file_is_refused_with_the_reason(on, tmp_path, release, version):
    path = ROOT / "tests" / "service" / "saved" / f"{release}.json"
    with on(CPU), pytest.raises(UopdError, match=f"version {version} did not keep them; freeze"):
        retarget(path, tmp_path / "m.json")
    assert not list(tmp_path.iterdir())


def test_a_kernel_that_is_written_for_one_device_is_named(on, tmp_path):
    def doubled(out, x):
        lane = UOp.range(4, 0, AxisType.UPCAST)
        return out[lane].store(x[lane] * 2).end(lane).sink(arg=KernelInfo(opts_to_apply=()))

    with on(CPU):
        step = uopd.freeze(lambda x: Tensor.empty(4).custom_kernel(x, fxn=doubled)[0], x=[1.0] * 4)
        step.save(tmp_path / "m.json")
        with pytest.raises(UopdError, match="written for one device: it has AxisType"):
            retarget(tmp_path / "m.json", tmp_path / "m.json")


def copied(source, folder):
    shutil.copy(source.with_suffix(".safetensors"), folder)
    return Path(shutil.copy(source, folder))


def first_uop(section, op):
    return next(uop for kernel in section["kernels"] for uop in kernel if uop[0] == op)


def as_code(section):
    uops = (uop for kernel in section["kernels"] for uop in kernel if uop[0] == "param")
    next(uop for uop in uops if "name" in uop[3]["param"])[3]["param"]["name"] = "_=exit(9)"


DAMAGE = {
    "'_=exit.9.' is no argument": as_code,
    "'custom' is no op": lambda s: first_uop(s, "add").__setitem__(0, "custom"),
    "there is no earlier uop -1": lambda s: first_uop(s, "add").__setitem__(2, [-1, 0]),
    "nested too deeply": lambda s: first_uop(s, "const").__setitem__(3, [[[[[[1]]]]]]),
    "call 0: there is no kernel 99": lambda s: s["entries"][0]["calls"][0].__setitem__(0, 99),
    "buffer 0: expected 1 to": lambda s: s["buffers"][0].__setitem__(1, 2**62),
    "'kernels' is missing": lambda s: s.pop("kernels"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_spoils_nothing_else(saved, on, shared_daemons, tmp_path, cause):
    path = models.edit(copied(saved[CPU], tmp_path), lambda d: DAMAGE[cause](d["unscheduled"]))
    before = path.read_bytes()
    with on(GPU), pytest.raises(UopdError, match=f"unscheduled kernels are damaged: .*{cause}"):
        retarget(path, path)
    assert path.read_bytes() == before
    assert uopd.load(path, shared_daemons[CPU].socket)["total"]().any()


def test_any_key_in_the_section_survives_a_save(saved, shared_daemons, tmp_path):
    odd = {'a", "pad': [{"calls": [], "\n": 1}]}
    path = models.edit(copied(saved[CPU], tmp_path), lambda each: each.update(unscheduled=odd))
    uopd.load(path, shared_daemons[CPU].socket).save(path)
    assert json.loads(path.read_text())["unscheduled"] == odd


def places_in(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def test_random_changes_give_a_model_or_an_error(saved, on, tmp_path):
    """FUZZ_ROUNDS makes it longer."""
    path, draws = copied(saved[CPU], tmp_path), random.Random(0)
    sound, refused = json.loads(path.read_text()), 0
    strange = [None, -1, 0, 1, 2, 7, 2**31, 2**62, 0.5, "", "x", [], {}, {"float": "nan"}]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 60))):
        document = copy.deepcopy(sound)
        places = list(places_in(document["unscheduled"]))
        (home, key), (other, other_key) = draws.sample(places, 2)
        home[key] = draws.choice([draws.choice(strange), copy.deepcopy(other[other_key])])
        path.write_text(json.dumps(document))
        try:
            with on(GPU), warnings.catch_warnings(action="ignore"):
                retarget(path, tmp_path / "new.json")
        except UopdError:
            refused += 1
    assert refused

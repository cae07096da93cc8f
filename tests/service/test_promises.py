"""What was written against a release, or stored with one, goes on working.

The models in saved/ were written by the releases that they are named for. Each release's C source
comes out of this repository's history, so that nothing of it can be changed to suit.
"""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY, ROOT

import uopd

FILE_VERSIONS = {"ad1f5df": 1, "d800f8e": 2}
SAVED = Path(__file__).with_name("saved")

pytestmark = pytest.mark.parametrize("release", FILE_VERSIONS)


def assert_trains_on_as(release, model):
    """The losses depend on the weights, the momentum and the random stream."""
    expected = json.loads((SAVED / f"{release}.expected").read_text())
    losses = [model["main"](x=expected["x"], rows=1 + turn % 2) for turn in range(6)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-5)


def tensors_in(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {name: data[start:][slice(*each["data_offsets"])] for name, each in header.items()}


def test_its_saved_model_loads_whole_and_saves_again(release, daemon, folder):
    path = SAVED / f"{release}.json"
    assert json.loads(path.read_text())["uopd_batch"] == FILE_VERSIONS[release]
    model = uopd.load(path, daemon.socket)
    state = {name: values.tobytes() for name, values in model.state.items()}
    assert state == tensors_in(path.with_suffix(".safetensors"))
    model.save(folder / "again.json")
    assert_trains_on_as(release, model)
    model.reset()
    assert_trains_on_as(release, model)
    assert_trains_on_as(release, uopd.load(folder / "again.json", daemon.socket))


def test_its_saved_model_loads_after_the_batch_file_alone_is_renamed(release, daemon, folder):
    shutil.copy(SAVED / f"{release}.safetensors", folder)
    renamed = shutil.copy(SAVED / f"{release}.json", folder / "renamed.json")
    assert_trains_on_as(release, uopd.load(renamed, daemon.socket))


def test_its_c_program_runs_with_todays_library(release, daemon, folder):
    sources = "protocol/uopd.h", "scripts/examples"
    archive = subprocess.run(["git", "-C", ROOT, "archive", release, *sources], capture_output=True)
    if archive.returncode:
        pytest.skip("it needs a clone with the whole history")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    examples, program = folder / "scripts/examples", folder / "run_model"
    flags = f"-I{folder / 'protocol'}", f"-L{BINARY.parent}", "-luopd"
    subprocess.run(["cc", examples / "run_model.c", *flags, "-o", program], check=True)
    np.array([1, 7, 3, 2], np.float32).tofile(folder / "x")
    env = {**daemon.env, "LD_LIBRARY_PATH": str(BINARY.parent)}
    printed = subprocess.check_output([program, examples / "scale.json", folder / "x"], env=env)
    assert printed == b"out: greatest at 1, 15\n"

"""What was written against a release, or stored with one, goes on working.

Each release comes out of this repository's history, so that nothing of it can be changed to suit.
"""

import os
import subprocess

import numpy as np
import pytest
from harness import BINARY, ROOT

import uopd

RELEASES = ["ad1f5df4ec0dfd863c844d264652a2e1eed14b8b"]

SCRIPT = """
    import sys
    import numpy as np, uopd, uopd_finder
    from tinygrad import Tensor

    weight = Tensor([[1.0, 2.0], [3.0, 4.0]]).realize()
    calls = Tensor.zeros(1).contiguous().realize()

    def step(x):
        return (x @ weight + calls.assign(calls + 1).realize()).realize()

    frozen, x = uopd.freeze(step, x=Tensor.zeros(2)), np.ones(2, np.float32)
    print(frozen(x=x), frozen.inputs["x"].shape)
    frozen.save(sys.argv[1])
    print(*uopd.load(sys.argv[1]).loop(2, inputs={"x": x}, feed={"x": "out"}))
    try:
        frozen(y=x)
    except uopd.UopdError as error:
        print(error.status.name, error)
    print(uopd.__file__)
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    """Its source, with its library built."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param], capture_output=True)
    if archive.returncode:
        pytest.skip("it needs a clone with the whole history")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    build = ["make", "-sC", folder, "CFLAGS=-O0", "build/libuopd.so"]
    subprocess.run(build, env={"PATH": os.environ["PATH"]}, check=True)
    return folder


def test_its_script_its_client_and_its_saved_model_work_with_todays_daemon(release, daemon, folder):
    its_own = {
        **daemon.importing_from(release / "python-shim"),
        "UOPD_LIBRARY": str(release / "build/libuopd.so"),
    }
    *then, package = daemon.run(SCRIPT, str(folder / "then.json"), env=its_own).stdout.splitlines()
    *now, _ = daemon.run(SCRIPT, str(folder / "now.json")).stdout.splitlines()
    assert package.startswith(str(release))
    assert now == then and then[:2] == ["[6. 8.] (2,)", "[7. 9.] [38. 54.]"]
    saved = uopd.load(folder / "then.json", daemon.socket)
    assert saved(x=np.ones(2, np.float32)).tolist() == [7, 9]


def test_its_c_program_runs_with_todays_library(release, daemon, folder):
    examples, program = release / "scripts/examples", folder / "run_model"
    link = f"-L{release / 'build'}", "-luopd"
    build = "cc", f"-I{release / 'protocol'}", examples / "run_model.c", *link, "-o", program
    subprocess.run(build, check=True)
    np.array([1, 7, 3, 2], np.float32).tofile(folder / "x")

    def run(library):
        env = {**daemon.env, "LD_LIBRARY_PATH": str(library)}
        return subprocess.check_output([program, examples / "scale.json", folder / "x"], env=env)

    assert run(BINARY.parent) == run(release / "build") != b""

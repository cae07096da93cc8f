"""Fixtures that put the stand-in in the place of AMD's runtime. `make test-hip` sets $STAND_IN to
the library, and $ROCM to the folder of the real compiler. With $CLANG, that compiles instead."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cards import TARGETS, Card

if "STAND_IN" not in os.environ:
    collect_ignore_glob = ["test_*.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each target's tests go to one process, whose emulator then learns one instruction set."""
    for item in items:
        if "emulator" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(next(t for t in TARGETS if t in item.name)))


@pytest.fixture(scope="session")
def rocm(tmp_path_factory, worker_id):
    """A ROCm whose runtime is the stand-in, with a compile cache that all test processes share."""
    libraries = tmp_path_factory.mktemp("rocm") / "lib"
    libraries.mkdir()
    stand_ins = {"libamdhip64": Path(os.environ["STAND_IN"])}
    if os.environ.get("CLANG"):
        stand_ins["libhiprtc"] = stand_ins["libamdhip64"].with_name("stand-in-hiprtc.so")
    replaced = {*stand_ins, "libamd_comgr"} if "libhiprtc" in stand_ins else stand_ins
    for library in Path(os.environ["ROCM"], "lib").glob("*.so*"):
        if library.name.partition(".")[0] not in replaced:
            (libraries / library.name).symlink_to(library)
    for name, library in stand_ins.items():
        (libraries / f"{name}.so").symlink_to(library)
    run = tmp_path_factory.getbasetemp()
    cache = (run if worker_id == "master" else run.parent) / "hip-cache"
    cache.mkdir(exist_ok=True)
    libraries.with_name("cache").symlink_to(cache)
    return libraries.parent


@pytest.fixture
def card(rocm, tmp_path):
    with Card(rocm, tmp_path) as card:
        yield card


@pytest.fixture(scope="session")
def emulator():
    """The socket of emulator.py. It is shared, since it compiles each kind of instruction once."""
    checkout = os.environ.get("TINYGRAD_SRC")
    if not checkout:
        pytest.skip("the emulator is in tinygrad's repository: make test-hip TINYGRAD_SRC=path")
    with tempfile.TemporaryDirectory(prefix="uopd-test-") as folder:
        script, socket = Path(__file__).with_name("emulator.py"), f"{folder}/emulator"
        with subprocess.Popen(
            [sys.executable, "-X", "faulthandler", script, socket, os.environ["STAND_IN"]],
            env={**os.environ, "PYTHONPATH": checkout},
            stdout=subprocess.PIPE,
        ) as process:
            try:
                assert process.stdout.readline(), f"there is no emulator in {checkout}"
                yield socket
            finally:
                process.kill()

"""A short run of tests/soak.py."""

import os
import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.parametrize(("device", "clients"), [("cpu", 64), ("cpu:gpu", 8)])
def test_a_short_soak_passes(device, clients):
    flags = [f"--device={device}", f"--clients={clients}", "--seconds=5"]
    command = [sys.executable, ROOT / "tests" / "soak.py", *flags]
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | path)
    assert done.returncode == 0 and "soak passed" in done.stdout, done.stdout + done.stderr

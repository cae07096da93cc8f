"""Each of the server's requests for memory, a thread or a process fails in turn."""

import itertools
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import soak
import trials
from harness import BINARY

from uopd.library import Session, Status, UopdError


@pytest.fixture
def preload(folder):
    if b"__asan_init" in BINARY.read_bytes():
        pytest.skip("AddressSanitizer must be the one to replace malloc")
    source, library = Path(__file__).with_name("failing_calls.c"), folder / "failing.so"
    flags = ["-O1", "-D_GNU_SOURCE", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return str(library)


def use_everything(path):
    with Session(path) as session:
        trials.check_arithmetic(session)
        soak.check_replays(session, random.Random(1))
        assert session.status()["pid"]


@pytest.mark.parametrize(("device", "tier"), [("cpu", "interpret"), ("cpu:gpu", "compile")])
def test_a_failure_is_an_error_and_never_a_crash_or_a_leak(folder, spawn, preload, device, tier):
    path = folder / "socket"
    command = [BINARY, "serve", "--device", device, "--tier", tier, "--socket", path]
    command.append("--workgroups=2")
    for call in itertools.count(1):
        environment = {**os.environ, "LD_PRELOAD": preload, "FAILING_CALL": str(call)}
        daemon = spawn(command, env=environment, stderr=subprocess.PIPE, text=True)
        log = ""
        while "ready" not in log and (line := daemon.stderr.readline()):
            log += line
        if "ready" in log:
            try:
                use_everything(path)
            except UopdError as error:
                assert error.status in (Status.NO_MEMORY, Status.DEVICE, Status.DISCONNECTED), call
                use_everything(path)
            daemon.terminate()
        log += daemon.communicate(timeout=30)[1]
        assert daemon.returncode == (0 if "ready" in log else 1), f"call {call}: {log}"
        assert "died" not in log, f"call {call}: {log}"
        assert re.findall(r"(\d+) left over", log) == ["0"], f"call {call}: {log}"
        if "failing" not in log:
            break
    print(f"failed each of {call - 1} calls")
    assert call > 50

"""Fixtures for tests that start processes themselves."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """A folder with a path short enough for sockets. Every default place lies in it, so that no
    test reaches a real daemon or cache."""
    with tempfile.TemporaryDirectory(prefix="uopd-test-", ignore_cleanup_errors=True) as name:
        for variable in list(os.environ):
            if variable.endswith(("_VISIBLE_DEVICES", "UOPD_SOCKET", "UOPD_TIER", "NOTIFY_SOCKET")):
                monkeypatch.delenv(variable)
        monkeypatch.setenv("UOPD_DEVICE", "cpu")
        monkeypatch.setenv("UOPD_SYSTEM_DIRECTORY", f"{name}/system")
        monkeypatch.setenv("XDG_RUNTIME_DIR", name)
        monkeypatch.setenv("XDG_CACHE_HOME", f"{name}/cache")
        yield Path(name)


@pytest.fixture
def spawn(folder):
    """subprocess.Popen, for a process that is killed when the test ends."""
    started = []

    def start(*arguments, **keywords):
        started.append(subprocess.Popen(*arguments, **keywords))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()

"""Fixtures that start private daemons. harness.py has what a Daemon can do.

$UOPD_BINARY names the daemon under test (default build/uopd). Its libuopd.so is taken from beside
it, unless $UOPD_LIBRARY names another. $TEST_DEVICE names a real card to run the programs.
"""

from __future__ import annotations

import gc
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import pytest
from harness import BINARY, DEVICE, GPU, ROOT, Daemon

os.environ.setdefault("UOPD_LIBRARY", str(BINARY.with_name("libuopd.so")))
os.environ.setdefault("PARALLEL", "0")
os.environ.setdefault("UOPD_WITHOUT", "cache")  # so that tests leave nothing in the user's own
os.environ["DEV"] = "CPU"  # left to choose, tinygrad would open every GPU that it can find
# At the usual threshold, searching tinygrad's graphs for cycles takes a tenth of the tests' time.
gc.set_threshold(50_000)

# A run that `timeout` ends must still stop its daemons, which have process groups of their own.
signal.signal(signal.SIGTERM, signal.default_int_handler)
# Under nohup or `&` these are ignored, which the processes that tests signal would inherit.
# A handler is not inherited.
for stop in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(stop) == signal.SIG_IGN:
        signal.signal(stop, lambda *_: None)

KINDS = [(device, tier) for device in ("cpu", "cpu:gpu") for tier in ("interpret", "compile")]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("harmful") and not GPU.startswith("cpu"):
        pytest.skip("if it failed, it could leave a real card hung or faulted")
    if item.get_closest_marker("clang") and not shutil.which("clang"):
        pytest.skip("it needs clang, as tinygrad's own CPU device does")


@pytest.fixture
def start_daemon(request: pytest.FixtureRequest) -> Iterator[Callable[..., Daemon]]:
    """start_daemon(device, tier="auto", *flags, env=None): one that ends with the test. With no
    device it is harness.DEVICE, and "cpu:gpu" is harness.GPU. But the service's tests break things
    on purpose, so there a test gets a real card only if it asks for one by those names."""
    careful = "service" in request.path.relative_to(request.config.rootpath).parts
    with ExitStack() as daemons:

        def start(device: str | None = None, *arguments: Any, **keywords: Any) -> Daemon:
            if not careful:
                device = {None: DEVICE, "cpu:gpu": GPU}.get(device, device)
            return daemons.enter_context(Daemon(device or "cpu", *arguments, **keywords))

        yield start


@pytest.fixture
def daemon(start_daemon: Callable[..., Daemon]) -> Daemon:
    """A new daemon, on the default device of start_daemon."""
    return start_daemon()


@pytest.fixture(scope="session")
def shared_daemons() -> Iterator[dict[tuple[str, str], Daemon]]:
    """A daemon for each (device, tier), for tests that neither harm it nor need it to be new.
    Those under "cpu:gpu" are on harness.GPU."""
    quickly = {"UOPD_COMPILER": str(ROOT / "tests" / "quick-cc")}
    with ExitStack() as daemons:
        yield {
            (device, tier): daemons.enter_context(
                Daemon(device, tier) if device == "cpu" else Daemon(GPU, tier, env=quickly)
            )
            for device, tier in KINDS
        }


@pytest.fixture(params=KINDS, ids="-".join)
def each_daemon(
    request: pytest.FixtureRequest, shared_daemons: dict[tuple[str, str], Daemon]
) -> Daemon:
    """Runs a test once with each of the shared daemons."""
    return shared_daemons[request.param]


@pytest.fixture(scope="session")
def devices(shared_daemons: dict[tuple[str, str], Daemon]) -> dict[tuple[str, str], str]:
    """The name of a tinygrad device in this process for each of the shared daemons. UOPD:0 to
    UOPD:3 are the four, and UOPD:4 to UOPD:7 the same four again."""
    from tinygrad import Device

    sockets = ",".join(daemon.socket for daemon in shared_daemons.values())
    with mock.patch.dict(os.environ, UOPD_SOCKET=sockets):
        names = [Device[f"UOPD:{number}"].device for number in range(2 * len(KINDS))]
    return dict(zip(KINDS, names, strict=False))


@pytest.fixture
def device(
    each_daemon: Daemon,
    shared_daemons: dict[tuple[str, str], Daemon],
    devices: dict[tuple[str, str], str],
) -> Iterator[str]:
    """Runs a test in this process, with each shared daemon in turn as the default device."""
    from tinygrad.helpers import Context, Target

    name = next(devices[kind] for kind in KINDS if shared_daemons[kind] is each_daemon)
    with Context(DEV=Target(device=name)):
        yield name

"""A daemon of a script's own, so that nothing else disturbs what the script measures."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from uopd.library import Session, UopdError, library_path

# tinygrad's own back end for each driver. Its NV and AMD would take the card from the driver.
PEERS = {"cuda": "CUDA", "hip": "HIP", "cpu": "CPU"}
QUIET_STEPS, MOST_SETTLING_STEPS = 5, 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the daemon")
    group.add_argument("--device", default="auto", help="as for `uopd serve`")
    group.add_argument("--tier", default="auto", help="as for `uopd serve`")
    group.add_argument("--serve", default="", metavar="FLAGS", help="more flags for `uopd serve`")
    group.add_argument("--socket", help="use the daemon that listens here, and start none")


def binary() -> str:
    return os.environ.get("UOPD_BINARY") or str(library_path().with_name("uopd"))


def cold_environment(folder: Path) -> dict[str, str]:
    """In which compile caches are kept in `folder`."""
    return {**os.environ, "XDG_CACHE_HOME": str(folder), "CUDA_CACHE_PATH": str(folder / "cuda")}


@contextlib.contextmanager
def serve(options: argparse.Namespace, folder: Path, env: dict[str, str]) -> Iterator[str]:
    """Yields the socket of a daemon that is ready."""
    if options.socket:
        yield options.socket
        return
    socket = str(folder / "socket")
    flags = ["--device", options.device, "--tier", options.tier, *shlex.split(options.serve)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemon is stopped
    with subprocess.Popen([binary(), "serve", "--socket", socket, *flags], env=env) as daemon:
        try:
            while not listens(socket):
                if daemon.poll() is not None:
                    raise SystemExit(
                        f"the daemon did not start: it exited with {daemon.returncode}"
                    )
                time.sleep(0.01)
            yield socket
        finally:
            daemon.terminate()


def listens(socket: str) -> bool:
    try:
        Session(socket).close()
    except UopdError:
        return False
    return True


def settle(session: Session, step: Callable[[], object]) -> None:
    """Steps until the daemon has compiled what it means to, and has had time to try its tiers."""
    quiet = 0
    for _ in range(MOST_SETTLING_STEPS):
        before = session.status()
        step()
        while (after := session.status())["compiling"]:
            time.sleep(0.02)
        interpreted = after["items"]["interpreted"] > before["items"]["interpreted"]
        quiet = 0 if interpreted or after["compiles"] > before["compiles"] else quiet + 1
        if quiet == QUIET_STEPS:
            return

"""A daemon of a script's own, so that nothing else disturbs what the script measures."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from uopd.library import Session, UopdError, library_path

# tinygrad's own back end for each driver. Its NV and AMD would take the card from the driver.
PEERS = {"cuda": "CUDA", "hip": "HIP", "cpu": "CPU"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the daemon")
    group.add_argument("--device", default="auto", help="as for `uopd serve`")
    group.add_argument("--tier", default="auto", help="as for `uopd serve`")
    group.add_argument("--serve", default="", metavar="FLAGS", help="more flags for `uopd serve`")
    group.add_argument("--socket", help="use the daemon that listens here, and start none")


@contextlib.contextmanager
def serve(options: argparse.Namespace, folder: Path, env: dict[str, str]) -> Iterator[str]:
    """Yields the socket of a daemon that is ready."""
    if options.socket:
        yield options.socket
        return
    socket = str(folder / "socket")
    binary = os.environ.get("UOPD_BINARY") or str(library_path().with_name("uopd"))
    flags = ["--device", options.device, "--tier", options.tier, *shlex.split(options.serve)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemon is stopped
    with subprocess.Popen([binary, "serve", "--socket", socket, *flags], env=env) as daemon:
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

"""Times how long models take to start: until their steps are within 5% of their final speed.

Each has a daemon of its own. It starts with empty caches, then again, and then with empty caches on
tinygrad's own back end.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from scripts import private_daemon
from scripts.bench.process import Failure, Process
from scripts.bench.report import Column, Result, cell, table
from uopd.library import Session

FROM_A_CHECKOUT = "resnet50train", "sdunet"
COLUMNS: list[Column] = [
    ("first", cell("first", "seconds")),
    ("uopd's", cell("first", "own")),
    ("in its pool", cell("first", "pool")),
    ("in its daemon", cell("first", "daemon")),
    ("again", cell("again", "seconds")),
    ("uopd's", cell("again", "own")),
    ("the peer's first", cell("peer", "seconds")),
    ("a step, µs", cell("again", "step_us")),
    ("failure", lambda result: result["failure"]),
]


def start(name: str, side: str, env: dict[str, str], options: argparse.Namespace) -> Result:
    label = f"{Path(name).stem} on {env['DEV']}"
    process = Process("scripts.bench.starts.timing", label, env, options.timeout)
    with contextlib.closing(process):
        try:
            return {side: process.ask("measure", name, options.tinygrad, options.seconds)}
        except Failure as failure:
            return {"failure": str(failure)}


def starts(name: str, options: argparse.Namespace) -> Result:
    result: Result = {"workload": Path(name).stem}
    with tempfile.TemporaryDirectory(prefix="uopd-starts-") as temporary:
        folder = Path(temporary)
        env = private_daemon.cold_environment(folder / "uopd")
        with private_daemon.serve(options, folder, env) as socket:
            with Session(socket) as session:
                peer = private_daemon.PEERS[session.device.driver]
            for side in "first", "again":
                result |= start(name, side, env | {"DEV": "UOPD", "UOPD_SOCKET": socket}, options)
        if not options.no_peer:
            env = private_daemon.cold_environment(folder / "peer")
            result |= start(name, "peer", env | {"DEV": peer}, options)
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench.starts", description=__doc__)
    add, known = parser.add_argument, f"a .gguf or .onnx file, {' or '.join(FROM_A_CHECKOUT)}"
    add("names", nargs="+", metavar="MODEL", help=known)
    add("--tinygrad", help="a checkout of tinygrad, for the models that are no files")
    add("--no-peer", action="store_true", help="leave tinygrad's own back end out")
    add("--seconds", type=float, default=4, help="of steps, to learn their final speed")
    add("--timeout", type=float, default=900, help="seconds for any one start")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    for name in options.names:
        if name in FROM_A_CHECKOUT:
            if not options.tinygrad or not Path(options.tinygrad, "extra/models").is_dir():
                parser.error(f"{name} needs a checkout of tinygrad, named by --tinygrad")
        elif not (name.endswith((".gguf", ".onnx")) and os.path.isfile(name)):
            parser.error(f'"{name}" is not {known}')
    return options


def main() -> int:
    options = parse_arguments()
    results = [starts(name, options) for name in options.names]
    print("seconds to the first steady step", table(results, COLUMNS), sep="\n\n")
    return int(not all("first" in result and "again" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())

"""Traces the kernels of public architectures, and lists those furthest from their floor.

A kernel is allowed 10 µs plus 5 times its floor. The exit status is 1 if one takes longer.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import private_daemon
from scripts.bench.process import Failure, Process
from scripts.bench.report import Column, Result, figure, table
from scripts.bench.sweep.architectures import ARCHITECTURES
from uopd.library import Session

ALLOWED_MICROSECONDS, ALLOWED_FLOORS = 10, 5
PASSES = "forward", "backward"


def excess(kernel: Result) -> float:
    """Its time over what it is allowed."""
    return float(kernel["us"] / (ALLOWED_MICROSECONDS + ALLOWED_FLOORS * kernel["floor_us"]))


class Case:
    """One pass of one architecture, in a process of its own."""

    def __init__(
        self, name: str, way: str, options: argparse.Namespace, socket: str, small: bool
    ) -> None:
        self.label, self.failure = f"{name} {way}", ""
        dtype = options.dtype or ("float" if small else "half")
        self.arguments = name, way == "backward", dtype, 1 if small else sys.maxsize
        # tinygrad tells apart the kernels that would share a name only within one process.
        env = {**os.environ, "DEV": "UOPD", "UOPD_SOCKET": socket, "PARALLEL": "0"}
        self.process = Process("scripts.bench.sweep.runner", self.label, env, options.timeout)

    def warm_up(self) -> None:
        try:
            self.process.ask("warm_up", *self.arguments)
        except Failure as failure:
            self.failure = str(failure)

    def measure(self) -> list[Result]:
        try:
            rows = [] if self.failure else self.process.ask("trace")
        except Failure as failure:
            rows, self.failure = [], str(failure)
        worst = max(map(excess, rows), default=0)
        print(self.failure or f"{self.label}: at worst {worst:.1f} times allowed", file=sys.stderr)
        return [{"workload": self.label, **row} for row in rows]


def sweep(options: argparse.Namespace, socket: str) -> tuple[str, list[Result], list[str]]:
    """Returns the device's name, the kernels and the failures. Cases are traced one at a time."""
    with Session(socket) as session:
        device, small = session.device.name, session.device.driver == "cpu"
    wanted = [(name, way) for name in options.names for way in options.passes]
    kernels, failures = [], []
    for first in range(0, len(wanted), options.jobs):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(options.jobs) as pool:
            cases = [Case(*each, options, socket, small) for each in wanted[first:][: options.jobs]]
            for case in cases:
                stack.callback(case.process.close)
            list(pool.map(Case.warm_up, cases))
            kernels += [kernel for case in cases for kernel in case.measure()]
            failures += [case.failure for case in cases if case.failure]
    return device, sorted(kernels, key=excess, reverse=True), failures


def report(device: str, kernels: list[Result], worst: int) -> str:
    columns: list[Column] = [
        ("kernel", lambda kernel: kernel["program"]),
        ("schedule", lambda kernel: kernel["schedule"]),
        ("µs", lambda kernel: figure(kernel["us"])),
        ("floor", lambda kernel: figure(kernel["floor_us"])),
        ("over allowed", lambda kernel: figure(excess(kernel))),
    ]
    over = sum(excess(kernel) > 1 for kernel in kernels)
    return (
        f"{device}: {over} of {len(kernels)} kernels take more than {ALLOWED_MICROSECONDS} µs plus "
        f"{ALLOWED_FLOORS} times their floor\n\n{table(kernels[:worst], columns)}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    add("--only", choices=PASSES, help="one pass; the backward one includes a forward one")
    add("--dtype", choices=("half", "float"), help="by default float on a CPU, with a batch of 1")
    add("--worst", type=int, default=20, help="list this many kernels")
    add("--jobs", type=int, default=1, help="warm up this many at once")
    add("--timeout", type=float, default=600, help="seconds for any one warm-up or trace")
    add("--json", action="store_true", help="print every kernel as JSON")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    for name in set(options.names) - set(ARCHITECTURES):
        parser.error(f'there is no architecture "{name}"; --help lists them')
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.names = options.names or list(ARCHITECTURES)
    options.passes = [options.only] if options.only else PASSES
    return options


def main() -> int:
    options = parse_arguments()
    with (
        tempfile.TemporaryDirectory(prefix="uopd-sweep-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
    ):
        device, kernels, failures = sweep(options, socket)
    if options.json:
        print(json.dumps({"device": device, "kernels": kernels, "failures": failures}))
    else:
        print(report(device, kernels, options.worst), *failures, sep="\n")
    return int(bool(failures) or any(excess(kernel) > 1 for kernel in kernels))


if __name__ == "__main__":
    sys.exit(main())

"""Times models that other people wrote, from GGUF and ONNX files, beside the usual software.

It needs the `models` extra. Each model has a daemon and empty caches of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import private_daemon
from scripts.bench.models import names
from scripts.bench.process import Failure, Process
from scripts.bench.report import Column, Result, cell, figure, table
from uopd.library import Session

PARKING_SECONDS = 0.2  # for a worker to leave the card to the next
UNTIMED = "warmup_s", "device_bytes", "error", "tokens", "losses", "peer"


class Case:
    def __init__(self, name: str, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.name, self.options = name, options
        self.result: Result = {"workload": name, "uopd": {}, "peer": {}}
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="uopd-models-"))
        env = private_daemon.cold_environment(Path(self.folder))
        socket = stack.enter_context(private_daemon.serve(options, Path(self.folder), env))
        with Session(socket) as session:
            self.device = session.device
        env |= {"DEV": "UOPD", "UOPD_SOCKET": socket} | (
            {"ALLOW_TF32": "1"} if name == "gpt2train" else {}
        )
        if options.jobs > 1:
            env.setdefault("PARALLEL", str((os.cpu_count() or 1) // options.jobs // 2))
        self.sides = {
            side: Process(
                f"scripts.bench.models.{module}", f"{name} on {side}", env, options.timeout
            )
            for side, module in (("peer", "peers"), ("uopd", "ours"))
        }
        for process in self.sides.values():
            stack.callback(process.close)

    def ask(self, side: str, method: str, *arguments: object) -> None:
        try:
            if "failure" not in self.result:
                self.result[side] |= self.sides[side].ask(method, *arguments)
        except Failure as failure:
            self.result["failure"] = str(failure)

    def prepare(self) -> None:
        options, gpu, place = self.options, self.device.driver != "cpu", (self.name, self.folder)
        self.ask(
            "peer",
            "prepare",
            *place,
            gpu,
            min(self.device.workgroups, os.cpu_count() or 1),
            options.llama_bench,
        )
        self.ask("uopd", "prepare", *place, options.tinygrad, options.chunk)

    def measure(self) -> Result:
        for side in self.sides:
            time.sleep(PARKING_SECONDS)
            self.ask(side, "measure")
        print(json.dumps(self.result), file=sys.stderr, flush=True)
        return self.result


def rows_of(result: Result) -> list[Result]:
    """One for each thing that was timed. A frozen step is set beside the peer's plain one."""
    rows = []
    for label, ours in result["uopd"].items():
        if label not in UNTIMED:
            row = {**result, "workload": f"{result['workload']}, {label}", "ours": ours}
            theirs = result["peer"].get(label.removeprefix("frozen "))
            rows.append(row | ({"theirs": theirs} if theirs else {}))
    return rows


def report(device: str, results: list[Result]) -> str:
    times: list[Column] = [
        ("uopd", lambda row: figure(row["ours"])),
        ("peer", lambda row: figure(row["theirs"])),
        ("speed", lambda row: f"{row['theirs'] / row['ours']:.2f}"),
        ("which is", lambda row: row["peer"]["peer"]),
    ]
    rest: list[Column] = [
        ("warm-up, s", cell("uopd", "warmup_s")),
        ("on the device, MB", lambda result: figure(result["uopd"]["device_bytes"] / 1e6)),
        ("error", lambda result: f"{result['uopd']['error']:.1e}"),
        ("the peer's", lambda result: f"{result['peer']['error']:.1e}"),
        ("failure", lambda result: result["failure"]),
    ]
    rows = [row for result in results for row in rows_of(result)]
    return "\n\n".join(
        (f"{device}: microseconds (medians)", table(rows, times), table(results, rest))
    )


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench models", description=__doc__)
    add, known = (
        parser.add_argument,
        [*dict.fromkeys([*names.ON_A_GPU, *names.ON_A_CPU, "tiny-q4km", "gpt2train"])],
    )
    add("names", nargs="*", metavar="NAME", help=", ".join(known))
    add("--llama-bench", default=shutil.which("llama-bench"), help="llama.cpp's, if not on PATH")
    add("--tinygrad", help="a checkout of tinygrad, whose example gpt2train is")
    add("--chunk", type=int, default=32, help="tokens of a prompt at a time; the app takes 32")
    add("--jobs", type=int, default=1, help="warm up this many at once; it distorts warm-up times")
    add("--timeout", type=float, default=900, help="seconds for any one phase of a model")
    private_daemon.add_arguments(parser)
    options = parser.parse_args(arguments)
    for name in set(options.names) - set(known):
        parser.error(f'there is no model "{name}"; --help lists them')
    if "gpt2train" in options.names and not options.tinygrad:
        parser.error("gpt2train needs --tinygrad")
    if min(options.jobs, options.chunk) < 1 or (options.socket and options.jobs > 1):
        parser.error("--jobs and --chunk must be at least 1, and with --socket --jobs no more")
    options.names = options.names or (names.ON_A_CPU if options.device == "cpu" else names.ON_A_GPU)
    return options


def main(arguments: Sequence[str]) -> int:
    options, results = parse_arguments(arguments), list[Result]()
    for first in range(0, len(options.names), options.jobs):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(options.jobs) as pool:
            cases = [Case(name, options, stack) for name in options.names[first:][: options.jobs]]
            print("warming up", ", ".join(case.name for case in cases), file=sys.stderr)
            list(pool.map(Case.prepare, cases))
            results += map(Case.measure, cases)
    print(report(cases[0].device.name, results))
    return int(any("failure" in result for result in results))

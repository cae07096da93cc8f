"""Measures what sharing a device costs, on uopd and without it.

A small job runs 1,000 times a second beside a process that loops a large one: as two clients of
uopd, and as two PyTorch processes. It also times a new process to its first result.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scripts import private_daemon
from scripts.bench.sizes import WORKLOADS
from uopd.library import Batch, Call, Session, View

RATE = 1000
LARGE = "gemm", "attention", "prompt", "endless"
FIRST_RESULT = """
import time, uopd_finder
from tinygrad import Tensor
start = time.perf_counter()
(Tensor([1.0, 2.0]) * 2 + 1).tolist()
print(time.perf_counter() - start)
"""


ENDLESS = """program endless
%0 = buffer u32 1
%1 = const i32 1000000
%2 = block i32 %1 0
%3 = thread i32 0 256
%4 = const i32 0
%5 = const u32 0
%6 = loop
%7 = load u32 %0 %4
%8 = eq bool %7 %5
end %6 %8"""


def endless() -> Callable[[], object]:
    """Starts blocks that never end, on every workgroup. A step only waits."""
    session = Session()
    view = View(session.buffer_create(4), 0, 0, 4)
    session.run(Batch([Call(session.program_create(ENDLESS), 1)], [view]))
    atexit.register(session.close)
    return lambda: time.sleep(0.01)


def build(side: str, name: str, driver: str) -> Callable[[], object]:
    if name == "endless":
        return endless()
    entry = WORKLOADS[name]
    sizes = entry.sizes | (entry.small if driver == "cpu" else {})
    if side == "torch":
        from scripts.bench import workloads_torch

        step = workloads_torch.build(name, sizes, "cpu" if driver == "cpu" else "cuda", False)
    else:
        import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
        from scripts.bench import workloads

        step = getattr(workloads, name)(**sizes).freeze()
    assert step
    return step


def play(side: str, name: str, driver: str) -> None:
    """For each number of seconds on standard input, steps that long and prints each step's time."""
    step, interval = build(side, name, driver), 1 / RATE if name == "roundtrip" else 0
    for line in sys.stdin:
        times, due = [], time.perf_counter()
        end = due + float(line)
        while (start := time.perf_counter()) < end:
            if start >= due:
                step()
                times.append(time.perf_counter() - start)
                due = start + interval
        print(json.dumps(times), flush=True)


def together(players: list[subprocess.Popen[str]], seconds: float) -> list[list[float]]:
    for player in players:
        print(seconds, file=player.stdin, flush=True)
    return [json.loads(player.stdout.readline()) for player in players if player.stdout]


def contend(side: str, large: str, driver: str, seconds: float, env: dict[str, str]) -> str:
    with contextlib.ExitStack() as stack:
        pipe, command = (
            subprocess.PIPE,
            [sys.executable, "-m", "scripts.bench.sharing", "--play", side],
        )
        small, busy = (
            stack.enter_context(
                subprocess.Popen(
                    [*command, name, driver], env=env, stdin=pipe, stdout=pipe, text=True
                )
            )
            for name in ("roundtrip", large)
        )
        for _ in range(3):
            together([small, busy], seconds / 3)  # until both are compiled, and have their tiers
        (small_alone,), (busy_alone,) = together([small], seconds), together([busy], seconds)
        small_beside, busy_beside = together([small, busy], seconds)
    latencies = (*np.percentile(small_alone, [50, 99]), *np.percentile(small_beside, [50, 99]))
    kept = f"{len(busy_beside) / len(busy_alone):.0%}"
    cells = [side, large, *(f"{latency * 1e6:,.0f}" for latency in latencies)]
    cells += [f"{len(small_beside) / seconds:,.0f}", kept]
    if large == "endless":  # which neither rests nor gets anywhere
        cells[2] = cells[3] = cells[-1] = ""
    return f"| {' | '.join(cells)} |"


def first_result(device: str, env: dict[str, str]) -> float:
    """The median, once caches are warm."""
    command, env = (
        [sys.executable, "-c", FIRST_RESULT],
        {**env, "DEV": device},
    )
    return statistics.median(
        [float(subprocess.check_output(command, env=env)) for _ in range(4)][1:]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each measurement")
    parser.add_argument("--beside", nargs="+", default=LARGE, choices=LARGE, help="the large jobs")
    parser.add_argument("--play", nargs=3, help=argparse.SUPPRESS)
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    if options.play:
        play(*options.play)
        return
    with (
        tempfile.TemporaryDirectory(prefix="uopd-sharing-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
    ):
        env = {**os.environ, "UOPD_SOCKET": socket, "DEV": "UOPD"}
        with Session(socket) as session:
            device = session.device
        print(f"{device.name}; the small job's times are in µs\n")
        print(
            "| | large job | alone | p99 | beside | p99 | a second | the large one keeps |\n"
            + "| --- " * 8
            + "|"
        )
        rows = [("uopd", large) for large in options.beside]
        rows += [("torch", "gemm")] * bool(
            "gemm" in options.beside and importlib.util.find_spec("torch")
        )
        for row in rows:
            print(contend(*row, device.driver, options.seconds, env), flush=True)
        peer = private_daemon.PEERS[device.driver]
        print("\nA new process's first result, after its imports:")
        for name in ("UOPD", peer):
            print(f"DEV={name}: {first_result(name, env) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()

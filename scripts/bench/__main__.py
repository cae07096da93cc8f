"""Times workloads on uopd and on tinygrad's own back end for the same hardware.

Each back end has a live process for each workload, and they take turns, so that both meet the same
machine. Compile caches start empty. The whole outputs of a warm, replayed step must agree.
With `models` as the first argument, it times GGUF and ONNX files beside other software.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from scripts import private_daemon
from scripts.bench.models import race
from scripts.bench.process import Failure, Process
from scripts.bench.report import Result, report
from scripts.bench.sizes import GROUPS, REFERENCE, WORKLOADS
from uopd.library import Session, UopdError

TURNS, TURN_STEPS, TURN_SECONDS = 5, 20, 0.4
SETTLING_STEPS = 12
DEVICE_STEPS = 5
CONTENDERS = ("uopd", "peer", "frozen", "beam", "torch")


class Bench:
    """What all workloads share."""

    def __init__(self, options: argparse.Namespace, folder: Path, env: dict[str, str]) -> None:
        self.options, self.folder, self.env = options, folder, env
        with Session(env["UOPD_SOCKET"]) as session:
            self.device = session.device
        self.peer = private_daemon.PEERS[self.device.driver]
        self.small = options.sizes == "small" or (not options.sizes and self.peer == "CPU")

    def status(self) -> dict[str, Any]:
        with Session(self.env["UOPD_SOCKET"]) as session:
            return session.status()

    def wait_until(self, key: str, value: object, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self.status()[key] != value and time.monotonic() < end:
            time.sleep(0.02)

    def start(self, contender: str) -> Process:
        env = {**self.env, "DEV": "UOPD" if contender == "uopd" else self.peer}
        if contender == "beam":
            env["JITBEAM"] = "2"
        elif not self.options.cache:
            env["CACHELEVEL"] = "0"
        if self.options.jobs > 1:
            env.setdefault("PARALLEL", str((os.cpu_count() or 1) // self.options.jobs // 2))
        return Process("scripts.bench.runner", contender, env, self.options.timeout)


class Contest:
    """One workload on every contender."""

    def __init__(self, bench: Bench, name: str) -> None:
        self.bench, self.entry = bench, WORKLOADS[name]
        self.sizes = self.entry.sizes | (self.entry.small if bench.small else {})
        self.result: Result = {"workload": name, "sizes": self.sizes}
        self.processes: dict[str, Process] = {}
        self.repeats = name != "explore"  # whether a step runs the same kernels as the last

    def warm_up(self, contender: str) -> None:
        process = self.processes[contender] = self.bench.start(contender)
        if contender == "torch":
            device = "cpu" if self.bench.peer == "CPU" else "cuda"
            compiled = self.bench.options.torch == "compile"
            seconds = process.ask("warm_up_torch", self.entry.builder, self.sizes, device, compiled)
        else:
            seconds = process.ask("warm_up", self.entry.builder, self.sizes)
        if seconds is None:
            self.processes.pop(contender).close()
        else:
            self.result[contender] = {"warmup_s": seconds}
        if contender == "uopd":
            start = time.monotonic()
            self.bench.wait_until("compiling", 0, self.bench.options.timeout)
            self.result[contender]["settling_s"] = time.monotonic() - start

    def measure(self) -> None:
        self.take_turns(self.settle())
        for contender in {"uopd", "peer"} & set(self.processes) if self.repeats else ():
            self.bench.wait_until("parked", True, 1)
            seconds = self.processes[contender].ask("device_seconds", DEVICE_STEPS)
            self.result[contender]["device_us"] = np.median(seconds) * 1e6
        if "frozen" in self.bench.options.only and "uopd" in self.processes:
            self.measure_frozen(self.processes["uopd"])

    def settle(self) -> float:
        """Steps all alike until the daemon has compiled what it means to, and compares outputs.
        Returns the seconds of the slowest contender's last step."""
        for _ in range(SETTLING_STEPS):
            before = self.bench.status()
            slowest = max(process.ask("steps", 1)[0] for process in self.processes.values())
            self.bench.wait_until("compiling", 0, self.bench.options.timeout)
            after = self.bench.status()
            interpreted = after["items"]["interpreted"] > before["items"]["interpreted"]
            if not self.repeats or (not interpreted and after["compiles"] == before["compiles"]):
                break
        if {"uopd", "peer"} <= set(self.processes):
            self.compare_outputs()
        return float(slowest)

    def compare_outputs(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.bench.folder) as folder:
            ours, theirs = (
                self.processes[contender].ask("save_outputs", f"{folder}/{contender}")
                for contender in ("uopd", "peer")
            )
            pairs = zip(ours, theirs, strict=True)
            worst = float(np.max([difference(*pair, self.entry.by_norm) for pair in pairs]))
        tolerance = self.entry.tolerance
        self.result |= {"difference": worst, "tolerance": tolerance, "agrees": worst <= tolerance}

    def take_turns(self, slowest: float) -> None:
        steps = max(2, min(TURN_STEPS, int(TURN_SECONDS / slowest)))
        turns: dict[str, list[Any]] = {contender: [] for contender in self.processes}
        for _ in range(TURNS):
            for contender, process in self.processes.items():
                if contender != "uopd":  # or it would share the device with the worker
                    self.bench.wait_until("parked", True, 1)
                turns[contender].append(process.ask("turn", steps))
        for contender, taken in turns.items():
            counts = Counter(steps=steps * TURNS)
            for turn in taken:
                counts.update(turn["counts"])
            self.result[contender] |= summary([s for turn in taken for s in turn["seconds"]])
            self.result[contender]["counts"] = dict(counts)

    def measure_frozen(self, process: Process) -> None:
        if not process.ask("freeze"):
            return
        process.ask("steps", SETTLING_STEPS)
        self.bench.wait_until("compiling", 0, self.bench.options.timeout)
        self.result["frozen"] = summary(process.ask("many_steps"))
        tokens = process.ask("loop", 16 if self.bench.small else 256) or {}
        self.result["frozen"] |= {f"{way}_us": seconds * 1e6 for way, seconds in tokens.items()}

    def attempt(self, action: Any, *arguments: str) -> None:
        try:
            if "failure" not in self.result:
                action(*arguments)
        except (Failure, UopdError) as failure:
            self.result["failure"] = str(failure)


def summary(seconds: list[float]) -> dict[str, float]:
    median, p99 = np.percentile(seconds, [50, 99]) * 1e6
    return {"median_us": median, "p99_us": p99}


def difference(ours_path: str, theirs_path: str, by_norm: bool = False) -> float:
    """The size of the difference over that of theirs. Integers must be equal; a NaN is no match."""
    ours, theirs = np.load(ours_path), np.load(theirs_path)
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    ours, theirs = ours.astype(np.float32, copy=False), theirs.astype(np.float32, copy=False)
    apart, whole = (
        float(np.linalg.norm(x, 2 if by_norm else np.inf)) for x in (ours - theirs, theirs)
    )
    return apart / max(whole, 1e-30)


def run_group(bench: Bench, names: list[str]) -> list[Result]:
    """Warms the workloads up side by side, and then times them one by one."""
    contests = [Contest(bench, name) for name in names]
    contenders = [contender for contender in bench.options.only if contender != "frozen"]
    print(f"warming up {', '.join(names)}", file=sys.stderr)
    try:
        with ThreadPoolExecutor(len(names) * len(contenders) if len(names) > 1 else 1) as pool:
            pairs = [(contest, contender) for contest in contests for contender in contenders]
            list(pool.map(lambda pair: pair[0].attempt(pair[0].warm_up, pair[1]), pairs))
        for contest in contests:
            if contest.processes:
                contest.attempt(contest.measure)
            print(progress(contest.result), file=sys.stderr)
    finally:
        with ThreadPoolExecutor() as pool:
            pool.map(Process.close, [p for contest in contests for p in contest.processes.values()])
    return [contest.result for contest in contests]


def progress(result: Result) -> str:
    times = {name: result.get(name, {}).get("median_us") for name in CONTENDERS}
    parts = [f"{name} {median:,.0f} µs" for name, median in times.items() if median]
    return f"{result['workload']}: {', '.join(parts)} {result.get('failure', '')}".rstrip()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=", ".join([*WORKLOADS, *GROUPS]))
    add("--only", default="uopd,peer,frozen", help=f"some of {','.join(CONTENDERS)}")
    add("--beam", action="store_true", help="also the peer with JITBEAM=2 (minutes each)")
    add("--torch", choices=("graph", "compile"), help="also PyTorch: in graphs, or compiled too")
    add("--sizes", choices=("full", "small"), help="by default small on a CPU")
    add("--jobs", type=int, default=1, help="warm up this many at once; it distorts warm-up times")
    add("--cache", type=Path, help="keep compile caches in this folder, and use what is there")
    add("--timeout", type=float, default=600, help="seconds for any one phase of a workload")
    add("--json", action="store_true", help="print JSON, and the tables to standard error")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    options.names = [n for name in options.names or REFERENCE for n in GROUPS.get(name, [name])]
    chosen = options.only.split(",") + ["beam"] * options.beam + ["torch"] * bool(options.torch)
    for name in set(options.names) - set(WORKLOADS) | set(chosen) - set(CONTENDERS):
        parser.error(f'there is no workload or contender "{name}"; --help lists them')
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.only = [c for c in CONTENDERS if c in chosen or (c == "uopd" and "frozen" in chosen)]
    return options


def main() -> int:
    options, results = parse_arguments(), []
    with tempfile.TemporaryDirectory(prefix="uopd-bench-") as name:
        folder = Path(name)
        env = private_daemon.cold_environment((options.cache or folder).absolute())
        with private_daemon.serve(options, folder, env) as socket:
            bench = Bench(options, folder, {**env, "UOPD_SOCKET": socket})
            for first in range(0, len(options.names), options.jobs):
                results += run_group(bench, options.names[first : first + options.jobs])
    tables = report(bench.device.name, bench.peer, results)
    print(tables, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({"device": bench.device.name, "peer": bench.peer, "results": results}))
    return int(any("failure" in result or not result.get("agrees", True) for result in results))


if __name__ == "__main__":
    sys.exit(race.main(sys.argv[2:]) if sys.argv[1:2] == ["models"] else main())

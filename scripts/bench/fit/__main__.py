"""Fits the cost formula's rates to a GPU, and prints their row for backend/schedules/rates.py.

It times layers under several schedules each, and finds the rates whose estimates come nearest.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from scripts import private_daemon
from scripts.bench.fit.layers import TRIALS
from scripts.bench.process import Process
from uopd.backend.analysis.chip import Chip
from uopd.backend.schedules.cost import Phase, Work
from uopd.backend.schedules.rates import Rates
from uopd.library import Session

STEPS = 2, 1.4, 1.2, 1.1, 1.03  # factors by which a rate is tried higher and lower
RELUCTANCE = 0.5  # what a default counts for, in timings


class Timing(NamedTuple):
    work: Work
    cycles: float
    least: float  # the cycles that its bytes and operations take at the device's ceilings

    def error(self, rates: Rates) -> float:
        """Returns the logarithm of the estimate over the truth."""
        return math.log(max(self.work.cycles_at(rates), self.least) / self.cycles)


def is_possible(rates: Rates) -> bool:
    return rates.overlap >= 1 and max(rates.matrix_share, rates.vector_share) <= 1


def fitted(timings: list[Timing]) -> Rates:
    """Changes one rate at a time, for as long as the squares of the errors get smaller. A rate
    that the timings say little about stays near its default."""

    def loss(rates: Rates) -> float:
        moves = (math.log(new / old) for new, old in zip(rates, Rates(), strict=True))
        errors = (timing.error(rates) for timing in timings)
        return sum(error**2 for error in errors) + RELUCTANCE * sum(move**2 for move in moves)

    best = Rates()
    for step in STEPS:
        before = None
        while best != before:
            before = best
            for name in Rates._fields:
                values = (getattr(best, name) * factor for factor in (1, step, 1 / step))
                tried = (best._replace(**{name: value}) for value in values)
                best = min(filter(is_possible, tried), key=loss)
    return best


def measured(options: argparse.Namespace, socket: str) -> dict[str, Any]:
    """Processes warm up side by side, and then take turns."""
    env = {**os.environ, "DEV": "UOPD", "UOPD_SOCKET": socket, "PARALLEL": "0"}
    numbers, jobs = range(len(TRIALS)), options.jobs
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(jobs) as pool:
        runners = [Process("scripts.bench.fit.runner", "fit", env, 600) for _ in range(jobs)]
        for runner in runners:
            stack.callback(runner.close)
        list(pool.map(lambda job: runners[job].ask("warm_up", [*numbers[job::jobs]]), range(jobs)))
        traces = [runners[number % jobs].ask("measure", number) for number in numbers]
    with Session(socket) as session:
        return {"hertz": session.status()["figures"]["cycles_per_second"], "traces": traces}


def timings_in(found: dict[str, Any]) -> list[Timing]:
    """Takes the longest kernel of each trial, since the others may run beside one another."""
    timings, megahertz = [], found["hertz"] / 1e6
    for rows in found["traces"]:
        row = max(rows, key=lambda each: each["us"])
        if "work" in row:
            chip, blocks, phases, start = row["work"]
            work = Work(Chip.parse(chip), blocks, tuple(map(Phase._make, phases)), Phase(*start))
            timings.append(Timing(work, row["us"] * megahertz, row["floor_us"] * megahertz))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="warm up in this many processes")
    parser.add_argument("--save", type=Path, help="also write the timings to this file, as JSON")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="uopd-fit-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
    ):
        found = measured(options, socket)
    if options.save:
        options.save.write_text(json.dumps(found))
    timings = timings_in(found)
    rates = fitted(timings)
    error = math.exp(statistics.median(abs(timing.error(rates)) for timing in timings))
    print(f"# Half of {len(timings)} kernels are within a factor of {error:.2f}.")
    figures = ", ".join(f"{name}={value:.3g}" for name, value in rates._asdict().items())
    print(f'"{timings[0].work.chip.architecture}": Rates({figures}),')


if __name__ == "__main__":
    main()

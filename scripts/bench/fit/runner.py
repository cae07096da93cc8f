"""Runs some of the trials for the fit, in a process of its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from tinygrad import Context, Tensor

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts.bench.fit.layers import TRIALS, Trial
from scripts.bench.process import answer
from scripts.bench.tracing import traced
from uopd.backend.schedules import cost
from uopd.frozen import Frozen

NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32) / 8


def frozen(trial: Trial) -> Frozen:
    arrays = map(np.resize, (NOISE.astype(each) for each in trial.dtypes), trial.shapes)
    inputs = [Tensor(array).realize() for array in arrays]
    kept: list[Tensor] = []

    def compute() -> None:
        kept[:] = [trial.compute(*inputs).contiguous().realize()]

    with Context(UOPD_FORCE=trial.force, UOPD_WITHOUT="cache"):
        return uopd.freeze(compute)


class Runner:
    def __init__(self) -> None:
        self.steps: dict[int, tuple[Frozen, dict[str, cost.Work]]] = {}

    def warm_up(self, numbers: list[int]) -> None:
        for number in numbers:
            cost.estimates.clear()
            step = frozen(TRIALS[number])
            self.steps[number] = step, dict(cost.estimates)

    def measure(self, number: int) -> list[dict[str, Any]]:
        """Gives each kernel's row of the trace, with its estimate if that is known."""
        step, estimates = self.steps[number]
        rows: list[dict[str, Any]] = traced(step, 0.02)
        for row in rows:
            if work := estimates.get(row["schedule"]):
                row["work"] = str(work.chip), work.blocks, work.phases, work.start
        return rows


if __name__ == "__main__":
    answer(Runner())

"""Runs one architecture for the sweep, in a process of its own."""

from __future__ import annotations

from typing import Any

from tinygrad import Tensor, dtypes

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts.bench.process import answer
from scripts.bench.sweep.architectures import ARCHITECTURES
from scripts.bench.sweep.layers import Layers
from scripts.bench.tracing import traced

TRACED_SECONDS = 0.05
COMPILING_STEPS = 3  # a stored batch waits for its code from then on


class Runner:
    def warm_up(self, name: str, backward: bool, dtype: str, most_batch: int) -> None:
        net = Layers(getattr(dtypes, dtype), most_batch)
        kept: list[Tensor] = []

        def step() -> None:
            net.start(training=backward)
            results = list(ARCHITECTURES[name](net))
            if backward:
                losses = [(y * net.constant(*map(int, y.shape))).float().sum() for y in results]
                results = sum(losses[1:], losses[0]).gradient(*net.learnt)
            kept[:] = [result.contiguous() for result in results]

        def realized_step() -> None:
            step()
            Tensor.realize(*kept)

        step()  # makes the weights, and runs nothing else
        self.step = uopd.freeze(realized_step)
        for _ in range(COMPILING_STEPS):
            self.step()

    def trace(self) -> Any:
        return traced(self.step, TRACED_SECONDS)


if __name__ == "__main__":
    answer(Runner())

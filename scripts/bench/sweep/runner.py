"""Runs one architecture for the sweep, in a process of its own."""

from __future__ import annotations

import json
import subprocess
import tempfile
from typing import Any

from tinygrad import Tensor, dtypes

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts import private_daemon
from scripts.bench.process import answer
from scripts.bench.sweep.architectures import ARCHITECTURES
from scripts.bench.sweep.layers import Layers

TRACED_SECONDS, TRACED_STEPS = 0.05, 4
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
        self.session = self.step.session
        for _ in range(COMPILING_STEPS):
            self.step()

    def trace(self, seconds: float = TRACED_SECONDS) -> Any:
        """The summary of `uopd trace`, for long enough to hold several steps."""
        private_daemon.settle(self.session, self.step)
        with tempfile.TemporaryDirectory() as folder, open(f"{folder}/rows", "w+") as rows:
            flags = "--json", f"--seconds={seconds}"
            command = [private_daemon.binary(), "trace", f"{folder}/trace.json", *flags]
            steps = 0
            with subprocess.Popen(command, stdout=rows) as tracer:
                while tracer.poll() is None:
                    self.step()
                    self.session.synchronize()
                    steps += 1
            rows.seek(0)
            return json.load(rows) if steps >= TRACED_STEPS else self.trace(seconds * TRACED_STEPS)


if __name__ == "__main__":
    answer(Runner())

"""Runs one workload on one back end for the benchmark, in a process of its own."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters, Tensor
from tinygrad.helpers import Context

import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts.bench import workloads
from scripts.bench.process import answer
from uopd.backend.connection import connection_of

WARM_UP_STEPS = 7
FROZEN_STEPS, FROZEN_SECONDS = 2000, 1.0


def seconds_of(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class Runner:
    def warm_up(self, builder: str, sizes: dict[str, Any]) -> float:
        """Builds the workload and makes its first steps. Returns how long all that took."""
        start = time.perf_counter()
        Tensor.manual_seed(0)
        self.workload: workloads.Workload = getattr(workloads, builder)(**sizes)
        self.step: Callable[[], object] = self.workload.step
        self.steps(WARM_UP_STEPS)
        return time.perf_counter() - start

    def warm_up_torch(self, *arguments: Any) -> float | None:
        from scripts.bench import workloads_torch

        start = time.perf_counter()
        if (step := workloads_torch.build(*arguments)) is None:
            return None
        self.step = step
        return time.perf_counter() - start

    def steps(self, count: int) -> list[float]:
        return [seconds_of(self.step) for _ in range(count)]

    def turn(self, count: int) -> dict[str, Any]:
        """Timed steps, and what the daemon counted. An untimed one first wakes the device."""
        self.step()
        before = self.counters()
        seconds = self.steps(count)
        counts = {name: value - before[name] for name, value in self.counters().items()}
        return {"seconds": seconds, "counts": counts}

    def counters(self) -> dict[str, int]:
        if Device.DEFAULT != "UOPD":
            return {}
        status = connection_of(Device.DEFAULT).session.status()
        return {"launches": status["launches"], "compiles": status["compiles"], **status["items"]}

    def device_seconds(self, count: int) -> list[float]:
        """What DEBUG=2 reports for a step."""
        seconds = []
        with Context(DEBUG=2), contextlib.redirect_stdout(io.StringIO()):
            for _ in range(count):
                GlobalCounters.reset()
                self.step()
                seconds.append(GlobalCounters.time_sum_s)
        return seconds

    def save_outputs(self, prefix: str) -> list[str]:
        outputs = self.workload.outputs()
        paths = [f"{prefix}-{number}.npy" for number in range(len(outputs))]
        for path, output in zip(paths, outputs, strict=True):
            np.save(path, output.numpy().reshape(-1))
        return paths

    def freeze(self) -> bool:
        """Makes the frozen step the one that is timed from now on, if there is one."""
        frozen = self.workload.freeze()
        self.step = frozen or self.step
        return frozen is not None

    def many_steps(self) -> list[float]:
        """Enough for a 99th percentile, time allowing."""
        self.step()
        end, seconds = time.perf_counter() + FROZEN_SECONDS, self.steps(5)
        while len(seconds) < FROZEN_STEPS and time.perf_counter() < end:
            seconds.append(seconds_of(self.step))
        return seconds

    def loop(self, count: int) -> dict[str, float] | None:
        return self.workload.loop(count) if isinstance(self.workload, workloads.Decode) else None


if __name__ == "__main__":
    answer(Runner())

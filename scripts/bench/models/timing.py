"""What both sides of the models' benchmark have in common."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

WARM_SECONDS, TIMED_SECONDS, LEAST_STEPS = 0.2, 0.4, 3


def relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def median_us(step: Callable[[], object], seconds: float) -> float:
    marks = [time.perf_counter()]
    while len(marks) <= LEAST_STEPS or marks[-1] - marks[0] < seconds:
        step()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks).tolist()) * 1e6


class Steps:
    def __init__(self) -> None:
        self.steps: dict[str, Callable[[], object]] = {}

    def measure(self) -> dict[str, Any]:
        found = {}
        for label, step in self.steps.items():
            median_us(step, WARM_SECONDS)
            found[label] = median_us(step, TIMED_SECONDS)
        return found

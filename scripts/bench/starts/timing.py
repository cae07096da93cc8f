"""Times one start, in a process of its own, and samples its stack to see whose time that is."""

from __future__ import annotations

import statistics
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

from scripts.bench.process import answer

SAMPLE_SECONDS = 0.02
# The sampler waits this long for the interpreter, unless a call to C lets go of it first. With
# Python's usual 5 ms, a script that calls the daemon more often than that seems to do nothing else.
SWITCH_SECONDS = 1e-4
CAPTURED_STEPS = 4  # by then a TinyJit replays
WINDOW_SECONDS, LEAST_WINDOW_STEPS = 0.05, 3
TOLERANCE = 1.05

# uopd's parts of a start. A sample belongs to the first whose file is on the stack.
OWN_PARTS = {
    "uopd/library.py": "daemon",
    "multiprocessing/pool.py": "pool",
    "uopd/backend/compiler.py": "compiler",
    "uopd/backend/tinygrad/early_programs.py": "compiler",
}


def part_of(frame: FrameType) -> str:
    files = " ".join(each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return next((part for file, part in OWN_PARTS.items() if file in files), "rest")


def first_steady(seconds: Sequence[float]) -> int:
    """Finds the first step that is, with those just after it, near the speed of the last ones."""
    final = statistics.median(seconds[-max(len(seconds) // 4, 1) :])
    window = max(round(WINDOW_SECONDS / final), LEAST_WINDOW_STEPS)
    for number, own in enumerate(seconds):
        if max(own, statistics.median(seconds[number : number + window])) <= TOLERANCE * final:
            return number
    return len(seconds) - 1


class Start:
    def __init__(self) -> None:
        self.samples: list[tuple[float, str]] = []  # when each was taken, and what it found
        self.ended = threading.Event()

    def sample(self, thread: int) -> None:
        while not self.ended.wait(SAMPLE_SECONDS):
            self.samples.append((time.perf_counter(), part_of(sys._current_frames()[thread])))

    def measure(self, name: str, checkout: str | None, steady_seconds: float) -> dict[str, Any]:
        """Steps on for `steady_seconds` after the capture, to learn the final speed."""
        sys.setswitchinterval(SWITCH_SECONDS)
        began = time.perf_counter()
        threading.Thread(target=self.sample, args=[threading.get_ident()], daemon=True).start()
        from scripts.bench.starts.models import step_of

        step, ends, seconds = step_of(name, checkout), list[float](), list[float]()
        while len(ends) <= CAPTURED_STEPS or ends[-1] < ends[CAPTURED_STEPS - 1] + steady_seconds:
            before = time.perf_counter()
            step()
            ends.append(time.perf_counter())
            seconds.append(ends[-1] - before)
        self.ended.set()
        steady = ends[first_steady(seconds)]
        spent, last = dict.fromkeys(OWN_PARTS.values(), 0.0), began
        for at, part in self.samples:
            if at <= steady and part in spent:
                spent[part] += at - last
            last = at
        final_us = statistics.median(seconds[len(seconds) // 2 :]) * 1e6
        return {"seconds": steady - began, "own": sum(spent.values()), "step_us": final_us, **spent}


if __name__ == "__main__":
    answer(Start())

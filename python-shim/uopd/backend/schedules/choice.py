"""The schedules of each kind of device.

A schedule is a module here with a function `candidates(kernel, chip)`. It offers none for a kernel
that is not of its kind, and raises UnsupportedError to say why it cannot take one that is.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.schedules import cost, plain
from uopd.backend.schedules.cost import Candidate


class Schedule(NamedTuple):
    module: str
    on_gpu: bool
    switch: str  # its name in UOPD_WITHOUT
    least_work: int = 0  # for less it has nothing to gain, and a new process need not import it


SCHEDULES = [
    Schedule("plain", True, "flat"),
    Schedule("reduce", True, "rows"),
    Schedule("elementwise", True, "elements", 1 << 12),
    Schedule("gemv", True, "streams", 1 << 16),
    Schedule("scatter", True, "scatter", 1 << 18),
    Schedule("matmul_waves", True, "tiles", 1 << 22),
    Schedule("matmul_warpgroups", True, "tiles", 1 << 22),
    Schedule("matmul_direct", True, "tiles", 1 << 20),
    Schedule("plain", False, "gangs"),
    Schedule("simd", False, "gangs", 64),
    Schedule("scatter", False, "scatter", 1 << 18),
    Schedule("simd_matmul", False, "gangs", 1 << 12),
    Schedule("simd_gemv", False, "streams", 1 << 16),
]


def offers(kernel: Kernel, chip: Chip, refusals: list[str]) -> Iterator[Candidate]:
    for module, on_gpu, switch, least_work in SCHEDULES:
        if on_gpu == chip.is_gpu and chip.has(switch) and chip.pays(kernel.work, least_work):
            try:
                yield from importlib.import_module(f"{__package__}.{module}").candidates(
                    kernel, chip
                )
            except UnsupportedError as reason:
                refusals.append(f"not {module}: {reason}")


@functools.lru_cache(maxsize=4096)
def cycles(sink: UOp, chip: Chip) -> float:
    """Estimates a kernel in the schedule that it would get."""
    kernel = Kernel(sink)
    floor, least = cost.of_memory(kernel, chip), plain.of_tinygrad(kernel, chip).cycles
    for candidate in offers(kernel, chip, []):
        least = min(least, candidate.cycles)
        if least <= floor:
            break
    return max(least, floor)

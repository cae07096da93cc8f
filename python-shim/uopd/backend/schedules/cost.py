"""Defines what a schedule offers, and the parts of a cost that schedules have in common.

A cost is a rough count of cycles, from a kernel's start to its end, at its largest sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import footprint, slope
from uopd.backend.analysis.chip import SECTOR_BYTES, THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.ir.values import Program
from uopd.backend.schedules.ranking import family_of

TRANSCENDENTAL = dict.fromkeys((Ops.EXP2, Ops.LOG2, Ops.SIN), 16)  # in simple instructions

# These describe a GPU.
FETCHED_BYTES = 56  # that a workgroup reads from the chip's cache in a cycle
NEAR_BYTES = 128  # that it reads from its own cache in a cycle
NEAR_CACHE_BYTES = 64 << 10  # the size of its own cache
WAIT_CYCLES = 3000  # between kernels that depend on one another, if the chip's wait is 1,000 ns
TRIP_CYCLES = 600  # that a wait for memory takes
TRIPS_AT_ONCE = 4  # how many such waits a thread overlaps


class Candidate(NamedTuple):
    """A candidate is one way to run a kernel. Its `write` gives a whole program, or a sink for
    tinygrad to lower, and may still refuse."""

    name: str
    cycles: float
    write: Callable[[], Program | UOp]

    @property
    def names(self) -> tuple[str]:
        return (self.name,)

    @property
    def family(self) -> str:
        """Candidates that differ only in their sizes are refused for the same reasons."""
        return family_of(self.name)


def of_memory(kernel: Kernel, chip: Chip) -> float:
    """Returns the cycles that it takes to move each byte once, which no schedule can beat."""
    moved: dict[tuple[UOp, bool], int] = {}
    for access in kernel.accesses:
        key = access.src[0], access in kernel.reads
        moved[key] = max(moved.get(key, 0), footprint(access))
    return sum(moved.values()) / (chip.memory_bytes * chip.workgroups)


def of_wait(chip: Chip) -> float:
    """Returns the cycles that pass between two kernels, if one depends on the other."""
    return WAIT_CYCLES * chip.wait_ns / 1000


def of_staging(elements: int, chip: Chip) -> float:
    """Returns the cycles spent on filling a stage. TMA does that in the background. Without it,
    each thread loads an element at a time."""
    return TRIP_CYCLES * elements / THREADS if chip.lacks_tma else 0


def of_threads(
    kernel: Kernel,
    chip: Chip,
    held: Mapping[UOp, int],
    splits: int = 1,
    width: int = 1,
    along: UOp | None = None,
    block: int = 1,
) -> float:
    """Returns the cycles of a GPU schedule that uses no tiles.

    A thread holds `held` results along some axes, and reads one part in `splits` of their terms,
    `width` at a time. Neighbouring threads differ `along` an axis, and `block` of them make a
    block.
    """
    threads = kernel.results * splits // math.prod(held.values())

    def times(uop: UOp) -> float:
        """Returns how often a thread computes a uop."""
        own = math.prod(count for axis, count in held.items() if axis in uop.ranges)
        return own * max(kernel.terms(uop) / splits, 1)

    instructions = trips = fetching = 0.0
    for uop in kernel.values:
        if uop.op in GroupOp.Elementwise:
            simple = 2 if dtypes.is_int(uop.dtype) else 1
            instructions += times(uop) * TRANSCENDENTAL.get(uop.op, simple)
    for access in kernel.accesses:
        step = slope(access.src[1], along) if along is not None else 0
        moved = min(max(step, 1 / 32) * access.dtype.itemsize, SECTOR_BYTES)
        near = footprint(access) <= NEAR_CACHE_BYTES
        fetching += times(access) * moved / (NEAR_BYTES if near else FETCHED_BYTES)
        gates = access.src[1].get_valid().ranges  # a load with a gate of its own takes one element
        lanes = 1 if along in gates else width
        is_vector = step <= 1 and access.dtype.itemsize > 1
        accessing = 3 / lanes if is_vector else 3
        gating = 3 * len(gates) / lanes
        instructions += times(access) * (accessing + gating)
        trips = max(trips, kernel.terms(access) / splits / lanes)
    busy = min(max(threads / chip.workgroups, WAVE, block), THREADS)
    working = busy * max(instructions / chip.vector_multiply_adds, fetching)
    waiting = TRIP_CYCLES * math.ceil(trips / TRIPS_AT_ONCE)
    return math.ceil(threads / chip.threads) * math.hypot(working, waiting)

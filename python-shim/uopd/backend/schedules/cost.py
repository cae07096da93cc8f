"""The one formula for the cycles that a kernel takes, from its start to its end.

A schedule only counts its work, at the kernel's largest sizes. A block goes through *phases*. The
kinds of work within a phase overlap, so the slowest of them counts most. The phases add up, and so
do the rounds in which workgroups take the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import footprint, slope
from uopd.backend.analysis.chip import SECTOR_BYTES, THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.ir.values import Program
from uopd.backend.schedules.ranking import family_of
from uopd.backend.schedules.rates import FITTED, Rates

# In simple instructions.
COSTLY = {Ops.EXP2: 16, Ops.LOG2: 16, Ops.SIN: 16, Ops.THREEFRY: 128}

# These describe a GPU.
NEAR_CACHE_BYTES = 64 << 10  # the size of a workgroup's own cache
NEAR_SHARE = 0.5  # of a far load's time that one from there takes, in the queue that all share
WAIT_CYCLES = 3000  # between kernels that depend on one another, if the chip's wait is 1,000 ns
TRIPS_AT_ONCE = 4  # how many waits for memory a thread overlaps


class Phase(NamedTuple):
    """What all of a block's threads do together."""

    multiply_adds: float = 0  # on the matrix units
    instructions: float = 0  # of single threads on a GPU, and of whole vectors on a CPU
    near_bytes: float = 0  # of local memory, or of the workgroup's own cache
    fetched_bytes: float = 0
    written_bytes: float = 0
    trips: float = 0  # waits for memory, one after another
    barriers: float = 0

    def times(self, count: float) -> Phase:
        return Phase(*[each * count for each in self])

    def cycles(self, chip: Chip, rates: Rates) -> float:
        issued = rates.vector_share * chip.vector_multiply_adds if chip.is_gpu else 1
        times = (
            self.multiply_adds / (rates.matrix_share * chip.matrix_multiply_adds),
            self.instructions / issued,
            self.near_bytes / rates.near_bytes,
            self.fetched_bytes / rates.fetched_bytes + self.written_bytes / rates.written_bytes,
            self.trips * rates.trip_cycles + self.barriers * rates.barrier_cycles,
        )
        return math.pow(sum([time**rates.overlap for time in times if time]), 1 / rates.overlap)


class Work(NamedTuple):
    chip: Chip
    blocks: int
    phases: tuple[Phase, ...]  # of each block
    start: Phase = Phase()  # of each workgroup, once

    @property
    def cycles(self) -> float:
        return self.cycles_at(FITTED.get(self.chip.architecture, Rates()))

    def cycles_at(self, rates: Rates) -> float:
        block = sum([phase.cycles(self.chip, rates) for phase in self.phases])
        rounds: int = ceildiv(self.blocks, self.chip.workgroups)
        return self.start.cycles(self.chip, rates) + rounds * block

    @property
    def cycles_of_block(self) -> float:
        return Work(self.chip, 1, self.phases).cycles


estimates: dict[str, Work] = {}  # for fitting: the latest of each schedule that was taken


class Candidate(NamedTuple):
    """A candidate is one way to run a kernel. Its `write` gives a whole program, or a sink for
    tinygrad to lower, and may still refuse."""

    name: str
    work: Work
    write: Callable[[], Program | UOp]

    @property
    def cycles(self) -> float:
        return self.work.cycles

    @property
    def names(self) -> tuple[str]:
        return (self.name,)

    @property
    def family(self) -> str:
        """Candidates that differ only in their sizes are refused for the same reasons."""
        return family_of(self.name)


def on_cores(chip: Chip, instructions: float) -> Work:
    """Returns work that each core of a CPU has as much of."""
    return Work(chip, 1, (Phase(instructions=instructions),))


def of_memory(kernel: Kernel, chip: Chip) -> float:
    """Returns the cycles that it takes to move each byte once, which no schedule can beat."""
    moved: dict[tuple[UOp, bool], int] = {}
    for access in kernel.accesses:
        key = access.src[0], access in kernel.reads
        moved[key] = max(moved.get(key, 0), footprint(access))
    return of_bytes(sum(moved.values()), chip)


def of_bytes(count: int, chip: Chip) -> float:
    """Returns the cycles that the whole chip takes to move so many to or from its memory."""
    return count / (chip.memory_bytes * chip.workgroups)


def of_wait(chip: Chip) -> float:
    """Returns the cycles that pass between two kernels, if one depends on the other."""
    return WAIT_CYCLES * chip.wait_ns / 1000


def instructions_in(value: UOp) -> int:
    """Counts those that make a value from what it reads and sums."""
    steps = value.toposort(gate=lambda uop: uop.op not in (Ops.INDEX, Ops.REDUCE))
    return sum(COSTLY.get(uop.op, 1) for uop in steps if uop.op in GroupOp.Elementwise)


def of_threads(
    kernel: Kernel,
    chip: Chip,
    held: Mapping[UOp, int],
    splits: int = 1,
    width: int = 1,
    along: UOp | None = None,
    block: int = 1,
) -> Work:
    """Returns the work of a GPU schedule that uses no tiles.

    A thread holds `held` results along some axes, and reads one part in `splits` of their terms,
    `width` at a time. Neighbouring threads differ `along` an axis, and `block` of them make a
    block.
    """
    threads = kernel.results * splits // math.prod(held.values())

    def times(uop: UOp) -> float:
        """Returns how often a thread computes a uop."""
        own = math.prod(count for axis, count in held.items() if axis in uop.ranges)
        return own * max(kernel.terms(uop) / splits, 1)

    instructions = trips = fetched = 0.0
    for uop in kernel.values:
        if uop.op in GroupOp.Elementwise:
            simple = 2 if dtypes.is_int(uop.dtype) else 1
            instructions += times(uop) * COSTLY.get(uop.op, simple)
    for access in kernel.accesses:
        step = slope(access.src[1], along) if along is not None else 0
        moved = min(max(step, 1 / 32) * access.dtype.itemsize, SECTOR_BYTES)
        is_near = footprint(access) <= NEAR_CACHE_BYTES
        fetched += times(access) * moved * (NEAR_SHARE if is_near else 1)
        gates = access.src[1].get_valid().ranges  # a load with a gate of its own takes one element
        lanes = 1 if along in gates else width
        is_vector = step <= 1 and access.dtype.itemsize > 1
        accessing = 3 / lanes if is_vector else 3
        gating = 3 * len(gates) / lanes
        instructions += times(access) * (accessing + gating)
        trips = max(trips, kernel.terms(access) / splits / lanes)
    busy = min(max(threads / chip.workgroups, WAVE, block), THREADS)
    phase = Phase(
        instructions=busy * instructions,
        fetched_bytes=busy * fetched,
        trips=math.ceil(trips / TRIPS_AT_ONCE),
    )
    return Work(chip, ceildiv(threads, THREADS), (phase,))

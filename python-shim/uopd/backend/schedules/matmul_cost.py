"""Estimates the cycles that a matmul takes on waves, in each of its tilings."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import GroupOp

from uopd.backend.analysis.axes import Axes, points, spacing, vector_lanes
from uopd.backend.analysis.chip import LOCAL_BYTES, SECTOR_BYTES, THREADS, Chip
from uopd.backend.analysis.matmul import Contraction, Operand
from uopd.backend.ir.layout import BANK_BYTES, Log2Counts, Tiling, Unit, log2
from uopd.backend.schedules.cost import FETCHED_BYTES

MOST_SUMS = 64  # a thread's, of its 128 registers
MOST_REGISTERS = 80  # for those sums and the next tiles together
MOST_UNROLLED = 1024  # multiply-adds in a step

# Fitted to timings on an H200, where these costs turn out to add up more than to overlap.
LEAST_FETCHED_BYTES = 64  # of a row
UNCACHED_FACTOR = 1.3  # the bytes of a buffer that takes half of the cache take longer
WRITTEN_BYTES = 12
EXCHANGED_SUMS = 5
STEP_CYCLES = BLOCK_CYCLES = 220


class Traffic(NamedTuple):
    """What one element of an operand takes, on its way to local memory."""

    instructions: float
    bytes: float
    registers: float
    along_k: bool

    def cycles(self, chip: Chip, rows: int, k: int) -> float:
        fetched = max(k * self.bytes, LEAST_FETCHED_BYTES if self.along_k else 0)
        return rows * (k * self.instructions / chip.vector_multiply_adds + fetched / FETCHED_BYTES)


def tiles_along(axes: Axes, side: int) -> int:
    return ceildiv(points(axes), side)


def traffic_of(chip: Chip, operand: Operand, side: Axes, k: Axes) -> Traffic:
    main, along_k = operand.main, operand.runs_along_k(side, k)
    innermost = k[0] if along_k else side[0]
    lanes = vector_lanes(main, innermost)
    work = operand.value.toposort(gate=lambda uop: uop not in operand.loads)
    gating = 3 * len(main.src[1].get_valid().ranges) if lanes == 1 else 0
    instructions = sum(uop.op in GroupOp.Elementwise for uop in work) + (5 + gating) / lanes
    moved = min(max(spacing(main, innermost), 1) * main.dtype.itemsize, SECTOR_BYTES)
    if main.src[0].max_numel() * main.dtype.itemsize > 0.48 * chip.cache_bytes:
        moved *= UNCACHED_FACTOR
    full = [load for load in operand.loads if {*load.ranges} & {*side} and {*load.ranges} & {*k}]
    registers = sum(max(load.dtype.itemsize / 4, 1 / lanes) for load in full)
    return Traffic(instructions, moved * max(len(full), 1), registers, along_k)


@functools.cache
def tilings(unit: Unit, matmuls: int, itemsize: int) -> list[Tiling]:
    """Lists every tiling whose sums and tiles fit."""
    waves, found = log2(THREADS // unit.threads), []
    most = log2(MOST_SUMS) - log2(matmuls) - len(unit.layouts["k"].registers)
    for m, n, k in itertools.product(range(4), range(4), range(5)):
        for across_m, across_n in itertools.product(range(waves + 1), repeat=2):
            across = Log2Counts(across_m, across_n, waves - across_m - across_n)
            if m + n > most or across.k < 0 or 1 << m + n + k > MOST_UNROLLED:
                continue
            tiling = Tiling(unit, Log2Counts(m, n, k), across)
            if tiling.operand_bytes(itemsize) <= LOCAL_BYTES:
                found.append(tiling)
    return found


def multiplying_cycles(chip: Chip, tiling: Tiling, itemsize: int) -> float:
    """Gives those of one step. Fast matrix units only wait for their operands to be read."""
    m, n, k = map(tiling.side, "mnk")
    if tiling.unit.name != "fma":
        read = (m << tiling.waves.n) + (n << tiling.waves.m)
        return k * max(1.2 * read * itemsize / BANK_BYTES, m * n / chip.matrix_multiply_adds)
    vectors = sum(max(1 << bits >> 2, 1) for bits in tiling.repeats[:2]) << tiling.repeats.k
    return (m * n * k + 2.5 * vectors * tiling.threads) / chip.vector_multiply_adds


def rounds(contraction: Contraction, m: int, n: int, workgroups: int) -> int:
    """Says how many tiles the busiest workgroup gets."""
    tiles = tiles_along(contraction.m, m) * tiles_along(contraction.n, n)
    return ceildiv(tiles * points(contraction.batch), workgroups)


def writing_cycles(contraction: Contraction, m: int, n: int) -> float:
    return float(m * n * contraction.store.src[0].dtype.itemsize / WRITTEN_BYTES)


def of_tilings(contraction: Contraction, unit: Unit, chip: Chip) -> dict[Tiling, float]:
    """Gives the cycles of each tiling that fits."""
    sides = contraction.m, contraction.n
    traffic = [
        [traffic_of(chip, *pair, matmul.k) for pair in zip(matmul.operands, sides, strict=True)]
        for matmul in contraction.matmuls
    ]
    itemsize, cycles = contraction.dtype.itemsize, {}
    for tiling in tilings(unit, len(traffic), itemsize):
        m, n, k = map(tiling.side, "mnk")
        sums = m * n << tiling.waves.k
        staged = max(k * (m * left.registers + n * right.registers) for left, right in traffic)
        if len(traffic) * sums + staged > MOST_REGISTERS * THREADS:
            continue
        block = BLOCK_CYCLES + writing_cycles(contraction, m, n)
        for matmul, (left, right) in zip(contraction.matmuls, traffic, strict=True):
            step = STEP_CYCLES + left.cycles(chip, m, k) + right.cycles(chip, n, k)
            block += tiles_along(matmul.k, k) * (step + multiplying_cycles(chip, tiling, itemsize))
            block += sums / EXCHANGED_SUMS if tiling.waves.k else 0
        cycles[tiling] = rounds(contraction, m, n, chip.workgroups) * block
    return cycles

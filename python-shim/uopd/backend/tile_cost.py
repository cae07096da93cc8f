"""Picks a contraction's tiling, by a rough count of a multiprocessor's cycles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.uop.ops import GroupOp

from uopd.backend.tile_block import THREADS
from uopd.backend.tile_contraction import Axes, Contraction, Operand, size, spacing, vector_lanes
from uopd.backend.tile_kernel import operand_bytes, runs_along_k
from uopd.backend.tile_layout import BANK_BYTES, Counts, Tiling, Unit, log2
from uopd.backend.tile_product import SHAPES, Shape

LOCAL_BYTES = 48 << 10
MOST_SUMS = 64  # a thread's, of its 128 registers
MOST_REGISTERS = 80  # for those sums and the next tiles together
MOST_UNROLLED = 1024  # multiply-adds in a step

# Fitted to timings on an H200, where these costs turn out to add up more than to overlap.
ISSUED = 128  # multiply-adds, or other instructions of single threads, in a cycle
FETCHED_BYTES = 56  # in a cycle
LEAST_FETCHED_BYTES = 64  # of a row
CACHED_BYTES, UNCACHED_FACTOR = 24 << 20, 1.3  # a larger buffer's bytes take longer
WRITTEN_BYTES = 12
EXCHANGED_SUMS = 5
STEP_CYCLES = BLOCK_CYCLES = 220
PRODUCT_STEP, PRODUCT_TERMS = 64, 2048  # along k, and multiply-adds in a cycle
PRODUCT_CYCLES = 4000  # to fill the stages, and to hand over the sums


class Traffic(NamedTuple):
    """What one element of an operand takes, on its way to local memory."""

    instructions: float
    bytes: float
    registers: float
    along_k: bool

    def cycles(self, rows: int, k: int) -> float:
        fetched = max(k * self.bytes, LEAST_FETCHED_BYTES if self.along_k else 0)
        return rows * (k * self.instructions / ISSUED + fetched / FETCHED_BYTES)


def tiles_along(axes: Axes, side: int) -> int:
    return -(-size(axes) // side)


def traffic_of(operand: Operand, side: Axes, k: Axes) -> Traffic:
    main, along_k = operand.main, runs_along_k(operand, side, k)
    innermost = k[0] if along_k else side[0]
    lanes = vector_lanes(main, innermost)
    work = operand.value.toposort(gate=lambda uop: uop not in operand.loads)
    gating = 3 * len(main.src[1].get_valid().ranges) if lanes == 1 else 0
    instructions = sum(uop.op in GroupOp.Elementwise for uop in work) + (5 + gating) / lanes
    moved = min(max(spacing(main, innermost), 1) * main.dtype.itemsize, 32)
    if main.src[0].max_numel() * main.dtype.itemsize > CACHED_BYTES:
        moved *= UNCACHED_FACTOR
    full = [load for load in operand.loads if {*load.ranges} & {*side} and {*load.ranges} & {*k}]
    registers = sum(max(load.dtype.itemsize / 4, 1 / lanes) for load in full)
    return Traffic(instructions, moved * max(len(full), 1), registers, along_k)


def tilings(contraction: Contraction, unit: Unit) -> Iterator[Tiling]:
    """Every tiling whose sums and tiles fit."""
    waves = log2(THREADS // unit.threads)
    most = log2(MOST_SUMS) - log2(len(contraction.products)) - len(unit.layouts["k"].registers)
    for m, n, k in itertools.product(range(4), range(4), range(5)):
        for across_m, across_n in itertools.product(range(waves + 1), repeat=2):
            across = Counts(across_m, across_n, waves - across_m - across_n)
            if m + n > most or across.k < 0 or 1 << m + n + k > MOST_UNROLLED:
                continue
            tiling = Tiling(unit, Counts(m, n, k), across)
            if operand_bytes(tiling, contraction.dtype.itemsize) <= LOCAL_BYTES:
                yield tiling


def multiplying_cycles(tiling: Tiling, itemsize: int) -> float:
    """Of one step. Matrix units are fast enough that only reading their operands counts."""
    m, n, k = map(tiling.side, "mnk")
    if tiling.unit.name != "fma":
        read = (m << tiling.waves.n) + (n << tiling.waves.m)
        return 1.2 * read * k * itemsize / BANK_BYTES
    vectors = sum(max(1 << bits >> 2, 1) for bits in tiling.repeats[:2]) << tiling.repeats.k
    return (m * n * k + 2.5 * vectors * tiling.threads) / ISSUED


def rounds(contraction: Contraction, m: int, n: int, workgroups: int) -> int:
    """How many blocks the busiest workgroup gets."""
    tiles = tiles_along(contraction.m, m) * tiles_along(contraction.n, n)
    return -(-tiles * size(contraction.batch) // workgroups)


def writing_cycles(contraction: Contraction, m: int, n: int) -> float:
    return float(m * n * contraction.store.src[0].dtype.itemsize / WRITTEN_BYTES)


def of_products(contraction: Contraction, workgroups: int) -> dict[Shape, float]:
    """The cycles of each shape that fits. A step's copies and its multiplying overlap."""
    steps, cycles = sum(tiles_along(each.k, PRODUCT_STEP) for each in contraction.products), {}
    for m, n in SHAPES:
        if len(contraction.products) * m * n <= MOST_SUMS * THREADS:
            fetching = (m + n) * contraction.dtype.itemsize / FETCHED_BYTES
            step = STEP_CYCLES + PRODUCT_STEP * max(m * n / PRODUCT_TERMS, fetching)
            block = PRODUCT_CYCLES + writing_cycles(contraction, m, n) + steps * step
            cycles[Shape(m, n)] = rounds(contraction, m, n, workgroups) * block
    return cycles


def of_tilings(contraction: Contraction, unit: Unit, workgroups: int) -> list[tuple[Tiling, float]]:
    """Each tiling that fits, and its cycles, fastest first."""
    sides = contraction.m, contraction.n
    traffic = [
        [traffic_of(*pair, product.k) for pair in zip(product.operands, sides, strict=True)]
        for product in contraction.products
    ]
    itemsize, cycles = contraction.dtype.itemsize, {}
    for tiling in tilings(contraction, unit):
        m, n, k = map(tiling.side, "mnk")
        sums = m * n << tiling.waves.k
        staged = max(k * (m * left.registers + n * right.registers) for left, right in traffic)
        if len(traffic) * sums + staged > MOST_REGISTERS * THREADS:
            continue
        block = BLOCK_CYCLES + writing_cycles(contraction, m, n)
        for product, (left, right) in zip(contraction.products, traffic, strict=True):
            step = STEP_CYCLES + left.cycles(m, k) + right.cycles(n, k)
            block += tiles_along(product.k, k) * (step + multiplying_cycles(tiling, itemsize))
            block += sums / EXCHANGED_SUMS if tiling.waves.k else 0
        cycles[tiling] = rounds(contraction, m, n, workgroups) * block
    return sorted(cycles.items(), key=lambda pair: pair[1])

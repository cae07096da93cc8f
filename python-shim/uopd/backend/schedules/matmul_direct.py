"""Schedules quantised weights times a few rows, on any GPU whose waves have matrix units.

It computes `weights @ inputs.T`: the weights are A, and each row of inputs is a column of B. Each
wave loads both straight into its registers, so a weight is read and dequantised once, and no wave
waits for another until its sums are done. Where the weights have few lines, a block's waves also
share out k.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import in_memory_order, is_fixed, points
from uopd.backend.analysis.bfloat16s import CUTTING, PIECE, WHOLE, counts_in
from uopd.backend.analysis.chip import THREADS, Chip
from uopd.backend.analysis.gemv import bytes_per_weight, main_read, selecting_bits
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Matmul, separable_contraction
from uopd.backend.analysis.numbers import unwidened
from uopd.backend.analysis.packing import RUN_BITS
from uopd.backend.ir.dequantise import has_codes
from uopd.backend.ir.layout import Bit, Log2Counts, Tiling, log2
from uopd.backend.ir.operand import Slicing, TileLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.register_loaders import WaveLoader
from uopd.backend.ir.tile import Tile
from uopd.backend.ir.values import Program, Sum
from uopd.backend.ir.waves import Side
from uopd.backend.schedules import matmul_waves
from uopd.backend.schedules.cost import Candidate, Phase, Work
from uopd.backend.schedules.matmul import write
from uopd.backend.schedules.matmul_common import (
    epilogue_work,
    has_aligned_blocks,
    is_too_long,
    matrix_unit,
    pairs_for,
    traffic_of,
)
from uopd.backend.schedules.matmul_waves import EXCHANGE_BYTES, Plan, phase_of_unit

MOST_COLUMNS = 64
HELD_WEIGHTS = 32, 64, 128  # that a thread may take in a step
MOST_REGISTERS = 100  # for its sums, and the weights of this step and the next
MOST_CUT = 64  # terms of B that it may cut into pieces in a step
WEIGHT_INSTRUCTIONS, STEP_INSTRUCTIONS = 4.5, 64  # for each of its weights, and of its steps
BYTES_A_REGISTER = 3  # of weights; the rest of its four is left for their scales

# If the weights' blocks do not start at words, they must be shifted.
UNALIGNED_INSTRUCTIONS = 3  # more, for one weight
UNALIGNED_REGISTER_FACTOR = 2

SCATTER = 1.7  # B's loads take so many times longer than whole lines of the cache would


class Task(NamedTuple):
    """A contraction whose A is the weights. `choices` maps an axis of experts to the index that
    picks one. No work is done for a point of the batch at which `is_used` fails."""

    contraction: Contraction
    choices: Mapping[UOp, UOp] = {}
    is_used: UOp | None = None


def with_weights_first(kernel: Kernel) -> Contraction | None:
    """Returns the kernel's contraction with its quantised weights as A, or None if it has none."""
    if len(kernel.axes) < 2 or not kernel.reductions:
        return None
    found = separable_contraction(kernel)
    for whole in (found, found.transposed()):
        if all(is_of_weights(matmul) for matmul in whole.matmuls):
            m = in_memory_order(whole.m, main_read(whole.matmuls[0].operands[0].value))
            return replace(whole, m=m)
    return None


def is_of_weights(matmul: Matmul) -> bool:
    a, b = matmul.operands
    is_plain = not (a.mask or b.mask) and all(map(is_fixed, matmul.k))
    return (
        is_plain and has_codes(a.value) and bytes_per_weight(a.value) < 2 <= b.main.dtype.itemsize
    )


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    contraction = with_weights_first(kernel)
    if contraction and points(contraction.n) <= MOST_COLUMNS:
        yield from offers(Task(contraction), chip)


def offers(task: Task, chip: Chip) -> Iterator[Candidate]:
    whole = task.contraction
    if is_too_long(whole, chip):
        return
    for plan in plans(whole, chip):
        m, n, k = map(plan.tiling.side, "mnk")
        phases = [Phase(trips=1), epilogue_work(whole).times(m * n)]
        for matmul in whole.matmuls:
            steps = ceildiv(points(matmul.k), k)
            phases += (each.times(steps) for each in phases_of_step(whole, matmul, plan, chip))
            exchanged = m * n << plan.tiling.waves.k if plan.tiling.waves.k else 0
            phases.append(Phase(near_bytes=EXCHANGE_BYTES * exchanged, trips=1, barriers=3))
        work = Work(chip, whole.tiles(m, n), tuple(phases))
        yield Candidate(f"direct_{plan.tiling}", work, functools.partial(program, task, plan, chip))


def plans(whole: Contraction, chip: Chip) -> Iterator[Plan]:
    """Yields those that fit in registers. A wave has one repeat of the unit along m, and all the
    columns."""
    dtype, pairs = whole.dtype, WHOLE
    if dtype.itemsize > 2 or matrix_unit(dtype, chip) is None:
        dtype, pairs = PIECE, pairs_for(whole, chip)
    if (unit := matrix_unit(dtype, chip)) is None:
        return
    waves, across = log2(THREADS // unit.threads), max(log2(points(whole.n)) - unit.bits["n"], 0)
    sums = (len(whole.matmuls) + 2 * (pairs != WHOLE)) << len(unit.layouts["k"].registers) + across
    for held, along_k in itertools.product(HELD_WEIGHTS, range(waves + 1)):
        repeats = Log2Counts(0, across, log2(held) - len(unit.layouts["n"].registers))
        terms = 1 << len(unit.layouts["m"].registers) + across + repeats.k
        if pairs != WHOLE and terms > MOST_CUT:
            continue
        if sums + 2 * held * max(map(registers_per_weight, whole.matmuls)) <= MOST_REGISTERS:
            yield Plan(Tiling(unit, repeats, Log2Counts(waves - along_k, 0, along_k)), dtype, pairs)


def registers_per_weight(matmul: Matmul) -> float:
    weights = matmul.operands[0].value
    factor = 1 if has_aligned_blocks(weights) else UNALIGNED_REGISTER_FACTOR
    return bytes_per_weight(weights) / BYTES_A_REGISTER * factor


def phases_of_step(whole: Contraction, matmul: Matmul, plan: Plan, chip: Chip) -> list[Phase]:
    """Each wave loads its own columns, which the workgroup's cache has. It has no registers to load
    them ahead, so that overlaps nothing."""
    (a, b), tiling, (of_a, of_b) = matmul.operands, plan.tiling, counts_in(plan.pairs)
    m, n, k = map(tiling.side, "mnk")
    weights, terms = THREADS << len(tiling.operand_layout("m").registers), n * k << tiling.waves.m
    shifting = 0 if has_aligned_blocks(a.value) else UNALIGNED_INSTRUCTIONS
    traffic = traffic_of(b, whole.n, matmul.k)
    for_weights = weights * (WEIGHT_INSTRUCTIONS + shifting + CUTTING[of_a])
    for_terms = terms * (traffic.instructions + CUTTING[of_b])
    multiplying = phase_of_unit(plan, chip)
    working = Phase(
        multiplying.multiply_adds,
        multiplying.instructions + for_weights + for_terms + THREADS * STEP_INSTRUCTIONS,
        fetched_bytes=m * k * bytes_per_weight(a.value) + n * k * traffic.bytes,
        trips=1,
    )
    return [Phase(near_bytes=SCATTER * terms * traffic.bytes), working]


def order_of_k(tiling: Tiling, selecting: list[int]) -> list[Bit]:
    """Gives each thread runs of neighbouring terms, and whole bytes of weights, whose parts the
    `selecting` bits choose. Its neighbours get the next runs.

    If a byte holds the terms k and k + 32, bit 5 selects. A thread that takes 16 terms then has 0
    to 7 and 32 to 39, and its neighbour 8 to 15 and 40 to 47.
    """
    own = [bit for bit in tiling.operand_layout("m").registers if bit[0] == "k"]
    lanes = tiling.unit.k_lanes
    places = range(log2(tiling.side("k")))
    first = [*dict.fromkeys([*range(RUN_BITS), *selecting])]
    first = [place for place in first if place in places][: len(own)]
    rest = [place for place in places if place not in first]
    of_lanes, of_own = rest[: len(lanes)], sorted([*first, *rest[len(lanes) :]][: len(own)])
    of_waves = [place for place in rest if place not in of_lanes + of_own]
    bits = zip(of_own + of_lanes + of_waves, own + lanes + tiling.wave_bits("k"), strict=True)
    return [bit for _, bit in sorted(bits)]


def program(task: Task, plan: Plan, chip: Chip) -> Program:
    return write(task.contraction, Block(task, plan, chip))


class Block(matmul_waves.Block):
    def __init__(self, task: Task, plan: Plan, chip: Chip) -> None:
        super().__init__(task.contraction, plan, chip)
        self.task = task

    def slot_bytes(self) -> int:
        return 0

    def jobs(self) -> Iterator[Job]:
        yield replace(self.job, batch=self.chosen(self.job.batch, dict(self.task.choices)))

    def loaders(self, matmul: Matmul) -> tuple[TileLoader[Tile], TileLoader[Tile]]:
        plan, tiling, weights = self.plan, self.plan.tiling, matmul.operands[0]
        k = in_memory_order(matmul.k, matmul.operands[1].main)
        terms = Side(k, order_of_k(tiling, selecting_bits(weights.value, k)))
        depth = tiling.side("k")
        steps = ceildiv(points(k), depth)

        def loader(which: int, axis: str) -> WaveLoader:
            pieces = counts_in(plan.pairs)[which]
            slicing = Slicing(plan.dtype, pieces, depth, depth >> tiling.repeats.k)
            value = unwidened(matmul.operands[which].value)
            layout = self.sides[axis], terms, self.slices(tiling, axis), slicing
            return WaveLoader(self, value, *layout, steps, prefetches=which == 0 and steps > 1)

        return loader(0, "m"), loader(1, "n")

    def steps(self, matmul: Matmul) -> Steps:
        """An unused tile has none. The count is broadcast, since the verifier allows matrix
        instructions only in a loop whose length all threads share."""
        length = self.tile_count(matmul.k, self.plan.tiling.side("k"))
        if self.task.is_used is None:
            return Steps(length)
        (is_used,) = self.evaluator(self.builder, [self.job.batch]).gates([self.task.is_used])
        own = self.builder.integer(self.builder.either(is_used, length, Sum(0)))
        agreed = self.builder.pinned("broadcast", dtypes.int32, own)
        return Steps(self.clamped(Sum.of(agreed), length.constant))

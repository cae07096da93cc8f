"""Schedules a matmul on any GPU, with waves that stage its operands in local memory themselves.

An operand may be any expression: a norm's result, dequantised weights, or a convolution's patches.
Each has two slots, so a step needs one barrier.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv

from uopd.backend.analysis.axes import points, vector_lanes
from uopd.backend.analysis.bfloat16s import CUTTING, PIECE, WHOLE, Pairs, counts_in
from uopd.backend.analysis.chip import LOCAL_BYTES, THREADS, VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir import tile
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.layout import UNITS, Log2Counts, Tiling, Unit, log2
from uopd.backend.ir.mma import Totals, WaveAccumulator
from uopd.backend.ir.operand import LocalLoader, TileLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.tile import EXCHANGED_BITS, Room, Tile
from uopd.backend.ir.values import Program, Sum
from uopd.backend.ir.waves import Side, Waves
from uopd.backend.schedules.cost import Candidate, Phase, Work
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_common import (
    Traffic,
    epilogue_work,
    large_contraction,
    matrix_unit,
    pairs_for,
    traffic_of,
)

MOST_SUMS = 64  # a thread's, of its 128 registers
MOST_REGISTERS = 80  # for those sums and the next tiles together
MOST_UNROLLED = 1024  # multiply-adds in a step
LEAST_FETCHED_BYTES = 64  # of a line
SLOTS = 2
EXCHANGE_BYTES = 24  # of traffic in local memory, for each sum that waves add up between them
BESIDE_WGMMA = 0.6  # the share of a chip's rate that one wave's instructions reach, if it has both


class Plan(NamedTuple):
    tiling: Tiling
    dtype: DType  # in local memory
    pairs: Pairs  # the bfloat16 pieces of A and B that are multiplied; WHOLE if they are not cut

    def room(self, axis: str) -> int:
        """Counts the elements that the slots of A ("m") or of B ("n") take."""
        pieces = counts_in(self.pairs)["mn".index(axis)]
        return SLOTS * pieces * self.tiling.side(axis) * self.tiling.side("k")


class Problem(NamedTuple):
    """A problem has all that a contraction's cost depends on. Many kernels have the same."""

    m: int
    n: int
    batch: int
    matmuls: tuple[tuple[int, Traffic, Traffic], ...]  # the depth of each, and its operands
    epilogue: Phase

    def blocks(self, m: int, n: int) -> int:
        """Counts the tiles of m by n results."""
        count: int = ceildiv(self.m, m) * ceildiv(self.n, n) * self.batch
        return count


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (contraction := large_contraction(kernel, chip)) is None:
        return
    ways = [("", UNITS["fma"], FLOAT, WHOLE)]
    if unit := matrix_unit(contraction.dtype, chip):
        ways = [("", unit, contraction.dtype, WHOLE)]
    elif unit := matrix_unit(PIECE, chip):
        ways.append(("pieces_", unit, PIECE, pairs_for(contraction, chip)))
    problem = problem_of(contraction)
    for prefix, unit, dtype, pairs in ways:
        for plan, work in costed(problem, unit, dtype, pairs, chip):
            writing = functools.partial(program, contraction, plan, chip)
            yield Candidate(f"{prefix}{plan.tiling}", work, writing)


def problem_of(contraction: Contraction) -> Problem:
    m, n = contraction.m, contraction.n
    matmuls = []
    for matmul in contraction.matmuls:
        a, b = matmul.operands
        matmuls.append((points(matmul.k), traffic_of(a, m, matmul.k), traffic_of(b, n, matmul.k)))
    sizes = points(m), points(n), points(contraction.batch)
    return Problem(*sizes, tuple(matmuls), epilogue_work(contraction))


@functools.lru_cache(maxsize=1024)
def costed(
    problem: Problem, unit: Unit, dtype: DType, pairs: Pairs, chip: Chip
) -> list[tuple[Plan, Work]]:
    """Returns the cheapest plan that fits in registers, or all such if a test is to choose.

    There can be over a thousand. A plan takes longer than its multiplying alone, and that rules out
    most of them before the rest of their work is counted."""
    steps = cycles_of_steps(unit, dtype, pairs, len(problem.matmuls), chip)
    depths = [depth for depth, _, _ in problem.matmuls]

    @functools.cache
    def steps_of_workgroup(m: int, n: int, k: int) -> int:
        rounds: int = ceildiv(problem.blocks(m, n), chip.workgroups)
        return rounds * sum(ceildiv(depth, k) for depth in depths)

    bounds = [steps_of_workgroup(*plan.tiling.sides) * cycles for plan, cycles in steps]
    found, least = {}, math.inf
    for number in sorted(range(len(steps)), key=bounds.__getitem__):
        if bounds[number] > least and not chip.force:
            break
        plan = steps[number][0]
        if fits_in_registers(plan, problem):
            work = work_of(plan, problem, chip)
            found[number], least = (plan, work), min(least, work.cycles)
    in_order = [found[number] for number in sorted(found)]
    return in_order if chip.force else heapq.nsmallest(1, in_order, lambda each: each[1].cycles)


def fits_in_registers(plan: Plan, problem: Problem) -> bool:
    m, n, k = plan.tiling.sides
    sums = (len(problem.matmuls) + (plan.pairs != WHOLE)) * m * n << plan.tiling.waves.k
    staged = max(k * (m * a.registers + n * b.registers) for _, a, b in problem.matmuls)
    return sums + staged <= MOST_REGISTERS * THREADS


def work_of(plan: Plan, problem: Problem, chip: Chip) -> Work:
    m, n, k = plan.tiling.sides
    phases = [Phase(trips=1, barriers=1), problem.epilogue.times(m * n)]
    for depth, *operands in problem.matmuls:
        phases += phases_of(plan, operands, ceildiv(depth, k), chip)
    return Work(chip, problem.blocks(m, n), tuple(phases))


@functools.lru_cache(maxsize=64)
def cycles_of_steps(
    unit: Unit, dtype: DType, pairs: Pairs, matmuls: int, chip: Chip
) -> list[tuple[Plan, float]]:
    """Gives each plan, and what one of its steps takes apart from loading."""
    return [
        (plan, Work(chip, 1, (Phase(barriers=1), multiplying(plan, chip))).cycles)
        for plan in plans(unit, dtype, pairs, matmuls)
    ]


def plans(unit: Unit, dtype: DType, pairs: Pairs, matmuls: int) -> list[Plan]:
    """Lists every plan whose sums and tiles fit."""
    waves, found = log2(THREADS // unit.threads), []
    most = log2(MOST_SUMS) - log2(matmuls) - len(unit.layouts["k"].registers)
    for m, n, k in itertools.product(range(4), range(4), range(5)):
        for across_m, across_n in itertools.product(range(waves + 1), repeat=2):
            across = Log2Counts(across_m, across_n, waves - across_m - across_n)
            if m + n <= most and across.k >= 0 and 1 << m + n + k <= MOST_UNROLLED:
                found.append(Plan(Tiling(unit, Log2Counts(m, n, k), across), dtype, pairs))
    return [each for each in found if sum(map(each.room, "mn")) * dtype.itemsize <= LOCAL_BYTES]


def phases_of(plan: Plan, operands: list[Traffic], steps: int, chip: Chip) -> list[Phase]:
    """Gives those of one matmul. The barrier keeps its loading apart from its multiplying."""
    tiling, pieces = plan.tiling, counts_in(plan.pairs)
    m, n, k = tiling.sides
    instructions = fetched = 0.0
    for lines, count, each in zip((m, n), pieces, operands, strict=True):
        instructions += lines * k * (each.instructions + CUTTING[count])
        fetched += lines * max(k * each.bytes, LEAST_FETCHED_BYTES if each.along_k else 0)
    step = Phase(instructions=instructions), Phase(fetched_bytes=fetched), Phase(barriers=1)
    exchanged = m * n << tiling.waves.k if tiling.waves.k else 0
    exchanging = Phase(near_bytes=EXCHANGE_BYTES * exchanged)
    return [*(each.times(steps) for each in (*step, multiplying(plan, chip))), exchanging]


def multiplying(plan: Plan, chip: Chip) -> Phase:
    """Counts a step's multiply-adds, with their reads of local memory."""
    tiling, pieces = plan.tiling, counts_in(plan.pairs)
    m, n, k = tiling.sides
    if tiling.unit.name == "fma":
        vectors = sum(max(1 << bits >> 2, 1) for bits in tiling.repeats[:2]) << tiling.repeats.k
        return Phase(instructions=m * n * k + 2.5 * vectors * tiling.threads)
    read = (m * pieces[0] << tiling.waves.n) + (n * pieces[1] << tiling.waves.m)
    return phase_of_unit(plan, chip)._replace(near_bytes=k * read * plan.dtype.itemsize)


def phase_of_unit(plan: Plan, chip: Chip) -> Phase:
    """Counts a step's matrix instructions, and those that add up the products of pieces."""
    products = math.prod(plan.tiling.sides)
    return Phase(
        multiply_adds=len(plan.pairs) * products / (BESIDE_WGMMA if chip.staging_bytes else 1),
        instructions=0 if plan.pairs == WHOLE else 3 * products >> plan.tiling.unit.bits["k"],
    )


def program(contraction: Contraction, plan: Plan, chip: Chip) -> Program:
    return write(contraction, Block(contraction, plan, chip))


class Block(Waves, MatmulBlock[Tile]):
    def __init__(self, contraction: Contraction, plan: Plan, chip: Chip) -> None:
        self.contraction, self.plan, tiling = contraction, plan, plan.tiling
        # No compiler delays loads past a barrier, but AMD's barriers wait for them.
        self.loads_early = not chip.is_amd
        runs = {
            "m": VECTOR_BYTES // FLOAT.itemsize,
            "n": vector_lanes(contraction.store.src[0], contraction.n[0]),
            "k": 1 << sum(axis == "k" for axis, _ in tiling.unit.layouts["n"].registers),
        }
        self.orders = {axis: tiling.order(axis, run) for axis, run in runs.items()}
        sides = Side(contraction.m, self.orders["m"]), Side(contraction.n, self.orders["n"])
        super().__init__(contraction.batch, *sides, tiling.threads)
        exchanged_bytes = 4 * tiling.threads << EXCHANGED_BITS if tiling.waves.k else 0
        if local_bytes := max(self.slot_bytes(), exchanged_bytes):
            self.local = self.builder.pinned("local", FLOAT, local_bytes // 4)

    def slot_bytes(self) -> int:
        return sum(map(self.plan.room, "mn")) * self.plan.dtype.itemsize

    def loaders(self, matmul: Matmul) -> tuple[TileLoader[Tile], TileLoader[Tile]]:
        return self.loader(matmul, "m", 0), self.loader(matmul, "n", self.plan.room("m"))

    def loader(self, matmul: Matmul, axis: str, start: int) -> LocalLoader:
        plan = self.plan
        sides = self.sides[axis], Side(matmul.k, self.orders["k"])
        which = "mn".index(axis)
        operand, pieces = matmul.operands[which], counts_in(plan.pairs)[which]
        room = Room(self.local, plan.dtype, Sum(start))
        return LocalLoader(self, plan.tiling, axis, operand, *sides, room, SLOTS, pieces)

    def steps(self, matmul: Matmul) -> Steps:
        """The load that follows the last step wraps round, and so needs no gate."""
        length = self.tile_count(matmul.k, self.plan.tiling.side("k"))
        return Steps(length, lambda turn: self.builder.divide(turn, length.bounds()[1])[1])

    def accumulator(self) -> WaveAccumulator:
        return WaveAccumulator(self.builder, self.plan.tiling, self.plan.pairs)

    def results(self, job: Job, matmul: Matmul, sums: Totals) -> Results:
        """Waves that each summed a part of k add those up in local memory."""
        tiling = self.plan.tiling
        held = self.share(tiling.sums_layout)
        order = [bit for bit in self.orders["n"] + self.orders["m"] if bit in held.registers]
        if tiling.waves.k or matmul is not self.contraction.matmuls[-1]:
            self.builder.effect("barrier")
        own = Tile(held, sums).part(order, {})
        if tiling.waves.k:
            own = tile.reduce(self.builder, own, tiling.wave_bits("k"), self.local)
        return self.results_in(own)

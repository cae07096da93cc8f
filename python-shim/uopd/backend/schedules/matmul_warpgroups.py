"""Schedules a matmul of plain matrices on Hopper, where TMA feeds `wgmma`.

Blocks are persistent, so the next tile's operands arrive during this one's epilogue.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tinygrad.dtype import dtypes

from uopd.backend.analysis.axes import points, vector_lanes
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.layout import log2
from uopd.backend.ir.mma import Accumulator, WarpgroupAccumulator, WarpgroupFactor
from uopd.backend.ir.operand import TmaLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.tile import Share, Tile, number, traded
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.ir.warpgroups import LINES, PANEL, STAGED_BYTES, WARPGROUPS, Persistent
from uopd.backend.schedules import matmul_cost
from uopd.backend.schedules.cost import FETCHED_BYTES, Candidate
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_waves import large_contraction, matrix_unit

SHAPES = [
    (128, 256),
    (256, 128),
    (128, 192),
    (256, 96),
    (128, 128),
    (256, 64),
    (64, 256),
    (128, 64),
]
GROUP = 32  # columns, within which a quad trades its sums before it stores them
MOST_SLOTS, MOST_MATMULS = 8, 2
START_CYCLES, TILE_CYCLES = 4000, 500


class Plan(NamedTuple):
    m: int
    n: int

    @property
    def columns(self) -> int:
        """Says how many a warpgroup sums."""
        return self.n * self.m // LINES // WARPGROUPS


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    has_tma = chip.staging_bytes >= STAGED_BYTES and not chip.lacks_tma and os.environ.get("TMA")
    if not has_tma or (contraction := large_contraction(kernel, chip)) is None:
        return
    dtype, sides = contraction.dtype, (contraction.m, contraction.n)
    if dtype is dtypes.float32 or matrix_unit(dtype, chip) is None:
        raise UnsupportedError("its operands are not both half or both bfloat16")
    matrices = {
        each: [
            matrix_of(*pair, each.k, dtype, chip) for pair in zip(each.operands, sides, strict=True)
        ]
        for each in contraction.matmuls
    }
    # A transposed B is read in whole panels.
    unit = PANEL if any(b.strides[1] != 1 for _, b in matrices.values()) else GROUP
    for plan in map(Plan._make, SHAPES):
        fits = (
            len(matrices) <= MOST_MATMULS
            and len(matrices) * plan.columns <= 2 * matmul_cost.MOST_SUMS
        )
        if fits and plan.columns % unit == 0 and slots_of(contraction, plan) > 1:
            rounds = matmul_cost.rounds(contraction, *plan, chip.workgroups)
            cycles = START_CYCLES + rounds * cycles_of_tile(contraction, plan, chip)
            writing = partial(program, contraction, matrices, plan, chip)
            yield Candidate(f"tma_{plan.m}x{plan.n}", cycles, writing)


def slots_of(contraction: Contraction, plan: Plan) -> int:
    step_bytes = len(contraction.matmuls) * (plan.m + plan.n) * PANEL * contraction.dtype.itemsize
    return min(STAGED_BYTES // step_bytes, MOST_SLOTS)


def cycles_of_tile(contraction: Contraction, plan: Plan, chip: Chip) -> float:
    """A step's copies overlap its multiplying."""
    steps = sum(matmul_cost.tiles_along(each.k, PANEL) for each in contraction.matmuls)
    fetching = (plan.m + plan.n) * contraction.dtype.itemsize / FETCHED_BYTES
    step = matmul_cost.STEP_CYCLES + PANEL * max(
        plan.m * plan.n / chip.matrix_multiply_adds, fetching
    )
    return TILE_CYCLES + matmul_cost.writing_cycles(contraction, *plan) + steps * step


def program(
    contraction: Contraction, matrices: dict[Matmul, list[Matrix]], plan: Plan, chip: Chip
) -> Program:
    return write(contraction.store, contraction.matmuls, Block(contraction, matrices, plan, chip))


class Block(Persistent, MatmulBlock[WarpgroupFactor]):
    def __init__(
        self, contraction: Contraction, matrices: dict[Matmul, list[Matrix]], plan: Plan, chip: Chip
    ) -> None:
        super().__init__()
        self.contraction, self.matrices, self.plan = contraction, matrices, plan
        self.m, self.n = contraction.m, contraction.n
        # The shorter side changes fastest, so that the cache holds what runs at one time.
        sides = sorted((("m", self.m, plan.m), ("n", self.n, plan.n)), key=lambda s: points(s[1]))
        counts = {name: self.tile_count(axes, side) for name, axes, side in sides}
        counts["batch"] = self.extent(contraction.batch)
        self.deal(contraction.batch, counts, cycles_of_tile(contraction, plan, chip), chip)
        across, down = self.builder.divide(self.warpgroup, plan.m // LINES)
        self.own = {"m": down.times(LINES), "n": across.times(plan.columns)}

    def loaders(self, matmul: Matmul) -> tuple[TmaLoader, TmaLoader]:
        a, b = self.matrices[matmul]
        return self.loader(a, "m", self.plan.m), self.loader(b, "n", self.plan.n)

    def loader(self, matrix: Matrix, axis: str, side: int) -> TmaLoader:
        def corner(job: Job, step: Sum) -> tuple[Sum, Sum]:
            return job.place[axis].times(side), step.times(PANEL)

        slots = slots_of(self.contraction, self.plan)
        return TmaLoader(self, matrix, slots, (side, PANEL), corner, self.own[axis])

    def steps(self, matmul: Matmul) -> Steps:
        return Steps(self.tile_count(matmul.k, PANEL))

    def accumulator(self) -> WarpgroupAccumulator:
        sums = WarpgroupAccumulator(self.builder, self.plan.columns, PANEL, PANEL)
        sums.fill(0)
        return sums

    def results(self, job: Job, matmul: Matmul, sums: Accumulator[WarpgroupFactor]) -> Results:
        """A thread holds pairs of columns. It trades them within its quad for longer runs, as far
        as those can be stored as vectors."""
        n = [("n", bit) for bit in range(log2(GROUP))]
        quad = dict(zip(n[1:3], self.unravel(self.in_quad, [2, 2]), strict=True))
        share, target = Share([n[0], ("m", 3), n[3], n[4]], quad), self.contraction.store.src[0]
        trades = min(log2(vector_lanes(target, self.n[0])) - 1, int(os.environ.get("TRADES", 2)))
        top = self.own["m"].plus(job.place["m"], self.plan.m)
        left = self.own["n"].plus(job.place["n"], self.plan.n)
        values, stored, rows, columns = sums.read(), list[Value](), [], []
        for first in range(0, self.plan.columns, GROUP):
            tile = Tile(share, values[first // 2 : (first + GROUP) // 2])
            for i in range(trades):
                tile = traded(self.builder, tile, n[3 + i], n[1 + i], 1 << i)
            stored += tile.values
            for element in tile.share.elements:
                rows.append(top.plus(self.own_rows[element["m", 3].constant]))
                columns.append(number(n, element, left.plus(first)))
        return Results(stored, rows, columns)

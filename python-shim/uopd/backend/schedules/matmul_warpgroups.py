"""Schedules a matmul of plain matrices on Hopper, where TMA feeds `wgmma`.

Blocks are persistent, so the next tile's operands arrive during this one's epilogue. That pays if
there are several tiles for each workgroup, and k is short. A step costs more than the `product`
op's, since the last wave to finish with a slot has to start its next copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from uopd.backend.analysis.axes import points, vector_lanes
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.layout import log2
from uopd.backend.ir.mma import Accumulator, WarpgroupAccumulator, WarpgroupFactor
from uopd.backend.ir.operand import TmaLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.tile import Share, Tile, number, traded
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.ir.warpgroups import LINES, PANEL, STAGED_BYTES, WARPGROUPS, Persistent
from uopd.backend.schedules import matmul_cost
from uopd.backend.schedules.cost import Candidate
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_kinds import large_contraction, plain_matrices

SHAPES = [(128, 256), (256, 128), (128, 192)]
GROUP = 16  # columns, within which two threads trade their sums
STORED_BYTES = 8  # by a thread at once, so that its quad fills a sector

# Fitted to timings on an H100.
START_CYCLES, STEP_CYCLES = 4000, 1350
BOX_CYCLES = 80  # more in a step, for each box of an operand that runs across k


Matrices = tuple[Matrix, Matrix]


class Plan(NamedTuple):
    m: int
    n: int

    @property
    def columns(self) -> int:
        """Says how many a warpgroup sums."""
        return self.n * self.m // LINES // WARPGROUPS


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if chip.staging_bytes < STAGED_BYTES or chip.lacks_tma:
        return
    if (contraction := large_contraction(kernel, chip)) is None:
        return
    (a, b), *others = plain_matrices(contraction, chip)
    target = contraction.store.src[0]
    stored_bytes = vector_lanes(target, contraction.n[0]) * target.dtype.itemsize
    if others or not chip.pays(stored_bytes, STORED_BYTES):
        raise UnsupportedError("it has several matmuls, or its results are no vectors")
    for plan in map(Plan._make, SHAPES):
        if b.strides[1] != 1 and plan.columns % PANEL:
            continue  # a B that runs across k is read in whole panels
        tile = cycles_of_tile(contraction, (a, b), plan)
        cycles = START_CYCLES + matmul_cost.rounds(contraction, *plan, chip.workgroups) * tile
        yield Candidate(
            f"tma_{plan.m}x{plan.n}", cycles, partial(program, contraction, (a, b), plan, chip)
        )


def cycles_of_tile(contraction: Contraction, matrices: Matrices, plan: Plan) -> float:
    sides = zip(matrices, plan, strict=True)
    boxes = sum(side // PANEL for matrix, side in sides if matrix.strides[1] != 1)
    steps = matmul_cost.tiles_along(contraction.matmuls[0].k, PANEL)
    return matmul_cost.writing_cycles(contraction, *plan) + steps * (
        STEP_CYCLES + boxes * BOX_CYCLES
    )


def program(contraction: Contraction, matrices: Matrices, plan: Plan, chip: Chip) -> Program:
    return write(contraction.store, contraction.matmuls, Block(contraction, matrices, plan, chip))


class Block(Persistent, MatmulBlock[WarpgroupFactor]):
    def __init__(
        self, contraction: Contraction, matrices: Matrices, plan: Plan, chip: Chip
    ) -> None:
        super().__init__()
        self.contraction, self.matrices, self.plan = contraction, matrices, plan
        self.m, self.n = contraction.m, contraction.n
        # The shorter side changes fastest, so that the cache holds what runs at one time.
        sides = sorted((("m", self.m, plan.m), ("n", self.n, plan.n)), key=lambda s: points(s[1]))
        counts = {name: self.tile_count(axes, side) for name, axes, side in sides}
        counts["batch"] = self.extent(contraction.batch)
        self.deal(contraction.batch, counts, cycles_of_tile(contraction, matrices, plan), chip)
        across, down = self.builder.divide(self.warpgroup, plan.m // LINES)
        self.own = {"m": down.times(LINES), "n": across.times(plan.columns)}

    def loaders(self, matmul: Matmul) -> tuple[TmaLoader, TmaLoader]:
        a, b = self.matrices
        return self.loader(a, "m", self.plan.m), self.loader(b, "n", self.plan.n)

    def loader(self, matrix: Matrix, axis: str, side: int) -> TmaLoader:
        def corner(job: Job, step: Sum) -> tuple[Sum, Sum]:
            return job.place[axis].times(side), step.times(PANEL)

        slots = STAGED_BYTES // (sum(self.plan) * PANEL * matrix.buffer.dtype.itemsize)
        return TmaLoader(self, matrix, slots, (side, PANEL), corner, self.own[axis])

    def steps(self, matmul: Matmul) -> Steps:
        return Steps(self.tile_count(matmul.k, PANEL))

    def accumulator(self) -> WarpgroupAccumulator:
        sums = WarpgroupAccumulator(self.builder, self.plan.columns, PANEL, PANEL)
        sums.fill(0)
        return sums

    def results(self, job: Job, matmul: Matmul, sums: Accumulator[WarpgroupFactor]) -> Results:
        """A thread holds pairs of columns. If those are too narrow to store, it trades with its
        neighbour for fours."""
        n = [("n", bit) for bit in range(log2(GROUP))]
        in_quad = dict(zip(n[1:3], self.unravel(self.in_quad, [2, 2]), strict=True))
        share = Share([n[0], ("m", 3), n[3]], in_quad)
        is_narrow = 2 * self.contraction.store.src[0].dtype.itemsize < STORED_BYTES
        top = self.own["m"].plus(job.place["m"], self.plan.m)
        left = self.own["n"].plus(job.place["n"], self.plan.n)
        values, stored, rows, columns = sums.read(), list[Value](), [], []
        for first in range(0, self.plan.columns, GROUP):
            tile = Tile(share, values[first // 2 : (first + GROUP) // 2])
            if is_narrow:
                tile = traded(self.builder, tile, n[3], n[1], 1)
            stored += tile.values
            for element in tile.share.elements:
                rows.append(top.plus(self.own_rows[element["m", 3].constant]))
                columns.append(number(n, element, left.plus(first)))
        return Results(stored, rows, columns)

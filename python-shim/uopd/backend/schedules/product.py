"""Schedules a matmul of plain matrices as the wire's `product` op, whose whole pipeline is the
device's own: device/kernel/product_hopper.h or product_cdna.h."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tinygrad.dtype import dtypes

from uopd.backend.analysis.axes import spacing, vector_lanes
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.epilogue import store_results
from uopd.backend.ir.layout import Layout, log2
from uopd.backend.ir.operand import declare, start_of
from uopd.backend.ir.tile import Registers, Tile, traded
from uopd.backend.ir.values import Program
from uopd.backend.ir.waves import Side, Waves
from uopd.backend.schedules import matmul_cost
from uopd.backend.schedules.cost import FETCHED_BYTES, TRIP_CYCLES, Candidate
from uopd.backend.schedules.matmul_kinds import large_contraction, plain_matrices

# As in docs/programs.md.
RUN = 8  # neighbouring sums that a thread holds
SHAPES = [(128, 256), (256, 128), (128, 128), (64, 256), (64, 128)]

NARROW_BYTES = 4  # of a store
STEP = 64  # along k
START_CYCLES = 4000  # to fill the stages, and to hand over the sums


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if not chip.staging_bytes or (contraction := large_contraction(kernel, chip)) is None:
        return
    matrices = plain_matrices(contraction, chip)
    for m, n in SHAPES:
        if len(matrices) * m * n <= matmul_cost.MOST_SUMS * THREADS:
            writing = partial(write, contraction, matrices, m, n)
            yield Candidate(f"product_{m}x{n}", cycles(contraction, m, n, chip), writing)


def cycles(contraction: Contraction, m: int, n: int, chip: Chip) -> float:
    """A step's copies and its multiplying overlap."""
    steps = sum(matmul_cost.tiles_along(each.k, STEP) for each in contraction.matmuls)
    fetching = (m + n) * contraction.dtype.itemsize / FETCHED_BYTES
    step = matmul_cost.STEP_CYCLES + STEP * max(m * n / chip.matrix_multiply_adds, fetching)
    if chip.lacks_tma:  # every thread waits for its own copies, before the next step
        step += TRIP_CYCLES
    block = START_CYCLES + matmul_cost.writing_cycles(contraction, m, n) + steps * step
    return matmul_cost.rounds(contraction, m, n, chip.workgroups) * block


def write(
    contraction: Contraction, matrices: list[tuple[Matrix, Matrix]], m: int, n: int
) -> Program:
    rows, columns = ([(axis, i) for i in range(log2(side))] for axis, side in (("m", m), ("n", n)))
    block = Waves(
        contraction.batch, Side(contraction.m, rows), Side(contraction.n, columns), THREADS
    )
    builder, bits = block.builder, columns + rows
    run, last = log2(RUN), log2(RUN * THREADS)
    # If a thread cannot store its run in vectors, neighbouring threads should have neighbours.
    target = contraction.store.src[0]
    whole = log2(vector_lanes(target, contraction.n[0]))
    narrow = (
        spacing(target, contraction.n[0]) == 1 and target.dtype.itemsize << whole <= NARROW_BYTES
    )
    scattered = range(whole, run) if narrow else ()
    share, job = block.share(Layout([*bits[run:last]], bits[:run] + bits[last:])), block.job
    results = {}
    for matmul, pair in zip(contraction.matmuls, matrices, strict=True):
        operands = [declare(block, each, start_of(builder, each, job.batch)) for each in pair]
        sums = Registers(builder, dtypes.float32, len(share.elements))
        place = (builder.integer(job.place[axis]) for axis in "mn")
        builder.effect("product", sums.memory, *operands, *place, m, n)
        tile = Tile(share, sums.read())
        for i in scattered:
            lane = log2(WAVE) - run + i
            tile = traded(builder, tile, bits[i], bits[run + lane], 1 << lane)
        results[matmul.reduction] = block.results_in(tile)
    store_results(block, contraction.store, job.batch, contraction.m, contraction.n, results)
    return builder.program

"""Schedules a contraction on a GPU, in tiles that the program stages itself.

A block computes one tile of the output. It walks along k with two copies of each operand's tile
in local memory. In each step it starts the loads of the next tiles, multiplies the present ones,
and only then applies the fused work to what has arrived and stores it: one barrier a step.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.axes import is_window, points, vector_lanes
from uopd.backend.analysis.chip import VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Matmul, separable_contraction
from uopd.backend.ir import tile
from uopd.backend.ir.block import Block, Side, Stage
from uopd.backend.ir.layout import UNITS, Cells, Tiling, Unit
from uopd.backend.ir.tile import EXCHANGED_BITS, ZERO, Carried, Shared, Tile
from uopd.backend.ir.values import DTYPES, Program, Sum
from uopd.backend.schedules import matmul_cost
from uopd.backend.schedules.cost import Candidate

# Below these, a product is bound by memory or by its own start, and no tiling is worth costing.
LEAST_SIDE = 16  # unless an operand is a window, which reads each element many times
LEAST_DEPTH = 8
FEW_STEPS = 8  # with no more, it pays to repeat the code of the last step without its loads


def large_contraction(kernel: Kernel, chip: Chip) -> Contraction | None:
    if len(kernel.axes) < 2 or not kernel.reductions:
        return None
    contraction = separable_contraction(kernel)
    reads = (each.main for matmul in contraction.matmuls for each in matmul.operands)
    side = min(points(contraction.m), points(contraction.n))
    depth = min(points(matmul.k) for matmul in contraction.matmuls)
    wide = chip.pays(side, LEAST_SIDE) or any(map(is_window, reads))
    if not (wide and chip.pays(depth, LEAST_DEPTH)):
        raise UnsupportedError("a side of its product is too short")
    return contraction


def matrix_unit(dtype: DType, chip: Chip) -> Unit | None:
    """The first of the device's matrix instructions that sums `dtype` in float32."""
    if not chip.uses_matrix_units or (dtype is dtypes.float32 and not chip.allows_tf32):
        return None
    return next(
        (unit for unit in UNITS.values() if chip.multiplies(unit.name, DTYPES[dtype])), None
    )


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (contraction := large_contraction(kernel, chip)) is None:
        return
    if (unit := matrix_unit(contraction.dtype, chip)) is None:
        contraction, unit = replace(contraction, dtype=dtypes.float32), UNITS["fma"]
    for tiling, cycles in matmul_cost.of_tilings(contraction, unit, chip).items():
        yield Candidate(str(tiling), cycles, partial(write, contraction, tiling, chip))


def write(contraction: Contraction, tiling: Tiling, chip: Chip) -> Program:
    # No compiler delays loads past a barrier, but AMD's barriers wait for them.
    pipeline = Pipeline(contraction, tiling, loads_early=not chip.is_amd)
    sums = {matmul.reduction: pipeline.sum(matmul) for matmul in contraction.matmuls}
    pipeline.block.store_tiles(contraction.store, sums)
    return pipeline.builder.program


class Pipeline:
    """With `loads_early`, a step's loads start before its barrier."""

    def __init__(self, contraction: Contraction, tiling: Tiling, loads_early: bool) -> None:
        self.contraction, self.tiling, self.loads_early = contraction, tiling, loads_early
        runs = {
            "m": VECTOR_BYTES // dtypes.float32.itemsize,
            "n": vector_lanes(contraction.store.src[0], contraction.n[0]),
            "k": 1 << sum(axis == "k" for axis, _ in tiling.unit.layouts["n"].registers),
        }
        self.orders = {axis: tiling.order(axis, run) for axis, run in runs.items()}
        sides = contraction.batch, contraction.m, contraction.n
        self.block = Block(*sides, self.orders, tiling.threads)
        self.builder = self.block.builder
        exchanged = 4 * tiling.threads << EXCHANGED_BITS if tiling.waves.k else 0
        local_bytes = max(tiling.operand_bytes(contraction.dtype.itemsize), exchanged)
        self.local = self.builder.pinned("local", dtypes.float32, local_bytes // 4)

    def sum(self, matmul: Matmul) -> Tile:
        builder, tiling = self.builder, self.tiling
        stages = [self.stage(matmul, axis) for axis in "mn"]
        steps = self.block.tile_count(matmul.k, tiling.side("k"))
        sums = Carried(builder, self.block.share(tiling.held("k")))
        most = steps.bounds()[1]
        looped = steps.plus(-1) if most <= FEW_STEPS else steps

        def multiply(step: Sum) -> Tile:
            totals, copy = sums.read(), builder.divide(step, 2)[1]
            for k in tile.each(tiling.repeat_bits("k"), {}):
                a, b = (stage.read(k, copy) for stage in stages)
                totals = tile.product(builder, tiling.unit, a, b, totals)
            return totals

        for deposit in [stage.fetch(ZERO, ZERO) for stage in stages]:
            deposit(ZERO)
        if looped != ZERO:
            with builder.loop(looped) as step:
                if not self.loads_early:
                    builder.effect("barrier")
                term = builder.divide(step.plus(1), most)[1].times(tiling.side("k"))
                deposits = [stage.fetch(ZERO, term) for stage in stages]
                if self.loads_early:
                    builder.effect("barrier")
                sums.write(multiply(step))
                for deposit in deposits:
                    deposit(builder.divide(step.plus(1), 2)[1])
        if looped != steps:
            builder.effect("barrier")
        totals = multiply(steps.plus(-1)) if looped != steps else sums.read()
        if tiling.waves.k or matmul is not self.contraction.matmuls[-1]:
            builder.effect("barrier")
        order = [bit for bit in self.orders["n"] + self.orders["m"] if bit in sums.share.registers]
        return tile.reduce(builder, totals.part(order, {}), tiling.wave_bits("k"), self.local)

    def stage(self, matmul: Matmul, axis: str) -> Stage:
        m, k = map(self.tiling.side, "mk")
        start, operand = Sum(m * k if axis == "n" else 0), matmul.operands["mn".index(axis)]
        room = Shared(self.builder, self.local, self.contraction.dtype, Cells([], {}), start)
        sides = self.block.sides[axis], Side(matmul.k, self.orders["k"], ZERO)
        return Stage(self.block, self.tiling, axis, operand, *sides, room)

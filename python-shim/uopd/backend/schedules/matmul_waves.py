"""Schedules a matmul on any GPU, with waves that stage its operands in local memory themselves.

An operand may be any expression: a norm's result, dequantised weights, or a convolution's patches.
Each has two slots, so a step needs one barrier.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tinygrad.dtype import dtypes

from uopd.backend.analysis.axes import vector_lanes
from uopd.backend.analysis.chip import VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.ir import tile
from uopd.backend.ir.epilogue import Results
from uopd.backend.ir.layout import UNITS, Tiling
from uopd.backend.ir.mma import Accumulator, WaveAccumulator, WaveFactor
from uopd.backend.ir.operand import LocalLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.tile import EXCHANGED_BITS, Room, Tile
from uopd.backend.ir.values import Program, Sum
from uopd.backend.ir.waves import Side, Waves
from uopd.backend.schedules import matmul_cost
from uopd.backend.schedules.cost import Candidate
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_kinds import large_contraction, matrix_unit


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (contraction := large_contraction(kernel, chip)) is None:
        return
    if (unit := matrix_unit(contraction.dtype, chip)) is None:
        contraction, unit = replace(contraction, dtype=dtypes.float32), UNITS["fma"]
    for tiling, cycles in matmul_cost.of_tilings(contraction, unit, chip).items():
        yield Candidate(str(tiling), cycles, partial(program, contraction, tiling, chip))


def program(contraction: Contraction, tiling: Tiling, chip: Chip) -> Program:
    return write(contraction.store, contraction.matmuls, Block(contraction, tiling, chip))


class Block(Waves, MatmulBlock[WaveFactor]):
    def __init__(self, contraction: Contraction, tiling: Tiling, chip: Chip) -> None:
        self.contraction, self.tiling = contraction, tiling
        self.m, self.n = contraction.m, contraction.n
        # No compiler delays loads past a barrier, but AMD's barriers wait for them.
        self.loads_early = not chip.is_amd
        runs = {
            "m": VECTOR_BYTES // dtypes.float32.itemsize,
            "n": vector_lanes(contraction.store.src[0], contraction.n[0]),
            "k": 1 << sum(axis == "k" for axis, _ in tiling.unit.layouts["n"].registers),
        }
        self.orders = {axis: tiling.order(axis, run) for axis, run in runs.items()}
        sides = Side(self.m, self.orders["m"]), Side(self.n, self.orders["n"])
        super().__init__(contraction.batch, *sides, tiling.threads)
        exchanged_bytes = 4 * tiling.threads << EXCHANGED_BITS if tiling.waves.k else 0
        local_bytes = max(tiling.operand_bytes(contraction.dtype.itemsize), exchanged_bytes)
        self.local = self.builder.pinned("local", dtypes.float32, local_bytes // 4)
        self.held = self.share(tiling.sums_layout)

    def jobs(self) -> Iterator[Job]:
        yield self.job

    def loaders(self, matmul: Matmul) -> tuple[LocalLoader, LocalLoader]:
        size_of_a = self.tiling.side("m") * self.tiling.side("k")
        return self.loader(matmul, "m", 0), self.loader(matmul, "n", size_of_a)

    def loader(self, matmul: Matmul, axis: str, start: int) -> LocalLoader:
        operand, depth = matmul.operands["mn".index(axis)], Side(matmul.k, self.orders["k"])
        room = Room(self.local, self.contraction.dtype, Sum(start))
        return LocalLoader(self, self.tiling, axis, operand, self.sides[axis], depth, room, slots=2)

    def steps(self, matmul: Matmul) -> Steps:
        """The load that follows the last step wraps round, and so needs no gate."""
        length = self.tile_count(matmul.k, self.tiling.side("k"))
        return Steps(length, lambda turn: self.builder.divide(turn, length.bounds()[1])[1])

    def accumulator(self) -> WaveAccumulator:
        return WaveAccumulator(self.builder, self.tiling, self.held)

    def results(self, job: Job, matmul: Matmul, sums: Accumulator[WaveFactor]) -> Results:
        """Waves that each summed a part of k add those up in local memory."""
        order = [bit for bit in self.orders["n"] + self.orders["m"] if bit in self.held.registers]
        own = Tile(self.held, sums.read()).part(order, {})
        if self.tiling.waves.k or matmul is not self.contraction.matmuls[-1]:
            self.builder.effect("barrier")
        return self.results_in(
            tile.reduce(self.builder, own, self.tiling.wave_bits("k"), self.local)
        )

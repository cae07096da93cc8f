"""The matmul's algorithm, for every GPU.

A block computes tiles of the output. For each it goes along k, adds the product of a tile of A and
one of B to its sums, and then does the kernel's epilogue on those. Three things are left to the
kind of block: how each operand is loaded, which matrix unit multiplies, and who holds each sum.

matmul_waves         any operands, on mma, wmma, mfma or plain multiply-adds
matmul_warpgroups    plain matrices, by TMA and wgmma
matmul_dequantising  quantised weights, dequantised into wgmma's registers; this one needs a copy of
                     its inputs first, so regions/float32_matmuls.py offers it
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes
from uopd.backend.analysis.matmul import Matmul
from uopd.backend.ir.epilogue import Results, store_results
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.mma import Accumulator, Factor
from uopd.backend.ir.operand import TileLoader
from uopd.backend.ir.pipeline import Job, Pipeline, Steps
from uopd.backend.ir.values import Program


def write(store: UOp, matmuls: Sequence[Matmul], block: MatmulBlock[Factor]) -> Program:
    """The store's value is any expression of the matmuls, which have the same m and n."""
    loaders = {matmul: block.loaders(matmul) for matmul in matmuls}
    pipelines = {matmul: block.pipeline(matmul, loaders[matmul]) for matmul in matmuls}
    for job in block.jobs():
        results = {}
        for matmul, (a, b) in loaders.items():
            sums = block.accumulator()
            for turn in pipelines[matmul].turns(job):
                sums.add(a.fragments(turn), b.fragments(turn))
            results[matmul.reduction] = block.results(job, matmul, sums)
        store_results(block, store, job.batch, block.m, block.n, results)
    return block.builder.program


class MatmulBlock(Grid, Generic[Factor]):
    m: Axes
    n: Axes
    loads_early = False

    def jobs(self) -> Iterator[Job]:
        raise NotImplementedError

    def first_job(self) -> Job | None:
        """A block with several jobs gives the first, whose loads start before their loop."""
        return None

    def loaders(self, matmul: Matmul) -> tuple[TileLoader[Factor], TileLoader[Factor]]:
        raise NotImplementedError

    def steps(self, matmul: Matmul) -> Steps:
        raise NotImplementedError

    def accumulator(self) -> Accumulator[Factor]:
        """Gives one that holds zeros."""
        raise NotImplementedError

    def results(self, job: Job, matmul: Matmul, sums: Accumulator[Factor]) -> Results:
        """Hands the finished sums to the threads that should store them."""
        raise NotImplementedError

    def pipeline(self, matmul: Matmul, loaders: Sequence[TileLoader[Factor]]) -> Pipeline:
        steps = self.steps(matmul)
        return Pipeline(self.builder, loaders, lambda _: steps, self.first_job(), self.loads_early)

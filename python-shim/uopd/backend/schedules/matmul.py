"""The matmul's algorithm, for every GPU.

A block computes tiles of the output. For each it goes along k, adds the product of a tile of A and
one of B to its sums, and then does the kernel's epilogue on those. Three things are left to the
kind of block: how each operand is loaded, which matrix unit multiplies, and who holds each sum.

matmul_waves       through local memory, on mma, wmma, mfma or plain multiply-adds
matmul_direct      straight into registers, on the same matrix units
matmul_warpgroups  by TMA or through registers, on wgmma
"""

from __future__ import annotations

from typing import Generic

from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.ir.epilogue import Results, store_results
from uopd.backend.ir.mma import Accumulator, Fragment, Totals
from uopd.backend.ir.operand import TileLoader
from uopd.backend.ir.pipeline import Block, Job, Pipeline, Steps
from uopd.backend.ir.values import Program


def write(contraction: Contraction, block: MatmulBlock[Fragment]) -> Program:
    loaders = {matmul: block.loaders(matmul) for matmul in contraction.matmuls}
    pipelines = {matmul: block.pipeline(matmul, *loaders[matmul]) for matmul in loaders}
    for job in block.jobs():
        results = {}
        for matmul, (a, b) in loaders.items():
            sums = block.accumulator()
            for turn in pipelines[matmul].turns(job):
                sums.add(a.fragments(job, turn), b.fragments(job, turn), a.gates(job, turn))
            results[matmul.reduction] = block.results(job, matmul, sums.read())
        store_results(block, contraction.store, job.batch, contraction.m, contraction.n, results)
    return block.builder.program


class MatmulBlock(Block, Generic[Fragment]):
    loads_early = False

    def loaders(self, matmul: Matmul) -> tuple[TileLoader[Fragment], TileLoader[Fragment]]:
        raise NotImplementedError

    def steps(self, matmul: Matmul) -> Steps:
        raise NotImplementedError

    def accumulator(self) -> Accumulator[Fragment]:
        """Gives one that holds zeros."""
        raise NotImplementedError

    def results(self, job: Job, matmul: Matmul, sums: Totals) -> Results:
        """Hands the finished sums to the threads that should store them."""
        raise NotImplementedError

    def pipeline(self, matmul: Matmul, *loaders: TileLoader[Fragment]) -> Pipeline:
        steps = self.steps(matmul)
        return Pipeline(self.builder, loaders, lambda _: steps, self.first_job(), self.loads_early)

"""Attention's algorithm, for every GPU, forward and backward. No score reaches memory.

A block takes tiles of rows. For each it goes along those keys that its block mask leaves: it
multiplies for the scores, makes weights of them in registers, and adds their product with the
values to its sums. A pass for a gradient has a second score, and other weights.

attention_waves       on mma, wmma or mfma, with tiles that the waves stage themselves
attention_warpgroups  on wgmma, with tiles that TMA brings
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Generic

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.masks import Masks
from uopd.backend.ir.attention_rows import Layout, Places, Rows
from uopd.backend.ir.block_mask import BlockMask, KeyBlocks
from uopd.backend.ir.mma import Accumulator, Factor, Fragment
from uopd.backend.ir.pipeline import Block, Job, Loader, Pipeline
from uopd.backend.ir.values import Program, Sum, Value


def write(
    attention: Attention,
    masks: Masks,
    block_mask: BlockMask | None,
    block: AttentionBlock[Fragment],
) -> Program:
    @functools.cache
    def key_blocks(job: Job) -> KeyBlocks:
        found = KeyBlocks(block, attention.keys, block.keys_a_step, bool(masks.idle))
        if block_mask:
            found.follow(block_mask, block.lane, {**job.batch, block_mask.tile: job.place["m"]})
        return found

    rows = Rows(block, attention, masks, block.layout, block.sums)
    first = block.first_job()
    pipeline = Pipeline(block.builder, block.loaders, lambda job: key_blocks(job).steps, first)
    for job in block.jobs():
        with block.queries(job) as queries:
            rows.start(job)
            pipeline.open(job)
            for turn, step, is_masked in key_blocks(job).turns():
                with pipeline.turn(job, turn):
                    for within in block.parts(step, is_masked):
                        rows.go_to(within.plus(step, block.keys_a_step))
                        factors = zip(block.scores, queries, block.keys(turn, within), strict=True)
                        scores = [sums.matmul(q, k) for sums, q, k in factors]
                        weights = rows.weigh(scores, is_masked)
                        if attention.values is not None:
                            block.sums.add(block.as_factor(weights), block.values(turn, within))
        rows.store(block.results)
    return block.builder.program


class AttentionBlock(Block, Generic[Fragment]):
    keys_a_step: int
    lane: Sum  # this thread's number in its wave
    layout: Layout
    loaders: Sequence[Loader]  # of keys and values
    scores: Sequence[Accumulator[Fragment]]
    sums: Accumulator[Fragment]

    def queries(self, job: Job) -> AbstractContextManager[Sequence[Factor[Fragment]]]:
        """Holds the job's rows for each score, while the context lasts."""
        raise NotImplementedError

    def parts(self, step: Sum, is_masked: bool) -> Iterator[Sum]:
        """Takes a step's keys in parts whose scores fit in registers. Gives each one's first."""
        raise NotImplementedError

    def keys(self, turn: Sum, within: Sum) -> Sequence[Factor[Fragment]]:
        raise NotImplementedError

    def values(self, turn: Sum, within: Sum) -> Factor[Fragment]:
        raise NotImplementedError

    def results(self, sums: Sequence[Value]) -> tuple[Sequence[Value], Places]:
        """Hands the finished sums to the threads of their rows that should store them."""
        return sums, self.layout.sums

    def as_factor(self, weights: Sequence[Value]) -> Factor[Fragment]:
        """Turns values that lie as a matmul's sums do into the next one's A."""
        raise NotImplementedError

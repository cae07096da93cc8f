"""Makes vast scores a strip at a time, for each of their readers anew.

The same few kernels run for every strip. A counter in scratch tells them which it is. One reader
subtracts the maximum that another found, so each score is summed in the same order for all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, points, resized, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import fenced
from uopd.backend.ir.values import Program
from uopd.backend.regions.costed_splits import cheapest
from uopd.backend.regions.parts import Part, Planned, Scratch, kernel_of
from uopd.backend.regions.scores import Inliner, with_whole_axes
from uopd.backend.regions.splitting import cut
from uopd.backend.schedules import matmul_waves, ranking, simd_matmul

# Scores, on a GPU and on a CPU. Fewer than VAST are stored, since that is about twice as quick.
VAST = {True: 1 << 30, False: 1 << 26}
CHUNK = {True: 1 << 26, False: 1 << 22}
LEAST_LINES = 64  # of a strip, so that it is still a product
LEAST_CHUNKS = 3


def is_vast(inliner: Inliner, chip: Chip) -> bool:
    return inliner.scorers[0].results >= VAST[chip.is_gpu]


def of(inliner: Inliner, chip: Chip) -> list[list[Part]]:
    """For each reader."""
    scratch, bodies = (
        Scratch(inliner.scorers[0].target.src[0]),
        map(inliner.rejoined, inliner.readers),
    )
    return [
        in_chunks(with_whole_axes(inliner.inlined(b.stores[0], fenced)), scratch, chip)
        for b in bodies
    ]


def in_chunks(store: UOp, scratch: Scratch, chip: Chip) -> list[Part]:
    score = next(uop for uop in store.toposort() if uop.op is Ops.REDUCE)
    axes = sorted((axis for axis in score.ranges if axis in store.ranges), key=size)
    if not all(map(is_fixed, axes)) or store.src[0].src[0] in store.src[1].backward_slice:
        raise UnsupportedError("a length is symbolic, or a reader works in place")
    counter = scratch.buffer(dtypes.int32, 1).index(UOp.const(0))
    scores, chunks, moves = points(score.ranges), 1, {}
    room = min(CHUNK[chip.is_gpu], scores // LEAST_CHUNKS)
    for axis in axes:  # the rows come last
        rest = scores // size(axis)
        least = LEAST_LINES if axis is axes[-1] and not chip.force else 1
        lines = min(max(room // rest, least), size(axis))
        count = -(-size(axis) // lines)
        number = counter.cast(dtypes.weakint).maximum(0) // chunks % count
        # The last strip overlaps the one before it, where they do not come out even.
        first = (
            number * lines
            if size(axis) % lines == 0
            else (number * lines).minimum(size(axis) - lines)
        )
        moves[axis] = first + resized(axis, lines)
        scores, chunks = rest * lines, chunks * count
    kernel, kernels = kernel_of(store.substitute(moves, walk=True).simplify()), list[Part]()
    while inner := [each for each in kernel.reductions if kernel.terms(each) > 1]:
        scoring, kernel = cut(kernel, inner[0], scratch)
        kernels.append(in_order(scoring, chip))
    kernels += cheapest(kernel, scratch, chip).parts
    start, step = (kernel_of(counter.store(n)) for n in (counter.const_like(0), counter + 1))
    return [start, *[*kernels, step] * chunks]


def in_order(matmul: Kernel, chip: Chip) -> Planned:
    """Gives a program that adds each of its terms in turn, whatever its shape: in panels on a CPU,
    and on a GPU in tiles of plain multiply-adds whose waves do not share a sum."""
    plain = replace(chip, uses_matrix_units=0, force=chip.force or "any")
    offered = (matmul_waves if chip.is_gpu else simd_matmul).candidates(matmul, plain)
    if not (fitting := [c for c in offered if not chip.is_gpu or c.name.endswith("x1")]):
        raise UnsupportedError("its scores are no product of matrices")
    name, cycles, write = ranking.best(fitting, chip)
    axes = (*matmul.axes, *matmul.reductions[0].src[1:])
    return Planned(name, cycles, axes, 2, cast("Callable[[], Program]", write))

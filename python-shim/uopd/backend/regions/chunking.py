"""Computes vast attention scores a chunk at a time, anew for each of their readers.

A reader's results are independent along its output axes, so it can be run on one chunk of those
after another, if their lengths are fixed and it does not work in place. The same few kernels run
for every chunk, and a counter in scratch tells them which it is. One reader subtracts the maximum
that another found, so each score is summed in the same order for all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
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

# These count scores. Fewer than a vast number are stored, since that is about twice as quick.
VAST_ON_GPU, VAST_ON_CPU = 1 << 30, 1 << 26
CHUNK_ON_GPU, CHUNK_ON_CPU = 1 << 26, 1 << 22
LEAST_ROWS = 64  # of a chunk, so that it is still a matmul
LEAST_CHUNKS = 3


def is_vast(inliner: Inliner, chip: Chip) -> bool:
    return inliner.scorers[0].results >= (VAST_ON_GPU if chip.is_gpu else VAST_ON_CPU)


def parts_of(inliner: Inliner, chip: Chip) -> list[list[Part]]:
    """Returns the parts that replace each of the readers."""
    scratch = Scratch(inliner.scorers[0].target.src[0])
    parts = []
    for reader in map(inliner.rejoined, inliner.readers):
        store = with_whole_axes(inliner.inlined(reader.stores[0], fenced))
        parts.append(in_chunks(store, scratch, chip))
    return parts


def in_chunks(store: UOp, scratch: Scratch, chip: Chip) -> list[Part]:
    """Returns the kernels that do a reader's store, repeated for each chunk."""
    score = next(uop for uop in store.toposort() if uop.op is Ops.REDUCE)
    axes = sorted((axis for axis in score.ranges if axis in store.ranges), key=size)
    if not all(map(is_fixed, axes)) or store.src[0].src[0] in store.src[1].backward_slice:
        raise UnsupportedError("a length is symbolic, or a reader works in place")
    counter = scratch.buffer(dtypes.int32, 1).index(UOp.const(0))
    scores = points(score.ranges)
    room = min(CHUNK_ON_GPU if chip.is_gpu else CHUNK_ON_CPU, scores // LEAST_CHUNKS)
    chunks = 1
    moves = {}
    for axis in axes:  # the rows come last
        rest = scores // size(axis)
        least = LEAST_ROWS if axis is axes[-1] and not chip.force else 1
        length = min(max(room // rest, least), size(axis))
        count = ceildiv(size(axis), length)
        number = counter.cast(dtypes.weakint).maximum(0) // chunks % count
        first = number * length
        if size(axis) % length:  # the last chunk overlaps the one before it
            first = first.minimum(size(axis) - length)
        moves[axis] = first + resized(axis, length)
        scores = rest * length
        chunks *= count
    kernel = kernel_of(store.substitute(moves, walk=True).simplify())
    kernels: list[Part] = []
    while inner := [each for each in kernel.reductions if kernel.terms(each) > 1]:
        scoring, kernel = cut(kernel, inner[:1], scratch)
        kernels.append(in_order(scoring, chip))
    kernels += cheapest(kernel, scratch, chip).parts
    start = kernel_of(counter.store(counter.const_like(0)))
    step = kernel_of(counter.store(counter + 1))
    return [start, *[*kernels, step] * chunks]


def in_order(matmul: Kernel, chip: Chip) -> Planned:
    """Returns a matmul's program that adds its terms in turn, whatever its shape. On a CPU that is
    the SIMD matmul. On a GPU it is a tiled one of plain multiply-adds, whose waves do not share a
    sum."""
    plain = replace(chip, uses_matrix_units=0, force=chip.force or "any")
    offered = (matmul_waves if chip.is_gpu else simd_matmul).candidates(matmul, plain)
    fitting = [each for each in offered if not chip.is_gpu or each.name.endswith("x1")]
    if not fitting:
        raise UnsupportedError("its scores are no matmul")
    name, work, write = ranking.best(fitting, chip)
    axes = (*matmul.axes, *matmul.reductions[0].src[1:])
    return Planned(name, work, axes, 2, cast("Callable[[], Program]", write))

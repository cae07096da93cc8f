"""Makes vast scores a strip at a time, for each of their readers anew.

The same few kernels run for every strip. A counter in scratch tells them which it is.
"""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, points, resized, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import fenced
from uopd.backend.regions.costed_splits import cheapest
from uopd.backend.regions.pieces import Part, Scratch, kernel_of
from uopd.backend.regions.splitting import untangled
from uopd.backend.regions.squares import Inliner, with_whole_axes

# Scores, on a GPU and on a CPU. Fewer than VAST are stored, since that is about twice as quick.
VAST = {True: 1 << 30, False: 1 << 26}
STRIP = {True: 1 << 26, False: 1 << 22}
LEAST_LINES = 64  # of a strip, so that it is still a product
LEAST_STRIPS = 3


def is_vast(inliner: Inliner, chip: Chip) -> bool:
    return inliner.squares[0].results >= VAST[chip.is_gpu]


def of(inliner: Inliner, chip: Chip) -> list[list[Part]]:
    """For each reader."""
    scratch, bodies = (
        Scratch(inliner.squares[0].target.src[0]),
        map(inliner.rejoined, inliner.readers),
    )
    return [
        in_strips(with_whole_axes(inliner.inlined(b.stores[0], fenced)), scratch, chip)
        for b in bodies
    ]


def in_strips(store: UOp, scratch: Scratch, chip: Chip) -> list[Part]:
    score = next(uop for uop in store.toposort() if uop.op is Ops.REDUCE)
    axes = sorted((axis for axis in score.ranges if axis in store.ranges), key=size)
    if not all(map(is_fixed, axes)) or store.src[0].src[0] in store.src[1].backward_slice:
        raise UnsupportedError("a length is symbolic, or a reader works in place")
    counter = scratch.buffer(dtypes.int32, 1).index(UOp.const(0))
    scores, strips, moves = points(score.ranges), 1, {}
    room = min(STRIP[chip.is_gpu], scores // LEAST_STRIPS)
    for axis in axes:  # the rows come last
        rest = scores // size(axis)
        least = LEAST_LINES if axis is axes[-1] and not chip.force else 1
        lines = min(max(room // rest, least), size(axis))
        count = -(-size(axis) // lines)
        number = counter.cast(dtypes.weakint).maximum(0) // strips % count
        # The last strip overlaps the one before it, where they do not come out even.
        first = (
            number * lines
            if size(axis) % lines == 0
            else (number * lines).minimum(size(axis) - lines)
        )
        moves[axis] = first + resized(axis, lines)
        scores, strips = rest * lines, strips * count
    parts = untangled(kernel_of(store.substitute(moves, walk=True).simplify()), scratch, chip)
    ways = (cheapest(part, scratch, chip) for part in parts.parts if isinstance(part, Kernel))
    kernels = [each for way in ways for each in way.parts]
    start, step = (kernel_of(counter.store(n)) for n in (counter.const_like(0), counter + 1))
    return [start, *[*kernels, step] * strips]

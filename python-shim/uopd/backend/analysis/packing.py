"""Orders the terms of a quantised matmul, for inputs that are copied anyway.

A matrix instruction has a few threads share a line, each with a run of eight terms. If those runs
are neighbours, the threads all work out the same scale, each for its eight weights. A copy of the
inputs can have its terms in any order, and in this one a thread gets the next eight weights too:

    thread    0      1       2       3       0      1       ...
    terms     0-7    16-23   64-71   80-87   32-39  48-55   ...    later 8-15, 24-31, ...

Here a byte holds the weights k and k + 32, so those stay with one thread.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points, resized, size
from uopd.backend.analysis.gemv import selecting_bits, trailing_zeros

RUN_BITS = 3  # a thread takes eight neighbouring terms at once
HELD_BITS = 5  # and in a step, at least 32 of each line


class Packing(NamedTuple):
    """New axes for k. One load of a line's threads takes all the points of the inner ones."""

    inner: Axes
    outer: Axes
    moves: dict[UOp, UOp]  # each old axis, in terms of the new

    @property
    def k(self) -> Axes:
        return *self.inner, *self.outer

    def moved(self, value: UOp) -> UOp:
        return value.substitute(self.moves, walk=True).simplify() if self.moves else value


def packing_of(weights: UOp, k: Axes, lane_bits: int) -> Packing:
    """`k` is in the weights' own order, and 2^lane_bits threads share a line. A k that does not
    divide so stays as it is."""
    own = [*dict.fromkeys([*range(RUN_BITS), *selecting_bits(weights, k), RUN_BITS])][:HELD_BITS]
    free = (place for place in itertools.count() if place not in own)
    inner = [*range(RUN_BITS), *itertools.islice(free, lane_bits)]
    count = max(inner) + 1
    axes, moves = in_bits(k, count)
    if points(axes[:count]) != 1 << count:
        return Packing(k, (), {})
    early = [place for place in own if place < count and place not in inner]
    outer = [*early, *range(count, len(axes))]
    return Packing(tuple(axes[at] for at in inner), tuple(axes[at] for at in outer), moves)


def in_bits(k: Axes, count: int) -> tuple[list[UOp], dict[UOp, UOp]]:
    """Splits up to `count` axes of two points off the inner end. Returns all the new axes, and
    each old one in terms of those."""
    axes: list[UOp] = []
    moves = {}
    for axis in k:
        bits = min(max(count - len(axes), 0), trailing_zeros(size(axis)))
        sizes = [*[2] * bits, size(axis) >> bits]
        parts = [resized(axis, each, at) for at, each in enumerate(sizes) if each > 1]
        moves[axis] = sum((part * (1 << at) for at, part in enumerate(parts)), UOp.const(0))
        axes += parts
    return axes, moves

"""Follows a block mask, so that a tile of attention's rows visits only the keys that it must.

A block mask says of each step along the keys whether the script's mask leaves any of it live, and
whether it changes any. Dead steps at either end are skipped. The unchanged ones come first, if they
are one stretch, so that they can take a loop that has no mask in it. For a causal tile:

    entry  LIVE      LIVE      LIVE | MASKED  0        0
    loop   unmasked  unmasked  masked         skipped  skipped
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points
from uopd.backend.analysis.chip import WAVE
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.pipeline import Steps
from uopd.backend.ir.tile import ZERO
from uopd.backend.ir.values import Sum, Value

LIVE, MASKED = 1, 2  # bits of an entry


class BlockMask(NamedTuple):
    entry: UOp  # at these two axes and the batch's
    tile: UOp
    step: UOp


class KeyBlocks:
    """Until it follows a block mask it takes every step. If the script has no mask, all but a
    ragged last one are then plain."""

    def __init__(self, grid: Grid, keys: Axes, side: int, masked: bool) -> None:
        self.grid, self.builder, self.in_order = grid, grid.builder, True
        self.last_whole = points(keys) // side - 1
        self.count = self.every = grid.tile_count(keys, side)
        self.whole = self.builder.divide(grid.extent(keys), side)[0]
        self.most = self.count.bounds()[1]
        self.first, self.first_plain, self.plain = ZERO, ZERO, ZERO if masked else self.whole

    def follow(self, block_mask: BlockMask, lane: Sum, at: Point) -> None:
        """Each wave reads the tile's row of entries."""
        builder, grid = self.builder, self.grid
        self.numbers = [lane.plus(first) for first in range(0, self.most, WAVE)]
        places = [
            {**at, block_mask.step: grid.at_most(each, self.most - 1)} for each in self.numbers
        ]
        self.entries = Evaluator(builder, places).values(block_mask.entry, dtypes.int32)
        first_plain, plain = self.span(unmasked := self.among(self.whole, LIVE))
        counted = self.over(unmasked, "add", lambda _: Sum(1))
        unbroken = builder.pure("eq", dtypes.bool, *map(builder.integer, (plain, counted)))
        plain = builder.either(unbroken, plain, ZERO)
        found = *self.span(self.among(self.every, LIVE, LIVE | MASKED)), first_plain, plain
        agreed = (builder.pinned("broadcast", dtypes.int32, builder.integer(n)) for n in found)
        numbers = (grid.clamped(Sum.of(each), self.most) for each in agreed)
        self.first, self.count, self.first_plain, self.plain = numbers
        self.in_order = False

    def among(self, limit: Sum, *wanted: int) -> list[Value]:
        builder, chosen = self.builder, []
        for number, entry in zip(self.numbers, self.entries, strict=True):
            tests = (
                builder.pure("eq", dtypes.bool, entry, builder.integer(Sum(n))) for n in wanted
            )
            matches = functools.reduce(builder.op("or"), tests)
            chosen.append(builder.all((builder.less(number, limit), matches)))
        return chosen

    def over(self, chosen: list[Value], op: str, term: Callable[[Sum], Sum]) -> Sum:
        builder, pairs = self.builder, zip(chosen, self.numbers, strict=True)
        terms = (builder.integer(builder.either(test, term(n), ZERO)) for test, n in pairs)
        own = functools.reduce(builder.op(op), terms)
        return Sum.of(builder.shuffle_reduce(own, builder.op(op), 1, WAVE))

    def span(self, chosen: list[Value]) -> tuple[Sum, Sum]:
        """Gives the first of them, and how many steps reach to the last."""
        end = Sum(self.most)
        first = end.plus(self.over(chosen, "max", lambda number: end.plus(number, -1)), -1)
        return first, self.over(chosen, "max", lambda number: number.plus(1)).plus(first, -1)

    @property
    def steps(self) -> Steps:
        return Steps(self.count, self.step_at)

    def turns(self) -> Iterator[tuple[Sum, Sum, bool]]:
        """Opens each of its loops in turn. It gives the turn, the step that that takes, and whether
        the step may be masked or ragged."""
        builder, grid = self.builder, self.grid
        if self.plain != ZERO:
            with builder.loop(self.plain) as turn:
                yield turn, grid.at_most(self.first_plain.plus(turn), self.last_whole), False
        if (rest := self.count.plus(self.plain, -1)) != ZERO:
            with builder.loop(grid.clamped(rest, self.most)) as number:
                turn = self.plain.plus(number)
                yield turn, self.step_at(turn), True

    def step_at(self, turn: Sum) -> Sum:
        builder, after = self.builder, self.first.plus(turn)
        if not self.in_order:
            before = after.plus(self.plain, -1)
            around = builder.either(builder.less(before, self.first_plain), before, after)
            after = builder.either(
                builder.less(turn, self.plain), self.first_plain.plus(turn), around
            )
        return self.grid.clamped(after, self.most - 1)

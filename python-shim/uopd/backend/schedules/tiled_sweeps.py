"""Schedules a sweep on any GPU that has matrix units, in tiles that the program stages itself.

Each wave keeps a few rows in its registers, and multiplies them with a step's keys. Its weights
then go through local memory, which turns them from the layout of a product's sums to that of its
factor. The next step's keys and values are on their way meanwhile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import Axes, points, size
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir import tile
from uopd.backend.ir.block import Block, Side, Stage
from uopd.backend.ir.block_mask import BlockMask, KeyBlocks
from uopd.backend.ir.layout import Bit, Cells, Counts, Tiling, cell_order, log2
from uopd.backend.ir.softmax import Places, Weigher
from uopd.backend.ir.tile import ZERO, Share, Shared, Tile
from uopd.backend.ir.values import Program, Sum
from uopd.backend.schedules import cost
from uopd.backend.schedules.tiles import matrix_unit

KEYS = 32  # of a step
WIDEST = 128


class Plan(NamedTuple):
    scores: list[Tiling]
    sums: Tiling

    @property
    def rows(self) -> int:
        return self.sums.side("m")


def plan_of(attention: Attention, chip: Chip) -> Plan:
    unit = matrix_unit(attention.dtype, chip)
    depths = [size(score.depth) for score in attention.scores]
    if unit is None or max(*depths, points(attention.columns)) > WIDEST:
        raise UnsupportedError("it has no matrix unit, or its heads are too wide")

    def tiling(n: int, k: int) -> Tiling:
        repeats = (max(log2(n) - unit.bits["n"], 0), max(log2(k) - unit.bits["k"], 0))
        return Tiling(unit, Counts(0, *repeats), Counts(log2(THREADS // unit.threads), 0, 0))

    return Plan([tiling(KEYS, depth) for depth in depths], tiling(points(attention.columns), KEYS))


def cycles(attention: Attention, plan: Plan, chip: Chip) -> float:
    depth = plan.sums.side("n") + sum(each.side("k") for each in plan.scores)
    score = 2 * depth / chip.matrix_multiply_adds + attention.work / chip.vector_multiply_adds
    steps = -(-points(attention.keys) // KEYS)
    blocks = -(-size(attention.row) // plan.rows) * points(attention.batch)
    block = 3 * cost.TRIP_CYCLES + steps * (cost.TRIP_CYCLES + KEYS * plan.rows * score)
    return -(-blocks // chip.workgroups) * block


def bits(tiling: Tiling, axis: str) -> list[Bit]:
    return [(axis, i) for i in range(log2(tiling.side(axis)))]


class Writer(Block):
    def __init__(
        self, attention: Attention, plan: Plan, masks: Masks, table: BlockMask | None
    ) -> None:
        orders = {axis: bits(plan.sums, axis) for axis in "mn"}
        super().__init__(attention.batch, (attention.row,), attention.columns, orders, THREADS)
        self.attention, self.plan, builder = attention, plan, self.builder
        self.lane = tile.number(range(log2(WAVE)), dict(enumerate(self.thread_bits)))
        self.key_blocks = KeyBlocks(self, attention.keys, KEYS, bool(masks.idle))
        if table:
            self.key_blocks.follow(table, self.lane, self.batch | {table.tile: self.place["m"]})
        self.held = self.share(plan.sums.held("k"))
        self.lanes = [
            (i, b) for i, b in enumerate(plan.sums.held("k").threads) if b and b[0] == "n"
        ]
        self.row_bits = [bit for bit in self.held.registers if bit[0] == "m"]
        columns, partners = self.places(self.held, plan.sums), [1 << i for i, _ in self.lanes]
        self.weigher = Weigher(self, attention, masks, 1 << len(self.row_bits), columns, partners)
        sizes = [each.side("k") for each in plan.scores] + [plan.sums.side("n"), plan.rows]
        self.local = builder.pinned("local", attention.dtype, KEYS * sum(sizes))
        self.starts = [Sum(KEYS * sum(sizes[:i])) for i in range(len(sizes))]

    def places(self, share: Share, tiling: Tiling, first: Sum = ZERO) -> Places:
        rows = (tile.number(self.row_bits, each).constant for each in share.elements)
        columns = (tile.number(bits(tiling, "n"), each, first) for each in share.elements)
        return list(zip(rows, columns, strict=True))

    def stage(self, value: UOp, tiling: Tiling, n: Axes, k: Axes, start: Sum) -> Stage:
        side, depth = Side(n, bits(tiling, "n"), ZERO), Side(k, bits(tiling, "k"), ZERO)
        room = Shared(self.builder, self.local, self.attention.dtype, Cells([], {}), start)
        return Stage(self, tiling, "n", Operand(value, ()), side, depth, room)

    def write(self) -> Program:
        builder, attention, plan, key_blocks = (
            self.builder,
            self.attention,
            self.plan,
            self.key_blocks,
        )
        self.rows, self.keys, self.values = list[Tile](), list[Stage](), list[Stage]()
        for score, tiling, start in zip(attention.scores, plan.scores, self.starts, strict=False):
            self.keys.append(self.stage(score.keys, tiling, attention.keys, (score.depth,), start))
            share, depth = self.share(tiling.held("n")), self.keys[-1].depth
            self.rows.append(
                self.load(score.rows, (), share, self.sides["m"], depth)(attention.dtype)
            )
        if attention.values is not None:
            sides = attention.columns, attention.keys
            self.values = [self.stage(attention.values, plan.sums, *sides, self.starts[-2])]
        own = tile.each(self.row_bits, self.held.fixed)
        top = self.sides["m"]
        self.weigher.start(self.batch, [tile.number(top.order, each, top.start) for each in own])
        for deposit in self.fetch(ZERO):
            deposit()
        key_blocks.take_steps(self.take_step)
        column = tile.number([bit for _, bit in self.lanes], self.held.fixed)
        self.weigher.finish(builder.less(column, Sum(1)))
        return builder.program

    def fetch(self, turn: Sum) -> Sequence[Callable[[], None]]:
        first = self.key_blocks.step_at(turn).times(KEYS)
        deposits = [stage.fetch(first, ZERO) for stage in self.keys]
        deposits += [stage.fetch(ZERO, first) for stage in self.values]
        return [functools.partial(deposit, ZERO) for deposit in deposits]

    def take_step(self, turn: Sum, step: Sum, masked: bool) -> None:
        builder, attention, plan, weigher = self.builder, self.attention, self.plan, self.weigher
        builder.effect("barrier")
        deposits, share = self.fetch(turn.plus(1)), self.share(plan.scores[0].held("k"))
        zeros = Tile(share, [builder.constant(FLOAT, 0)] * len(share.elements))
        scores = [
            self.multiply(
                tiling, functools.partial(self.slice_of, rows, tiling), keys, zeros
            ).values
            for tiling, rows, keys in zip(plan.scores, self.rows, self.keys, strict=True)
        ]
        places = self.places(share, plan.scores[0], step.times(KEYS))
        weights = weigher.weigh(scores, places, masked)
        for values in self.values:
            cells = Cells(cell_order(plan.sums, "m", attention.dtype.itemsize), {})
            turned = Shared(builder, self.local, attention.dtype, cells, self.starts[-1])
            turned.write(Tile(along_k(share), [builder.cast(w, attention.dtype) for w in weights]))
            builder.effect("barrier")
            factor = turned.read(self.share(plan.sums.held("n")))
            slices = functools.partial(self.slice_of, factor, plan.sums)
            sums = self.multiply(plan.sums, slices, values, Tile(self.held, weigher.sums.read()))
            weigher.sums.write(sums.values)
        builder.effect("barrier")
        for deposit in deposits:
            deposit()

    def slice_of(self, factor: Tile, tiling: Tiling, k: tile.Element) -> Tile:
        return factor.part(tiling.unit.layouts["n"].registers, k)

    def multiply(
        self, tiling: Tiling, left: Callable[[tile.Element], Tile], right: Stage, sums: Tile
    ) -> Tile:
        for k in tile.each(tiling.repeat_bits("k"), {}):
            sums = tile.product(self.builder, tiling.unit, left(k), right.read(k, ZERO), sums)
        return sums


def along_k(share: Share) -> Share:
    """A product's columns, as the next one's terms."""

    def renamed(bit: Bit) -> Bit:
        return ("k", bit[1]) if bit[0] == "n" else bit

    fixed = {renamed(bit): at for bit, at in share.fixed.items()}
    return Share(list(map(renamed, share.registers)), fixed)

"""Schedules attention on any GPU with matrix units, in tiles that the waves stage themselves.

Each wave keeps a few rows in its registers. Its weights go through local memory, which turns them
from the layout of a matmul's sums to that of its A.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import Axes, points, size
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import Operand
from uopd.backend.ir import tile
from uopd.backend.ir.attention_rows import Layout, Places
from uopd.backend.ir.layout import Bit, Cells, Log2Counts, Tiling, cell_order, log2
from uopd.backend.ir.mma import Factor, WaveAccumulator
from uopd.backend.ir.operand import LocalLoader
from uopd.backend.ir.pipeline import Job
from uopd.backend.ir.tile import ZERO, LocalTile, Room, Share, Tile
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.waves import Side, Waves
from uopd.backend.schedules.attention import AttentionBlock
from uopd.backend.schedules.cost import Phase, Work
from uopd.backend.schedules.matmul_common import matrix_unit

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
        return Tiling(
            unit, Log2Counts(0, *repeats), Log2Counts(log2(THREADS // unit.threads), 0, 0)
        )

    return Plan([tiling(KEYS, depth) for depth in depths], tiling(points(attention.columns), KEYS))


def work_of(attention: Attention, plan: Plan, chip: Chip) -> Work:
    depth = plan.sums.side("n") + sum(each.side("k") for each in plan.scores)
    steps = ceildiv(points(attention.keys), KEYS)
    scores = steps * KEYS * plan.rows
    phases = Phase(2 * depth * scores), Phase(instructions=attention.work * scores)
    blocks = ceildiv(size(attention.row), plan.rows) * points(attention.batch)
    return Work(chip, blocks, (*phases, Phase(trips=3 + steps)))


def bits(tiling: Tiling, axis: str) -> list[Bit]:
    return [(axis, i) for i in range(log2(tiling.side(axis)))]


class Block(Waves, AttentionBlock[Tile]):
    keys_a_step = KEYS

    def __init__(self, attention: Attention, plan: Plan) -> None:
        rows = Side((attention.row,), bits(plan.sums, "m"))
        super().__init__(
            attention.batch, rows, Side(attention.columns, bits(plan.sums, "n")), THREADS
        )
        self.attention, self.plan = attention, plan
        self.lane = tile.number(range(log2(WAVE)), dict(enumerate(self.thread_bits)))
        self.score_share, held = (
            self.share(each.sums_layout) for each in (plan.scores[0], plan.sums)
        )
        self.scores = [WaveAccumulator(self.builder, each) for each in plan.scores]
        self.sums = WaveAccumulator(self.builder, plan.sums)
        self.layout = self.layout_of(held)

        widths = [*(each.side("k") for each in plan.scores), plan.sums.side("n"), plan.rows]
        *starts, end = itertools.accumulate((KEYS * width for width in widths), initial=0)
        local = self.builder.pinned("local", attention.dtype, end)
        *key_rooms, value_room, weight_room = (
            Room(local, attention.dtype, Sum(at)) for at in starts
        )
        cells = Cells(cell_order(plan.sums, "m", attention.dtype.itemsize), {})
        self.weights = LocalTile(self.builder, weight_room, cells)
        self.key_loaders = [
            self.loader(score.keys, tiling, attention.keys, (score.depth,), room)
            for score, tiling, room in zip(attention.scores, plan.scores, key_rooms, strict=True)
        ]
        self.loaders = self.key_loaders
        if attention.values is not None:
            sides = attention.columns, attention.keys
            self.value_loader = self.loader(attention.values, plan.sums, *sides, value_room)
            self.loaders = [*self.key_loaders, self.value_loader]

    def loader(self, value: UOp, tiling: Tiling, n: Axes, k: Axes, room: Room) -> LocalLoader:
        sides, are_keys = (
            (Side(n, bits(tiling, "n")), Side(k, bits(tiling, "k"))),
            n == self.attention.keys,
        )
        return LocalLoader(
            self, tiling, "n", Operand(value, ()), *sides, room, steps_along_lines=are_keys
        )

    def layout_of(self, held: Share) -> Layout:
        row_bits = [bit for bit in held.registers if bit[0] == "m"]
        threads = self.plan.sums.sums_layout.threads
        along_n = {bit: 1 << at for at, bit in enumerate(threads) if bit and bit[0] == "n"}

        def places(share: Share, tiling: Tiling) -> Places:
            return [
                (tile.number(row_bits, each).constant, tile.number(bits(tiling, "n"), each))
                for each in share.elements
            ]

        order = bits(self.plan.sums, "m")
        return Layout(
            block_rows=self.plan.rows,
            rows=[tile.number(order, each) for each in tile.elements_over(row_bits, held.fixed)],
            scores=places(self.score_share, self.plan.scores[0]),
            sums=places(held, self.plan.sums),
            partners=[*along_n.values()],
            leads=self.builder.less(tile.number(along_n, held.fixed), Sum(1)),
        )

    @contextmanager
    def queries(self, job: Job) -> Iterator[Sequence[Factor[Tile]]]:
        found, attention = [], self.attention
        for score, tiling in zip(attention.scores, self.plan.scores, strict=True):
            share, depth = (
                self.share(tiling.operand_layout("m")),
                Side((score.depth,), bits(tiling, "k")),
            )
            rows = self.load(score.rows, (), share, self.sides["m"], depth)(attention.dtype)
            found.append(sliced(rows, tiling))
        yield found

    def parts(self, step: Sum, is_masked: bool) -> Iterator[Sum]:
        yield ZERO

    def keys(self, turn: Sum, within: Sum) -> list[Factor[Tile]]:
        return [loader.fragments(self.job, turn) for loader in self.key_loaders]

    def values(self, turn: Sum, within: Sum) -> Factor[Tile]:
        return self.value_loader.fragments(self.job, turn)

    def as_factor(self, weights: Sequence[Value]) -> Factor[Tile]:
        narrowed = [self.builder.cast(each, self.attention.dtype) for each in weights]
        self.weights.write(Tile(along_k(self.score_share), narrowed))
        self.builder.effect("barrier")
        return sliced(
            self.weights.read(self.share(self.plan.sums.operand_layout("m"))), self.plan.sums
        )


def sliced(a: Tile, tiling: Tiling) -> Factor[Tile]:
    slices = tile.elements_over(tiling.repeat_bits("k"), {})
    return lambda number: [a.part(tiling.unit.layouts["n"].registers, slices[number])]


def along_k(share: Share) -> Share:
    """Takes a matmul's columns as the next one's terms."""

    def renamed(bit: Bit) -> Bit:
        return ("k", bit[1]) if bit[0] == "n" else bit

    fixed = {renamed(bit): at for bit, at in share.fixed.items()}
    return Share(list(map(renamed, share.registers)), fixed)

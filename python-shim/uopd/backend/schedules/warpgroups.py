"""Schedules a product of plain matrices in the wire's stages and wgmmas.

A block takes several tiles of the output in turn. The next one's operands arrive while the last
one's results are worked on and stored, and while one warpgroup does that, others multiply.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops

from uopd.backend.analysis.axes import is_fixed, points, spacing, vector_lanes
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Contraction
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.ir.expression import Point
from uopd.backend.ir.staging import (
    LINES,
    PANEL,
    STAGED_BYTES,
    WARPGROUPS,
    ZERO,
    Registers,
    Stage,
    Warpgroups,
    rounded,
)
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import tile_cost
from uopd.backend.schedules.cost import FETCHED_BYTES, Candidate
from uopd.backend.schedules.tiles import large_contraction

STEP = PANEL  # along k
MOST_SLOTS = 6
STORED_AT_ONCE = 16
START_CYCLES, STEP_CYCLES = 5000, 150
READ_BYTES = 100  # from local memory by the matrix units, in a cycle


class Shape(NamedTuple):
    across: int  # warpgroups along n
    columns: int  # of each

    @property
    def sides(self) -> tuple[int, int]:
        return LINES * WARPGROUPS // self.across, self.across * self.columns


SHAPES = [Shape(2, 128), Shape(2, 64), Shape(4, 64), *(Shape(1, n) for n in range(128, 31, -16))]


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if chip.staging_bytes < STAGED_BYTES or (contraction := large_contraction(kernel)) is None:
        return
    product, *others = contraction.products
    if others or contraction.dtype is dtypes.float32 or not all(map(is_fixed, product.k)):
        raise UnsupportedError("it is not one product of halves, with a fixed depth")
    pairs = zip(product.operands, (contraction.m, contraction.n), strict=True)
    matrices = [matrix_of(*pair, product.k, contraction.dtype, chip) for pair in pairs]
    for shape in SHAPES:
        tile, count = cycles_of_tile(kernel, contraction, shape, chip), tiles_of(contraction, shape)
        writing = partial(write, contraction, matrices, shape, tile, chip)
        cycles = START_CYCLES + -(-count // chip.workgroups) * tile
        yield Candidate("warpgroups_{}x{}".format(*shape.sides), cycles, writing)


def tiles_of(contraction: Contraction, shape: Shape) -> int:
    m, n = map(tile_cost.tiles_along, (contraction.m, contraction.n), shape.sides)
    return m * n * points(contraction.batch)


def cycles_of_tile(kernel: Kernel, contraction: Contraction, shape: Shape, chip: Chip) -> float:
    (m, n), product = shape.sides, contraction.products[0]
    read = WARPGROUPS * (LINES + shape.columns) * 2 / READ_BYTES
    step = STEP * max(m * n / chip.matrix_multiply_adds, read, (m + n) * 2 / FETCHED_BYTES)
    after = contraction.store.toposort(gate=lambda uop: uop.op not in (Ops.REDUCE, Ops.INDEX))
    work = sum(uop.op in GroupOp.Elementwise for uop in after) / chip.vector_multiply_adds
    for access in kernel.accesses:  # in sectors, of which a wave's access touches at least 8
        if kernel.terms(access) == 1 and {contraction.m[0], contraction.n[0]} <= {*access.ranges}:
            along_m = spacing(access, contraction.m[0]) == 1
            work += 1 / 4 / (1 if along_m else min(vector_lanes(access, contraction.n[0]), 2))
    return tile_cost.tiles_along(product.k, STEP) * (STEP_CYCLES + step) + m * n * work


def write(
    contraction: Contraction, matrices: list[Matrix], shape: Shape, cycles: float, chip: Chip
) -> Program:
    return Writer(contraction, matrices, shape).write(cycles, chip)


class Corner(NamedTuple):
    """Of a tile."""

    batch: Point
    lines: list[Sum]  # the first of each operand's


class Writer(Warpgroups):
    def __init__(self, contraction: Contraction, matrices: list[Matrix], shape: Shape) -> None:
        super().__init__()
        self.contraction, self.matrices, self.shape = contraction, matrices, shape
        self.steps = -(-points(contraction.products[0].k) // STEP)
        self.turned = [matrix.strides[1] != 1 for matrix in matrices]
        self.counts = list(map(self.tile_count, (contraction.m, contraction.n), shape.sides))

    def write(self, cycles: float, chip: Chip) -> Program:
        builder, shape, contraction = self.builder, self.shape, self.contraction
        turns = self.share_out([*self.counts[::-1], self.extent(contraction.batch)], cycles, chip)
        sides = [
            rounded(n, PANEL) if t else n for n, t in zip(shape.sides, self.turned, strict=True)
        ]
        self.slots = min(STAGED_BYTES // (2 * STEP * sum(sides)), MOST_SLOTS, self.steps)
        self.stages = [
            Stage(
                self,
                matrix.turned() if turned else matrix,
                self.slots,
                *((STEP, side) if turned else (side, STEP)),
            )
            for matrix, turned, side in zip(self.matrices, self.turned, sides, strict=True)
        ]
        sums = Registers(builder, dtypes.float32, shape.columns // 2)
        down, across = builder.divide(self.warpgroup, shape.across)
        self.own = down.times(LINES), across.times(shape.columns)
        for step in range(self.slots):
            self.fetch(Sum(step), self.corner(ZERO), Sum(step), builder.less(ZERO, turns))
        with builder.loop(turns) as turn:
            sums.fill(0)
            this, following = self.corner(turn), self.corner(turn.plus(1))
            more = builder.less(turn.plus(1), turns)
            for first, count, corner, ahead, gate in (
                (0, self.steps - self.slots, this, self.slots, builder.true),
                (self.steps - self.slots, self.slots, following, 0, more),
            ):
                if count:
                    with builder.loop(Sum(count)) as number:
                        step_ = number.plus(first).plus(turn, self.steps)
                        sums.multiply(*self.tiles(step_), STEP, adds=True)
                        self.fetch(step_, corner, number.plus(ahead), gate)
            self.finish(this, sums.read())
        return builder.program

    def corner(self, turn: Sum) -> Corner:
        n, m, member = self.item(turn)
        lines = [place.times(side) for place, side in zip((m, n), self.shape.sides, strict=True)]
        return Corner(self.point(self.contraction.batch, member), lines)

    def fetch(self, step: Sum, corner: Corner, along: Sum, gate: Value) -> None:
        for stage, turned, line in zip(self.stages, self.turned, corner.lines, strict=True):
            place = line, along.times(STEP)
            stage.copy(step, corner.batch, *(place[::-1] if turned else place), gate)

    def tiles(self, step: Sum) -> list[Value]:
        return [
            stage.tile(step, *((ZERO, own) if turned else (own, ZERO)), turned)
            for stage, turned, own in zip(self.stages, self.turned, self.own, strict=True)
        ]

    def finish(self, corner: Corner, sums: list[Value]) -> None:
        builder, contraction = self.builder, self.contraction
        reduction, sides = contraction.products[0].reduction, (contraction.m, contraction.n)
        top, left = map(Sum.plus, corner.lines, self.own)
        elements = list(zip(self.elements(self.shape.columns), sums, strict=True))
        for first in range(0, len(elements), STORED_AT_ONCE):
            at, gates = [], []
            for (row, column), total in elements[first : first + STORED_AT_ONCE]:
                flats = top.plus(self.own_rows[row]), left.plus(column)
                m, n = map(self.point, sides, flats)
                at.append(
                    {**corner.batch, **m, **n, reduction: builder.cast(total, reduction.dtype)}
                )
                gates.append(builder.all(map(builder.less, flats, map(self.extent, sides))))
            self.store(contraction.store, at, gates)

"""Schedules a matmul for the CPU, in register tiles and cache blocks, as BLIS does.

Each thread holds columns of the result. It first packs a chunk of their terms from one operand into
private memory, where those of a SIMD group lie side by side as a panel, whatever layout, dtype or
prologue they came from. Many rows of the other operand then stream past that panel, a tile's at a
time: straight from their buffer, or if they have a prologue too, by way of local memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    in_memory_order,
    is_window,
    points,
    size,
    spacing,
    stride_of,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Operand, separable_contraction, side_of
from uopd.backend.ir.simd import PRIVATE_FLOATS, Simd, Span, strides_of, tile_height
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import COSTLY, Candidate, Phase, Work

ROOM = PRIVATE_FLOATS - 128  # of a thread, for its panel and its sums
PANELS = 1024, 768, 512, 256  # in vectors: a smaller one leaves room for more rows to share it
LEAST_REUSE = LEAST_TERMS = 8  # with fewer rows or terms, a panel does not repay its copying

# These costs are in cycles.
GATHERED = 4  # an element that lies apart from its neighbour's
GATING = 10  # to find out whether a vector lies in one piece
FMAS_A_CYCLE, FMA_LATENCY = 2, 4
STREAMED = 1  # a row's term, from beyond the first cache
STARTING = 100  # a tile's chunk, before the core begins to prefetch


class Factors(NamedTuple):
    reduction: UOp
    streamed: Operand
    packed: Operand
    k: Axes


class Plan(NamedTuple):
    store: UOp
    matmuls: list[Factors]
    batch: Axes
    rows: Axes
    columns: Axes
    width: int  # of a SIMD group
    panel: int  # the most vectors in a panel
    vectors: int  # in a row of a tile
    height: int  # of a tile
    tiles: int  # of a block

    def terms(self, matmul: Factors) -> int:
        """Returns the terms in a panel. Chunks are about equal, and are whole vectors."""
        depth = points(matmul.k)
        chunks = ceildiv(depth * max(self.vectors, 2), self.panel)
        return round_up(ceildiv(depth, chunks), self.width)


def vector_cycles(value: UOp, along: Axes, width: int) -> float:
    """Returns the cycles that it takes to work out one vector of a value."""
    cycles = 0.0
    for uop in value.toposort(gate=lambda uop: uop.op is not Ops.REDUCE):
        if uop.op is Ops.INDEX and not uop.ranges.keys().isdisjoint(along):
            cycles += 1 + gathering_cycles(uop, along, width)
        elif uop.op in GroupOp.Elementwise and uop.dtype.name != "weakint":
            cycles += COSTLY.get(uop.op, 1) / 2
    return cycles


def gathering_cycles(access: UOp, along: Axes, width: int) -> float:
    """Returns what an access costs in addition, if its vectors may not lie in one piece."""
    is_dense = spacing(access, along[0]) == 1
    if is_dense and stride_of(access, along) is not None:
        return 0
    broken = min(width / size(along[0]), 1) if is_dense else 1  # the share of its vectors
    gathering = width * GATHERED * broken
    return GATING + (gathering / 2 if is_window(access) else gathering)


def plans(contraction: Contraction, chip: Chip) -> Iterator[tuple[Plan, Work]]:
    """Yields plans and their work, with each of the two operands in turn as the packed one."""
    store, width = contraction.store, chip.simd_width
    sides = contraction.m, contraction.n
    most_vectors = 4 if width > 8 else 3
    for which in range(2):
        matmuls = []
        for each in contraction.matmuls:
            streamed, packed = each.operands[which], each.operands[1 - which]
            k = side_of(each.k, streamed.main)
            matmuls.append(Factors(each.reduction, streamed, packed, k))
        rows = in_memory_order(sides[which], matmuls[0].streamed.main)
        columns = sides[1 - which]
        if points(rows) < LEAST_REUSE or 2 * points(columns) <= width:
            continue
        storing = vector_cycles(store, columns, width) + 2 * len(matmuls)
        packing = [vector_cycles(each.packed.value, columns, width) + 1 for each in matmuls]
        staging = [
            0 if strides_of(streamed, rows, k) else vector_cycles(streamed.value, k, width) + 1
            for _, streamed, _, k in matmuls
        ]
        for panel, vectors in itertools.product(PANELS, range(1, most_vectors + 1)):
            height = min(tile_height(width, vectors), points(rows))
            all_tiles = ceildiv(points(rows), height)
            lines = ceildiv(points(columns), vectors * width) * points(contraction.batch)
            most_tiles = (ROOM - panel) // (len(matmuls) * height * vectors)
            if most_tiles == 0:
                continue
            fewest = ceildiv(all_tiles, most_tiles)
            for parts in {fewest, fewest + 1, max(chip.workgroups // lines, fewest)}:
                tiles = ceildiv(all_tiles, parts)
                sizes = width, panel, vectors, height, tiles
                plan = Plan(store, matmuls, contraction.batch, rows, columns, *sizes)
                block = tiles * height * vectors * storing
                for matmul, packs, stages in zip(matmuls, packing, staging, strict=True):
                    term = max(height * vectors / FMAS_A_CYCLE, FMA_LATENCY) + STREAMED * height / 4
                    term += height * stages / width + STARTING / plan.terms(matmul)
                    block += points(matmul.k) * (vectors * packs + tiles * term)
                blocks = lines * ceildiv(all_tiles, tiles)
                yield plan, Work(chip, blocks, (Phase(instructions=block),))


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if len(kernel.axes) < 2 or kernel.length < LEAST_TERMS:
        return
    offered = plans(separable_contraction(kernel), chip)
    best = min(offered, key=lambda each: each[1].cycles, default=None)
    if best is not None:
        plan, work = best
        name = f"simd_{plan.height}x{plan.vectors * plan.width}"
        yield Candidate(name, work, lambda: Writer(plan).write())


class Writer(Simd):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.width)
        self.plan = plan
        builder = self.builder
        line = plan.vectors * plan.width
        first = builder.grid(0, self.tile_count(plan.columns, line)).times(line)
        self.first_column = self.own.plus(first)
        all_tiles = self.tile_count(plan.rows, plan.height)
        parts = self.tile_count(plan.rows, plan.height * plan.tiles)
        self.first_tile = builder.grid(1, parts).times(plan.tiles)
        self.tiles = self.clamped(all_tiles.plus(self.first_tile, -1), plan.tiles)
        self.at = self.point(plan.batch, builder.grid(2, self.extent(plan.batch)))
        self.panel = self.private(max(map(plan.terms, plan.matmuls)) * plan.vectors)

    def top(self, tile: Sum) -> Sum:
        """Returns a tile's first row. If rows are left over, the last tile overlaps its
        neighbour."""
        plan = self.plan
        top = self.first_tile.plus(tile).times(plan.height)
        return self.at_most(top, points(plan.rows) - plan.height)

    def write(self) -> Program:
        builder, plan = self.builder, self.plan
        sums = [self.private(plan.tiles * plan.height * plan.vectors) for _ in plan.matmuls]
        for matmul, memory in zip(plan.matmuls, sums, strict=True):
            terms = plan.terms(matmul)
            with builder.loop(self.tile_count(matmul.k, terms)) as chunk:
                self.take_chunk(matmul, chunk.times(terms), memory)
        with builder.loop(self.tiles) as tile, builder.loop(Sum(plan.height)) as within:
            row = self.top(tile).plus(within)
            new = builder.less(self.first_tile.plus(tile).times(plan.height).plus(-1), row)
            at = self.at | self.point(plan.rows, row)
            exists = builder.all((new, builder.less(row, self.extent(plan.rows))))
            with builder.only_if(exists), builder.loop(Sum(plan.vectors)) as vector:
                column = self.first_column.plus(vector, plan.width)
                at |= self.point(plan.columns, column)
                slot = vector.plus(within.plus(tile, plan.height), plan.vectors)
                for matmul, memory in zip(plan.matmuls, sums, strict=True):
                    (total,) = self.load(memory, slot)
                    at[matmul.reduction] = builder.cast(total, matmul.reduction.dtype)
                self.store(plan.store, [at], [builder.less(column, self.extent(plan.columns))])
        return builder.program

    def take_chunk(self, matmul: Factors, first: Sum, sums: Value) -> None:
        """Packs a panel of the terms from `first` on, and multiplies each of the tiles by it."""
        builder, plan = self.builder, self.plan
        most = plan.terms(matmul)
        terms = self.clamped(self.extent(matmul.k).plus(first, -1), most)
        held = plan.height * plan.vectors
        with builder.loop(terms) as k:
            term = self.at | self.point(matmul.k, first.plus(k))
            columns = [self.first_column.plus(at * plan.width) for at in range(plan.vectors)]
            line = self.along(term, plan.columns, columns).masked(matmul.packed)
            self.keep(self.panel, k.times(plan.vectors), line)
        with builder.loop(self.tiles) as tile:
            spans = Span(plan.rows, self.top(tile), plan.height), Span(matmul.k, first, most)
            term_at = self.shared(matmul.streamed, self.at, *spans)
            totals = self.multiply(
                self.load(sums, tile.times(held), held),
                terms,
                lambda k: [term_at(Sum(row), k) for row in range(plan.height)],
                lambda k: self.load(self.panel, k.times(plan.vectors), plan.vectors),
            )
            self.keep(sums, tile.times(held), totals)

"""Loaders, which bring an operand's tiles to the matrix units as ir/pipeline.py asks.

LocalLoader         any expression, through registers and local memory, for waves
TmaLoader           a plain matrix, by TMA, for warpgroups
DequantisingLoader  any expression of quantised weights, in registers, for warpgroups

A *line* is a row of A or a column of B, and its elements are *terms*. A new loader for waves can
leave edges, masks and the prologue to `Waves.load`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points, vector_lanes
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.matrices import Matrix
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import Dequantiser
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.fields import Fetch, Prefetcher, Reader
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import OTHER, Tiling, cell_order, loading_layout, swizzled
from uopd.backend.ir.mma import Factor, RegisterFactor, WarpgroupFactor, WaveFactor
from uopd.backend.ir.pipeline import Job, Loader
from uopd.backend.ir.tile import ZERO, LocalTile, Room, Share
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.warpgroups import PANEL, Warpgroups
from uopd.backend.ir.waves import Side, Waves

SHUFFLED = 32  # a DequantisingLoader changes the order of k within so many terms


class TileLoader(Loader, Generic[Factor]):
    """A loader for a matmul."""

    def fragments(self, turn: Sum) -> Factor:
        """Gives the turn's tile, as ir/mma.py takes an operand."""
        raise NotImplementedError


class LocalLoader(TileLoader[WaveFactor]):
    """Each thread loads some of a tile's elements, does the operand's prologue on them, and stores
    them in local memory in the order in which the matrix unit takes them.

    The operand is A if its `axis` is "m", and B if that is "n". Steps go along its `terms`, or if
    it `steps_along_lines`, along its `lines`. Its `room` is for the first slot; a second one
    follows that of A and B together."""

    needs_barriers = True

    def __init__(
        self,
        block: Waves,
        tiling: Tiling,
        axis: str,
        operand: Operand,
        lines: Side,
        terms: Side,
        room: Room,
        slots: int = 1,
        steps_along_lines: bool = False,
    ) -> None:
        self.block, self.operand, self.lines, self.terms = block, operand, lines, terms
        self.slots, self.steps_along_lines = slots, steps_along_lines
        along_k = operand.runs_along_k(lines.axes, terms.axes)
        along, across = (terms, lines) if along_k else (lines, terms)
        lanes, itemsize = vector_lanes(operand.main, along.axes[0]), room.dtype.itemsize
        cells = cell_order(tiling, axis, itemsize)
        loading = loading_layout(cells, along.order, across.order, lanes, tiling.threads, itemsize)
        self.loaded = block.share(loading)
        self.multiplied = Share(
            tiling.unit.layouts[OTHER[axis]].registers + tiling.repeat_bits(axis),
            block.share(tiling.operand_layout(axis)).fixed,
        )
        self.slot_size = (tiling.side("m") + tiling.side("n")) * tiling.side("k")
        self.room, self.cells = room, swizzled(cells, loading, itemsize)

    def start(self, step: Sum) -> None:
        lines = self.lines.of_tile(step) if self.steps_along_lines else self.lines
        terms = self.terms if self.steps_along_lines else self.terms.of_tile(step)
        value = self.operand.without_widening(self.room.dtype)
        self.arriving = self.block.load(value, self.operand.mask, self.loaded, lines, terms)

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        self.slot(turn).write(self.arriving(self.room.dtype))

    def fragments(self, turn: Sum) -> WaveFactor:
        share, slot = self.multiplied, self.slot(turn)
        return lambda k: slot.read(share._replace(fixed=share.fixed | k))

    def slot(self, turn: Sum) -> LocalTile:
        number = self.block.builder.divide(turn, self.slots)[1]
        start = self.room.start.plus(number, self.slot_size)
        return LocalTile(self.block.builder, self.room._replace(start=start), self.cells)


class TmaLoader(TileLoader[WarpgroupFactor]):
    """Has the device copy tiles of `shape` lines and terms into stages, and keeps those full.

    `corner` gives a tile's first line and term, from a job and a step. This warpgroup multiplies
    the tile's lines from its `own` on. An operand in `pieces` has a stage for each."""

    def __init__(
        self,
        grid: Grid,
        matrix: Matrix,
        slots: int,
        shape: tuple[int, int],
        corner: Callable[[Job, Sum], tuple[Sum, Sum]],
        own: Sum = ZERO,
        pieces: Sequence[Point] = ({},),
    ) -> None:
        self.builder, self.matrix, self.corner = grid.builder, matrix, corner
        self.own, self.pieces = own, pieces
        self.ahead = self.slots = slots
        # TMA copies along memory. A matrix that runs across k is staged so, and read transposed.
        self.runs_across = matrix.strides[1] != 1
        staged = matrix
        if self.runs_across:
            staged = matrix._replace(side=matrix.k, k=matrix.side, strides=matrix.strides[::-1])
        count = self.builder.integer(Sum(slots))
        self.stages = [
            self.builder.pinned(
                "stage", dtypes.void, declare(grid, staged, ZERO), count, *self.as_staged(*shape)
            )
            for _ in pieces
        ]

    def as_staged(self, line: Factor, term: Factor) -> tuple[Factor, Factor]:
        return (term, line) if self.runs_across else (line, term)

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        builder = self.builder
        if is_wanted is builder.false:
            return
        gate = [] if is_wanted is builder.true else [is_wanted]
        for stage, piece in zip(self.stages, self.pieces, strict=True):
            shift = start_of(builder, self.matrix, {**job.batch, **piece})
            place = self.slot(turn), shift, *self.as_staged(*self.corner(job, step))
            builder.effect("copy", stage, *map(builder.integer, place), *gate)

    def fragments(self, turn: Sum) -> WarpgroupFactor:
        return lambda k: lambda piece: self.view(turn, self.own, Sum(k), piece=piece)

    def view(
        self, turn: Sum, line: Sum, term: Sum, transposed: bool = False, piece: int = 0
    ) -> Value:
        """Names the turn's tile from a line and a term on, as an operand of `wgmma`."""
        place = map(self.builder.integer, (self.slot(turn), *self.as_staged(line, term)))
        is_turned = int(transposed != self.runs_across)
        return self.builder.pinned("tile", dtypes.void, self.stages[piece], *place, is_turned)

    def slot(self, turn: Sum) -> Sum:
        return self.builder.divide(turn, self.slots)[1]


def start_of(builder: Builder, matrix: Matrix, at: Point) -> Sum:
    """Finds where the matrix at a point of the batch starts in its buffer."""
    buffer, terms, side, k, strides = matrix
    start, evaluator = Sum(), Evaluator(builder, [at])
    for term in terms:
        start = start.plus(evaluator.sums(term)[0])
    reach = (points(side) - 1) * strides[0] + (points(k) - 1) * strides[1]
    if buffer.max_numel() >= 2**31 or not start.within(0, buffer.max_numel() - 1 - reach):
        raise UnsupportedError("an operand cannot be proved to lie within its buffer")
    return start


def declare(grid: Grid, matrix: Matrix, start: Sum) -> Value:
    builder, (buffer, _, side, k, strides) = grid.builder, matrix
    numbers = map(builder.integer, (start, grid.extent(side), grid.extent(k)))
    return builder.pinned("matrix", dtypes.void, builder.parameter(buffer), *numbers, *strides)


class DequantisingLoader(TileLoader[WarpgroupFactor]):
    """Each thread loads the bytes of its own part of A, and dequantises them a slice at a time.

    It loads the next step's bytes only once it has multiplied. Any sooner they would spill, and the
    other warpgroups hide the wait. So that a thread takes eight neighbouring weights, B's terms
    must lie in the order of `shuffled`."""

    def __init__(
        self,
        block: Warpgroups,
        weights: UOp,
        rows: Sequence[Point],
        k: Axes,
        first: Sum,
        steps: int,
        depth: int,
        factor: RegisterFactor,
    ) -> None:
        """The thread has two `rows`, and takes so many `steps` of `depth` from the `first` k on."""
        self.block, self.weights, self.rows, self.k = block, weights, rows, k
        self.first, self.steps, self.depth, self.factor = first, steps, depth, factor
        self.prefetcher = Prefetcher(Reader(block.builder))

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        if turn == ZERO:
            self.dequantiser(step, self.prefetcher.first)
        elif self.steps > 1:
            self.dequantiser(self.block.at_most(step, self.steps - 1), self.prefetcher.renewing())

    def fragments(self, turn: Sum) -> WarpgroupFactor:
        terms = self.dequantiser(turn, self.prefetcher.taking()).terms(self.weights, self.k[0])
        codes = Codes(self.block.builder)
        return lambda k: self.factor.holding([*map(codes.weight, terms[k // 2 : (k + PANEL) // 2])])

    def dequantiser(self, step: Sum, fetch: Fetch) -> Dequantiser:
        """Starts the reads for this thread's elements of a step's tile."""
        block, points = self.block, []
        first = self.first.plus(block.as_one_term(step, self.steps - 1), self.depth).plus(
            block.in_quad, 8
        )
        for i in range(self.depth // 2):
            k = first.plus(i // 16 * SHUFFLED + i // 4 % 4 * 2 + i % 2)
            points.append({**self.rows[i // 2 % 2], **block.point(self.k, k)})
        return Dequantiser(Reader(block.builder, fetch), points, self.weights)


def shuffled(k: UOp) -> UOp:
    """Says where in its line a term of B goes, to meet a DequantisingLoader's A."""
    return k // SHUFFLED * SHUFFLED + k % 2 + k // 8 % 4 * 2 + k // 2 % 4 * 8

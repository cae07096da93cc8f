"""Loaders, which bring an operand's tiles to the matrix units as ir/pipeline.py asks.

LocalLoader     any expression, through registers and local memory, for waves
TmaLoader       a plain matrix, by TMA, for warpgroups
ShiftedLoader   a convolution's patches, likewise, from an image that has its channels last
HeadsLoader     a plain matrix for each of several heads, likewise

ir/register_loaders.py has those that take any expression straight into registers. They and the
first here take a convolution's patches, gathered rows and quantised weights alike. A *line* is a
row of A or a column of B, and its elements are *terms*. A new loader for waves can leave edges,
masks and the prologue to `Waves.load`. It must still cut the values into pieces, as
`LocalLoader.finish` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, points, vector_lanes
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.matrices import Matrix, Shifted
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import Tiling, cell_order, loading_layout, swizzled
from uopd.backend.ir.mma import Factor, Fragment, cut
from uopd.backend.ir.pipeline import Job, Loader
from uopd.backend.ir.tile import ZERO, LocalTile, Room, Tile
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.warpgroups import PANEL, Warpgroups
from uopd.backend.ir.waves import Side, Waves


class Slicing(NamedTuple):
    """How the matrix unit takes an operand's tile."""

    dtype: DType
    pieces: int  # of each element
    depth: int  # of a step
    slice_depth: int
    pitch: int = PANEL  # in memory, the pieces of so many terms lie side by side


class TileLoader(Loader, Generic[Fragment]):
    """A loader for a matmul."""

    def fragments(self, job: Job, turn: Sum) -> Factor[Fragment]:
        """Gives a function from the number of a slice of the turn's tile to this thread's fragment
        of that, one for each piece."""
        raise NotImplementedError

    def gates(self, job: Job, turn: Sum) -> Sequence[Value]:
        """If some lines of A's tile must be left out, says for each sum whether its line counts."""
        return ()


class LocalLoader(TileLoader[Tile]):
    """Each thread loads some of a tile's elements, does the operand's prologue on them, and stores
    them in local memory in the order in which the matrix unit takes them.

    The operand is A if its `axis` is "m", and B if that is "n". Steps go along its `terms`, or if
    it `steps_along_lines`, along its `lines`. Its `room` holds each piece of each slot."""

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
        pieces: int = 1,
        steps_along_lines: bool = False,
    ) -> None:
        self.block, self.operand, self.lines, self.terms = block, operand, lines, terms
        self.slots, self.pieces, self.steps_along_lines = slots, pieces, steps_along_lines
        along_k = operand.runs_along_k(lines.axes, terms.axes)
        along, across = (terms, lines) if along_k else (lines, terms)
        lanes, itemsize = vector_lanes(operand.main, along.axes[0]), room.dtype.itemsize
        cells = cell_order(tiling, axis, itemsize)
        loading = loading_layout(cells, along.order, across.order, lanes, tiling.threads, itemsize)
        self.loaded = block.share(loading)
        self.slices = block.slices(tiling, axis)
        self.room, self.cells = room, swizzled(cells, loading, itemsize)

    def start(self, step: Sum) -> None:
        lines = self.lines.of_tile(step) if self.steps_along_lines else self.lines
        terms = self.terms if self.steps_along_lines else self.terms.of_tile(step)
        value = self.operand.without_widening(self.room.dtype)
        self.arriving = self.block.load(value, self.operand.mask, self.loaded, lines, terms)

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        dtype, exact = self.room.dtype, unwidened(self.operand.value).dtype
        values = self.arriving(FLOAT if self.pieces > 1 else dtype).values
        pieces = cut(self.block.builder, values, dtype, self.pieces, exact)
        for place, piece in zip(self.slot(turn), pieces, strict=True):
            place.write(Tile(self.loaded, piece))

    def fragments(self, job: Job, turn: Sum) -> Factor[Tile]:
        return lambda number: [place.read(self.slices[number]) for place in self.slot(turn)]

    def slot(self, turn: Sum) -> list[LocalTile]:
        """Gives the place of each piece."""
        builder, size = self.block.builder, 1 << len(self.cells.bits)
        first = self.room.start.plus(builder.divide(turn, self.slots)[1], self.pieces * size)
        rooms = (self.room._replace(start=first.plus(n * size)) for n in range(self.pieces))
        return [LocalTile(builder, room, self.cells) for room in rooms]


class TmaLoader(TileLoader[Value]):
    """Has the device copy tiles of so many `lines` into a stage, and keeps that full.

    `corner` gives a tile's first line and term, from a job and a step. This warpgroup multiplies
    the tile's lines from its `own` on. A matrix in pieces has them side by side."""

    def __init__(
        self,
        grid: Grid,
        matrix: Matrix,
        slots: int,
        lines: int,
        slicing: Slicing,
        corner: Callable[[Job, Sum], tuple[Sum, Sum]],
        own: Sum = ZERO,
    ) -> None:
        builder = self.builder = grid.builder
        self.matrix, self.slicing, self.corner, self.own = matrix, slicing, corner, own
        self.ahead = self.slots = slots
        # TMA copies along memory. A matrix that runs across k is staged so, and read transposed.
        self.runs_across = matrix.strides[1] != 1
        extents = map(grid.extent, self.as_staged(matrix.side, matrix.k))
        numbers = map(builder.integer, (ZERO, *extents))
        strides = self.as_staged(*matrix.strides)
        declared = builder.pinned(
            "matrix", dtypes.void, builder.parameter(matrix.buffer), *numbers, *strides
        )
        shape = self.as_staged(lines, slicing.pieces * slicing.depth)
        self.stage = builder.pinned(
            "stage", dtypes.void, declared, builder.integer(Sum(slots)), *shape
        )

    def as_staged(self, line: Fragment, term: Fragment) -> tuple[Fragment, Fragment]:
        return (term, line) if self.runs_across else (line, term)

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        builder = self.builder
        if is_wanted is not builder.false:
            gate = [] if is_wanted is builder.true else [is_wanted]
            line, term = self.corner(job, step)
            corner = self.as_staged(line, term.times(self.slicing.pieces))
            place = self.slot(turn), start_of(builder, self.matrix, job.batch), *corner
            builder.effect("copy", self.stage, *map(builder.integer, place), *gate)

    def fragments(self, job: Job, turn: Sum) -> Factor[Value]:
        return lambda number: self.views(turn, self.own, Sum(number * self.slicing.slice_depth))

    def views(self, turn: Sum, line: Sum, term: Sum, transposed: bool = False) -> list[Value]:
        """Names each piece of the turn's tile from a line and a term on, for `wgmma`."""
        builder, is_turned, found = self.builder, int(transposed != self.runs_across), []
        pieces, pitch = self.slicing.pieces, self.slicing.pitch
        whole, within = builder.divide(term, pitch) if pieces > 1 else (ZERO, term)
        for piece in range(pieces):
            corner = self.as_staged(line, within.plus(whole.times(pieces).plus(piece), pitch))
            place = map(builder.integer, (self.slot(turn), *corner))
            found.append(builder.pinned("tile", dtypes.void, self.stage, *place, is_turned))
        return found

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


class ShiftedLoader(TmaLoader):
    """Nothing is padded. At an image's edge TMA brings some other pixel, and that line's products
    are left out. `corner` counts lines along the `side`, and a warpgroup sums so many `columns`."""

    def __init__(
        self,
        block: Warpgroups,
        patches: Shifted,
        side: Axes,
        columns: int,
        slots: int,
        lines: int,
        slicing: Slicing,
        corner: Callable[[Job, Sum], tuple[Sum, Sum]],
        own: Sum,
    ) -> None:
        super().__init__(block, patches.matrix, slots, lines, slicing, self.in_image, own)
        self.block, self.patches, self.side = block, patches, side
        self.columns, self.in_patches = columns, corner

    def place(self, job: Job, step: Sum) -> tuple[Sum, Point, Sum]:
        """Gives a tile's first line, its tap and its first channel."""
        line, term = self.in_patches(job, step)
        tap, channel = self.builder.divide(term, points(self.matrix.k))
        return line, {**job.batch, **self.block.point(self.patches.taps, tap)}, channel

    def in_image(self, job: Job, step: Sum) -> tuple[Sum, Sum]:
        line, tap, channel = self.place(job, step)
        return line.plus(Evaluator(self.builder, [tap]).sums(self.patches.shift)[0]), channel

    def gates(self, job: Job, turn: Sum) -> Sequence[Value]:
        if not self.patches.mask:
            return ()
        block, (top, tap, _) = self.block, self.place(job, turn)
        rows = (top.plus(self.own).plus(row) for row in block.own_rows)
        evaluator = Evaluator(self.builder, [{**tap, **block.point(self.side, r)} for r in rows])
        counts = evaluator.values(UOp.uprod(*self.patches.mask), dtypes.bool)
        return [counts[row] for row, _ in block.elements(self.columns)]


class HeadsLoader(Loader):
    """Brings a tile for each of a job's heads, of which this warpgroup takes its `own`. The
    `copier` has slots for them all."""

    def __init__(
        self, copier: TmaLoader, heads: int, heads_of: Callable[[Job], list[Point]], own: Sum
    ) -> None:
        self.copier, self.heads, self.heads_of, self.own = copier, heads, heads_of, own
        self.ahead = self.slots = copier.slots // heads

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        for head, batch in enumerate(self.heads_of(job)):
            slot = turn.times(self.heads).plus(head)
            self.copier.finish(replace(job, batch=batch), slot, step, is_wanted)

    def views(self, turn: Sum, line: Sum, term: Sum, transposed: bool = False) -> list[Value]:
        return self.copier.views(self.own.plus(turn, self.heads), line, term, transposed)

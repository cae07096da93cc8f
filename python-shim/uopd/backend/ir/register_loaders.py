"""Loaders that take any expression straight into the registers from which it is multiplied.

No thread waits for another, and quantised weights are dequantised a slice at a time.

WarpgroupLoader  A, for `wgmma`
WaveLoader       A or B, for the matrix units of waves
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes
from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import Dequantiser, has_codes
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.fields import Fetch, Prefetcher, Reader
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.mma import Factor, Fragment, cut, in_registers
from uopd.backend.ir.operand import Slicing, TileLoader
from uopd.backend.ir.pipeline import Job
from uopd.backend.ir.tile import ZERO, Share, Tile
from uopd.backend.ir.values import Sum, Value
from uopd.backend.ir.warpgroups import Warpgroups
from uopd.backend.ir.waves import Side, Waves

QUAD = 4  # threads that share a row of A
WORD_BYTES = 4

Places = Iterator[tuple[Sum, Sum]]  # the line and the term of each element


class RegisterLoader(TileLoader[Fragment]):
    """Each thread loads its own part of a tile when that is due, or if it `prefetches`, a step
    before. `steps` is the number of steps in a job."""

    def __init__(
        self,
        block: Grid,
        value: UOp,
        side: Axes,
        k: Axes,
        slicing: Slicing,
        steps: int,
        prefetches: bool,
    ) -> None:
        self.block, self.value, self.side, self.k = block, value, side, k
        self.slicing, self.steps = slicing, steps
        self.prefetcher = Prefetcher(Reader(block.builder)) if prefetches else None

    def places(self, job: Job, step: Sum) -> Places:
        """Gives this thread's elements, a slice after another."""
        raise NotImplementedError

    def as_fragments(self, number: int, pieces: list[list[Value]]) -> Sequence[Fragment]:
        """Gives the pieces of a slice in the form that the matrix unit takes."""
        raise NotImplementedError

    def open(self, job: Job) -> None:
        if self.prefetcher:
            self.reading(job, ZERO, self.prefetcher.first)

    def fragments(self, job: Job, turn: Sum) -> Factor[Fragment]:
        builder, (dtype, pieces, depth, slice_depth, _) = self.block.builder, self.slicing
        evaluator = self.reading(job, turn, self.prefetcher.taking() if self.prefetcher else None)
        if self.prefetcher:
            self.reading(job, turn.plus(1), self.prefetcher.renewing())
        values = self.values(evaluator, FLOAT if pieces > 1 else dtype)
        inside = [builder.less(k, self.block.extent(self.k)) for _, k in self.places(job, turn)]
        count, narrowest = len(inside) * slice_depth // depth, unwidened(self.value).dtype

        def factor(number: int) -> Sequence[Fragment]:
            part = slice(number * count, (number + 1) * count)
            found = zip(inside[part], values(part), strict=True)
            kept = [builder.where(gate, v, builder.constant(v.dtype, 0)) for gate, v in found]
            return self.as_fragments(number, cut(builder, kept, dtype, pieces, narrowest))

        return factor

    def reading(self, job: Job, step: Sum, fetch: Fetch | None) -> Evaluator:
        """Issues a step's loads, and returns the evaluator that has them."""
        block = self.block
        if self.prefetcher:  # which needs addresses of the same form in every step
            step = block.as_one_term(block.at_most(step, self.steps - 1), self.steps - 1)
        at = [
            {**job.batch, **block.point(self.side, line), **block.point(self.k, k)}
            for line, k in self.places(job, step)
        ]
        if fetch or has_codes(self.value):
            add_up = Codes(block.builder).weight
            return Dequantiser(Reader(block.builder, fetch), at, self.value, add_up)
        return Evaluator(block.builder, at)

    def values(self, evaluator: Evaluator, dtype: DType) -> Callable[[slice], Sequence[Value]]:
        """Gives a function for the values of some of the elements."""
        if not (isinstance(evaluator, Dequantiser) and has_codes(self.value)):
            return evaluator.values(self.value, dtype).__getitem__
        terms = evaluator.terms(self.value, self.k[0])
        return lambda part: [*map(Codes(self.block.builder).weight, terms[part])]


class WarpgroupLoader(RegisterLoader[Value]):
    """So that a thread can take whole vectors, B's terms must lie where `place_in_b` says.
    `corner` is as for a TmaLoader, but for this warpgroup's lines."""

    block: Warpgroups

    def __init__(
        self,
        block: Warpgroups,
        value: UOp,
        side: Axes,
        k: Axes,
        slicing: Slicing,
        corner: Callable[[Job, Sum], tuple[Sum, Sum]],
        steps: int,
        prefetches: bool,
    ) -> None:
        super().__init__(block, value, side, k, slicing, steps, prefetches)
        self.corner = corner

    def places(self, job: Job, step: Sum) -> Places:
        """A thread's elements alternate between its two rows."""
        block, (dtype, _, depth, _, _) = self.block, self.slicing
        top, first = self.corner(job, step)
        run, word = VECTOR_BYTES // dtype.itemsize, WORD_BYTES // dtype.itemsize
        place = block.in_quad
        if has_codes(self.value):  # whose packing gives each of these bits an axis
            low, high = block.unravel(place, (2, 2))
            place = low.plus(high, 2)
        for number in range(depth // 2):
            own = number // (2 * word) * word + number % word
            k = first.plus(place, run).plus(own // run * QUAD * run + own % run)
            yield top.plus(block.own_rows[number // word % 2]), k

    def as_fragments(self, number: int, pieces: list[list[Value]]) -> Sequence[Value]:
        return in_registers(self.block.builder, pieces)


def place_in_b(k: UOp, dtype: DType) -> UOp:
    """Says where in its line a term of B goes, to meet a WarpgroupLoader's A."""
    run, word = VECTOR_BYTES // dtype.itemsize, WORD_BYTES // dtype.itemsize
    first = k // (QUAD * run) * QUAD * run
    return first + k % word + k // run % QUAD * word + k // word % QUAD * QUAD * word


class WaveLoader(RegisterLoader[Tile]):
    """This thread hands the matrix unit the elements of each of the `slices`. Steps go along the
    `terms`."""

    def __init__(
        self,
        block: Waves,
        value: UOp,
        lines: Side,
        terms: Side,
        slices: list[Share],
        slicing: Slicing,
        steps: int,
        prefetches: bool,
    ) -> None:
        super().__init__(block, value, lines.axes, terms.axes, slicing, steps, prefetches)
        self.lines, self.terms, self.slices = lines, terms, slices

    def places(self, job: Job, step: Sum) -> Places:
        elements = [element for share in self.slices for element in share.elements]
        terms = self.terms.of_tile(step)
        return zip(self.lines.numbers(elements), terms.numbers(elements), strict=True)

    def as_fragments(self, number: int, pieces: list[list[Value]]) -> Sequence[Tile]:
        return [Tile(self.slices[number], piece) for piece in pieces]

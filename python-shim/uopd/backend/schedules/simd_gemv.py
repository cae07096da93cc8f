"""Schedules GEMVs and matmuls with quantised weights for the CPU.

A SIMD group's threads dequantise neighbouring bytes. There are two candidates:

gemv      for up to 8 tokens at a time: each thread multiplies its weights by their inputs
dequant   for a prompt: a tile's rows are dequantised into local memory, and threads take tokens
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from tinygrad.helpers import ceildiv, round_up

from uopd.backend.analysis.axes import is_fixed, points, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import Gemv, Projection, gemv_of, trailing_zeros
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.dequantise import is_plain
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.fields import Reader
from uopd.backend.ir.simd import Simd, tile_height
from uopd.backend.ir.simd_codes import CpuCodes, SimdDequantiser, Weights
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Candidate, on_cores
from uopd.backend.schedules.simd_layout import SIMD_WIDTH

PERIOD = 256  # weights of a row that are unrolled, so that where each scale lies is known
BLOCK_SUMS = 256  # rows of a block, times its projections and the tokens of a GEMV
KEPT_INPUTS = 512  # the most that a thread keeps, which fill a first cache
GEMV_ROWS, GEMV_TOKENS = 4, 8  # the most that a GEMV takes at once
TABLE_ROWS = 2  # for codes that are looked up, which make long code that compilers are slow on
TILE_VECTORS = 2  # of tokens, in a matmul's tile

# These costs are in vector loads, as simd_layout.py counts.
DEQUANTISING = 0.9  # a vector of weights
MULTIPLYING = 0.5  # a vector of multiply-adds
SHARING = 0.7  # such a vector for a further token of a GEMV, which loads its inputs too
GATHERING = 1  # an element


def span_of(gemv: Gemv, chip: Chip, lines: int, multiple: int, sums: int) -> int:
    """Returns how many rows a block takes, so that all cores get the same number of blocks."""
    rows = points(gemv.rows)
    cores = chip.workgroups // math.gcd(chip.workgroups, lines)
    most = max(sums // len(gemv.projections) // multiple, 1) * multiple
    blocks = cores * ceildiv(rows, cores * most)
    return round_up(ceildiv(rows, blocks), multiple)


class Writer(Simd):
    """A block takes `span` rows, for one line of tokens."""

    def __init__(self, kernel: Kernel, gemv: Gemv, width: int, span: int, line: int) -> None:
        super().__init__(width)
        self.kernel, self.gemv, self.span, self.line = kernel, gemv, span, line
        builder = self.builder
        self.rows = points(gemv.rows)
        self.period = min(PERIOD, 1 << trailing_zeros(gemv.depth))
        self.token = builder.grid(0, self.tile_count(gemv.tokens, line)).times(line)
        self.first = builder.grid(1, Sum(ceildiv(self.rows, span))).times(span)
        self.at = self.point(gemv.batch, builder.grid(2, self.extent(gemv.batch)))
        self.codes = CpuCodes(builder)

    def depths(self, period: Sum) -> list[Sum]:
        """Returns this thread's values of k in a period."""
        first = self.own.plus(period, self.period)
        return [first.plus(k) for k in range(0, self.period, self.width)]

    def weights(
        self, projection: Projection, row: Sum, period: Sum, grouped: bool = False
    ) -> Weights:
        """Returns this thread's weights in a period of a row. Rows past the end repeat the last.
        Sums of `grouped` weights must be checked."""
        at = self.chosen(self.at, projection.choices)
        at |= self.point(self.gemv.rows, self.at_most(self.first.plus(row), self.rows - 1))
        ks = [at | self.point(projection.k, k) for k in self.depths(period)]
        add_up = None if grouped else self.codes.weight
        dequantiser = SimdDequantiser(Reader(self.builder), ks, projection.weights, add_up)
        return dequantiser.terms(projection.weights, projection.k[0])

    def inputs(self, projection: Projection, pairs: Iterable[tuple[Sum, Sum]]) -> list[Value]:
        """Evaluates the prologue at each pair of a token and k."""
        tokens = self.gemv.tokens
        at = [
            self.at | self.point(tokens, token) | self.point(projection.k, k) for token, k in pairs
        ]
        return self.evaluator(self.builder, at).values(projection.inputs, FLOAT)

    def epilogue(self, row: Sum, token: Sum, sums: Sequence[Value]) -> None:
        """Applies what follows the sums, and stores the results for a row and a token."""
        builder, gemv = self.builder, self.gemv
        row = self.first.plus(row)
        at = self.at | self.point(gemv.rows, row) | self.point(gemv.tokens, token)
        for projection, total in zip(gemv.projections, sums, strict=True):
            counts = Evaluator(builder, [at]).gates(projection.mask)[0]
            at[projection.reduction] = builder.where(counts, total, self.zero)
        limits = builder.less(row, Sum(self.rows)), builder.less(token, self.extent(gemv.tokens))
        for copy in range(points(gemv.copies)):
            place = at | self.point(gemv.copies, Sum(copy))
            self.store(self.kernel.stores[0], [place], [builder.all(limits)])


class GemvWriter(Writer):
    """Writes the candidate for a token or a few, in which threads share each row's sum. Local
    memory holds each thread's part of the sums, by token, row and thread."""

    def write(self) -> Program:
        builder, width, projections = self.builder, self.width, self.gemv.projections
        self.steps = self.period // width  # of a thread, in a period
        self.all_periods = self.gemv.depth // self.period
        self.chunks = ceildiv(self.all_periods, KEPT_INPUTS // (self.line * self.steps))
        self.periods = ceildiv(self.all_periods, self.chunks)  # of a chunk
        self.panel = self.private(self.periods * self.steps * self.line)
        parts = [builder.pinned("local", FLOAT, self.line * self.span * width) for _ in projections]
        for projection, memory in zip(projections, parts, strict=True):
            height = rows_at_once(projection, width, self.line)
            if self.line == 1 and projection.is_quantised and not has_table(projection):
                self.add_up(projection, memory, height, grouped=True)
                with builder.only_if(self.has_overflowed(memory)):
                    self.add_up(projection, memory, 1)
            else:
                self.add_up(projection, memory, height)
        builder.effect("barrier")
        with builder.loop(Sum(self.line)) as token, builder.loop(Sum(self.span // width)) as group:
            row = self.own.plus(group, width)
            first = row.plus(token, self.span).times(width)
            sums = [functools.reduce(builder.add, self.load(each, first, width)) for each in parts]
            self.epilogue(row, self.token.plus(token), sums)
        return builder.program

    def add_up(
        self, projection: Projection, parts: Value, height: int, grouped: bool = False
    ) -> None:
        """Leaves this thread's part of each sum in `parts`. The `height` rows that are taken at
        once lie far apart, so that each goes on in memory from where the last one ended."""
        builder, line = self.builder, self.line
        rounds = self.span // height
        add = self.codes.in_groups if grouped else self.codes.one_by_one
        sums = self.private(height * line)
        with builder.loop(Sum(line * self.span)) as number:
            self.keep(parts, self.own.plus(number, self.width), [self.zero])
        with builder.loop(Sum(self.chunks)) as chunk:
            first = chunk.times(self.periods)
            periods = self.clamped(Sum(self.all_periods).plus(first, -1), self.periods)
            self.pack(projection, first, periods)
            with builder.loop(Sum(rounds)) as top:
                rows = [top.plus(number * rounds) for number in range(height)]
                numbers = (row.plus(token * self.span) for row in rows for token in range(line))
                places = [self.own.plus(number, self.width) for number in numbers]
                self.keep(sums, Sum(0), [self.load(parts, place)[0] for place in places])
                with builder.loop(periods) as period:
                    at = self.at_most(first.plus(period), self.all_periods - 1)
                    weights = (self.weights(projection, row, at, grouped) for row in rows)
                    totals = add(self.load(sums, Sum(0), len(places)), weights, self.packed(period))
                    self.keep(sums, Sum(0), totals)
                for place, total in zip(places, self.load(sums, Sum(0), len(places)), strict=True):
                    self.keep(parts, place, [total])

    def pack(self, projection: Projection, first: Sum, periods: Sum) -> None:
        """Works out this thread's inputs in some periods, once for all rows."""
        with self.builder.loop(periods.times(self.steps)) as step:
            k = self.own.plus(step, self.width).plus(first, self.period)
            pairs = ((self.token.plus(number), k) for number in range(self.line))
            self.keep(self.panel, step.times(self.line), self.inputs(projection, pairs))

    def packed(self, period: Sum) -> Iterator[list[Value]]:
        """Yields the tokens' inputs for each step of a period, and loads them only then."""
        for step in range(self.steps):
            first = period.times(self.steps).plus(step).times(self.line)
            yield self.load(self.panel, first, self.line)

    def has_overflowed(self, parts: Value) -> Value:
        """Tells all threads whether any part of a token's sums is not finite."""
        builder = self.builder
        own, shared = self.private(1), builder.pinned("local", FLOAT, self.width)
        with builder.loop(Sum(self.span)) as row:
            (total,), (part,) = (
                self.load(own, Sum(0)),
                self.load(parts, self.own.plus(row, self.width)),
            )
            self.keep(own, Sum(0), [builder.add(total, part)])
        self.keep(shared, self.own, self.load(own, Sum(0)))
        builder.effect("barrier")
        total = functools.reduce(builder.add, self.load(shared, Sum(0), self.width))
        return builder.op("xor")(builder.is_finite(total), builder.true)


def has_table(projection: Projection) -> bool:
    return not all(map(is_plain, reads_of(projection.weights)))


def rows_at_once(projection: Projection, width: int, tokens: int) -> int:
    """Returns a power of two, for which the sums stay in registers."""
    most = min(tile_height(width, tokens), TABLE_ROWS if has_table(projection) else GEMV_ROWS)
    return 2 ** (most.bit_length() - 1)


class MatmulWriter(Writer):
    """Writes the candidate for many tokens, which all use each dequantised weight."""

    def write(self) -> Program:
        builder, projections = self.builder, self.gemv.projections
        self.height = tile_height(self.width, TILE_VECTORS)
        first = self.token.plus(self.own)
        self.tokens = [first.plus(vector * self.width) for vector in range(TILE_VECTORS)]
        all_periods = self.gemv.depth // self.period
        counts = range(1, PERIOD // self.period + 1)
        self.periods = max(count for count in counts if all_periods % count == 0)  # of a chunk
        self.terms = self.periods * self.period
        self.panel = self.private(self.terms * TILE_VECTORS)
        self.dequantised = builder.pinned("local", FLOAT, self.height * self.terms)
        sums = [self.private(self.span * TILE_VECTORS) for _ in projections]
        for projection, memory in zip(projections, sums, strict=True):
            with builder.loop(Sum(self.gemv.depth // self.terms)) as chunk:
                self.take_chunk(projection, chunk, memory)
        with builder.loop(Sum(TILE_VECTORS)) as vector, builder.loop(Sum(self.span)) as row:
            totals = [self.load(memory, vector.plus(row, TILE_VECTORS))[0] for memory in sums]
            self.epilogue(row, self.tokens[0].plus(vector, self.width), totals)
        return builder.program

    def take_chunk(self, projection: Projection, chunk: Sum, sums: Value) -> None:
        """Packs a chunk of the inputs into a panel, and multiplies each tile of rows by it."""
        builder = self.builder
        with builder.loop(Sum(self.terms)) as k:
            pairs = ((token, k.plus(chunk, self.terms)) for token in self.tokens)
            self.keep(self.panel, k.times(TILE_VECTORS), self.inputs(projection, pairs))
        with builder.loop(Sum(self.span // self.height)) as tile:
            with builder.loop(Sum(self.height)) as row, builder.loop(Sum(self.periods)) as period:
                place = row.plus(tile, self.height), period.plus(chunk, self.periods)
                weights = map(self.codes.weight, self.weights(projection, *place))
                first = self.own.plus(row, self.terms).plus(period, self.period)
                self.keep(self.dequantised, first, weights, self.width)
            builder.effect("barrier")
            self.take_tile(sums, tile.times(self.height * TILE_VECTORS))
            builder.effect("barrier")

    def take_tile(self, sums: Value, first: Sum) -> None:
        totals = self.multiply(
            self.load(sums, first, self.height * TILE_VECTORS),
            Sum(self.terms),
            lambda k: self.load(self.dequantised, k, self.height, self.terms),
            lambda k: self.load(self.panel, k.times(TILE_VECTORS), TILE_VECTORS),
        )
        self.keep(sums, first, totals)


def takes(kernel: Kernel) -> Gemv | None:
    """Returns the kernel's GEMV if its weights are quantised. It takes plain weights too if the
    number of tokens is symbolic, which simd_matmul.py cannot do."""
    gemv = gemv_of(kernel)
    if gemv is None or gemv.statistics or points(gemv.copies) > 4:
        return None
    quantised = all(projection.is_quantised for projection in gemv.projections)
    return gemv if quantised or not all(map(is_fixed, gemv.tokens)) else None


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    gemv = takes(kernel)
    if gemv is None:
        return
    width = math.gcd(chip.simd_width, *(size(projection.k[0]) for projection in gemv.projections))
    if width < SIMD_WIDTH:
        raise UnsupportedError(f"only {width} of its weights lie side by side")
    rows, tokens, members = map(points, (gemv.rows, gemv.tokens, gemv.batch))
    vectors = members * rows * gemv.depth * len(gemv.projections) / width / chip.workgroups

    lines = ceildiv(tokens, GEMV_TOKENS)
    line = ceildiv(tokens, lines)
    span = span_of(gemv, chip, members * lines, width, BLOCK_SUMS // line)
    as_gemv = functools.partial(GemvWriter, kernel, gemv, width, span, line)
    work = on_cores(chip, lines * vectors * (DEQUANTISING + (line - 1) * SHARING))
    yield Candidate("gemv", work, lambda: as_gemv().write())

    line = width * TILE_VECTORS
    lines = ceildiv(tokens, line)
    span = span_of(gemv, chip, members * lines, tile_height(width, TILE_VECTORS), BLOCK_SUMS)
    each = DEQUANTISING + line * MULTIPLYING + line * width * GATHERING / span
    as_matmul = functools.partial(MatmulWriter, kernel, gemv, width, span, line)
    work = on_cores(chip, lines * vectors * each)
    yield Candidate("dequant", work, lambda: as_matmul().write())

"""Schedules GEMVs and matmuls with quantised weights for the CPU.

A SIMD group's threads dequantise neighbouring bytes. There are two candidates:

gemv      for a token: each thread sums its codes times their inputs, and applies the scales after
dequant   for a prompt: a tile's rows are dequantised into local memory, and threads take tokens
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, points, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import (
    Gemv,
    Projection,
    gemv_of,
    trailing_zeros,
    varies_with_each_step,
)
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT, HALF_REACH, reach
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import Dequantiser, Term, is_plain, may_be_negative, times
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.fields import Field, Reader
from uopd.backend.ir.simd import Simd, tile_height
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Candidate, on_cores
from uopd.backend.schedules.simd_layout import SIMD_WIDTH

PERIOD = 256  # weights of a row that are unrolled, so that where each scale lies is known
BLOCK_SUMS = 256  # rows of a block, times its projections
KEPT_INPUTS = 1024  # the most that a thread keeps
GEMV_ROWS = 4  # that a GEMV takes at once
TILE_VECTORS = 2  # of tokens, in a matmul's tile

# These costs are in vector loads, as simd_layout.py counts.
DEQUANTISING = 0.9  # a vector of weights
MULTIPLYING = 0.5  # a vector of multiply-adds
GATHERING = 1  # an element


class SimdDequantiser(Dequantiser):
    def terms(self, uop: UOp, along: UOp) -> list[list[Term]]:
        """Keeps the factors of a product of scales apart, since one serves many of the others."""
        is_scale = (
            uop.op is Ops.MUL and uop.dtype is FLOAT and not varies_with_each_step(uop, along)
        )
        if is_scale and reach(uop) <= 2 * HALF_REACH:
            pairs = zip(*(self.terms(each, along) for each in uop.src), strict=True)
            return [[times(first, second)] for (first,), (second,) in pairs]
        return super().terms(uop, along)

    def codes(self, uop: UOp) -> list[list[Term]] | None:
        """Leaves a signed byte whole, since a CPU widens it as it loads it."""
        if uop.dtype is dtypes.int8 and may_be_negative(uop, self.fields(uop)):
            return [[Term(1, (), (value,))] for value in self.values(uop, FLOAT)]
        return super().codes(uop)

    def is_code(self, code: Field | Value) -> bool:
        if isinstance(code, Field):
            return True
        source = code.operands[0]
        return code.op == "cast" and isinstance(source, Value) and source.dtype is dtypes.int8

    def may_scale(self, terms: list[Term]) -> bool:
        """Allows only codes: a sum of other weights could overflow before it is scaled."""
        return self.is_coded(terms)


class CpuCodes(Codes):
    """A CPU converts integers quickly, and multiplies subnormals slowly."""

    def converted(self, code: Field | Value) -> tuple[Value, float]:
        if isinstance(code, Value):
            return code, 1
        integer = self.builder.cast(self.number((code,)), dtypes.int32)
        return self.builder.cast(integer, FLOAT), 1

    def dot(self, total: Value | None, terms: Iterable[tuple[Term, Value]]) -> Value:
        """Adds each term times its input. What the terms have in common is factored out."""
        groups: dict[Value | float, list[tuple[Term, Value]]] = {}
        for term, given in terms:
            if term.scales:
                inner = term._replace(scales=term.scales[1:])
                groups.setdefault(term.scales[0], []).append((inner, given))
            elif term.constant != 1:
                groups.setdefault(term.constant, []).append((term._replace(constant=1), given))
            elif term.codes:
                total = self.add_product(total, self.coded(term)[0], given)
            else:
                total = self.builder.add(total, given)
        for factor, members in groups.items():
            scale = factor if isinstance(factor, Value) else self.builder.constant(FLOAT, factor)
            total = self.add_product(total, scale, self.dot(None, members))
        assert total is not None
        return total


def span_of(gemv: Gemv, chip: Chip, lines: int, multiple: int) -> int:
    """Returns how many rows a block takes, so that all cores get the same number of blocks."""
    rows = points(gemv.rows)
    cores = chip.workgroups // math.gcd(chip.workgroups, lines)
    most = max(BLOCK_SUMS // len(gemv.projections) // multiple, 1) * multiple
    blocks = cores * ceildiv(rows, cores * most)
    return round_up(ceildiv(rows, blocks), multiple)


class Writer(Simd):
    """A block takes `span` rows, for one line of tokens."""

    def __init__(self, kernel: Kernel, gemv: Gemv, width: int, span: int, line: int) -> None:
        super().__init__(width)
        self.kernel, self.gemv, self.span = kernel, gemv, span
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

    def weights(self, projection: Projection, row: Sum, period: Sum) -> list[list[Term]]:
        """Returns this thread's weights in a period of a row. Rows past the end repeat the last."""
        at = self.chosen(self.at, projection.choices)
        at |= self.point(self.gemv.rows, self.at_most(self.first.plus(row), self.rows - 1))
        ks = [at | self.point(projection.k, k) for k in self.depths(period)]
        dequantiser = SimdDequantiser(Reader(self.builder), ks, projection.weights)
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
    """Writes the candidate for one token, in which threads share each row's sum."""

    def write(self) -> Program:
        builder, width, projections = self.builder, self.width, self.gemv.projections
        parts = [builder.pinned("local", FLOAT, self.span * width) for _ in projections]
        for projection, memory in zip(projections, parts, strict=True):
            self.add_up(projection, memory)
        builder.effect("barrier")
        with builder.loop(Sum(self.span // width)) as group:
            row = self.own.plus(group, width)
            sums = (self.load(memory, row.times(width), width) for memory in parts)
            self.epilogue(row, self.token, [functools.reduce(builder.add, each) for each in sums])
        return builder.program

    def add_up(self, projection: Projection, parts: Value) -> None:
        """Leaves this thread's part of each row's sum in `parts`. The rows that are taken at once
        lie far apart, so that each goes on in memory from where the last one ended."""
        # Codes that are looked up in a table make long code, which compilers are slow on.
        height = GEMV_ROWS if all(map(is_plain, reads_of(projection.weights))) else 1
        builder = self.builder
        rounds = self.span // height
        inputs = self.kept_inputs(projection)
        sums = self.private(height)
        with builder.loop(Sum(rounds)) as row:
            self.keep(sums, Sum(0), [self.zero] * height)
            with builder.loop(Sum(self.gemv.depth // self.period)) as period:
                given = inputs(period)
                for held in range(height):
                    weights = self.weights(projection, row.plus(held * rounds), period)
                    pairs = zip(self.codes.grouped(weights), given, strict=True)
                    terms = ((term, value) for weight, value in pairs for term in weight)
                    (total,) = self.load(sums, Sum(held))
                    self.keep(sums, Sum(held), [self.codes.dot(total, terms)])
            totals = self.load(sums, Sum(0), height)
            self.keep(parts, self.own.plus(row, self.width), totals, rounds * self.width)

    def kept_inputs(self, projection: Projection) -> Callable[[Sum], list[Value]]:
        """Returns a function that gives this thread's inputs in a period. If there is room to keep
        them, they are worked out only once."""
        count = self.gemv.depth // self.width
        each = self.period // self.width

        def evaluated(period: Sum) -> list[Value]:
            return self.inputs(projection, ((self.token, k) for k in self.depths(period)))

        if count * len(self.gemv.projections) > KEPT_INPUTS:
            return evaluated
        memory = self.private(count)
        with self.builder.loop(Sum(count)) as step:
            k = self.own.plus(step, self.width)
            self.keep(memory, step, self.inputs(projection, [(self.token, k)]))
        return lambda period: self.load(memory, period.times(each), each)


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

    span = span_of(gemv, chip, members * tokens, width)
    as_gemv = functools.partial(GemvWriter, kernel, gemv, width, span, 1)
    work = on_cores(chip, tokens * vectors * DEQUANTISING)
    yield Candidate("gemv", work, lambda: as_gemv().write())

    line = width * TILE_VECTORS
    lines = ceildiv(tokens, line)
    span = span_of(gemv, chip, members * lines, tile_height(width, TILE_VECTORS))
    each = DEQUANTISING + line * MULTIPLYING + line * width * GATHERING / span
    as_matmul = functools.partial(MatmulWriter, kernel, gemv, width, span, line)
    work = on_cores(chip, lines * vectors * each)
    yield Candidate("dequant", work, lambda: as_matmul().write())

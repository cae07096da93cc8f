"""Schedules products with packed weights for the CPU. A gang's threads unpack neighbouring bytes.

dots      for a token: each thread sums its codes times their inputs, and scales come after
slabs     for a prompt: a few rows are unpacked into local memory, and each thread takes tokens
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, points, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import Gemv, Projection, gemv_of, is_fine, twos
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT, HALF_REACH, reach
from uopd.backend.ir.codes import Codes
from uopd.backend.ir.dequantise import Dequantiser, Term, is_plain, may_be_negative, times
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.fields import Field, Reader
from uopd.backend.ir.simd import Simd, tile_height
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Candidate
from uopd.backend.schedules.simd_layout import SIMD_WIDTH

PERIOD = 256  # weights of a row that are unrolled, so that where each scale lies is known
BLOCK_SUMS = 256  # rows of a block, times its products
KEPT_INPUTS = 1024  # the most that a thread keeps
DOT_ROWS, SLAB_VECTORS = 4, 2

# In loads, as gang.py counts: for a vector of weights, one of products, and a gathered element.
DEQUANTISING, MULTIPLYING, GATHERING = 0.9, 0.5, 1


class SimdDequantiser(Dequantiser):
    def terms(self, uop: UOp, along: UOp) -> list[list[Term]]:
        """A product of scales stays apart, since one of them serves many of the others."""
        is_scale = uop.op is Ops.MUL and uop.dtype is FLOAT and not is_fine(uop, along)
        if is_scale and reach(uop) <= 2 * HALF_REACH:
            pairs = zip(*(self.terms(each, along) for each in uop.src), strict=True)
            return [[times(first, second)] for (first,), (second,) in pairs]
        return super().terms(uop, along)

    def codes(self, uop: UOp) -> list[list[Term]] | None:
        """A CPU widens a signed byte as it loads it."""
        if uop.dtype is dtypes.int8 and may_be_negative(uop, self.fields(uop)):
            return [[Term(1, (), (value,))] for value in self.values(uop, FLOAT)]
        return super().codes(uop)

    def is_code(self, code: Field | Value) -> bool:
        if isinstance(code, Field):
            return True
        source = code.operands[0]
        return code.op == "cast" and isinstance(source, Value) and source.dtype is dtypes.int8

    def may_scale(self, terms: list[Term]) -> bool:
        """The sum of any other weights could overflow before its scale brings it back."""
        return self.is_coded(terms)


class Converted(Codes):
    """A CPU converts integers quickly, and multiplies subnormals slowly."""

    def converted(self, code: Field | Value) -> tuple[Value, float]:
        if isinstance(code, Value):
            return code, 1
        return self.builder.cast(self.builder.cast(self.number((code,)), dtypes.int32), FLOAT), 1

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
    """How many rows a block takes, so that each core gets as many blocks."""
    rows, cores = points(gemv.rows), chip.workgroups // math.gcd(chip.workgroups, lines)
    most = max(BLOCK_SUMS // len(gemv.projections) // multiple, 1) * multiple
    return -(-rows // (cores * -(-rows // (cores * most)) * multiple)) * multiple


class Writer(Simd):
    """A block takes `span` rows, for one line of tokens."""

    def __init__(self, kernel: Kernel, gemv: Gemv, width: int, span: int, line: int) -> None:
        super().__init__(width)
        builder, self.kernel, self.gemv = self.builder, kernel, gemv
        self.span, self.rows = span, points(gemv.rows)
        self.period = min(PERIOD, 1 << twos(gemv.depth))
        self.token = builder.grid(0, self.tile_count(gemv.tokens, line)).times(line)
        self.first = builder.grid(1, Sum(-(-self.rows // span))).times(span)
        self.at = self.point(gemv.batch, builder.grid(2, self.extent(gemv.batch)))
        self.codes = Converted(builder)

    def depths(self, period: Sum) -> list[Sum]:
        """This thread's values of k in a period."""
        return [
            self.own.plus(period, self.period).plus(k) for k in range(0, self.period, self.width)
        ]

    def weights(self, projection: Projection, row: Sum, period: Sum) -> list[list[Term]]:
        """Past the last row they are its."""
        at = self.chosen(self.at, projection.choices)
        at |= self.point(self.gemv.rows, self.at_most(self.first.plus(row), self.rows - 1))
        ks = [at | self.point(projection.k, k) for k in self.depths(period)]
        dequantiser = SimdDequantiser(Reader(self.builder), ks, projection.weights)
        return dequantiser.terms(projection.weights, projection.k[0])

    def inputs(self, projection: Projection, pairs: Iterable[tuple[Sum, Sum]]) -> list[Value]:
        """At each token and k."""
        tokens = self.gemv.tokens
        at = [self.at | self.point(tokens, t) | self.point(projection.k, k) for t, k in pairs]
        return self.evaluator(self.builder, at).values(projection.inputs, FLOAT)

    def finish(self, row: Sum, token: Sum, sums: Sequence[Value]) -> None:
        builder, gemv, row = self.builder, self.gemv, self.first.plus(row)
        at = self.at | self.point(gemv.rows, row) | self.point(gemv.tokens, token)
        for projection, total in zip(gemv.projections, sums, strict=True):
            counts = Evaluator(builder, [at]).gates(projection.mask)[0]
            at[projection.reduction] = builder.where(counts, total, self.zero)
        limits = builder.less(row, Sum(self.rows)), builder.less(token, self.extent(gemv.tokens))
        for copy in range(points(gemv.copies)):
            place = at | self.point(gemv.copies, Sum(copy))
            self.store(self.kernel.stores[0], [place], [builder.all(limits)])


class Dots(Writer):
    def write(self) -> Program:
        builder, width, projections = self.builder, self.width, self.gemv.projections
        parts = [builder.pinned("local", FLOAT, self.span * width) for _ in projections]
        for projection, memory in zip(projections, parts, strict=True):
            self.add_up(projection, memory)
        builder.effect("barrier")
        with builder.loop(Sum(self.span // width)) as group:
            row = self.own.plus(group, width)
            sums = (self.load(memory, row.times(width), width) for memory in parts)
            self.finish(row, self.token, [functools.reduce(builder.add, each) for each in sums])
        return builder.program

    def add_up(self, projection: Projection, parts: Value) -> None:
        """The rows that are taken at once lie far apart, so that each goes on from the last."""
        # Codes that are looked up in a table make long code, which compilers are slow on.
        height = DOT_ROWS if all(map(is_plain, reads_of(projection.weights))) else 1
        builder, rounds = self.builder, self.span // height
        inputs, sums = self.kept_inputs(projection), self.private(height)
        with builder.loop(Sum(rounds)) as row:
            self.keep(sums, Sum(0), [self.zero] * height)
            with builder.loop(Sum(self.gemv.depth // self.period)) as period:
                given = inputs(period)
                for held in range(height):
                    weights = self.weights(projection, row.plus(held * rounds), period)
                    pairs = zip(self.codes.grouped(weights), given, strict=True)
                    terms = ((term, x) for weight, x in pairs for term in weight)
                    self.keep(
                        sums, Sum(held), [self.codes.dot(self.load(sums, Sum(held))[0], terms)]
                    )
            totals = self.load(sums, Sum(0), height)
            self.keep(parts, self.own.plus(row, self.width), totals, rounds * self.width)

    def kept_inputs(self, projection: Projection) -> Callable[[Sum], list[Value]]:
        """Gives those of a period. If there is room, they are worked out once."""
        count, each = self.gemv.depth // self.width, self.period // self.width

        def evaluated(period: Sum) -> list[Value]:
            return self.inputs(projection, ((self.token, k) for k in self.depths(period)))

        if count * len(self.gemv.projections) > KEPT_INPUTS:
            return evaluated
        memory = self.private(count)
        with self.builder.loop(Sum(count)) as step:
            self.keep(
                memory,
                step,
                self.inputs(projection, [(self.token, self.own.plus(step, self.width))]),
            )
        return lambda period: self.load(memory, period.times(each), each)


class Slabs(Writer):
    def write(self) -> Program:
        builder, projections = self.builder, self.gemv.projections
        self.height = tile_height(self.width, SLAB_VECTORS)
        self.tokens = [self.token.plus(self.own).plus(i * self.width) for i in range(SLAB_VECTORS)]
        self.periods = next(
            n
            for n in range(PERIOD // self.period, 0, -1)
            if self.gemv.depth // self.period % n == 0
        )
        self.terms = self.periods * self.period
        self.panel = self.private(self.terms * SLAB_VECTORS)
        self.dequantised = builder.pinned("local", FLOAT, self.height * self.terms)
        sums = [self.private(self.span * SLAB_VECTORS) for _ in projections]
        for projection, memory in zip(projections, sums, strict=True):
            with builder.loop(Sum(self.gemv.depth // self.terms)) as chunk:
                self.take_chunk(projection, chunk, memory)
        with builder.loop(Sum(SLAB_VECTORS)) as vector, builder.loop(Sum(self.span)) as row:
            totals = [self.load(memory, vector.plus(row, SLAB_VECTORS))[0] for memory in sums]
            self.finish(row, self.tokens[0].plus(vector, self.width), totals)
        return builder.program

    def take_chunk(self, projection: Projection, chunk: Sum, sums: Value) -> None:
        builder = self.builder
        with builder.loop(Sum(self.terms)) as k:
            pairs = ((token, k.plus(chunk, self.terms)) for token in self.tokens)
            self.keep(self.panel, k.times(SLAB_VECTORS), self.inputs(projection, pairs))
        with builder.loop(Sum(self.span // self.height)) as slab:
            with builder.loop(Sum(self.height)) as row, builder.loop(Sum(self.periods)) as period:
                place = row.plus(slab, self.height), period.plus(chunk, self.periods)
                weights = map(self.codes.weight, self.weights(projection, *place))
                first = self.own.plus(row, self.terms).plus(period, self.period)
                self.keep(self.dequantised, first, weights, self.width)
            builder.effect("barrier")
            self.take_slab(sums, slab.times(self.height * SLAB_VECTORS))
            builder.effect("barrier")

    def take_slab(self, sums: Value, first: Sum) -> None:
        totals = self.multiply(
            self.load(sums, first, self.height * SLAB_VECTORS),
            Sum(self.terms),
            lambda k: self.load(self.dequantised, k, self.height, self.terms),
            lambda k: self.load(self.panel, k.times(SLAB_VECTORS), SLAB_VECTORS),
        )
        self.keep(sums, first, totals)


def takes(kernel: Kernel) -> Gemv | None:
    """Plain weights too if the tokens are symbolic, since panels cannot share those."""
    gemv = gemv_of(kernel)
    if gemv is None or gemv.statistics or points(gemv.copies) > 4:
        return None
    packed = all(projection.is_quantised for projection in gemv.projections)
    return gemv if packed or not all(map(is_fixed, gemv.tokens)) else None


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (gemv := takes(kernel)) is None:
        return
    width = math.gcd(chip.simd_width, *(size(projection.k[0]) for projection in gemv.projections))
    if width < SIMD_WIDTH:
        raise UnsupportedError(f"only {width} of its weights lie side by side")
    rows, tokens, members = map(points, (gemv.rows, gemv.tokens, gemv.batch))
    vectors = members * rows * gemv.depth * len(gemv.projections) / width / chip.workgroups

    span = span_of(gemv, chip, members * tokens, width)
    dots = functools.partial(Dots, kernel, gemv, width, span, 1)
    yield Candidate("gemv", tokens * vectors * DEQUANTISING, lambda: dots().write())

    line = width * SLAB_VECTORS
    span = span_of(
        gemv, chip, members * (lines := -(-tokens // line)), tile_height(width, SLAB_VECTORS)
    )
    each = DEQUANTISING + line * MULTIPLYING + line * width * GATHERING / span
    slabs = functools.partial(Slabs, kernel, gemv, width, span, line)
    yield Candidate("dequant", lines * vectors * each, lambda: slabs().write())

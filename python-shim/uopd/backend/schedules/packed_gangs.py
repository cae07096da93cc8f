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
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT, HALF_REACH, reach
from uopd.backend.analysis.streams import Stream, Streams, is_fine, streams_of, twos
from uopd.backend.ir.dots import Codes
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.fields import Field, Reader
from uopd.backend.ir.gangs import Gang, tile_height
from uopd.backend.ir.unpacking import Term, Unpacker, is_plain, may_be_negative, times
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Candidate
from uopd.backend.schedules.gang import GANG

PERIOD = 256  # weights of a row that are unrolled, so that where each scale lies is known
BLOCK_SUMS = 256  # rows of a block, times its products
KEPT_INPUTS = 1024  # the most that a thread keeps
DOT_ROWS, SLAB_VECTORS = 4, 2

# In loads, as gang.py counts: for a vector of weights, one of products, and a gathered element.
UNPACKING, MULTIPLYING, GATHERING = 0.9, 0.5, 1


class GangUnpacker(Unpacker):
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


def span_of(streams: Streams, chip: Chip, lines: int, multiple: int) -> int:
    """How many rows a block takes, so that each core gets as many blocks."""
    rows, cores = points(streams.rows), chip.workgroups // math.gcd(chip.workgroups, lines)
    most = max(BLOCK_SUMS // len(streams.products) // multiple, 1) * multiple
    return -(-rows // (cores * -(-rows // (cores * most)) * multiple)) * multiple


class Writer(Gang):
    """A block takes `span` rows, for one line of tokens."""

    def __init__(self, kernel: Kernel, streams: Streams, width: int, span: int, line: int) -> None:
        super().__init__(width)
        builder, self.kernel, self.streams = self.builder, kernel, streams
        self.span, self.rows = span, points(streams.rows)
        self.period = min(PERIOD, 1 << twos(streams.depth))
        self.token = builder.grid(0, self.tile_count(streams.tokens, line)).times(line)
        self.first = builder.grid(1, Sum(-(-self.rows // span))).times(span)
        self.at = self.point(streams.batch, builder.grid(2, self.extent(streams.batch)))
        self.codes = Converted(builder)

    def depths(self, period: Sum) -> list[Sum]:
        """This thread's values of k in a period."""
        return [
            self.own.plus(period, self.period).plus(k) for k in range(0, self.period, self.width)
        ]

    def weights(self, product: Stream, row: Sum, period: Sum) -> list[list[Term]]:
        """Past the last row they are its."""
        at = self.chosen(self.at, product.choices)
        at |= self.point(self.streams.rows, self.at_most(self.first.plus(row), self.rows - 1))
        ks = [at | self.point(product.k, k) for k in self.depths(period)]
        unpacker = GangUnpacker(Reader(self.builder), ks, product.weights)
        return unpacker.terms(product.weights, product.k[0])

    def inputs(self, product: Stream, pairs: Iterable[tuple[Sum, Sum]]) -> list[Value]:
        """At each token and k."""
        tokens = self.streams.tokens
        at = [self.at | self.point(tokens, t) | self.point(product.k, k) for t, k in pairs]
        return self.evaluator(self.builder, at).values(product.inputs, FLOAT)

    def finish(self, row: Sum, token: Sum, sums: Sequence[Value]) -> None:
        builder, streams, row = self.builder, self.streams, self.first.plus(row)
        at = self.at | self.point(streams.rows, row) | self.point(streams.tokens, token)
        for product, total in zip(streams.products, sums, strict=True):
            counts = Evaluator(builder, [at]).gates(product.mask)[0]
            at[product.reduction] = builder.where(counts, total, self.zero)
        limits = builder.less(row, Sum(self.rows)), builder.less(token, self.extent(streams.tokens))
        for copy in range(points(streams.copies)):
            place = at | self.point(streams.copies, Sum(copy))
            self.store(self.kernel.stores[0], [place], [builder.all(limits)])


class Dots(Writer):
    def write(self) -> Program:
        builder, width, products = self.builder, self.width, self.streams.products
        parts = [builder.pinned("local", FLOAT, self.span * width) for _ in products]
        for product, memory in zip(products, parts, strict=True):
            self.add_up(product, memory)
        builder.effect("barrier")
        with builder.loop(Sum(self.span // width)) as group:
            row = self.own.plus(group, width)
            sums = (self.load(memory, row.times(width), width) for memory in parts)
            self.finish(row, self.token, [functools.reduce(builder.add, each) for each in sums])
        return builder.program

    def add_up(self, product: Stream, parts: Value) -> None:
        """The rows that are taken at once lie far apart, so that each goes on from the last."""
        # Codes that are looked up in a table make long code, which compilers are slow on.
        height = DOT_ROWS if all(map(is_plain, reads_of(product.weights))) else 1
        builder, rounds = self.builder, self.span // height
        inputs, sums = self.kept_inputs(product), self.private(height)
        with builder.loop(Sum(rounds)) as row:
            self.keep(sums, Sum(0), [self.zero] * height)
            with builder.loop(Sum(self.streams.depth // self.period)) as period:
                given = inputs(period)
                for held in range(height):
                    weights = self.weights(product, row.plus(held * rounds), period)
                    pairs = zip(self.codes.grouped(weights), given, strict=True)
                    terms = ((term, x) for weight, x in pairs for term in weight)
                    self.keep(
                        sums, Sum(held), [self.codes.dot(self.load(sums, Sum(held))[0], terms)]
                    )
            totals = self.load(sums, Sum(0), height)
            self.keep(parts, self.own.plus(row, self.width), totals, rounds * self.width)

    def kept_inputs(self, product: Stream) -> Callable[[Sum], list[Value]]:
        """Gives those of a period. If there is room, they are worked out once."""
        count, each = self.streams.depth // self.width, self.period // self.width

        def evaluated(period: Sum) -> list[Value]:
            return self.inputs(product, ((self.token, k) for k in self.depths(period)))

        if count * len(self.streams.products) > KEPT_INPUTS:
            return evaluated
        memory = self.private(count)
        with self.builder.loop(Sum(count)) as step:
            self.keep(
                memory, step, self.inputs(product, [(self.token, self.own.plus(step, self.width))])
            )
        return lambda period: self.load(memory, period.times(each), each)


class Slabs(Writer):
    def write(self) -> Program:
        builder, products = self.builder, self.streams.products
        self.height = tile_height(self.width, SLAB_VECTORS)
        self.tokens = [self.token.plus(self.own).plus(i * self.width) for i in range(SLAB_VECTORS)]
        self.periods = next(
            n
            for n in range(PERIOD // self.period, 0, -1)
            if self.streams.depth // self.period % n == 0
        )
        self.terms = self.periods * self.period
        self.panel = self.private(self.terms * SLAB_VECTORS)
        self.unpacked = builder.pinned("local", FLOAT, self.height * self.terms)
        sums = [self.private(self.span * SLAB_VECTORS) for _ in products]
        for product, memory in zip(products, sums, strict=True):
            with builder.loop(Sum(self.streams.depth // self.terms)) as chunk:
                self.take_chunk(product, chunk, memory)
        with builder.loop(Sum(SLAB_VECTORS)) as vector, builder.loop(Sum(self.span)) as row:
            totals = [self.load(memory, vector.plus(row, SLAB_VECTORS))[0] for memory in sums]
            self.finish(row, self.tokens[0].plus(vector, self.width), totals)
        return builder.program

    def take_chunk(self, product: Stream, chunk: Sum, sums: Value) -> None:
        builder = self.builder
        with builder.loop(Sum(self.terms)) as k:
            pairs = ((token, k.plus(chunk, self.terms)) for token in self.tokens)
            self.keep(self.panel, k.times(SLAB_VECTORS), self.inputs(product, pairs))
        with builder.loop(Sum(self.span // self.height)) as slab:
            with builder.loop(Sum(self.height)) as row, builder.loop(Sum(self.periods)) as period:
                place = row.plus(slab, self.height), period.plus(chunk, self.periods)
                weights = map(self.codes.weight, self.weights(product, *place))
                first = self.own.plus(row, self.terms).plus(period, self.period)
                self.keep(self.unpacked, first, weights, self.width)
            builder.effect("barrier")
            self.take_slab(sums, slab.times(self.height * SLAB_VECTORS))
            builder.effect("barrier")

    def take_slab(self, sums: Value, first: Sum) -> None:
        totals = self.multiply(
            self.load(sums, first, self.height * SLAB_VECTORS),
            Sum(self.terms),
            lambda k: self.load(self.unpacked, k, self.height, self.terms),
            lambda k: self.load(self.panel, k.times(SLAB_VECTORS), SLAB_VECTORS),
        )
        self.keep(sums, first, totals)


def takes(kernel: Kernel) -> Streams | None:
    """Plain weights too if the tokens are symbolic, since panels cannot share those."""
    streams = streams_of(kernel)
    if streams is None or streams.statistics or points(streams.copies) > 4:
        return None
    packed = all(product.is_packed for product in streams.products)
    return streams if packed or not all(map(is_fixed, streams.tokens)) else None


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (streams := takes(kernel)) is None:
        return
    width = math.gcd(chip.gang, *(size(product.k[0]) for product in streams.products))
    if width < GANG:
        raise UnsupportedError(f"only {width} of its weights lie side by side")
    rows, tokens, members = map(points, (streams.rows, streams.tokens, streams.batch))
    vectors = members * rows * streams.depth * len(streams.products) / width / chip.workgroups

    span = span_of(streams, chip, members * tokens, width)
    dots = functools.partial(Dots, kernel, streams, width, span, 1)
    yield Candidate("dots", tokens * vectors * UNPACKING, lambda: dots().write())

    line = width * SLAB_VECTORS
    span = span_of(
        streams, chip, members * (lines := -(-tokens // line)), tile_height(width, SLAB_VECTORS)
    )
    each = UNPACKING + line * MULTIPLYING + line * width * GATHERING / span
    slabs = functools.partial(Slabs, kernel, streams, width, span, line)
    yield Candidate("slabs", lines * vectors * each, lambda: slabs().write())

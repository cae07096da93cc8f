"""Dequantises weights, as sums of codes times scales.

sum((code * scale + offset) * x) = scale * sum(code * x) + offset * sum(x), within a group of
weights that share their scale and offset. Each is then left with a mask and a multiply-add. This is
used only for codes of at most 8 bits, which are exact in any float, and never for a product of two
sums, whose terms could cancel. Such weights are not rounded to half on the way.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import reads_of
from uopd.backend.analysis.factors import is_moderate_constant
from uopd.backend.analysis.gemv import trailing_zeros, varies_with_each_step
from uopd.backend.analysis.numbers import FLOAT, FLOATS, bounds, reach, unfenced
from uopd.backend.ir.expression import Evaluator, Number, Point
from uopd.backend.ir.fields import WORD, Field, Fields, Reader, joined, moved, occupied, ones
from uopd.backend.ir.values import Sum, Value

CODE_BITS = 8  # of the widest integer that is taken as a code
ON_CODES = (Ops.CAST, Ops.ADD, Ops.MUL)  # the steps by which codes become weights


class Term(NamedTuple):
    """A term is constant * scales * codes. Neighbouring weights share scales, but not codes."""

    constant: float
    scales: tuple[Value, ...] = ()
    codes: tuple[Field | Value, ...] = ()
    reach: float = 0  # of the scales' product, as analysis/numbers.py bounds it


AddingUp = Callable[[list[Term]], Value]


class SignedByte(Field):
    """This field has its sign bit flipped, so it is 128 more than the number that it stands for."""


def is_bits(uop: UOp) -> bool:
    """Says whether a uop is an integer that fits in a word."""
    return dtypes.is_int(uop.dtype) and uop.dtype not in dtypes.weaks and uop.dtype.itemsize <= 4


def may_move_bits(uop: UOp) -> bool:
    """Says whether a uop makes one such integer from another, as a mask or a shift does."""
    if not is_bits(uop) or not uop.src or uop.op is Ops.INDEX:
        return False
    return is_bits(uop.src[1] if uop.op is Ops.WHERE else uop.src[0])


def is_plain(read: UOp) -> bool:
    """Says whether a read fits in a word, has no gate, and has an address that needs no read."""
    index = read.src[1]
    fits = read.dtype.itemsize <= 4 and read.dtype is not dtypes.bool
    return fits and index.get_idx() is index and not reads_of(index)


class Dequantiser(Evaluator):
    """This evaluator keeps integers as fields of bits. It starts all the plain reads of `value` as
    it is made.

    If the scale is infinite, code * scale + offset * scale is a NaN where (code + offset) * scale
    is not. So a caller that does not check its results passes `add_up`, with which each sum is
    worked out before it is scaled."""

    def __init__(
        self, reader: Reader, points: Sequence[Point], value: UOp, add_up: AddingUp | None = None
    ) -> None:
        super().__init__(reader.builder, points)
        self.reader, self.add_up = reader, add_up
        self.offset_codes: set[Value] = set()  # sums of a code and a constant
        self.bits: dict[UOp, list[Fields] | None] = {}
        reads = list(filter(is_plain, reads_of(value)))
        for buffer in dict.fromkeys(read.src[0] for read in reads):
            self.read(buffer, [read for read in reads if read.src[0] is buffer])

    def read(self, buffer: UOp, reads: list[UOp]) -> None:
        size = buffer.dtype.itemsize
        starts = {read: [index.times(size) for index in self.sums(read.src[1])] for read in reads}
        all_starts = itertools.chain(*starts.values())
        addresses = (start.plus(byte) for start in all_starts for byte in range(size))
        memory = self.builder.parameter(buffer)
        found = self.reader.read(memory, buffer.max_numel() * size, addresses)

        def element(start: Sum) -> Fields:
            return joined(found[start.plus(byte)]._replace(at=8 * byte) for byte in range(size))

        for read in reads:
            self.bits[read] = list(map(element, starts[read]))

    def constants(self, uop: UOp) -> list[int] | None:
        """Returns the uop's value at each point, or None unless that is known at compile time."""
        if uop.op is Ops.CONST:
            return [int(uop.arg)] * self.count
        if uop.op is Ops.CAST and dtypes.is_int(uop.dtype) and uop.src[0].op is Ops.CONST:
            return self.constants(uop.src[0])
        if uop.dtype is dtypes.weakint and uop.op is not Ops.WHERE:
            sums = self.sums(uop)
            return None if any(each.terms for each in sums) else [each.constant for each in sums]
        if uop.op not in (Ops.WHERE, Ops.CMPNE, Ops.CMPLT) or dtypes.is_float(uop.src[1].dtype):
            return None
        columns = [column for column in map(self.constants, uop.src) if column is not None]
        if len(columns) < len(uop.src):
            return None
        if uop.op is Ops.WHERE:
            return [yes if which else no for which, yes, no in zip(*columns, strict=True)]
        compare = operator.ne if uop.op is Ops.CMPNE else operator.lt
        return [compare(left, right) for left, right in zip(*columns, strict=True)]

    def fields(self, uop: UOp) -> list[Fields]:
        found = self.rearranged(uop)
        if found is not None:
            return found
        words = (self.builder.cast(value, WORD) for value in self.values(uop, uop.dtype))
        least, most = bounds(uop)
        width = most.bit_length() if least >= 0 else uop.dtype.bitsize
        return [(Field(word, 0, width, 0),) for word in words]

    def rearranged(self, uop: UOp) -> list[Fields] | None:
        """Returns the uop's fields at each point, or None if it takes arithmetic to find them."""
        if uop not in self.bits:
            self.bits[uop] = self.rearrange(uop) if may_move_bits(uop) else None
        return self.bits[uop]

    def rearrange(self, uop: UOp) -> list[Fields] | None:
        width = uop.dtype.bitsize
        if uop.op is Ops.WHERE:
            which = self.constants(uop.src[0])
            if which is None or not is_bits(uop.src[2]):
                return None
            choices = zip(which, *map(self.fields, uop.src[1:]), strict=True)
            return [yes if chosen else no for chosen, yes, no in choices]
        if uop.op not in (Ops.BITCAST, Ops.CAST, Ops.OR, Ops.ADD, Ops.AND, *SHIFTS):
            return None
        first = self.fields(uop.src[0])
        if uop.op is Ops.BITCAST:
            return first
        if uop.op in (Ops.OR, Ops.ADD):
            if not is_bits(uop.src[1]) or uop.src[1].op is Ops.CONST:
                return None
            pairs = list(zip(first, self.fields(uop.src[1]), strict=True))
            if any(occupied(left) & occupied(right) for left, right in pairs):
                return None
            return [joined(left + right) for left, right in pairs]
        if uop.op in (Ops.CAST, Ops.SHR, Ops.CDIV) and may_be_negative(uop.src[0], first):
            return None
        if uop.op is Ops.CAST:
            return [moved(each, 0, 0, width) for each in first]
        numbers = self.constants(uop.src[1])
        moves = [move_of(uop.op, number, width) for number in numbers or ()]
        if not moves or None in moves:
            return None
        return [moved(each, *move) for each, move in zip(first, moves, strict=True) if move]

    def linear(self, uop: UOp) -> Sequence[Number] | None:
        builder = self.builder
        known = self.constants(uop) if uop.dtype is dtypes.bool else None
        if known is not None:
            return [builder.true if each else builder.false for each in known]
        found = self.rearranged(uop)
        if found is not None:
            words = map(self.reader.number, found)
            if is_bits(uop):
                return [builder.cast(word, uop.dtype) for word in words]
            unsigned = dtypes.uint16 if uop.dtype.itemsize == 2 else dtypes.uint8
            raw = (builder.cast(word, WORD if uop.dtype is FLOAT else unsigned) for word in words)
            return [builder.pure("bitcast", uop.dtype, each) for each in raw]
        chosen = self.chosen_bytes(uop) if uop.op is Ops.WHERE else None
        if chosen:
            return chosen
        if uop.op is Ops.CAST and uop.dtype is dtypes.weakint and is_bits(uop.src[0]):
            found = self.fields(uop.src[0])
            if not may_be_negative(uop.src[0], found) and max(map(occupied, found)) < 1 << 24:
                return [
                    builder.bounded(0, occupied(fields), "cast", self.reader.number(fields))
                    for fields in found
                ]
        if uop.op is Ops.CDIV and bounds(uop.src[0])[0] >= 0:
            shift = logarithm(uop.src[1])
            if shift is not None:
                return self.numbers(uop.src[0].alu(Ops.SHR, shift))
        return super().linear(uop)

    def chosen_bytes(self, uop: UOp) -> list[Value] | None:
        """Evaluates a choice between two bytes that are cast to floats, or returns None. The choice
        is made between their words, so that one instruction serves four bytes."""
        sources = [each.src[0] for each in uop.src[1:] if each.op is Ops.CAST]
        if uop.dtype is not FLOAT or [each.dtype for each in sources] != [dtypes.uint8] * 2:
            return None
        builder = self.builder
        conditions = self.values(uop.src[0], dtypes.bool)
        chosen = []
        for condition, *pair in zip(conditions, *map(self.fields, sources), strict=True):
            yes, no = (self.reader.bytewise(each) if each else None for each in pair)
            if not (yes and no and yes.start == no.start):
                return None
            word = self.reader.shifted(builder.where(condition, yes.word, no.word), -yes.start)
            chosen.append(builder.cast(builder.cast(word, dtypes.uint8), FLOAT))
        return chosen

    def terms(self, uop: UOp, along: UOp) -> list[list[Term]]:
        """Returns a float at each point, as a sum of terms. Codes change `along` that axis."""
        if uop.op is Ops.CONST and (is_moderate_constant(uop) or uop.arg == 0):
            return [[Term(float(uop.arg))]] * self.count
        if not varies_with_each_step(uop, along):
            most = reach(uop)
            return [[Term(1, (value,), reach=most)] for value in self.values(uop, FLOAT)]
        found = self.taken_apart(unfenced(uop), along) if uop.dtype in FLOATS else None
        return found or [[Term(1, (), (value,))] for value in self.values(uop, FLOAT)]

    def taken_apart(self, uop: UOp, along: UOp) -> list[list[Term]] | None:
        """Returns the terms of a weight that is made from codes, or None if it must stay whole."""
        if uop.op is Ops.CAST and is_bits(uop.src[0]):
            return self.codes(uop.src[0])
        if uop.op is Ops.CAST and (source := unfenced(uop.src[0])).op in ON_CODES:
            exact = uop.dtype is FLOAT or source.op is not Ops.CAST
            is_quantised = source.dtype in FLOATS and has_codes(uop)
            return self.terms(source, along) if exact and is_quantised else None
        which = self.constants(uop.src[0]) if uop.op is Ops.WHERE else None
        if which is not None:
            choices = zip(which, *(self.terms(each, along) for each in uop.src[1:]), strict=True)
            return [yes if chosen else no for chosen, yes, no in choices]
        if uop.op not in (Ops.ADD, Ops.MUL) or not has_codes(uop):
            return None
        pairs = list(zip(*(self.terms(each, along) for each in uop.src), strict=True))
        both_vary = all(varies_with_each_step(each, along) for each in uop.src)
        if uop.op is Ops.ADD:
            sums = [first + second for first, second in pairs]
            return None if both_vary or not all(map(self.is_coded, sums)) else sums
        if both_vary and any(len(terms) > 1 for pair in pairs for terms in pair):
            return None
        pairings = (itertools.product(*map(self.as_factor, pair)) for pair in pairs)
        products = [list(itertools.starmap(times, each)) for each in pairings]
        return products if all(map(self.may_scale, products)) else None

    def as_factor(self, terms: list[Term]) -> list[Term]:
        if self.add_up is None or len(terms) == 1:
            return terms
        total = self.add_up(terms)
        if not any(term.scales for term in terms):
            self.offset_codes.add(total)
        return [Term(1, (), (total,))]

    def is_coded(self, terms: list[Term]) -> bool:
        """Says whether each term has at most one code, which is an integer of a few bits."""
        return all(len(term.codes) <= 1 and all(map(self.is_code, term.codes)) for term in terms)

    def is_code(self, code: Field | Value) -> bool:
        return isinstance(code, Field) or code in self.offset_codes

    def may_scale(self, terms: list[Term]) -> bool:
        """Says whether the terms' scales may be applied after their sum. On a GPU they always may,
        since a sum that overflows is computed again."""
        return True

    def codes(self, uop: UOp) -> list[list[Term]] | None:
        """Returns an integer as an unsigned field plus a constant, or None if it is no code."""
        added = 0
        if uop.op is Ops.ADD and uop.src[1].op is Ops.CONST:
            added = int(uop.src[1].arg)
            uop = uop.src[0]
        found = self.fields(uop)
        most = max(map(occupied, found))
        if most >> CODE_BITS or not all(found):
            return None
        fields = list(map(self.reader.single, found))
        if may_be_negative(uop, found):
            whole_bytes = all(
                field.width == 8 and field.at == 0 and field.start % 8 == 0 for field in fields
            )
            if added or not whole_bytes:
                return None
            flipped = (
                SignedByte(self.reader.apply("xor", word, 0x80808080), start, width, at)
                for word, start, width, at in fields
            )
            return [[Term(1, (), (code,))] for code in flipped]
        if not uop.dtype.min <= added <= uop.dtype.max - most:
            return None
        rest = [Term(added)] if added else []
        return [[Term(1 << field.at, (), (field._replace(at=0),)), *rest] for field in fields]


SHIFTS = (Ops.SHL, Ops.SHR, Ops.MUL, Ops.CDIV)


def move_of(op: Ops, number: int, width: int) -> tuple[int, int, int] | None:
    """Returns what an op with a constant does to bits, as the arguments of `moved`, or None if it
    is neither a shift nor a mask of one run of ones."""
    if op in (Ops.SHL, Ops.SHR):
        left = number if op is Ops.SHL else -number
        return (left, 0, width) if 0 <= number < width else None
    if number <= 0:
        return None
    low, high = trailing_zeros(number), number.bit_length()
    if op is Ops.AND:
        return (0, low, high) if number == ones(high - low, low) else None
    left = low if op is Ops.MUL else -low
    return (left, 0, width) if number.bit_count() == 1 else None


def may_be_negative(uop: UOp, found: Iterable[Fields]) -> bool:
    sign = uop.dtype.bitsize - 1
    return uop.dtype in dtypes.sints and any(occupied(each) >> sign for each in found)


def logarithm(divisor: UOp) -> UOp | None:
    """Returns log2 of a power of two, or of a choice among such, or None for anything else."""
    if divisor.op is Ops.WHERE:
        yes, no = map(logarithm, divisor.src[1:])
        return None if yes is None or no is None else divisor.replace(src=(divisor.src[0], yes, no))
    if divisor.op is not Ops.CONST or divisor.arg < 1 or divisor.arg.bit_count() != 1:
        return None
    result: UOp = divisor.const_like(divisor.arg.bit_length() - 1)
    return result


@functools.lru_cache(maxsize=1024)
def has_codes(uop: UOp) -> bool:
    return any(dtypes.is_int(read.dtype) for read in reads_of(uop))


def times(first: Term, second: Term) -> Term:
    return Term(
        first.constant * second.constant,
        first.scales + second.scales,
        first.codes + second.codes,
        first.reach + second.reach,
    )

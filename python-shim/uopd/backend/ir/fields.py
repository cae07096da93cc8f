"""Integers as fields of bits within words, and bytes of a buffer read as such fields.

tinygrad unpacks a byte at a time. Masks and shifts of fields cost nothing until a number is needed,
and by then one instruction often does for all of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import Sum, Value

WORD = dtypes.uint32
UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: WORD}

Fetch = Callable[[Value, DType, Sequence[Sum]], list[Value]]  # loads from memory that is constant


class Field(NamedTuple):
    """`width` bits of a word from `start` on, which stand in a number from bit `at` on."""

    word: Value
    start: int
    width: int
    at: int


Fields = tuple[Field, ...]  # a number, with zeros between them


def ones(width: int, at: int = 0) -> int:
    return (1 << width) - 1 << at


def occupied(fields: Fields) -> int:
    return sum(ones(field.width, field.at) for field in fields)


def moved(fields: Fields, left: int, low: int, high: int) -> Fields:
    """Shifted left, and then cut to the bits from `low` to below `high`."""
    kept = []
    for word, start, width, at in fields:
        first, end = max(at + left, low), min(at + left + width, high)
        if first < end:
            kept.append(Field(word, start + first - at - left, end - first, first))
    return tuple(kept)


def joined(fields: Iterable[Field]) -> Fields:
    result: list[Field] = []
    for field in sorted(fields, key=lambda field: field.at):
        last = result[-1] if result else field
        if field[:2] == (last.word, last.start + last.width) and field.at == last.at + last.width:
            result[-1] = last._replace(width=last.width + field.width)
        else:
            result.append(field)
    return tuple(result)


class Words:
    """Arithmetic on 32-bit words."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def apply(self, op: str, word: Value, other: Value | int) -> Value:
        operand = self.builder.constant(WORD, other) if isinstance(other, int) else other
        return self.builder.pure(op, WORD, word, operand)

    def shifted(self, word: Value, left: int) -> Value:
        return self.apply("shl" if left > 0 else "shr", word, abs(left)) if left else word

    def number(self, fields: Fields, repeated: int = 1) -> Value:
        """With `repeated` as 0x01010101, the like number of each byte."""
        result = None
        for word, start, width, at in fields:
            part = self.apply("and", self.shifted(word, at - start), ones(width, at) * repeated)
            result = self.apply("or", result, part) if result else part
        return result or self.builder.constant(WORD, 0)

    def bytewise(self, fields: Fields) -> Field | None:
        """If its fields lie in the same byte of their words: the number, in that byte of a word.
        The like numbers of the other three bytes come with it, at no cost."""
        byte = fields[0].start // 8 * 8
        if occupied(fields) >> 8 or not all(byte <= f.start <= byte + 8 - f.width for f in fields):
            return None
        lowest = tuple(field._replace(start=field.start - byte) for field in fields)
        return Field(self.number(lowest, 0x01010101), byte, occupied(fields).bit_length(), 0)

    def single(self, fields: Fields) -> Field:
        """The number as one field."""
        if len(fields) == 1:
            return fields[0]
        return self.bytewise(fields) or Field(
            self.number(fields), 0, occupied(fields).bit_length(), 0
        )


class Reader(Words):
    """Reads bytes in aligned pieces. Where it is not known beforehand how those fall, they are
    words, and are shifted into place."""

    def __init__(self, builder: Builder, fetch: Fetch | None = None) -> None:
        super().__init__(builder)
        self.fetch = fetch or self.load

    def load(self, memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
        return self.builder.load(memory, dtype, indices, [self.builder.true] * len(indices))

    def read(self, memory: Value, length: int, addresses: Iterable[Sum]) -> dict[Sum, Field]:
        """The byte at each address of a buffer that has `length`."""
        families: dict[Sum, set[int]] = {}
        for address in addresses:
            families.setdefault(Sum(0, address.terms), set()).add(address.constant)
        widest = math.gcd(VECTOR_BYTES, length)
        runs = [
            (base, offsets, *self.pieces(base, offsets, widest))
            for base, family in families.items()
            for offsets in clusters(sorted(family))
        ]
        loaded: dict[tuple[int, Sum], Value] = {}
        for unit, dtype in UNSIGNED.items():
            indices = [
                *{index: 0 for *_, own, wanted, _ in runs if own == unit for index in wanted}
            ]
            values = self.fetch(memory, dtype, indices) if indices else []
            loaded |= {(unit, index): value for index, value in zip(indices, values, strict=True)}
        found = {}
        for base, offsets, first, unit, wanted, skipped in runs:
            parts = [self.builder.cast(loaded[unit, index], WORD) for index in wanted]
            words = self.aligned(parts, unit, skipped, offsets[-1] - first + 1)
            for offset in offsets:
                at, byte = divmod(offset - first, unit)
                found[base.plus(offset)] = Field(words[at], 8 * byte, 8, 0)
        return found

    def pieces(self, base: Sum, offsets: list[int], widest: int) -> tuple[int, int, list[Sum], Sum]:
        """The offset from which bytes are counted, the size and the indices of what is loaded, and
        how many bytes that has before the offset."""
        known = math.gcd(widest, *(multiple for _, multiple in base.terms))
        first = offsets[0] - offsets[0] % min(known, 4)
        span = offsets[-1] - first + 1
        if known >= min(span, 4, widest):
            unit = min(known, 4)
            start = base.plus(first).split(unit)[0]
            return first, unit, [start.plus(i) for i in range(-(-span // unit))], Sum(0)
        size = min(4, widest)
        unit, builder = min(size, 4), self.builder
        high, low = base.plus(first).split(size)
        carry, skipped = builder.divide(low, size)
        starts = [high.plus(carry).plus(i) for i in range(-(-span // size))]
        if min(skipped.bounds()[1], size - known) + span > len(starts) * size:
            # The piece that has the last byte is in the buffer, where the next one may not be.
            starts.append(high.plus(builder.divide(low.plus(span - 1), size)[0]))
        lanes = size // unit
        return first, unit, [s.times(lanes).plus(i) for s in starts for i in range(lanes)], skipped

    def aligned(self, parts: list[Value], unit: int, skipped: Sum, span: int) -> list[Value]:
        """The parts, from `skipped` bytes on."""
        builder = self.builder
        whole, odd = builder.divide(skipped, unit)
        for bit in reversed(range(whole.bounds()[1].bit_length())):
            clear = builder.less(builder.divide(builder.divide(whole, 1 << bit)[0], 2)[1], Sum(1))
            later = [*parts[1 << bit :], *parts[-(1 << bit) :]]
            parts = [builder.where(clear, *pair) for pair in zip(parts, later, strict=True)]
        if odd == Sum(0):
            return parts
        wide, bits = dtypes.uint64, builder.integer(odd.times(8))
        words = []
        for low, high in itertools.islice(
            itertools.pairwise([*parts, parts[-1]]), -(-span // unit)
        ):
            upper = builder.pure(
                "shl", wide, builder.cast(high, wide), builder.integer(Sum(8 * unit))
            )
            both = builder.pure("or", wide, upper, builder.cast(low, wide))
            words.append(builder.cast(builder.pure("shr", wide, both, bits), WORD))
        return words


class Ahead:
    """Keeps what is loaded in one round of a loop, for the next."""

    def __init__(self, reader: Reader) -> None:
        self.builder, self.load = reader.builder, reader.load
        self.kept: list[tuple[Value, list[Sum]]] = []

    def first(self, memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
        values, slots = self.load(memory, dtype, indices), list(map(Sum, range(len(indices))))
        self.kept.append((self.builder.pinned("private", dtype, len(slots)), slots))
        self.builder.store(*self.kept[-1], values)
        return values

    def taking(self) -> Fetch:
        kept = iter(self.kept)

        def take(memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
            private, slots = next(kept)
            return self.builder.load(private, dtype, slots)

        return take

    def renewing(self) -> Fetch:
        kept = iter(self.kept)

        def renew(memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
            self.builder.store(*next(kept), values := self.load(memory, dtype, indices))
            return values

        return renew


def clusters(offsets: list[int]) -> list[list[int]]:
    """Parts them where a whole word lies between two."""
    found = [offsets[:1]]
    for previous, offset in itertools.pairwise(offsets):
        if offset - previous > 4:
            found.append([])
        found[-1].append(offset)
    return found

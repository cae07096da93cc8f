"""Keeps integers as fields of bits within words, and reads a buffer's bytes as such fields.

tinygrad dequantises a byte at a time. Masks and shifts of fields cost nothing until a number is
needed, and by then one instruction often does for all of them. For example, `byte >> 4` of a word's
second byte is Field(word, start=12, width=4, at=0).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import ceildiv

from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import Sum, Value

WORD = dtypes.uint32
UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: WORD}

Fetch = Callable[[Value, DType, Sequence[Sum]], list[Value]]  # loads from memory that is constant


class Field(NamedTuple):
    """A field is `width` bits of a word from bit `start`, which stand in a number from bit `at`."""

    word: Value
    start: int
    width: int
    at: int


Fields = tuple[Field, ...]  # a number, with zeros between them


def ones(width: int, at: int = 0) -> int:
    return ((1 << width) - 1) << at


def occupied(fields: Fields) -> int:
    """Returns a mask of the bits that the number may have set."""
    return sum(ones(field.width, field.at) for field in fields)


def moved(fields: Fields, left: int, low: int, high: int) -> Fields:
    """Shifts the number left, and then keeps the bits from `low` to below `high`."""
    kept = []
    for word, start, width, at in fields:
        first, end = max(at + left, low), min(at + left + width, high)
        if first < end:
            kept.append(Field(word, start + first - at - left, end - first, first))
    return tuple(kept)


def joined(fields: Iterable[Field]) -> Fields:
    """Sorts the fields, and merges those that are neighbours in both the word and the number."""
    result: list[Field] = []
    for field in sorted(fields, key=lambda field: field.at):
        if result and continues(result[-1], field):
            result[-1] = result[-1]._replace(width=result[-1].width + field.width)
        else:
            result.append(field)
    return tuple(result)


def continues(low: Field, high: Field) -> bool:
    follows_in_word = high.word is low.word and high.start == low.start + low.width
    return follows_in_word and high.at == low.at + low.width


class Words:
    """Builds arithmetic on 32-bit words."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def apply(self, op: str, word: Value, other: Value | int) -> Value:
        operand = self.builder.constant(WORD, other) if isinstance(other, int) else other
        return self.builder.pure(op, WORD, word, operand)

    def shifted(self, word: Value, left: int) -> Value:
        return self.apply("shl" if left > 0 else "shr", word, abs(left)) if left else word

    def number(self, fields: Fields, repeated: int = 1) -> Value:
        """Builds the number. With `repeated` as 0x01010101, it builds one in each byte."""
        result = None
        for word, start, width, at in fields:
            part = self.apply("and", self.shifted(word, at - start), ones(width, at) * repeated)
            result = self.apply("or", result, part) if result else part
        return result or self.builder.constant(WORD, 0)

    def bytewise(self, fields: Fields) -> Field | None:
        """Builds the number in place, if its fields all lie in the same byte of their words. The
        numbers of the other three bytes come with it, at no cost."""
        byte = fields[0].start // 8 * 8
        in_one_byte = all(byte <= field.start <= byte + 8 - field.width for field in fields)
        if occupied(fields) >> 8 or not in_one_byte:
            return None
        lowest = tuple(field._replace(start=field.start - byte) for field in fields)
        return Field(self.number(lowest, 0x01010101), byte, occupied(fields).bit_length(), 0)

    def single(self, fields: Fields) -> Field:
        """Returns the number as one field."""
        if len(fields) == 1:
            return fields[0]
        width = occupied(fields).bit_length()
        return self.bytewise(fields) or Field(self.number(fields), 0, width, 0)


class Pieces(NamedTuple):
    """These aligned loads cover a cluster of bytes."""

    first: int  # the offset from which the cluster's bytes are counted
    unit: int  # bytes in each load
    indices: list[Sum]
    skipped: Sum  # bytes that are loaded before `first`


class Reader(Words):
    """Reads bytes in aligned pieces. Where their alignment is not known at compile time, it loads
    words and shifts them into place."""

    def __init__(self, builder: Builder, fetch: Fetch | None = None) -> None:
        super().__init__(builder)
        self.fetch = fetch or self.load

    def load(self, memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
        return self.builder.load(memory, dtype, indices, [self.builder.true] * len(indices))

    def read(self, memory: Value, length: int, addresses: Iterable[Sum]) -> dict[Sum, Field]:
        """Returns the byte at each address, in a buffer of `length` bytes."""
        families: dict[Sum, set[int]] = {}
        for address in addresses:
            families.setdefault(Sum(0, address.terms), set()).add(address.constant)
        widest = math.gcd(VECTOR_BYTES, length)
        runs = [
            (base, offsets, self.pieces(base, offsets, widest))
            for base, family in families.items()
            for offsets in clusters(sorted(family))
        ]
        loaded: dict[tuple[int, Sum], Value] = {}
        for unit, dtype in UNSIGNED.items():
            wanted = (pieces.indices for _, _, pieces in runs if pieces.unit == unit)
            indices = list(dict.fromkeys(itertools.chain(*wanted)))
            values = self.fetch(memory, dtype, indices) if indices else []
            loaded |= {(unit, index): value for index, value in zip(indices, values, strict=True)}
        found = {}
        for base, offsets, (first, unit, indices, skipped) in runs:
            parts = [self.builder.cast(loaded[unit, index], WORD) for index in indices]
            words = self.aligned(parts, unit, skipped, offsets[-1] - first + 1)
            for offset in offsets:
                at, byte = divmod(offset - first, unit)
                found[base.plus(offset)] = Field(words[at], 8 * byte, 8, 0)
        return found

    def pieces(self, base: Sum, offsets: list[int], widest: int) -> Pieces:
        """Chooses the loads for the bytes at some offsets from `base`."""
        alignment = math.gcd(widest, *(multiple for _, multiple in base.terms))
        first = offsets[0] - offsets[0] % min(alignment, 4)
        span = offsets[-1] - first + 1
        if alignment >= min(span, 4, widest):
            unit = min(alignment, 4)
            start, _ = base.plus(first).split(unit)
            indices = [start.plus(piece) for piece in range(ceildiv(span, unit))]
            return Pieces(first, unit, indices, Sum(0))
        unit = min(4, widest)
        high, low = base.plus(first).split(unit)
        carry, skipped = self.builder.divide(low, unit)
        indices = [high.plus(carry).plus(piece) for piece in range(ceildiv(span, unit))]
        most_skipped = min(skipped.bounds()[1], unit - alignment)
        if most_skipped + span > len(indices) * unit:
            # The piece that has the last byte is in the buffer, where the next one may not be.
            last, _ = self.builder.divide(low.plus(span - 1), unit)
            indices.append(high.plus(last))
        return Pieces(first, unit, indices, skipped)

    def aligned(self, parts: list[Value], unit: int, skipped: Sum, span: int) -> list[Value]:
        """Shifts parts of `unit` bytes, so that the first `skipped` bytes are dropped."""
        builder = self.builder
        whole, odd = builder.divide(skipped, unit)
        for bit in reversed(range(whole.bounds()[1].bit_length())):
            step = 1 << bit
            steps, _ = builder.divide(whole, step)
            _, parity = builder.divide(steps, 2)
            stays = builder.less(parity, Sum(1))
            later = [*parts[step:], *parts[-step:]]
            parts = [builder.where(stays, *pair) for pair in zip(parts, later, strict=True)]
        if odd == Sum(0):
            return parts
        wide = dtypes.uint64
        bits = builder.integer(odd.times(8))
        neighbours = itertools.pairwise([*parts, parts[-1]])
        words = []
        for low, high in itertools.islice(neighbours, ceildiv(span, unit)):
            widened = builder.cast(high, wide)
            upper = builder.pure("shl", wide, widened, builder.integer(Sum(8 * unit)))
            both = builder.pure("or", wide, upper, builder.cast(low, wide))
            words.append(builder.cast(builder.pure("shr", wide, both, bits), WORD))
        return words


class Prefetcher:
    """Prefetches into registers: what one round of a loop loads is kept for the next.

    It offers three ways to fetch, which must each be asked for the same loads in the same order.
    `first` loads before the loop, `taking` reads what is kept, and `renewing` loads the next
    round's.
    """

    def __init__(self, reader: Reader) -> None:
        self.builder = reader.builder
        self.load = reader.load
        self.kept: list[tuple[Value, list[Sum]]] = []

    def first(self, memory: Value, dtype: DType, indices: Sequence[Sum]) -> list[Value]:
        values = self.load(memory, dtype, indices)
        slots = list(map(Sum, range(len(indices))))
        private = self.builder.pinned("private", dtype, len(slots))
        self.builder.store(private, slots, values)
        self.kept.append((private, slots))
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
            private, slots = next(kept)
            values = self.load(memory, dtype, indices)
            self.builder.store(private, slots, values)
            return values

        return renew


def clusters(offsets: list[int]) -> list[list[int]]:
    """Splits sorted byte offsets wherever a whole word lies between two of them."""
    found = [offsets[:1]]
    for previous, offset in itertools.pairwise(offsets):
        if offset - previous > 4:
            found.append([])
        found[-1].append(offset)
    return found

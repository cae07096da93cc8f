"""Tiles: small arrays that a block's threads hold between them, in registers or in local memory.

A tile's share says which elements this thread holds. It follows from a linear layout.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tinygrad.dtype import DType, dtypes

from uopd.backend.ir.builder import Builder
from uopd.backend.ir.layout import Bit, Cells
from uopd.backend.ir.values import Sum, Value

Element = dict[Bit, Sum]  # the value of each of its bits; one that is missing is 0

Key = TypeVar("Key")

ZERO = Sum(0)
EXCHANGED_BITS = 4  # a thread hands over 16 partial results at a time


def elements_over(bits: Sequence[Bit], fixed: Mapping[Bit, Sum]) -> list[Element]:
    """Lists the elements that differ from `fixed` in `bits`, the first of which changes fastest."""
    choices = itertools.product((ZERO, Sum(1)), repeat=len(bits))
    return [{**fixed, **dict(zip(bits[::-1], choice, strict=True))} for choice in choices]


def number(bits: Iterable[Key], element: Mapping[Key, Sum], start: Sum = ZERO) -> Sum:
    """Gives `start`, plus what the element's `bits` spell, lowest first."""
    for place, bit in enumerate(bits):
        start = start.plus(element.get(bit, 0), 1 << place)
    return start


class Share(NamedTuple):
    """The elements of a tile that a thread holds."""

    registers: list[Bit]  # in which they differ, the fastest first
    fixed: Element  # what they have in common, which follows from the thread's number
    exists: Value | None = None  # if some threads hold none

    @property
    def elements(self) -> list[Element]:
        return elements_over(self.registers, self.fixed)


@dataclass(frozen=True)
class Tile:
    share: Share
    values: Sequence[Value]  # for each of the share's elements

    def __post_init__(self) -> None:
        assert len(self.values) == 1 << len(self.share.registers)
        assert all(value.dtype is self.dtype for value in self.values)

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    def part(self, registers: list[Bit], fixed: Element) -> Tile:
        """Gives those of its elements that have the constants `fixed` in its other registers."""
        places = (
            number(self.share.registers, at).constant for at in elements_over(registers, fixed)
        )
        share = self.share._replace(registers=registers, fixed=self.share.fixed | fixed)
        return Tile(share, [self.values[place] for place in places])


class Registers:
    """A thread's own values, which last from one round of a loop to the next. They start as 0."""

    def __init__(self, builder: Builder, dtype: DType, count: int) -> None:
        self.builder, self.dtype, self.slots = builder, dtype, list(map(Sum, range(count)))
        self.memory = builder.pinned("private", dtype, count)

    def read(self) -> list[Value]:
        return self.builder.load(self.memory, self.dtype, self.slots)

    def write(self, values: Sequence[Value]) -> None:
        self.builder.store(self.memory, self.slots, values)

    def fill(self, number: float) -> None:
        self.write([self.builder.constant(self.dtype, number)] * len(self.slots))


class Room(NamedTuple):
    """A place in local memory."""

    memory: Value
    dtype: DType
    start: Sum = ZERO


class LocalTile:
    """A tile in local memory, which any thread may read once a barrier follows its writing."""

    def __init__(self, builder: Builder, room: Room, cells: Cells) -> None:
        self.builder, self.cells = builder, cells
        self.memory, self.dtype, self.start = room

    def write(self, tile: Tile) -> None:
        assert tile.dtype is self.dtype
        self.builder.store(self.memory, list(map(self.cell, tile.share.elements)), tile.values)

    def read(self, share: Share) -> Tile:
        cells = list(map(self.cell, share.elements))
        return Tile(share, self.builder.load(self.memory, self.dtype, cells))

    def cell(self, element: Element) -> Sum:
        flipped = dict(element)
        for bit, other in self.cells.flips.items():
            first, second = sorted((element[bit], element[other]), key=lambda at: bool(at.terms))
            if first.terms:
                operands = map(self.builder.integer, (first, second))
                flipped[bit] = self.builder.bounded(0, 1, "xor", *operands)
            else:
                flipped[bit] = first.plus(second, -1 if first.constant else 1)
        return number(self.cells.bits, flipped, self.start)


def traded(builder: Builder, tile: Tile, register: Bit, lane: Bit, mask: int) -> Tile:
    """Swaps a bit of the layout's registers with one of its lanes. Each thread trades half of its
    elements with the partner whose number differs by `mask`."""
    registers, fixed = tile.share.registers, dict(tile.share.fixed)
    values, step = list(tile.values), 1 << registers.index(register)
    in_pairs = tile.dtype.itemsize == 2 and step > 1
    if in_pairs:
        values, step = packed(builder, values), step // 2
    fixed[register] = fixed.pop(lane)
    lower = builder.less(fixed[register], Sum(1))
    for low in (i for i in range(len(values)) if not i & step):
        first, second = values[low], values[low + step]
        got = builder.pinned("shuffle", first.dtype, builder.where(lower, second, first), mask)
        values[low] = builder.where(lower, first, got)
        values[low + step] = builder.where(lower, got, second)
    held = [lane if bit == register else bit for bit in registers]
    share = tile.share._replace(registers=held, fixed=fixed)
    return Tile(share, unpacked(builder, values, tile.dtype) if in_pairs else values)


def packed(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """Puts each two values of 16 bits in one word."""
    bits = [builder.cast(builder.pure("bitcast", dtypes.uint16, v), dtypes.uint32) for v in values]
    shift = builder.constant(dtypes.uint32, 16)
    pairs = zip(bits[::2], bits[1::2], strict=True)
    return [builder.op("or")(low, builder.op("shl")(high, shift)) for low, high in pairs]


def unpacked(builder: Builder, words: Sequence[Value], dtype: DType) -> list[Value]:
    shift = builder.constant(dtypes.uint32, 16)
    halves = (half for word in words for half in (word, builder.op("shr")(word, shift)))
    return [builder.pure("bitcast", dtype, builder.cast(half, dtypes.uint16)) for half in halves]


def reduce(builder: Builder, tile: Tile, bits: Sequence[Bit], memory: Value) -> Tile:
    """Sums over `bits`, in which threads differ. They trade those for their last registers, so that
    each is left with a part of the results. `memory` is local, with room for each thread's 16."""
    fixed, kept = dict(tile.share.fixed), list(tile.share.registers)
    threads, spare = list(fixed), [fixed.pop(bit) for bit in bits]
    while spare and kept:
        fixed[kept.pop()] = spare.pop()
    traded = tile.share.registers[len(kept) :]
    inner = kept[: EXCHANGED_BITS - len(traded)]
    cells = Cells(inner[:2] + threads + inner[2:] + traded, {})
    exchange, totals = LocalTile(builder, Room(memory, tile.dtype), cells), []
    for outer in elements_over(kept[len(inner) :], {}):
        exchange.write(tile.part(inner + traded, outer))
        builder.effect("barrier")
        parts = [exchange.read(Share(inner, part)).values for part in elements_over(bits, fixed)]
        totals += [functools.reduce(builder.add, column) for column in zip(*parts, strict=True)]
        builder.effect("barrier")
    return Tile(Share(kept, fixed, builder.all(builder.less(at, Sum(1)) for at in spare)), totals)

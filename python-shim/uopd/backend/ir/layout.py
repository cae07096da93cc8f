"""Linear layouts, which say in which thread, register or cell of local memory an element lies.

All of a tile's sides are powers of two, so an element's coordinates are a few bits of m, n and k.
A layout says which of those each bit of a thread's number, and of a register's, stands for. With
threads [n1, m0] and registers [n0], four threads hold a tile of 2 by 4 like this:

            n = 0        n = 1        n = 2        n = 3
    m = 0   t0, reg 0    t0, reg 1    t1, reg 0    t1, reg 1
    m = 1   t2, reg 0    t2, reg 1    t3, reg 0    t3, reg 1

Matrix instructions and plain multiply-adds differ only in their layouts.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from uopd.backend.analysis.chip import VECTOR_BYTES

Bit = tuple[str, int]  # labels one bit of an axis; `Tiling.order` gives it its place value
BANK_BYTES = 128  # local memory serves this much at once, if it lies in different banks


def log2(number: int) -> int:
    """Rounds up."""
    return (number - 1).bit_length()


class Layout(NamedTuple):
    """Lowest bits first. None is a bit along which threads hold the same elements."""

    threads: list[Bit | None]
    registers: list[Bit]


@dataclass(frozen=True)
class Unit:
    """How a wave multiplies. The name and the maps of A, B and C are as in protocol/wire/ops.h."""

    name: str
    threads: int
    maps: tuple[str, str, str]

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        """Gives those of A, B and C, by the axis that each lacks."""
        layouts, split = {}, log2(self.threads)
        for lacking, text in zip("nmk", self.maps, strict=True):
            bits = [(a, int(n)) if a != "-" else None for a, n in re.findall("(.)(.)", text)]
            layouts[lacking] = Layout(bits[:split], [bit for bit in bits[split:] if bit])
        return layouts

    @functools.cached_property
    def bits(self) -> dict[str, int]:
        return {axis: len(set(re.findall(rf"{axis}\d", "".join(self.maps)))) for axis in "mnk"}

    @property
    def k_lanes(self) -> list[Bit]:
        """Lists the bits of k in which a wave's threads differ."""
        return [bit for bit in self.layouts["n"].threads if bit and bit[0] == "k"]


NV_C = "n1n2m0m1m2n0m3"
UNITS = {
    unit.name: unit
    for unit in (
        # Threads that read the same cells are neighbours, which halves the cost of a wide load.
        Unit("fma", 32, ("--m0----m1", "n0--n1n2--", "n0m0n1n2m1")),
        Unit("nv_k16", 32, ("k1k2m0m1m2k0m3k3", "k1k2n0n1n2k0k3", NV_C)),
        Unit("nv_k8", 32, ("k1k2m0m1m2k0m3", "k1k2n0n1n2k0", NV_C)),
        Unit("nv_tf32", 32, ("k0k1m0m1m2m3k2", "k0k1n0n1n2k2", NV_C)),
        Unit("rdna3", 32, ("m0m1m2m3--k0k1k2k3", "n0n1n2n3--k0k1k2k3", "n0n1n2n3m0m1m2m3")),
        Unit("rdna4", 32, ("m0m1m2m3k2k0k1k3", "n0n1n2n3k2k0k1k3", "n0n1n2n3m3m0m1m2")),
        Unit("cdna_k16", 64, ("m0m1m2m3k2k3k0k1", "n0n1n2n3k2k3k0k1", "n0n1n2n3m2m3m0m1")),
    )
}
OTHER = {"m": "n", "n": "m"}


class Log2Counts(NamedTuple):
    """A count for each axis, as its logarithm: 0 means one."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Tiling:
    """A block's tile is the unit's, repeated within each wave, and then across waves. Waves that
    differ in k each sum a part, and add up their results at the end."""

    unit: Unit
    repeats: Log2Counts
    waves: Log2Counts

    def __str__(self) -> str:
        sides = "x".join(map(str, self.sides))
        return f"{self.unit.name}_{sides}_on_{'x'.join(str(1 << bits) for bits in self.waves)}"

    @property
    def threads(self) -> int:
        return self.unit.threads << sum(self.waves)

    @functools.cached_property
    def sides(self) -> tuple[int, ...]:
        """Gives the tile's m, n and k."""
        parts = zip(self.unit.bits.values(), self.repeats, self.waves, strict=True)
        return tuple(1 << sum(bits) for bits in parts)

    def side(self, axis: str) -> int:
        return self.sides["mnk".index(axis)]

    def repeat_bits(self, axis: str) -> list[Bit]:
        return [(axis, self.unit.bits[axis] + i) for i in range(getattr(self.repeats, axis))]

    def wave_bits(self, axis: str) -> list[Bit]:
        first = self.unit.bits[axis] + getattr(self.repeats, axis)
        return [(axis, first + i) for i in range(getattr(self.waves, axis))]

    def layout_lacking(self, lacking: str) -> Layout:
        """Gives the layout in which A (which lacks n), B (m) or C (k) is multiplied."""
        unit = self.unit.layouts[lacking]
        waves = [bit for axis in "nmk" for bit in self.wave_bits(axis)]
        repeats = [bit for axis in "nmk" if axis != lacking for bit in self.repeat_bits(axis)]
        return Layout(unit.threads + waves, unit.registers + repeats)

    def operand_layout(self, axis: str) -> Layout:
        """Gives that of A, whose own axis is "m", or that of B, whose own is "n"."""
        return self.layout_lacking(OTHER[axis])

    @property
    def sums_layout(self) -> Layout:
        return self.layout_lacking("k")

    def order(self, axis: str, run: int) -> list[Bit]:
        """Lists an axis's bits, lowest first. Any order gives the same matmul, so in this one
        a thread holds `run` neighbours, and its neighbours the next ones."""
        held = self.sums_layout if axis == "n" else self.operand_layout("m")
        registers = [bit for bit in held.registers if bit[0] == axis]
        if axis == "n":  # a bit that is within a thread in B too
            registers = self.repeat_bits("n")[:1] + registers
        threads = [bit for bit in held.threads if bit and bit[0] == axis]
        waves = self.wave_bits(axis)
        lanes = [bit for bit in threads if bit not in waves]
        return [*dict.fromkeys(registers[: log2(run)] + lanes + registers + waves)]


class Cells(NamedTuple):
    """An operand's tile in local memory. Some bits of an address are flipped by others."""

    bits: list[Bit]
    flips: dict[Bit, Bit]


def cell_order(tiling: Tiling, axis: str, itemsize: int) -> list[Bit]:
    """Each thread that multiplies reads whole vectors, and its wave reads them side by side."""
    threads, registers = tiling.operand_layout(axis)
    spread = [bit for bit in threads if bit and bit[0] != OTHER[axis]]
    at_once = [bit for bit in registers if bit not in tiling.repeat_bits("k")]
    vector = at_once[: log2(VECTOR_BYTES // itemsize)]
    return [*dict.fromkeys(vector + spread + registers)]


def loading_layout(
    cells: Sequence[Bit],
    along: Sequence[Bit],
    across: Sequence[Bit],
    lanes: int,
    threads: int,
    itemsize: int,
) -> Layout:
    """Says who loads each element from a buffer where `lanes` neighbours `along` are a vector."""
    count = max(len(cells) - log2(threads), 0)
    # Neighbouring threads should read neighbouring bytes, so those bits go into registers last.
    near = along[: log2(BANK_BYTES // itemsize)]
    spare = itertools.zip_longest(along[len(near) :][::-1], across[::-1])
    spare_bits = [bit for pair in spare for bit in pair if bit] + list(near[::-1])
    options = []
    for loaded, stored in itertools.product(
        range(log2(lanes) + 1), range(log2(VECTOR_BYTES // itemsize) + 1)
    ):
        registers = [*dict.fromkeys((*along[:loaded], *cells[:stored]))]
        gaps = sum(bit in registers for bit in near[loaded:3])
        if len(registers) <= count:
            accesses = 1.5 * 2**gaps / 2**loaded + 1 / 2**stored
            options.append((accesses, [*dict.fromkeys(registers + spare_bits)][:count]))
    registers = min(options)[1]
    spread: list[Bit | None] = [bit for bit in (*along, *across) if bit not in registers]
    return Layout(spread + [None] * (log2(threads) - len(spread)), registers)


def swizzled(cells: list[Bit], writer: Layout, itemsize: int) -> Cells:
    """Sends the threads that store together to different banks. That only reorders whole vectors
    within a row of banks, so those that load together stay in different banks too."""
    stored = len(list(itertools.takewhile(writer.registers.__contains__, cells)))
    vector, row = log2(VECTOR_BYTES // itemsize), log2(BANK_BYTES // itemsize)
    together = writer.threads[: min(row - min(stored, vector), 5)]
    idle = [bit for bit in cells[vector:row] if bit not in together]
    clashing = [bit for bit in cells[row:] if bit in together]
    return Cells(cells, dict(zip(idle, clashing, strict=False)))

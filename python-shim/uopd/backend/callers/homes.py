"""Where a caller's elements of a buffer lie, among those of all callers.

    SideBySide   inputs, outputs and intermediates     (rows, elements)
    InSlots      state                                 (slots, elements)
    InPages      state that grows with an integer      (pages, lines, PAGE_POSITIONS, width)

The daemon tells a run of each row's slot and integers in a *roster*. A caller's pages are listed in
a *page table*, which is state in its slot.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.helpers import round_up
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import clamped
from uopd.backend.callers.positions import Shape

PAGE_POSITIONS = 64
SLOT_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class Caller:
    """The one caller of a run that is not shared. Its `table` is a parameter of the kernel."""

    table: UOp

    def integer(self, variable: UOp) -> UOp:
        return variable

    def entry_in_table(self, number: UOp) -> UOp:
        return self.table.index(number)


@dataclass(frozen=True)
class Row(Caller):
    """Any one caller of a shared run. Its `table` has those of all slots."""

    axis: UOp
    roster: UOp
    integers: tuple[str, ...]  # in the roster's order
    tables: InSlots

    def listed(self, column: int, least: int, most: int) -> UOp:
        cell = self.roster.index(self.axis * (1 + len(self.integers)) + column)
        return clamped(cell, least, most)

    def integer(self, variable: UOp) -> UOp:
        column = 1 + self.integers.index(variable.expr)
        return self.listed(column, int(variable.vmin), int(variable.vmax)).cast(variable.dtype)

    def entry_in_table(self, number: UOp) -> UOp:
        return self.table.index(self.tables.index(self, number))


@dataclass(frozen=True)
class SideBySide:
    dtype: DType
    count: int  # of a row's elements
    rows: int

    @property
    def size(self) -> int:
        return self.rows * self.count

    def index(self, row: Row, own: UOp) -> UOp:
        return row.axis * self.count + own


@dataclass(frozen=True)
class InSlots:
    dtype: DType
    count: int
    slots: int

    @property
    def pitch(self) -> int:
        return round_up(self.count, SLOT_ALIGNMENT // self.dtype.itemsize)

    @property
    def size(self) -> int:
        return self.slots * self.pitch

    def index(self, row: Row, own: UOp) -> UOp:
        return row.listed(0, 0, self.slots - 1) * self.pitch + own


@dataclass(frozen=True)
class InPages:
    dtype: DType
    shape: Shape
    pages: int

    @property
    def pitch(self) -> int:
        return self.shape.lines * PAGE_POSITIONS * self.shape.width

    @property
    def size(self) -> int:
        return self.pages * self.pitch

    def index(self, caller: Caller, line: UOp, position: UOp, within: UOp) -> UOp:
        """Past a caller's last page, its table has page 0, which is no one's."""
        page = clamped(caller.entry_in_table(position // PAGE_POSITIONS), 0, self.pages - 1)
        cell = line * PAGE_POSITIONS + position % PAGE_POSITIONS
        return page * self.pitch + cell * self.shape.width + within


Home = SideBySide | InSlots | InPages


class Housed(NamedTuple):
    """A home, and a buffer that is laid out so."""

    home: Home
    buffer: UOp

    @staticmethod
    def of(home: Home, device: str) -> Housed:
        return Housed(home, UOp.new_buffer(device, home.size, home.dtype))

"""Decides which of a model's state lies in pages, and how much its pool has room for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv

from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers.homes import PAGE_POSITIONS, InPages, InSlots
from uopd.backend.callers.launches import Recording
from uopd.backend.callers.positions import Reach, Shape, farthest, place_of, reach_of, shape_of

# The daemon's limits, and that of an index.
MOST_SLOTS, MOST_PAGES, MOST_POSITIONS, LEAST_WIDTH_BYTES = 1 << 16, 1 << 20, 1 << 22, 32
MOST_ELEMENTS = (1 << 31) - 1

USUAL_CLIENTS = 1024


class Capacity(NamedTuple):
    """What the user has asked for. None leaves it to uopd."""

    rows: int
    clients: int | None = None
    positions: int | None = None  # of all clients together


def reach_in(recording: Recording, shapes: Mapping[Buffer, Shape]) -> Reach:
    places = (
        place_of(access, shape)
        for buffer, shape in shapes.items()
        for access in recording.accesses_to(buffer)
    )
    positions = max((shape.positions for shape in shapes.values()), default=0)
    return farthest({reach_of(place.position) for place in set(places)}, positions)


def shape_if_paged(
    buffer: Buffer, shared: Sequence[Recording], others: Sequence[Recording]
) -> Shape | None:
    """A buffer is paged if the steps that are `shared` touch it only up to their integers."""
    try:
        accesses = [access for each in (*shared, *others) for access in each.accesses_to(buffer)]
    except UnsupportedError:
        return None
    shapes = (shape_of(access.src[1].get_idx(), buffer.size) for access in accesses)
    shape = next(filter(None, shapes), None)
    if shape is None or shape.width * buffer.dtype.itemsize < LEAST_WIDTH_BYTES:
        return None
    is_bounded = all(reach_in(each, {buffer: shape}).more < shape.positions for each in shared)
    return shape if is_bounded and PAGE_POSITIONS < shape.positions <= MOST_POSITIONS else None


def paged_shapes(
    state: Iterable[Buffer], shared: Sequence[Recording], others: Sequence[Recording]
) -> dict[Buffer, Shape]:
    """All have one page table, and so as many positions as the largest."""
    shapes = {each: shape for each in state if (shape := shape_if_paged(each, shared, others))}
    largest = max(shapes, key=lambda buffer: buffer.nbytes, default=None)
    positions = shapes[largest].positions if largest else 0
    return {buffer: shape for buffer, shape in shapes.items() if shape.positions == positions}


class Pool:
    """A pool has a home for each buffer of the state, and for the page tables. Unless told
    otherwise, slots take up to a sixteenth of the device's `memory`, and pages up to a quarter."""

    def __init__(
        self, state: Sequence[Buffer], shapes: Mapping[Buffer, Shape], wanted: Capacity, memory: int
    ) -> None:
        self.positions = max((shape.positions for shape in shapes.values()), default=0)
        own_pages = ceildiv(self.positions, PAGE_POSITIONS)
        slot = [InSlots(each.dtype, each.size, 1) for each in state if each not in shapes]
        table = InSlots(dtypes.int32, max(own_pages, 1), 1)
        page = [InPages(each.dtype, shape, 1) for each, shape in shapes.items()]

        usual = min(USUAL_CLIENTS, fitting([*slot, table], memory // 16))
        clients = wanted.clients or max(usual, wanted.rows)
        self.slots = 1 + checked(clients, [*slot, table], MOST_SLOTS, "clients", 1)
        pages = max(wanted.rows * own_pages, fitting(page, memory // 64))
        pages = min(pages, clients * own_pages, fitting(page, memory // 4), MOST_PAGES - 1)
        if wanted.positions:
            pages = ceildiv(wanted.positions, PAGE_POSITIONS)
        self.pages = 1 + checked(pages, page, MOST_PAGES, "positions", PAGE_POSITIONS)

        self.tables = InSlots(table.dtype, table.count, self.slots)
        self.homes: dict[Buffer, InSlots | InPages] = {
            each: InPages(each.dtype, shapes[each], self.pages)
            if each in shapes
            else InSlots(each.dtype, each.size, self.slots)
            for each in state
        }


def addressable(unit: Sequence[InSlots | InPages]) -> int:
    """Counts the slots or pages that an index can reach, beside the one that is no one's."""
    return MOST_ELEMENTS // max((home.size for home in unit), default=1) - 1


def fitting(unit: Sequence[InSlots | InPages], memory: int) -> int:
    size = sum(home.size * home.dtype.itemsize for home in unit)
    return max(min(memory // max(size, 1), addressable(unit)), 1)


def checked(count: int, unit: Sequence[InSlots | InPages], limit: int, what: str, each: int) -> int:
    if count > (most := min(limit - 1, addressable(unit))):
        raise UnsupportedError(f"its pool can hold at most {max(most, 0) * each} {what}")
    return count

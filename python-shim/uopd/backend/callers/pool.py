"""Decides which of a model's state lies in pages, and how much its pool has room for."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers.homes import PAGE_POSITIONS, Home, Housed, InPages, InSlots
from uopd.backend.callers.launches import Recording
from uopd.backend.callers.positions import Reach, Shape, farthest, reach_of, shape_of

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
    reaches = {
        reach_of(access.src[1].get_idx(), shape)
        for buffer, shape in shapes.items()
        for access in recording.accesses_to(buffer)
    }
    return farthest(reaches)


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
    """A pool has a home for each buffer of the `state`, and for the page tables. What lies under
    `ports` is never paged. Each step comes with its capacity, if its callers run together."""

    def __init__(
        self,
        state: Sequence[Buffer],
        ports: Container[object],
        steps: Sequence[tuple[Recording, Capacity | None]],
        memory: int,
        device: str,
    ) -> None:
        shared = [recording for recording, capacity in steps if capacity]
        others = [recording for recording, capacity in steps if not capacity]
        self.device = device
        self.shapes = paged_shapes((each for each in state if each not in ports), shared, others)
        self.positions = max((shape.positions for shape in self.shapes.values()), default=0)
        own_pages = max(ceildiv(self.positions, PAGE_POSITIONS), 1)

        slot = [InSlots(each.dtype, each.size, 1) for each in state if each not in self.shapes]
        slot.append(InSlots(dtypes.int32, own_pages, 1))
        page = [InPages(each.dtype, shape, 1) for each, shape in self.shapes.items()]
        wanted = widest([capacity for _, capacity in steps if capacity])
        clients = clients_for(wanted, slot, memory)
        self.slots = 1 + clients
        self.pages = 1 + pages_for(wanted, clients, own_pages, page, memory)

        self.table = UOp.new_buffer(device, own_pages, dtypes.int32)  # a lone caller's
        self.tables = Housed.of(InSlots(dtypes.int32, own_pages, self.slots), device)
        self.homes = {each: Housed.of(self.home_of(each), device) for each in state}

    def home_of(self, buffer: Buffer) -> Home:
        if buffer in self.shapes:
            return InPages(buffer.dtype, self.shapes[buffer], self.pages)
        return InSlots(buffer.dtype, buffer.size, self.slots)

    def reach_of(self, recording: Recording) -> Reach:
        return reach_in(recording, self.shapes)


def widest(capacities: Sequence[Capacity]) -> Capacity:
    return Capacity(
        max(each.rows for each in capacities),
        max(each.clients or 0 for each in capacities),
        max(each.positions or 0 for each in capacities),
    )


def clients_for(wanted: Capacity, slot: Sequence[Home], memory: int) -> int:
    """Unless the user has said, slots take up to a sixteenth of the memory."""
    usual = max(min(USUAL_CLIENTS, fitting(slot, memory // 16)), wanted.rows)
    most = min(MOST_SLOTS - 1, addressable(slot))
    if (clients := wanted.clients or usual) > most:
        raise UnsupportedError(f"its pool can hold at most {most} clients")
    return clients


def pages_for(wanted: Capacity, clients: int, own: int, page: Sequence[Home], memory: int) -> int:
    """Unless the user has said, each row can have all its `own` pages, and so can as many more
    clients as fit in a sixty-fourth of the memory; but pages take no more than a quarter."""
    most = min(MOST_PAGES - 1, addressable(page))
    usual = max(wanted.rows * own, fitting(page, memory // 64))
    usual = min(usual, clients * own, fitting(page, memory // 4), most)
    if (pages := ceildiv(wanted.positions or 0, PAGE_POSITIONS) or usual) > most:
        raise UnsupportedError(f"its pool can hold at most {most * PAGE_POSITIONS} positions")
    return pages


def addressable(unit: Sequence[Home]) -> int:
    """Counts the slots or pages that an index can reach, beside the one that is no one's."""
    return max(MOST_ELEMENTS // max((home.size for home in unit), default=1) - 1, 0)


def fitting(unit: Sequence[Home], memory: int) -> int:
    size = sum(home.size * home.dtype.itemsize for home in unit)
    return max(min(memory // max(size, 1), addressable(unit)), 1)

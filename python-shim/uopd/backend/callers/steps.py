"""Rewrites a step's launches for state that lies in a pool: for one caller, or for several rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.callers import kernels
from uopd.backend.callers.homes import Caller, Home, InSlots, Row, SideBySide
from uopd.backend.callers.kernels import View
from uopd.backend.callers.launches import Launch, base_of, has_integer, parameter_for, zeros_in
from uopd.backend.regions.body import body_of
from uopd.backend.regions.parts import calls_of

TABLE_SLOT, ROSTER_SLOT = 1 << 21, (1 << 21) + 1  # above those of any call, and of its scratch

Housed = tuple[Home, UOp]  # a home, and the buffer that is laid out so


def varying(launches: Sequence[Launch], given: Iterable[Buffer]) -> set[Buffer]:
    """Returns the buffers that differ between callers, if the `given` ones and the integers do."""
    found, count = set(given), -1
    while len(found) > count:
        count = len(found)
        for launch in launches:
            if has_integer(launch.body) or not found.isdisjoint(launch.buffers):
                found |= launch.written
    return found


def is_whole(argument: UOp) -> bool:
    buffer = cast(Buffer, argument.buffer)
    return buffer.nbytes == buffer.base.nbytes and buffer.dtype is buffer.base.dtype


def fills(launch: Launch, kernel: Kernel) -> bool:
    """Says whether a launch stores each element of its buffer that can be read, and no more."""
    body = body_of(kernel.sink)
    target = launch.arguments[kernel.target.src[0].arg.slot]
    return body is not None and body.strides is not None and is_whole(target)


def moved(launch: Launch, homes: Mapping[Buffer, Housed], caller: Caller, lists: Mapping[int, UOp], may_overrun: bool = False) -> Launch:
    """Returns a launch on the homes of its buffers. `lists` has the table and the roster."""
    views, given = {}, {**launch.arguments, **lists}
    for slot, argument in launch.arguments.items():
        if housed := homes.get(base_of(argument)):
            home, given[slot] = housed
            if argument.dtype is not home.dtype:
                raise UnsupportedError("it takes a caller's own buffer as another dtype")
            views[slot] = View(home, cast(Buffer, argument.buffer).offset // home.dtype.itemsize)
    callee = kernels.mapped(launch.kernel().sink, (*views.items(),), caller, may_overrun)
    return Launch(calls_of([callee], launch.call, given)[0])


def for_one(launches: Sequence[Launch], paged: Mapping[Buffer, Housed], table: UOp) -> Iterator[Launch]:
    """A lone caller is given its own slot of each pool, so only what is paged changes."""
    caller = Caller(parameter_for(TABLE_SLOT, table))
    for launch in launches:
        if launch.buffers.isdisjoint(paged):
            yield launch
        else:
            yield from (moved(each, paged, caller, {TABLE_SLOT: table}) for each in launch.without_races())


class Rows:
    """Maps a step over some rows. `homes` starts with the state's, and gains those of the rest."""

    def __init__(
        self, count: int, integers: Sequence[str], state: Mapping[Buffer, Housed], tables: Housed
    ) -> None:
        self.count, self.homes = count, dict(state)
        layout, pool = tables
        self.device = pool.device
        self.roster = UOp.new_buffer(self.device, count * (1 + len(integers)), dtypes.int32)
        self.lists = {TABLE_SLOT: pool, ROSTER_SLOT: self.roster}
        table, roster = (parameter_for(*each) for each in self.lists.items())
        self.row = Row(table, kernels.row_axis(count), roster, tuple(integers), cast(InSlots, layout))

    def house(self, buffer: Buffer) -> UOp:
        """Returns the buffer in which all rows have this one."""
        if buffer not in self.homes:
            home = SideBySide(buffer.dtype, buffer.size, self.count)
            self.homes[buffer] = home, UOp.new_buffer(self.device, home.size, home.dtype)
        return self.homes[buffer][1]

    def mapped(self, launches: Sequence[Launch], results: Iterable[Buffer]) -> Iterator[Launch]:
        """What follows from weights alone is done once. Raises UnsupportedError, which names the
        kernel, if one cannot be mapped."""
        own = varying(launches, [*self.homes, *results])
        writers = Counter(buffer for launch in launches for buffer in launch.written)
        for number, launch in enumerate(launches):
            if own.isdisjoint(launch.written):
                yield launch
                continue
            try:
                for each in launch.without_races():
                    yield from self.one(each, own, writers)
            except UnsupportedError as reason:
                raise UnsupportedError(f"kernel {number} ({launch.name}): {reason}") from reason

    def one(self, launch: Launch, own: set[Buffer], writers: Mapping[Buffer, int]) -> Iterator[Launch]:
        """What a step leaves unwritten is cleared, or it would show another caller's values."""
        (target,) = launch.written
        is_filled = target not in self.homes and fills(launch, launch.kernel())
        for buffer in map(base_of, launch.arguments.values()):
            if buffer in self.homes or not (buffer in own or buffer is target):
                continue
            home = self.house(buffer)
            if not (buffer is target and is_filled):
                yield zeros_in(home)
        yield moved(launch, self.homes, self.row, self.lists, is_filled and writers[target] <= 1)

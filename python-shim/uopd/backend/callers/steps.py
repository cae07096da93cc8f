"""Rewrites a step's launches for state that lies in a pool: for one caller, or for several rows."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import collected, is_fixed, size
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers import kernels
from uopd.backend.callers.homes import Caller, Housed, InSlots, Row, SideBySide
from uopd.backend.callers.kernels import View
from uopd.backend.callers.launches import (
    Launch,
    Recording,
    base_of,
    has_integer,
    parameter_for,
    zeros_in,
)
from uopd.backend.callers.pool import Pool
from uopd.backend.callers.positions import largest
from uopd.backend.regions.body import body_of
from uopd.backend.regions.parts import calls_of

TABLE_SLOT, ROSTER_SLOT = 1 << 21, (1 << 21) + 1  # above those of any call, and of its scratch


def varying(launches: Sequence[Launch], given: Iterable[Buffer]) -> set[Buffer]:
    """Returns the buffers that differ between callers, if the `given` ones and the integers do."""
    found, count = set(given), -1
    while len(found) > count:
        count = len(found)
        for launch in launches:
            if has_integer(launch.body) or not found.isdisjoint(launch.buffers):
                found |= launch.written
    return found


def shows_only_what_is_written(buffer: Buffer, recording: Recording, is_result: bool) -> bool:
    """Says whether a buffer's first launch stores each element that is ever looked at."""
    first = recording.users[buffer][0]
    try:
        body, accesses = body_of(first.kernel().sink), recording.accesses_to(buffer)
    except UnsupportedError:
        return False
    if buffer not in first.written or body is None or body.strides is None:
        return False
    ragged = {axis: stride for axis, stride in body.strides.items() if not is_fixed(axis)}
    return not (ragged and is_result) and all(
        stays_within(access, axis, stride) for access in accesses for axis, stride in ragged.items()
    )


@functools.lru_cache(maxsize=4096)
def stays_within(access: UOp, axis: UOp, stride: int) -> bool:
    """Says whether an access keeps short of the end of a ragged axis, which has that stride."""
    along = (access.src[1].get_idx() // stride % size(axis)).simplify()
    return bool(collected(axis.src[0] - largest(along)).simplify().vmin > 0)


def moved(
    launch: Launch,
    homes: Mapping[Buffer, Housed],
    caller: Caller,
    lists: Mapping[int, UOp],
    may_overrun: bool = False,
) -> Launch:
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


def with_pages(recording: Recording, pool: Pool) -> Iterator[Launch]:
    """Yields a lone caller's launches."""
    paged = {buffer: pool.homes[buffer] for buffer in pool.shapes}
    caller, lists = Caller(parameter_for(TABLE_SLOT, pool.table)), {TABLE_SLOT: pool.table}
    for launch in recording.launches:
        if launch.buffers.isdisjoint(paged):
            yield launch
        else:
            yield from (moved(part, paged, caller, lists) for part in launch.without_races())


class Rows:
    """Maps a step over some rows. `homes` starts with the state's, and gains those of the rest."""

    def __init__(self, count: int, integers: Sequence[str], pool: Pool) -> None:
        self.count, self.device, self.homes = count, pool.device, dict(pool.homes)
        self.roster = UOp.new_buffer(self.device, count * (1 + len(integers)), dtypes.int32)
        self.lists = {TABLE_SLOT: pool.tables.buffer, ROSTER_SLOT: self.roster}
        table, roster = (parameter_for(*each) for each in self.lists.items())
        tables = cast(InSlots, pool.tables.home)
        self.row = Row(table, kernels.row_axis(count), roster, tuple(integers), tables)

    def house(self, buffer: Buffer) -> UOp:
        """Returns the buffer in which all rows have this one."""
        if buffer not in self.homes:
            home = SideBySide(buffer.dtype, buffer.size, self.count)
            self.homes[buffer] = Housed.of(home, self.device)
        return self.homes[buffer].buffer

    def mapped(self, recording: Recording, results: Collection[Buffer]) -> Iterator[Launch]:
        """What follows from weights alone is done once. Raises UnsupportedError, which names the
        kernel, if one cannot be mapped."""
        own = varying(recording.launches, [*self.homes, *results])
        writers = Counter(buffer for launch in recording.launches for buffer in launch.written)
        for number, launch in enumerate(recording.launches):
            if own.isdisjoint(launch.written):
                yield launch
                continue
            may_overrun = False
            for buffer in map(base_of, launch.arguments.values()):
                if buffer not in own or buffer in self.homes:
                    continue
                home = self.house(buffer)
                if shows_only_what_is_written(buffer, recording, buffer in results):
                    may_overrun = writers[buffer] == 1
                else:  # or it would show what another caller left there
                    yield zeros_in(home)
            try:
                yield from self.one(launch, may_overrun)
            except UnsupportedError as reason:
                raise UnsupportedError(f"kernel {number} ({launch.name}): {reason}") from reason

    def one(self, launch: Launch, may_overrun: bool) -> Iterator[Launch]:
        for part in launch.without_races():
            for buffer in part.written:
                self.house(buffer)
            yield moved(part, self.homes, self.row, self.lists, may_overrun)

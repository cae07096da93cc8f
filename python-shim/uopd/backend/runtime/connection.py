"""The session with each daemon, which all devices behind one socket share."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable
from decimal import Decimal

from tinygrad.device import Compiled
from tinygrad.helpers import ProfileRangeEvent

from uopd.library import Batch, Call, Session, UopdError, View

TRANSFER_BYTES = 16 << 20  # how much of a transfer between daemons is on the host at once


class LoadedProgram:
    """A program that the daemon keeps for as long as this object lives."""

    def __init__(self, session: Session, text: str) -> None:
        self.number = session.program_create(text)
        weakref.finalize(self, session.program_destroy, self.number).atexit = False


class Connection:
    def __init__(self, socket: str | None) -> None:
        self.session = Session(socket)
        self._programs: weakref.WeakValueDictionary[str, LoadedProgram]
        self._programs = weakref.WeakValueDictionary()

    def program(self, text: str) -> LoadedProgram:
        if (program := self._programs.get(text)) is None:
            program = self._programs[text] = LoadedProgram(self.session, text)
        return program


_connect = functools.cache(Connection)


@functools.cache
def connection_of(device: str) -> Connection:
    """UOPD:N is behind the Nth socket of $UOPD_SOCKET, wrapping round."""
    number = device.partition(":")[2] or "0"
    if not number.isdecimal():
        raise UopdError(f"there is no device {device}: they are named UOPD, UOPD:1, UOPD:2, ...")
    sockets = [socket for socket in os.environ.get("UOPD_SOCKET", "").split(",") if socket]
    return _connect(sockets[int(number) % len(sockets)] if sockets else None)


def transfer(target: Session, target_view: View, source: Session, source_view: View) -> None:
    """Copies on the device within a session, and through the host between two."""
    if target is source:
        target.run(Batch([Call(0, 2)], [target_view, source_view]))
        return
    staging = bytearray(min(source_view.size, TRANSFER_BYTES))
    for start in range(0, source_view.size, TRANSFER_BYTES):
        size = min(TRANSFER_BYTES, source_view.size - start)
        source.read(part(source_view, start, size), staging)
        target.write(part(target_view, start, size), staging)


def part(view: View, offset: int, size: int) -> View:
    return View(view.buffer, 0, view.offset + offset, size)


def profiled(
    device: str, name: str, run: Callable[[], float | None], key: bytes | None = None
) -> float | None:
    """Runs something for PROFILE=1. If it returns its seconds on the device, the event has that
    length and ends when the answer came. Otherwise the event is as long as the call."""
    start = time.perf_counter_ns()
    seconds = run()
    end = time.perf_counter_ns()
    if seconds is not None:
        start = max(start, end - round(seconds * 1e9))
    microseconds = Decimal(start) / 1000, Decimal(end) / 1000
    Compiled.profile_events.append(ProfileRangeEvent(device, name, *microseconds, profile_key=key))
    return seconds

"""The session with each daemon, which all devices behind one socket share.

A session is lost when its daemon dies, and to a forked child. The next allocation then opens
another. Memory remembers its session, so old Tensors say that they are lost, and new ones work.
"""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable
from decimal import Decimal

from tinygrad.device import Compiled
from tinygrad.helpers import ProfileRangeEvent

from uopd.library import Batch, Call, Session, Status, UopdError, View

TRANSFER_BYTES = 16 << 20  # how much of a transfer between daemons is on the host at once


class Memory(View):
    """A View that knows whose buffer it names."""

    __slots__ = ("session",)
    session: Session

    def part(self, offset: int, size: int) -> Memory:
        return memory_in(self.session, self.buffer, self.offset + offset, size)


def memory_in(session: Session, buffer: int, offset: int, size: int) -> Memory:
    memory = Memory(buffer, 0, offset, size)
    memory.session = session
    return memory


class LoadedProgram:
    """A program that the daemon keeps for as long as this object lives."""

    def __init__(self, session: Session, text: str) -> None:
        self.session, self.number = session, session.program_create(text)
        weakref.finalize(self, session.program_destroy, self.number).atexit = False


class Connection:
    def __init__(self, socket: str | None) -> None:
        self.socket, self.session = socket, Session(socket)
        self.on_renewal: list[Callable[[], None]] = []
        self._programs: weakref.WeakValueDictionary[str, LoadedProgram]
        self._programs = weakref.WeakValueDictionary()

    def live_session(self) -> Session:
        """The session, which is a new one if the last was lost."""
        if not self.session.connected:
            self.session = Session(self.socket)
            self._programs.clear()
            for callback in self.on_renewal:
                callback()
        return self.session

    def require(self, session: Session) -> Session:
        """Checks that what was made in `session` is not from before a renewal."""
        if session is self.session:
            return session
        raise UopdError(
            "this Tensor or TinyJit belongs to the process that forked this one; make it anew "
            "here, or pass its values as an array"
            if session.inherited
            else "this Tensor or TinyJit was lost when the daemon went away; make it anew",
            Status.DISCONNECTED,
        )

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


def transfer(target: Memory, source: Memory) -> None:
    """Copies on the device within a session, and through the host between two."""
    if target.session is source.session:
        target.session.run(Batch([Call(0, 2)], [target, source]))
        return
    staging = bytearray(min(source.size, TRANSFER_BYTES))
    for start in range(0, source.size, TRANSFER_BYTES):
        size = min(TRANSFER_BYTES, source.size - start)
        source.session.read(source.part(start, size), staging)
        target.session.write(target.part(start, size), staging)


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

"""libuopd's sessions for Python. protocol/uopd.h says what each call means.

Every call releases the GIL. A wait on the main thread lets Python's signal handlers run: if one
raises, as Ctrl-C does, the call raises that exception and the session still works.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char, c_char_p, c_double, c_int, c_int64, c_uint32
from ctypes import c_void_p as c_pointer
from pathlib import Path
from typing import Any

from uopd import abi, progress
from uopd.abi import Advance, Call, Feed, LoopOptions, ModelInfo, Scalar, Status, View
from uopd.abi import Port as RawPort

__all__ = [
    "Advance",
    "Arguments",
    "Batch",
    "Call",
    "Device",
    "Feed",
    "LoopOptions",
    "ModelInfo",
    "RawPort",
    "Scalar",
    "Session",
    "Status",
    "UopdError",
    "View",
    "array",
    "check",
    "library",
    "library_path",
    "raise_interruption",
]


class UopdError(RuntimeError):
    """A failed call. On a RuntimeError tinygrad's allocator frees its cache and tries again."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__("".join(c if c.isprintable() or c == "\n" else "?" for c in message))
        self.status = status


class Device:
    """The device behind a session."""

    def __init__(self, raw: abi.Device) -> None:
        self.name: str = raw.name.decode(errors="replace")
        self.driver: str = raw.driver.decode()
        self.architecture: str = raw.architecture.decode()
        self.workgroups: int = raw.workgroups
        self.wave_size: int = raw.wave_size
        self.memory: int = raw.memory


class Batch(abi.Batch):
    """Calls that act as if run in turn. To reuse one, change `views[i]` and `scalars[i]`."""

    def __init__(
        self,
        calls: Sequence[Call],
        views: Sequence[View],
        scalars: Sequence[Scalar] = (),
        input_count: int = 0,
        variable_count: int = 0,
    ) -> None:
        counts = len(calls), len(views), len(scalars), 0, input_count, variable_count
        arrays = array(Call, calls), array(View, views), array(Scalar, scalars)
        super().__init__(*arrays, None, *counts)


class Arguments(abi.Arguments):
    """What a replay is given. To reuse them, change `inputs[i]` and `variables[i]`."""

    def __init__(self, inputs: Sequence[View] = (), variables: Sequence[int] = ()) -> None:
        super().__init__(
            array(View, inputs), array(c_int64, variables), len(inputs), len(variables)
        )


def array(element: Any, values: Sequence[Any]) -> Any:
    """A C array that holds copies of `values`."""
    return (element * len(values))(*values)


_InterruptCheck = ctypes.CFUNCTYPE(c_int)

CHECK_GAP_SECONDS = 0.3  # the checks within one wait come closer than this

_interruptions: list[BaseException] = []
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _run_signal_handlers() -> Iterator[int]:
    """libuopd's interrupt check: each step yields whether a signal handler raised.

    A handler runs at the first bytecode that Python executes. In a function that would be ahead of
    any `try`, and ctypes would swallow the exception. A generator resumes inside its `try`.
    """
    raised, began, checked = 0, 0.0, 0.0
    while True:
        try:
            yield raised
            raised, last, checked = 0, checked, time.monotonic()
            ctypes.pythonapi.PyErr_CheckSignals()
            if checked > last + CHECK_GAP_SECONDS:
                began = checked
            elif checked > began + progress.TELL_SECONDS and progress.is_watched():
                _tell_of_compiling()
                began = checked = time.monotonic()
        except GeneratorExit:
            return
        except BaseException as exception:
            _interruptions.append(exception)
            raised = 1


def _tell_of_compiling() -> None:
    for socket in {each.socket for each in list(_sessions) if each.connected}:
        with contextlib.suppress(UopdError), Session(socket) as onlooker:
            if count := onlooker.status()["compiling"]:
                progress.tell(f"waiting for the daemon's compiler, which has {count} jobs left")


def library_path() -> Path:
    """$UOPD_LIBRARY, else the library that a wheel carries, else the one a checkout built."""
    package = Path(__file__).resolve().parent
    places = [package / "libuopd.so", package.parent.parent / "build" / "libuopd.so"]
    if chosen := os.environ.get("UOPD_LIBRARY"):
        places = [Path(chosen).absolute()]
    for place in places:
        if place.is_file():
            return place
    raise UopdError(
        f"libuopd is not at {' or '.join(map(str, places))}: "
        "run `make` in the checkout, or set UOPD_LIBRARY to the path of libuopd.so"
    )


@functools.cache
def library() -> ctypes.CDLL:
    """libuopd, loaded on first use."""
    loaded = ctypes.CDLL(str(library_path()))
    for name, (result, *arguments) in abi.FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    steps = _run_signal_handlers()
    next(steps)
    interrupt_check = _InterruptCheck(steps.__next__)
    loaded.uopd_set_interrupt_check(interrupt_check)
    # This also keeps the callback alive for as long as the library may call it.
    atexit.register(lambda _: loaded.uopd_set_interrupt_check(None), interrupt_check)
    return loaded


def raise_interruption() -> None:
    """Raises what a signal handler raised during this thread's last wait, if anything."""
    if _interruptions and threading.current_thread() is threading.main_thread():
        raise _interruptions.pop()


def check(status: int) -> None:
    """Raises the error of the call that this thread just made, if it failed."""
    if not status:
        return
    if status == Status.INTERRUPTED:
        raise_interruption()
    raise UopdError(library().uopd_error().decode(errors="replace"), Status(status))


def _memory(data: bytes | bytearray | memoryview, size: int) -> Any:
    """What to pass for the first `size` bytes of `data`. Only read-only views are copied."""
    view = memoryview(data)
    if view.nbytes < size:
        raise UopdError(f"the view has {size} bytes, but the host memory only {view.nbytes}")
    if not size:
        return None
    return bytes(data) if view.readonly else byref(c_char.from_buffer(view))


class Session:
    """A connection to a daemon. Buffers, programs and batches are numbers that belong to it."""

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self.handle = c_pointer()
        self.socket = socket or os.environ.get("UOPD_SOCKET", "").partition(",")[0] or None
        self._c = library()
        path = None if socket is None else os.fsencode(socket)
        check(self._c.uopd_connect(path, byref(self.handle)))
        self._process = os.getpid()
        _sessions.add(self)
        self.device = Device(self._c.uopd_device(self.handle).contents)

    def close(self) -> None:
        """Frees all that the session created. No other thread may be using it."""
        handle, self.handle = self.handle, c_pointer()
        if handle:
            self._c.uopd_disconnect(handle)

    __del__ = close

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that connected, and so cannot use it."""
        return self._process != os.getpid()

    @property
    def connected(self) -> bool:
        """False once it is closed, its daemon has gone, or it is inherited. It does not wait."""
        return not self._c.uopd_check(self.handle)

    def synchronize(self) -> None:
        check(self._c.uopd_synchronize(self.handle))

    def cancel(self) -> None:
        check(self._c.uopd_cancel(self.handle))

    def status(self) -> dict[str, Any]:
        text = c_char_p()
        check(self._c.uopd_status_json(self.handle, byref(text)))
        try:
            return dict(json.loads(text.value or b""))
        finally:
            ctypes.CDLL(None).free(text)

    def buffer_create(self, size: int) -> int:
        if not 0 <= size < 1 << 64:
            raise UopdError(f"a buffer cannot have {size} bytes")
        return self._create(self._c.uopd_buffer_create, size)

    def buffer_destroy(self, buffer: int) -> None:
        self._destroy(self._c.uopd_buffer_destroy, buffer)

    def write(self, view: View, data: bytes | bytearray | memoryview) -> None:
        check(self._c.uopd_write(self.handle, view, _memory(data, view.size)))

    def read(self, view: View, into: bytearray | memoryview) -> None:
        if memoryview(into).readonly:
            raise UopdError("cannot read into memory that is read-only")
        check(self._c.uopd_read(self.handle, view, _memory(into, view.size)))

    def program_create(self, text: str | bytes) -> int:
        encoded = text.encode() if isinstance(text, str) else text
        return self._create(self._c.uopd_program_create, encoded)

    def program_destroy(self, program: int) -> None:
        self._destroy(self._c.uopd_program_destroy, program)

    def run(self, batch: Batch, timed: bool = False) -> float | None:
        """Runs a batch once. If `timed`, waits and returns its seconds on the device."""
        return self._run(timed, self._c.uopd_run, batch)

    def batch_create(self, batch: Batch) -> int:
        return self._create(self._c.uopd_batch_create, batch)

    def batch_destroy(self, batch: int) -> None:
        self._destroy(self._c.uopd_batch_destroy, batch)

    def batch_run(self, batch: int, arguments: Arguments, timed: bool = False) -> float | None:
        """Replays a stored batch. If `timed`, waits and returns its seconds on the device."""
        return self._run(timed, self._c.uopd_batch_run, batch, arguments)

    def _create(self, function: Any, description: object) -> int:
        created = c_uint32()
        check(function(self.handle, description, byref(created)))
        return created.value

    def _destroy(self, function: Any, number: int) -> None:
        # Finalisers call this, and a session that has ended has freed everything already.
        if (status := function(self.handle, number)) != Status.DISCONNECTED:
            check(status)

    def _run(self, timed: bool, function: Any, *arguments: object) -> float | None:
        if not timed:
            check(function(self.handle, *arguments, None))
            return None
        seconds = c_double()
        check(function(self.handle, *arguments, byref(seconds)))
        return seconds.value

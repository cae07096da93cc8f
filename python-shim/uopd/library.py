"""The ctypes binding of libuopd. protocol/uopd.h says what each call means.

Every call releases the GIL. A wait on the main thread lets Python's signal handlers run: if one
raises, as Ctrl-C does, the call raises that exception and the session still works.
"""

from __future__ import annotations

import atexit
import ctypes
import enum
import functools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char, c_char_p, c_double, c_int, c_int64, c_uint32, c_uint64
from ctypes import c_void_p as c_pointer
from pathlib import Path
from typing import Any


class Status(enum.IntEnum):
    """enum uopd_status."""

    OK = 0
    INVALID = 1
    LIMIT = 2
    NO_MEMORY = 3
    FAULT = 4
    CANCELLED = 5
    DEVICE = 6
    DISCONNECTED = 7
    INTERRUPTED = 8


class UopdError(RuntimeError):
    """A failed call. On a RuntimeError tinygrad's allocator frees its cache and tries again."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message)
        self.status = status


class _Device(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 64),
        ("driver", c_char * 16),
        ("architecture", c_char * 16),
        ("workgroups", c_uint32),
        ("wave_size", c_uint32),
        ("memory", c_uint64),
    )


class Device:
    """The device behind a session."""

    def __init__(self, raw: _Device) -> None:
        self.name: str = raw.name.decode(errors="replace")
        self.driver: str = raw.driver.decode()
        self.architecture: str = raw.architecture.decode()
        self.workgroups: int = raw.workgroups
        self.wave_size: int = raw.wave_size
        self.memory: int = raw.memory


class View(ctypes.Structure):
    """Some bytes of a buffer, or with buffer 0, of a stored batch's `input`th input."""

    _fields_ = (("buffer", c_uint32), ("input", c_uint32), ("offset", c_uint64), ("size", c_uint64))


class Scalar(ctypes.Structure):
    """A constant, or with `variable` = n > 0, a stored batch's nth variable."""

    _fields_ = (("value", c_int64), ("variable", c_uint64))


class Call(ctypes.Structure):
    """One run of a program. Program 0 copies its second view to its first."""

    _fields_ = (
        ("program", c_uint32),
        ("view_count", c_uint32),
        ("scalar_count", c_uint32),
        ("block_limit", c_uint32),
    )


class Batch(ctypes.Structure):
    """Calls that act as if run in turn. To reuse one, change `views[i]` and `scalars[i]`."""

    _fields_ = (
        ("calls", POINTER(Call)),
        ("views", POINTER(View)),
        ("scalars", POINTER(Scalar)),
        ("scratch", POINTER(View)),
        ("call_count", c_uint32),
        ("view_count", c_uint32),
        ("scalar_count", c_uint32),
        ("scratch_count", c_uint32),
        ("input_count", c_uint32),
        ("variable_count", c_uint32),
    )

    def __init__(
        self,
        calls: Sequence[Call],
        views: Sequence[View],
        scalars: Sequence[Scalar] = (),
        scratch: Sequence[View] = (),
        input_count: int = 0,
        variable_count: int = 0,
    ) -> None:
        counts = len(calls), len(views), len(scalars), len(scratch), input_count, variable_count
        arrays = array(Call, calls), array(View, views), array(Scalar, scalars)
        super().__init__(*arrays, array(View, scratch), *counts)


class Arguments(ctypes.Structure):
    """What a replay is given. To reuse them, change `inputs[i]` and `variables[i]`."""

    _fields_ = (
        ("inputs", POINTER(View)),
        ("variables", POINTER(c_int64)),
        ("input_count", c_uint32),
        ("variable_count", c_uint32),
    )

    def __init__(self, inputs: Sequence[View] = (), variables: Sequence[int] = ()) -> None:
        super().__init__(
            array(View, inputs), array(c_int64, variables), len(inputs), len(variables)
        )


class RawPort(ctypes.Structure):
    """struct uopd_port."""

    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("size", c_uint64),
        ("is_integer", c_uint32),
        ("rank", c_uint32),
        ("shape", c_uint64 * 16),
        ("least", c_int64),
        ("most", c_int64),
    )


class ModelInfo(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(RawPort)),
        ("outputs", POINTER(RawPort)),
        ("input_count", c_uint32),
        ("output_count", c_uint32),
        ("warning", c_char_p),
    )


class Feed(ctypes.Structure):
    _fields_ = (("input", c_uint32), ("output", c_uint32))


class Advance(ctypes.Structure):
    _fields_ = (("input", c_uint64), ("step", c_int64))


class LoopOptions(ctypes.Structure):
    _fields_ = (
        ("rounds", c_uint64),
        ("feeds", POINTER(Feed)),
        ("advances", POINTER(Advance)),
        ("stops", POINTER(c_int64)),
        ("feed_count", c_uint32),
        ("advance_count", c_uint32),
        ("stop_count", c_uint32),
        ("stop_output", c_uint32),
    )


def array(element: Any, values: Sequence[Any]) -> Any:
    """A C array that holds copies of `values`."""
    return (element * len(values))(*values)


_InterruptCheck = ctypes.CFUNCTYPE(c_int)

# name: (result, arguments...). A model's arrays of pointers are passed as bytes, which is fastest.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "error": (c_char_p,),
    "set_interrupt_check": (None, c_pointer),
    "connect": (c_int, c_char_p, c_pointer),
    "disconnect": (None, c_pointer),
    "device": (POINTER(_Device), c_pointer),
    "synchronize": (c_int, c_pointer),
    "cancel": (c_int, c_pointer),
    "status_json": (c_int, c_pointer, c_pointer),
    "buffer_create": (c_int, c_pointer, c_uint64, c_pointer),
    "buffer_destroy": (c_int, c_pointer, c_uint32),
    "write": (c_int, c_pointer, POINTER(View), c_pointer),
    "read": (c_int, c_pointer, POINTER(View), c_pointer),
    "program_create": (c_int, c_pointer, c_char_p, c_pointer),
    "program_destroy": (c_int, c_pointer, c_uint32),
    "run": (c_int, c_pointer, POINTER(Batch), c_pointer),
    "batch_create": (c_int, c_pointer, POINTER(Batch), c_pointer),
    "batch_destroy": (c_int, c_pointer, c_uint32),
    "batch_run": (c_int, c_pointer, c_uint32, POINTER(Arguments), c_pointer),
    "model_load": (c_int, c_pointer, c_char_p, c_pointer),
    "model_create": (c_int, c_pointer, c_char_p, c_pointer, c_uint32, c_pointer),
    "model_destroy": (None, c_pointer),
    "model_info": (POINTER(ModelInfo), c_pointer),
    "model_run": (c_int, c_pointer, c_char_p, c_char_p),
    "model_save": (c_int, c_pointer, c_char_p),
    "loop_create": (c_int, c_pointer, c_char_p, POINTER(LoopOptions), c_pointer),
    "loop_next": (c_int, c_pointer, c_pointer),
    "loop_destroy": (None, c_pointer),
}

_interruptions: list[BaseException] = []


def _run_signal_handlers() -> Iterator[int]:
    """libuopd's interrupt check: each step yields whether a signal handler raised.

    A handler runs at the first bytecode that Python executes. In a function that would be ahead of
    any `try`, and ctypes would swallow the exception. A generator resumes inside its `try`.
    """
    raised = 0
    while True:
        try:
            yield raised
            raised = 0
            ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as exception:
            _interruptions.append(exception)
            raised = 1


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
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"uopd_{name}")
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
        self._c = library()
        path = None if socket is None else os.fsencode(socket)
        check(self._c.uopd_connect(path, byref(self.handle)))
        self._process = os.getpid()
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

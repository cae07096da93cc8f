"""Frozen models: NumPy arrays in and out of libuopd's models, with no tinygrad on the way."""

from __future__ import annotations

import ctypes
import operator
import os
import struct
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from ctypes import addressof, byref, c_char, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uopd.library import (
    Advance,
    Feed,
    LoopOptions,
    RawPort,
    Session,
    UopdError,
    array,
    check,
    library,
    raise_interruption,
)

INT64_RANGE = range(-(2**63), 2**63)


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy has no bfloat16 or 8-bit floats, so those are their bits, in unsigned integers."""
    if dtype == "bool":
        return np.dtype(np.bool_)
    if dtype == "bf16":
        return np.dtype(np.uint16)
    return np.dtype("u1" if dtype.startswith("e") else f"{dtype[0]}{int(dtype[1:]) // 8}")


class Port:
    """An input or output: an array of `dtype` and `shape`, or an integer in `range`."""

    def __init__(self, raw: RawPort) -> None:
        self.name: str = raw.name.decode()
        self.dtype = numpy_dtype(raw.dtype.decode())
        self.shape: tuple[int, ...] = tuple(raw.shape[: raw.rank])
        self.range = range(raw.least, raw.most + 1) if raw.is_integer else None
        element: str = raw.dtype.decode()
        self._bits_of = element if element == "bf16" or element.startswith("e") else None

    def __repr__(self) -> str:
        if self.range is not None:
            return f"integer from {self.range.start} to {self.range.stop - 1}"
        note = f" (bits of {self._bits_of})" if self._bits_of else ""
        return f"{self.dtype} {list(self.shape)}{note}"

    def convert(self, value: Any) -> Any:
        """What holds `value` as the library takes it. Only Python's own numbers change dtype."""
        if self.range is not None:
            if not hasattr(value, "__index__") or np.ndim(value):
                raise self._refusal(type(value).__name__)
            if (number := operator.index(value)) not in self.range:
                raise self._refusal(str(number))
            return c_int64(number)
        given = value.numpy() if hasattr(value, "numpy") else value
        if not isinstance(given, np.ndarray | np.generic):
            given = self._from_numbers(given)
        if given.shape != self.shape or given.dtype.newbyteorder("=") != self.dtype:
            raise self._refusal(f"{given.dtype} {list(given.shape)}")
        return np.asarray(given, self.dtype, order="C")

    def _from_numbers(self, value: Any) -> NDArray[Any]:
        try:
            given = np.asarray(value)
        except ValueError:
            raise self._refusal("rows of different lengths") from None
        if given.dtype.kind not in "biuf" or self._bits_of:
            raise self._refusal(type(value).__name__)
        with np.errstate(invalid="ignore"):
            converted = given.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(converted, given):
            raise self._refusal("numbers that it cannot hold")
        return converted

    def _refusal(self, found: str) -> UopdError:
        return UopdError(f'input "{self.name}": expected {self}, found {found}')


def _address(memory: Any) -> int:
    try:
        return addressof(c_char.from_buffer(memory))  # several times as fast as the other way
    except (TypeError, ValueError):  # it is read-only, or empty
        return int(memory.ctypes.data)


def _index(ports: Mapping[str, Port], role: str, name: str) -> int:
    if name not in ports:
        known = ", ".join(f'"{known}"' for known in ports) or "none"
        raise UopdError(f'there is no {role} "{name}"; the model has {known}')
    return list(ports).index(name)


def _int64(value: int, what: str) -> int:
    if (number := operator.index(value)) not in INT64_RANGE:
        raise UopdError(f"{what} of {number} does not fit in 64 bits")
    return number


class Frozen:
    """A model on the device. Call it with its inputs by keyword, from any thread.

    A model whose only output is "out" returns that array; any other returns a dict of arrays.
    """

    def __init__(
        self, session: Session, model: c_void_p, settle: Callable[[], None] | None = None
    ) -> None:
        """For `freeze` and `load`. It takes over `model`, and calls `settle` before each use."""
        self.session, self._model, self._c = session, model, library()
        self._settle = settle
        weakref.finalize(self, self._c.uopd_model_destroy, model).atexit = False
        info = self._c.uopd_model_info(model).contents
        self.inputs = {port.name: port for port in map(Port, info.inputs[: info.input_count])}
        self.outputs = {port.name: port for port in map(Port, info.outputs[: info.output_count])}
        self.warning: str | None = info.warning and info.warning.decode(errors="replace")
        self._returns_array = list(self.outputs) == ["out"]
        self._pack_inputs = struct.Struct(f"{len(self.inputs)}P").pack
        self._pack_outputs = struct.Struct(f"{len(self.outputs)}P").pack
        self._run = self._c.uopd_model_run

    def __repr__(self) -> str:
        return f"<uopd.Frozen {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> Any:
        raise TypeError("a frozen model lives on the device; save() it, and uopd.load() the file")

    def __call__(self, /, **inputs: Any) -> Any:
        held = self._hold(inputs)
        results = [np.empty(port.shape, port.dtype) for port in self.outputs.values()]
        sources = self._pack_inputs(*map(_address, held))
        if status := self._run(self._model, sources, self._pack_outputs(*map(_address, results))):
            check(status)
        return results[0] if self._returns_array else dict(zip(self.outputs, results, strict=True))

    def loop(
        self,
        rounds: int | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        feed: Mapping[str, str] | None = None,
        advance: Mapping[str, int] | None = None,
        stop: Mapping[str, int | Iterable[int]] | None = None,
    ) -> Generator[Any, None, None]:
        """Runs up to `rounds` rounds on the device, and yields what a call returns for each.

        `inputs` are those of the first round. After each round, `feed` ({input: output}) copies
        outputs to inputs and `advance` ({input: step}) adds to integers. A round whose output has
        a value in `stop` ({output: values}) is the last. Closing the iterator ends the loop; the
        device runs ahead, so the model's state is then that of a later round.
        """
        options = self._loop_options(rounds, feed or {}, advance or {}, stop or {})
        held, loop = self._hold(inputs or {}), c_void_p()
        sources = self._pack_inputs(*map(_address, held))
        check(self._c.uopd_loop_create(self._model, sources, options, byref(loop)))
        iterator = self._rounds(loop)
        next(iterator)  # from here on, closing it destroys the loop
        return iterator

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes NAME.json, and the weights and present state to NAME.safetensors."""
        if self._settle:
            self._settle()
        check(self._c.uopd_model_save(self._model, os.fsencode(path)))

    def _hold(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self._settle:
            self._settle()
        if inputs.keys() != self.inputs.keys():
            for name in inputs:
                _index(self.inputs, "input", name)
            missing = next(port for port in self.inputs.values() if port.name not in inputs)
            raise UopdError(f'input "{missing.name}" ({missing}) is missing')
        held = []
        for name, port in self.inputs.items():
            value = inputs[name]
            if port.range is not None:
                ready = type(value) is int and value in port.range
                held.append(c_int64(value) if ready else port.convert(value))
                continue
            ready = type(value) is np.ndarray and value.dtype is port.dtype
            ready = ready and value.shape == port.shape and value.flags.c_contiguous
            held.append(value if ready else port.convert(value))
        return held

    def _loop_options(
        self,
        rounds: int | None,
        feed: Mapping[str, str],
        advance: Mapping[str, int],
        stop: Mapping[str, int | Iterable[int]],
    ) -> LoopOptions:
        if rounds is not None and rounds < 0:
            raise UopdError(f"a loop cannot have {rounds} rounds")
        if len(stop) > 1:
            raise UopdError(f"one output can stop a loop, but stop names {len(stop)}")
        feeds = [
            Feed(_index(self.inputs, "input", target), _index(self.outputs, "output", source))
            for target, source in feed.items()
        ]
        advances = [
            Advance(_index(self.inputs, "input", name), _int64(step, "a step"))
            for name, step in advance.items()
        ]
        stop_output, stops = 0, []
        for name, values in stop.items():
            stop_output = _index(self.outputs, "output", name)
            listed = values if isinstance(values, Iterable) else [values]
            stops = [_int64(value, "a stop value") for value in listed]
        arrays = array(Feed, feeds), array(Advance, advances), array(c_int64, stops)
        most = INT64_RANGE.stop if rounds is None else min(rounds, INT64_RANGE.stop)
        return LoopOptions(most, *arrays, len(feeds), len(advances), len(stops), stop_output)

    def _rounds(self, loop: c_void_p) -> Generator[Any, None, None]:
        sources = ctypes.POINTER(c_void_p)()
        try:
            yield None
            while True:
                check(self._c.uopd_loop_next(loop, byref(sources)))
                if not sources:
                    return
                results = {}
                for index, port in enumerate(self.outputs.values()):
                    result = results[port.name] = np.empty(port.shape, port.dtype)
                    ctypes.memmove(_address(result), sources[index], result.nbytes)
                yield results["out"] if self._returns_array else results
        finally:
            self._c.uopd_loop_destroy(loop)
            raise_interruption()


def load(path: str | os.PathLike[str], socket: str | os.PathLike[str] | None = None) -> Frozen:
    """Loads a saved model into a session of its own, on `socket` or on the default daemon."""
    session, model = Session(socket), c_void_p()
    check(library().uopd_model_load(session.handle, os.fsencode(path), byref(model)))
    frozen = Frozen(session, model)
    if frozen.warning:
        warnings.warn(f"{os.fspath(path)}: {frozen.warning}", stacklevel=2)
    return frozen

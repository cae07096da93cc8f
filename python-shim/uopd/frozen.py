"""Frozen models: NumPy arrays in and out of libuopd's models, with no tinygrad on the way."""

from __future__ import annotations

import ctypes
import operator
import os
import struct
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from ctypes import byref, c_int64, c_void_p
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
from uopd.ports import Port, address_of, numpy_dtype, shape_of

__all__ = ["Frozen", "Port", "State", "load", "numpy_dtype"]

INT64_RANGE = range(-(2**63), 2**63)
FITS_KEPT = 4096  # for so many sets of shapes, a model remembers the entry

_pointer = struct.Struct("P").pack


def _index(ports: Mapping[str, Port], role: str, name: str) -> int:
    if name not in ports:
        known = ", ".join(f'"{known}"' for known in ports) or "none"
        raise UopdError(f'there is no {role} "{name}"; the model has {known}')
    return list(ports).index(name)


def _int64(value: int, what: str) -> int:
    if (number := operator.index(value)) not in INT64_RANGE:
        raise UopdError(f"{what} of {number} does not fit in 64 bits")
    return number


class State(Mapping[str, NDArray[Any]]):
    """A model's weights and state by name. Reading gives a copy, and assigning writes."""

    def __init__(self, model: Frozen) -> None:
        if model._arrays is None:
            info = model._info
            ports = (Port(raw, "array") for raw in info.state[: info.state_count])
            model._arrays = {port.name: port for port in ports}
        self._model, self._ports = model, model._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._ports)

    def __len__(self) -> int:
        return len(self._ports)

    def __contains__(self, name: object) -> bool:
        return name in self._ports

    def __getitem__(self, name: str) -> NDArray[Any]:
        port = self._ports[name]
        values = np.empty(port.shape, port.dtype)
        self._move(library().uopd_model_read, name, values)
        return values

    def __setitem__(self, name: str, values: Any) -> None:
        self._move(library().uopd_model_write, name, self._ports[name].convert(values))

    def _move(self, function: Any, name: str, values: NDArray[Any]) -> None:
        check(function(self._model._settled(), name.encode(), address_of(values), values.nbytes))


class Frozen:
    """A model on the device. Call it with its inputs by keyword, from any thread.

    A model whose only output is "out" returns that array; any other returns a dict of arrays.
    Of several entries, a call runs the one whose shapes fit, and `model["name"]` is one of them.
    """

    def __init__(
        self, session: Session, model: c_void_p, settle: Callable[[], None] | None = None
    ) -> None:
        """For `freeze` and `load`. It takes over `model`, and calls `settle` before each use."""
        self.session, self._model, self._c = session, model, library()
        self._settle = settle
        self._destroy = weakref.finalize(self, self._c.uopd_model_destroy, model)
        self._destroy.atexit = False
        info = self._info = self._c.uopd_model_info(model).contents
        self.inputs = {port.name: port for port in map(Port, info.inputs[: info.input_count])}
        self.outputs = {port.name: port for port in map(Port, info.outputs[: info.output_count])}
        self.entries = tuple(name.decode() for name in info.entries[: info.entry_count])
        self.warning: str | None = info.warning and info.warning.decode(errors="replace")
        self.keeps_state = bool(info.keeps_state)
        self._arrays: dict[str, Port] | None = None  # those of the state, once they are asked for
        self._chooses = bool(info.pads or not info.entry)
        self._chosen: dict[object, Frozen] = {}
        self._returns_array = list(self.outputs) == ["out"]
        self._run = self._c.uopd_model_run

    def __repr__(self) -> str:
        if not self._info.entry:
            return f"<uopd.Frozen with entries {', '.join(self.entries)}>"
        return f"<uopd.Frozen {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> Any:
        raise TypeError("a frozen model lives on the device; save() it, and uopd.load() the file")

    def __getitem__(self, entry: str) -> Frozen:
        if entry not in self._chosen:
            handle = c_void_p()
            check(self._c.uopd_model_entry(self._model, entry.encode(), byref(handle)))
            self._chosen[entry] = Frozen(self.session, handle, self._settle)
        return self._chosen[entry]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __call__(self, /, **inputs: Any) -> Any:
        if self._chooses:
            return self._fitting(inputs)(**inputs)
        sources, targets, results = self._sources(inputs), b"", {}
        for name, port in self.outputs.items():
            result = results[name] = np.empty(port.shape, port.dtype)
            targets += _pointer(address_of(result))
        if status := self._run(self._model, sources, targets):
            check(status)
        return result if self._returns_array else results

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
        device runs ahead, so the model's state is then that at the end of a later round.
        """
        if self._chooses:
            entry = self._fitting(inputs or {})
            return entry.loop(rounds, inputs=inputs, feed=feed, advance=advance, stop=stop)
        options = self._loop_options(rounds, feed or {}, advance or {}, stop or {})
        held, loop = dict(inputs or {}), c_void_p()
        check(self._c.uopd_loop_create(self._model, self._sources(held), options, byref(loop)))
        iterator = self._rounds(loop)
        next(iterator)  # from here on, closing it destroys the loop
        return iterator

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes NAME.json, and the weights and present state to NAME.safetensors. Given the second
        name it writes that file alone, which is all that an attached model can."""
        check(self._c.uopd_model_save(self._settled(), os.fsencode(path)))

    @property
    def state(self) -> State:
        return State(self)

    def reset(self) -> None:
        """Makes the state what it was when the model was loaded or attached."""
        check(self._c.uopd_model_reset(self._model))

    def seed(self, seed: int) -> None:
        """Starts the model's random numbers anew, as `Tensor.manual_seed` would."""
        if not 0 <= operator.index(seed) < 2**32:
            raise UopdError(f"a seed runs from 0 to {2**32 - 1}, and {seed} is outside that")
        check(self._c.uopd_model_seed(self._settled(), seed))

    def fork(self) -> Frozen:
        """Attaches again, with a copy of the state so far and a random stream of its own. The copy
        has its own session, so that its calls can run together with this one's."""
        session, handle = Session(self.session.socket), c_void_p()
        check(self._c.uopd_model_fork(self._model, session.handle, byref(handle)))
        whole = Frozen(session, handle)
        return whole[self._info.entry.decode()] if self._info.entry and whole._chooses else whole

    def _settled(self) -> c_void_p:
        if self._settle:
            self._settle()
        return self._model

    def _fitting(self, inputs: Mapping[str, Any]) -> Frozen:
        key = tuple((name, shape_of(value)) for name, value in inputs.items())
        if (chosen := self._chosen.get(key)) is None:
            ports = [RawPort(name.encode(), rank=len(shape)) for name, shape in key]
            for port, (_, shape) in zip(ports, key, strict=True):
                port.shape = type(port.shape)(*shape[: len(port.shape)])
            handle, given = c_void_p(), array(RawPort, ports)
            check(self._c.uopd_model_fit(self._model, given, len(ports), byref(handle)))
            if len(self._chosen) >= FITS_KEPT:
                self._chosen.clear()
            chosen = self._chosen[key] = Frozen(self.session, handle, self._settle)
            chosen._chooses = False
        return chosen

    def _sources(self, inputs: dict[str, Any]) -> bytes:
        """An array of pointers to the inputs. Those that need it are converted, in `inputs`."""
        if self._settle:
            self._settle()
        if inputs.keys() != self.inputs.keys():
            for name in inputs:
                _index(self.inputs, "input", name)
            missing = next(port for port in self.inputs.values() if port.name not in inputs)
            raise UopdError(f'input "{missing.name}" ({missing}) is missing')
        sources = b""
        for name, port in self.inputs.items():
            value = inputs[name]
            if port.range is not None:
                ready = type(value) is int and value in port.range
                value = inputs[name] = c_int64(value) if ready else port.convert(value)
            elif not (
                type(value) is np.ndarray
                and value.dtype is port.dtype
                and value.shape == port.shape
                and value.flags.c_contiguous
            ):
                value = inputs[name] = port.convert(value)
            sources += _pointer(address_of(value))
        return sources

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
                    ctypes.memmove(address_of(result), sources[index], result.nbytes)
                yield results["out"] if self._returns_array else results
        finally:
            self._c.uopd_loop_destroy(loop)
            raise_interruption()


def load(path: str | os.PathLike[str], socket: str | os.PathLike[str] | None = None) -> Frozen:
    """Loads a saved model into a session of its own, on `socket` or on the default daemon."""
    session, model = Session(socket), c_void_p()
    check(library().uopd_model_load(session.handle, os.fsencode(path), byref(model)))
    frozen = Frozen(session, model)
    warn_about(os.fspath(path), frozen.warning)
    return frozen


def warn_about(subject: str, text: str | None) -> None:
    """Gives a warning for each line, to the caller of the function that calls this."""
    for line in (text or "").splitlines():
        warnings.warn(f"{subject}: {line}", stacklevel=3)

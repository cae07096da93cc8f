"""Writes the batch file of some captured steps. docs/batch-files.md has the format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.tensor import Tensor

from uopd.backend.callers.launches import Recording
from uopd.backend.callers.pool import Capacity
from uopd.backend.connection import connection_of
from uopd.backend.ir.values import DTYPES
from uopd.backend.tinygrad.capture import Call, Extent, Input
from uopd.backend.tinygrad.following import Source
from uopd.backend.tinygrad.tensors import Layout
from uopd.checks import Check
from uopd.library import UopdError

Json = dict[str, Any]
FILE_VERSION = 3
MADE_FOR = "name", "architecture", "wave_size", "workgroups"
RANDOM_NAMES = "random.key", "random.count"


@dataclass(frozen=True)
class Array:
    """Some bytes, seen as an array."""

    extent: Extent
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None for row-major order
    is_constant: bool = False  # the programs have its values built in
    is_external: bool = False  # its bytes are a file's, which saves leave out

    @classmethod
    def of(cls, tensor: Tensor) -> Array:
        buffer = cast(Buffer, tensor.uop.buffer)
        extent = Extent(buffer.base, buffer.offset, buffer.nbytes, buffer.device)
        return cls(extent, tensor.dtype, tuple(map(int, tensor.shape)))

    @classmethod
    def strided(cls, tensor: Tensor, buffer: Buffer, layout: Layout) -> Array:
        shape, size = tuple(map(int, tensor.shape)), tensor.dtype.itemsize
        reaches = [(n - 1) * stride for n, stride in zip(shape, layout.strides, strict=True)]
        first = layout.offset + sum(reach for reach in reaches if reach < 0)
        span = (1 + sum(map(abs, reaches))) * size
        extent = Extent(buffer.base, buffer.offset + first * size, span, buffer.device)
        return cls(extent, tensor.dtype, shape, layout.strides)


@dataclass(frozen=True)
class Integer:
    variable: str
    least: int
    most: int


@dataclass(frozen=True)
class Step:
    """A captured function, which is to be one entry. It keeps no memory for inputs or scratch."""

    device: str
    inputs: Mapping[str, tuple[DType, tuple[int, ...]] | Integer]  # the nth array is Input(n)
    calls: Sequence[Call]
    outputs: Mapping[str, Array]
    stored: frozenset[Buffer]  # those with contents from before it was recorded
    scratch: frozenset[Buffer]
    recording: Recording
    checks: Sequence[Check] = ()
    capacity: Capacity | None = None  # if its callers are to run together
    input_axes: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    output_axes: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    read: Sequence[Source] = ()
    random_stream: tuple[Buffer | None, Buffer | None] = (None, None)  # its key and its count
    coupled_axes: Sequence[str] = ()  # those along which a row's results depend on other rows
    allows_tf32: int = 0  # as it was captured

    def owners(self) -> Iterator[Buffer | Input]:
        yield from (extent.owner for call in self.calls for extent in call.extents)
        yield from (check.extent.owner for check in self.checks)
        yield from (output.extent.owner for output in self.outputs.values())

    def unread_inputs(self) -> set[str]:
        used = {*self.owners(), *(scalar for call in self.calls for scalar in call.scalars)}
        return {
            name
            for name, port in self.inputs.items()
            if (port.variable if isinstance(port, Integer) else Input(self.arrays.index(name)))
            not in used
        }

    @property
    def arrays(self) -> list[str]:
        return [name for name, port in self.inputs.items() if not isinstance(port, Integer)]

    @property
    def integers(self) -> dict[str, Integer]:
        return {name: port for name, port in self.inputs.items() if isinstance(port, Integer)}


def _typed(name: str, dtype: DType, shape: Sequence[int]) -> Json:
    return {"name": name, "dtype": DTYPES[dtype], "shape": list(shape)}


class Document:
    """`buffers` lists tinygrad's, in the order of the file's. A section of another document, which
    is its `outer` one, lists only those that the other does not. Those that are `declared` keep the
    listing that an earlier file gave them."""

    def __init__(
        self,
        steps: Mapping[str, Step],
        names: Mapping[str, Array],
        pad: bool,
        outer: Document | None = None,
        declared: Mapping[Buffer, Json] | None = None,
    ) -> None:
        self.steps, self.pad, self.outer = steps, pad, outer
        self.device = next(iter(steps.values())).device
        self.stored = {buffer for step in steps.values() for buffer in step.stored}
        self.state = self.stored & {b for step in steps.values() for b in step.recording.written}
        self.named = {array.extent.owner for array in names.values()}
        self.scratch = {buffer for step in steps.values() for buffer in step.scratch}
        self.buffers: dict[Buffer, Json] = dict(declared or {})
        self.programs: dict[str, str] = {}  # text: name
        self.taken = {*names, *(name for step in steps.values() for name in step.inputs)}
        self.taken |= {each["name"] for each in self.buffers.values()}
        if outer:
            self.taken |= {*outer.taken, *(each["name"] for each in outer.buffers.values())}
        else:
            self.name_random_streams()
        self.aliases = self.give_names(names)
        self.entries = [{"name": name, **self.entry(step)} for name, step in steps.items()]

    def give_names(self, names: Mapping[str, Array]) -> list[Json]:
        """A buffer takes the first name that covers all of it, and others are aliases. An input's
        name cannot be a buffer's."""
        inputs = {name for step in self.steps.values() for name in step.arrays}
        others = {}
        for name, array in names.items():
            buffer = cast(Buffer, array.extent.owner)
            self.stored.add(buffer)
            is_whole = array.extent.size == buffer.nbytes and array.strides is None
            if buffer in self.buffers or not is_whole or name in inputs:
                others[name] = array
            else:
                kind = "external" if array.is_external else "stored"
                self.buffers[buffer] = _typed(name, array.dtype, array.shape) | {"kind": kind}
                if array.is_constant:
                    self.buffers[buffer]["constant"] = True
        return [self.alias(name, array) for name, array in others.items()]

    def name_random_streams(self) -> None:
        """Steps that were frozen on either side of a `manual_seed` each have their own."""
        streams = {step.random_stream: None for step in self.steps.values()}
        drawn = [stream for stream in streams if self.stored.issuperset(stream)]
        for number, stream in enumerate(drawn):
            for stem, buffer in zip(RANDOM_NAMES, stream, strict=True):
                name = f"{stem}.{number}" if number else stem
                if buffer is not None and name not in self.taken:
                    self.buffers[buffer] = _typed(name, buffer.dtype, [2]) | {"kind": "stored"}

    def alias(self, name: str, array: Array) -> Json:
        alias = _typed(name, array.dtype, array.shape) | {"view": self.view(array.extent)}
        return alias if array.strides is None else alias | {"strides": list(array.strides)}

    def name(self, buffer: Buffer) -> str:
        """State that has no name counts as zeros, so that a save can leave it out while it is."""
        if self.outer and (buffer in self.outer.buffers or buffer in self.stored):
            return self.outer.name(buffer)
        if buffer not in self.buffers:
            is_zeros = buffer in self.state and buffer not in self.named
            kind = "stored" if buffer in self.stored and not is_zeros else "zeros"
            kind = "scratch" if buffer in self.scratch else kind
            stem = "together" if self.outer else "state" if is_zeros else kind
            name = f"{stem}.{len(self.buffers)}"
            while name in self.taken:
                name += "_"
            self.buffers[buffer] = _typed(name, buffer.dtype, [buffer.size]) | {"kind": kind}
            if is_zeros:
                self.buffers[buffer]["state"] = True
        return str(self.buffers[buffer]["name"])

    def view(self, extent: Extent, step: Step | None = None) -> str | list[Any]:
        if isinstance(extent.owner, Input):
            assert step is not None
            return [step.arrays[extent.owner.slot], extent.offset, extent.size]
        name = self.name(extent.owner)
        return name if extent.size == extent.owner.nbytes else [name, extent.offset, extent.size]

    def entry(self, step: Step) -> Json:
        inputs: list[Json] = [
            {"name": name, "least": port.least, "most": port.most}
            if isinstance(port, Integer)
            else _typed(name, *port)
            for name, port in step.inputs.items()
        ]
        checks = [check.call() for check in step.checks]
        calls = [self.call(call, step) for call in (*step.calls, *checks)]
        outputs: list[Json] = [
            _typed(name, array.dtype, array.shape) | {"view": self.view(array.extent, step)}
            for name, array in step.outputs.items()
        ]
        for ports, axes in (inputs, step.input_axes), (outputs, step.output_axes):
            for port in ports:
                if any(axes.get(port["name"], ())):
                    port["axes"] = list(axes[port["name"]])
        coupled = {"coupled": list(step.coupled_axes)} if step.coupled_axes else {}
        return {"inputs": inputs, "outputs": outputs, **coupled, "calls": calls}

    def call(self, call: Call, step: Step) -> Json:
        views = [self.view(extent, step) for extent in call.extents]
        if call.program is None:
            return {"copy": views[1], "to": views[0]}
        entry: Json = {"program": self.program(call.program), "views": views}
        if call.scalars:
            entry["scalars"] = [_scalar(scalar, step) for scalar in call.scalars]
        return entry

    def program(self, text: str) -> str:
        if text not in self.programs:
            named = re.match(r"program (\w+)", text, re.ASCII)
            self.programs[text] = f"p{len(self.programs)}_{named[1] if named else ''}"
        return self.programs[text]

    def texts(self) -> Json:
        return {
            name: [line for line in text.splitlines() if not line.startswith("program ")]
            for text, name in self.programs.items()
        }

    def as_json(self) -> Json:
        device = connection_of(self.device).session.device
        return {
            "uopd_batch": FILE_VERSION,
            "made_for": {key: vars(device)[key] for key in MADE_FOR},
            "buffers": list(self.buffers.values()),
            "entries": self.entries,
            "aliases": self.aliases,
            "pad": self.pad,
            "programs": self.texts(),
        }


def _scalar(scalar: int | str, step: Step) -> int | str:
    if isinstance(scalar, int):
        return scalar
    for name, port in step.integers.items():
        if port.variable == scalar:
            return name
    raise UopdError(
        f'the function uses the Variable "{scalar}", which is not among its inputs; '
        "pass it to freeze, bound, as an example"
    )

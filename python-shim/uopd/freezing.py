"""Turns a tinygrad function into a batch file's text, and that into a model on its live buffers."""

from __future__ import annotations

import json
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any, cast

from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.engine import jit
from tinygrad.helpers import to_tuple
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import UOp, buffers

from uopd.backend.ir.values import DTYPES
from uopd.backend.runtime.capture import Call, Description, Extent, Input, describe
from uopd.backend.runtime.connection import connection_of
from uopd.frozen import Frozen
from uopd.library import Session, UopdError, View, array, check, library
from uopd.tracing import awaits_assignment, buffers_under, home_of, live_tensors, quoted, trace


def freeze(function: Callable[..., Any], /, **examples: Any) -> Frozen:
    """Captures `function` as a model that runs without tinygrad.

    It takes its inputs by keyword. An example is a Tensor or an array, or for an integer input a
    bound variable: `Variable("n", 1, 512).bind(4)`. It returns a Tensor, a dict of them, or None.

    Freezing runs the function once, on the examples, so that whatever it creates lazily exists:
    state that it assigns to advances by that one step. The model then shares the weights and state
    of tinygrad's own Tensors, and each side sees what the other writes.
    """
    traced = trace(function, examples)
    inputs = [value.uop.base for value in traced.arguments.values() if isinstance(value, Tensor)]
    device = _only_device(traced.linear, traced.results)
    # The memory planner must leave alone the buffers that a Tensor can still see.
    held = set(buffers) | buffers_under(tensor.uop for tensor in live_tensors())
    description = describe(jit.jit_lower(traced.linear, held, inputs), inputs)
    document = _Document(device, description, traced.existing, traced.arguments, traced.results)
    if unread := document.unread_inputs():
        warnings.warn(f"no call reads {quoted(unread)}, so it changes nothing", stacklevel=2)
    return document.create()


class _Assignments:
    """Runs the assignments to a model's Tensors that tinygrad has put off, as using them would."""

    def __init__(self, borrowed: Iterable[Buffer]) -> None:
        self.borrowed = set(borrowed)
        homes = ((tensor, home_of(tensor.uop)) for tensor in live_tensors())
        self.tensors = [
            t for t, home in homes if home is not None and buffers.get(home) in self.borrowed
        ]
        self.uops = [tensor.uop for tensor in self.tensors]

    def __call__(self) -> None:
        if all(map(operator.is_, map(_uop_of, self.tensors), self.uops)):
            return
        if pending := [tensor for tensor in self.tensors if awaits_assignment(tensor.uop)]:
            Tensor.realize(*pending)
        self.uops = [tensor.uop for tensor in self.tensors]


_uop_of = operator.attrgetter("uop")


def _session_of(device: str) -> Session | None:
    is_ours = device.partition(":")[0] == "UOPD"
    return connection_of(device).session if is_ours else None


def _only_device(linear: UOp, results: Mapping[str, Tensor]) -> str:
    """A device of the one daemon that holds all that is written. Copies may read from the host."""
    targets = [call.src[1].device for call in linear.src] + [t.device for t in results.values()]
    devices = sorted({name for target in targets for name in to_tuple(target or ())})
    if not devices:
        raise UopdError("the function computes nothing: return a Tensor, or realize one")
    sessions = set(map(_session_of, devices))
    if len(sessions) > 1 or None in sessions:
        raise UopdError(
            f"the function runs on {', '.join(devices)}, but freezing needs it all on one uopd "
            "daemon; set DEV=UOPD before the model's Tensors are made"
        )
    return str(devices[0])


def _array(name: str, dtype: DType, shape: Sequence[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": DTYPES[dtype], "shape": list(shape)}


def _buffer_of(tensor: Tensor) -> Buffer:
    return cast(Buffer, tensor.uop.buffer)


def _extent_of(tensor: Tensor) -> Extent:
    buffer = _buffer_of(tensor)
    return Extent(buffer.base, buffer.offset, buffer.nbytes, buffer.device)


class _Document:
    """A batch file in the making. docs/batch-files.md has the format."""

    def __init__(
        self,
        device: str,
        description: Description,
        existing: set[Buffer],
        arguments: Mapping[str, Tensor | UOp],
        results: Mapping[str, Tensor],
    ) -> None:
        self.device, self.session = device, cast(Session, _session_of(device))
        self.scratch, self.existing = description.scratch, existing
        self.buffers: dict[Buffer, dict[str, Any]] = {}
        self.programs: dict[str, str] = {}  # text: name
        self.integers: dict[str, str] = {}  # variable: input
        self.slots: list[tuple[str, Buffer]] = []  # the inputs that are arrays
        self.inputs = [self.input(name, value) for name, value in arguments.items()]
        self.calls = [self.call(call) for call in description.calls]
        self.outputs = [
            _array(name, tensor.dtype, tensor.shape) | {"view": self.view(_extent_of(tensor))}
            for name, tensor in results.items()
        ]

    def input(self, name: str, value: Tensor | UOp) -> dict[str, Any]:
        if isinstance(value, UOp):
            variable = value.unbind()[0]
            if self.integers.setdefault(variable.expr, name) != name:
                raise UopdError(f'two inputs are the Variable "{variable.expr}"; rename one')
            return {"name": name, "least": int(variable.vmin), "most": int(variable.vmax)}
        self.slots.append((name, _buffer_of(value).base))
        return _array(name, value.dtype, value.shape)

    def view(self, extent: Extent) -> str | list[Any]:
        owner = extent.owner
        if isinstance(owner, Input):
            name, owner = self.slots[owner.slot]
        elif _session_of(owner.device) is not self.session:
            return self.view(self.upload(extent))
        else:
            name = next((n for n, given in self.slots if given is owner), None) or self.name(owner)
        return name if extent.size == owner.nbytes else [name, extent.offset, extent.size]

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.buffers:
            kind = "stored" if buffer in self.existing else "zeros"
            kind = "scratch" if buffer in self.scratch else kind
            entry = _array(f"{kind}.{len(self.buffers)}", buffer.dtype, [buffer.size])
            self.buffers[buffer.ensure_allocated()] = entry | {"kind": kind}
        return str(self.buffers[buffer]["name"])

    def upload(self, extent: Extent) -> Extent:
        """Makes a weight of host data that the function copies in, such as Tensor([1, 2])."""
        source = extent.owner
        assert isinstance(source, Buffer)
        part = source.view(extent.size // source.dtype.itemsize, source.dtype, extent.offset)
        copy = Buffer(self.device, part.size, part.dtype).allocate()
        self.existing.add(copy.copy_from(part.ensure_allocated()))
        return Extent(copy, 0, extent.size, self.device)

    def call(self, call: Call) -> dict[str, Any]:
        views = [self.view(extent) for extent in call.extents]
        if call.program is None:
            return {"copy": views[1], "to": views[0]}
        entry: dict[str, Any] = {"program": self.program(call.program), "views": views}
        if call.scalars:
            entry["scalars"] = [self.scalar(scalar) for scalar in call.scalars]
        return entry

    def scalar(self, scalar: int | str) -> int | str:
        if isinstance(scalar, str) and scalar not in self.integers:
            raise UopdError(
                f'the function uses the Variable "{scalar}", which is not among its inputs; '
                "pass it to freeze, bound, as an example"
            )
        return self.integers[scalar] if isinstance(scalar, str) else scalar

    def program(self, text: str) -> str:
        if text not in self.programs:
            named = re.match(r"program (\w+)", text, re.ASCII)
            self.programs[text] = f"p{len(self.programs)}_{named[1] if named else ''}"
        return self.programs[text]

    def unread_inputs(self) -> set[str]:
        named = [output["view"] for output in self.outputs]
        for call in self.calls:
            named += [*call.get("views", ()), *call.get("scalars", ()), call.get("copy")]
        read = {each[0] if isinstance(each, list) else each for each in named}
        return {port["name"] for port in self.inputs} - read

    def create(self) -> Frozen:
        device = self.session.device
        document = {
            "uopd_batch": 1,
            "made_for": {key: vars(device)[key] for key in ("name", "architecture", "wave_size")},
            "inputs": self.inputs,
            "outputs": self.outputs,
            "buffers": list(self.buffers.values()),
            "calls": self.calls,
            "programs": {
                name: [line for line in text.splitlines() if not line.startswith("program ")]
                for text, name in self.programs.items()
            },
        }
        views = [buffer._buf for buffer in self.buffers]
        for view in views:
            connection_of(self.device).require(view.session)
        text, model = json.dumps(document).encode(), c_void_p()
        create = library().uopd_model_create
        check(create(self.session.handle, text, array(View, views), len(views), byref(model)))
        return Frozen(self.session, model, _Assignments(self.buffers))

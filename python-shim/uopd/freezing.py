"""Turns a tinygrad function into a batch file's text, and that into a model on its live buffers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any, cast

from tinygrad.device import Buffer, Device
from tinygrad.dtype import DType
from tinygrad.engine import jit
from tinygrad.engine.realize import capturing
from tinygrad.helpers import all_int, to_tuple
from tinygrad.tensor import Tensor, all_tensors
from tinygrad.uop.ops import Ops, UOp, buffers

from uopd.backend.runtime.capture import Call, Description, Input, Place, describe
from uopd.backend.text import DTYPES
from uopd.frozen import Frozen
from uopd.library import Session, UopdError, View, array, check, library


def freeze(function: Callable[..., Any], /, **examples: Any) -> Frozen:
    """Captures `function` as a model that runs without tinygrad.

    It takes its inputs by keyword. An example is a Tensor or an array, or for an integer input a
    bound variable: `Variable("n", 1, 512).bind(4)`. It returns a Tensor, a dict of them, or None.

    Freezing runs the function once, on the examples, so that whatever it creates lazily exists:
    state that it assigns to advances by that one step. The model then shares the weights and state
    of tinygrad's own Tensors, and each side sees what the other writes.
    """
    if isinstance(function, jit._TinyJit):
        function = function.fxn or function
    _results(function, _arguments(examples))
    arguments = _arguments(examples)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    inputs = [tensor.uop.base for tensor in tensors.values()]
    linear, results = _capture(function, arguments)
    device = _only_device(linear, results)
    # A capture runs nothing, so a buffer that exists by now has contents from before it.
    existing = {
        b.base for b in list(buffers.values()) if isinstance(b, Buffer) and b.is_allocated()
    }
    description = describe(jit.jit_lower(linear, _reachable_buffers(), inputs), inputs)
    return _Document(device, description, existing, arguments, results).create()


def _arguments(examples: Mapping[str, Any]) -> dict[str, Tensor | UOp]:
    """Copies, so that each input has a buffer to itself and the examples are left alone."""
    arguments: dict[str, Tensor | UOp] = {}
    for name, example in examples.items():
        if isinstance(example, UOp) and example.is_bound_var:
            arguments[name] = example
            continue
        if isinstance(example, int | UOp):
            raise UopdError(
                f'input "{name}": an integer needs its range, as in Variable("{name}", 0, 99)'
                ".bind(5); for a constant, use functools.partial"
            )
        tensor = example if isinstance(example, Tensor) else Tensor(example)
        _check_tensor(f'input "{name}"', tensor)
        arguments[name] = tensor.clone().realize()
    return arguments


def _check_tensor(what: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise UopdError(f"{what}: expected a Tensor, found {type(tensor).__name__}")
    if not all_int(tensor.shape):
        raise UopdError(f"{what} has a symbolic shape; pad it to its greatest size")
    if not tensor.numel():
        raise UopdError(f"{what} has no elements; leave it out")
    if isinstance(tensor.device, tuple):
        raise UopdError(f"{what} is sharded, but a frozen model lives on one device")


def _results(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    returned = function(**arguments)
    if returned is None:
        return {}
    if not isinstance(returned, Tensor | Mapping):
        raise UopdError(
            f"the function returned a {type(returned).__name__}; "
            "expected a Tensor, a dict of Tensors by name, or None"
        )
    results = {}
    for name, tensor in ({"out": returned} if isinstance(returned, Tensor) else returned).items():
        _check_tensor(f'output "{name}"', tensor)
        results[name] = tensor.clone() if tensor.uop.is_virtual else tensor.contiguous()
    if results:
        Tensor.realize(*results.values())
    return results


class _Recorder:
    """What tinygrad gives schedules to, in place of running them."""

    def __init__(self) -> None:
        self.calls: list[UOp] = []

    def add_linear(self, linear: UOp, variables: dict[str, int]) -> None:
        self.calls += linear.src


def _capture(
    function: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[UOp, dict[str, Tensor]]:
    """As TinyJit's second call, but without the run that follows it."""
    if capturing:
        raise UopdError("freeze cannot be called inside a TinyJit")
    capturing.append(recorder := _Recorder())
    try:
        results = _results(function, arguments)
    except jit.JitError as error:
        raise UopdError(
            "the function reads a Tensor's value on the host, as item() and numpy() do, "
            f"which a frozen model cannot: {error}"
        ) from error
    finally:
        capturing.clear()
    return UOp(Ops.LINEAR, src=tuple(recorder.calls)), results


def _reachable_buffers() -> set[UOp]:
    """Those that a Tensor can still see, which the memory planner must leave where they are."""
    tensors = [tensor for reference in list(all_tensors) if (tensor := reference()) is not None]
    everything = UOp.sink(*(tensor.uop for tensor in tensors)).toposort()
    return set(buffers) | {uop for uop in everything if uop.op is Ops.BUFFER}


def _session_of(device: str) -> Session | None:
    is_ours = device.partition(":")[0] == "UOPD"
    return vars(Device[device])["session"] if is_ours else None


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


def _place_of(tensor: Tensor) -> Place:
    buffer = _buffer_of(tensor)
    return Place(buffer.base, buffer.offset, buffer.nbytes, buffer.device)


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
            _array(name, tensor.dtype, tensor.shape) | {"view": self.view(_place_of(tensor))}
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

    def view(self, place: Place) -> str | list[Any]:
        owner = place.owner
        if isinstance(owner, Input):
            name, owner = self.slots[owner.slot]
        elif _session_of(owner.device) is not self.session:
            return self.view(self.upload(place))
        else:
            name = next((n for n, given in self.slots if given is owner), None) or self.name(owner)
        return name if place.size == owner.nbytes else [name, place.offset, place.size]

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.buffers:
            kind = "stored" if buffer in self.existing else "zeros"
            kind = "scratch" if buffer in self.scratch else kind
            entry = _array(f"{kind}.{len(self.buffers)}", buffer.dtype, [buffer.size])
            self.buffers[buffer.ensure_allocated()] = entry | {"kind": kind}
        return str(self.buffers[buffer]["name"])

    def upload(self, place: Place) -> Place:
        """Makes a weight of host data that the function copies in, such as Tensor([1, 2])."""
        source = place.owner
        assert isinstance(source, Buffer)
        part = source.view(place.size // source.dtype.itemsize, source.dtype, place.offset)
        copy = Buffer(self.device, part.size, part.dtype).allocate()
        self.existing.add(copy.copy_from(part.ensure_allocated()))
        return Place(copy, 0, place.size, self.device)

    def call(self, call: Call) -> dict[str, Any]:
        views = [self.view(place) for place in call.places]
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
        text, model = json.dumps(document).encode(), c_void_p()
        create = library().uopd_model_create
        check(create(self.session.handle, text, array(View, views), len(views), byref(model)))
        return Frozen(self.session, model, list(self.buffers))

"""Turns tinygrad functions into steps, and steps into a model on tinygrad's live buffers."""

from __future__ import annotations

import json
import operator
import warnings
from collections.abc import Callable, Mapping
from ctypes import byref, c_void_p
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.engine import jit
from tinygrad.helpers import ALLOW_TF32, all_int, to_tuple
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops, UOp, buffers

from uopd.backend.callers.launches import Launch, Recording
from uopd.backend.callers.pool import Capacity
from uopd.backend.connection import connection_of
from uopd.backend.tinygrad.capture import Extent, Input, describe
from uopd.backend.tinygrad.following import Follower, Source
from uopd.backend.tinygrad.literals import uploaded_once
from uopd.backend.tinygrad.private import memory_of
from uopd.backend.tinygrad.randomness import stream_buffers
from uopd.backend.tinygrad.tensors import buffers_under, home_of, layout_of, live_tensors
from uopd.backend.tinygrad.tracing import quoted, trace
from uopd.document import Array, Document, Integer, Step
from uopd.frozen import Frozen
from uopd.library import Session, UopdError, View, array, check, library
from uopd.together import MOST_ROWS, with_together
from uopd.unscheduled import unscheduled_of

EXTERNAL_NAME = "external.file"


def freeze(function: Callable[..., Any], /, **examples: Any) -> Live:
    """Captures `function` as a model that runs without tinygrad.

    It takes its inputs by keyword. An example is a Tensor or an array, or for an integer input a
    bound variable: `Variable("n", 1, 512).bind(4)`. It returns a Tensor, a dict of them, or None.

    Freezing runs the function once, on the examples, so that whatever it creates lazily exists,
    and then puts its state back as it was. The model shares the weights and state of tinygrad's own
    Tensors, and each side sees what the other writes.
    """
    step = capture(function, examples)
    if unread := step.unread_inputs():
        warnings.warn(f"no call reads {quoted(unread)}, so it changes nothing", stacklevel=2)
    return Live({"main": step})


def bundle(**steps: Frozen) -> Live:
    """One model that has each frozen step as an entry, with their weights and state in common."""
    captured = {}
    names: dict[str, Named] = {}
    for entry, step in steps.items():
        if not isinstance(step, Live) or len(step.steps) != 1:
            raise UopdError(f'entry "{entry}": expected a step that uopd.freeze returned')
        (captured[entry],) = step.steps.values()
        names |= step.names
    if len({step.session for step in steps.values()}) != 1:
        raise UopdError("a bundle takes one or more steps, all frozen on one daemon")
    return Live(captured, names)


class Named(NamedTuple):
    """What a name stands for, and the Tensor that it was given with."""

    array: Array
    source: Source

    @staticmethod
    def of(tensor: Tensor, is_external: bool = False) -> Named:
        """For a Tensor that is realized, and lies in row-major order."""
        return Named(replace(Array.of(tensor), is_external=is_external), Source(tensor, tensor.uop))


class Live(Frozen):
    """A model whose weights and state are those of tinygrad's Tensors."""

    def __init__(
        self, steps: Mapping[str, Step], names: Mapping[str, Named] | None = None, pad: bool = False
    ) -> None:
        self.steps, self.names, self.pad = steps, dict(names or {}), pad
        self._create(steps, self.names)

    def name(self, tensors: Mapping[str, Tensor]) -> Self:
        """Gives weights and state their names and shapes, here and in saved files. It takes what
        `nn.state.get_state_dict` returns. Tensors that no step uses are kept too. Those that a step
        computes anew each time, as it does quantised weights, are left out with a warning."""
        self._settled()
        names, left_out = dict(self.names), []
        used = {owner for step in self.steps.values() for owner in step.owners()}
        read = {id(source.tensor) for step in self.steps.values() for source in step.read}
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise UopdError(f'"{name}": expected a Tensor, found {type(tensor).__name__}')
            if (found := self._find(tensor, used, id(tensor) in read)) is not None:
                names[name] = found
            elif 0 not in tensor.shape:
                left_out.append(name)
        if left_out:
            warnings.warn(
                f"the model does not keep {quoted(left_out)}, which its steps compute or which lie "
                "on several devices; to name one, give it memory with clone() before freezing",
                stacklevel=2,
            )
        return self._remade(self.steps, names)

    def external(self, data: Tensor) -> Self:
        """Leaves out of saves a Tensor that holds all the bytes of a file, and that no step writes.
        Whoever makes the model resident names that file."""
        self._settled()
        home = home_of(data.realize().uop)
        if home is None or home.nbytes() != data.nbytes() or not data.uop.has_buffer_identity():
            raise UopdError("what is external must be a Tensor that fills its own memory")
        named = Named.of(data, is_external=True)
        return self._remade(self.steps, {**self.names, EXTERNAL_NAME: named})

    def together(
        self, rows: int, *, clients: int | None = None, positions: int | None = None
    ) -> Self:
        """Lets the daemon do up to `rows` callers' steps in one run, once the model is saved and
        made resident. The model's pool then has room for the state of so many `clients`, and in
        state that grows, for so many `positions` among them all."""
        capacity = Capacity(rows, clients, positions)
        if not 2 <= operator.index(rows) <= MOST_ROWS:
            raise UopdError(f"2 to {MOST_ROWS} callers can run together, and not {rows}")
        if any(each is not None and operator.index(each) < 1 for each in capacity):
            raise UopdError("a pool needs room for at least 1 client and 1 position")
        self._settled()
        steps = {name: replace(step, capacity=capacity) for name, step in self.steps.items()}
        return self._remade(steps, self.names)

    def _remade(self, steps: Mapping[str, Step], names: dict[str, Named]) -> Self:
        destroy_old = self._destroy
        self._create(steps, names)
        self.steps, self.names = steps, names
        destroy_old()
        return self

    def _create(self, steps: Mapping[str, Step], names: Mapping[str, Named]) -> None:
        document = Document(steps, {name: each.array for name, each in names.items()}, self.pad)
        members = with_together(document) | {"unscheduled": unscheduled_of(document)}
        connection = connection_of(document.device)
        lent = [buffer for buffer in document.buffers if buffer not in document.scratch]
        for buffer in lent:
            connection.require(memory_of(buffer.ensure_allocated()).session)
        views = [View() if b in document.scratch else memory_of(b) for b in document.buffers]
        text, model = json.dumps(members).encode(), c_void_p()
        create, session = library().uopd_model_create, connection.session
        check(create(session.handle, text, array(View, views), len(views), byref(model)))
        read = [source for step in steps.values() for source in step.read]
        named = {name: each.source for name, each in names.items()}
        super().__init__(session, model, Follower(lent, read, named))

    def _find(self, tensor: Tensor, used: set[Buffer | Input], is_read: bool) -> Named | None:
        if not all_int(tensor.shape) or not tensor.numel() or isinstance(tensor.device, tuple):
            return None
        home = home_of(tensor.uop)
        if home is not None and _session_of(cast(str, home.device)) is self.session:
            uop = tensor.realize().uop
            if uop.has_buffer_identity() or uop.contiguous_view_offset() is not None:
                return Named.of(tensor)
            if (layout := layout_of(uop)) is not None:
                strided = Array.strided(tensor, cast(Buffer, home.buffer), layout)
                return Named(strided, Source(tensor, uop))
        sources = (cast(Buffer, uop.buffer).base for uop in buffers_under([tensor.uop]))
        if not used.isdisjoint(sources):
            return None
        copy = tensor.clone(next(iter(self.steps.values())).device).realize()
        return Named(replace(Array.of(copy), is_constant=is_read), Source(tensor, copy.uop))


# ---- From a function to a step ----


def capture(function: Callable[..., Any], examples: Mapping[str, Any]) -> Step:
    traced = trace(function, examples)
    inputs = [value.uop.base for value in traced.arguments.values() if isinstance(value, Tensor)]
    device = _only_device(traced.linear, traced.results)
    # The memory planner must leave alone the buffers that a Tensor can still see.
    held = set(buffers) | buffers_under(tensor.uop for tensor in live_tensors())
    linear, literals = uploaded_once(traced.linear, held, inputs)
    existing = traced.existing | {cast(Buffer, each.buffer) for each in literals}
    description = describe(jit.jit_lower(linear, held | literals, inputs), inputs)
    slots = {cast(Buffer, uop.buffer).base: Input(slot) for slot, uop in enumerate(inputs)}
    stored, uploads = set(), dict[Extent, Extent]()

    def placed(extent: Extent) -> Extent:
        owner = extent.owner
        if isinstance(owner, Input) or owner in slots:
            return extent._replace(owner=slots.get(cast(Buffer, owner), owner))
        if _session_of(owner.device) is not _session_of(device):
            if extent not in uploads:
                uploads[extent] = _upload(extent, device)
            extent = uploads[extent]
        elif owner not in existing:
            return extent
        stored.add(cast(Buffer, extent.owner))
        return extent

    calls = [replace(call, extents=tuple(map(placed, call.extents))) for call in description.calls]
    outputs = {name: Array.of(tensor) for name, tensor in traced.results.items()}
    outputs = {name: replace(each, extent=placed(each.extent)) for name, each in outputs.items()}
    for arena in description.scratch:
        arena.deallocate()  # each run is lent its scratch
    ports = _ports(traced.arguments)
    read = [_source_of(tensor, stored) for tensor in traced.read]
    recording = _recording(linear, inputs, uploads, device)
    step = Step(device, ports, calls, outputs, frozenset(stored), description.scratch, recording)
    stream = stream_buffers(device)
    return replace(step, read=read, random_stream=stream, allows_tf32=ALLOW_TF32.value)


def _recording(
    linear: UOp, inputs: list[UOp], uploads: Mapping[Extent, Extent], device: str
) -> Recording:
    """It lets go of the examples' memory, and of the host's data."""
    stand_ins = {uop: UOp.new_buffer(device, uop.max_numel(), uop.dtype) for uop in inputs}
    for source in (call.src[2] for call in linear.src if call.src[0].op is Ops.COPY):
        host = cast(Buffer, source.buffer)
        if upload := uploads.get(Extent(host.base, host.offset, host.nbytes, host.device)):
            stand_ins[source] = UOp.from_buffer(cast(Buffer, upload.owner))
    launches = map(Launch, linear.substitute(stand_ins, walk=True).src)
    return Recording((*launches,), tuple(stand_ins[uop] for uop in inputs))


def _source_of(tensor: Tensor, stored: set[Buffer]) -> Source:
    home = home_of(tensor.uop)
    is_shared = home is not None and buffers.get(home) in stored
    return Source(tensor, tensor.uop if is_shared else None, is_read=True)


def _ports(
    arguments: Mapping[str, Tensor | UOp],
) -> dict[str, tuple[DType, tuple[int, ...]] | Integer]:
    ports: dict[str, tuple[DType, tuple[int, ...]] | Integer] = {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            ports[name] = value.dtype, tuple(map(int, value.shape))
            continue
        variable = value.unbind()[0]
        if any(isinstance(p, Integer) and p.variable == variable.expr for p in ports.values()):
            raise UopdError(f'two inputs are the Variable "{variable.expr}"; rename one')
        ports[name] = Integer(variable.expr, int(variable.vmin), int(variable.vmax))
    return ports


def _upload(extent: Extent, device: str) -> Extent:
    """Makes a weight of host data that the function copies in, such as Tensor([1, 2])."""
    source = cast(Buffer, extent.owner)
    part = source.view(extent.size // source.dtype.itemsize, source.dtype, extent.offset)
    copy = Buffer(device, part.size, part.dtype).allocate().copy_from(part.ensure_allocated())
    return Extent(copy, 0, extent.size, device)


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

"""A TinyJit capture as plain data, for the graph runner and for `uopd.freeze`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.device import Buffer, MultiBuffer
from tinygrad.engine.realize import get_call_arg_uops, resolve_params, unwrap_multi
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.emit.uops import CORE
from uopd.library import UopdError


class Input(NamedTuple):
    """The capture's `slot`th input, or if that is sharded, its part on the `shard`th device."""

    slot: int
    shard: int = 0

    def buffer(self, inputs: Sequence[UOp]) -> Buffer:
        return shards(inputs[self.slot])[self.shard]


class Extent(NamedTuple):
    """Some bytes of an input, or of an allocated Buffer that is not a view of another."""

    owner: Buffer | Input
    offset: int
    size: int
    device: str


@dataclass(frozen=True)
class Call:
    """One run of a program on one device. With no program, a copy of extents[1] to extents[0]."""

    program: str | None  # its text
    extents: tuple[Extent, ...]
    scalars: tuple[int | str, ...] = ()  # a constant, or the name of a variable


@dataclass(frozen=True)
class Description:
    calls: tuple[Call, ...]
    variables: tuple[str, ...]  # sorted
    scratch: frozenset[Buffer]  # their bytes matter only between these calls, within one run


# The buffers in which the memory planner keeps a capture's intermediates.
arenas: weakref.WeakSet[UOp] = weakref.WeakSet()


def describe(linear: UOp, inputs: Sequence[UOp]) -> Description:
    """Describes a whole capture: what `jit_lower` returned, for the input buffers it was given."""
    return describe_calls(list(flattened(linear)), inputs, list(buffers_of(linear) & set(arenas)))


def describe_graph(graph: UOp, inputs: Sequence[UOp]) -> Description:
    return describe_calls(graph.src[0].src, inputs, ())


def mark_scratch(lowered: UOp, captured: UOp) -> UOp:
    """Notes the arenas that lowering added, which a frozen model declares as scratch."""
    arenas.update(buffers_of(lowered) - buffers_of(captured))
    return lowered


def is_graph(body: UOp) -> bool:
    return body.op is Ops.CUSTOM_FUNCTION and body.arg == "graph"


def flattened(linear: UOp) -> Iterator[UOp]:
    for call in linear.src:
        yield from call.src[0].src[0].src if is_graph(call.src[0]) else (call,)


def buffers_of(linear: UOp) -> set[UOp]:
    arguments = {argument for call in flattened(linear) for argument in get_call_arg_uops(call)}
    return {uop for uop in UOp.sink(*arguments).toposort() if uop.op is Ops.BUFFER}


def shards(uop: UOp) -> list[Buffer]:
    buffer = uop.buffer
    return buffer.bufs if isinstance(buffer, MultiBuffer) else [buffer]


def describe_calls(calls: Sequence[UOp], inputs: Sequence[UOp], own: Sequence[UOp]) -> Description:
    described = tuple(part for call in calls for part in describe_call(call, tuple(inputs)))
    names = {scalar for call in described for scalar in call.scalars if isinstance(scalar, str)}
    scratch = frozenset(shard for arena in own for shard in shards(arena))
    return Description(described, tuple(sorted(names)), scratch)


def describe_call(call: UOp, inputs: tuple[UOp, ...]) -> Iterator[Call]:
    """A Call for each device that `call` runs on."""
    body, arguments = call.src[0], get_call_arg_uops(call)
    if body.op not in (Ops.PROGRAM, Ops.COPY):
        raise UopdError(f"a batch holds kernels and copies, but the capture has {body.arg}")
    slots = body.arg.globals if body.op is Ops.PROGRAM else (0, 1)
    given = resolve_params(call, tuple(inputs))
    for buffers, bound in unwrap_multi(call, [given[slot] for slot in slots]):
        pairs = zip(buffers, slots, strict=True)
        extents = tuple(extent_of(buffer, arguments[slot], inputs) for buffer, slot in pairs)
        if body.op is Ops.COPY:
            yield Call(None, extents)
            continue
        names = [variable.expr for variable in body.arg.vars if variable.expr != CORE]
        yield Call(
            body.src[3].arg.decode(), extents, tuple(bound.get(name, name) for name in names)
        )


def inputs_under(argument: UOp) -> list[UOp]:
    uops = () if argument.op is Ops.BUFFER else argument.toposort()
    return [uop for uop in uops if uop.op is Ops.PARAM]


def extent_of(buffer: Buffer, argument: UOp, inputs: Sequence[UOp]) -> Extent:
    """Where `buffer` lies, which is what `argument` stands for with these inputs."""
    for slot in (each.arg.slot for each in inputs_under(argument)):
        for shard, given in enumerate(shards(inputs[slot])):
            if given.base is buffer.base:
                offset = buffer.offset - given.offset
                return Extent(Input(slot, shard), offset, buffer.nbytes, buffer.device)
    return Extent(buffer.ensure_allocated().base, buffer.offset, buffer.nbytes, buffer.device)

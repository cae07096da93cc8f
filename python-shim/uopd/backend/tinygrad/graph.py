"""Replays a TinyJit capture from batches that the daemons store."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from tinygrad.engine.jit import MultiGraphRunner
from tinygrad.engine.realize import estimate_uop
from tinygrad.helpers import PROFILE
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import UOp

from uopd import library
from uopd.backend.connection import Connection, Memory, connection_of, profiled, transfer
from uopd.backend.tinygrad.capture import Call, Extent, Input, describe_graph
from uopd.library import Arguments, Batch, Scalar, UopdError, View


def connection_at(extent: Extent) -> Connection:
    return connection_of(extent.device)


def view_at(extent: Extent, inputs: Sequence[UOp] = ()) -> Memory:
    owner = extent.owner.buffer(inputs) if isinstance(extent.owner, Input) else extent.owner
    memory: Memory = owner._buf
    connection_at(extent).require(memory.session)
    return memory.part(extent.offset, extent.size)


class StoredBatch:
    """Calls on one daemon. A replay sends only their inputs and variables."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.connection = connection = connection_at(calls[0].extents[0])
        self.session, self.device = connection.session, calls[0].extents[0].device
        self.name = f"batched {len(calls)}"
        self.inputs: dict[Input, int] = {}
        self.variables: dict[str, int] = {}
        self.programs = {c.program: connection.program(c.program) for c in calls if c.program}
        views = [self.view(extent) for call in calls for extent in call.extents]
        scalars = [self.scalar(scalar) for call in calls for scalar in call.scalars]
        counts = {"input_count": len(self.inputs), "variable_count": len(self.variables)}
        batch = Batch(list(map(self.call, calls)), views, scalars, **counts)
        self.number = self.session.batch_create(batch)
        weakref.finalize(self, self.session.batch_destroy, self.number).atexit = False

    def call(self, call: Call) -> library.Call:
        program = self.programs[call.program].number if call.program else 0
        return library.Call(program, len(call.extents), len(call.scalars))

    def view(self, extent: Extent) -> View:
        if not isinstance(extent.owner, Input):
            return view_at(extent)
        number = self.inputs.setdefault(extent.owner, len(self.inputs))
        return View(0, number, extent.offset, extent.size)

    def scalar(self, scalar: int | str) -> Scalar:
        if not isinstance(scalar, str):
            return Scalar(scalar)
        return Scalar(0, self.variables.setdefault(scalar, len(self.variables) + 1))

    def run(self, inputs: Sequence[UOp], variables: dict[str, int], wait: bool) -> float | None:
        try:
            values = [variables[name] for name in self.variables]
        except KeyError as name:
            raise UopdError(f"the capture uses the Variable {name}, which is not bound") from None
        views = [given.buffer(inputs)._buf for given in self.inputs]
        for made in (self, *views):
            self.connection.require(made.session)
        arguments = Arguments(views, values)
        if not PROFILE:
            return self.session.batch_run(self.number, arguments, wait)
        return profiled(
            self.device, self.name, lambda: self.session.batch_run(self.number, arguments, True)
        )


class Transfer:
    """A copy from one daemon to another."""

    def __init__(self, call: Call) -> None:
        self.target, self.source = call.extents

    def run(self, inputs: Sequence[UOp], variables: dict[str, int], wait: bool) -> None:
        transfer(view_at(self.target, inputs), view_at(self.source, inputs))


def split(calls: Sequence[Call]) -> list[list[Call] | Transfer]:
    """Gathers each daemon's calls, up to the next transfer that it has a part in."""
    steps: list[list[Call] | Transfer] = []
    gathering: dict[Connection, list[Call]] = {}
    for call in calls:
        first, last = connection_at(call.extents[0]), connection_at(call.extents[-1])
        if first is not last:
            gathering.pop(first, None)
            gathering.pop(last, None)
            steps.append(Transfer(call))
        elif first in gathering:
            gathering[first].append(call)
        else:
            gathering[first] = [call]
            steps.append(gathering[first])
    return steps


class UOPDGraph(MultiGraphRunner):
    """The base class's constructor is left out: it prepares for launches, which are not made."""

    def __init__(self, linear: UOp, input_uops: tuple[UOp, ...] = ()) -> None:
        self.linear, self.device = linear.src[0], "UOPD"
        self.estimates = sum(map(estimate_uop, self.linear.src), Estimates()).simplify()
        # This holds the Buffers, which the allocator would otherwise hand to other tensors.
        self.description = describe_graph(linear, input_uops)
        steps = split(self.description.calls)
        self.steps = [step if isinstance(step, Transfer) else StoredBatch(step) for step in steps]

    def __call__(
        self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False
    ) -> float | None:
        seconds = [step.run(input_uops, var_vals, wait) for step in self.steps]
        return sum(filter(None, seconds)) if wait else None

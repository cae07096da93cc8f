"""Writes a batch file's "together": its entries again, for callers whose state lies in a pool."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes
from tinygrad.engine import jit
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers import steps as mapping
from uopd.backend.callers.homes import InPages
from uopd.backend.callers.launches import Launch, Recording, base_of, copy_of
from uopd.backend.callers.pool import Capacity, Pool, paged_shapes, reach_in
from uopd.backend.connection import connection_of
from uopd.backend.tinygrad.capture import Call, Extent, Input, describe
from uopd.document import Document, Integer, Json, Step
from uopd.library import UopdError

MOST_ROWS = 256
LEAST_ROWS = 4  # fewer would take about as long
INT32 = range(-(2**31), 2**31)


def row_counts(most: int) -> list[int]:
    """Returns the sizes of a step's shared runs. Each is about twice the one before."""
    halves = (most >> shift for shift in reversed(range(1, most.bit_length())))
    return [rows for rows in halves if rows >= LEAST_ROWS] + [most]


def section_of(document: Document) -> Json:
    try:
        return Section(document).as_json()
    except UnsupportedError as reason:
        raise UopdError(f"its callers cannot run together: {reason}") from reason


def whole(uop: UOp) -> Extent:
    buffer = base_of(uop)
    return Extent(buffer, 0, buffer.nbytes, buffer.device)


class Section:
    def __init__(self, document: Document) -> None:
        self.document, self.device, steps = document, document.device, document.steps
        shared = [step for step in steps.values() if step.capacity]
        others = [step for step in steps.values() if not step.capacity]
        keys = {step.random_stream[0] for step in steps.values()} & document.stored
        state = [each for each in document.buffers if each in document.state or each in keys]
        outputs = {each.extent.owner for step in steps.values() for each in step.outputs.values()}
        self.shapes = paged_shapes(
            (each for each in state if each not in outputs),
            *([step.recording for step in group] for group in (shared, others)),
        )
        asked = zip(*(cast(Capacity, step.capacity) for step in shared), strict=True)
        capacity = Capacity(*(max(filter(None, each), default=0) for each in asked))
        self.pool = Pool(
            state, self.shapes, capacity, connection_of(self.device).session.device.memory
        )
        self.homes: dict[Buffer, mapping.Housed] = {
            buffer: (home, UOp.new_buffer(self.device, home.size, home.dtype))
            for buffer, home in self.pool.homes.items()
        }
        self.table = UOp.new_buffer(self.device, self.pool.tables.count, dtypes.int32)
        self.tables = UOp.new_buffer(self.device, self.pool.tables.size, dtypes.int32)

    def as_json(self) -> Json:
        steps = self.document.steps
        variants = {name: self.for_one(step) for name, step in steps.items()}
        keys: dict[str, Json] = {name: self.reach(step) for name, step in steps.items()}
        rosters = {}
        for number, (name, step) in enumerate(steps.items()):
            for rows in row_counts(step.capacity.rows) if step.capacity else ():
                own = f"{rows} rows of entry {number}"
                try:
                    variants[own], rosters[own] = self.for_rows(step, rows)
                except UnsupportedError as reason:
                    where = f'entry "{name}": ' if len(steps) > 1 else ""
                    raise UnsupportedError(f"{where}{reason}") from reason
                keys[own] = {"for": name, "rows": rows}
        inner = Document(variants, {}, False, self.document)
        for name, roster in rosters.items():
            keys[name]["roster"] = inner.name(roster)
        entries = [{"name": each["name"], **keys[each["name"]], **each} for each in inner.entries]
        sizes = self.name_pools(inner)
        return {
            **sizes,
            "buffers": [*inner.buffers.values()],
            "entries": entries,
            "programs": inner.texts(),
        }

    def name_pools(self, inner: Document) -> Json:
        """Marks the pools among the buffers, and returns what they have room for."""
        pools = {buffer: uop for buffer, (_, uop) in self.homes.items()}
        if self.shapes:
            pools[base_of(self.table)] = self.tables
        for buffer, uop in pools.items():
            inner.name(base_of(uop))
            lines = {"lines": self.shapes[buffer].lines} if buffer in self.shapes else {}
            described = {"kind": "pool", "of": inner.name(buffer), **lines}
            inner.buffers[base_of(uop)] |= described
        sizes: Json = {"slots": self.pool.slots} if pools else {}
        if self.shapes:
            sizes |= {"pages": self.pool.pages, "positions": self.pool.positions}
            sizes["page_table"] = inner.name(base_of(self.table))
        return sizes

    def reach(self, step: Step) -> Json:
        integers, more = reach_in(step.recording, self.shapes)
        names = [name for name, port in step.integers.items() if port.variable in integers]
        return {"reach": [*names, more]} if names or more else {}

    def for_one(self, step: Step) -> Step:
        step = replace(step, coupled_axes=())
        paged = {
            buffer: each for buffer, each in self.homes.items() if isinstance(each[0], InPages)
        }
        if paged.keys().isdisjoint(step.recording.storages):
            return step
        launches = list(mapping.for_one(step.recording.launches, paged, self.table))
        pools = [self.table, *(uop for _, uop in paged.values())]
        return self.lowered(step, launches, step.recording.inputs, pools, set(step.owners()))

    def for_rows(self, step: Step, count: int) -> tuple[Step, Buffer]:
        """Returns the step with a first axis of rows on each port, and its roster."""
        recording = step.recording
        self.check(step)
        integers = [port.variable for _, port in sorted(step.integers.items())]
        rows = mapping.Rows(count, integers, self.homes, (self.pool.tables, self.tables))
        inputs = [rows.house(base_of(each)) for each in recording.inputs]
        launches, results = list(recording.launches), {}
        extents = [each.extent for each in step.outputs.values()] + [
            each.extent for each in step.checks
        ]
        for extent in dict.fromkeys(extents):
            results[extent] = self.as_rows(extent, step, launches)
        whole_step = Recording(tuple(launches), recording.inputs)
        launches = list(rows.mapped(whole_step, {*results.values()}))
        places = {extent: rows.house(buffer) for extent, buffer in results.items()}
        bound = [
            rows.roster,
            self.tables,
            *(uop for _, uop in self.homes.values()),
            *places.values(),
        ]
        lowered = self.lowered(step, launches, inputs, bound, step.stored)

        def extent_of(own: Extent) -> Extent:
            uop = places[own]
            return (
                whole(uop)._replace(owner=Input(inputs.index(uop))) if uop in inputs else whole(uop)
            )

        ports = {
            name: port if isinstance(port, Integer) else (port[0], (count, *port[1]))
            for name, port in step.inputs.items()
        }
        outputs = {
            name: replace(array, extent=extent_of(array.extent), shape=(count, *array.shape))
            for name, array in step.outputs.items()
        }
        checks = [Call(each.program(count), (extent_of(each.extent),)) for each in step.checks]
        calls = [*lowered.calls, *checks]
        mapped = replace(lowered, inputs=ports, outputs=outputs, calls=calls, checks=())
        return replace(mapped, input_axes={}, output_axes={}, coupled_axes=()), base_of(rows.roster)

    def check(self, step: Step) -> None:
        for name, uop in zip(step.arrays, step.recording.inputs, strict=True):
            if base_of(uop) in step.recording.written:
                raise UnsupportedError(f'it assigns to its input "{name}"; assign to a copy')
        for name, port in step.inputs.items():
            if isinstance(port, Integer) and not (port.least in INT32 and port.most in INT32):
                raise UnsupportedError(f'input "{name}" does not fit in 32 bits')
            if not isinstance(port, Integer) and 0 in port[1]:
                raise UnsupportedError(f'input "{name}" has no elements')
        for name, array in step.outputs.items():
            owner = array.extent.owner
            if not (
                isinstance(owner, Input) or owner in step.recording.written or owner in self.homes
            ):
                raise UnsupportedError(f'output "{name}" is a weight or is empty; return a copy')

    def as_rows(self, extent: Extent, step: Step, launches: list[Launch]) -> Buffer:
        """Returns a buffer that is just a result, which a further launch may have to fill."""
        owner, recording = extent.owner, step.recording
        buffer = base_of(recording.inputs[owner.slot]) if isinstance(owner, Input) else owner
        if extent.size == buffer.nbytes and buffer not in self.homes:
            return buffer
        count, rest = divmod(extent.size, buffer.dtype.itemsize)
        if rest or extent.offset % buffer.dtype.itemsize:
            raise UnsupportedError("an output is part of an element of another dtype")
        result = UOp.new_buffer(self.device, count, buffer.dtype)
        source = (
            recording.storages[buffer] if buffer in recording.storages else UOp.from_buffer(buffer)
        )
        launches.append(copy_of(result, source, extent.offset // buffer.dtype.itemsize))
        return base_of(result)

    def lowered(
        self,
        step: Step,
        launches: Sequence[Launch],
        inputs: Sequence[UOp],
        unallocated: Iterable[UOp],
        kept: Iterable[Buffer | Input],
    ) -> Step:
        """Buffers that are to get no memory here go through tinygrad as further inputs."""
        bound = list(dict.fromkeys([*inputs, *unallocated]))
        storages: Mapping[Buffer | Input, UOp] = {**step.recording.storages}
        held = {storages[each] for each in kept if each in storages}
        linear = UOp(Ops.LINEAR, src=tuple(launch.call for launch in launches))
        description = describe(jit.jit_lower(linear, held, bound), bound)
        for arena in description.scratch:
            arena.deallocate()

        def placed(extent: Extent) -> Extent:
            owner = extent.owner
            is_further = isinstance(owner, Input) and owner.slot >= len(inputs)
            return extent._replace(owner=base_of(bound[owner.slot])) if is_further else extent

        calls = [replace(each, extents=(*map(placed, each.extents),)) for each in description.calls]
        return replace(step, calls=calls, scratch=description.scratch)

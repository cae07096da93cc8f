"""Compiles a step again for state that lies in a pool: for one caller, and for several rows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tinygrad.device import Buffer
from tinygrad.engine import jit
from tinygrad.helpers import Context
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers.launches import Launch, Recording, base_of, copy_of
from uopd.backend.callers.pool import Pool
from uopd.backend.callers.steps import Rows, with_pages
from uopd.backend.tinygrad.capture import Extent, Input, describe
from uopd.document import Integer, Step

INT32 = range(-(2**31), 2**31)


def for_one(step: Step, pool: Pool) -> Step:
    """A lone caller is given its own slot of each pool, so only what is paged changes."""
    step = replace(step, coupled_axes=())
    if pool.shapes.keys().isdisjoint(step.recording.storages):
        return step
    launches = list(with_pages(step.recording, pool))
    pools = [pool.table, *(pool.homes[buffer].buffer for buffer in pool.shapes)]
    return lowered(step, launches, step.recording.inputs, pools, set(step.owners()))


def for_rows(step: Step, pool: Pool, count: int) -> tuple[Step, Buffer]:
    """Returns the step with a first axis of rows on each port, and its roster."""
    _check_ports(step, pool)
    rows = Rows(count, [port.variable for _, port in sorted(step.integers.items())], pool)
    inputs = [rows.house(base_of(each)) for each in step.recording.inputs]
    recording, results = _with_whole_results(step, pool)
    launches = list(rows.mapped(recording, set(results.values())))
    homes = {extent: rows.house(buffer) for extent, buffer in results.items()}
    pools = [pool.tables.buffer, *(each.buffer for each in pool.homes.values())]
    made = lowered(step, launches, inputs, [rows.roster, *pools, *homes.values()], step.stored)

    def of_all_rows(extent: Extent) -> Extent:
        home = homes[extent]
        owner = Input(inputs.index(home)) if home in inputs else base_of(home)
        return Extent(owner, 0, base_of(home).nbytes, extent.device)

    ports = {
        name: port if isinstance(port, Integer) else (port[0], (count, *port[1]))
        for name, port in step.inputs.items()
    }
    outputs = {
        name: replace(array, extent=of_all_rows(array.extent), shape=(count, *array.shape))
        for name, array in step.outputs.items()
    }
    checks = [each._replace(extent=of_all_rows(each.extent)).call() for each in step.checks]
    calls = [*made.calls, *checks]
    mapped = Step(step.device, ports, calls, outputs, step.stored, made.scratch, step.recording)
    return mapped, base_of(rows.roster)


def _check_ports(step: Step, pool: Pool) -> None:
    written = step.recording.written
    for name, port in step.inputs.items():
        if isinstance(port, Integer):
            if port.least not in INT32 or port.most not in INT32:
                raise UnsupportedError(f'input "{name}" does not fit in 32 bits')
        elif 0 in port[1]:
            raise UnsupportedError(f'input "{name}" has no elements')
        elif base_of(step.recording.inputs[step.arrays.index(name)]) in written:
            raise UnsupportedError(f'it assigns to its input "{name}"; assign to a copy')
    for name, array in step.outputs.items():
        owner = array.extent.owner
        if not (isinstance(owner, Input) or owner in written or owner in pool.homes):
            raise UnsupportedError(f'output "{name}" is a weight or is empty; return a copy')


def _with_whole_results(step: Step, pool: Pool) -> tuple[Recording, dict[Extent, Buffer]]:
    """Gives each output, and all that is checked, a buffer that it fills. One that lies in state or
    in part of a buffer gets that by a further launch."""
    recording, results = step.recording, {}
    launches = list(recording.launches)
    extents = [array.extent for array in step.outputs.values()]
    for extent in dict.fromkeys([*extents, *(check.extent for check in step.checks)]):
        owner = extent.owner
        buffer = base_of(recording.inputs[owner.slot]) if isinstance(owner, Input) else owner
        results[extent] = buffer
        if extent.size == buffer.nbytes and buffer not in pool.homes:
            continue
        itemsize = buffer.dtype.itemsize
        if extent.size % itemsize or extent.offset % itemsize:
            raise UnsupportedError("an output is part of an element of another dtype")
        result = UOp.new_buffer(step.device, extent.size // itemsize, buffer.dtype)
        source = recording.storages.get(buffer, UOp.from_buffer(buffer))
        launches.append(copy_of(result, source, extent.offset // itemsize))
        results[extent] = base_of(result)
    return Recording(tuple(launches), recording.inputs), results


def lowered(
    step: Step,
    launches: Sequence[Launch],
    inputs: Sequence[UOp],
    unallocated: Iterable[UOp],
    kept: Collection[Buffer | Input],
) -> Step:
    """Returns the step with the calls that these launches compile to. Buffers that are to get no
    memory here go through tinygrad as further inputs."""
    given = list(dict.fromkeys([*inputs, *unallocated]))
    held = {uop for buffer, uop in step.recording.storages.items() if buffer in kept}
    linear = UOp(Ops.LINEAR, src=tuple(launch.call for launch in launches))
    with Context(ALLOW_TF32=step.allows_tf32):
        description = describe(jit.jit_lower(linear, held, given), given)
    for arena in description.scratch:
        arena.deallocate()

    def placed(extent: Extent) -> Extent:
        if isinstance(extent.owner, Input) and extent.owner.slot >= len(inputs):
            return extent._replace(owner=base_of(given[extent.owner.slot]))
        return extent

    calls = [replace(each, extents=(*map(placed, each.extents),)) for each in description.calls]
    return replace(step, calls=calls, scratch=description.scratch)

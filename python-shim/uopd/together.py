"""Writes a batch file's "together": its entries again, for callers whose state lies in a pool."""

from __future__ import annotations

from tinygrad.device import Buffer, Device

from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.callers.launches import base_of
from uopd.backend.callers.pool import Pool
from uopd.backend.compiler import chip_of
from uopd.backend.connection import connection_of
from uopd.document import Document, Json, Step
from uopd.library import UopdError
from uopd.pooled_steps import for_one, for_rows

MOST_ROWS = 256
LEAST_ROWS_ON_A_GPU = 4  # fewer would take about as long


def row_counts(most: int, is_gpu: bool) -> list[int]:
    """Returns the sizes of a step's shared runs. Each is about twice the one before."""
    halves = (most >> shift for shift in reversed(range(1, most.bit_length())))
    least = LEAST_ROWS_ON_A_GPU if is_gpu else 2
    return [rows for rows in halves if rows >= least] + [most]


def with_together(document: Document) -> Json:
    """Returns the whole document, with that section if any of its steps asks for it."""
    if not any(step.capacity for step in document.steps.values()):
        return document.as_json()
    try:
        section = _section(document, _pool(document))
    except UnsupportedError as reason:
        raise UopdError(f"its callers cannot run together: {reason}") from reason
    return document.as_json() | {"together": section}


def _pool(document: Document) -> Pool:
    """Each caller also has the key of its own random stream, which no step writes."""
    steps = document.steps.values()
    keys = {step.random_stream[0] for step in steps}
    return Pool(
        state=[each for each in document.buffers if each in document.state or each in keys],
        ports={array.extent.owner for step in steps for array in step.outputs.values()},
        steps=[(step.recording, step.capacity) for step in steps],
        memory=connection_of(document.device).session.device.memory,
        device=document.device,
    )


def _section(document: Document, pool: Pool) -> Json:
    variants = {name: for_one(step, pool) for name, step in document.steps.items()}
    keys = {name: _reach(step, pool) for name, step in document.steps.items()}
    rosters: dict[str, Buffer] = {}
    is_gpu = chip_of(Device[document.device].renderer).is_gpu
    for number, (name, step) in enumerate(document.steps.items()):
        for rows in row_counts(step.capacity.rows, is_gpu) if step.capacity else ():
            variant = f"{rows} rows of entry {number}"
            keys[variant] = {"for": name, "rows": rows}
            try:
                variants[variant], rosters[variant] = for_rows(step, pool, rows)
            except UnsupportedError as reason:
                where = f'entry "{name}": ' if len(document.steps) > 1 else ""
                raise UnsupportedError(f"{where}{reason}") from reason
    section = Document(variants, {}, False, document)
    for variant, roster in rosters.items():
        keys[variant]["roster"] = section.name(roster)
    return _name_pools(section, pool) | {
        "buffers": list(section.buffers.values()),
        "entries": [
            {"name": each["name"], **keys[each["name"]], **each} for each in section.entries
        ],
        "programs": section.texts(),
    }


def _reach(step: Step, pool: Pool) -> Json:
    integers, more = pool.reach_of(step.recording)
    names = [name for name, port in step.integers.items() if port.variable in integers]
    return {"reach": [*names, more]} if names or more else {}


def _name_pools(section: Document, pool: Pool) -> Json:
    """Marks the pools among the section's buffers, and returns what they have room for."""
    homes = {buffer: housed.buffer for buffer, housed in pool.homes.items()}
    sizes: Json = {"slots": pool.slots} if homes else {}
    if pool.shapes:
        homes[base_of(pool.table)] = pool.tables.buffer
        table = section.name(base_of(pool.table))
        sizes |= {"pages": pool.pages, "positions": pool.positions, "page_table": table}
    for buffer, home in homes.items():
        section.name(base_of(home))
        lines = {"lines": pool.shapes[buffer].lines} if buffer in pool.shapes else {}
        section.buffers[base_of(home)] |= {"kind": "pool", "of": section.name(buffer), **lines}
    return sizes

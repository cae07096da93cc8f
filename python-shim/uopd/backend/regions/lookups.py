"""Moves weights that are looked up in a table into the kernels that read them.

tinygrad stores such weights, or their scales, before it multiplies by them. Once moved, they are
dequantised on their way to the multiplying, as all others are. A kernel with no sum gives the same
values wherever it is computed, if its bytes have not changed and nothing compares them. They are
fenced, so that they wrap round and overflow as if they had been stored.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import is_fixed, reads_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import is_buffer
from uopd.backend.analysis.numbers import fenced
from uopd.backend.regions import costed_splits
from uopd.backend.regions.body import Body, body_of, storage
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.parts import Callee, callee_of, calls_of, kernel_of
from uopd.backend.settings import applied
from uopd.backend.workers import Shared

MOST_TABLE_BYTES = 32 << 10


def moved_to_readers(flow: Flow, renderer: Renderer, chip: Chip) -> Flow:
    """Goes from the last kernel to the first, so that weights move before their scales do."""
    calls: dict[int, UOp] = dict(enumerate(flow.calls))
    homes: dict[int, list[int]] = {}  # the calls in which one that has moved is now computed
    for number in reversed(range(len(calls))):
        body = flow.body(number)
        if body is None or not looks_up(body):
            continue
        readers = {home for each in flow.readers(number) for home in homes.get(each, [each])}
        if not readers or not all(may_move(flow, number, reader) for reader in readers):
            continue
        new = {each: merged(calls[each], calls[number], flow.result(number)) for each in readers}
        old = [calls[each] for each in (number, *readers)]
        if chip.pays(*(costed_splits.cycles(each, renderer, chip) for each in (old, new.values()))):
            applied["lookups"] += 1
            calls |= new
            homes[number] = [*readers]
            del calls[number]
    return flow.of([*calls.values()])


@functools.lru_cache(maxsize=4096)
def looks_up(body: Body) -> bool:
    """Says whether a kernel only makes values of bytes, with the help of a small table."""
    if body.reductions or not all(map(is_fixed, body.axes)):
        return False
    tables = (each for each in body.reads if each.src[0].nbytes() <= MOST_TABLE_BYTES)
    return any(code.dtype is dtypes.uint8 for each in tables for code in reads_of(each.src[1]))


def may_move(flow: Flow, maker: int, reader: int) -> bool:
    result = flow.result(maker)
    sources = (each for each in flow.calls[maker].src[1:] if each is not result)
    is_plain = flow.body(reader) is not None and storage(result) not in flow.compared
    return is_plain and not any(flow.changes(each, maker, reader) for each in sources)


def merged(reader: UOp, maker: UOp, result: UOp) -> UOp:
    """Returns the reader's call, with the maker's values in place of its reads of the `result`."""
    arguments = [*dict.fromkeys((*reader.src[1:], *maker.src[1:]))]
    own_slots, slots = (tuple(map(arguments.index, call.src[1:])) for call in (reader, maker))
    callee = with_values(reader.src[0], maker.src[0], own_slots, slots, arguments.index(result))
    return calls_of([callee], reader, dict(enumerate(arguments)))[0]


@Shared
def with_values(
    reading: UOp, making: UOp, own_slots: tuple[int, ...], slots: tuple[int, ...], result: int
) -> Callee:
    reader, maker = body_of(reading), body_of(making)
    assert reader and maker
    buffers, new = renumbered(maker, slots), renumbered(reader, own_slots)
    for uop in reader.stores[0].toposort(gate=lambda each: each not in new):
        new[uop] = uop.replace(src=tuple(new[source] for source in uop.src))
        if uop in reader.reads and new[uop].src[0].arg.slot == result:
            index = new[uop].src[1]
            value = fenced(maker.value_at(index.get_idx(), buffers, 0))
            new[uop] = index.get_valid().where(value, uop.const_like(0))
    return callee_of(kernel_of(new[reader.stores[0]]).sink)


def renumbered(body: Body, slots: tuple[int, ...]) -> dict[UOp, UOp]:
    buffers = filter(is_buffer, body.sink.backward_slice)
    return {old: old.replace(arg=replace(old.arg, slot=slots[old.arg.slot])) for old in buffers}

"""Joins neighbouring loads and stores into vectors of up to 16 bytes, whatever their dtype.

This stands in for tinygrad's `memory_coalescing`, which stops at four lanes and knows few dtypes.
It is also the last chance to guard roundings from the pass that follows it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop.ops import Ops, UOp, UPat

from uopd.backend.analysis.chip import VECTOR_BYTES

ROUND_TRIP = UPat(dtype=dtypes.float32).cast(dtypes.half).cast(dtypes.float32)


class Family(NamedTuple):
    """Accesses of one family may be joined. They differ only in a constant added to `base`."""

    op: Ops
    memory: UOp
    base: UOp | None
    valid: UOp


def coalesce(sink: UOp) -> UOp:
    uops = sink.toposort()
    changes = guarded_roundings(uops)
    for family, accesses in families(uops).items():
        for offsets in aligned_runs(family, set(accesses)):
            changes |= join(family, offsets[0], [accesses[offset] for offset in offsets])
    result: UOp = sink.substitute(changes, name="memory coalescing")
    return result


def guarded_roundings(uops: Iterable[UOp]) -> dict[UOp, UOp]:
    """Returns a replacement for each cast to half that is widened again at once.

    For the sake of images, tinygrad drops such a pair. But fusion and the matmul schedules make
    them out of values that a script did mean to round.
    """
    return {
        uop: UOp(Ops.CUSTOM, dtypes.half, uop.src, ("within",)).cast(uop.dtype)
        for uop in uops
        if uop.op is Ops.CAST and ROUND_TRIP.match(uop, {})
    }


def families(uops: Iterable[UOp]) -> dict[Family, dict[int, list[UOp]]]:
    """Groups the loads and stores by family, and within a family by their constant offset."""
    found: dict[Family, dict[int, list[UOp]]] = defaultdict(lambda: defaultdict(list))
    for access in uops:
        if access.op not in (Ops.LOAD, Ops.STORE) or access.src[0].op is not Ops.INDEX:
            continue
        ungated_sources = 1 if access.op is Ops.LOAD else 2
        if len(access.src) != ungated_sources:
            continue
        memory, gated = access.src[0].src
        index = gated.get_idx()
        if memory.addrspace is AddrSpace.REG or memory.op is Ops.BITCAST or index.is_invalid:
            continue
        base, offset = split_constant(index)
        found[Family(access.op, memory, base, gated.get_valid())][offset].append(access)
    return found


def split_constant(index: UOp) -> tuple[UOp | None, int]:
    if index.op is Ops.CONST:
        return None, index.arg
    if index.op is Ops.ADD:
        for base, term in (index.src, index.src[::-1]):
            if term.op is Ops.CONST:
                return base, term.arg
    return index, 0


def aligned_runs(family: Family, offsets: set[int]) -> Iterator[range]:
    """Yields the longest runs of offsets that start at a multiple of their length, whatever the
    base is, and removes them from `offsets`."""
    base = family.base
    lanes = VECTOR_BYTES // family.memory.dtype.itemsize
    while lanes > 1:
        if len(offsets) >= lanes and (base is None or base.divides(lanes) is not None):
            for start in sorted(offset for offset in offsets if offset % lanes == 0):
                run = range(start, start + lanes)
                if offsets.issuperset(run):
                    offsets.difference_update(run)
                    yield run
        lanes //= 2


def join(family: Family, start: int, lanes: list[list[UOp]]) -> dict[UOp, UOp]:
    """Returns what replaces each of the accesses in `lanes`, once they are one vector access."""
    index = UOp.const(start) if family.base is None else family.base + start
    vector = UOp(Ops.SHRINK, src=(family.memory, index.valid(family.valid), UOp.const(len(lanes))))
    if family.op is Ops.LOAD:
        load = vector.load()
        return {old: load.index(lane) for lane, loads in enumerate(lanes) for old in loads}
    if any(len(stores) > 1 for stores in lanes):
        return {}
    values = (stores[0].src[1].cast(family.memory.dtype) for stores in lanes)  # some may be weak
    store = vector.store(UOp.stack(*values))
    return {stores[0]: store for stores in lanes}

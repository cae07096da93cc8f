"""Makes one kernel of two that reduce the same large rows, so that memory is read once.

The second needs the first's result for its own row: a softmax's sum needs the maximum, and a
variance the mean. A wave then passes over its row twice, and the second time finds it in cache.
"""

from __future__ import annotations

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import densest, is_fixed
from uopd.backend.analysis.chip import WAVE, Chip
from uopd.backend.analysis.kernel import nests_safely
from uopd.backend.regions.body import SPARE_BYTES, Body, recomputed, storage
from uopd.backend.regions.flow import Flow
from uopd.backend.settings import applied


def reduces_rows(body: Body, chip: Chip) -> bool:
    """Says whether a kernel reduces along rows that lie together in memory, and is no matmul. A sum
    down a column needs more threads for each result than a wave has."""
    return densest(body.largest_read) not in (None, *body.axes) and body.is_latent(chip)


def share_rows(first: Body, second: Body, chip: Chip) -> bool:
    """Says whether both kernels have a result for each row, and there are enough rows that a wave
    for each fills the chip."""
    return (
        first.results == second.results
        and chip.pays(first.results * WAVE, chip.threads)
        and chip.pays(first.results * first.bytes_per_result, SPARE_BYTES + 1)
        and all(body.reductions for body in (first, second))
        and second.strides is not None
        and all(map(is_fixed, first.axes + second.axes))
        and all(reduces_rows(body, chip) for body in (first, second))
    )


def takes_all_apart(later: UOp, earlier: UOp, flow: Flow) -> bool:
    """Says whether a call takes all of an earlier one's buffers, and no memory twice."""
    arguments = later.src[1:]
    memories = [each for argument in arguments for each in flow.aliases(storage(argument))]
    distinct = all(memories.count(storage(argument)) == 1 for argument in arguments)
    return {*earlier.src[1:]} < {*arguments} and distinct


def joined(earlier: UOp, later: UOp, flow: Flow, chip: Chip) -> UOp | None:
    """Returns a call that stores the results of both calls, or None. The later one must read the
    earlier one's result only at its own row."""
    arguments = later.src[1:]
    if not takes_all_apart(later, earlier, flow):
        return None
    first, second = flow.body_in(earlier), flow.body_in(later)
    if not (first and second and share_rows(first, second, chip)):
        return None
    slots = tuple(map(arguments.index, earlier.src[1:]))
    if second.target.src[0].arg.slot in slots:
        return None
    slot = slots[first.target.src[0].arg.slot]
    values = recomputed(second, slot, first, slots, True, chip) or {}
    if [read.src[1] for read in values] != [second.target.src[1]]:
        return None
    own = second.target.store(second.value.substitute(values, walk=True))
    stores = UOp.group(*(read.store(value) for read, value in values.items()), own)
    if not all(nests_safely(uop) for uop in stores.toposort() if uop.op is Ops.REDUCE):
        return None
    return later.replace(src=(second.sink.replace(src=(stores.end(*second.axes),)), *arguments))


def pair(flow: Flow, chip: Chip) -> Flow:
    calls = [*flow.calls[:1]]
    for call in flow.calls[1:]:
        both = joined(calls[-1], call, flow, chip)
        if both is not None:
            calls[-1] = both
            applied["pairs"] += 1
        else:
            calls.append(call)
    return flow.of(calls)

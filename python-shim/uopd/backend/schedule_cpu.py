"""Schedules a kernel for the CPU, in the way that gang.py's costs say is cheapest.

columns   neighbouring threads hold neighbouring results
rows      neighbouring threads sum neighbouring terms of one result
panels    for contractions that use each term many times: see gang_panels.py
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from math import prod

from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, Ops, UOp, graph_rewrite, identity_element
from tinygrad.uop.symbolic import symbolic

from uopd.backend import gang_panels
from uopd.backend.gang import (
    GANG,
    WIDE_GANG,
    Cover,
    Kernel,
    Places,
    Plan,
    Tile,
    access_cost,
    ended,
    fits_gang,
    flat,
    gated,
    members,
    memory,
    placed,
    summed,
    waste,
)
from uopd.backend.indices import symbolic_divisions
from uopd.backend.schedule_rows import is_fixed, size

LEAST_WORK = 64  # terms, below which plain loops are as quick
COMBINING = 12  # the cost of adding up the threads' parts of one result
GATHERING = 0.6  # a gang that costs more than this part of plain loops does little but gather

MOST_HELD = 8  # 16 vector registers leave room for so many sums
IN_FLIGHT, LONG_SUM = 4, 256  # so many sums hide the latency of adding, which matters in long ones
SHARED_WORK = 1 << 16  # terms, above which a tile must leave a block for every core
WORTHWHILE = 0.8  # a larger tile must cut the cost to this

Costs = dict[UOp, float]  # of each access, for a gang's worth of results


def cost_of(costs: Costs, tile: Tile) -> float:
    """A tile's results share what does not vary along it."""
    return sum(
        cost / prod(held for axis, held in tile.items() if axis not in access.ranges)
        for access, cost in costs.items()
    )


def best_tile(kernel: Kernel, costs: Costs, room: Tile, tile: Tile, least: int) -> Tile:
    """Grows `tile` for as long as it pays, and if sums are long, to `least` results."""
    longest = max(kernel.accesses.values())
    shared = prod(room.values()) * longest > SHARED_WORK
    most = min(MOST_HELD, prod(room.values()) // kernel.cores) if shared else MOST_HELD
    while kernel.reduces:
        held = prod(tile.values())
        grown = [
            tile | {axis: tile.get(axis, 1) * factor}
            for axis in reversed(room)
            for factor in (2, 3, 5)
            if room[axis] % (tile.get(axis, 1) * factor) == 0 and held * factor <= most
        ]
        if not grown:
            break
        best = min(grown, key=lambda each: cost_of(costs, each) * prod(each.values()))
        wanted = held < least and longest >= LONG_SUM
        if not wanted and cost_of(costs, best) > WORTHWHILE * cost_of(costs, tile):
            break
        tile = best
    return tile


def branching(value: UOp, axes: Iterable[UOp]) -> Tile:
    """Short axes that choose between values, as after a stack. Held whole, they need no choice."""
    choosing = {
        a for u in value.backward_slice_with_self if u.op is Ops.WHERE for a in u.src[0].ranges
    }
    tile: Tile = {}
    for axis in axes:
        if axis in choosing and is_fixed(axis) and prod(tile.values()) * size(axis) <= IN_FLIGHT:
            tile[axis] = size(axis)
    return tile


def columns(kernel: Kernel, axis: UOp) -> Plan:
    width = WIDE_GANG if not kernel.reduces and size(axis) % WIDE_GANG == 0 else GANG
    costs = {each: float(n * access_cost(each, axis)) for each, n in kernel.accesses.items()}
    room = {each: size(each) for each in kernel.outputs if is_fixed(each)}
    room[axis] = 1 if size(axis) % width else size(axis) // width
    # A sum down columns takes from each row as much as it can, since the next is far away.
    tile = best_tile(kernel, costs, room, branching(kernel.store, kernel.outputs), MOST_HELD)

    def write() -> UOp:
        thread, cover = UOp.special(width, "lidx0"), Cover(size(axis), width * tile.get(axis, 1))
        pieces = kernel.blocks(tile | {axis: cover.width})
        first = pieces | {each: pieces[each] * held for each, held in tile.items()}
        first[axis] = cover.start(pieces[axis]) + thread
        stores = []
        for member in members(tile):
            moved = {a: first[a] + i * (width if a is axis else 1) for a, i in member.items()}
            stores.append(
                gated(placed(kernel.store, first | moved), cover.owns(pieces[axis], thread))
            )
        return ended(stores, ())

    return Plan(cost_of(costs, tile) * waste(axis), write)


def densest_axes(kernel: Kernel) -> dict[UOp, UOp] | None:
    """For each reduction, the axis along which threads would share it; or None if they cannot."""
    found = {}
    for each in kernel.reduces:
        axes = each.src[1:]
        others = (other.src[1:] for other in kernel.reduces if other.src[1:] != axes)
        tangled = not set(axes).isdisjoint(itertools.chain(*others))
        if tangled or any(u.op is Ops.REDUCE for u in each.backward_slice):
            return None
        if not (choices := list(filter(fits_gang, reversed(axes)))):
            return None
        found[each] = min(
            choices, key=lambda a: waste(a) * sum(access_cost(b, a) for b in kernel.accesses)
        )
    return found


def rows(kernel: Kernel, axes: dict[UOp, UOp]) -> Plan:
    costs = {}
    for access, count in kernel.accesses.items():
        along = [axes[each] for each in axes if not access.ranges.keys().isdisjoint(each.src[1:])]
        costs[access] = count * (access_cost(access, along[0]) * waste(along[0]) if along else GANG)
    room = {axis: size(axis) for axis in kernel.outputs if is_fixed(axis)}
    tile = best_tile(kernel, costs, room, {}, IN_FLIGHT)

    def write() -> UOp:
        thread, pieces = UOp.special(GANG, "lidx0"), kernel.blocks(tile)

        def places(member: dict[UOp, int] | Places) -> Places:
            """Rows of a tile lie far apart, so that each goes on from the last block's."""
            return pieces | {a: pieces[a] + i * (size(a) // tile[a]) for a, i in member.items()}

        turns = {
            a: kernel.loop(Cover(size(a), GANG).pieces, AxisType.REDUCE) for a in axes.values()
        }
        loops = {axis: kernel.loop(held) for axis, held in tile.items()}
        parts, stores = {}, []
        for number, (each, axis) in enumerate(axes.items()):
            parts[each] = memory(prod(tile.values()) * GANG, each.dtype, number, AddrSpace.LOCAL)
            part = thread_part(each, axis, turns[axis], thread)
            stores += [
                parts[each].index(thread + i * GANG).store(placed(part, places(member)))
                for i, member in enumerate(members(tile))
            ]
        other, met = kernel.loop(GANG, AxisType.REDUCE), ended(stores, ()).barrier()
        index = flat(loops.values()) * GANG + other
        wholes = {e: parts[e].after(met).index(index).reduce(other, arg=e.arg) for e in axes}
        store = gated(placed(kernel.store, places(loops) | wholes), thread < 1)
        return ended([store], loops.values())

    return Plan(cost_of(costs, tile) + GANG * COMBINING * len(axes), write)


def thread_part(reduction: UOp, axis: UOp, turn: UOp, thread: UOp) -> UOp:
    """The reduction of one thread's terms along `axis`."""
    term, op, cover = reduction.src[0], reduction.arg[0], Cover(size(axis), GANG)
    unrolled = branching(term, reduction.src[1:])
    place = {axis: cover.start(turn) + thread}
    term, *rest = (
        placed(term, place | {each: each.const_like(i) for each, i in member.items()})
        for member in members(unrolled)
    )
    for each in rest:
        term = term.alu(op, each)
    if (owned := cover.owns(turn, thread)) is not None:
        term = owned.where(term, term.const_like(identity_element(op, term.dtype)))
    return summed(term, (a for a in (*reduction.src[1:], turn) if a not in {axis, *unrolled}), op)


def plans(kernel: Kernel) -> Iterator[Plan]:
    yield from (columns(kernel, axis) for axis in reversed(kernel.outputs) if fits_gang(axis))
    if kernel.reduces and (axes := densest_axes(kernel)):
        yield rows(kernel, axes)


def plain_store(k: Scheduler) -> UOp | None:
    """The store of a kernel that has one, in loops whose counts are known before it starts."""
    last = k.ast.src[0] if len(k.ast.src) == 1 else k.ast
    store = last.src[0] if last.op is Ops.END else last
    if store.op is not Ops.STORE or store.src[0].op is not Ops.INDEX:
        return None
    for u in store.backward_slice:
        if u.op in (Ops.STORE, Ops.END, Ops.SPECIAL) or (u.op is Ops.INDEX and len(u.src) != 2):
            return None
        if u.op is Ops.RANGE and (
            u.arg[-1] not in (AxisType.WEAK, AxisType.REDUCE) or u.src[0].ranges or u.vmax < 1
        ):
            return None
    return store if set(store.ranges) == set(k.ranges_of(AxisType.WEAK)) else None


def choose(k: Scheduler, default: Callable[[Scheduler], Scheduler]) -> Scheduler:
    if prod(map(size, k.rngs)) < LEAST_WORK:
        return k
    if not all(map(is_fixed, k.rngs)):
        k = Scheduler(graph_rewrite(k.ast, symbolic + symbolic_divisions), k.ren)
    if (store := plain_store(k)) is None:
        return default(k)
    kernel = Kernel(k, store)
    if len(kernel.accesses) == 1:  # a fill or a count, which compilers vectorise as it is
        return default(k)
    limit = GATHERING * kernel.scalar_cost()
    found = list(gang_panels.plans(kernel)) or [plan for plan in plans(kernel) if plan.cost < limit]
    return kernel.finish(min(found, key=lambda plan: plan.cost).write()) if found else default(k)

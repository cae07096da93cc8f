"""Schedules a kernel for the CPU, with a gang's threads along one of its axes.

columns   neighbouring threads hold neighbouring results
rows      neighbouring threads sum neighbouring terms of one result
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from math import prod

from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

from uopd.backend.analysis.axes import is_fixed, points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.numbers import first_term
from uopd.backend.schedules.cost import Candidate
from uopd.backend.schedules.simd_layout import (
    SIMD_WIDTH,
    WIDE_SIMD_WIDTH,
    Cover,
    Held,
    Nest,
    Places,
    access_cost,
    ended,
    fits_simd,
    flat,
    gated,
    members,
    memory,
    placed,
    summed,
    waste,
)

FAR = 3  # the cost of a load from the second cache
COMBINING = 12  # the cost of adding up the threads' parts of one result

MOST_HELD = 8  # 16 vector registers leave room for so many sums
IN_FLIGHT, LONG_SUM = 4, 256  # so many sums hide the latency of adding, which matters in long ones
SHARED_WORK = 1 << 16  # terms, above which a tile must leave a block for every core
WORTHWHILE = 0.8  # a larger tile must cut the cost to this

Costs = dict[UOp, float]  # of each access, for a gang's worth of results


def cost_of(costs: Costs, tile: Held) -> float:
    """A tile's results share what does not vary along it."""
    return sum(
        cost / prod(held for axis, held in tile.items() if axis not in access.ranges)
        for access, cost in costs.items()
    )


def distance(nest: Nest) -> float:
    """Many blocks read the terms of a product, and none keeps them in the first cache."""
    reuse = (nest.kernel.work // points(read.ranges) for read in nest.kernel.reads)
    terms = (nest.kernel.terms(read) > 1 for read in nest.kernel.reads)
    shares = [times for times, is_term in zip(reuse, terms, strict=True) if is_term]
    return FAR if min(shares, default=0) > MOST_HELD else 1


def best_tile(nest: Nest, costs: Costs, room: Held, tile: Held, least: int) -> Held:
    """Grows `tile` for as long as it pays, and if sums are long, to `least` results."""
    longest = max(nest.accesses.values())
    shared = prod(room.values()) * longest > SHARED_WORK
    most = min(MOST_HELD, prod(room.values()) // nest.cores) if shared else MOST_HELD
    while nest.reduces:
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


def branching(value: UOp, axes: Iterable[UOp]) -> Held:
    """Short axes that choose between values, as after a stack. Held whole, they need no choice."""
    choosing = {
        a for u in value.backward_slice_with_self if u.op is Ops.WHERE for a in u.src[0].ranges
    }
    tile: Held = {}
    for axis in axes:
        if axis in choosing and is_fixed(axis) and prod(tile.values()) * size(axis) <= IN_FLIGHT:
            tile[axis] = size(axis)
    return tile


def columns(nest: Nest, axis: UOp) -> Candidate:
    width = (
        WIDE_SIMD_WIDTH if not nest.reduces and size(axis) % WIDE_SIMD_WIDTH == 0 else SIMD_WIDTH
    )
    costs = {each: float(n * access_cost(each, axis)) for each, n in nest.accesses.items()}
    room = {each: size(each) for each in nest.outputs if is_fixed(each)}
    room[axis] = 1 if size(axis) % width else size(axis) // width
    # A sum down columns takes from each row as much as it can, since the next is far away.
    tile = best_tile(nest, costs, room, branching(nest.store, nest.outputs), MOST_HELD)

    def write() -> UOp:
        thread, cover = UOp.special(width, "lidx0"), Cover(size(axis), width * tile.get(axis, 1))
        pieces = nest.blocks(tile | {axis: cover.width})
        first = pieces | {each: pieces[each] * held for each, held in tile.items()}
        first[axis] = cover.start(pieces[axis]) + thread
        stores = []
        for member in members(tile):
            moved = {a: first[a] + i * (width if a is axis else 1) for a, i in member.items()}
            stores.append(
                gated(placed(nest.store, first | moved), cover.owns(pieces[axis], thread))
            )
        return ended(stores, ())

    return nest.offer("columns", cost_of(costs, tile) * waste(axis) * distance(nest), write)


def densest_axes(nest: Nest) -> dict[UOp, UOp] | None:
    """For each reduction, the axis along which threads would share it; or None if they cannot."""
    found = {}
    for each in nest.reduces:
        axes = each.src[1:]
        others = (other.src[1:] for other in nest.reduces if other.src[1:] != axes)
        tangled = not set(axes).isdisjoint(itertools.chain(*others))
        if tangled or any(u.op is Ops.REDUCE for u in each.backward_slice):
            return None
        if not (choices := list(filter(fits_simd, reversed(axes)))):
            return None
        found[each] = min(
            choices, key=lambda a: waste(a) * sum(access_cost(b, a) for b in nest.accesses)
        )
    return found


def rows(nest: Nest, axes: dict[UOp, UOp]) -> Candidate:
    costs = {}
    for access, count in nest.accesses.items():
        along = [axes[each] for each in axes if not access.ranges.keys().isdisjoint(each.src[1:])]
        costs[access] = count * (
            access_cost(access, along[0]) * waste(along[0]) if along else SIMD_WIDTH
        )
    room = {axis: size(axis) for axis in nest.outputs if is_fixed(axis)}
    tile = best_tile(nest, costs, room, {}, IN_FLIGHT)

    def write() -> UOp:
        thread, pieces = UOp.special(SIMD_WIDTH, "lidx0"), nest.blocks(tile)

        def places(member: dict[UOp, int] | Places) -> Places:
            """Rows of a tile lie far apart, so that each goes on from the last block's."""
            return pieces | {a: pieces[a] + i * (size(a) // tile[a]) for a, i in member.items()}

        turns = {
            a: nest.loop(Cover(size(a), SIMD_WIDTH).pieces, AxisType.REDUCE) for a in axes.values()
        }
        loops = {axis: nest.loop(held) for axis, held in tile.items()}
        parts, stores = {}, []
        for number, (each, axis) in enumerate(axes.items()):
            parts[each] = memory(
                prod(tile.values()) * SIMD_WIDTH, each.dtype, number, AddrSpace.LOCAL
            )
            part = thread_part(each, axis, turns[axis], thread)
            stores += [
                parts[each].index(thread + i * SIMD_WIDTH).store(placed(part, places(member)))
                for i, member in enumerate(members(tile))
            ]
        other, met = nest.loop(SIMD_WIDTH, AxisType.REDUCE), ended(stores, ()).barrier()
        index = flat(loops.values()) * SIMD_WIDTH + other
        wholes = {e: parts[e].after(met).index(index).reduce(other, arg=e.arg) for e in axes}
        store = gated(placed(nest.store, places(loops) | wholes), thread < 1)
        return ended([store], loops.values())

    loads = cost_of(costs, tile) * distance(nest)
    return nest.offer("rows", loads + SIMD_WIDTH * COMBINING * len(axes), write)


def thread_part(reduction: UOp, axis: UOp, turn: UOp, thread: UOp) -> UOp:
    """The reduction of one thread's terms along `axis`."""
    term, op, cover = reduction.src[0], reduction.arg[0], Cover(size(axis), SIMD_WIDTH)
    unrolled = branching(term, reduction.src[1:])
    place = {axis: cover.start(turn) + thread}
    term, *rest = (
        placed(term, place | {each: each.const_like(i) for each, i in member.items()})
        for member in members(unrolled)
    )
    term = first_term(term, op) if rest else term
    for each in rest:
        term = term.alu(op, each)
    if (owned := cover.owns(turn, thread)) is not None:
        term = owned.where(term, term.const_like(identity_element(op, term.dtype)))
    return summed(term, (a for a in (*reduction.src[1:], turn) if a not in {axis, *unrolled}), op)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    nest = Nest(kernel, chip)
    if not kernel.reads:  # a fill or a count, which compilers vectorise as it is
        return
    yield from (columns(nest, axis) for axis in reversed(nest.outputs) if fits_simd(axis))
    if nest.reduces and (axes := densest_axes(nest)):
        yield rows(nest, axes)

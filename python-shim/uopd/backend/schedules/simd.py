"""Schedules a kernel for the CPU, with a SIMD group's threads along one of its axes.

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
IN_FLIGHT = 4  # so many sums hide the latency of adding
LONG_SUM = 256  # terms, from which that latency matters
SHARED_WORK = 1 << 16  # terms, above which a tile must leave a block for every core
WORTHWHILE = 0.8  # a larger tile must cut the cost to this

Costs = dict[UOp, float]  # of each access, for a SIMD group's worth of results


def cost_of(costs: Costs, tile: Held) -> float:
    """Returns the cost for each result of a tile. They share what does not vary along the tile."""
    return sum(
        cost / prod(held for axis, held in tile.items() if axis not in access.ranges)
        for access, cost in costs.items()
    )


def distance(nest: Nest) -> float:
    """Returns the cost of loading a term. Many blocks read the terms of a matmul, and none keeps
    them in the first cache."""
    kernel = nest.kernel
    terms = (read for read in kernel.reads if kernel.terms(read) > 1)
    reuse = min((kernel.work // points(read.ranges) for read in terms), default=0)
    return FAR if reuse > MOST_HELD else 1


def best_tile(nest: Nest, costs: Costs, room: Held, tile: Held, least: int) -> Held:
    """Grows `tile` for as long as it pays, and if sums are long, to `least` results."""
    longest = max(nest.accesses.values())
    shared = prod(room.values()) * longest > SHARED_WORK
    most = min(MOST_HELD, prod(room.values()) // nest.chip.workgroups) if shared else MOST_HELD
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
    """Returns a tile of the short axes that choose between values, as after a stack. A thread that
    holds them whole has no choice to make."""
    wheres = (uop for uop in value.backward_slice_with_self if uop.op is Ops.WHERE)
    choosing = {axis for where in wheres for axis in where.src[0].ranges}
    tile: Held = {}
    for axis in axes:
        if axis in choosing and is_fixed(axis) and prod(tile.values()) * size(axis) <= IN_FLIGHT:
            tile[axis] = size(axis)
    return tile


def columns(nest: Nest, axis: UOp) -> Candidate:
    goes_wide = not nest.reduces and size(axis) % WIDE_SIMD_WIDTH == 0
    width = WIDE_SIMD_WIDTH if goes_wide else SIMD_WIDTH
    costs = {each: float(count * access_cost(each, axis)) for each, count in nest.accesses.items()}
    room = {each: size(each) for each in nest.outputs if is_fixed(each)}
    room[axis] = 1 if size(axis) % width else size(axis) // width
    # A sum down columns takes from each row as much as it can, since the next is far away.
    tile = best_tile(nest, costs, room, branching(nest.store, nest.outputs), MOST_HELD)

    def write() -> UOp:
        thread = UOp.special(width, "lidx0")
        cover = Cover(size(axis), width * tile.get(axis, 1))
        pieces = nest.blocks(tile | {axis: cover.width})
        first = pieces | {each: pieces[each] * held for each, held in tile.items()}
        first[axis] = cover.start(pieces[axis]) + thread
        stores = []
        for member in members(tile):
            moved = {
                each: first[each] + step * (width if each is axis else 1)
                for each, step in member.items()
            }
            store = placed(nest.store, first | moved)
            stores.append(gated(store, cover.owns(pieces[axis], thread)))
        return ended(stores, ())

    return nest.offer("columns", cost_of(costs, tile) * waste(axis) * distance(nest), write)


def densest_axes(nest: Nest) -> dict[UOp, UOp] | None:
    """Returns the axis along which threads would share each reduction, or None if they cannot."""

    def cost_along(axis: UOp) -> float:
        return waste(axis) * sum(access_cost(access, axis) for access in nest.accesses)

    found = {}
    for each in nest.reduces:
        axes = each.src[1:]
        others = (other.src[1:] for other in nest.reduces if other.src[1:] != axes)
        tangled = not set(axes).isdisjoint(itertools.chain(*others))
        if tangled or any(uop.op is Ops.REDUCE for uop in each.backward_slice):
            return None
        choices = list(filter(fits_simd, reversed(axes)))
        if not choices:
            return None
        found[each] = min(choices, key=cost_along)
    return found


def rows(nest: Nest, axes: dict[UOp, UOp]) -> Candidate:
    costs = {}
    for access, count in nest.accesses.items():
        along = [axes[each] for each in axes if not access.ranges.keys().isdisjoint(each.src[1:])]
        once = access_cost(access, along[0]) * waste(along[0]) if along else SIMD_WIDTH
        costs[access] = count * once
    room = {axis: size(axis) for axis in nest.outputs if is_fixed(axis)}
    tile = best_tile(nest, costs, room, {}, IN_FLIGHT)

    def write() -> UOp:
        thread = UOp.special(SIMD_WIDTH, "lidx0")
        pieces = nest.blocks(tile)

        def places(member: dict[UOp, int] | Places) -> Places:
            """Places the rows of a tile far apart, so that each goes on from the last block's."""
            return pieces | {
                axis: pieces[axis] + step * (size(axis) // tile[axis])
                for axis, step in member.items()
            }

        turns = {
            axis: nest.loop(Cover(size(axis), SIMD_WIDTH).pieces, AxisType.REDUCE)
            for axis in axes.values()
        }
        loops = {axis: nest.loop(held) for axis, held in tile.items()}
        cells = prod(tile.values()) * SIMD_WIDTH
        parts = {}
        stores: dict[UOp, list[UOp]] = {axis: [] for axis in turns}
        for number, (each, axis) in enumerate(axes.items()):
            parts[each] = memory(cells, each.dtype, number, AddrSpace.LOCAL)
            part = thread_part(each, axis, turns[axis], thread)
            for row, member in enumerate(members(tile)):
                cell = parts[each].index(thread + row * SIMD_WIDTH)
                stores[axis].append(cell.store(placed(part, places(member))))
        other = nest.loop(SIMD_WIDTH, AxisType.REDUCE)
        # One for each loop, since for every sum tinygrad searches all that comes before it.
        barriers = {axis: ended(own, ()).barrier() for axis, own in stores.items()}
        index = flat(loops.values()) * SIMD_WIDTH + other
        wholes = {
            each: parts[each].after(barriers[axis]).index(index).reduce(other, arg=each.arg)
            for each, axis in axes.items()
        }
        store = gated(placed(nest.store, places(loops) | wholes), thread < 1)
        return ended([store], loops.values())

    loads = cost_of(costs, tile) * distance(nest)
    return nest.offer("rows", loads + SIMD_WIDTH * COMBINING * len(axes), write)


def thread_part(reduction: UOp, axis: UOp, turn: UOp, thread: UOp) -> UOp:
    """Returns the reduction of one thread's terms along `axis`."""
    term, op = reduction.src[0], reduction.arg[0]
    cover = Cover(size(axis), SIMD_WIDTH)
    unrolled = branching(term, reduction.src[1:])
    place = {axis: cover.start(turn) + thread}
    term, *rest = (
        placed(term, place | {each: each.const_like(step) for each, step in member.items()})
        for member in members(unrolled)
    )
    term = first_term(term, op) if rest else term
    for each in rest:
        term = term.alu(op, each)
    owned = cover.owns(turn, thread)
    if owned is not None:
        term = owned.where(term, term.const_like(identity_element(op, term.dtype)))
    loops = [loop for loop in (*reduction.src[1:], turn) if loop not in {axis, *unrolled}]
    return summed(term, loops, op)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    nest = Nest(kernel, chip)
    if not kernel.reads:  # a fill or a count, which compilers vectorise as it is
        return
    yield from (columns(nest, axis) for axis in reversed(nest.outputs) if fits_simd(axis))
    axes = densest_axes(nest)
    if axes:
        yield rows(nest, axes)

"""Schedules a contraction for the CPU, in register tiles and cache blocks.

Each thread holds columns of the result. It first copies a stretch of their terms from one operand
to private memory, where a gang's lie side by side as a panel, whatever the layout, dtype or fused
work that they came from. Many rows of the other operand then stream past that panel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import is_fixed, points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.schedules.cost import TRANSCENDENTAL, Candidate
from uopd.backend.schedules.gang import (
    GANG,
    UNSURE,
    WIDE_GANG,
    Cover,
    Held,
    Nest,
    Places,
    access_cost,
    ended,
    flat,
    gated,
    members,
    memory,
    placed,
    real,
    summed,
    waste,
)

# A gang's panel and sums fit in the first cache, and a thread's in its private memory.
PANEL_ROWS = PANEL_TERMS = 256
LEAST_REUSE = LEAST_TERMS = 16  # with fewer rows or terms, a panel does not repay its copying


def operands(reduction: UOp) -> tuple[UOp, UOp] | None:
    """The factors of a contraction. As on matrix units, they are widened before they multiply."""
    product = reduction.src[0]
    if product.op is Ops.CAST and product.src[0].dtype in (dtypes.half, dtypes.bfloat16):
        product = product.src[0]
    plain = all(map(is_fixed, reduction.src[1:])) and reduction.dtype is dtypes.float32
    if not plain or reduction.arg[0] is not Ops.ADD or product.op is not Ops.MUL:
        return None
    return product.src[0].cast(reduction.dtype), product.src[1].cast(reduction.dtype)


def value_cost(value: UOp, axis: UOp) -> float:
    costs = {Ops.CONST: 0, Ops.PARAM: 0, Ops.RANGE: 0} | TRANSCENDENTAL
    steps = value.toposort(lambda u: u.op is not Ops.INDEX)
    loads = {u for step in steps for u in step.src if u.op is Ops.INDEX} if steps else {value}
    return sum(costs.get(step.op, 1) for step in steps) + sum(
        access_cost(load, axis) + UNSURE * (load.src[1].op is Ops.WHERE) for load in loads
    )


def exact_part(count: int, most: int) -> int:
    return next(part for part in range(most, 0, -1) if count % part == 0)


def row_part(count: int, most: int) -> int:
    """If no large part divides the rows, parts overlap a little."""
    exact = exact_part(count, most)
    return exact if 2 * exact > most else ceildiv(count, ceildiv(count, most))


def term_part(count: int, most: int) -> int:
    """If no large part divides the terms, a few are left over."""
    exact = exact_part(count, most)
    return exact if 2 * exact > most or most < PANEL_TERMS else count // ceildiv(count, most)


def inner_parts(counts: Held, most: int, part_of: Callable[[int, int], int]) -> Held:
    """A part of each axis, with the innermost served first. Their product is at most `most`."""
    parts = {}
    for axis in reversed(counts):
        parts[axis] = part_of(counts[axis], most)
        most //= parts[axis]
    return {axis: parts[axis] for axis in counts}


def row_tile(axes: Sequence[UOp], columns: int) -> Held:
    """Eight to twelve sums, along the axis on which the least is done twice."""
    heights = (4, 5, 6, 3) if columns > 1 else (8, 6, 5, 4, 3)
    choices = [(axis, n) for axis in reversed(axes) for n in heights if n <= size(axis)]
    return dict(sorted(choices, key=lambda each: waste(*each) * (1 + (each[1] < 4)))[:1])


class Panels:
    """A contraction whose `packed` operand varies along `axis`, and whose `streamed` does not."""

    def __init__(self, nest: Nest, streamed: UOp, packed: UOp, axis: UOp) -> None:
        self.nest, self.streamed, self.packed, self.axis = nest, streamed, packed, axis
        self.reduction = nest.reduces[0]
        self.terms = inner_parts(
            {a: size(a) for a in self.reduction.src[1:]}, PANEL_TERMS, term_part
        )
        width, self.held = min(
            (each for each in ((WIDE_GANG, 2), (GANG, 2), (GANG, 1)) if prod(each) <= size(axis)),
            key=lambda each: waste(axis, prod(each)) * (1 + 1 / prod(each)),
        )
        self.thread, self.cover = UOp.special(width, "lidx0"), Cover(size(axis), width * self.held)
        row_axes = [a for a in nest.outputs if is_fixed(a) and a not in packed.ranges]
        self.tile = row_tile(row_axes, self.held)
        self.tiles = {a: Cover(size(a), self.tile.get(a, 1)).pieces for a in row_axes}
        fair = nest.kernel.results // (self.cover.width * nest.cores)
        height = prod(self.tile.values())
        most = min(max(fair, 2 * LEAST_REUSE), PANEL_ROWS)
        self.rounds = inner_parts(self.tiles, most // height, row_part)
        self.rows = prod(self.rounds.values()) * height

    def candidates(self) -> Iterator[Candidate]:
        if self.rows < LEAST_REUSE or prod(self.terms.values()) < LEAST_TERMS:
            return
        per_term = value_cost(self.streamed, self.axis) / self.held
        per_term += value_cost(self.packed, self.axis) / self.rows + 1 / prod(self.tile.values())
        per_result = access_cost(self.nest.store.src[0], self.axis) + 2
        cost = per_term * points(self.terms) * GANG / size(self.thread) + per_result
        yield self.nest.offer("panels", cost * waste(self.axis, self.cover.width), self.write)

    def write(self) -> UOp:
        nest, dtype = self.nest, self.reduction.dtype
        spans = {axis: n * self.tile.get(axis, 1) for axis, n in self.rounds.items()}
        self.pieces = nest.blocks(spans | {self.axis: self.cover.width})
        chunks = {axis: nest.loop(size(axis) // n) for axis, n in self.terms.items()}
        panel = memory(prod(self.terms.values()) * self.held, dtype, 0, AddrSpace.REG)
        sums = memory(self.rows * self.held, dtype, 1, AddrSpace.REG)  # which start as zeros
        panel = panel.after(self.pack(panel, chunks))
        return self.store(sums.after(self.multiply(panel, sums, chunks)))

    def column(self, held: UOp | int) -> Places:
        first = self.cover.start(self.pieces[self.axis]) + self.thread
        return self.pieces | {self.axis: first + held * size(self.thread)}

    def row_pieces(self, rounds: Places) -> Places:
        return {
            axis: Cover(self.tiles[axis], count).start(self.pieces[axis]) + rounds[axis]
            for axis, count in self.rounds.items()
        }

    def row(self, rounds: Places, member: dict[UOp, int] | Places) -> Places:
        places = self.row_pieces(rounds)
        for axis, offset in member.items():
            places[axis] = Cover(size(axis), self.tile[axis]).start(places[axis]) + offset
        return places

    def term(self, chunks: Places, kind: AxisType) -> tuple[Places, list[UOp]]:
        loops = [self.nest.loop(count, kind) for count in self.terms.values()]
        steps = zip(self.terms.items(), loops, strict=True)
        return {axis: chunks[axis] * count + loop for (axis, count), loop in steps}, loops

    def pack(self, panel: UOp, chunks: Places) -> UOp:
        term, loops = self.term(chunks, AxisType.LOOP)
        stores = (
            panel.index(flat(loops) * self.held + i).store(
                placed(self.packed, self.column(i) | term)
            )
            for i in range(self.held)
        )
        return ended(stores, loops)

    def multiply(self, panel: UOp, sums: UOp, chunks: Places) -> UOp:
        rounds = {axis: self.nest.loop(count) for axis, count in self.rounds.items()}
        term, loops = self.term(chunks, AxisType.REDUCE)
        outer = real([*chunks.values(), *rounds.values()])
        first = flat(rounds.values()) * (prod(self.tile.values()) * self.held)
        stores: list[UOp] = []
        for member in members(self.tile):
            streamed = placed(self.streamed, self.pieces | self.row(rounds, member) | term)
            for i in range(self.held):
                product = streamed * panel.index(flat(loops) * self.held + i)
                cell = sums.after(*outer).index(first + len(stores))
                stores.append(cell.store(cell + summed(product, loops, Ops.ADD)))
        return ended(stores, outer)

    def leftovers(self) -> Iterator[UOp]:
        """Sums of the few terms that come after an axis's last whole part."""
        spans = {axis: (0, size(axis)) for axis in self.terms}
        for axis, part in self.terms.items():
            whole = size(axis) // part * part
            if whole < size(axis):
                rest = spans | {axis: (whole, size(axis) - whole)}
                loops = {a: self.nest.loop(n, AxisType.REDUCE) for a, (_, n) in rest.items()}
                term = {a: loops[a] + start for a, (start, _) in rest.items()}
                yield summed(placed(self.streamed * self.packed, term), loops.values(), Ops.ADD)
            spans[axis] = 0, whole

    def store(self, sums: UOp) -> UOp:
        rounds = {axis: self.nest.loop(count) for axis, count in self.rounds.items()}
        member = {axis: self.nest.loop(count) for axis, count in self.tile.items()}
        loops = [*rounds.values(), *member.values(), held := self.nest.loop(self.held)]
        places = self.column(held) | self.row(rounds, member)
        whole = sum((placed(each, places) for each in self.leftovers()), sums.index(flat(loops)))
        gates = [self.cover.owns(self.pieces[self.axis], held * size(self.thread) + self.thread)]
        for axis, count in self.rounds.items():
            gates.append(Cover(self.tiles[axis], count).owns(self.pieces[axis], rounds[axis]))
        for axis, count in self.tile.items():
            gates.append(Cover(size(axis), count).owns(self.row_pieces(rounds)[axis], member[axis]))
        store = placed(self.nest.store, places | {self.reduction: whole})
        return ended([gated(store, *gates)], loops)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    nest = Nest(kernel, chip)
    factors = operands(nest.reduces[0]) if len(nest.reduces) == 1 else None
    for streamed, packed in (factors, factors[::-1]) if factors else ():
        for axis in reversed(nest.outputs):
            own = axis in packed.ranges and axis not in streamed.ranges
            if own and is_fixed(axis) and size(axis) >= WIDE_GANG:
                yield from Panels(nest, streamed, packed, axis).candidates()

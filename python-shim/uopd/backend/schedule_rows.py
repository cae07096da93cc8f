"""Schedules reductions that are bound by memory or latency: matrix-vector products, norms, the
parts of a softmax or an argmax, and decode attention.

Several threads share each result. They read neighbouring vectors of its input, and combine their
parts by shuffles within a wave, and through local memory between waves. There are as many as it
takes to fill the chip, so that a small reduction is one trip to memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from math import prod

from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, Ops, UOp, graph_rewrite, identity_element
from tinygrad.uop.symbolic import symbolic

from uopd.backend.indices import symbolic_divisions

WAVE = 32
WORKGROUP = 512
VECTOR_BYTES = 16
MOST_REUSE = 8  # an input that is read more often than this wants tiles, unless it is small
SMALL_WORK = 32  # terms for each of the chip's threads
NEARLY = 1.1  # work this much short of filling the chip counts as filling it
LATENT_LOADS = 8  # a thread has this many in flight for the price of one


@dataclass
class Shape:
    """How threads share the work. `axis` is the one output axis that is split."""

    width: int = 1  # terms in a thread's load
    splits: int = 1  # threads that share a result
    axis: UOp | None = None
    across: int = 1  # results along `axis` that a wave's threads hold side by side
    held: int = 1  # results along `axis` that one thread holds
    columns: bool = False  # neighbouring threads hold neighbouring results, not parts of one

    @property
    def lanes(self) -> int:
        """The splits within one wave."""
        return min(self.splits, WAVE // self.across)


def size(axis: UOp) -> int:
    return int(axis.vmax) + 1


def chip_threads(renderer: Renderer) -> int:
    """How many threads the worker runs at once."""
    return int(vars(renderer)["workgroups"]) * WORKGROUP


def is_fixed(axis: UOp) -> bool:
    return axis.src[0].op is Ops.CONST


def slope(index: UOp, axis: UOp) -> float:
    """About how far `index` moves with one step along `axis`."""
    if index is axis or axis not in index.ranges:
        return float(index is axis)
    first = slope(index.src[0], axis)
    if index.op is Ops.ADD:
        return first + slope(index.src[1], axis)
    if index.op is Ops.MUL:
        return abs(first * index.src[1].vmax + slope(index.src[1], axis) * index.src[0].vmax)
    if index.op is Ops.FLOORDIV:
        return first / max(float(index.src[1].vmax), 1)
    if index.op is Ops.WHERE:
        return max(slope(branch, axis) for branch in index.src[1:])
    return float(index.op is Ops.INDEX) * VECTOR_BYTES or first


def power_below(limit: float) -> int:
    return 1 << max(int(limit).bit_length() - 1, 0)


def dividing_power(count: int, limit: float) -> int:
    return min(count & -count, power_below(limit))


class Reduction:
    """A kernel whose reductions lie side by side."""

    def __init__(self, k: Scheduler, stores: tuple[UOp, ...], reduces: list[UOp]) -> None:
        self.k, self.stores, self.reduces = k, stores, reduces
        self.chip = chip_threads(k.ren)
        self.outputs = k.ranges_of(AxisType.GLOBAL)
        self.results = prod(map(size, self.outputs))
        self.length = max(prod(map(size, each.src[1:])) for each in reduces)
        summed = {axis for each in reduces for axis in each.src[1:]}
        self.reads = [read for read in k.bufs if not summed.isdisjoint(read.ranges)]
        self.stream = max(self.reads, key=footprint, default=stores[0].src[0])
        # Reductions that need no other are at depth 0. Those of one depth can share a loop.
        self.depth: dict[UOp, int] = {}
        for each in reduces:
            inner = [self.depth[u] + 1 for u in each.backward_slice if u.op is Ops.REDUCE]
            self.depth[each] = max(inner, default=0)
        self.dependent = any(self.depth.values())
        self.around: list[UOp] = []  # the axes of blocks and threads
        self.turns: dict[tuple[UOp, int], UOp] = {}
        self.shared = [axis for axis in self.outputs if axis not in self.stream.ranges]

    def axes_of(self, each: UOp) -> list[UOp]:
        """The axes that it sums over, from where its input is densest to a symbolic one."""
        reads = [read for read in self.reads if not set(each.src[1:]).isdisjoint(read.ranges)]
        index = max(reads, key=footprint, default=self.stream).src[1]
        steps = {axis: slope(index, axis) or float("inf") for axis in each.src[1:]}
        return sorted(steps, key=lambda axis: (not is_fixed(axis), steps[axis]))

    def width_of(self, each: UOp, most: int) -> int:
        densest = self.axes_of(each)[0]
        return dividing_power(size(densest), most) if is_fixed(densest) else 1

    def shape(self) -> Shape | None:
        reuse = prod(map(size, self.shared))
        small = self.results * self.length <= SMALL_WORK * self.chip
        if reuse > MOST_REUSE and not small and self.results * MOST_REUSE > self.chip:
            return None
        steps = {axis: slope(self.stream.src[1], axis) for axis in self.stream.ranges}
        densest = min(filter(steps.__getitem__, steps), key=steps.__getitem__, default=None)
        vector = VECTOR_BYTES // self.stream.dtype.itemsize
        if densest in self.outputs and is_fixed(densest):
            return self.by_columns(densest, vector if steps[densest] == 1 else 1)
        return self.by_rows(vector if densest is not None and steps[densest] <= 1 else 1)

    def splits(self, threads: int, loads: int, across: int, latent: int) -> int:
        """As many as the chip has room for. Going beyond a wave costs a barrier, which is worth it
        only to save a thread more than `latent` loads."""
        beyond = 0 if self.dependent else power_below((2 * loads - 1) / latent)
        most = min(max(WAVE // across, beyond), WORKGROUP // across)
        return power_below(min(self.chip / threads, 2 * loads - 1, most))

    def by_columns(self, axis: UOp, vector: int) -> Shape:
        work = self.results * self.length / self.chip
        held = dividing_power(size(axis), min(vector, work))
        # A small input stays in cache, so it may be read in pieces of less than a sector.
        sector = 2 * VECTOR_BYTES // self.stream.dtype.itemsize if work > SMALL_WORK else 1
        wanted = max(sector / held, self.results * WAVE / held / self.chip)
        across = dividing_power(size(axis) // held, min(wanted, WAVE))
        splits = self.splits(self.results // held, self.length, across, 2 * LATENT_LOADS)
        if 1 < splits < WAVE // across:  # shuffles need whole waves
            across = dividing_power(size(axis) // held, WAVE // splits)
            splits = WAVE // across
        return Shape(1, splits, axis, across, held, columns=True)

    def by_rows(self, vector: int) -> Shape:
        width = max(self.width_of(each, vector) for each in self.reduces)
        loads = self.length // width
        splits = self.splits(self.results, loads, 1, LATENT_LOADS)
        if splits < WAVE:  # then whole cache lines matter more than a last thread
            splits = max(
                splits, dividing_power(loads, WAVE), min(power_below(loads / 2), WAVE // 4)
            )
        fixed = [axis for axis in self.outputs if is_fixed(axis)]
        sharing = [axis for axis in fixed if axis in self.shared]
        sharing += [
            axis for axis in fixed[::-1] if any(axis not in read.ranges for read in self.reads)
        ]
        axis = next((axis for axis in sharing + fixed[::-1] if size(axis) % 2 == 0), None)
        if axis is None:
            return Shape(width, WAVE if 1 < splits < WAVE else splits)
        across = dividing_power(size(axis), WAVE // splits) if splits > 1 else 1
        splits = max(splits, WAVE // across) if splits > 1 else 1
        most_held = MOST_REUSE if axis in self.shared else 4 if axis in sharing else 1
        rounds = NEARLY * self.results * splits / self.chip
        return Shape(
            width,
            splits,
            axis,
            across,
            dividing_power(size(axis) // across, min(most_held, rounds)),
        )

    def rewrite(self, shape: Shape) -> UOp:
        def threads(count: int, kind: AxisType = AxisType.LOCAL) -> UOp:
            axis: UOp = UOp.range(count, next(self.k.opt_range), kind)
            return axis if count > 1 else axis.const_like(0)

        # Thread axes are numbered in the order that they are made, the fastest first.
        column = threads(shape.across) if shape.columns else None
        lane = threads(shape.lanes)
        across = threads(shape.across) if column is None else column
        wave = threads(shape.splits // shape.lanes, AxisType.GROUP_REDUCE)
        outputs, axis = list(self.outputs), shape.axis
        if axis is not None:
            rest = axis.replace(src=(UOp.const(size(axis) // shape.across // shape.held),))
            outputs[outputs.index(axis)] = rest
        self.around = [
            each for each in (*outputs, lane, across, wave) if each.op is Ops.RANGE and each.vmax
        ]
        shared: dict[UOp, UOp] = {}
        for each in self.reduces:
            shared[each] = self.share(
                each, each.src[0].substitute(shared, walk=True), shape, lane, wave
            )
        stores = [store.substitute(shared, walk=True) for store in self.stores]
        if axis is not None:
            first = (rest * shape.across + across) * shape.held
            held = [{axis: first + i} for i in range(shape.held)]
            stores = [store.substitute(place, walk=True) for store in stores for place in held]
        ended = [axis for axis in (*outputs, lane, across) if axis.op is Ops.RANGE]
        ast: UOp = self.k.ast.replace(src=(UOp.group(*stores).end(*ended),))
        return ast

    def share(self, each: UOp, term: UOp, shape: Shape, lane: UOp, wave: UOp) -> UOp:
        """The reduction, with this thread taking every `splits`th vector of its terms."""
        op, axes, width = each.arg[0], self.axes_of(each), self.width_of(each, shape.width)
        loads = (UOp.const(1).uprod(*(axis.src[0] for axis in axes)) // width).simplify()
        count = ((loads + shape.splits - 1) // shape.splits).simplify()
        fresh = UOp.range(count, next(self.k.opt_range), AxisType.REDUCE)
        turn = self.turns.setdefault((count, self.depth[each]), fresh)
        load = turn * shape.splits + wave * shape.lanes + lane
        # Past the end it reads what is there from the start, and throws that away.
        rest, positions = load % int(loads.vmax), {}
        for axis in axes:
            step = width if axis is axes[0] else 1
            positions[axis] = rest % (size(axis) // step) * step
            rest //= size(axis) // step
        terms = [
            term.substitute({**positions, axes[0]: positions[axes[0]] + i}, walk=True)
            for i in range(width)
        ]
        part = reduce(lambda a, b: a.alu(op, b), terms)
        if loads.divides(shape.splits) is None:
            part = (load < loads).where(part, part.const_like(identity_element(op, each.dtype)))
        if (
            count.vmax > 1
            and len(self.reduces) > 1
            and any(axis not in term.ranges for axis in self.outputs)
        ):
            # tinygrad joins only the loops of terms that depend on the same axes.
            part = custom(part, ("within",), *self.around)
        part = part.reduce(turn, arg=each.arg)
        stride = shape.across if shape.columns else 1
        for bit in range(shape.lanes.bit_length() - 1):
            part = part.alu(op, custom(part, ("shuffle", stride << bit)))
        whole: UOp = part.reduce(wave, arg=each.arg) if wave.op is Ops.RANGE else part
        return whole


def custom(value: UOp, kind: tuple[object, ...], *axes: UOp) -> UOp:
    """One of text.py's own ops. tinygrad loads a value only for an op that it knows, so the value
    goes by way of another dtype."""
    if value.dtype is dtypes.bool:
        return custom(value.cast(dtypes.uint8), kind, *axes).cast(dtypes.bool)
    integers = dtypes.sints if value.dtype in dtypes.uints else dtypes.uints
    bits = value.bitcast(next(each for each in integers if each.itemsize == value.dtype.itemsize))
    return UOp(Ops.CUSTOM, bits.dtype, (bits, *axes), kind).bitcast(value.dtype)


def footprint(read: UOp) -> int:
    """About how many bytes are read through an index, in all."""
    return int(min(prod(map(size, read.ranges)), read.src[0].max_numel()) * read.dtype.itemsize)


def plain_stores(k: Scheduler) -> tuple[UOp, ...]:
    """The stores of a kernel whose results are all independent, and else none."""
    last = k.ast.src[0] if len(k.ast.src) == 1 else k.ast
    effect = last.src[0] if last.op is Ops.END else last
    stores = effect.src if effect.op is Ops.GROUP else (effect,)
    within = [u for store in stores for u in store.backward_slice]
    plain = (
        all(store.op is Ops.STORE and {*store.ranges} == {*effect.ranges} for store in stores)
        and all(u.op not in (Ops.STORE, Ops.END, Ops.SPECIAL) for u in within)
        and {u.arg[-1] for u in within if u.op is Ops.RANGE} <= {AxisType.GLOBAL, AxisType.REDUCE}
    )
    return stores if plain else ()


def lie_apart(reduces: list[UOp]) -> bool:
    """Whether each runs once for a result, over axes of which at most one is symbolic."""
    for each in reduces:
        axes = each.src[1:]
        if not axes or any(axis.op is not Ops.RANGE or axis.src[0].ranges for axis in axes):
            return False
        inside = any(axis.arg[-1] is AxisType.REDUCE for axis in each.ranges)
        if inside or each.dtype in dtypes.weaks or sum(not is_fixed(axis) for axis in axes) > 1:
            return False
    return True


def nests_safely(reduction: UOp) -> bool:
    """tinygrad simplifies an index by its gate, and a value that has no loads by the condition that
    selects it. What holds for one thread must not so reach an inner reduction, which all share."""

    def has(uop: UOp, op: Ops) -> bool:
        return bool(uop.op_in_backward_slice_with_self(op))

    return not has(reduction.src[0], Ops.REDUCE) or not any(
        has(u, Ops.REDUCE) if u.op is Ops.INDEX else u.op is Ops.REDUCE and not has(u, Ops.INDEX)
        for u in reduction.backward_slice
    )


def choose(k: Scheduler) -> Scheduler | None:
    if not k.reduceops:
        return None
    if any(u.op is Ops.FLOORMOD and u.src[1].op is not Ops.CONST for u in k.ast.backward_slice):
        k = Scheduler(graph_rewrite(k.ast, symbolic + symbolic_divisions), k.ren)
    reduces, stores = [u for u in k.ast.toposort() if u.op is Ops.REDUCE], plain_stores(k)
    if not (stores and reduces and lie_apart(reduces) and all(map(nests_safely, reduces))):
        return None
    reduction = Reduction(k, stores, reduces)
    shape = reduction.shape()
    return Scheduler(reduction.rewrite(shape), k.ren) if shape else None

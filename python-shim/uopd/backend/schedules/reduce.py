"""Schedules reductions that are bound by memory or latency: GEMVs, norms, the parts of a softmax or
an argmax, and decode attention.

Several threads share each result. They read neighbouring vectors of its input, and combine their
parts by shuffles within a wave, and through local memory between waves. There are as many as it
takes to fill the chip, so that a small reduction is one trip to memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

from uopd.backend.analysis.axes import (
    densest,
    footprint,
    is_always_inside,
    is_fixed,
    points,
    size,
    spacing,
)
from uopd.backend.analysis.chip import (
    LINE_BYTES,
    LOCAL_BYTES,
    SECTOR_BYTES,
    THREADS,
    VECTOR_BYTES,
    WAVE,
    Chip,
)
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, nests_safely
from uopd.backend.analysis.numbers import custom, first_term
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Candidate, Phase

MOST_REUSE = 8  # an input that is read more often than this wants a matmul, unless it is small
SMALL_WORK = 32  # terms for each of the chip's threads
NEARLY = 1.1  # work this much short of filling the chip counts as filling it
LATENT_LOADS = 8  # a thread has this many in flight for the price of one


@dataclass
class Shape:
    """A shape says how threads share the work. `axis` is the one output axis that is split."""

    width: int = 1  # terms in a thread's load
    splits: int = 1  # threads that share a result
    axis: UOp | None = None
    across: int = 1  # results along `axis` that a wave's threads hold side by side
    held: int = 1  # results along `axis` that one thread holds
    columns: bool = False  # neighbouring threads hold neighbouring results, not parts of one

    @property
    def lanes(self) -> int:
        """Counts the threads that share a result within one wave."""
        return min(self.splits, WAVE // self.across)


def power_below(limit: float) -> int:
    """Returns the largest power of two that is at most `limit`, or else 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def dividing_power(count: int, limit: float) -> int:
    """Returns the largest power of two that divides `count` and is at most `limit`, or else 1."""
    return min(count & -count, power_below(limit))


class Reduction:
    """Chooses a shape for a kernel whose reductions lie side by side, and rewrites it to that."""

    def __init__(self, kernel: Kernel, chip_threads: int) -> None:
        self.kernel = kernel
        self.chip_threads = chip_threads
        self.numbers = kernel.new_numbers()
        self.outputs, self.results, self.length = kernel.axes, kernel.results, kernel.length
        reduces = self.reduces = kernel.reductions
        summed = {axis for each in reduces for axis in each.src[1:]}
        self.reads = [read for read in kernel.reads[::-1] if not summed.isdisjoint(read.ranges)]
        self.largest_read = max(self.reads, key=footprint, default=kernel.target)
        # Reductions that need no other are at depth 0. Those of one depth can share a loop.
        self.depth: dict[UOp, int] = {}
        for each in reduces:
            inner = [self.depth[uop] + 1 for uop in each.backward_slice if uop.op is Ops.REDUCE]
            self.depth[each] = max(inner, default=0)
        self.dependent = any(self.depth.values())
        self.around: list[UOp] = []  # the axes of blocks and threads
        self.turns: dict[tuple[UOp, int], UOp] = {}
        self.shared = [axis for axis in self.outputs if axis not in self.largest_read.ranges]

    def axes_of(self, each: UOp) -> list[UOp]:
        """Returns a reduction's axes, from where its input is densest to a symbolic one."""
        reads = [read for read in self.reads if not set(each.src[1:]).isdisjoint(read.ranges)]
        read = max(reads, key=footprint, default=self.largest_read)
        return sorted(each.src[1:], key=lambda axis: (not is_fixed(axis), spacing(read, axis)))

    def width_of(self, each: UOp, most: int) -> int:
        first = self.axes_of(each)[0]
        return dividing_power(size(first), most) if is_fixed(first) else 1

    def along(self, shape: Shape) -> UOp | None:
        """Returns the axis in which neighbouring threads differ."""
        return shape.axis if shape.columns else densest(self.largest_read)

    def shape(self) -> Shape:
        reads = self.reads or [self.largest_read]
        reuse = min(points(set(self.outputs) - set(read.ranges)) for read in reads)
        small = self.results * self.length <= SMALL_WORK * self.chip_threads
        if reuse > MOST_REUSE and not small and self.results * MOST_REUSE > self.chip_threads:
            raise UnsupportedError("it reads all its inputs many times over")
        axis = densest(self.largest_read)
        if axis is None:
            return self.by_rows(1)
        step = spacing(self.largest_read, axis)
        vector = VECTOR_BYTES // self.largest_read.dtype.itemsize
        if axis in self.outputs and is_fixed(axis):
            return self.by_columns(axis, vector if step == 1 else 1)
        return self.by_rows(vector if step <= 1 else 1)

    def fitted(self, shape: Shape) -> Shape:
        """Cuts the splits to what fits in local memory, through which waves pass their parts."""
        result_bytes = sum(each.dtype.itemsize for each in self.reduces)
        most = power_below(LOCAL_BYTES / (shape.held * shape.across * result_bytes))
        return replace(shape, splits=max(shape.lanes, min(shape.splits, most)))

    def splits(self, threads: int, loads: int, across: int, latent: int) -> int:
        """Returns how many threads share a result: as many as the chip has room for. Going beyond a
        wave costs a barrier, which pays only if it saves a thread more than `latent` loads."""
        beyond = 0 if self.dependent else power_below((2 * loads - 1) / latent)
        most = min(max(WAVE // across, beyond), THREADS // across)
        return power_below(min(self.chip_threads / threads, 2 * loads - 1, most))

    def by_columns(self, axis: UOp, vector: int) -> Shape:
        """Returns a shape in which neighbouring threads hold neighbouring results along `axis`."""
        work = self.results * self.length / self.chip_threads
        held = dividing_power(size(axis), min(vector, work))
        wanted = max(self.side_by_side(work), self.results * WAVE / self.chip_threads)
        across = dividing_power(size(axis) // held, min(wanted / held, WAVE))
        splits = self.splits(self.results // held, self.length, across, 2 * LATENT_LOADS)
        if 1 < splits < WAVE // across:  # shuffles need whole waves
            across = dividing_power(size(axis) // held, WAVE // splits)
            splits = WAVE // across
        return Shape(1, splits, axis, across, held, columns=True)

    def side_by_side(self, work: float) -> float:
        """Returns how many neighbouring columns a wave should read. A small input stays in cache,
        and may be read in less than sectors. A large one comes faster in whole lines, as long as
        there are blocks enough."""
        if work <= SMALL_WORK:
            return 1
        itemsize = self.largest_read.dtype.itemsize
        for_each_block = NEARLY * self.results * THREADS / self.chip_threads
        return max(SECTOR_BYTES / itemsize, min(LINE_BYTES / itemsize, for_each_block))

    def in_lines(self, shape: Shape, phase: Phase) -> Phase:
        """Adds what it costs to read a large input in less than lines. Memory serves each piece as
        slowly as a line, and fewer bytes are on their way at once."""
        run_bytes = shape.across * shape.held * self.largest_read.dtype.itemsize
        if not shape.columns or self.results * self.length <= SMALL_WORK * self.chip_threads:
            return phase
        pieces = max(LINE_BYTES / max(run_bytes, SECTOR_BYTES), 1)
        return phase._replace(fetched_bytes=phase.fetched_bytes * pieces**2)

    def by_rows(self, vector: int) -> Shape:
        """Returns a shape in which neighbouring threads read neighbouring terms of one result."""
        width = max(self.width_of(each, vector) for each in self.reduces)
        loads = self.length // width
        splits = self.splits(self.results, loads, 1, LATENT_LOADS)
        if splits < WAVE:  # then whole cache lines matter more than a last thread
            for_lines = min(power_below(loads / 2), WAVE // 4)
            splits = max(splits, dividing_power(loads, WAVE), for_lines)
        fixed = [axis for axis in self.outputs if is_fixed(axis)]
        sharing = [axis for axis in fixed if axis in self.shared]
        sharing += [
            axis for axis in fixed[::-1] if any(axis not in read.ranges for read in self.reads)
        ]
        axis = next((axis for axis in sharing + fixed[::-1] if size(axis) % 2 == 0), None)
        if axis is None:
            return Shape(width, WAVE if 1 < splits < WAVE else splits)
        across = 1
        if splits > 1:
            across = dividing_power(size(axis), WAVE // splits)
            splits = max(splits, WAVE // across)
        if axis in self.shared:
            most_held = MOST_REUSE
        elif axis in sharing:
            most_held = 4
        else:
            most_held = 1
        rounds = NEARLY * self.results * splits / self.chip_threads
        held = dividing_power(size(axis) // across, min(most_held, rounds))
        return Shape(width, splits, axis, across, held)

    def rewrite(self, shape: Shape) -> UOp:
        def threads(count: int, kind: AxisType = AxisType.LOCAL) -> UOp:
            axis: UOp = UOp.range(count, next(self.numbers), kind)
            return axis if count > 1 else axis.const_like(0)

        # Thread axes are numbered in the order that they are made, the fastest first.
        column = threads(shape.across) if shape.columns else None
        lane = threads(shape.lanes)
        across = threads(shape.across) if column is None else column
        wave = threads(shape.splits // shape.lanes, AxisType.GROUP_REDUCE)
        outputs = list(self.outputs)
        axis = shape.axis
        if axis is not None:
            rest = axis.replace(src=(UOp.const(size(axis) // shape.across // shape.held),))
            outputs[outputs.index(axis)] = rest
        self.around = [
            each for each in (*outputs, lane, across, wave) if each.op is Ops.RANGE and each.vmax
        ]
        shared: dict[UOp, UOp] = {}
        for each in self.reduces:
            term = each.src[0].substitute(shared, walk=True)
            shared[each] = self.share(each, term, shape, lane, wave)
        stores = [store.substitute(shared, walk=True) for store in self.kernel.stores]
        if axis is not None:
            first = (rest * shape.across + across) * shape.held
            held = [{axis: first + step} for step in range(shape.held)]
            stores = [store.substitute(place, walk=True) for store in stores for place in held]
        ended = [axis for axis in (*outputs, lane, across) if axis.op is Ops.RANGE]
        ast: UOp = self.kernel.sink.replace(src=(UOp.group(*stores).end(*ended),))
        return ast

    def share(self, each: UOp, term: UOp, shape: Shape, lane: UOp, wave: UOp) -> UOp:
        """Returns the reduction, with each thread taking one in `splits` of its vectors."""
        op = each.arg[0]
        axes = self.axes_of(each)
        width = self.width_of(each, shape.width)
        loads = (UOp.const(1).uprod(*(axis.src[0] for axis in axes)) // width).simplify()
        count = ((loads + shape.splits - 1) // shape.splits).simplify()
        is_once = count.vmax == 1  # tinygrad would skip the start of a loop of one round or none
        count = count.const_like(1) if is_once else count
        fresh = UOp.range(count, next(self.numbers), AxisType.REDUCE)
        turn = self.turns.setdefault((count, self.depth[each]), fresh)
        load = turn * shape.splits + wave * shape.lanes + lane
        # Past the end it reads what is sure to be there, and throws that away.
        rest = load % int(loads.vmax) if stays_inside(each) else (load < loads).where(load, 0)
        positions = {}
        for axis in axes:
            step = width if axis is axes[0] else 1
            positions[axis] = rest % (size(axis) // step) * step
            rest //= size(axis) // step
        terms = [
            term.substitute({**positions, axes[0]: positions[axes[0]] + offset}, walk=True)
            for offset in range(width)
        ]
        part = reduce(partial(with_term, op), terms[1:], first_term(terms[0], op))
        if loads.divides(shape.splits) is None or (is_once and loads.vmin == 0):
            part = (load < loads).where(part, part.const_like(identity_element(op, each.dtype)))
        lacks_an_axis = any(axis not in term.ranges for axis in self.outputs)
        if count.vmax > 1 and len(self.reduces) > 1 and lacks_an_axis:
            # tinygrad joins only the loops of terms that depend on the same axes.
            part = custom(part, ("within",), *self.around)
        part = part.reduce(turn, arg=each.arg)
        stride = shape.across if shape.columns else 1
        for bit in range(shape.lanes.bit_length() - 1):
            part = part.alu(op, custom(part, ("shuffle", stride << bit)))
        whole: UOp = part.reduce(wave, arg=each.arg) if wave.op is Ops.RANGE else part
        return whole


def stays_inside(each: UOp) -> bool:
    """Says whether a reduction could run past a symbolic end without leaving its buffers."""
    accesses = (uop for uop in each.toposort() if uop.op is Ops.INDEX)
    return all(map(is_fixed, each.src[1:])) or all(map(is_always_inside, accesses))


def with_term(op: Ops, total: UOp, term: UOp) -> UOp:
    if op is Ops.ADD and term.op is Ops.MUL and term.dtype is dtypes.float32:
        left, right = (each.cast(term.dtype) for each in term.src)
        return left.alu(Ops.MULACC, right, total)
    return total.alu(op, term)


def lies_apart(each: UOp) -> bool:
    """Says whether a reduction runs once for a result, and has at most one symbolic axis."""
    axes = each.src[1:]
    inside = any(axis.arg[-1] is AxisType.REDUCE for axis in each.ranges)
    plain = axes and not inside and each.dtype not in dtypes.weaks
    return bool(plain) and sum(not is_fixed(axis) for axis in axes) <= 1 and nests_safely(each)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if not kernel.reductions:
        return
    if not all(map(lies_apart, kernel.reductions)):
        raise UnsupportedError("a reduction lies inside another, or has two symbolic axes")
    for each in kernel.reductions:
        if any(axis.src[0].vmin < 1 for axis in each.src[1:]) and not stays_inside(each):
            raise UnsupportedError("a reduction may be empty, with no term that is safe to read")
    reduction = Reduction(kernel, chip.threads)
    shape = reduction.fitted(reduction.shape())
    held = {shape.axis: shape.held} if shape.axis is not None else {}
    along = reduction.along(shape)
    block = shape.splits * shape.across
    work = cost.of_threads(kernel, chip, held, shape.splits, shape.width, along, block)
    work = work._replace(phases=tuple(reduction.in_lines(shape, phase) for phase in work.phases))
    yield Candidate("rows", work, partial(reduction.rewrite, shape))

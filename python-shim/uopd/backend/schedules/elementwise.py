"""Schedules large kernels in which each result is a little work: elementwise ones, transposes,
pads, pools and depthwise convolutions.

A thread takes a small box of results, with a reduction or its inner part unrolled. The builder
joins its neighbouring accesses into vectors, and reads only once what neighbouring windows share.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import GroupOp, Ops, UOp, identity_element

from uopd.backend.analysis.axes import (
    Axes,
    footprint,
    in_memory_order,
    is_fixed,
    is_window,
    points,
    size,
    slope,
    split_divided_axes,
)
from uopd.backend.analysis.chip import LINE_BYTES, SECTOR_BYTES, THREADS, VECTOR_BYTES, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOATS, first_term
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.tile import Registers
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Candidate, Phase, Work

MOST_TERMS = 128  # of a result whose reduction is unrolled whole
MOST_LOOPED_TERMS = 32  # of one round of a longer reduction
LONGEST = 8  # side of a box
MOST_POINTS = 64  # results of a thread
MOST_UNROLLED = 800  # terms of all those results
MOST_LOADED = 120  # registers that a thread loads
MOST_LOOPED_HELD = 72  # for those and its sums, if those last through a loop
IN_FLIGHT = 32  # registers that keep memory busy, if every thread is loading as many
ACCESS, GATED_ACCESS = 2, 5  # instructions
CACHED = 2  # lines of local memory that a buffer's line costs, and so does each access to one
PARTIAL = 3  # how much longer it takes to write parts of sectors

Held = Mapping[UOp, int]  # the sides of a box
Strides = tuple[tuple[float, int], ...]  # each with the number of steps that are taken by it


class Digit(NamedTuple):
    """Boxes are numbered in a mixed radix. Each digit moves the box by `step` along an axis."""

    axis: UOp
    base: int
    step: int


class Shape(NamedTuple):
    kernel: Kernel
    work: Work
    held: Held
    digits: Sequence[Digit]  # the lowest first
    rounds: int  # boxes that a thread takes
    looped: Axes  # of a reduction that is too long to unroll


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    least = chip.threads // 2 if kernel.reductions else chip.threads + 1
    if not (kernel.axes and chip.pays(kernel.results, least) and kernel.results < 1 << 30):
        return
    if kernel.length > MOST_TERMS and not any(map(is_window, kernel.reads)):
        return
    summed = [axis for each in kernel.reductions for axis in each.src[1:]]
    if kernel.reads_other_results or any(kernel.terms(each) > 1 for each in kernel.reductions):
        raise UnsupportedError("its results depend on one another, or its reductions do")
    if not all(map(is_fixed, summed)) or sum(not is_fixed(axis) for axis in kernel.axes) > 1:
        raise UnsupportedError("a reduction is symbolic, or two axes are")
    found = [*shapes(kernel, summed, (), chip)] if kernel.length <= MOST_TERMS else []
    if len(kernel.reductions) == len(kernel.stores) == 1 and kernel.length > MOST_LOOPED_TERMS:
        store = split_divided_axes(kernel.stores[0])
        whole = Kernel(store.end(*store.ranges).sink())
        inner = list(in_memory_order(summed, whole.largest_read))
        looped: list[UOp] = []
        while points(inner) > MOST_LOOPED_TERMS:
            looped.insert(0, inner.pop())
        found += shapes(whole, inner, (*looped,), chip)
    for shape in found:
        name = f"elements_{'x'.join(map(str, shape.held.values()))}x{shape.rounds}"
        name += "_looped" if shape.looped else ""
        yield Candidate(name, shape.work, functools.partial(write, shape))


def shapes(kernel: Kernel, summed: list[UOp], looped: Axes, chip: Chip) -> Iterator[Shape]:
    """Yields each size of box, order of threads and number of rounds that fits, with its cost."""
    written = in_memory_order(kernel.axes, kernel.target)
    read = in_memory_order(kernel.axes, kernel.largest_read)
    # Boxes lie along the output's rows, the input's, and for a window across those too.
    axes = (written[0], *read[:2]) if summed else (written[0], read[0])
    choices = {axis: sides_along(axis) for axis in axes if is_fixed(axis)}
    accesses, turns = [Access.of(each, kernel) for each in kernel.accesses], points(looped)
    operations: Counter[frozenset[UOp]] = Counter()  # instructions, by the axes that they are for
    for uop in kernel.values:
        if is_counted(uop, bool(summed)):
            operations[frozenset(uop.ranges)] += cost.COSTLY.get(uop.op, 1)
    if looped:  # they also take in whole any short axes that read the same window
        for axis in written:
            if axis not in kernel.largest_read.ranges and size(axis) <= LONGEST and is_fixed(axis):
                choices[axis] = [size(axis), 1]
    for axis in written:  # and two results that share costly work, as random numbers do
        shares = (
            uop.op in cost.COSTLY and uop.ranges and axis not in uop.ranges for uop in kernel.values
        )
        if size(axis) == 2 and is_fixed(axis) and any(shares):
            choices[axis] = [2]
    for sides in itertools.product(*choices.values()):
        results = math.prod(sides)
        if results > MOST_POINTS or results * kernel.length // turns > MOST_UNROLLED:
            continue
        held = dict(zip(choices, sides, strict=True))
        box = held | {axis: size(axis) for axis in summed}
        touched = [
            (each, offsets_of(tuple((each.slopes[axis], side) for axis, side in box.items())))
            for each in accesses
        ]
        work = sum(
            count * math.prod(box.get(axis, 1) for axis in own) for own, count in operations.items()
        )
        for digits in orders(written, read, held):
            box_phase, loaded = work_of_box(touched, digits, work, turns, bool(kernel.reductions))
            is_least = results == 1 and not summed  # which can use each value as it comes
            if loaded > MOST_LOADED and not is_least:
                continue
            if looped and results + loaded > MOST_LOOPED_HELD:
                continue
            most = min(math.ceil(IN_FLIGHT / max(loaded, 1)), LONGEST, MOST_POINTS // results)
            for rounds in range(1, most + 1):
                blocks = ceildiv(kernel.results, results * rounds * THREADS)
                boxes = THREADS / WAVE * rounds * turns
                phase = box_phase.times(boxes)._replace(trips=turns + 1)
                yield Shape(kernel, Work(chip, blocks, (phase,)), held, digits, rounds, looped)


def is_counted(uop: UOp, in_windows: bool) -> bool:
    """Neighbouring windows share their casts and their padding, which count with the loads."""
    is_shared = uop.op in (Ops.CAST, Ops.WHERE) or uop.dtype in (dtypes.bool, dtypes.weakint)
    return uop.op in GroupOp.Elementwise and not (in_windows and is_shared)


def sides_along(axis: UOp) -> list[int]:
    """Returns the longest side that divides the axis, and the powers of two that do."""
    divisors = [side for side in range(LONGEST, 0, -1) if size(axis) % side == 0]
    return [side for side in divisors if side == divisors[0] or side.bit_count() == 1]


def orders(written: Sequence[UOp], read: Sequence[UOp], held: Held) -> Iterator[list[Digit]]:
    """Yields ways to number the boxes. Neighbouring threads follow the output, or the input, or a
    few follow the output and then the rest the input."""

    def digit(axis: UOp, used: int = 1) -> Digit:
        step = held.get(axis, 1) * used
        return Digit(axis, size(axis) // step, step)

    yield list(map(digit, written))
    if read[0] is not written[0] and is_fixed(read[0]) and is_fixed(written[0]):
        yield list(map(digit, read))
        first = digit(written[0])
        for count in (2, 4, 8):
            if first.base % count == 0:
                rest = (digit(axis, count if axis is first.axis else 1) for axis in read)
                yield [first._replace(base=count), *rest]


class Access(NamedTuple):
    """What the cost of a read or a store depends on."""

    slopes: Mapping[UOp, float]  # along each axis
    itemsize: int
    instructions: int
    is_looped: bool  # whether it lies within a reduction
    is_read: bool
    is_near: bool  # whether all that it touches fits in the workgroup's own cache

    @staticmethod
    def of(access: UOp, kernel: Kernel) -> Access:
        index = access.src[1]
        return Access(
            slopes=defaultdict(float, {axis: slope(index, axis) for axis in index.ranges}),
            itemsize=access.dtype.itemsize,
            instructions=GATED_ACCESS if index.op is Ops.WHERE else ACCESS,
            is_looped=kernel.terms(access) > 1,
            is_read=access in kernel.reads,
            is_near=footprint(access) <= cost.NEAR_CACHE_BYTES,
        )


@functools.lru_cache(maxsize=4096)
def offsets_of(sides: Strides) -> frozenset[int]:
    """Returns the elements that an access touches within a box, counted from the first."""
    offsets = {0.0}
    for stride, count in sides:
        offsets = {at + step * stride for at in offsets for step in range(count)}
    return frozenset(map(int, offsets))


@functools.lru_cache(maxsize=4096)
def across_a_wave(digits: Strides, itemsize: int) -> tuple[int, int, int]:
    """Returns the lanes of a vector that is aligned in every thread's box, and the sectors and the
    lines in which a wave's boxes start."""
    starts = [0.0]
    for stride, base in digits:
        steps = range(min(base, ceildiv(WAVE, len(starts))))
        starts = [at + step * stride for step in steps for at in starts][:WAVE]
    lanes = math.gcd(
        VECTOR_BYTES // itemsize, *(int(stride) for stride, base in digits if base > 1)
    )
    sectors, lines = (pieces(frozenset(starts), n / itemsize) for n in (SECTOR_BYTES, LINE_BYTES))
    return lanes, sectors, lines


@functools.lru_cache(maxsize=4096)
def pieces(offsets: frozenset[float], length: float) -> int:
    """Returns how many aligned pieces of `length` elements the offsets fall into."""
    return len({offset // length for offset in offsets})


def work_of_box(
    touched: Iterable[tuple[Access, frozenset[int]]],
    digits: list[Digit],
    work: float,
    turns: int,
    widens: bool,
) -> tuple[Phase, float]:
    """Returns what a wave does for a box in each of its threads, in one of the `turns` of its
    loop, and the registers that each thread loads. It `widens` what it is to sum."""
    near = 0.0  # lines read from the workgroup's own cache
    far = 0.0  # sectors moved to or from the chip's
    loaded = 0.0
    work += 8 * len(digits) / turns
    for access, own in touched:
        itemsize = access.itemsize
        strides = [(access.slopes[axis] * step, base) for axis, base, step in digits]
        aligned, sectors, starting_lines = across_a_wave(tuple(strides), itemsize)
        lanes = aligned if 1 in own else 1
        count = pieces(own, lanes) / (1 if access.is_looped else turns)
        lines = count * starting_lines
        near += CACHED * (count + lines)
        work += count * access.instructions
        if not access.is_read:
            fills_sectors = sectors * SECTOR_BYTES <= WAVE * lanes * itemsize
            far += count * sectors * (1 if fills_sectors else PARTIAL)
            continue
        loaded += max(count, len(own) * itemsize / 4)
        work += len(own) if widens and itemsize < 4 else 0
        if access.is_near:
            continue
        if len(own) * itemsize * THREADS > cost.NEAR_CACHE_BYTES:  # no line stays to be reused
            far += lines * LINE_BYTES / SECTOR_BYTES
        else:
            far += pieces(own, SECTOR_BYTES / itemsize) * sectors
    moved = {"near_bytes": near * LINE_BYTES, "fetched_bytes": far * SECTOR_BYTES}
    return Phase(instructions=work * WAVE, **moved), loaded


def write(shape: Shape) -> Program:
    grid = Grid()
    builder, kernel = grid.builder, shape.kernel
    counters = tuple(
        UOp.range(count, -1 - at) if is_fixed(axis) else axis
        for at, (axis, count, _) in enumerate(shape.digits)
    )
    block = builder.grid(0, grid.tile_count(counters, THREADS * shape.rounds))
    first = grid.thread(block, THREADS).plus(block, THREADS * shape.rounds)
    at: list[dict[UOp, Number]] = []
    exist: list[Value] = []
    for round_ in range(shape.rounds):
        number = first.plus(round_ * THREADS)
        corner = dict.fromkeys(kernel.axes, Sum(0))
        for digit, place in zip(shape.digits, grid.point(counters, number).values(), strict=True):
            assert isinstance(place, Sum)
            corner[digit.axis] = corner[digit.axis].plus(place, digit.step)
        box = box_at(corner, shape.held)
        at += box
        exist += [builder.less(number, grid.extent(counters))] * len(box)
    for reduction in kernel.reductions:
        for point, value in zip(at, reduced(grid, reduction, at, shape.looped), strict=True):
            point[reduction] = value
    evaluator = Evaluator(builder, at)
    stores = [store.src for store in kernel.stores]
    results = [(target, evaluator.values(value, target.dtype)) for target, value in stores]
    for target, values in results:
        indices, gates = evaluator.address(target, exist)
        builder.store(builder.parameter(target.src[0]), indices, values, gates)
    return builder.program


def box_at(corner: Mapping[UOp, Sum], sides: Held) -> list[dict[UOp, Number]]:
    box: list[dict[UOp, Number]] = []
    for steps in itertools.product(*map(range, sides.values())):
        moved = {axis: corner[axis].plus(step) for axis, step in zip(sides, steps, strict=True)}
        box.append({**corner, **moved})
    return box


def reduced(grid: Grid, reduction: UOp, at: list[dict[UOp, Number]], looped: Axes) -> list[Value]:
    builder = grid.builder
    op, term = reduction.arg[0], reduction.src[0]
    if not looped:
        return unrolled(builder, reduction, at)
    totals = Registers(builder, reduction.dtype, len(at))
    totals.fill(identity_element(op, reduction.dtype))
    with builder.loop(Sum(points(looped))) as turn:
        parts = unrolled(builder, reduction, [each | grid.point(looped, turn) for each in at])
        combine = functools.partial(Evaluator(builder, [{}]).arithmetic, term.alu(op, term))
        totals.write(list(map(combine, totals.read(), parts)))
    return totals.read()


def unrolled(builder: Builder, reduction: UOp, at: list[dict[UOp, Number]]) -> list[Value]:
    """Builds a reduction, unrolled along the axes that the points leave open. A product in a sum of
    float32 is not rounded, as on the matrix units."""
    term, op, dtype = reduction.src[0], reduction.arg[0], reduction.dtype
    axes = sorted(set(reduction.src[1:]) - set(at[0]), key=lambda axis: axis.arg[:-1])
    terms = box_at(dict.fromkeys(axes, Sum(0)), {axis: size(axis) for axis in axes})
    evaluator = Evaluator(builder, [point | each for point in at for each in terms])
    inner = term.src[0] if term.op is Ops.CAST else term
    is_product = inner.op is Ops.MUL and inner.dtype in FLOATS
    uses_fma = op is Ops.ADD and is_product and dtype is dtypes.float32
    factors = inner.src if uses_fma else (term,)
    columns = list(zip(*(evaluator.values(each, dtype) for each in factors), strict=True))
    firsts = [] if uses_fma else evaluator.values(first_term(term, op), dtype)
    totals = []
    for start in range(0, len(columns), points(axes)):
        first, *rest = columns[start : start + points(axes)]
        total = builder.pure("mul", dtype, *first) if uses_fma else firsts[start]
        for operands in rest:
            if uses_fma:
                total = builder.pure("fma", dtype, *operands, total)
            else:
                total = evaluator.arithmetic(term.alu(op, term), total, *operands)
        totals.append(total)
    return totals

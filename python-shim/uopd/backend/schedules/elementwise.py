"""Schedules large kernels in which each result is a little work: elementwise ones, transposes,
pads, pools and depthwise convolutions.

A thread takes a small box of results, with a reduction or its inner part written out. The builder
joins its neighbouring accesses into vectors, and reads only once what neighbouring windows share.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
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
from uopd.backend.analysis.chip import SECTOR_BYTES, THREADS, VECTOR_BYTES, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOATS, first_term
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.tile import Registers
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Candidate

MOST_TERMS, MOST_LOOPED_TERMS = 128, 32  # of a result, and of one round of a longer sum
LONGEST = 8  # side of a box
MOST_POINTS, MOST_UNROLLED = 64, 800  # a thread's results, and their terms
MOST_LOADED = 120  # registers
IN_FLIGHT = 32  # registers that keep memory busy, if every thread is loading as many
PARTIAL = 3  # how much longer it takes to write parts of sectors
LINE_BYTES = 128  # a workgroup's own cache serves one line in a cycle

Held = Mapping[UOp, int]  # the sides of a box


class Digit(NamedTuple):
    """Of a box's number. It moves the box by `step` along an axis."""

    axis: UOp
    base: int
    step: int


class Shape(NamedTuple):
    kernel: Kernel
    cycles: float
    held: Held
    digits: Sequence[Digit]  # the lowest first
    rounds: int  # boxes that a thread takes
    looped: Axes  # of a reduction that is too long to write out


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
        inner, looped = list(in_memory_order(summed, whole.largest_read)), list[UOp]()
        while points(inner) > MOST_LOOPED_TERMS:
            looped.insert(0, inner.pop())
        found += shapes(whole, inner, (*looped,), chip)
    for shape in found:
        name = f"elements_{'x'.join(map(str, shape.held.values()))}x{shape.rounds}"
        yield Candidate(name, shape.cycles, functools.partial(write, shape))


def shapes(kernel: Kernel, summed: list[UOp], looped: Axes, chip: Chip) -> Iterator[Shape]:
    """Boxes lie along the output's rows, the input's, and for a window across those too.
    With a loop, they also take in whole any short axes that read the same window."""
    written, read = (
        in_memory_order(kernel.axes, each) for each in (kernel.target, kernel.largest_read)
    )
    axes = [*dict.fromkeys(filter(is_fixed, (written[0], *read[: 2 if summed else 1])))]
    sharing = [
        a for a in written if looped and a not in kernel.largest_read.ranges and size(a) <= LONGEST
    ]
    choices = {axis: sides_along(axis) for axis in axes} | {
        a: [size(a), 1] for a in sharing if is_fixed(a)
    }
    for sides in itertools.product(*choices.values()):
        results = math.prod(sides)
        if results > MOST_POINTS or results * kernel.length // points(looped) > MOST_UNROLLED:
            continue
        held = dict(zip(choices, sides, strict=True))
        box = held | {axis: size(axis) for axis in summed}
        offsets = {access: offsets_of(access, box) for access in kernel.accesses}
        work = sum(
            math.prod(box.get(axis, 1) for axis in uop.ranges) * cost.TRANSCENDENTAL.get(uop.op, 1)
            for uop in kernel.values
            if uop.op in GroupOp.Elementwise and not (summed and uop.op in (Ops.CAST, Ops.WHERE))
        )
        for digits in orders(written, read, held):
            cycles, loaded = cost_of_wave(kernel, offsets, digits, work, looped, chip)
            most = min(math.ceil(IN_FLIGHT / max(loaded, 1)), LONGEST, MOST_POINTS // results)
            for rounds in range(1, most + 1 if loaded <= MOST_LOADED else 0):
                blocks = -(-kernel.results // (results * rounds * THREADS))
                waiting = (points(looped) + 1) * cost.TRIP_CYCLES
                block = math.hypot(THREADS / WAVE * rounds * cycles * points(looped), waiting)
                yield Shape(
                    kernel, -(-blocks // chip.workgroups) * block, held, digits, rounds, looped
                )


def sides_along(axis: UOp) -> list[int]:
    divisors = [n for n in range(LONGEST, 0, -1) if size(axis) % n == 0]
    return [n for n in divisors if n == divisors[0] or not n & n - 1]


def orders(written: Sequence[UOp], read: Sequence[UOp], held: Held) -> Iterator[list[Digit]]:
    """Neighbouring threads follow the output, or the input, or a few the one and then the other."""

    def digit(axis: UOp, used: int = 1) -> Digit:
        step = held.get(axis, 1) * used
        return Digit(axis, size(axis) // step, step)

    yield list(map(digit, written))
    if read[0] is not written[0] and is_fixed(read[0]) and is_fixed(written[0]):
        yield list(map(digit, read))
        first = digit(written[0])
        for count in (n for n in (2, 4, 8) if first.base % n == 0):
            rest = (digit(axis, count if axis is first.axis else 1) for axis in read)
            yield [first._replace(base=count), *rest]


slope_of = functools.lru_cache(maxsize=256)(lambda access, axis: slope(access.src[1], axis))


def offsets_of(access: UOp, box: Held) -> set[int]:
    """In elements, from the box's first."""
    offsets = {0.0}
    for axis, count in box.items():
        offsets = {at + i * slope_of(access, axis) for at in offsets for i in range(count)}
    return set(map(int, offsets))


def cost_of_wave(
    kernel: Kernel,
    offsets: Mapping[UOp, set[int]],
    digits: list[Digit],
    work: float,
    looped: Axes,
    chip: Chip,
) -> tuple[float, float]:
    """The cycles for a round of a box in each of its threads, and the registers that each loads."""
    near = far = loaded = 0.0
    work += 8 * len(digits)
    for access, own in offsets.items():
        strides = [slope_of(access, digit.axis) * digit.step for digit in digits]
        starts, itemsize = [0.0], access.dtype.itemsize
        for digit, stride in zip(digits, strides, strict=True):
            steps = range(min(digit.base, -(-WAVE // len(starts))))
            starts = [at + i * stride for i in steps for at in starts][:WAVE]
        moving = (int(s) for s, digit in zip(strides, digits, strict=True) if digit.base > 1)
        lanes = math.gcd(VECTOR_BYTES // itemsize, *moving) if 1 in own else 1
        count, sectors = pieces(own, lanes), pieces(starts, SECTOR_BYTES / itemsize)
        count /= points(looped) if kernel.terms(access) == 1 else 1
        near += count * pieces(starts, LINE_BYTES / itemsize)
        work += count * (4 if access.src[1].op is Ops.WHERE else 2)
        if access not in kernel.reads:
            far += (
                count
                * sectors
                * (1 if sectors * SECTOR_BYTES <= WAVE * lanes * itemsize else PARTIAL)
            )
            continue
        loaded += max(count, len(own) * itemsize / 4)
        if footprint(access) > cost.NEAR_CACHE_BYTES:
            far += pieces(own, SECTOR_BYTES / itemsize) * sectors
    issuing = work * WAVE / chip.vector_multiply_adds
    return math.hypot(issuing, near, far * SECTOR_BYTES / cost.FETCHED_BYTES), loaded


def pieces(offsets: Iterable[float], length: float) -> float:
    return len({offset // length for offset in offsets})


def write(shape: Shape) -> Program:
    grid, kernel = Grid(), shape.kernel
    builder = grid.builder
    counters = tuple(
        UOp.range(count, -1 - at) if is_fixed(axis) else axis
        for at, (axis, count, _) in enumerate(shape.digits)
    )
    block = builder.grid(0, grid.tile_count(counters, THREADS * shape.rounds))
    first = grid.thread(block, THREADS).plus(block, THREADS * shape.rounds)
    at: list[dict[UOp, Number]] = []
    exist: list[Value] = []
    for number in (first.plus(i * THREADS) for i in range(shape.rounds)):
        corner = dict.fromkeys(kernel.axes, Sum(0))
        for digit, place in zip(shape.digits, grid.point(counters, number).values(), strict=True):
            assert isinstance(place, Sum)
            corner[digit.axis] = corner[digit.axis].plus(place, digit.step)
        at += (box := box_at(corner, shape.held))
        exist += [builder.less(number, grid.extent(counters))] * len(box)
    for reduction in kernel.reductions:
        for point, value in zip(at, reduced(grid, reduction, at, shape.looped), strict=True):
            point[reduction] = value
    evaluator = Evaluator(builder, at)
    for target, values in [
        (t, evaluator.values(v, t.dtype)) for t, v in (s.src for s in kernel.stores)
    ]:
        indices, gates = evaluator.address(target, exist)
        builder.store(builder.parameter(target.src[0]), indices, values, gates)
    return builder.program


def box_at(corner: Mapping[UOp, Sum], sides: Held) -> list[dict[UOp, Number]]:
    return [
        {**corner, **{axis: corner[axis].plus(i) for axis, i in zip(sides, steps, strict=True)}}
        for steps in itertools.product(*map(range, sides.values()))
    ]


def reduced(grid: Grid, reduction: UOp, at: list[dict[UOp, Number]], looped: Axes) -> list[Value]:
    builder, op, term = grid.builder, reduction.arg[0], reduction.src[0]
    if not looped:
        return written_out(builder, reduction, at)
    totals = Registers(builder, reduction.dtype, len(at))
    totals.fill(identity_element(op, reduction.dtype))
    with builder.loop(Sum(points(looped))) as turn:
        parts = written_out(builder, reduction, [each | grid.point(looped, turn) for each in at])
        combine = functools.partial(Evaluator(builder, [{}]).arithmetic, term.alu(op, term))
        totals.write(list(map(combine, totals.read(), parts)))
    return totals.read()


def written_out(builder: Builder, reduction: UOp, at: list[dict[UOp, Number]]) -> list[Value]:
    """Along the axes that the points leave open. A product in a sum of float32 is not rounded, as
    on the matrix units."""
    term, op, dtype = reduction.src[0], reduction.arg[0], reduction.dtype
    axes = sorted(set(reduction.src[1:]) - set(at[0]), key=lambda axis: axis.arg[:-1])
    terms = box_at(dict.fromkeys(axes, Sum(0)), {axis: size(axis) for axis in axes})
    evaluator = Evaluator(builder, [point | each for point in at for each in terms])
    inner = term.src[0] if term.op is Ops.CAST else term
    fuses = op is Ops.ADD and inner.op is Ops.MUL and inner.dtype in FLOATS
    factors = inner.src if fuses and dtype is dtypes.float32 else (term,)
    columns = list(zip(*(evaluator.values(each, dtype) for each in factors), strict=True))
    firsts = evaluator.values(first_term(term, op), dtype) if len(factors) == 1 else []
    totals = []
    for start in range(0, len(columns), points(axes)):
        first, *rest = columns[start : start + points(axes)]
        total = builder.pure("mul", dtype, *first) if len(first) > 1 else firsts[start]
        for operands in rest:
            if len(operands) > 1:
                total = builder.pure("fma", dtype, *operands, total)
            else:
                total = evaluator.arithmetic(term.alu(op, term), total, *operands)
        totals.append(total)
    return totals

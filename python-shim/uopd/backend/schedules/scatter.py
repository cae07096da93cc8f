"""Runs a one-hot sum as the scatter that it is: an embedding's gradient, for one.

A thread owns a few columns of a stretch of rows. It clears them, and then passes over all the
indices in order, adding the terms that name one of its rows. So no two threads meet.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tinygrad.dtype import dtypes

from uopd.backend.analysis.axes import Axes, in_memory_order, is_fixed, points, size
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.scatters import Scatter, scatter_of
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Program, Sum
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Candidate

LOOK_CYCLES = {True: 4, False: 2}  # at one index, on a GPU and on a CPU
GROUP = 8  # of indices, that one of a wave's lanes looks at


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    alone = len(kernel.stores) == 1 and kernel.reductions == [kernel.value]
    scatter = scatter_of(kernel.value) if alone else None
    written = kernel.target.src[0]
    if scatter is None or any(read.src[0] is written for read in kernel.reads):
        return
    if not all(map(is_fixed, (*kernel.axes, *kernel.value.src[1:]))):
        return
    columns = in_memory_order(set(kernel.axes) - {scatter.axis}, kernel.target)
    shared = columns and columns[0] not in scatter.named.ranges
    held = math.gcd(size(columns[0]), 4 if chip.is_gpu else 32) if shared else 1
    owners, threads = points(columns) // held, THREADS if chip.is_gpu else 1
    rows = -(-size(scatter.axis) // max(chip.workgroups * threads // owners, 1))
    own = kernel.length * (LOOK_CYCLES[chip.is_gpu] + cost.TRIP_CYCLES * rows / size(scatter.axis))
    cycles = cost.of_memory(kernel, chip) + own * -(-owners // (chip.workgroups * threads))
    writing = functools.partial(write, kernel, scatter, columns, held, rows, threads)
    yield Candidate("scatter", cycles, writing)


class Wanted(NamedTuple):
    """The rows that some thread of a wave owns."""

    lane: Sum
    first: Sum
    end: Sum


@contextmanager
def scanning(
    grid: Grid, scatter: Scatter, terms: Axes, at: Point, wanted: Wanted | None
) -> Iterator[Sum]:
    """Loops over the terms in order. In a wave each lane first looks at a group of them, and then
    all pass over only those groups that name a `wanted` row."""
    builder, count = grid.builder, points(terms)
    if wanted is None:
        with builder.loop(Sum(count)) as number:
            yield number
        return
    with builder.loop(Sum(-(-count // (WAVE * GROUP)))) as turn:
        own = [wanted.lane.plus(turn, WAVE).times(GROUP).plus(i) for i in range(GROUP)]
        evaluator = Evaluator(builder, [{**at, **grid.point(terms, each)} for each in own])
        rows = (
            grid.clamped(Sum.of(n), size(scatter.axis) - 1)
            for n in evaluator.values(scatter.named, dtypes.int32)
        )
        tests = (
            builder.all((builder.less(wanted.first.plus(-1), row), builder.less(row, wanted.end)))
            for row in rows
        )
        found = builder.cast(functools.reduce(builder.op("or"), tests), dtypes.int32)
        groups = builder.across(
            builder.op("shl")(found, builder.integer(wanted.lane)), builder.op("or"), 1, WAVE
        )
        zero, one = map(builder.integer, (Sum(0), Sum(1)))
        with (
            builder.only_if(builder.pure("ne", dtypes.bool, groups, zero)),
            builder.loop(Sum(WAVE)) as group,
        ):
            first = group.plus(turn, WAVE).times(GROUP)
            bit = builder.op("and")(builder.op("shr")(groups, builder.integer(group)), one)
            left = grid.clamped(Sum(count).plus(first, -1), GROUP)
            with builder.loop(
                builder.either(builder.pure("ne", dtypes.bool, bit, zero), left, Sum(0))
            ) as number:
                yield first.plus(number)


def write(
    kernel: Kernel, scatter: Scatter, columns: Axes, held: int, rows: int, threads: int
) -> Program:
    grid, target, axis = Grid(on_cpu=threads == 1), kernel.target, scatter.axis
    builder, owners = grid.builder, points(columns) // held
    block = builder.grid(0, Sum(-(-owners * -(-size(axis) // rows) // threads)))
    own = grid.thread(block, threads).plus(block, threads) if threads > 1 else block
    stretch, column = builder.divide(own, owners)
    at = [grid.point(columns, column.times(held).plus(i)) for i in range(held)]
    memory, first = builder.parameter(target.src[0]), stretch.times(rows)

    with builder.loop(Sum(rows)) as number:
        row = first.plus(number)
        there = Evaluator(
            builder, [each | {axis: grid.clamped(row, size(axis) - 1)} for each in at]
        )
        indices, gates = there.address(target, [builder.less(row, Sum(size(axis)))] * held)
        builder.store(memory, indices, [builder.constant(target.dtype, 0)] * held, gates)

    terms: Axes = kernel.value.src[:0:-1]
    wanted = None
    if threads > 1 and scatter.named.ranges.keys().isdisjoint(columns):
        wave = builder.divide(own, WAVE)[0].times(WAVE)
        ends = (builder.divide(wave.plus(lane), owners)[0].times(rows) for lane in (0, WAVE - 1))
        wanted = Wanted(builder.divide(own, WAVE)[1], next(ends), next(ends).plus(rows))
    with scanning(grid, scatter, terms, at[0], wanted) as number:
        term = grid.point(terms, number)
        named = Evaluator(builder, [at[0] | term]).values(scatter.named, dtypes.int32)[0]
        row = grid.clamped(Sum.of(named), size(axis) - 1)
        there = Evaluator(builder, [each | term | {axis: row} for each in at])
        hits = builder.pure(
            "ne", dtypes.bool, there.values(scatter.misses, dtypes.bool)[0], builder.true
        )
        mine = builder.less(first.plus(-1), row), builder.less(row, first.plus(rows))
        with builder.only_if(builder.all((hits, *mine))) as zero:
            late = {
                each: place.plus(zero) for each, place in term.items() if isinstance(place, Sum)
            }
            there = Evaluator(builder, [each | late | {axis: row} for each in at])
            indices, gates = there.address(target)
            sums = builder.load(memory, target.dtype, indices)
            values = there.values(scatter.value, target.dtype)
            builder.store(memory, indices, list(map(builder.add, sums, values)), gates)
    return builder.program

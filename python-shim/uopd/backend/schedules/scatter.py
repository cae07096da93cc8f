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
from tinygrad.helpers import ceildiv

from uopd.backend.analysis.axes import Axes, in_memory_order, is_fixed, points, size
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.scatters import Scatter, scatter_of
from uopd.backend.ir.expression import Evaluator, Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Program, Sum
from uopd.backend.schedules.cost import Candidate, Phase, Work

GROUP = 8  # indices that one of a wave's lanes looks at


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
    owners = points(columns) // held  # threads that share a row
    threads = THREADS if chip.is_gpu else 1
    all_threads = chip.workgroups * threads
    rows = ceildiv(size(scatter.axis), max(all_threads // owners, 1))  # of a thread
    looking = Phase(instructions=kernel.length * threads * (1 if chip.is_gpu else 2))
    adding = Phase(trips=kernel.length * rows / size(scatter.axis))
    moving = Phase(written_bytes=kernel.results * written.dtype.itemsize / chip.workgroups)
    work = Work(chip, ceildiv(owners, threads), (looking, adding), moving)
    writing = functools.partial(write, kernel, scatter, columns, held, rows, threads)
    yield Candidate("scatter", work, writing)


class Wanted(NamedTuple):
    """A wave's threads own the rows from `first` to below `end`. `lane` is this thread's."""

    lane: Sum
    first: Sum
    end: Sum


@contextmanager
def scanning(
    grid: Grid, scatter: Scatter, terms: Axes, at: Point, wanted: Wanted | None
) -> Iterator[Sum]:
    """Loops over the terms in order. In a wave each lane first looks at a group of them, and then
    all pass over only those groups that name a `wanted` row."""
    builder = grid.builder
    count = points(terms)
    if wanted is None:
        with builder.loop(Sum(count)) as number:
            yield number
        return
    either = builder.op("or")
    with builder.loop(Sum(ceildiv(count, WAVE * GROUP))) as turn:
        start = wanted.lane.plus(turn, WAVE).times(GROUP)
        at_own = [{**at, **grid.point(terms, start.plus(step))} for step in range(GROUP)]
        rows = (
            grid.clamped(Sum.of(named), size(scatter.axis) - 1)
            for named in Evaluator(builder, at_own).values(scatter.named, dtypes.int32)
        )
        tests = (
            builder.all((builder.less(wanted.first.plus(-1), row), builder.less(row, wanted.end)))
            for row in rows
        )
        found = builder.cast(functools.reduce(either, tests), dtypes.int32)
        own_bit = builder.op("shl")(found, builder.integer(wanted.lane))
        groups = builder.shuffle_reduce(own_bit, either, 1, WAVE)
        zero, one = map(builder.integer, (Sum(0), Sum(1)))
        any_wanted = builder.pure("ne", dtypes.bool, groups, zero)
        with builder.only_if(any_wanted), builder.loop(Sum(WAVE)) as group:
            first = group.plus(turn, WAVE).times(GROUP)
            bit = builder.op("and")(builder.op("shr")(groups, builder.integer(group)), one)
            left = grid.clamped(Sum(count).plus(first, -1), GROUP)
            is_wanted = builder.pure("ne", dtypes.bool, bit, zero)
            with builder.loop(builder.either(is_wanted, left, Sum(0))) as number:
                yield first.plus(number)


def write(
    kernel: Kernel, scatter: Scatter, columns: Axes, held: int, rows: int, threads: int
) -> Program:
    grid = Grid(on_cpu=threads == 1)
    builder, target, axis = grid.builder, kernel.target, scatter.axis
    owners = points(columns) // held
    stretches = ceildiv(size(axis), rows)
    block = builder.grid(0, Sum(ceildiv(owners * stretches, threads)))
    own = grid.thread(block, threads).plus(block, threads) if threads > 1 else block
    stretch, column = builder.divide(own, owners)
    at = [grid.point(columns, column.times(held).plus(step)) for step in range(held)]
    memory = builder.parameter(target.src[0])
    first = stretch.times(rows)

    with builder.loop(Sum(rows)) as number:
        row = first.plus(number)
        inside = grid.clamped(row, size(axis) - 1)
        there = Evaluator(builder, [each | {axis: inside} for each in at])
        indices, gates = there.address(target, [builder.less(row, Sum(size(axis)))] * held)
        builder.store(memory, indices, [builder.constant(target.dtype, 0)] * held, gates)

    terms: Axes = kernel.value.src[1:][::-1]
    wanted = None
    if threads > 1 and scatter.named.ranges.keys().isdisjoint(columns):
        wave, lane = builder.divide(own, WAVE)
        first_stretch, _ = builder.divide(wave.times(WAVE), owners)
        last_stretch, _ = builder.divide(wave.times(WAVE).plus(WAVE - 1), owners)
        wanted = Wanted(lane, first_stretch.times(rows), last_stretch.plus(1).times(rows))
    with scanning(grid, scatter, terms, at[0], wanted) as number:
        term = grid.point(terms, number)
        named = Evaluator(builder, [at[0] | term]).values(scatter.named, dtypes.int32)[0]
        row = grid.clamped(Sum.of(named), size(axis) - 1)
        there = Evaluator(builder, [each | term | {axis: row} for each in at])
        misses = there.values(scatter.misses, dtypes.bool)[0]
        hits = builder.pure("ne", dtypes.bool, misses, builder.true)
        mine = builder.less(first.plus(-1), row), builder.less(row, first.plus(rows))
        with builder.only_if(builder.all((hits, *mine))) as zero:
            # Adding the zero keeps the term's loads inside the condition.
            late = {
                each: place.plus(zero) for each, place in term.items() if isinstance(place, Sum)
            }
            there = Evaluator(builder, [each | late | {axis: row} for each in at])
            indices, gates = there.address(target)
            sums = builder.load(memory, target.dtype, indices)
            values = there.values(scatter.value, target.dtype)
            builder.store(memory, indices, list(map(builder.add, sums, values)), gates)
    return builder.program

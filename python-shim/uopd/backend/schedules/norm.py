"""Schedules a kernel that reduces each row and then stores the whole row, as a norm or a softmax
does.

Some threads hold a row in their registers, so they load it once, however many reductions it has.
They combine their parts by shuffles, and in local memory if a long row takes several waves.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp, identity_element

from uopd.backend.analysis.axes import densest, in_memory_order, is_fixed, size, vector_lanes
from uopd.backend.analysis.chip import THREADS, WAVE, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOATS, first_term
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Phase, Work

MOST_HELD = 48  # elements of a row, in one thread
LEAST_VECTORS = 3  # that a thread should load at once, unless long rows are few


class Plan(NamedTuple):
    along: UOp  # the axis of a stored row
    width: int  # of a vector
    lanes: int  # threads that share a row
    work: Work


def plan_of(kernel: Kernel, chip: Chip) -> Plan:
    """Raises UnsupportedError unless all reductions are along rows like those that it stores."""
    along = densest(kernel.target)
    if along is None or not all(map(is_fixed, kernel.axes)) or kernel.reads_other_results:
        raise UnsupportedError("it has no rows of a fixed length")
    for each in kernel.reductions:
        is_of_row = [axis.src for axis in each.src[1:]] == [along.src]
        if not is_of_row or not each.ranges.keys() <= {*kernel.axes} - {along}:
            raise UnsupportedError("a reduction is not of one row")
        if each.dtype not in FLOATS:
            raise UnsupportedError("a reduction is not of floats")
    width = vector_lanes(kernel.target, along)
    vectors = size(along) // width
    rows = kernel.results // size(along)
    most = WAVE if ceildiv(vectors, WAVE) * width <= MOST_HELD else THREADS
    least = 1 if most > WAVE and rows <= chip.workgroups else LEAST_VECTORS
    lanes = min(1 << max(vectors // least, 1).bit_length() - 1, most)
    if ceildiv(vectors, lanes) * width > MOST_HELD:
        raise UnsupportedError("its rows are too long")
    blocks = ceildiv(rows, THREADS // lanes)
    each_result = Phase(
        instructions=sum(cost.instructions_in(each.src[0]) + 1 for each in kernel.reductions),
        fetched_bytes=kernel.largest_read.dtype.itemsize,
        written_bytes=kernel.target.dtype.itemsize,
    )
    work = Work(chip, blocks, (each_result.times(kernel.results / blocks)._replace(trips=1),))
    return Plan(along, width, lanes, work)


def write(kernel: Kernel, plan: Plan) -> Program:
    grid, (along, width, lanes, _) = Grid(), plan
    builder, rows = grid.builder, in_memory_order({*kernel.axes} - {along}, kernel.target)
    block = builder.grid(0, grid.tile_count(rows, THREADS // lanes))
    thread = grid.thread(block, THREADS)
    row, lane = builder.divide(thread.plus(block, THREADS), lanes)
    at, starts = grid.point(rows, row), range(0, size(along), lanes * width)
    columns = [Sum(start + step).plus(lane, width) for start in starts for step in range(width)]
    exist = [builder.less(column, Sum(size(along))) for column in columns]

    for each in kernel.reductions:
        (term, axis), op = each.src, each.arg[0]
        evaluator = Evaluator(builder, [at | grid.point((axis,), column) for column in columns])
        nothing = builder.constant(each.dtype, identity_element(op, each.dtype))
        terms = zip(exist, evaluator.values(first_term(term, op), each.dtype), strict=True)
        combine = functools.partial(evaluator.arithmetic, term.alu(op, term))
        own = functools.reduce(combine, (builder.where(*pair, nothing) for pair in terms))
        total = builder.shuffle_reduce(own, combine, 1, min(lanes, WAVE))
        at[each] = functools.reduce(combine, of_waves(builder, total, thread, lanes))

    has_row = builder.less(row, grid.extent(rows))
    points = [at | grid.point((along,), column) for column in columns]
    grid.store(kernel.stores[0], points, [builder.all((has_row, each)) for each in exist])
    return builder.program


def of_waves(builder: Builder, own: Value, thread: Sum, lanes: int) -> list[Value]:
    """Gives the value of each wave that shares this thread's row."""
    if lanes <= WAVE:
        return [own]
    memory, waves = builder.pinned("local", own.dtype, THREADS // WAVE), lanes // WAVE
    wave, lane = builder.divide(thread, WAVE)
    builder.store(memory, [wave], [own], [builder.less(lane, Sum(1))])
    builder.effect("barrier")
    first = builder.divide(wave, waves)[0].times(waves)
    return builder.load(memory, own.dtype, [first.plus(each) for each in range(waves)])

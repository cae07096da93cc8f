"""Computes some lines of a matmul again, a term at a time, as the script wrote it.

This is the exact way for data that a faster kernel may have got wrong. A block looks at one flag,
and as a rule is done.
"""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import Axes, in_memory_order, points
from uopd.backend.analysis.chip import THREADS, Chip
from uopd.backend.analysis.matmul import Matmul, side_of
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.tile import Registers
from uopd.backend.ir.values import Program, Sum
from uopd.backend.schedules.cost import Phase, Work


def work_of(lines: Axes, chip: Chip) -> Work:
    return Work(chip, points(lines), (Phase(trips=1),))


def write(store: UOp, matmul: Matmul, flag: UOp, lines: Axes, chip: Chip) -> Program:
    """Does the store at those points of the `lines` whose flag is not 0."""
    grid = Grid(on_cpu=not chip.is_gpu)
    builder, threads = grid.builder, THREADS if chip.is_gpu else 1
    others = side_of(in_memory_order(store.ranges.keys() - {*lines}, store.src[0]), store.src[0])
    line = builder.grid(0, grid.extent(lines))
    own, at = grid.thread(line, threads), grid.point(lines, line)
    (is_flagged,) = Evaluator(builder, [at]).values(flag.ne(0), dtypes.bool)
    total = Registers(builder, FLOAT, 1)
    with builder.loop(builder.either(is_flagged, grid.tile_count(others, threads), Sum(0))) as turn:
        number = own.plus(turn, threads)
        at |= grid.point(others, number)
        total.fill(0)
        with builder.loop(grid.extent(matmul.k)) as k:
            evaluator = Evaluator(builder, [at | grid.point(matmul.k, k)])
            left, right = matmul.operands
            (counts,) = evaluator.gates((*left.mask, *right.mask))
            factors = (evaluator.values(each.value, FLOAT)[0] for each in (left, right))
            (before,) = total.read()
            total.write([builder.where(counts, builder.op("fma")(*factors, before), before)])
        at[matmul.reduction] = builder.cast(total.read()[0], matmul.reduction.dtype)
        grid.store(store, [at], [builder.less(number, grid.extent(others))])
    return builder.program

"""Works out a kernel's results from a tile of sums, and stores them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes
from uopd.backend.analysis.numbers import FLOATS
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.values import Sum, Value

STORED_AT_ONCE = 16  # with more, what the epilogue loads would not fit in registers


class Results(NamedTuple):
    """A thread's sums, with the row and the column of each in the whole output."""

    sums: list[Value]
    rows: list[Sum]
    columns: list[Sum]
    exists: Value | None = None  # if some threads have none


def narrowed(builder: Builder, store: UOp, total: UOp, sums: Sequence[Value]) -> list[Value]:
    """Rounds sums at once if the epilogue begins by that. They are then cheaper to move."""
    (first, *others) = (uop for uop in store.toposort() if total in uop.src)
    rounds = not others and first.op is Ops.CAST and first.dtype in FLOATS
    return [builder.cast(each, first.dtype if rounds else each.dtype) for each in sums]


def store_results(
    grid: Grid, store: UOp, batch: Point, m: Axes, n: Axes, results: Mapping[UOp, Results]
) -> None:
    """Does a kernel's store, in whose value each of `results` stands for its reduction. All have
    the same rows and columns."""
    builder = grid.builder
    _, rows, columns, exists = next(iter(results.values()))
    for first in range(0, len(rows), STORED_AT_ONCE):
        points, gates = [], []
        for number in range(first, min(first + STORED_AT_ONCE, len(rows))):
            row, column = rows[number], columns[number]
            point = {**batch, **grid.point(m, row), **grid.point(n, column)}
            for reduction, each in results.items():
                point[reduction] = builder.cast(each.sums[number], reduction.dtype)
            points.append(point)
            inside = builder.less(row, grid.extent(m)), builder.less(column, grid.extent(n))
            gates.append(builder.all((*inside, exists or builder.true)))
        grid.store(store, points, gates)

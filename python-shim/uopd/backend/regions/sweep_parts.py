"""Gives a sweep a schedule that its device has, and the small kernels which go around that."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from tinygrad.uop.ops import AxisType, UOp

from uopd.backend.analysis.axes import Axes, in_memory_order, points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.contraction import Operand, outer_reductions
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.matrices import Matrix, matrix_of, plain_matrix
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.analysis.sweeps import Sweep
from uopd.backend.ir.staging import STAGED_BYTES
from uopd.backend.ir.values import Program
from uopd.backend.ir.visits import Table
from uopd.backend.regions import gradients, wide_products
from uopd.backend.regions.mask_tables import Tables
from uopd.backend.regions.matrices import copied
from uopd.backend.regions.pieces import (
    Part,
    Planned,
    Scratch,
    Way,
    cycles_of,
    kernel_of,
    unless_refused,
)
from uopd.backend.schedules import attention, decoding, gang_sweeps, ranking, tiled_sweeps

LEAST_ROWS = 32
LIVE_SHARE = 0.6  # of the tiles, as a guess, where some can be skipped


class Planner:
    """For the sweeps of one group, whose results are the buffers in `made`."""

    def __init__(self, made: set[UOp], scratch: Scratch, chip: Chip) -> None:
        self.made, self.scratch, self.chip = made, scratch, chip
        self.copies: dict[UOp, UOp] = {}
        self.names: list[str] = []  # of the rewrites that it applies

    def parts(self, sweep: Sweep) -> list[Part]:
        """Any other sum that its result needs is stored first."""
        result, before = sweep.stores[0], list[Part]()
        for other in outer_reductions(result):
            place = self.scratch.array(other.dtype, in_memory_order(other.ranges, result.src[0]))
            result = result.substitute({other: place})
            before.append(kernel_of(place.store(other)))
        return before + self.scheduled(replace(sweep, stores=(result, *sweep.stores[1:])))

    def scheduled(self, sweep: Sweep) -> list[Part]:
        if not self.chip.is_gpu:
            return self.in_gangs(sweep)
        if size(sweep.row) < LEAST_ROWS:
            return self.in_parts(sweep)
        staged = self.chip.staging_bytes >= STAGED_BYTES and bool(self.chip.uses_matrix_units)
        if not sweep.in_halves:
            return self.in_float32(sweep, staged)
        sweep, before = gradients.with_keys_prepared(sweep, self.scratch, self.made)
        masks = Masks(sweep, self.made | {each.target.src[0] for each in before})
        by_tma = staged and not self.chip.lacks_tma  # tiles are copied in vectors, stages are not
        last = (self.in_stages if by_tma else self.in_tiles)(sweep, masks, before)
        return [*before, last]

    def in_float32(self, sweep: Sweep, staged: bool) -> list[Part]:
        rules = {"decoding": self.in_parts} | ({"pieces": self.in_pieces} if staged else {})
        ways = [
            Way((name,), parts, cycles_of(parts, self.chip))
            for name, rule in rules.items()
            if (parts := unless_refused(functools.partial(rule, sweep), f"not {name}"))
        ]
        if not ways:
            raise UnsupportedError("no schedule takes it in float32")
        return list(ranking.best(ways, self.chip).parts)

    def table_of(self, tables: Tables, before: list[Kernel]) -> Table | None:
        table = tables.computed() or tables.stored(self.scratch, before)
        self.names += ["skips"] if table else []
        return table

    def in_gangs(self, sweep: Sweep) -> list[Part]:
        plan, masks = gang_sweeps.plan_of(sweep, self.chip), Masks(sweep, self.made)
        table = Tables(sweep, masks, plan.rows, gang_sweeps.KEYS, self.chip).computed()
        cycles = gang_sweeps.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        name = f"attention_{plan.rows}x{gang_sweeps.KEYS}"
        return [
            planned(sweep, name, cycles, lambda: gang_sweeps.Writer(sweep, plan, table).write())
        ]

    def in_tiles(self, sweep: Sweep, masks: Masks, before: list[Kernel]) -> Part:
        plan = tiled_sweeps.plan_of(sweep, self.chip)
        table = self.table_of(Tables(sweep, masks, plan.rows, tiled_sweeps.KEYS, self.chip), before)
        cycles = tiled_sweeps.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(tiled_sweeps.Writer, sweep, plan, masks, table)
        name = f"attention_{plan.rows}x{tiled_sweeps.KEYS}"
        return planned(sweep, name, cycles, lambda: writer().write())

    def in_parts(self, sweep: Sweep) -> list[Part]:
        plan, softmax = decoding.plan_of(sweep, self.chip), sweep.softmax
        if not softmax or len(sweep.stores) > 1:
            raise UnsupportedError("it has gradients, and is not in halves or has few rows")
        axis, lines = UOp.range(plan.parts, -2), (sweep.row, *sweep.batch)
        shapes = (axis, *lines), (axis, *lines), (*sweep.columns, axis, *lines)
        parts = decoding.Parts(axis, *(self.scratch.array(FLOAT, shape) for shape in shapes))
        peaks, totals, sums = (
            [place.substitute({axis: UOp.const(i)}) for i in range(plan.parts)]
            for place in parts[1:]
        )
        peak = functools.reduce(UOp.maximum, peaks)
        if plan.parts > 1:
            repairs = [((each - peak) * softmax.rate).exp2() for each in peaks]
            totals, sums = (list(map(operator.mul, repairs, each)) for each in (totals, sums))
        found = {
            softmax.peak: peak,
            softmax.total: UOp.usum(*totals),
            sweep.reduction: UOp.usum(*sums),
        }
        combining = kernel_of(sweep.stores[0].substitute(found, walk=True))
        name, cycles = f"decoding_{plan.rows}x{plan.parts}", decoding.cycles(sweep, plan, self.chip)
        return [
            planned(sweep, name, cycles, lambda: decoding.Writer(sweep, plan, parts).write()),
            combining,
        ]

    def in_stages(self, sweep: Sweep, masks: Masks, before: list[Kernel]) -> Part:
        shapes: dict[UOp, tuple[Axes, Axes]] = {
            score.rows: ((sweep.row,), (score.depth,)) for score in sweep.scores
        }
        shapes |= {score.keys: (sweep.keys, (score.depth,)) for score in sweep.scores}
        shapes |= {} if sweep.values is None else {sweep.values: (sweep.keys, sweep.columns)}
        matrices = {each: self.matrix(each, *shape, before) for each, shape in shapes.items()}
        return self.staged(sweep, matrices, masks, before)

    def in_pieces(self, sweep: Sweep) -> list[Part]:
        matrices, before = wide_products.sweep_in_pieces(sweep, self.scratch, self.chip)
        last = self.staged(sweep, matrices, Masks(sweep, self.made), before)
        return [*before, last]

    def staged(
        self, sweep: Sweep, matrices: dict[UOp, Matrix], masks: Masks, before: list[Kernel]
    ) -> Part:
        plan = attention.plan_of(sweep, matrices)
        tables = Tables(sweep, masks, plan.rows, plan.keys, self.chip)
        table = None if plan.is_full else self.table_of(tables, before)
        cycles = attention.cycles(sweep, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(attention.Writer, sweep, matrices, plan, masks, table, self.chip)
        return planned(
            sweep, f"attention_{plan.rows}x{plan.keys}", cycles, lambda: writer().write()
        )

    def matrix(self, operand: UOp, side: Axes, k: Axes, before: list[Kernel]) -> Matrix:
        """With lines along k. Matrices that are the same compare as equal."""
        depth = UOp.range(size(k[0]), -1, AxisType.REDUCE)
        operand = operand.substitute({k[0]: depth})
        shape = side, (depth,), operand.dtype, self.chip
        found = plain_matrix(Operand(operand, ()), *shape)
        if not (found and found.strides[1] == 1):
            if operand not in self.copies:
                self.copies[operand], kernels = copied(operand, (depth,), side, self.scratch)
                before += kernels
            found = matrix_of(Operand(self.copies[operand], ()), *shape)
        return found._replace(start=tuple(sorted(found.start, key=lambda term: term.key)))


def planned(sweep: Sweep, schedule: str, cycles: float, write: Callable[[], Program]) -> Planned:
    depth = points(sweep.columns) + sum(size(score.depth) for score in sweep.scores)
    return Planned(schedule, cycles, (*sweep.batch[::-1], sweep.row, *sweep.keys), 2 * depth, write)

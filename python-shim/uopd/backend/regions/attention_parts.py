"""Gives a sweep a schedule that its device has, and the small kernels which go around that."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from tinygrad.uop.ops import AxisType, UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import Axes, in_memory_order, points, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.matmul import Operand, outer_reductions
from uopd.backend.analysis.matrices import Matrix, matrix_of, plain_matrix
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.block_mask import BlockMask
from uopd.backend.ir.staging import STAGED_BYTES
from uopd.backend.ir.values import Program
from uopd.backend.regions import float32_matmuls, gradients
from uopd.backend.regions.block_masks import BlockMasks
from uopd.backend.regions.operand_copies import copied
from uopd.backend.regions.parts import (
    Part,
    Planned,
    Scratch,
    Way,
    cycles_of,
    kernel_of,
    unless_refused,
)
from uopd.backend.schedules import attention as staged
from uopd.backend.schedules import (
    decode_attention,
    ranking,
    simd_attention,
    tiled_sweeps,
)

LEAST_ROWS = 32
LIVE_SHARE = 0.6  # of the tiles, as a guess, where some can be skipped


class Planner:
    """For the sweeps of one group, whose results are the buffers in `made`."""

    def __init__(self, made: set[UOp], scratch: Scratch, chip: Chip) -> None:
        self.made, self.scratch, self.chip = made, scratch, chip
        self.copies: dict[UOp, UOp] = {}
        self.names: list[str] = []  # of the rewrites that it applies

    def parts(self, attention: Attention) -> list[Part]:
        """Any other sum that its result needs is stored first."""
        result, before = attention.stores[0], list[Part]()
        for other in outer_reductions(result):
            place = self.scratch.array(other.dtype, in_memory_order(other.ranges, result.src[0]))
            result = result.substitute({other: place})
            before.append(kernel_of(place.store(other)))
        return before + self.scheduled(replace(attention, stores=(result, *attention.stores[1:])))

    def scheduled(self, attention: Attention) -> list[Part]:
        if not self.chip.is_gpu:
            return self.in_simd(attention)
        if size(attention.row) < LEAST_ROWS:
            return self.in_parts(attention)
        staged = self.chip.staging_bytes >= STAGED_BYTES and bool(self.chip.uses_matrix_units)
        if not attention.in_halves:
            return self.in_float32(attention, staged)
        attention, before = gradients.with_keys_prepared(attention, self.scratch, self.made)
        masks = Masks(attention, self.made | {each.target.src[0] for each in before})
        by_tma = staged and not self.chip.lacks_tma  # tiles are copied in vectors, stages are not
        last = (self.in_stages if by_tma else self.in_tiles)(attention, masks, before)
        return [*before, last]

    def in_float32(self, attention: Attention, staged: bool) -> list[Part]:
        rules = {"decode": self.in_parts} | ({"pieces": self.in_pieces} if staged else {})
        ways = [
            Way((name,), parts, cycles_of(parts, self.chip))
            for name, rule in rules.items()
            if (parts := unless_refused(functools.partial(rule, attention), f"not {name}"))
        ]
        if not ways:
            raise UnsupportedError("no schedule takes it in float32")
        return list(ranking.best(ways, self.chip).parts)

    def table_of(self, tables: BlockMasks, before: list[Kernel]) -> BlockMask | None:
        table = tables.computed() or tables.stored(self.scratch, before)
        self.names += ["skips"] if table else []
        return table

    def in_simd(self, attention: Attention) -> list[Part]:
        plan, masks = simd_attention.plan_of(attention, self.chip), Masks(attention, self.made)
        table = BlockMasks(attention, masks, plan.rows, simd_attention.KEYS, self.chip).computed()
        cycles = simd_attention.cycles(attention, plan, self.chip) * (LIVE_SHARE if table else 1)
        name = f"attention_{plan.rows}x{simd_attention.KEYS}"
        return [
            planned(
                attention,
                name,
                cycles,
                lambda: simd_attention.Writer(attention, plan, table).write(),
            )
        ]

    def in_tiles(self, attention: Attention, masks: Masks, before: list[Kernel]) -> Part:
        plan = tiled_sweeps.plan_of(attention, self.chip)
        table = self.table_of(
            BlockMasks(attention, masks, plan.rows, tiled_sweeps.KEYS, self.chip), before
        )
        cycles = tiled_sweeps.cycles(attention, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(tiled_sweeps.Writer, attention, plan, masks, table)
        name = f"attention_{plan.rows}x{tiled_sweeps.KEYS}"
        return planned(attention, name, cycles, lambda: writer().write())

    def in_parts(self, attention: Attention) -> list[Part]:
        plan, softmax = decode_attention.plan_of(attention, self.chip), attention.softmax
        if not softmax or len(attention.stores) > 1:
            raise UnsupportedError("it has gradients, and is not in halves or has few rows")
        axis, lines = UOp.range(plan.parts, -2), (attention.row, *attention.batch)
        shapes = (axis, *lines), (axis, *lines), (*attention.columns, axis, *lines)
        parts = decode_attention.Parts(
            axis, *(self.scratch.array(FLOAT, shape) for shape in shapes)
        )
        maxima, totals, sums = (
            [place.substitute({axis: UOp.const(i)}) for i in range(plan.parts)]
            for place in parts[1:]
        )
        maximum = functools.reduce(UOp.maximum, maxima)
        if plan.parts > 1:
            rescales = [((each - maximum) * softmax.rate).exp2() for each in maxima]
            totals, sums = (list(map(operator.mul, rescales, each)) for each in (totals, sums))
        found = {
            softmax.maximum: maximum,
            softmax.total: UOp.usum(*totals),
            attention.reduction: UOp.usum(*sums),
        }
        combining = kernel_of(attention.stores[0].substitute(found, walk=True))
        name, cycles = (
            f"decode_{plan.rows}x{plan.parts}",
            decode_attention.cycles(attention, plan, self.chip),
        )
        return [
            planned(
                attention,
                name,
                cycles,
                lambda: decode_attention.Writer(attention, plan, parts).write(),
            ),
            combining,
        ]

    def in_stages(self, attention: Attention, masks: Masks, before: list[Kernel]) -> Part:
        shapes: dict[UOp, tuple[Axes, Axes]] = {
            score.rows: ((attention.row,), (score.depth,)) for score in attention.scores
        }
        shapes |= {score.keys: (attention.keys, (score.depth,)) for score in attention.scores}
        shapes |= (
            {}
            if attention.values is None
            else {attention.values: (attention.keys, attention.columns)}
        )
        matrices = {each: self.matrix(each, *shape, before) for each, shape in shapes.items()}
        return self.staged(attention, matrices, masks, before)

    def in_pieces(self, attention: Attention) -> list[Part]:
        matrices, before = float32_matmuls.attention_in_pieces(attention, self.scratch, self.chip)
        last = self.staged(attention, matrices, Masks(attention, self.made), before)
        return [*before, last]

    def staged(
        self, attention: Attention, matrices: dict[UOp, Matrix], masks: Masks, before: list[Kernel]
    ) -> Part:
        plan = staged.plan_of(attention, matrices)
        tables = BlockMasks(attention, masks, plan.rows, plan.keys, self.chip)
        table = None if plan.is_full else self.table_of(tables, before)
        cycles = staged.cycles(attention, plan, self.chip) * (LIVE_SHARE if table else 1)
        writer = functools.partial(
            staged.Writer, attention, matrices, plan, masks, table, self.chip
        )
        return planned(
            attention, f"attention_{plan.rows}x{plan.keys}", cycles, lambda: writer().write()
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


def planned(
    attention: Attention, schedule: str, cycles: float, write: Callable[[], Program]
) -> Planned:
    depth = points(attention.columns) + sum(size(score.depth) for score in attention.scores)
    return Planned(
        schedule, cycles, (*attention.batch[::-1], attention.row, *attention.keys), 2 * depth, write
    )

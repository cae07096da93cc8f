"""Gives a pass of attention a schedule that its device has, and the small kernels around that."""

from __future__ import annotations

import functools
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
from uopd.backend.ir.softmax import Partial, SoftmaxInKernel
from uopd.backend.ir.values import Program
from uopd.backend.ir.warpgroups import STAGED_BYTES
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
from uopd.backend.schedules import (
    attention_warpgroups,
    attention_waves,
    decode_attention,
    ranking,
    simd_attention,
)
from uopd.backend.schedules.attention import write

LEAST_ROWS = 32
LIVE_SHARE = 0.6  # of the tiles, as a guess, where some can be skipped


class Planner:
    """Plans the passes of one group, whose results are the buffers in `made`."""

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
        chip = self.chip
        if not chip.is_gpu:
            return self.in_simd(attention)
        if size(attention.row) < LEAST_ROWS:
            return self.as_decode(attention)
        has_stages = chip.staging_bytes >= STAGED_BYTES and bool(chip.uses_matrix_units)
        if not attention.in_halves:
            return self.in_float32(attention, has_stages)
        attention, before = gradients.with_keys_prepared(attention, self.scratch, self.made)
        masks = Masks(attention, self.made | {each.target.src[0] for each in before})
        # Without TMA, waves copy their tiles in vectors, and stages are filled more slowly.
        if has_stages and not chip.lacks_tma:
            last = self.on_warpgroups(attention, self.matrices(attention, before), masks, before)
        else:
            last = self.on_waves(attention, masks, before)
        return [*before, last]

    def in_float32(self, attention: Attention, has_stages: bool) -> list[Part]:
        rules = {"decode": self.as_decode} | ({"pieces": self.in_pieces} if has_stages else {})
        ways = [
            Way((name,), parts, cycles_of(parts, self.chip))
            for name, rule in rules.items()
            if (parts := unless_refused(functools.partial(rule, attention), f"not {name}"))
        ]
        if not ways:
            raise UnsupportedError("no schedule takes it in float32")
        return list(ranking.best(ways, self.chip).parts)

    def in_pieces(self, attention: Attention) -> list[Part]:
        matrices, before = float32_matmuls.attention_in_pieces(attention, self.scratch, self.chip)
        last = self.on_warpgroups(attention, matrices, Masks(attention, self.made), before)
        return [*before, last]

    def in_simd(self, attention: Attention) -> list[Part]:
        plan, masks = simd_attention.plan_of(attention, self.chip), Masks(attention, self.made)
        tile = plan.rows, simd_attention.KEYS
        block_mask = BlockMasks(attention, masks, *tile, self.chip).computed()
        cycles = simd_attention.cycles(attention, plan, self.chip)

        def program() -> Program:
            return simd_attention.Writer(attention, plan, block_mask).write()

        return [tiled(attention, tile, cycles, block_mask, program)]

    def on_waves(self, attention: Attention, masks: Masks, before: list[Kernel]) -> Part:
        plan = attention_waves.plan_of(attention, self.chip)
        tile = plan.rows, attention_waves.KEYS
        block_mask = self.block_mask(attention, masks, tile, before)
        cycles = attention_waves.cycles(attention, plan, self.chip)

        def program() -> Program:
            return write(attention, masks, block_mask, attention_waves.Block(attention, plan))

        return tiled(attention, tile, cycles, block_mask, program)

    def on_warpgroups(
        self, attention: Attention, matrices: dict[UOp, Matrix], masks: Masks, before: list[Kernel]
    ) -> Part:
        plan = attention_warpgroups.plan_of(attention, matrices)
        tile = plan.rows, plan.keys
        block_mask = None if plan.is_full else self.block_mask(attention, masks, tile, before)
        are_uneven = bool(block_mask and block_mask.tile in block_mask.entry.ranges)
        cycles = attention_warpgroups.cycles(attention, plan, self.chip)

        def program() -> Program:
            block = attention_warpgroups.Block(attention, matrices, plan, are_uneven, self.chip)
            return write(attention, masks, block_mask, block)

        return tiled(attention, tile, cycles, block_mask, program)

    def block_mask(
        self, attention: Attention, masks: Masks, tile: tuple[int, int], before: list[Kernel]
    ) -> BlockMask | None:
        """Adds to `before` the kernels that store it, if it does not follow from indices alone."""
        kinds = BlockMasks(attention, masks, *tile, self.chip)
        found = kinds.computed() or kinds.stored(self.scratch, before)
        if found:
            self.names.append("skips")
        return found

    def as_decode(self, attention: Attention) -> list[Part]:
        """Blocks each take a part of the keys, and a second kernel merges what they found."""
        plan, softmax = decode_attention.plan_of(attention, self.chip), attention.softmax
        if not softmax or len(attention.stores) > 1:
            raise UnsupportedError("it has gradients, and is not in halves or has few rows")
        axis, rows = UOp.range(plan.parts, -2), (attention.row, *attention.batch)
        shapes = (axis, *rows), (axis, *rows), (*attention.columns, axis, *rows)
        places = [self.scratch.array(FLOAT, shape) for shape in shapes]
        partials = []
        for part in range(plan.parts):
            maximum, *sums = (place.substitute({axis: UOp.const(part)}) for place in places)
            partials.append(Partial(maximum, sums))
        maximum, (total, weighted) = SoftmaxInKernel(softmax.rate).merged(partials)
        found = {softmax.maximum: maximum, softmax.total: total, attention.reduction: weighted}
        merging = kernel_of(attention.stores[0].substitute(found, walk=True))

        def program() -> Program:
            return decode_attention.Writer(attention, plan, axis, places).write()

        cycles = decode_attention.cycles(attention, plan, self.chip)
        return [planned(attention, f"decode_{plan.rows}x{plan.parts}", cycles, program), merging]

    def matrices(self, attention: Attention, before: list[Kernel]) -> dict[UOp, Matrix]:
        """Gives one for each operand, and adds to `before` any copies that those need."""
        shapes: dict[UOp, tuple[Axes, Axes]] = {}
        shapes |= {score.rows: ((attention.row,), (score.depth,)) for score in attention.scores}
        shapes |= {score.keys: (attention.keys, (score.depth,)) for score in attention.scores}
        if attention.values is not None:
            shapes[attention.values] = attention.keys, attention.columns
        return {operand: self.matrix(operand, *shape, before) for operand, shape in shapes.items()}

    def matrix(self, operand: UOp, side: Axes, k: Axes, before: list[Kernel]) -> Matrix:
        """Its lines run along k. Matrices that are the same compare as equal."""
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


def tiled(
    attention: Attention,
    tile: tuple[int, int],
    cycles: float,
    block_mask: BlockMask | None,
    program: Callable[[], Program],
) -> Planned:
    """The `cycles` are those of all tiles, of which a block mask skips some."""
    share = LIVE_SHARE if block_mask else 1
    return planned(attention, f"attention_{tile[0]}x{tile[1]}", cycles * share, program)


def planned(
    attention: Attention, schedule: str, cycles: float, program: Callable[[], Program]
) -> Planned:
    depth = points(attention.columns) + sum(size(score.depth) for score in attention.scores)
    return Planned(
        schedule,
        cycles,
        (*attention.batch[::-1], attention.row, *attention.keys),
        2 * depth,
        program,
    )

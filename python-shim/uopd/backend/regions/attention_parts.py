"""Gives a pass of attention a schedule that its device has, and the small kernels around that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from tinygrad.helpers import round_up
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import Axes, in_memory_order, points, reads_of, size
from uopd.backend.analysis.bfloat16s import PIECE, PIECES, WHOLE, Pairs, counts_in, pairs_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.masks import Masks
from uopd.backend.analysis.matmul import Operand, outer_reductions
from uopd.backend.analysis.matrices import Matrix, plain_matrix
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.block_mask import BlockMask
from uopd.backend.ir.softmax import Partial, SoftmaxInKernel
from uopd.backend.ir.values import Program
from uopd.backend.ir.warpgroups import PANEL
from uopd.backend.regions import gradients
from uopd.backend.regions.block_masks import BlockMasks
from uopd.backend.regions.parts import (
    Part,
    Planned,
    Scratch,
    Way,
    cycles_of,
    kernel_of,
    unless_refused,
)
from uopd.backend.regions.scores import with_plain_indices
from uopd.backend.regions.staged_matmuls import copied_in_panels
from uopd.backend.schedules import (
    attention_warpgroups,
    attention_waves,
    decode_attention,
    ranking,
    simd_attention,
)
from uopd.backend.schedules.attention import write
from uopd.backend.schedules.cost import Work
from uopd.backend.schedules.decode_attention_mma import MmaWriter

LEAST_ROWS = 32
LIVE_SHARE = 0.6  # of the tiles, as a guess, where some can be skipped


class Planner:
    """Plans the passes of one group, whose results are the buffers in `made`."""

    def __init__(self, made: set[UOp], scratch: Scratch, chip: Chip) -> None:
        self.made, self.scratch, self.chip = made, scratch, chip
        self.copies: dict[UOp, Matrix] = {}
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
        if not chip.is_gpu and attention.length is not None:
            raise UnsupportedError("its keys are ragged, and this is a CPU")
        if not chip.is_gpu:
            return self.in_simd(attention)
        if size(attention.row) < LEAST_ROWS or attention.length is not None:
            return self.as_decode(attention)
        if attention.in_halves:
            return self.in_tiles(attention, WHOLE)
        pairs = pairs_of(PIECES[FLOAT], PIECES[FLOAT], chip.allows_tf32)
        if self.is_transposed(attention):  # so that its scores get the bits that they had before
            pairs = tuple((right, left) for left, right in pairs)
        rules, copies = {"decode": self.as_decode}, dict(self.copies)
        if chip.has_stages:
            rules["pieces"] = functools.partial(self.in_tiles, pairs=pairs)
        ways = [
            Way((name,), parts, cycles_of(parts, chip))
            for name, rule in rules.items()
            if (parts := unless_refused(functools.partial(rule, attention), f"not {name}"))
        ]
        if not ways:
            raise UnsupportedError("no schedule takes it in float32")
        best = ranking.best(ways, chip)
        if best.names != ("pieces",):
            self.copies = copies
        return list(best.parts)

    def is_transposed(self, attention: Attention) -> bool:
        """Says whether a pass's keys were the rows of an earlier one, whose results it reads."""
        reads = reads_of(UOp.sink(*attention.factors))
        return any(each.src[0] in self.made and attention.row not in each.ranges for each in reads)

    def in_tiles(self, attention: Attention, pairs: Pairs) -> list[Part]:
        attention, before = gradients.with_keys_prepared(attention, self.scratch, self.made)
        masks = Masks(attention, self.made | {each.target.src[0] for each in before})
        if self.chip.has_stages:
            last = self.on_warpgroups(attention, pairs, masks, before)
        else:
            last = self.on_waves(attention, masks, before)
        return [*before, last]

    def in_simd(self, attention: Attention) -> list[Part]:
        plan, masks = simd_attention.plan_of(attention, self.chip), Masks(attention, self.made)
        tile = plan.rows, simd_attention.KEYS
        block_mask = BlockMasks(attention, masks, *tile, self.chip).computed()
        work = simd_attention.work_of(attention, plan, self.chip)

        def program() -> Program:
            return simd_attention.Writer(attention, plan, block_mask).write()

        return [tiled(attention, tile, work, block_mask, program)]

    def on_waves(self, attention: Attention, masks: Masks, before: list[Kernel]) -> Part:
        plan = attention_waves.plan_of(attention, self.chip)
        tile = plan.rows, attention_waves.KEYS
        block_mask = self.block_mask(attention, masks, tile, before)
        work = attention_waves.work_of(attention, plan, self.chip)

        def program() -> Program:
            return write(attention, masks, block_mask, attention_waves.Block(attention, plan))

        return tiled(attention, tile, work, block_mask, program)

    def on_warpgroups(
        self, attention: Attention, pairs: Pairs, masks: Masks, before: list[Kernel]
    ) -> Part:
        matrices = self.matrices(attention, counts_in(pairs)[0], before)
        plan = attention_warpgroups.plan_of(attention, matrices, pairs, self.chip)
        tile = plan.rows, plan.keys
        # The heads of a block go in step, and so cannot each skip keys of their own.
        block_mask = self.block_mask(attention, masks, tile, before) if plan.heads == 1 else None
        are_uneven = bool(block_mask and block_mask.tile in block_mask.entry.ranges)

        def program() -> Program:
            block = attention_warpgroups.Block(attention, matrices, plan, are_uneven)
            return write(attention, masks, block_mask, block)

        return tiled(attention, plan.sizes, plan.work, block_mask, program)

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
            writer = MmaWriter if plan.on_mma else decode_attention.FmaWriter
            return writer(attention, plan, axis, places).write()

        work = decode_attention.work_of(attention, plan, self.chip)
        return [planned(attention, str(plan), work, program), merging]

    def matrices(
        self, attention: Attention, pieces: int, before: list[Kernel]
    ) -> dict[UOp, Matrix]:
        """Gives one for each operand, and adds to `before` any copies that those need."""
        shapes: dict[UOp, tuple[Axes, Axes]] = {}
        shapes |= {score.rows: ((attention.row,), (score.depth,)) for score in attention.scores}
        shapes |= {score.keys: (attention.keys, (score.depth,)) for score in attention.scores}
        if attention.values is not None:
            shapes[attention.values] = attention.keys, attention.columns
        return {
            operand: self.matrix(operand, *shape, pieces, before)
            for operand, shape in shapes.items()
        }

    def matrix(
        self, operand: UOp, side: Axes, k: Axes, pieces: int, before: list[Kernel]
    ) -> Matrix:
        """Its lines run along k. Every pass has axes of its own, so the operand is first put on
        axes that follow from their order alone. Then all passes share one copy of it."""
        main = Operand(operand, ()).main
        own = (*k, *side, *in_memory_order(operand.ranges.keys() - {*k, *side}, main))
        common = tuple(UOp.range(axis.src[0], -10 - at) for at, axis in enumerate(own))
        operand = with_plain_indices(operand.substitute(dict(zip(own, common, strict=True))))
        shape = common[1 : 1 + len(side)], common[:1]
        found = plain_matrix(Operand(operand, ()), *shape, operand.dtype)
        if pieces > 1 or not (found and found.strides[1] == 1):
            if operand not in self.copies:
                dtype, width = PIECE if pieces > 1 else operand.dtype, round_up(points(k), PANEL)
                found, copy = copied_in_panels(operand, *shape, dtype, pieces, width, self.scratch)
                self.copies[operand] = found
                before.append(copy.build())
            found = self.copies[operand]
        back = dict(zip(common, own, strict=True))
        return found._replace(side=side, start=tuple(t.substitute(back) for t in found.start))


def tiled(
    attention: Attention,
    sizes: tuple[int, ...],
    work: Work,
    block_mask: BlockMask | None,
    program: Callable[[], Program],
) -> Planned:
    """The `work` is that of all tiles, of which a block mask skips some."""
    if block_mask:
        work = work._replace(phases=tuple(phase.times(LIVE_SHARE) for phase in work.phases))
    return planned(attention, f"attention_{'x'.join(map(str, sizes))}", work, program)


def planned(
    attention: Attention, schedule: str, work: Work, program: Callable[[], Program]
) -> Planned:
    depth = points(attention.columns) + sum(size(score.depth) for score in attention.scores)
    return Planned(
        schedule,
        work,
        (*attention.batch[::-1], attention.row, *attention.keys),
        2 * depth,
        program,
    )

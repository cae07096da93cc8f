"""Takes matmuls with float32 operands to the matrix units, as matmuls of bfloat16 pieces."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.helpers import round_up
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis import bfloat16s
from uopd.backend.analysis.attention import Attention
from uopd.backend.analysis.axes import in_memory_order, is_fixed, points, size
from uopd.backend.analysis.bfloat16s import LONGEST_SUM, PIECE
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Operand
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.dequantise import has_codes
from uopd.backend.ir.operand import shuffled
from uopd.backend.ir.values import Program
from uopd.backend.ir.warpgroups import PANEL, STAGED_BYTES
from uopd.backend.regions.operand_copies import copied, masked, multiplied, unrolled
from uopd.backend.regions.parts import Part, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import matmul, matmul_dequantising
from uopd.backend.schedules.product import RUN

HALF = dtypes.half


def in_pieces(contraction: Contraction, chip: Chip) -> Kernel:
    """Gives a kernel whose sums also run over pairs of pieces. That axis moves no load, so it is
    the outermost one in any schedule, and the smallest products are summed first."""
    sums = {}
    for number, each in enumerate(contraction.matmuls):
        values = [masked(operand, FLOAT) for operand in each.operands]
        counts = [bfloat16s.count_of(value) for value in values]
        pairs = bfloat16s.pairs_of(counts[0], counts[1], chip.allows_tf32)
        which, factors = UOp.range(len(pairs), -1 - number, AxisType.REDUCE), []
        for side, value in enumerate(values):
            pieces = bfloat16s.finite_pieces(value, counts[side])
            *small, main = (pieces[pair[side]] for pair in pairs)
            factors.append(bfloat16s.chosen([*small, bfloat16s.main_piece(value, main)], which))
        sums[each.reduction] = multiplied(factors[0], factors[1], (*each.k, which), each)
    return kernel_of(contraction.store.substitute(sums, walk=True))


def attention_in_pieces(
    attention: Attention, scratch: Scratch, chip: Chip
) -> tuple[dict[UOp, Matrix], list[Kernel]]:
    """Gives a matrix for each operand, with a line's pieces side by side; and the kernels that make
    those."""
    (score, *others), values = attention.scores, attention.values
    if (
        not attention.softmax
        or others
        or values is None
        or attention.factors
        or len(attention.stores) > 1
    ):
        raise UnsupportedError("it is not a lone softmax of one matmul")
    matrices, before = dict[UOp, Matrix](), list[Kernel]()
    for operand, side, k in (
        (score.rows, (attention.row,), score.depth),
        (score.keys, attention.keys, score.depth),
        (values, attention.keys, attention.columns[0]),
    ):
        padded, which = UOp.range(round_up(size(k), PANEL), -1), UOp.range(3, -2)
        piece = bfloat16s.chosen(bfloat16s.shared_pieces(operand), which)
        piece = piece.substitute({k: padded.minimum(size(k) - 1)}, walk=True)
        place, copying = copied((padded < size(k)).where(piece, 0), (padded, which), side, scratch)
        matrices[operand] = matrix_of(Operand(place, ()), side, (padded, which), PIECE, chip)
        before += copying
    return matrices, before


def dequantising(contraction: Contraction, scratch: Scratch, chip: Chip) -> list[Part] | None:
    """Gives parts for a matmul whose weights are half, or are dequantised to that."""
    only, *others = contraction.matmuls
    if others or contraction.batch or chip.staging_bytes < STAGED_BYTES:
        return None
    for inputs, weights in (only.operands, only.operands[::-1]):
        pays = contraction.dtype is FLOAT or has_codes(weights.value)
        if pays and weights.without_widening(HALF).dtype is HALF:
            return Dequantising(contraction, inputs, weights, scratch).parts(chip)
    return None


class Dequantising:
    """Its inputs are first copied: as they are if they are half too, and otherwise as pieces."""

    def __init__(
        self, whole: Contraction, inputs: Operand, weights: Operand, scratch: Scratch
    ) -> None:
        self.whole, self.matmul, self.scratch = whole, whole.matmuls[0], scratch
        self.inputs, self.weights = masked(inputs, HALF), masked(weights, HALF)
        self.k = in_memory_order(self.matmul.k, inputs.main)
        moved = self.matmul.reduction.ranges
        self.tokens = in_memory_order(moved.keys() & self.inputs.ranges.keys(), inputs.main)
        self.rows = in_memory_order(moved.keys() - {*self.tokens}, weights.main)

    def pieces(self, chip: Chip) -> tuple[list[UOp], list[bfloat16s.Pair]]:
        """Gives those of the inputs, and the pairs of a weight's piece and an input's."""
        if self.inputs.dtype is HALF:
            return [self.inputs], [(0, 0)]
        pairs = bfloat16s.pairs_of(2, bfloat16s.count_of(self.inputs), chip.allows_tf32)
        first, *rest = bfloat16s.finite_pieces(self.inputs, 1 + max(b for _, b in pairs))
        return [bfloat16s.main_piece(self.inputs, first), *rest], pairs

    def parts(self, chip: Chip) -> list[Part] | None:
        rows, tokens, k = self.rows, self.tokens, self.k
        if not all(map(is_fixed, (*rows, *k, *tokens[:-1]))) or points(k) % PANEL:
            return None
        pieces, pairs = self.pieces(chip)
        which = UOp.range(len(pieces), -1, AxisType.WEAK)
        copy = self.scratch.lines(pieces[0].dtype, k, (*tokens, which), RUN)
        place = shuffled(flat(k)) + flat((*tokens, which), points(k))
        copying = copy.src[0].index(place.simplify()).store(bfloat16s.chosen(pieces, which))
        inputs = matrix_of(Operand(copy, ()), tokens, k, copy.dtype, chip)
        task = matmul_dequantising.Task(self.weights, inputs, which, pairs, rows, tokens, k)
        longest = LONGEST_SUM if self.matmul.dtype is FLOAT else points(k)
        if (plan := matmul_dequantising.plan_of(task, longest, chip)) is None:
            return None
        part, total = UOp.range(plan.parts, -2), UOp(Ops.NOOP, FLOAT)
        store, after = self.store_of(total), []
        if plan.parts > 1:
            sums = self.scratch.array(FLOAT, (*rows, *tokens, part))
            parts = (sums.substitute({part: UOp.const(i)}) for i in range(plan.parts))
            store, after = sums.store(total), [kernel_of(self.store_of(UOp.usum(*parts)))]

        def write() -> Program:
            block = matmul_dequantising.Block(task, plan, part)
            return matmul.write(store, [replace(self.matmul, reduction=total)], block)

        multiplying = Planned(*plan.names, plan.cycles, (*tokens, *rows, *k), 2, write)
        return [unrolled(copying), multiplying, *after]

    def store_of(self, total: UOp) -> UOp:
        reduction = self.matmul.reduction
        return self.whole.store.substitute({reduction: total.cast(reduction.dtype)})

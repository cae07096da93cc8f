"""A float as a sum of bfloat16 pieces, so that matrix units can multiply it in full.

bfloat16 has float32's range and a third of its 24 bits. So x = x0 + x1 + x2 exactly, where each
piece is the rounding of what the earlier ones left, and needs no scale. A product is then a sum of
products of pieces, each of them exact. Those left out come to less than one rounding of float32.
"""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.numbers import FLOAT, fenced

PIECE = dtypes.bfloat16
PIECES = {PIECE: 1, dtypes.half: 2, FLOAT: 3}
LEAST = 2.0**-133  # the smallest positive bfloat16
CUTTING = {1: 0, 2: 4, 3: 15}  # instructions for so many pieces; a float32's first has guards

Pair = tuple[int, int]  # a piece of each of two operands, to be multiplied
Pairs = tuple[Pair, ...]
WHOLE: Pairs = ((0, 0),)  # for operands that are not in pieces


def count_of(value: UOp) -> int:
    """Returns how many pieces hold a value exactly."""
    operand = Operand(value, ())
    return next(
        count for dtype, count in PIECES.items() if operand.without_widening(dtype).dtype is dtype
    )


def pairs_of(left: int, right: int, allows_tf32: int) -> Pairs:
    """Lists the products that count, for operands of so many pieces. The smallest come first, since
    a large sum would cut off their last bits. TF32 asks for 11 bits, and two pieces have 16."""
    most = 1 if allows_tf32 else 2
    pairs = ((of_left, of_right) for of_left in range(left) for of_right in range(right))
    return tuple(sorted((pair for pair in pairs if sum(pair) <= most), key=sum, reverse=True))


def counts_in(pairs: Pairs) -> tuple[int, int]:
    """Returns how many pieces of each operand the pairs take."""
    left, right = zip(*pairs, strict=True)
    return max(left) + 1, max(right) + 1


def pieces_of(value: UOp, count: int) -> list[UOp]:
    """Returns a value's first pieces. The very first is finite if the value is, and 0 only if the
    value is. So the product of two first pieces is infinite or NaN where that of the values is."""
    rest = first = fenced(value.cast(FLOAT))
    if count_of(value) == PIECES[FLOAT]:
        size = (rest.bitcast(dtypes.uint32) & 0x7FFFFFFF).bitcast(FLOAT)
        first = (size > 2.0**127).where(rest * (1 - 2.0**-8), rest)
        first = (size < LEAST).where(rest * 2.0**16, first)
    pieces = [first.cast(PIECE)]
    for _ in range(count - 1):
        rest = fenced(rest - fenced(pieces[-1]).cast(FLOAT))
        pieces.append(rest.cast(PIECE))
    return pieces

"""A float as a sum of bfloat16 pieces, so that matrix units can multiply it in full.

bfloat16 has float32's range and a third of its 24 bits. So x = x0 + x1 + x2 exactly, where each
piece is the rounding of what the earlier ones left, and needs no scale. A product is then a sum of
products of pieces, each of them exact. Those left out come to less than one rounding of float32.
"""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.numbers import FLOAT, fenced, is_finite

PIECE = dtypes.bfloat16
LEAST = 2.0**-133  # the smallest positive bfloat16
PIECES = {PIECE: 1, dtypes.half: 2, FLOAT: 3}

# Matrix units cut each addition toward zero, so their error grows in step with a sum's length. Up
# to this many terms, it stayed within 2.6 times that of a plain float32 sum on an H100.
LONGEST_SUM = 2048

Pair = tuple[int, int]  # a piece of each of two operands, to be multiplied


def count_of(value: UOp) -> int:
    """Returns how many pieces hold a value exactly."""
    operand = Operand(value, ())
    return next(
        count for dtype, count in PIECES.items() if operand.without_widening(dtype).dtype is dtype
    )


def pairs_of(left: int, right: int, allows_tf32: int) -> list[Pair]:
    """Lists the products that count, for operands of so many pieces. The smallest come first, since
    a large sum would cut off their last bits. TF32 asks for 11 bits, and two pieces have 16."""
    most = 1 if allows_tf32 else 2
    pairs = [
        (of_left, of_right)
        for of_left in range(left)
        for of_right in range(right)
        if of_left + of_right <= most
    ]
    return sorted(pairs, key=sum, reverse=True)


def finite_pieces(value: UOp, count: int) -> list[UOp]:
    """Returns a value's pieces, which are zeros where it is not finite."""
    value = fenced(value.cast(FLOAT))
    rest = is_finite(value).where(value, 0)
    pieces = []
    for _ in range(count - 1):
        pieces.append(leading_bits(rest))
        rest = rest - pieces[-1]
    return [each.cast(PIECE) for each in (*pieces, rest)]


def leading_bits(value: UOp) -> UOp:
    """Rounds a finite float32 to the nearest piece, but never up to the next power of two. So no
    piece overflows, and a value's pieces add up to it exactly in any order."""
    bits = value.bitcast(dtypes.uint32)
    nearest, same_exponent = bits + 0x8000, bits | 0x7FFFFF
    return ((nearest < same_exponent).where(nearest, same_exponent) & 0xFFFF0000).bitcast(FLOAT)


def unless_finite(value: UOp, piece: UOp) -> UOp:
    """Returns the piece where the value is finite, and elsewhere its infinity or NaN. The result
    may be multiplied only by the other operand's first piece, since a later one may be zero, or
    have the other sign."""
    value = fenced(value.cast(FLOAT))
    return is_finite(value).where(piece, value.cast(PIECE))


def unless_lost(value: UOp, first: UOp) -> UOp:
    """Returns a first piece that is 0 only if the value is, so that an infinity times it stays an
    infinity."""
    value = fenced(value.cast(FLOAT))
    least = (value < 0).where(-LEAST, LEAST).cast(PIECE)
    return (first.eq(0) & value.ne(0)).where(least, first)


def main_piece(value: UOp, first: UOp) -> UOp:
    """Returns what stands for a value where it is multiplied by the other operand's first piece."""
    return unless_finite(value, unless_lost(value, first))


def shared_pieces(value: UOp) -> list[UOp]:
    """Returns three pieces that each serve in every pair. An infinity goes into the last, which is
    multiplied only by the other operand's first. The first piece keeps the infinity's sign, in case
    the other operand is infinite too."""
    first, second, third = finite_pieces(value, 3)
    value = fenced(value.cast(FLOAT))
    sign = (value < 0).where(-1.0, 1.0).cast(PIECE)
    return [
        is_finite(value).where(unless_lost(value, first), sign),
        second,
        unless_finite(value, third),
    ]


def chosen(pieces: list[UOp], which: UOp) -> UOp:
    """Returns pieces[which], where `which` is an axis."""
    *earlier, value = pieces
    for number, piece in reversed(list(enumerate(earlier))):
        value = (which < number + 1).where(piece, value)
    return value

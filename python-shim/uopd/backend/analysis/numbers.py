"""What is known of the numbers that a UOp takes, and how to keep tinygrad from changing them."""

from __future__ import annotations

import functools
import math

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

FLOAT = dtypes.float32
FLOATS = (dtypes.half, dtypes.bfloat16, FLOAT)
FLOAT_REACH = 126  # of float32's normal numbers, as `reach` counts
HALF_REACH = 24


def fenced(value: UOp) -> UOp:
    """Returns the same value, in a form that is as opaque as a load from memory.

    tinygrad's simplifier takes floats for real numbers, and integers for unbounded ones. It has no
    rule for NEG, which it makes only as it finishes, and the builder drops the pair again."""
    return value if value.op is Ops.INDEX or value.dtype is dtypes.bool else negated(negated(value))


def unfenced(value: UOp) -> UOp:
    is_fenced = value.op is Ops.NEG and value.src[0].op is Ops.NEG
    return unfenced(value.src[0].src[0]) if is_fenced else value


def negated(value: UOp) -> UOp:
    return value.alu(Ops.NEG)


def fence_choice(choice: UOp) -> UOp | None:
    """Fences the two sides of a `where` that chooses by position, as a pad does. Such a choice is
    settled where a schedule unrolls its axis. tinygrad would then fold the constants inside and
    outside it into one, in that kernel and not in another."""
    condition, *values = choice.src
    if has_read(condition):
        return None

    def guarded(value: UOp) -> UOp:
        has_constant = value.op in (Ops.MUL, Ops.ADD) and value.src[1].op is Ops.CONST
        return fenced(value) if has_constant else value

    return choice.replace(src=(condition, *map(guarded, values)))


FENCING_CHOICES = PatternMatcher([(UPat(Ops.WHERE, dtypes.floats, name="choice"), fence_choice)])


def custom(value: UOp, kind: tuple[object, ...], *axes: UOp) -> UOp:
    """Applies one of emit/uops.py's own ops. tinygrad loads a value only for an op that it knows,
    so the value goes by way of another dtype."""
    if value.dtype is dtypes.bool:
        return custom(value.cast(dtypes.uint8), kind, *axes).cast(dtypes.bool)
    integers = dtypes.sints if value.dtype in dtypes.uints else dtypes.uints
    bits = value.bitcast(next(each for each in integers if each.itemsize == value.dtype.itemsize))
    return UOp(Ops.CUSTOM, bits.dtype, (bits, *axes), kind).bitcast(value.dtype)


def hide_padding(product: UOp) -> UOp | None:
    """Makes the zero of a padded factor opaque, for a kernel that tinygrad lowers. Where that
    unrolls the pad's axis, it would take 0 * x for 0, and lose the NaN of an infinite x."""
    for factor, other in (product.src, product.src[::-1]):
        choice = factor
        while choice.op in (Ops.CAST, Ops.NEG):
            choice = choice.src[0]
        if choice.op is not Ops.WHERE:
            continue
        condition, value, fill = choice.src
        is_padded = fill.op is Ops.CONST and fill.arg == 0 and not has_read(condition)
        if is_padded and has_read(value) and has_read(other):
            zero = custom(UOp.const(0).cast(choice.dtype), ("within",))
            return product.substitute({choice: condition.where(value, zero)}, walk=True)
    return None


HIDING_PADDING = PatternMatcher([(UPat(Ops.MUL, dtypes.floats, name="product"), hide_padding)])


def has_read(uop: UOp) -> bool:
    return bool(uop.op_in_backward_slice_with_self(Ops.INDEX))


def is_finite(value: UOp) -> UOp:
    return (-math.inf < value) & (value < math.inf)


def unless_nan(value: UOp, otherwise: float) -> UOp:
    return value.ne(value).where(otherwise, value)


def first_term(term: UOp, op: Ops) -> UOp:
    """Prepares a term to start a reduction with. A maximum passes over a NaN that comes later, but
    would keep one that it starts with, and so depend on the order of its terms."""
    return unless_nan(term, -math.inf) if op is Ops.MAX and dtypes.is_float(term.dtype) else term


def uncast(uop: UOp) -> UOp:
    """Returns a float from before any casts among half, bfloat16 and float32."""
    is_cast = uop.op is Ops.CAST and uop.dtype in FLOATS and uop.src[0].dtype in FLOATS
    return uncast(uop.src[0]) if is_cast else uop


def unwidened(uop: UOp) -> UOp:
    """Returns a float from before it was cast to float32, which is the same number."""
    is_widened = uop.op is Ops.CAST and uop.dtype is FLOAT and uop.src[0].dtype in FLOATS
    return uop.src[0] if is_widened else uop


@functools.lru_cache(maxsize=4096)
def reach(uop: UOp) -> float:
    """Returns an exponent such that each finite value of a UOp is 0, or lies between 2^-reach and
    2^reach in size."""
    if uop.op is Ops.CONST:
        is_ordinary = not uop.is_invalid and uop.arg != 0 and math.isfinite(uop.arg)
        return abs(math.log2(abs(uop.arg))) if is_ordinary else 0
    if uop.dtype is dtypes.bool:
        return 0
    own = math.inf
    if dtypes.is_int(uop.dtype):
        own = uop.dtype.bitsize
    elif uop.dtype is dtypes.half:
        own = HALF_REACH
    if uop.op in (Ops.CAST, Ops.NEG):
        return min(own, reach(uop.src[0]))
    if uop.op is Ops.WHERE:
        return min(own, max(map(reach, uop.src[1:])))
    return min(own, sum(map(reach, uop.src))) if uop.op is Ops.MUL else own


def is_always_finite(uop: UOp) -> bool:
    if uop.op is Ops.CAST and dtypes.is_float(uop.dtype):
        source = uop.src[0].dtype
        return not dtypes.is_float(source) and (uop.dtype is FLOAT or source.itemsize == 1)
    return not dtypes.is_float(uop.dtype)


@functools.lru_cache(maxsize=4096)
def bounds(integer: UOp) -> tuple[int, int]:
    """Returns the least and the most that an integer can be. tinygrad's own bounds overlook that a
    sum or a cast may wrap round, so they count only if nothing that they rest on can."""
    if integer.op in (Ops.INDEX, Ops.NEG, Ops.BITCAST) or not may_wrap(integer):
        return int(integer.vmin), int(integer.vmax)
    if integer.op is Ops.AND and integer.src[1].op is Ops.CONST and integer.src[1].arg >= 0:
        return 0, integer.src[1].arg
    return int(integer.dtype.min), int(integer.dtype.max)


def may_wrap(integer: UOp) -> bool:
    def is_bounded_by_sources(uop: UOp) -> bool:
        return dtypes.is_int(uop.dtype) and uop.op not in (Ops.INDEX, Ops.NEG, Ops.BITCAST)

    def overflows(uop: UOp) -> bool:
        exact = uop.src[0] if uop.op is Ops.CAST else uop
        return uop.dtype is not dtypes.weakint and exact.overflows(uop.dtype)

    return any(map(overflows, integer.toposort(gate=is_bounded_by_sources)))

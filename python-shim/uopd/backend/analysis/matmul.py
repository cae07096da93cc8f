"""Finds the matmuls in a kernel.

A contraction is a kernel that stores

    epilogue(sum over k of A[batch, m, k] * B[batch, n, k])

The epilogue is any elementwise expression of one or more such matmuls. A and B are any elementwise
expressions too, which are the prologues. Each of batch, m, n and k is any number of the kernel's
axes, so a convolution is a matmul: its m is the output channel, and its n the image and the pixel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tinygrad.dtype import DType, dtypes, truncate
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    conjuncts,
    in_memory_order,
    is_fixed,
    points,
    reads_of,
    size,
    spacing,
    split_divided_axes,
    vector_lanes,
)
from uopd.backend.analysis.factors import factors_of, separated
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.masked_sums import is_nothing, regated
from uopd.backend.analysis.numbers import FLOATS, is_always_finite


@dataclass(frozen=True)
class Operand:
    value: UOp
    mask: tuple[UOp, ...]  # the operand is zero unless all of these hold

    @functools.cached_property
    def loads(self) -> list[UOp]:
        return reads_of(UOp.sink(self.value, *self.mask))

    @functools.cached_property
    def main(self) -> UOp:
        """Returns the load that takes on the most values."""
        return max(self.loads, key=lambda load: points(load.ranges))

    def without_widening(self, dtype: DType) -> UOp:
        """Returns the value from before it was widened, if it was of `dtype` then, and otherwise
        the value as it is."""
        found = before_widening(self.value, dtype) if self.value.dtype is dtypes.float32 else None
        return self.value if found is None else found

    def runs_along_k(self, side: Axes, k: Axes) -> bool:
        """Says whether neighbours in the operand's buffer differ in k, and not in m or n."""
        of_side, of_k = ((spacing(self.main, axis), -size(axis)) for axis in (side[0], k[0]))
        return of_k < of_side


def before_widening(value: UOp, dtype: DType) -> UOp | None:
    if value.op is Ops.WHERE:
        yes, no = (before_widening(each, dtype) for each in value.src[1:])
        return None if yes is None or no is None else value.src[0].where(yes, no)
    if value.op is Ops.CONST and not value.is_invalid and truncate[dtype](value.arg) == value.arg:
        return value.cast(dtype)
    return value.src[0] if value.op is Ops.CAST and value.src[0].dtype is dtype else None


@dataclass(frozen=True)
class Matmul:
    reduction: UOp
    operands: tuple[Operand, Operand]
    k: Axes
    dtype: DType  # in which the program multiplies the two

    @property
    def exposed(self) -> list[Operand]:
        """Lists the operands whose infinities and NaNs a mask on the other operand should keep out.
        Making that other one zero does not, since zero times infinity is NaN."""
        return [
            own
            for own, other in (self.operands, self.operands[::-1])
            if not {*other.mask} <= {*own.mask} and not is_always_finite(own.value)
        ]


@dataclass(frozen=True)
class Contraction:
    store: UOp
    matmuls: tuple[Matmul, ...]
    dtype: DType  # in which all operands are exact
    batch: Axes
    m: Axes
    n: Axes  # holds the output's innermost axis, unless that is in the batch

    def transposed(self) -> Contraction:
        """Returns the same contraction, with A and B in each other's place."""
        matmuls = tuple(replace(each, operands=each.operands[::-1]) for each in self.matmuls)
        return replace(self, matmuls=matmuls, m=self.n, n=self.m)

    def tiles(self, m: int, n: int) -> int:
        """Counts the tiles of that size in its output."""
        return int(ceildiv(points(self.m), m) * ceildiv(points(self.n), n) * points(self.batch))


@functools.lru_cache(maxsize=8)  # several schedules ask in turn
def contraction_of(kernel: Kernel) -> Contraction:
    """Returns the kernel as a contraction, or raises UnsupportedError if it is anything else."""
    if len(kernel.stores) != 1 or not kernel.reductions:
        raise UnsupportedError("it is not one store of sums")
    store = split_divided_axes(kernel.stores[0])
    target, outputs = store.src[0], set(store.ranges)
    found = [matmul_of(reduction, outputs) for reduction in outer_reductions(store)]
    m, n = own_axes(found[0].operands, outputs)
    if min(spacing(target, axis) for axis in m) < min(spacing(target, axis) for axis in n):
        m, n = n, m
    matmuls = tuple(oriented(matmul, outputs, m, n) for matmul in found)
    left, right = matmuls[0].operands
    leads_output = in_memory_order(outputs, target)[0] in n
    return Contraction(
        store,
        matmuls,
        exact_dtype([operand for matmul in matmuls for operand in matmul.operands]),
        side_of(outputs - m - n, target),
        side_of(m, left.main),
        side_of(n, target if leads_output else right.main),
    )


def separable_contraction(kernel: Kernel) -> Contraction:
    """Returns the kernel as a contraction whose operands can each apply their own masks, as a tiled
    matmul needs. Raises UnsupportedError if it is not one."""
    contraction = contraction_of(kernel)
    if any(matmul.exposed for matmul in contraction.matmuls):
        raise UnsupportedError("a mask on one factor would have to keep out the other")
    return contraction


def is_contraction(kernel: Kernel) -> bool:
    try:
        return bool(contraction_of(kernel))
    except UnsupportedError:
        return False


def side_of(axes: Iterable[UOp], access: UOp) -> Axes:
    """Returns axes in the order in which they are flattened into one side of a matrix."""
    ordered = in_memory_order(axes, access)
    if not all(map(is_fixed, ordered[:-1])) or any(axis.src[0].vmin < 1 for axis in ordered):
        raise UnsupportedError("a side has two symbolic axes, or may be empty")
    return ordered


def outer_reductions(store: UOp) -> list[UOp]:
    """Lists the reductions that lie within no other."""
    outside = store.toposort(gate=lambda uop: uop.op is not Ops.REDUCE)
    return [*{source: None for uop in outside for source in uop.src if source.op is Ops.REDUCE}]


def own_axes(operands: Sequence[Operand], outputs: set[UOp]) -> tuple[set[UOp], set[UOp]]:
    """Returns for each of two operands the output axes that move it alone."""
    left, right = (outputs & set(operand.value.ranges) for operand in operands)
    return left - right, right - left


def oriented(matmul: Matmul, outputs: set[UOp], m: set[UOp], n: set[UOp]) -> Matmul:
    """Returns the matmul with the operand that m moves first, and the one that n moves second."""
    for operands in (matmul.operands, matmul.operands[::-1]):
        if own_axes(operands, outputs) == (m, n):
            return replace(matmul, operands=operands)
    raise UnsupportedError("its matmuls have different sides")


def exact_dtype(operands: Sequence[Operand]) -> DType:
    exact = (
        dtype
        for dtype in FLOATS
        if all(each.without_widening(dtype).dtype is dtype for each in operands)
    )
    return next(exact, dtypes.float32)


def matmul_of(reduction: UOp, outputs: set[UOp]) -> Matmul:
    term, k, mask = peel(reduction)
    if not k or term.op is not Ops.MUL or any(uop.op is Ops.REDUCE for uop in term.toposort()):
        raise UnsupportedError("a sum's term is no plain product")
    if mask:
        term = term.substitute({load: regated(load, mask) for load in reads_of(term)}, walk=True)
    first, second = factorise(term, outputs)

    def operand(own: UOp, other: UOp) -> Operand:
        barred = outputs & (set(other.ranges) - set(own.ranges))
        return Operand(own, tuple(part for part in mask if barred.isdisjoint(part.ranges)))

    left, right = operand(first, second), operand(second, first)
    if {*left.mask, *right.mask} != {*mask} or not left.loads or not right.loads:
        raise UnsupportedError("a mask ties the two factors together, or one reads nothing")
    # The innermost axis of k is the one that an operand can load widest.
    mains = left.main, right.main
    leader = max(
        mains, key=lambda main: (max(vector_lanes(main, axis) for axis in k), points(main.ranges))
    )
    return Matmul(reduction, (left, right), side_of(k, leader), term.dtype)


def peel(uop: UOp) -> tuple[UOp, list[UOp], list[UOp]]:
    """Reads nested and masked sums as one, and returns its term, its axes and its mask."""
    axes: list[UOp] = []
    mask: list[UOp] = []
    while uop.dtype in FLOATS:
        if uop.op is Ops.REDUCE and uop.arg == (Ops.ADD, 0):
            axes += uop.src[1:]
            uop = uop.src[0]
        elif uop.op is Ops.WHERE and is_nothing(uop.src[2]):
            mask += conjuncts(uop.src[0])
            uop = uop.src[1]
        elif uop.op is Ops.CAST and (uop.dtype is dtypes.float32 or uop.src[0].op is not Ops.MUL):
            uop = uop.src[0]
        else:
            return uop, axes, mask
    raise UnsupportedError("a sum is not of floats")


def factorise(term: UOp, outputs: set[UOp]) -> tuple[UOp, UOp]:
    """Splits a term into the two factors that are each used for the most results."""
    best, most = None, 1
    for factors in (term.src, factors_of(term)):
        axes = [outputs & set(factor.ranges) for factor in factors]
        for own in axes:
            rest = set().union(*(others for others in axes if not others <= own))
            reuse = min(points(own - rest), points(rest - own))
            if reuse > most:
                best, most = rest - own, reuse
    if best is None:
        raise UnsupportedError("neither factor is used for many results")
    operands = separated(term, best)
    if operands is None:
        raise UnsupportedError("its factors could overflow if they were grouped as two")
    return operands

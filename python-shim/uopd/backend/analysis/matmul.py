"""Finds the matrix products in a kernel.

A contraction stores f(sum over k of A[batch, m, k] * B[batch, n, k]). A, B and f are any
elementwise expressions, and each of batch, m, n and k is any number of the kernel's axes. So a
convolution is one too: its m is the output channel, and its n the image and the pixel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tinygrad.dtype import DType, dtypes, truncate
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
    mask: tuple[UOp, ...]  # it is zero unless all of these hold

    @functools.cached_property
    def loads(self) -> list[UOp]:
        return reads_of(UOp.sink(self.value, *self.mask))

    @functools.cached_property
    def main(self) -> UOp:
        """The load that changes with the most axes."""
        return max(self.loads, key=lambda load: points(load.ranges))

    def narrowed(self, dtype: DType) -> UOp:
        """The value, from before it was widened if it was of `dtype` then."""
        found = before_widening(self.value, dtype) if self.value.dtype is dtypes.float32 else None
        return self.value if found is None else found

    def runs_along_k(self, side: Axes, k: Axes) -> bool:
        """Whether neighbours in its buffer differ in k, and not in m or n."""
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
        """The operands whose infinities and NaNs a mask on the other one should keep out. Making
        that other one zero does not, since zero times infinity is NaN."""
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


@functools.lru_cache(maxsize=8)  # several schedules ask in turn
def contraction_of(kernel: Kernel) -> Contraction:
    """Raises UnsupportedError if the kernel is anything else."""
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
    """Gives one whose operands can each apply their own masks, as tiles of them must."""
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
    """The axes, in the order in which they are taken as one."""
    ordered = in_memory_order(axes, access)
    if not all(map(is_fixed, ordered[:-1])) or any(axis.src[0].vmin < 1 for axis in ordered):
        raise UnsupportedError("a side has two symbolic axes, or may be empty")
    return ordered


def outer_reductions(store: UOp) -> list[UOp]:
    outside = store.toposort(gate=lambda uop: uop.op is not Ops.REDUCE)
    return [*{source: None for uop in outside for source in uop.src if source.op is Ops.REDUCE}]


def own_axes(operands: Sequence[Operand], outputs: set[UOp]) -> tuple[set[UOp], set[UOp]]:
    left, right = (outputs & set(operand.value.ranges) for operand in operands)
    return left - right, right - left


def oriented(matmul: Matmul, outputs: set[UOp], m: set[UOp], n: set[UOp]) -> Matmul:
    for operands in (matmul.operands, matmul.operands[::-1]):
        if own_axes(operands, outputs) == (m, n):
            return replace(matmul, operands=operands)
    raise UnsupportedError("its products have different sides")


def exact_dtype(operands: Sequence[Operand]) -> DType:
    exact = (dtype for dtype in FLOATS if all(o.narrowed(dtype).dtype is dtype for o in operands))
    return next(exact, dtypes.float32)


def matmul_of(reduction: UOp, outputs: set[UOp]) -> Matmul:
    term, k, mask = peel(reduction)
    if not k or term.op is not Ops.MUL or any(uop.op is Ops.REDUCE for uop in term.toposort()):
        raise UnsupportedError("a sum's term is no plain product")
    if mask:
        term = term.substitute({load: regated(load, mask) for load in reads_of(term)}, walk=True)
    values = factorise(term, outputs)
    barred = [set(other.ranges) - set(own.ranges) for own, other in (values, values[::-1])]
    masks = [tuple(c for c in mask if not outputs & axes & set(c.ranges)) for axes in barred]
    left, right = map(Operand, values, masks)
    if {*left.mask, *right.mask} != {*mask} or not left.loads or not right.loads:
        raise UnsupportedError("a mask ties the two factors together, or one reads nothing")
    # The innermost axis of k is the one that an operand can load widest.
    mains = left.main, right.main
    leader = max(
        mains, key=lambda main: (max(vector_lanes(main, axis) for axis in k), points(main.ranges))
    )
    return Matmul(reduction, (left, right), side_of(k, leader), term.dtype)


def peel(uop: UOp) -> tuple[UOp, list[UOp], list[UOp]]:
    """Nested and masked sums as one: its term, its axes, and when the term counts."""
    axes: list[UOp] = []
    mask: list[UOp] = []
    while uop.dtype in FLOATS:
        if uop.op is Ops.REDUCE and uop.arg == (Ops.ADD, 0):
            axes, uop = [*axes, *uop.src[1:]], uop.src[0]
        elif uop.op is Ops.WHERE and is_nothing(uop.src[2]):
            mask, uop = mask + conjuncts(uop.src[0]), uop.src[1]
        elif uop.op is Ops.CAST and (uop.dtype is dtypes.float32 or uop.src[0].op is not Ops.MUL):
            uop = uop.src[0]
        else:
            return uop, axes, mask
    raise UnsupportedError("a sum is not of floats")


def factorise(term: UOp, outputs: set[UOp]) -> tuple[UOp, UOp]:
    """Two factors, each with as many outputs as can be that the other does not depend on."""
    best, most = None, 1
    for factors in (term.src, factors_of(term)):
        axes = [outputs & set(factor.ranges) for factor in factors]
        for own in axes:
            rest = set().union(*(others for others in axes if not others <= own))
            if (reuse := min(points(own - rest), points(rest - own))) > most:
                best, most = rest - own, reuse
    if best is None:
        raise UnsupportedError("neither factor is used for many results")
    if (operands := separated(term, best)) is None:
        raise UnsupportedError("its factors could overflow if they were grouped as two")
    return operands

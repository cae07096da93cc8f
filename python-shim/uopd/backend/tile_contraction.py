"""Finds the matrix products in a kernel.

A contraction stores f(sum over k of A[batch, m, k] * B[batch, n, k]). A, B and f are any
elementwise expressions, and each of batch, m, n and k is any number of the kernel's axes. So a
convolution is one too: its m is the output channel, and its n the image and the pixel.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.tile_builder import VECTOR_BYTES, Builder, Sum
from uopd.backend.tile_expression import (
    Evaluator,
    Parameters,
    UnsupportedError,
    conjuncts,
    loads_of,
)

Axes = tuple[UOp, ...]  # innermost first

FLOATS = (dtypes.half, dtypes.bfloat16, dtypes.float32)
MOST_TRIED = 1 << 12  # points of a mask


@dataclass(frozen=True)
class Operand:
    value: UOp
    mask: tuple[UOp, ...]  # it is zero unless all of these hold

    @functools.cached_property
    def loads(self) -> list[UOp]:
        return loads_of(UOp.sink(self.value, *self.mask))

    @functools.cached_property
    def main(self) -> UOp:
        """The load that changes with the most axes."""
        return max(self.loads, key=lambda load: size(load.ranges))

    def narrowed(self, dtype: DType) -> UOp:
        """The value, from before it was widened if it was of `dtype` then."""
        widened = self.value.op is Ops.CAST and self.value.dtype is dtypes.float32
        return self.value.src[0] if widened and self.value.src[0].dtype is dtype else self.value


@dataclass(frozen=True)
class Product:
    reduction: UOp
    operands: tuple[Operand, Operand]
    k: Axes


@dataclass(frozen=True)
class Contraction:
    store: UOp
    products: tuple[Product, ...]
    dtype: DType  # in which all operands are exact
    batch: Axes
    m: Axes
    n: Axes  # holds the output's innermost axis, unless that is in the batch


def size(axes: Iterable[UOp]) -> int:
    return math.prod(int(axis.vmax) + 1 for axis in axes)


def is_symbolic(axis: UOp) -> bool:
    return axis.src[0].op is not Ops.CONST


def stride(index: UOp, axis: UOp) -> float:
    """How far a step along `axis` usually moves `index`."""
    if index is axis or axis not in index.ranges:
        return index is axis
    if index.op in (Ops.MUL, Ops.FLOORDIV):
        moved, other = index.src if axis in index.src[0].ranges else index.src[::-1]
        scale = abs(other.vmax) or 1
        return float(stride(moved, axis) * (scale if index.op is Ops.MUL else 1 / scale))
    return sum(stride(source, axis) for source in index.src)


def spacing(access: UOp, axis: UOp) -> float:
    return stride(access.src[1].get_idx(), axis) or math.inf


def vector_lanes(access: UOp, axis: UOp) -> int:
    """How many of an access's elements along `axis` are aligned neighbours under one gate."""
    terms = list(access.src[1].get_idx().split_uop(Ops.ADD))
    if axis not in terms or is_symbolic(axis) or axis in access.src[1].get_valid().ranges:
        return 1
    factors = (term.const_factor() for term in terms if term is not axis)
    return math.gcd(VECTOR_BYTES // access.dtype.itemsize, size([axis]), *factors)


def in_memory_order(axes: Iterable[UOp], access: UOp) -> Axes:
    """An axis of symbolic length goes last, where it changes no other's stride."""
    ordered = sorted(axes, key=lambda a: (is_symbolic(a), spacing(access, a), -a.vmax, a.arg[:-1]))
    if any(map(is_symbolic, ordered[:-1])):
        raise UnsupportedError
    return tuple(ordered)


def recognise(kernel: UOp) -> Contraction:
    """Raises UnsupportedError if the kernel is anything else."""
    end = kernel.src[0]
    if len(kernel.src) != 1 or end.op is not Ops.END or end.src[0].op is not Ops.STORE:
        raise UnsupportedError
    require_axes(end.src[1:], AxisType.GLOBAL)
    store = split_divided_axes(end.src[0])
    if len(store.src) != 2 or store.src[0].op is not Ops.INDEX:
        raise UnsupportedError
    outputs = set(store.src[0].ranges)
    found = [product_of(reduction, outputs) for reduction in outer_reductions(store)]
    if not found or outputs != set(store.ranges):
        raise UnsupportedError
    m, n = own_axes(found[0].operands, outputs)
    target = store.src[0]
    if min(spacing(target, axis) for axis in m) < min(spacing(target, axis) for axis in n):
        m, n = n, m
    products = tuple(oriented(product, outputs, m, n) for product in found)
    left, right = products[0].operands
    leads_output = in_memory_order(outputs, target)[0] in n
    return Contraction(
        store,
        products,
        exact_dtype([operand for product in products for operand in product.operands]),
        in_memory_order(outputs - m - n, target),
        in_memory_order(m, left.main),
        in_memory_order(n, target if leads_output else right.main),
    )


def require_axes(axes: Iterable[UOp], kind: AxisType) -> None:
    for axis in axes:
        if (
            axis.op is not Ops.RANGE
            or axis.arg[-1] is not kind
            or axis.src[0].vmin < 1
            or axis.src[0].ranges
        ):
            raise UnsupportedError


def split_divided_axes(store: UOp) -> UOp:
    """Heads that share their keys show as `axis // group`: a batch axis and rows, in one."""
    parts: dict[UOp, UOp] = {}
    for uop in store.toposort():
        if uop.op is not Ops.FLOORDIV or uop.src[1].op is not Ops.CONST:
            continue
        axis, group = uop.src[0], uop.src[1].arg
        if axis not in store.ranges or axis in parts or is_symbolic(axis):
            continue
        if group > 1 and size([axis]) % group == 0:
            outer, inner = (
                axis.replace(src=(UOp.const(extent),), arg=(*axis.arg[:-1], part, axis.arg[-1]))
                for part, extent in enumerate((size([axis]) // group, group))
            )
            parts |= {uop: outer, axis: outer * group + inner}
    return store.substitute(parts) if parts else store


def outer_reductions(store: UOp) -> list[UOp]:
    outside = store.toposort(gate=lambda uop: uop.op is not Ops.REDUCE)
    return [*{source: None for uop in outside for source in uop.src if source.op is Ops.REDUCE}]


def own_axes(operands: Sequence[Operand], outputs: set[UOp]) -> tuple[set[UOp], set[UOp]]:
    left, right = (outputs & set(operand.value.ranges) for operand in operands)
    return left - right, right - left


def oriented(product: Product, outputs: set[UOp], m: set[UOp], n: set[UOp]) -> Product:
    for operands in (product.operands, product.operands[::-1]):
        if own_axes(operands, outputs) == (m, n):
            return Product(product.reduction, operands, product.k)
    raise UnsupportedError


def exact_dtype(operands: Sequence[Operand]) -> DType:
    exact = (dtype for dtype in FLOATS if all(o.narrowed(dtype).dtype is dtype for o in operands))
    return next(exact, dtypes.float32)


def product_of(reduction: UOp, outputs: set[UOp]) -> Product:
    term, k, mask = peel(reduction)
    require_axes(k, AxisType.REDUCE)
    if term.op is not Ops.MUL or any(uop.op is Ops.REDUCE for uop in term.toposort()):
        raise UnsupportedError
    if mask:
        whole = UOp.sink(term, UOp.sink(*k), UOp.sink(*mask))
        whole = unwind_windows(whole)
        k, mask = list(whole.src[1].src), list(whole.src[2].src)
        term = whole.src[0].substitute(
            {load: regated(load, mask) for load in loads_of(whole.src[0])}
        )
    values = factorise(term, outputs)
    barred = [set(other.ranges) - set(own.ranges) for own, other in (values, values[::-1])]
    masks = [tuple(c for c in mask if not outputs & axes & set(c.ranges)) for axes in barred]
    left, right = map(Operand, values, masks)
    if {*left.mask, *right.mask} != {*mask} or not left.loads or not right.loads:
        raise UnsupportedError
    # The innermost axis of k is the one that an operand can load widest.
    mains = left.main, right.main
    leader = max(
        mains, key=lambda main: (max(vector_lanes(main, axis) for axis in k), size(main.ranges))
    )
    return Product(reduction, (left, right), in_memory_order(k, leader))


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
    raise UnsupportedError


def is_nothing(uop: UOp) -> bool:
    return uop.is_invalid or (uop.op is Ops.CONST and uop.arg == 0)


def factorise(term: UOp, outputs: set[UOp]) -> tuple[UOp, UOp]:
    """Two factors, each with as many outputs as can be that the other does not depend on."""
    best, most = None, 1
    for factors in (list(term.src), list(term.split_uop(Ops.MUL))):
        axes = [outputs & set(factor.ranges) for factor in factors]
        for own in axes:
            rest = set().union(*(others for others in axes if not others <= own))
            if (reuse := min(size(own - rest), size(rest - own))) > most:
                best, most = (factors, [others <= own for others in axes]), reuse
    if best is None:
        raise UnsupportedError
    left, right = (
        functools.reduce(operator.mul, (f for f, on in zip(*best, strict=True) if on is side))
        for side in (True, False)
    )
    return left, right


def regated(load: UOp, mask: Sequence[UOp]) -> UOp:
    """Under a mask, a load that is always in bounds needs none of it, and any other all of it."""
    index = load.src[1].get_idx()
    gate = [part for part in conjuncts(load.src[1].get_valid()) if part not in mask]
    if index.vmin < 0 or index.vmax >= load.src[0].max_numel():
        gate += [part for part in mask if set(part.ranges) <= set(load.ranges)]
    valid = index.valid(functools.reduce(operator.and_, gate)) if gate else index
    return load.replace(src=(load.src[0], valid))


def unwind_windows(whole: UOp) -> UOp:
    """Frees the weights of a convolution's input gradient from the pixel.

    tinygrad finds tap and position as divmod(r * S + pixel, S + d), and sums over r. If the mask
    fails wherever pixel < r * d, those are just r and pixel - r * d. `whole` holds the term, the
    axes and the mask."""
    for quotient in [uop for uop in whole.toposort() if uop.op is Ops.FLOORDIV]:
        dividend, period = quotient.src
        taps = [axis for axis in whole.src[1].src if axis in dividend.ranges]
        if len(taps) != 1 or period.op is not Ops.CONST or len(dividend.ranges) != 2:
            continue
        position = (dividend - taps[0] * period).simplify()
        if tap_count := count_taps(whole.src[2].src, taps[0], position, period.arg):
            whole = whole.replace(src=(*whole.src[:2], UOp.sink(*whole.src[2].src, position > -1)))
            whole = whole.substitute({quotient: taps[0], dividend % period: position})
            fewer = taps[0].replace(src=(UOp.const(tap_count),))
            return unwind_windows(whole.substitute({taps[0]: fewer}))
    return whole


def count_taps(mask: Sequence[UOp], tap: UOp, position: UOp, period: int) -> int:
    """How many taps the mask ever lets through; 0 if it does with a position outside the period."""
    axes = list(position.ranges)
    conditions = [part for part in mask if set(part.ranges) <= {*axes} and not loads_of(part)]
    if tap not in axes or is_symbolic(tap) or size(axes) > MOST_TRIED:
        return 0
    grid = itertools.product(*(map(Sum, range(size([axis]))) for axis in axes))
    evaluator = Evaluator(Parameters(Builder()), [dict(zip(axes, at, strict=True)) for at in grid])
    columns = evaluator.gates(conditions), evaluator.sums(tap), evaluator.sums(position)
    live = [
        (t, p) for gate, t, p in zip(*columns, strict=True) if gate is not evaluator.builder.false
    ]
    if not all(at.within(0, period - 1) for _, at in live):
        return 0
    return max((number.constant + 1 for number, _ in live), default=0)

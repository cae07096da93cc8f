"""Finds the products in a kernel whose weights pass by once, a row for each result.

Weights may be any expression of what it reads. Quantised ones are: a block of bytes holds a code of
a few bits for each weight, and scales that several share. No format is known here by its name.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    conjuncts,
    footprint,
    in_memory_order,
    is_fixed,
    points,
    reads_of,
)
from uopd.backend.analysis.factors import factors_of, separated
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, simplified
from uopd.backend.analysis.masked_sums import is_nothing
from uopd.backend.analysis.numbers import FLOAT, FLOATS, bounds, unwidened


@dataclass(frozen=True)
class Projection:
    """A reduction that is the sum along k of `inputs * weights`, or 0 unless all of `mask` hold."""

    reduction: UOp
    inputs: UOp
    weights: UOp
    k: Axes
    mask: tuple[UOp, ...]
    choices: dict[UOp, UOp]  # axes of `weights` that stand for numbers read from memory: experts

    @functools.cached_property
    def main(self) -> UOp:
        return main_read(self.weights)

    @property
    def is_quantised(self) -> bool:
        return dtypes.is_int(self.main.dtype)

    @functools.cached_property
    def bytes_a_weight(self) -> float:
        return bytes_a_weight(self.weights)

    @functools.cached_property
    def selecting_bits(self) -> list[int]:
        """The bits of k that choose which part of a byte a weight takes."""
        selecting: set[UOp] = set()
        for uop in self.weights.toposort():
            if uop.op in (Ops.WHERE, Ops.CDIV, Ops.SHR) and is_fine(uop, self.k[0]):
                selector = uop.src[uop.op is not Ops.WHERE]
                selecting.update(() if reads_of(selector) else selector.ranges)
        bits: list[int] = []
        for at, axis in enumerate(self.k):
            if axis in selecting:
                bits += range(*(twos(points(self.k[:end])) for end in (at, at + 1)))
        return bits


@dataclass(frozen=True)
class Gemv:
    """A kernel's products, which have one shape. Each output axis is of one of four kinds."""

    projections: tuple[Projection, ...]
    statistics: tuple[UOp, ...]  # its other reductions, which all rows share: a norm's
    rows: Axes  # move the weights alone
    tokens: Axes  # move the inputs alone
    batch: Axes  # move both, or choose the weights
    copies: Axes  # move neither

    @property
    def weights(self) -> int:
        """How many are multiplied."""
        return points((*self.rows, *self.tokens, *self.batch)) * self.depth * len(self.projections)

    @property
    def depth(self) -> int:
        return points(self.projections[0].k)


def main_read(weights: UOp) -> UOp:
    """Of codes, and not of a table in which they are looked up."""
    return max(reads_of(weights), key=lambda read: (read.dtype.itemsize == 1, footprint(read)))


def bytes_a_weight(weights: UOp) -> float:
    buffer = main_read(weights).src[0]
    stored = buffer.max_numel() * buffer.dtype.itemsize / points(weights.ranges)
    return float(min(stored, 4 if dtypes.is_int(buffer.dtype) else buffer.dtype.itemsize))


def twos(number: int) -> int:
    """How often 2 divides it."""
    return (number & -number).bit_length() - 1


@functools.lru_cache(maxsize=4096)
def is_fine(uop: UOp, axis: UOp) -> bool:
    """Whether it may change with each step along `axis`, as a code does and a scale does not."""
    if uop is axis or axis not in uop.ranges or uop.op is Ops.FLOORDIV:
        return uop is axis
    return any(is_fine(source, axis) for source in uop.src)


@functools.lru_cache(maxsize=64)  # fusion and several schedules ask in turn
def gemv_of(kernel: Kernel) -> Gemv | None:
    """None if the kernel is anything else."""
    if len(kernel.stores) != 1 or not kernel.reductions or kernel.reads_other_results:
        return None
    if any(u.op is Ops.REDUCE for each in kernel.reductions for u in each.backward_slice):
        return None
    if not all(is_fixed(axis) for each in kernel.reductions for axis in each.src[1:]):
        return None
    largest = max(kernel.reductions, key=lambda each: points(each.src[0].ranges))
    reads = reads_of(largest.src[0])
    weights = max(
        reads, key=lambda read: (dtypes.is_int(read.dtype), footprint(read)), default=None
    )
    if weights is None:
        return None
    others = [read for read in reads if read.src[0] is not weights.src[0]]
    lookups = [read for read in reads_of(weights.src[1]) if set(read.ranges) <= set(kernel.axes)]
    factors = unwidened(largest.src[0]).src
    shared = {axis for f in factors if weights not in f.toposort() for axis in f.ranges}
    shared.update(axis for read in lookups for axis in read.ranges)
    rows = {axis for axis in kernel.axes if axis in weights.ranges} - shared
    if not (others and rows and all(map(is_fixed, rows))):
        return None
    statistics = tuple(each for each in kernel.reductions if rows.isdisjoint(each.ranges))
    try:
        projections = tuple(
            projection_of(r, rows) for r in kernel.reductions if r not in statistics
        )
    except UnsupportedError:
        return None
    if len({points(projection.k) for projection in projections}) > 1:
        return None
    moved = {axis for each in kernel.reductions for axis in each.ranges}
    of_weights = {
        axis for p in projections for uop in (p.weights, *p.choices.values()) for axis in uop.ranges
    }
    kinds = (moved - of_weights, moved & of_weights - rows, set(kernel.axes) - moved)
    tokens, batch, copies = (in_memory_order(kind, kernel.target) for kind in kinds)
    if not all(map(is_fixed, copies)):
        return None
    return Gemv(
        projections, statistics, in_memory_order(rows, projections[0].main), tokens, batch, copies
    )


def projection_of(reduction: UOp, rows: set[UOp]) -> Projection:
    """A product that is widened at once is not rounded first, as on matrix units."""
    term, k = reduction.src[0], reduction.src[1:]
    if reduction.arg != (Ops.ADD, 0) or reduction.dtype is not FLOAT:
        raise UnsupportedError("a reduction is no sum in float32")
    mask: list[UOp] = []
    for factor in factors_of(term):
        if factor.dtype not in (*FLOATS, dtypes.weakfloat):
            raise UnsupportedError("a factor is no float")
        masks = factor.op is Ops.WHERE and is_nothing(factor.src[2])
        if masks and {*rows, *k}.isdisjoint(factor.src[0].ranges):
            mask += conjuncts(factor.src[0])
            term = term.substitute({factor: factor.src[1].cast(factor.dtype)}, walk=True)
    if (operands := separated(term, rows)) is None:
        raise UnsupportedError("a sum's term is no product of inputs and weights")
    left, right = (unwidened(each).cast(FLOAT) for each in operands)
    choices = choices_of(mask)
    if choices:
        right = simplified(right.substitute({n: axis for axis, n in choices.items()}).sink()).src[0]
    reads = reads_of(left)
    if not reads or not reads_of(right) or not set(k) <= set(right.ranges):
        raise UnsupportedError("a factor reads nothing")
    leader = max(reads, key=lambda read: points(axis for axis in k if axis in read.ranges))
    return Projection(reduction, left, right, in_memory_order(k, leader), tuple(mask), choices)


def choices_of(mask: list[UOp]) -> dict[UOp, UOp]:
    """A gather reads under the mask `0 <= n < count`. With an axis for `n` its gates fall away."""
    choices: dict[UOp, UOp] = {}
    for part in mask:
        if part.op is Ops.CMPLT and part.src[1].op is Ops.CONST:
            number, count = part.src[0], part.src[1].arg
            is_index = dtypes.is_int(number.dtype) and 1 < count < 1 << 30
            if is_index and (bounds(number)[0] >= 0 or (number < 0).ne(True) in mask):
                choices[UOp.range(count, -1 - len(choices), AxisType.GLOBAL)] = number
    return choices

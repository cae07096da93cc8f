"""Finds the GEMVs in a kernel: matrix-vector products, which read a row of weights for each result.

Weights may be any expression of what the kernel reads, and so they may be quantised: a block of
bytes holds a code of a few bits for each weight, and scales that several share. No format is known
here by its name.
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
    size,
)
from uopd.backend.analysis.factors import factors_of, separated
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, simplified
from uopd.backend.analysis.masked_sums import is_nothing
from uopd.backend.analysis.numbers import FLOAT, FLOATS, bounds, has_read, unwidened


@dataclass(frozen=True)
class Projection:
    """A projection is the sum along k of `inputs * weights`, or 0 unless all of `mask` hold."""

    reduction: UOp
    inputs: UOp
    weights: UOp
    k: Axes
    mask: tuple[UOp, ...]
    choices: dict[UOp, UOp]  # axes of `weights` that stand for numbers read from memory: experts
    statistics: dict[UOp, UOp]  # what stands in `inputs` for each statistic that they use

    @functools.cached_property
    def main(self) -> UOp:
        return main_read(self.weights)

    @property
    def is_quantised(self) -> bool:
        return dtypes.is_int(self.main.dtype)

    @functools.cached_property
    def bytes_per_weight(self) -> float:
        return bytes_per_weight(self.weights)


@dataclass(frozen=True)
class Gemv:
    """A GEMV is a kernel's projections, which all have one shape. Each of the kernel's output axes
    is among the rows, the tokens, the batch or the copies."""

    projections: tuple[Projection, ...]
    statistics: tuple[UOp, ...]  # its other reductions, which all rows share, such as a norm's
    rows: Axes  # move the weights alone
    tokens: Axes  # move the inputs alone
    batch: Axes  # move both, or choose the weights
    copies: Axes  # move neither

    @property
    def weights(self) -> int:
        """Counts the weights that are multiplied, once for each token."""
        return points((*self.rows, *self.tokens, *self.batch)) * self.depth * len(self.projections)

    @property
    def normalises_inputs(self) -> bool:
        """Says whether the inputs need a statistic, as they do if a norm's results are rounded."""
        return any(projection.statistics for projection in self.projections)

    @property
    def depth(self) -> int:
        return points(self.projections[0].k)


def main_read(weights: UOp) -> UOp:
    """Returns the read that fetches the weights. For quantised weights that is the read of their
    codes, and not of a table in which those are looked up."""
    return max(reads_of(weights), key=lambda read: (read.dtype.itemsize == 1, footprint(read)))


def bytes_per_weight(weights: UOp) -> float:
    buffer = main_read(weights).src[0]
    stored = buffer.max_numel() * buffer.dtype.itemsize / points(weights.ranges)
    return float(min(stored, 4 if dtypes.is_int(buffer.dtype) else buffer.dtype.itemsize))


@functools.lru_cache(maxsize=64)
def selecting_bits(weights: UOp, k: Axes) -> list[int]:
    """Returns the bits of k that choose which part of a byte a weight takes."""
    selecting: set[UOp] = set()
    for uop in weights.toposort():
        if uop.op in (Ops.WHERE, Ops.CDIV, Ops.SHR) and varies_with_each_step(uop, k[0]):
            selector = uop.src[0] if uop.op is Ops.WHERE else uop.src[1]
            if not reads_of(selector):
                selecting.update(selector.ranges)
    bits: list[int] = []
    for at, axis in enumerate(k):
        if axis in selecting:
            stride = points(k[:at])
            bits += range(trailing_zeros(stride), trailing_zeros(stride * size(axis)))
    return bits


def trailing_zeros(number: int) -> int:
    """Returns how many times 2 divides a number."""
    return (number & -number).bit_length() - 1


@functools.lru_cache(maxsize=4096)
def varies_with_each_step(uop: UOp, axis: UOp) -> bool:
    """Says whether a value may change with each step along `axis`, as a code does and a scale does
    not."""
    if uop is axis:
        return True
    if axis not in uop.ranges or uop.op is Ops.FLOORDIV:
        return False
    return any(varies_with_each_step(source, axis) for source in uop.src)


@functools.lru_cache(maxsize=64)  # fusion and several schedules ask in turn
def gemv_of(kernel: Kernel) -> Gemv | None:
    """Returns the kernel as a GEMV, or None if it is anything else."""
    if len(kernel.stores) != 1 or not kernel.reductions or kernel.reads_other_results:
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
    shared = {
        axis for factor in factors if weights not in factor.toposort() for axis in factor.ranges
    }
    shared.update(axis for read in lookups for axis in read.ranges)
    rows = {axis for axis in kernel.axes if axis in weights.ranges} - shared
    if not (others and rows and all(map(is_fixed, rows))):
        return None
    statistics = tuple(each for each in kernel.reductions if rows.isdisjoint(each.ranges))
    if not all(is_shared(each, kernel) for each in statistics):
        return None
    try:
        projections = tuple(
            projection_of(each, rows, statistics)
            for each in kernel.reductions
            if each not in statistics
        )
    except UnsupportedError:
        return None
    if len({points(projection.k) for projection in projections}) > 1:
        return None
    moved = {axis for each in kernel.reductions for axis in each.ranges}
    of_weights: set[UOp] = set()
    for projection in projections:
        for uop in (projection.weights, *projection.choices.values()):
            of_weights.update(uop.ranges)
    tokens = in_memory_order(moved - of_weights, kernel.target)
    batch = in_memory_order(moved & (of_weights - rows), kernel.target)
    copies = in_memory_order(set(kernel.axes) - moved, kernel.target)
    if not all(map(is_fixed, copies)):
        return None
    ordered_rows = in_memory_order(rows, projections[0].main)
    return Gemv(projections, statistics, ordered_rows, tokens, batch, copies)


def has_reduction(uop: UOp) -> bool:
    return bool(uop.op_in_backward_slice_with_self(Ops.REDUCE))


def is_shared(statistic: UOp, kernel: Kernel) -> bool:
    """Says whether a block can work a reduction out by itself, before all else."""
    return not has_reduction(statistic.src[0]) and statistic.ranges.keys() <= {*kernel.axes}


def projection_of(reduction: UOp, rows: set[UOp], statistics: tuple[UOp, ...]) -> Projection:
    """Returns a reduction as a projection, or raises UnsupportedError. As on matrix units, a
    product that is widened at once is not rounded first."""
    term, k = reduction.src[0], reduction.src[1:]
    used = [each for each in statistics if each in term.backward_slice]
    holes = {each: UOp(Ops.NOOP, each.dtype, arg=number) for number, each in enumerate(used)}
    term = term.substitute(holes, walk=True)
    if has_reduction(term):
        raise UnsupportedError("a sum lies within another")
    if reduction.arg != (Ops.ADD, 0) or reduction.dtype is not FLOAT:
        raise UnsupportedError("a reduction is no sum in float32")
    mask: list[UOp] = []
    factors = factors_of(term)
    for factor in factors:
        if factor.dtype not in (*FLOATS, dtypes.weakfloat):
            raise UnsupportedError("a factor is no float")
        if factor.op is not Ops.WHERE or not is_nothing(factor.src[2]):
            continue
        is_padding = len(factors) > 1 and not has_read(factor.src[0])  # its zeros are multiplied
        if not is_padding and {*rows, *k}.isdisjoint(factor.src[0].ranges):
            mask += conjuncts(factor.src[0])
            term = term.substitute({factor: factor.src[1].cast(factor.dtype)}, walk=True)
    operands = separated(term, rows)
    if operands is None:
        raise UnsupportedError("a sum's term is no product of inputs and weights")
    inputs, weights = (unwidened(each).cast(FLOAT) for each in operands)
    if any(hole in each.backward_slice for each in (weights, *mask) for hole in holes.values()):
        raise UnsupportedError("its weights or its mask need a statistic")
    choices = choices_of(mask)
    if choices:
        as_axes = {number: axis for axis, number in choices.items()}
        weights = simplified(weights.substitute(as_axes).sink()).src[0]
    reads = reads_of(inputs)
    if not reads or not reads_of(weights) or not set(k) <= set(weights.ranges):
        raise UnsupportedError("a factor reads nothing")
    leader = max(reads, key=lambda read: points(axis for axis in k if axis in read.ranges))
    k = in_memory_order(k, leader)
    return Projection(reduction, inputs, weights, k, tuple(mask), choices, holes)


def choices_of(mask: list[UOp]) -> dict[UOp, UOp]:
    """Returns a new axis for each number `n` that the mask tests by `0 <= n < count`, as a gather
    does. With that axis in place of `n`, the gather's gates fall away."""
    choices: dict[UOp, UOp] = {}
    for part in mask:
        if part.op is Ops.CMPLT and part.src[1].op is Ops.CONST:
            number, count = part.src[0], part.src[1].arg
            is_index = dtypes.is_int(number.dtype) and 1 < count < 1 << 30
            if is_index and (bounds(number)[0] >= 0 or (number < 0).ne(True) in mask):
                choices[UOp.range(count, -1 - len(choices), AxisType.GLOBAL)] = number
    return choices

"""Copies a matmul's operands to plain matrices first, for a device that multiplies those faster.

A convolution's patches need not be copied whole. Along one axis of the image, each pixel's patch
is the last one moved on by a step. So its matrix has lines that overlap.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    in_memory_order,
    is_fixed,
    points,
    reads_of,
    resized,
    size,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Matmul, Operand
from uopd.backend.analysis.matrices import plain_matrix
from uopd.backend.analysis.numbers import unwidened
from uopd.backend.analysis.windows import along_one_axis, step_of, with_strided_masks
from uopd.backend.regions.parts import Scratch, flat, kernel_of, unless_refused
from uopd.backend.schedules.matmul_common import large_contraction, matrix_unit
from uopd.backend.schedules.matmul_direct import MOST_COLUMNS, with_weights_first

MOST_BYTES = 1 << 30  # of one copy
RUN = 8  # elements, at multiples of which TMA's lines start


class Copy(NamedTuple):
    read: UOp  # what stands for the operand
    kernels: list[Kernel]


def masked(operand: Operand, dtype: DType) -> UOp:
    value = operand.without_widening(dtype)
    return functools.reduce(operator.and_, operand.mask).where(value, 0) if operand.mask else value


def copied(value: UOp, along: Axes, across: Axes, scratch: Scratch) -> Copy:
    """Copies a value to one matrix for each point of its other axes."""
    others = in_memory_order(value.ranges.keys() - {*along, *across}, reads_of(value)[-1])
    place = scratch.lines(value.dtype, along, (*across, *others))
    return Copy(place, [kernel_of(place.store(value))])


def ways(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[tuple[str, list[Kernel]]]:
    """Offers each way with its name. Its last kernel does the matmuls, and the others copy."""
    try:
        contraction = large_contraction(kernel, chip) if chip.has_stages else None
    except UnsupportedError:
        return
    if contraction and matrix_unit(contraction.dtype, chip):
        copier = Copier(contraction, scratch, chip)
        found = [("copies", copier.whole(turns)) for turns in copier.turnings()]
        found += [("overlaps", way) for way in copier.overlapping()]
        for name, (*copies, last) in found:
            written = (each.target.src[0] for each in copies)
            if copies and all(b.max_numel() * b.dtype.itemsize <= MOST_BYTES for b in written):
                yield name, [*copies, last]


def with_inputs_copied(kernel: Kernel, scratch: Scratch) -> Iterator[list[Kernel]]:
    """Offers a few rows times quantised weights with the rows' prologue done first, and not by each
    wave that multiplies them."""
    whole = unless_refused(lambda: with_weights_first(kernel), "no inputs to copy")
    if whole is None or points(whole.n) > MOST_COLUMNS:
        return
    before, sums = [], {}
    for matmul in whole.matmuls:
        weights, inputs = matmul.operands
        k = in_memory_order(matmul.k, inputs.main)
        if plain_matrix(inputs, whole.n, k, whole.dtype):
            continue
        copy = copied(masked(inputs, whole.dtype), k, whole.n, scratch)
        before += copy.kernels
        sums[matmul.reduction] = multiplied(weights.value, copy.read, k, matmul)
    if sums:
        yield [*before, kernel_of(whole.store.substitute(sums, walk=True))]


class Copier:
    def __init__(self, contraction: Contraction, scratch: Scratch, chip: Chip) -> None:
        self.store, self.matmuls = contraction.store, contraction.matmuls
        self.sides, self.dtype = (contraction.m, contraction.n), contraction.dtype
        self.scratch, self.chip = scratch, chip

    def turnings(self) -> list[bool]:
        """A B that runs across k can be multiplied as it is, but only in tiles of a few widths. So
        it may pay to turn a small one."""
        b, (m, n) = self.matmuls[0].operands[1], self.sides
        is_worth_a_try = points(m) > points(n) and not b.runs_along_k(n, self.matmuls[0].k)
        return [False, True] if is_worth_a_try else [False]

    def matrix(self, operand: Operand, side: Axes, k: Axes, turns: bool = False) -> Copy:
        if plain_matrix(operand, side, k, self.dtype) and not turns:
            return Copy(masked(operand, self.dtype), [])
        along_k = turns or self.dtype is dtypes.float32 or operand.runs_along_k(side, k)
        sides = (k, side) if along_k else (side, k)
        return copied(masked(operand, self.dtype), *sides, self.scratch)

    def order(self, matmul: Matmul) -> Axes:
        """Gives an order of k in which an operand needs no copy, if there is one."""
        for operand, side in zip(matmul.operands, self.sides, strict=True):
            k = in_memory_order(matmul.k, operand.main)
            if plain_matrix(operand, side, k, self.dtype):
                return k
        return matmul.k

    def whole(self, turns_b: bool) -> list[Kernel]:
        kernels, sums = [], {}
        for matmul in self.matmuls:
            k = self.order(matmul)
            a, b = map(self.matrix, matmul.operands, self.sides, (k, k), (False, turns_b))
            kernels += a.kernels + b.kernels
            sums[matmul.reduction] = multiplied(a.read, b.read, k, matmul)
        return [*kernels, kernel_of(self.store.substitute(sums, walk=True))]

    def overlapping(self) -> Iterator[list[Kernel]]:
        """Offers the ways whose matrix has lines that overlap."""
        matmul, *others = self.matmuls
        if others or not all(map(is_fixed, (*matmul.k, *self.sides[0], *self.sides[1]))):
            return
        for which, tap in itertools.product(range(2), matmul.k):
            operand, pixel = matmul.operands[which], self.sides[which][0]
            step = step_of(operand.main.src[1].get_idx().sink(), pixel, tap)
            if 0 < step < size(tap) < points(matmul.k):
                value = with_strided_masks(masked(operand, self.dtype), pixel, tap, step)
                if step_of(value, pixel, tap) == step:
                    yield self.with_window(value, which, tap, step)

    def with_window(self, value: UOp, which: int, tap: UOp, step: int) -> list[Kernel]:
        """Each row gets a few more pixels, which read on into the next row and are thrown away.
        A pixel's terms are filled up with zeros, until its lines are aligned."""
        matmul, (pixel, *rows) = self.matmuls[0], self.sides[which]
        operand, other_operand = matmul.operands[which], matmul.operands[1 - which]
        inner = sorted((axis for axis in matmul.k if axis is not tap), key=size, reverse=True)
        rows += in_memory_order(value.ranges.keys() - {pixel, *rows, *matmul.k}, operand.main)
        if step * points(inner) % RUN:
            value, other_value, inner = filled(
                inner, RUN // math.gcd(RUN, step), value, masked(other_operand, self.dtype)
            )
            other_operand = Operand(other_value, ())
        value, column = along_one_axis(value, pixel, tap, step)
        wider = resized(pixel, widened(ceildiv(size(column), step), size(pixel)))
        pitch = size(wider) * step * points(inner)
        buffer = self.scratch.buffer(self.dtype, points(rows) * pitch + points(inner) * size(tap))

        def at(position: UOp) -> UOp:
            return buffer.index(flat(inner) + position * points(inner) + flat(rows) * pitch)

        copy = at(column).store(value)
        k = (*inner, tap)
        other = self.matrix(other_operand, self.sides[1 - which], k)
        hole = UOp(Ops.NOOP, matmul.reduction.dtype)
        store = stretched(self.store.substitute({matmul.reduction: hole}), pixel, wider)
        total = multiplied(at(wider * step + tap), other.read, k, matmul)
        return [kernel_of(copy), *other.kernels, kernel_of(store.substitute({hole: total}))]


def filled(axes: list[UOp], unit: int, left: UOp, right: UOp) -> tuple[UOp, UOp, list[UOp]]:
    """Gives both values along one axis in place of several, padded to a multiple of `unit`."""
    whole = resized(axes[0], round_up(points(axes), unit), 2)
    moves = {axis: whole // points(axes[:at]) % size(axis) for at, axis in enumerate(axes)}
    left, right = (
        (whole < points(axes)).where(v.substitute(moves, walk=True), 0) for v in (left, right)
    )
    return left, right, [whole]


def multiplied(left: UOp, right: UOp, k: Axes, matmul: Matmul) -> UOp:
    """Multiplies in the program's own dtype, on which the precision that it is owed depends."""
    left, right = unwidened(left), unwidened(right)
    dtype = matmul.dtype if left.dtype is right.dtype is matmul.dtype else dtypes.float32
    term = (left.cast(dtype) * right.cast(dtype)).cast(dtypes.float32)
    return term.reduce(*k, arg=Ops.ADD).cast(matmul.reduction.dtype)


def widened(least: int, pixels: int) -> int:
    """Rounds a row's length up so that its results stay in vectors, if that wastes little."""
    rounded = round_up(least, math.gcd(pixels, RUN))
    return rounded if 4 * rounded <= 5 * least else least


def stretched(store: UOp, axis: UOp, longer: UOp) -> UOp:
    """Gives the store along a longer axis, with nothing read or written past the old end."""
    store = store.substitute({axis: longer}, walk=True)
    for access in reversed([each for each in reads_of(store) if longer in each.ranges]):
        index = access.src[1]
        gated = index.get_idx().valid(index.get_valid() & (longer < size(axis)))
        store = store.substitute({access: access.replace(src=(access.src[0], gated))}, walk=True)
    return store

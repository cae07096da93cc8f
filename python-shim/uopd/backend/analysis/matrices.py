"""Recognises the operands of a matmul that TMA can copy: plain matrices, and shifted ones."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, conjuncts, is_fixed, points, reads_of, stride_of
from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.masked_sums import is_nothing
from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.numbers import FLOAT

PANEL_BYTES = 128  # TMA copies lines as wide as some of these


class Matrix(NamedTuple):
    buffer: UOp
    start: tuple[UOp, ...]  # the terms of its first element's index
    side: Axes
    k: Axes
    strides: tuple[int, int]


class Shifted(NamedTuple):
    """A convolution's patches, if the image has its channels last. At each point of the `taps`
    they are the lines of one matrix from `shift` on, but zero where the `mask` fails."""

    matrix: Matrix  # the whole buffer, with a line for each pixel
    taps: Axes
    shift: UOp
    mask: tuple[UOp, ...]


def matrix_of(operand: Operand, side: Axes, k: Axes, dtype: DType) -> Matrix:
    """Returns an operand as a matrix. Raises UnsupportedError unless the device can copy it in
    aligned vectors."""
    read = operand.without_widening(dtype)
    if read.op is not Ops.INDEX or operand.mask:
        raise UnsupportedError("an operand is computed")
    buffer, index = read.src
    if buffer.dtype is not dtype or conjuncts(index.get_valid()) or reads_of(index):
        raise UnsupportedError("an operand is padded or gathered")
    strides = stride_of(read, side) or 0, stride_of(read, k) or 0
    start = [
        term
        for term in index.get_idx().split_uop(Ops.ADD)
        if term.ranges.keys().isdisjoint(side + k)
    ]
    inner_stride = strides[1] if dtype is FLOAT else min(strides)  # wgmma cannot transpose those
    if not all(strides) or inner_stride != 1:
        raise UnsupportedError("an operand is no matrix with a stride of 1")
    steps = max(strides), *(term.const_factor() for term in start)
    if any(step * dtype.itemsize % VECTOR_BYTES for step in steps):
        raise UnsupportedError("an operand's lines are not aligned")
    return Matrix(buffer, tuple(start), side, k, strides)


def plain_matrix(operand: Operand, side: Axes, k: Axes, dtype: DType) -> Matrix | None:
    try:
        return matrix_of(operand, side, k, dtype)
    except UnsupportedError:
        return None


def shifted_matrix(operand: Operand, side: Axes, k: Axes, dtype: DType) -> Shifted | None:
    """The first axis of k must fill whole panels, and the others move by whole lines."""
    read, mask = operand.without_widening(dtype), list(operand.mask)
    while read.op is Ops.WHERE and is_nothing(read.src[2].simplify()):
        read, mask = read.src[1], mask + conjuncts(read.src[0])
    if read.op is not Ops.INDEX or read.src[0].dtype is not dtype or operand.loads != [read]:
        return None
    buffer, index = read.src
    mask += conjuncts(index.get_valid())
    channels, taps, stride = k[:1], k[1:], stride_of(read, side) or 0
    if stride < points(channels) or stride_of(read, channels) != 1 or buffer.max_numel() % stride:
        return None
    if points(channels) * dtype.itemsize % PANEL_BYTES or stride * dtype.itemsize % VECTOR_BYTES:
        return None
    terms = index.get_idx().split_uop(Ops.ADD)
    moves = [term for term in terms if term.ranges.keys().isdisjoint(side + channels)]
    if any(term.const_factor() % stride for term in moves) or not all(map(is_fixed, k)):
        return None
    if any(channels[0] in condition.ranges or reads_of(condition) for condition in mask):
        return None
    lines = UOp.range(buffer.max_numel() // stride, -1)
    shift = UOp.const(0).usum(*(term // stride for term in moves)).simplify()
    return Shifted(Matrix(buffer, (), (lines,), channels, (stride, 1)), taps, shift, tuple(mask))

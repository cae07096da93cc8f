"""Recognises the operands of a matmul that are plain matrices, which TMA can copy."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, conjuncts, reads_of, stride_of
from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import Operand
from uopd.backend.analysis.numbers import FLOAT


class Matrix(NamedTuple):
    buffer: UOp
    start: tuple[UOp, ...]  # the terms of its first element's index
    side: Axes
    k: Axes
    strides: tuple[int, int]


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

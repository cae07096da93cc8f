"""Lets a tiled schedule take a matmul whose terms are masked, as in a convolution's gradient.

where(mask, a * b, 0) = where(mask, a, 0) * b wherever b is finite. So one kernel flags the lines of
b that are not finite, the matmul runs with the mask on a alone, and a last kernel computes the
flagged lines again as they were written.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops

from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, side_of
from uopd.backend.analysis.numbers import is_finite
from uopd.backend.regions.operand_copies import masked
from uopd.backend.regions.parts import Part, Planned, Scratch, kernel_of
from uopd.backend.schedules import serial


class Checked(NamedTuple):
    before: list[Part]
    matmul: Kernel
    after: list[Part]


def checked(contraction: Contraction, scratch: Scratch, chip: Chip) -> Checked:
    """Returns the matmul, with the kernels that flag lines before it and those that compute them
    again after it. The contraction must have one matmul, and must not read what it stores."""
    (matmul,) = contraction.matmuls
    before: list[Part] = []
    after: list[Part] = []
    for operand in matmul.exposed:
        lines = side_of(operand.value.ranges.keys() - {*matmul.k}, operand.main)
        not_finite = is_finite(masked(operand, operand.value.dtype)).ne(True).cast(dtypes.int32)
        flag = scratch.array(dtypes.int32, lines)
        along = (axis for axis in not_finite.ranges if axis not in lines)
        before.append(kernel_of(flag.store(not_finite.reduce(*along, arg=Ops.MAX))))
        write = functools.partial(serial.write, contraction.store, matmul, flag, lines, chip)
        after.append(Planned("serial", serial.work_of(lines, chip), lines, 1, write))
    return Checked(before, with_masked_operands(contraction), after)


def with_masked_operands(contraction: Contraction) -> Kernel:
    """Returns a kernel in which each matmul is one plain sum, and its operands apply the masks."""
    sums = {}
    for matmul in contraction.matmuls:
        left, right = (masked(each, each.value.dtype) for each in matmul.operands)
        total = (left * right).cast(dtypes.float32).reduce(*matmul.k, arg=Ops.ADD)
        sums[matmul.reduction] = total.cast(matmul.reduction.dtype)
    return kernel_of(contraction.store.substitute(sums, walk=True))

"""Lets tiles take a product whose terms are masked, as those of a convolution's gradient are.

where(mask, a * b, 0) = where(mask, a, 0) * b wherever b is finite. So one kernel looks for lines of
b that are not, while the product runs with the mask on a alone. A last one does those lines again.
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
    """The contraction has one product, and does not read what it stores."""
    store, (matmul,) = contraction.store, contraction.matmuls
    before, after = list[Part](), list[Part]()
    for operand in matmul.exposed:
        lines = side_of(operand.value.ranges.keys() - {*matmul.k}, operand.main)
        strays = is_finite(masked(operand, operand.value.dtype)).ne(True).cast(dtypes.int32)
        flag = scratch.array(dtypes.int32, lines)
        along = (axis for axis in strays.ranges if axis not in lines)
        before.append(kernel_of(flag.store(strays.reduce(*along, arg=Ops.MAX))))
        write = functools.partial(serial.write, store, matmul, flag, lines, chip)
        after.append(Planned("serial", serial.cycles(lines, chip), lines, 1, write))
    return Checked(before, with_masked_operands(contraction), after)


def with_masked_operands(contraction: Contraction) -> Kernel:
    """Gives a kernel in which each product is one plain sum, and its operands apply the masks."""
    sums = {}
    for matmul in contraction.matmuls:
        left, right = (masked(each, each.value.dtype) for each in matmul.operands)
        total = (left * right).cast(dtypes.float32).reduce(*matmul.k, arg=Ops.ADD)
        sums[matmul.reduction] = total.cast(matmul.reduction.dtype)
    return kernel_of(contraction.store.substitute(sums, walk=True))

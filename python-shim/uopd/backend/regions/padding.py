"""Keeps the NaNs of a convolution's padding, where a shifted matrix leaves its products out.

Those products are zeros, but NaNs where a weight is not finite. So a kernel sets a bit for each tap
that has such a weight, and the epilogue makes a NaN of any sum that had padding at such a tap.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import in_memory_order, resized, size
from uopd.backend.analysis.matmul import Contraction
from uopd.backend.analysis.matrices import Shifted
from uopd.backend.analysis.numbers import is_finite
from uopd.backend.regions.parts import Draft, Scratch, kernel_of

MOST_TAPS = 31  # each has a bit in an int32


def with_padding_counted(
    whole: Contraction, patches: Shifted, b: UOp, scratch: Scratch
) -> tuple[Contraction, Draft]:
    """Returns the convolution with that epilogue, and the kernel that sets the bits."""
    (matmul,), (channel,) = whole.matmuls, patches.matrix.k
    not_finite = is_finite(b).ne(True).cast(dtypes.int32)
    is_padding = UOp.uprod(*patches.mask).ne(True)
    flagged = padded = UOp.const(0).cast(dtypes.int32)
    for bit, place in enumerate(itertools.product(*(range(size(axis)) for axis in patches.taps))):
        tap = dict(zip(patches.taps, map(UOp.const, place), strict=True))
        own = resized(channel, size(channel), bit)
        flags = not_finite.substitute(tap | {channel: own}, walk=True)
        flagged += flags.reduce(own, arg=Ops.MAX) * (1 << bit)
        padded += is_padding.substitute(tap, walk=True).cast(dtypes.int32) * (1 << bit)
    taps = scratch.array(dtypes.int32, in_memory_order(flagged.ranges, whole.store.src[0]))
    total = matmul.reduction
    counted = (taps & padded.simplify()).ne(0).where(math.nan, total)
    store = whole.store.substitute({total: counted}, walk=True)
    return replace(whole, store=store), Draft(taps, lambda: kernel_of(taps.store(flagged)))

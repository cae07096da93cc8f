"""Split-K: shares a long reduction among workgroups, and then combines their parts in order.

sum over k of x[k] = sum over p of (sum over r of x[p * length + r]), and likewise for any other
reduction. A sum of floats changes only by its order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp, identity_element

from uopd.backend.analysis.axes import (
    Axes,
    in_memory_order,
    is_fixed,
    is_window,
    reads_of,
    resized,
    size,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.regions.parts import Scratch, flat, kernel_of

LEAST_TERMS = 1024  # of a sum that is worth splitting
LEAST_PART = 32  # terms of each part
MOST_PARTS = 1 << 23  # for all results together
RUN = 32  # of a row's terms, that a thread can load at once


def in_parts(kernel: Kernel, scratch: Scratch, chip: Chip) -> Iterator[list[Kernel]]:
    """Yields ways to split a kernel's one reduction, if it has too few results to fill the chip."""
    if len(kernel.reductions) != 1 or kernel.results > 16 * chip.threads:
        return
    whole = kernel.reductions[0]
    axes = in_memory_order(whole.src[1:], kernel.largest_read)
    is_plain = all(map(is_fixed, axes)) and whole.dtype not in dtypes.weaks and reads_of(whole)
    if not is_plain or not chip.pays(kernel.length, LEAST_TERMS):
        return
    for counts in part_counts(kernel, axes, chip):
        if math.prod(counts.values()) * kernel.results <= MOST_PARTS:
            yield split_reduction(kernel, whole, counts, scratch)


def no_longer_than(longest: int, kernel: Kernel, whole: UOp, scratch: Scratch) -> list[Kernel]:
    """Cuts a sum's outer axes into as few parts as leave none with more than `longest` terms."""
    counts = {}
    terms = 1
    for axis in in_memory_order(whole.src[1:], kernel.largest_read):
        room = max(longest // terms, 1)
        if size(axis) > room:
            counts[axis] = ceildiv(size(axis), room)
        terms *= ceildiv(size(axis), counts.get(axis, 1))
    return split_reduction(kernel, whole, counts, scratch)


def split_reduction(
    kernel: Kernel, whole: UOp, counts: dict[UOp, int], scratch: Scratch
) -> list[Kernel]:
    """Returns a kernel that reduces each part, and one that combines the parts. `counts` says into
    how many parts each axis is cut. Past the end of an axis a part reads from its start again, and
    throws that away."""
    term = whole.src[0]
    parts: list[UOp] = []
    rests = [
        axis for axis in in_memory_order(whole.src[1:], kernel.largest_read) if axis not in counts
    ]
    for axis, count in counts.items():
        part = resized(axis, count)
        rest = resized(axis, ceildiv(size(axis), count), 1)
        parts.append(part)
        rests.insert(0, rest)
        at = flat((rest, part))
        term = term.substitute({axis: at % size(axis)}, walk=True)
        term = (at < axis.src[0]).where(term, identity_element(whole.arg[0], whole.dtype))
    place = scratch.array(whole.dtype, (*in_memory_order(whole.ranges, kernel.target), *parts))
    total = kernel.stores[0].substitute({whole: whole.replace(src=(place, *parts))}, walk=True)
    return [kernel_of(place.store(whole.replace(src=(term, *rests)))), kernel_of(total)]


def part_counts(kernel: Kernel, axes: Axes, chip: Chip) -> Iterator[dict[UOp, int]]:
    """Yields choices of how many parts to cut some of a sum's axes into. As a rule one of the outer
    axes is cut. In a window it may be all the inner ones, so that a thread has a short run for a
    few results."""
    for most in sorted({2, 4, 16, chip.workgroups // 2, chip.workgroups}):
        if 1 < most < kernel.length and chip.pays(kernel.length // most, LEAST_PART):
            axis = next((each for each in axes[::-1] if size(each) >= most), max(axes, key=size))
            count = largest_divisor(size(axis), most)
            yield {axis: count if 2 * count > min(most, size(axis)) else most}
    if len(axes) > 1 and is_window(kernel.largest_read):
        runs = size(axes[0]) // largest_divisor(size(axes[0]), RUN)
        counts = {axes[0]: runs} | {axis: size(axis) for axis in axes[1:-1]}
        yield from (counts, counts | {axes[-1]: largest_divisor(size(axes[-1]), 4)})


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)

"""How a convolution's window moves with the pixel."""

from __future__ import annotations

import itertools

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, is_fixed, is_linear, linear_form, resized, size
from uopd.backend.analysis.wraps import is_computable, is_small, tabulate


def step_of(value: UOp, pixel: UOp, tap: UOp) -> int:
    """The `step` if it depends on the two only through pixel * step + tap, and otherwise 0."""
    steps = set()
    for uop in value.toposort():
        for source in () if is_linear(uop) else uop.src:
            multiples = linear_form(source)
            if pixel in multiples or tap in multiples:
                steps.add(multiples[pixel] / multiples[tap] if multiples[tap] else 0)
    return int(step) if len(steps) == 1 and (step := steps.pop()) == int(step) else 0


def swept(value: UOp, pixel: UOp, tap: UOp, step: int) -> tuple[UOp, UOp]:
    """The value along one axis that passes once over all that the windows cover; and that axis."""
    column = resized(tap, (size(pixel) - 1) * step + size(tap), 1)
    return value.substitute({pixel: UOp.const(0), tap: column}, walk=True), column


def without_overlaps(value: UOp, axes: Axes) -> UOp:
    """It takes the same values along these axes, but no longer once for each window."""
    for pixel, tap in itertools.permutations(filter(is_fixed, axes), 2):
        if 0 < (step := step_of(value, pixel, tap)) < size(tap):
            value = swept(value, pixel, tap, step)[0]
    return value


def with_strided_masks(value: UOp, pixel: UOp, tap: UOp, step: int) -> UOp:
    """tinygrad shortens `2 * pixel + tap < 1` to `pixel + tap < 1`, and this restores it."""
    position, restored = pixel * step + tap, {}
    for uop in value.toposort() if is_small([pixel, tap]) else ():
        if uop.op is Ops.CMPLT and uop.ranges and is_computable(uop, [pixel, tap]):
            at, holds = tabulate([position, uop], [pixel, tap])
            limit = 1 + int(at[holds].max(initial=-1))
            if (holds == (at < limit)).all():
                restored[uop] = position < limit
    return value.substitute(restored, walk=True)

"""Finds how a convolution's window moves with the pixel.

With a stride of 2 and 3 taps, the input is read at pixel * 2 + tap. The step is 2, and each window
overlaps the next by one element.
"""

from __future__ import annotations

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    conjuncts,
    is_linear,
    linear_form,
    resized,
    size,
)
from uopd.backend.analysis.wraps import bounds_under, is_computable, is_small, tabulate


def step_of(value: UOp, pixel: UOp, tap: UOp) -> int:
    """Returns `step` if a value depends on the two axes only through pixel * step + tap, and
    otherwise 0."""
    steps = set()
    for uop in value.toposort():
        if is_linear(uop):
            continue
        for source in uop.src:
            multiples = linear_form(source)
            if pixel in multiples or tap in multiples:
                steps.add(multiples[pixel] / multiples[tap] if multiples[tap] else 0)
    if len(steps) != 1:
        return 0
    (step,) = steps
    return int(step) if step == int(step) else 0


def along_one_axis(value: UOp, pixel: UOp, tap: UOp, step: int) -> tuple[UOp, UOp]:
    """Returns the value along one new axis that passes once over all that the windows cover, and
    that axis."""
    column = resized(tap, (size(pixel) - 1) * step + size(tap), 1)
    return value.substitute({pixel: UOp.const(0), tap: column}, walk=True), column


def with_strided_masks(value: UOp, pixel: UOp, tap: UOp, step: int) -> UOp:
    """Restores masks of the form `pixel * step + tap < limit`, where that gives the same at every
    pixel and tap. tinygrad shortens `2 * pixel + tap < 1` to `pixel + tap < 1`."""
    if not is_small([pixel, tap]):
        return value
    position = pixel * step + tap
    restored = {}
    for uop in value.toposort():
        if uop.op is Ops.CMPLT and uop.ranges and is_computable(uop, [pixel, tap]):
            at, holds = tabulate([position, uop], [pixel, tap])
            limit = 1 + int(at[holds].max(initial=-1))
            if (holds == (at < limit)).all():
                restored[uop] = position < limit
    return value.substitute(restored, walk=True)


def divided(index: UOp, divisor: int, gate: UOp) -> tuple[UOp, UOp]:
    """Returns an index's quotient and remainder wherever its gate holds. They are linear if the
    gate keeps a window from carrying into the quotient, as it does at the edges of an image."""
    form = linear_form(index)
    rest = {part: multiple for part, multiple in form.items() if multiple % divisor}
    below = UOp.const(0).usum(*(part * multiple for part, multiple in rest.items()))
    least, most = bounds_under(below, conjuncts(gate))
    if least // divisor != most // divisor:
        return index // divisor, index % divisor
    carry = UOp.const(least // divisor)
    above = (part * (multiple // divisor) for part, multiple in form.items() if part not in rest)
    return carry.usum(*above), below - carry * divisor

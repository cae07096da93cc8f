"""How a convolution's window moves with the pixel."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_linear, linear_form
from uopd.backend.analysis.wraps import is_computable, is_small, tabulate, tabulate_under


def step_of(value: UOp, pixel: UOp, tap: UOp) -> int:
    """The `step` if it depends on the two only through pixel * step + tap, and otherwise 0."""
    steps = set()
    for uop in value.toposort():
        for source in () if is_linear(uop) else uop.src:
            multiples = linear_form(source)
            if pixel in multiples or tap in multiples:
                steps.add(multiples[pixel] / multiples[tap] if multiples[tap] else 0)
    return int(step) if len(steps) == 1 and (step := steps.pop()) == int(step) else 0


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


def unwind_windows(whole: UOp) -> UOp:
    """Frees the weights of an input's gradient from the pixel. `whole` is a sink of a sum's term,
    a sink of its axes and a sink of its mask.

    tinygrad finds tap and position as divmod(r * S + pixel, S + d), and sums over r. If the mask
    fails wherever pixel < r * d, those are just r and pixel - r * d."""
    for quotient in [uop for uop in whole.toposort() if uop.op is Ops.FLOORDIV]:
        dividend, period = quotient.src
        taps = [axis for axis in whole.src[1].src if axis in dividend.ranges]
        if len(taps) != 1 or period.op is not Ops.CONST or len(dividend.ranges) != 2:
            continue
        position = (dividend - taps[0] * period).simplify()
        if tap_count := count_taps(whole.src[2].src, taps[0], position, period.arg):
            whole = whole.replace(src=(*whole.src[:2], UOp.sink(*whole.src[2].src, position > -1)))
            whole = whole.substitute({quotient: taps[0], dividend % period: position})
            fewer = taps[0].replace(src=(UOp.const(tap_count),))
            return unwind_windows(whole.substitute({taps[0]: fewer}))
    for quotient in [uop for uop in whole.toposort() if uop.op is Ops.FLOORDIV]:
        if (plain := known_under(whole.src[2].src, quotient, whole.src[1].src)) is not None:
            return unwind_windows(whole.substitute({quotient: plain}))
    return whole


def known_under(mask: Sequence[UOp], value: UOp, taps: Sequence[UOp]) -> UOp | None:
    """The constant or the tap that it equals, wherever the rest of the mask holds."""
    axes = list(value.ranges)
    tap = next((axis for axis in axes if axis in taps), None)
    if tap is None or len(axes) != 2 or not (is_small(axes) and is_computable(value, axes)):
        return None
    rest = [part for part in mask if value not in part.backward_slice]
    values, numbers = tabulate_under([value, tap], rest, axes)
    if not values.size:
        return None
    if values.min() == values.max():
        return UOp.const(int(values[0]))
    return tap if (values == numbers).all() else None


def count_taps(mask: Sequence[UOp], tap: UOp, position: UOp, period: int) -> int:
    """How many taps the mask ever lets through; 0 if it does with a position outside the period."""
    axes = list(position.ranges)
    if not (tap in axes and is_small(axes) and is_computable(position, axes)):
        return 0
    taps, at = tabulate_under([tap, position], mask, axes)
    return int(taps.max(initial=-1)) + 1 if ((at >= 0) & (at < period)).all() else 0

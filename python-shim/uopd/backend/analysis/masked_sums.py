"""Shortens sums whose mask lets few of their terms through, as tinygrad writes many gradients.

Each rule gives a sum's axis a new meaning, in which most terms count:

    unwound     the gradient of a window's input, which tinygrad finds by a division
    in_phases   a stride's holes, in that and in a transposed convolution
    in_a_band   the gradient of a resize, where only nearby terms name each result
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp

from uopd.backend.analysis.axes import (
    collected,
    conjuncts,
    halves_of,
    is_fixed,
    linear_form,
    reads_of,
    resized,
    size,
)
from uopd.backend.analysis.numbers import bounds
from uopd.backend.analysis.wraps import (
    COMPUTABLE,
    bounds_under,
    is_computable,
    is_small,
    tabulate,
    tabulate_under,
)
from uopd.backend.settings import applied

if TYPE_CHECKING:
    from numpy.typing import NDArray

LEAST_SHORTENING = 4  # of a sum, by a band


def is_nothing(uop: UOp) -> bool:
    return uop.is_invalid or (uop.op is Ops.CONST and uop.arg == 0)


def regated(load: UOp, mask: Sequence[UOp]) -> UOp:
    """Under a mask, a load that is always in bounds needs none of it, and any other all of it."""
    index = load.src[1].get_idx()
    gate = [part for part in conjuncts(load.src[1].get_valid()) if part not in mask]
    least, most = bounds(index)
    if least < 0 or most >= load.src[0].max_numel():
        gate += [part for part in mask if set(part.ranges) <= set(load.ranges)]
    valid = index.valid(functools.reduce(operator.and_, gate)) if gate else index
    return load.replace(src=(load.src[0], valid))


class MaskedSum(NamedTuple):
    term: UOp
    axes: tuple[UOp, ...]
    mask: tuple[UOp, ...]

    @staticmethod
    def of(reduction: UOp) -> MaskedSum:
        term, mask = reduction.src[0], list[UOp]()
        while term.op is Ops.WHERE and is_nothing(term.src[2]):
            term, mask = term.src[1], mask + conjuncts(term.src[0])
        return MaskedSum(term, reduction.src[1:], (*mask,))

    def moved(self, moves: Mapping[UOp, UOp], *more: UOp) -> MaskedSum:
        """With `more` in its mask, which it then moves too. An axis of an enclosing reduction stays
        outside, even if a move names it."""
        whole = UOp.sink(self.term, *self.mask, *more).substitute(dict(moves), walk=True)
        term, *mask = collected(whole).simplify().src
        outer = {axis for each in (self.term, *self.mask) for axis in each.ranges} - {*self.axes}
        outer = {new for axis in outer for new in moves.get(axis, axis).ranges}
        indices = (moves.get(axis, axis) for axis in self.axes)
        axes = (new for index in indices for new in summed_in(index) if new not in outer)
        return MaskedSum(term, (*axes,), (*(each for part in mask for each in conjuncts(part)),))

    def in_place_of(self, reduction: UOp) -> UOp:
        gated = {load: regated(load, self.mask) for load in reads_of(self.term)}
        term = self.term.substitute(gated, walk=True)
        term = UOp.const(True).uprod(*self.mask).where(term, 0) if self.mask else term
        return reduction.replace(src=(term, *self.axes)) if self.axes else term


def summed_in(index: UOp) -> list[UOp]:
    return [axis for axis in index.ranges if axis.arg[-1] is AxisType.REDUCE]


def shorter(axis: UOp, count: int) -> UOp:
    """A new axis in its place. One of a single point is a constant."""
    return resized(axis, count) if count > 1 else UOp.const(0)


def shortened(sink: UOp) -> UOp | None:
    """By the first rule that fits."""
    for reduction in sink.toposort():
        if reduction.op is not Ops.REDUCE or reduction.arg != (Ops.ADD, 0):
            continue
        whole = MaskedSum.of(reduction)
        if found := unwound(whole) or freed(reduction) or in_a_band(whole):
            return sink.substitute({reduction: found.in_place_of(reduction)}, walk=True)
        if phased := in_phases(whole, sink):
            applied["phases"] += 1
            found, moves = phased
            sink = sink.substitute({reduction: found.in_place_of(reduction)}, walk=True)
            return sink.substitute(moves, walk=True)
    return None


def freed(reduction: UOp) -> MaskedSum | None:
    """Of the condition under which a padded result uses it, if its loads are safe without."""
    choice = reduction.src[0]
    if choice.op is not Ops.WHERE or not choice.src[2].is_invalid:
        return None
    if not choice.src[0].ranges.keys().isdisjoint(reduction.src[1:]):
        return None
    term = choice.src[1].substitute(dict.fromkeys(conjuncts(choice.src[0]), UOp.const(True)))
    for buffer, index in (load.src for load in reads_of(term)):
        least, most = bounds_under(index.get_idx(), conjuncts(index.get_valid()))
        if least < 0 or most >= buffer.max_numel():
            return None
    applied["padding"] += 1
    return MaskedSum(term, reduction.src[1:], ())


# ---- Windows ----


def unwound(whole: MaskedSum) -> MaskedSum | None:
    """tinygrad finds tap and position by dividing r * S + pixel, and sums over more r than there
    are taps. Where its mask holds, each of those divisions is plainly linear."""
    for part in whole.mask:
        axes = sorted(part.ranges, key=whole.axes.__contains__)
        paired = [axis in whole.axes for axis in axes] == [False, True] and is_small(axes)
        if paired and divisions_of(part, axes) and (found := Window(whole, *axes).unwound()):
            applied["windows"] += 1
            return found
    return None


def divisions_of(uop: UOp, axes: Sequence[UOp]) -> list[UOp]:
    found = (each for each in uop.toposort() if each.op in (Ops.FLOORDIV, Ops.FLOORMOD))
    return [each for each in found if axes[-1] in each.ranges and is_computable(each, axes)]


class Window:
    """The pairs of a pixel and a tap for which a sum's mask holds."""

    def __init__(self, whole: MaskedSum, pixel: UOp, tap: UOp) -> None:
        self.whole, self.pixel, self.tap, self.axes = whole, pixel, tap, [pixel, tap]
        self.mask = [part for part in whole.mask if is_computable(part, self.axes)]

    def live(self, *values: UOp) -> list[NDArray[Any]]:
        return tabulate_under(values, self.mask, self.axes)

    def fitted(self, value: UOp, *terms: UOp) -> UOp | None:
        """A sum of multiples of the terms, which equals the value in each pair."""
        import numpy as np  # a new process with no convolution need not wait for it

        values, *columns = self.live(value, *terms)
        steps = np.stack([column - column[0] for column in columns], 1)
        multiples = np.linalg.lstsq(steps, values - values[0])[0].round().astype(int)
        if (steps @ multiples != values - values[0]).any():
            return None
        constant = int(values[0] - multiples @ [column[0] for column in columns])
        return UOp.const(constant).usum(*map(operator.mul, terms, multiples.tolist())).simplify()

    def outline(self, position: UOp, taps: int) -> tuple[list[UOp], UOp] | None:
        """The same mask, as bounds and a stride for the position; and the position in strides."""
        (at,) = self.live(position)
        least, most = int(at.min()), int(at.max())
        stride = math.gcd(*set((at - least).tolist())) or 1
        mask = [(position < least).ne(True), position < most + 1, (position - least) % stride < 1]
        same = tabulate_under([self.tap], [*mask, self.tap < taps], self.axes)[0].size == at.size
        return (mask, (position - least) // stride) if same else None

    def unwound(self) -> MaskedSum | None:
        """The taps are turned round too, so that the window moves as a forward one does."""
        whole, count = self.whole, int(self.live(self.tap)[0].max(initial=-1)) + 1
        if not 0 < count < size(self.tap):
            return None
        others = [part for part in whole.mask if part not in self.mask]
        rest = UOp.sink(whole.term, *others).substitute(dict.fromkeys(self.mask, UOp.const(True)))
        divisions = divisions_of(UOp.sink(rest, *self.mask), self.axes)
        linear = {each: self.fitted(each, *self.axes) for each in divisions}
        positions = (fit for fit in linear.values() if fit is not None and self.pixel in fit.ranges)
        outlines = (self.outline(position, count) for position in (*positions, self.pixel))
        mask, strides = next(filter(None, outlines), (self.mask, self.pixel))
        plain = {
            each: self.fitted(each, strides, self.tap) if fit is None else fit
            for each, fit in linear.items()
        }
        moves = {each: fit for each, fit in plain.items() if fit is not None}
        term, *others = rest.substitute(moves, walk=True).src
        turned = count - 1 - shorter(self.tap, count)
        return MaskedSum(term, whole.axes, (*others, *mask)).moved({self.tap: turned})


# ---- Strides ----


def factor_masks(term: UOp) -> Iterator[UOp]:
    """Conditions without which one of its factors is zero."""
    if term.op in (Ops.CAST, Ops.MUL):
        for source in term.src:
            yield from factor_masks(source)
    elif term.op is Ops.WHERE and is_nothing(term.src[2]):
        yield from conjuncts(term.src[0])
    elif term.op is Ops.REDUCE and term.arg == (Ops.ADD, 0):
        yield from factor_masks(term.src[0])


def in_phases(whole: MaskedSum, sink: UOp) -> tuple[MaskedSum, dict[UOp, UOp]] | None:
    """If only the terms count in which a tap plus a pixel is a multiple of a stride, the pixel is
    parted into its phase and the rest, and the taps go by strides. What they read then is the same
    in all phases. This also gives the pixel's parts."""
    for part in (*whole.mask, *factor_masks(whole.term)):
        if part.op is not Ops.CMPLT or part.src[0].op is not Ops.FLOORMOD or part.src[1].arg != 1:
            continue
        position, stride = part.src[0].src[0], part.src[0].src[1].arg
        form = linear_form(position)
        start = form.pop(UOp.const(1), 0)
        tap = next((axis for axis in whole.axes if axis in form), None)
        pixel = next((axis for axis in form if axis in sink.src[0].src[1:]), None)
        if tap is None or pixel is None or not isinstance(stride, int) or {*form.values()} != {1}:
            continue
        if len(form) != 2 or not (is_fixed(tap) and is_fixed(pixel)) or size(pixel) % stride:
            continue
        rest, phase = halves_of(pixel, stride)
        first = -start % stride
        taken = (
            shorter(tap, (size(tap) + stride - 2 - first) // stride + 1) * stride + first - phase
        )
        moves = {pixel: rest * stride + phase}
        within = (
            taken > -1,
            taken < size(tap),
            position > position.vmin - 1,
            position < position.vmax + 1,
        )
        return whole.moved({tap: taken, **moves}, *within), moves
    return None


# ---- Bands ----


def in_a_band(whole: MaskedSum) -> MaskedSum | None:
    """Floats may round another way on the device, so a band that follows from them is wider."""
    choice = whole.term
    if (
        choice.op is not Ops.WHERE
        or choice.src[0].op is not Ops.CMPNE
        or not is_nothing(choice.src[1])
    ):
        return None
    misses, steps = choice.src[0], choice.src[0].toposort()
    axes = sorted(misses.ranges, key=whole.axes.__contains__)
    if [axis in whole.axes for axis in axes] != [False, True] or not is_small(axes):
        return None
    plain = {*COMPUTABLE, Ops.CAST}
    if any(
        u.op not in plain or u.is_invalid or not (u.dtype.fmt or u.dtype in dtypes.weaks)
        for u in steps
    ):
        return None
    result, axis = axes
    results, terms, missed = tabulate([result, axis, misses], axes)
    leads = (terms - results * size(axis) // size(result))[~missed]
    margin = any(dtypes.is_float(uop.dtype) for uop in steps)
    least, most = (
        int(leads.min(initial=size(axis))) - margin,
        int(leads.max(initial=-size(axis))) + margin,
    )
    if not 0 < LEAST_SHORTENING * (most - least + 1) <= size(axis):
        return None
    taken = result * size(axis) // size(result) + least + shorter(axis, most - least + 1)
    applied["bands"] += 1
    inside = taken.maximum(0).minimum(size(axis) - 1)
    return whole.moved({axis: inside}, taken > -1, taken < size(axis))

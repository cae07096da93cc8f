"""Shortens sums whose mask lets few of their terms through, as tinygrad writes many gradients.

A sum is the same over any set of terms that has all those which its mask lets through. Each rule
finds a smaller such set, or a simpler mask:

    bounded     a sum whose mask ends an axis early, as in the gradient of a 1x1 convolution
    unwound     the gradient of a window's input, which tinygrad finds by a division
    freed       a sum under the mask of a padded result, which its loads do not need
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
from tinygrad.helpers import ceildiv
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

LEAST_SHORTENING = 4  # a band must make a sum this many times shorter


def is_nothing(uop: UOp) -> bool:
    return uop.is_invalid or (uop.op is Ops.CONST and uop.arg == 0)


def regated(load: UOp, mask: Sequence[UOp]) -> UOp:
    """Returns a load with the gate that it needs under a mask. One that is always in bounds needs
    none of the mask, and any other needs all of it."""
    index = load.src[1].get_idx()
    gate = [part for part in conjuncts(load.src[1].get_valid()) if part not in mask]
    least, most = bounds(index)
    if least < 0 or most >= load.src[0].max_numel():
        gate += [part for part in mask if set(part.ranges) <= set(load.ranges)]
    valid = index.valid(functools.reduce(operator.and_, gate)) if gate else index
    return load.replace(src=(load.src[0], valid))


class MaskedSum(NamedTuple):
    """A masked sum adds up `term` along `axes`, wherever all of `mask` hold."""

    term: UOp
    axes: tuple[UOp, ...]
    mask: tuple[UOp, ...]

    @staticmethod
    def of(reduction: UOp) -> MaskedSum:
        term = reduction.src[0]
        mask: list[UOp] = []
        while term.op is Ops.WHERE and is_nothing(term.src[2]):
            mask += conjuncts(term.src[0])
            term = term.src[1]
        return MaskedSum(term, reduction.src[1:], (*mask,))

    def moved(self, moves: Mapping[UOp, UOp], *more: UOp) -> MaskedSum:
        """Returns the sum after a change of variables, with `more` conditions added to its mask
        first. An axis of an enclosing reduction stays outside, even if a move names it."""
        whole = UOp.sink(self.term, *self.mask, *more).substitute(dict(moves), walk=True)
        term, *mask = collected(whole).simplify().src
        outer = {axis for each in (self.term, *self.mask) for axis in each.ranges} - {*self.axes}
        outer = {new for axis in outer for new in moves.get(axis, axis).ranges}
        indices = (moves.get(axis, axis) for axis in self.axes)
        axes = (new for index in indices for new in summed_in(index) if new not in outer)
        conditions = (each for part in mask for each in conjuncts(part))
        return MaskedSum(term, tuple(axes), tuple(conditions))

    def in_place_of(self, reduction: UOp) -> UOp:
        gated = {load: regated(load, self.mask) for load in reads_of(self.term)}
        term = self.term.substitute(gated, walk=True)
        if self.mask:
            term = UOp.const(True).uprod(*self.mask).where(term, 0)
        return reduction.replace(src=(term, *self.axes)) if self.axes else term


def summed_in(index: UOp) -> list[UOp]:
    return [axis for axis in index.ranges if axis.arg[-1] is AxisType.REDUCE]


def shorter(axis: UOp, count: int) -> UOp:
    """Returns a new axis of `count` points to replace one, or the constant 0 for a single point."""
    return resized(axis, count) if count > 1 else UOp.const(0)


def shortened(sink: UOp) -> UOp | None:
    """Returns the kernel with one sum rewritten by the first rule that fits, or None if none
    does."""
    for reduction in sink.toposort():
        if reduction.op is not Ops.REDUCE or reduction.arg != (Ops.ADD, 0):
            continue
        whole = MaskedSum.of(reduction)
        if found := bounded(whole) or unwound(whole) or freed(reduction) or in_a_band(whole):
            return sink.substitute({reduction: found.in_place_of(reduction)}, walk=True)
        if phased := in_phases(whole, sink):
            applied["phases"] += 1
            found, moves = phased
            sink = sink.substitute({reduction: found.in_place_of(reduction)}, walk=True)
            return sink.substitute(moves, walk=True)
    return None


def bounded(whole: MaskedSum) -> MaskedSum | None:
    """Ends an axis at the constant that the mask holds it below."""
    for part in whole.mask:
        if part.op is Ops.CMPLT and part.src[0] in whole.axes and part.src[1].op is Ops.CONST:
            axis, count = part.src[0], part.src[1].arg
            if is_fixed(axis) and 0 < count < size(axis):
                applied["bounds"] += 1
                return whole.moved({axis: shorter(axis, count)})
    return None


def freed(reduction: UOp) -> MaskedSum | None:
    """Drops from a sum the condition under which a padded result uses it. The condition must not
    change along the sum, and the loads must stay in bounds without it."""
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
    """Sums over just a window's taps in the gradient of its input. tinygrad finds the tap and the
    position by dividing r * S + pixel, and sums over more r than there are taps. Where its mask
    holds each of those divisions is linear, which is checked at every pixel and tap."""
    for part in whole.mask:
        axes = sorted(part.ranges, key=whole.axes.__contains__)
        paired = [axis in whole.axes for axis in axes] == [False, True] and is_small(axes)
        if not (paired and divisions_of(part, axes)):
            continue
        if found := Window(whole, *axes).unwound():
            applied["windows"] += 1
            return found
    return None


def divisions_of(uop: UOp, axes: Sequence[UOp]) -> list[UOp]:
    found = (each for each in uop.toposort() if each.op in (Ops.FLOORDIV, Ops.FLOORMOD))
    return [each for each in found if axes[-1] in each.ranges and is_computable(each, axes)]


class Window:
    """A window is the set of pairs of a pixel and a tap for which a sum's mask holds."""

    def __init__(self, whole: MaskedSum, pixel: UOp, tap: UOp) -> None:
        self.whole, self.pixel, self.tap = whole, pixel, tap
        self.axes = [pixel, tap]
        self.mask = [part for part in whole.mask if is_computable(part, self.axes)]

    def live(self, *values: UOp) -> list[NDArray[Any]]:
        """Evaluates each value at all of the window's pairs."""
        return tabulate_under(values, self.mask, self.axes)

    def fitted(self, value: UOp, *terms: UOp) -> UOp | None:
        """Returns a linear function of the terms that equals the value at every pair, or None."""
        import numpy as np  # a new process with no convolution need not wait for it

        values, *columns = self.live(value, *terms)
        steps = np.stack([column - column[0] for column in columns], 1)
        multiples = np.linalg.lstsq(steps, values - values[0])[0].round().astype(int)
        if (steps @ multiples != values - values[0]).any():
            return None
        constant = int(values[0] - multiples @ [column[0] for column in columns])
        return UOp.const(constant).usum(*map(operator.mul, terms, multiples.tolist())).simplify()

    def outline(self, position: UOp, taps: int) -> tuple[list[UOp], UOp] | None:
        """Returns the same mask as bounds and a stride for the position, and the position counted
        in strides. Returns None if those would let other pairs through."""
        (at,) = self.live(position)
        least, most = int(at.min()), int(at.max())
        stride = math.gcd(*set((at - least).tolist())) or 1
        mask = [(position < least).ne(True), position < most + 1, (position - least) % stride < 1]
        same = tabulate_under([self.tap], [*mask, self.tap < taps], self.axes)[0].size == at.size
        return (mask, (position - least) // stride) if same else None

    def unwound(self) -> MaskedSum | None:
        """Returns the sum over the live taps alone, or None if that is no shorter. The taps are
        reversed too, so that the window moves as a forward one does."""
        whole = self.whole
        (taps,) = self.live(self.tap)
        count = int(taps.max(initial=-1)) + 1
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
        reversed_tap = count - 1 - shorter(self.tap, count)
        return MaskedSum(term, whole.axes, (*others, *mask)).moved({self.tap: reversed_tap})


# ---- Strides ----


def factor_masks(term: UOp) -> Iterator[UOp]:
    """Yields the conditions without which one of a term's factors is zero."""
    if term.op in (Ops.CAST, Ops.MUL):
        for source in term.src:
            yield from factor_masks(source)
    elif term.op is Ops.WHERE and is_nothing(term.src[2]):
        yield from conjuncts(term.src[0])
    elif term.op is Ops.REDUCE and term.arg == (Ops.ADD, 0):
        yield from factor_masks(term.src[0])


def in_phases(whole: MaskedSum, sink: UOp) -> tuple[MaskedSum, dict[UOp, UOp]] | None:
    """Skips the holes of a stride, where only those terms count in which a tap plus a pixel is a
    multiple of it. The pixel is split into its phase and the rest, and the taps go by strides, so
    that all phases read the same elements. The stride must divide the number of pixels.

    Returns the new sum, and the split of the pixel, which the rest of the kernel needs too."""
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
        count = ceildiv(size(tap) + stride - 1 - first, stride)
        taken = shorter(tap, count) * stride + first - phase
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
    """Sums over just the terms near each result, where a term counts only if an index that is
    computed from it equals the result's. The band is found by trying every result with every term.
    Floats may round another way on the device, so a band that follows from them is one term wider
    on each side."""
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
        uop.op not in plain or uop.is_invalid or not (uop.dtype.fmt or uop.dtype in dtypes.weaks)
        for uop in steps
    ):
        return None
    result, axis = axes
    results, terms, missed = tabulate([result, axis, misses], axes)
    leads = (terms - results * size(axis) // size(result))[~missed]
    margin = 1 if any(dtypes.is_float(uop.dtype) for uop in steps) else 0
    least = int(leads.min(initial=size(axis))) - margin
    most = int(leads.max(initial=-size(axis))) + margin
    width = most - least + 1
    if not 0 < LEAST_SHORTENING * width <= size(axis):
        return None
    taken = result * size(axis) // size(result) + least + shorter(axis, width)
    applied["bands"] += 1
    inside = taken.maximum(0).minimum(size(axis) - 1)
    return whole.moved({axis: inside}, taken > -1, taken < size(axis))

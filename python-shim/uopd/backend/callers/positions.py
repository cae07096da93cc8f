"""Finds state that a step touches only up to one of its integers, as it does a KV cache.

Such a buffer is an array of the shape (lines, positions, width). A step that stores at position
`at`, and reads all before that, *reaches* `at + 1` positions, and needs no memory for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import is_fixed, linear_form, size
from uopd.backend.callers.launches import has_integer, is_integer

ONE = UOp.const(1)


class Shape(NamedTuple):
    lines: int
    positions: int
    width: int  # in elements


class Place(NamedTuple):
    """Where an index lies along each axis of a shape."""

    line: UOp
    position: UOp
    within: UOp


class Reach(NamedTuple):
    """So many positions: the sum of some integer inputs, and `more`."""

    integers: frozenset[str] = frozenset()
    more: int = 0


def shape_of(index: UOp, count: int) -> Shape | None:
    """Reads the shape of `count` elements from an index that moves with integers."""
    form = linear_form(index.simplify())
    moving = [step for part, step in form.items() if is_integer(part) and step > 0]
    if not moving:
        return None
    width = min(moving)
    farthest = sum(part.vmax * step for part, step in form.items() if is_integer(part))
    strides = (step for part, step in form.items() if part is not ONE and step > farthest)
    line = min(strides, default=count)
    if line % width or count % line:
        return None
    return Shape(count // line, line // width, width)


@functools.lru_cache(maxsize=1024)
def place_of(access: UOp, shape: Shape) -> Place:
    """Takes an access's index apart: by its terms where that is sure to be right, and else by
    dividing.

    tinygrad wraps a position such as `at + i` round, in case it passes the end. But the daemon
    refuses a call that reaches so far, so here it can stand in as a number that does not."""
    index = access.src[1].get_idx()
    guesses = guessed_positions(index, shape) if index is access.src[1] else ()
    for there, back in guesses:
        place = by_terms(index.substitute(there, walk=True), shape)
        if place and place.position is stand_in("position", shape.positions):
            place = Place(*(each.substitute(back, walk=True).simplify() for each in place))
            if is_meant_to_fit(place.position, shape.positions):
                return place
    if (place := by_terms(index, shape)) and place.position.vmax < shape.positions:
        return place
    line = shape.positions * shape.width
    return Place(index // line, index // shape.width % shape.positions, index % shape.width)


def is_meant_to_fit(position: UOp, count: int) -> bool:
    """Says whether only a sum of integers, and none alone, could take a position past the end."""
    integers = filter(is_integer, position.toposort())
    return reach_of(position).more <= count and all(each.vmax <= count for each in integers)


def by_terms(index: UOp, shape: Shape) -> Place | None:
    strides = shape.positions * shape.width, shape.width, 1
    form = linear_form(index.simplify())
    line, start = divmod(form.pop(ONE, 0), strides[0])
    terms = [UOp.const(each) for each in (line, *divmod(start, shape.width))]
    for part, step in form.items():
        axis = next(axis for axis, stride in enumerate(strides) if step % stride == 0)
        terms[axis] += part * (step // strides[axis])
    place = Place(*(each.simplify() for each in terms))
    fits = place.position.vmin >= 0 and 0 <= place.within.vmin <= place.within.vmax < shape.width
    return place if fits else None


def stand_in(name: str, count: int) -> UOp:
    return UOp.variable(f" {name}", 0, count - 1, param=True)


def guessed_positions(index: UOp, shape: Shape) -> Iterator[tuple[dict[UOp, UOp], dict[UOp, UOp]]]:
    """Yields substitutions after which an axis, or an axis plus an integer, is one bounded number;
    each with the one that undoes it. The axis may also count the elements within a position."""
    position = stand_in("position", shape.positions)
    nodes = index.toposort(gate=lambda uop: uop not in index.ranges)
    starts = [uop for uop in nodes if is_integer(uop) and uop.vmin >= 0]
    for axis, width in itertools.product(index.ranges, (1, shape.width)):
        step = stand_in("step", ceildiv(size(axis), width))
        within = stand_in("within", width) if width > 1 else UOp.const(0)
        back = {within: axis % width} if width > 1 else {}
        if not is_fixed(axis):
            yield {axis: position * width + within}, back | {position: axis // width}
        for start in starts:
            there = {axis: step * width + within, start: position - step}
            yield there, back | {step: axis // width, position: start + axis // width}


def reach_of(position: UOp) -> Reach:
    """Returns a count that is above a position at every point of its axes."""
    form = linear_form(largest(position))
    integers = [part for part, step in form.items() if is_integer(part) and step == 1]
    rest = [part * step for part, step in form.items() if part not in integers]
    if any(each.vmin < 0 for each in integers) or any(map(has_integer, rest)):
        return Reach(more=int(position.vmax) + 1)
    more = sum(int(each.vmax) for each in rest) + 1
    return Reach(frozenset(each.expr for each in integers), max(more, 0))


def largest(number: UOp) -> UOp:
    """Returns the most that a number can be along its axes, in terms of the integers."""
    if not never_falls(number):
        return UOp.const(number.vmax)
    lasts = {axis: axis.src[0] - 1 for axis in number.ranges}
    last: UOp = number.substitute(lasts, walk=True).simplify()
    return last


def never_falls(number: UOp) -> bool:
    """Says whether a number can only grow with each integer and axis that it depends on."""
    if number.op in (Ops.CONST, Ops.RANGE) or is_integer(number):
        return True
    if number.op is Ops.MUL:
        return all(each.vmin >= 0 and never_falls(each) for each in number.src)
    if number.op is Ops.FLOORDIV:
        divisor = number.src[1]
        return divisor.op is Ops.CONST and divisor.arg > 0 and never_falls(number.src[0])
    return number.op in (Ops.ADD, Ops.MAX) and all(map(never_falls, number.src))


def farthest(reaches: Iterable[Reach], positions: int) -> Reach:
    """Returns a reach that covers them all. It never passes the end unless one of them does."""
    reaches = list(reaches)
    integers = frozenset[str]().union(*(each.integers for each in reaches))
    widest = [each for each in reaches if each.integers == integers]
    more = max((each.more for each in widest), default=-1)
    if all(each.more <= more for each in reaches):
        return Reach(integers, max(more, 0))
    return Reach(more=positions)

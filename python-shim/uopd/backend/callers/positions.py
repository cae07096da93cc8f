"""Finds state that a step touches only up to one of its integers, as it does a KV cache.

Such a buffer is an array of the shape (lines, positions, width). A step that stores at position
`at`, and reads all before that, *reaches* `at + 1` positions, and needs no memory for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator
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
    """So many positions: the sum of some integer inputs, and `more`; or all, if they are fewer."""

    integers: frozenset[str] = frozenset()
    more: int = 0


def shape_of(index: UOp, count: int) -> Shape | None:
    """Reads the shape of `count` elements from how an index moves with small integers. Any shape
    would give right results, so this need only guess well."""
    integers = {stand_in(each.expr, 2): each for each in index.toposort() if is_integer(each)}
    small = {each: stand for stand, each in integers.items()}
    starts = {axis: UOp.const(0) for axis in index.ranges if not is_fixed(axis)}
    form = linear_form(index.substitute(small | starts, walk=True).simplify())
    moving = {integers[part]: step for part, step in form.items() if part in integers and step > 0}
    if not moving:
        return None
    width, farthest = min(moving.values()), sum(each.vmax * step for each, step in moving.items())
    strides = (step for part, step in form.items() if part is not ONE and step > farthest)
    line = min(strides, default=count)
    if line % width or count % line:
        return None
    return Shape(count // line, line // width, width)


@functools.lru_cache(maxsize=1024)
def place_of(index: UOp, shape: Shape) -> Place:
    """Takes an index apart: by its terms where that is sure to be right, and else by dividing."""
    if place := by_terms(index, shape):
        return place
    line = shape.positions * shape.width
    parts = index // line, index // shape.width % shape.positions, index % shape.width
    return Place(*(each.simplify() for each in parts))


def by_terms(index: UOp, shape: Shape) -> Place | None:
    strides = shape.positions * shape.width, shape.width, 1
    form = linear_form(index.simplify())
    start, within = divmod(form.pop(ONE, 0), shape.width)
    terms = [UOp.const(0), UOp.const(start), UOp.const(within)]
    for part, step in form.items():
        axis = next(axis for axis, stride in enumerate(strides) if step % stride == 0)
        terms[axis] += part * (step // strides[axis])
    lines = int(terms[1].vmin) // shape.positions  # that the constant passes
    place = Place(terms[0] + lines, terms[1] - lines * shape.positions, terms[2])
    fits = (
        place.position.vmax < shape.positions and 0 <= terms[2].vmin <= terms[2].vmax < shape.width
    )
    return Place(*(each.simplify() for each in place)) if fits else None


@functools.lru_cache(maxsize=1024)
def reach_of(index: UOp, shape: Shape) -> Reach:
    """A position such as `at + i` may pass the end, and then lies on another line or wraps round.
    But a call that reaches so far gets all its pages. So the position can stand in here as a
    number that does not."""
    for there, position in guessed_positions(index, shape):
        place = by_terms(index.substitute(there, walk=True), shape)
        if place and place.position is stand_in("position", shape.positions):
            return above(position.simplify())
    return above(place_of(index, shape).position)


def stand_in(name: str, count: int) -> UOp:
    return UOp.variable(f" {name}", 0, count - 1, param=True)


def guessed_positions(index: UOp, shape: Shape) -> Iterator[tuple[dict[UOp, UOp], UOp]]:
    """Yields an axis, or an axis plus an integer, after the substitution that makes one bounded
    number of that. The axis may also count the elements within a position."""
    position = stand_in("position", shape.positions)
    nodes = index.toposort(gate=lambda uop: uop not in index.ranges)
    starts = [uop for uop in nodes if is_integer(uop) and uop.vmin >= 0]
    for axis, width in itertools.product(index.ranges, (1, shape.width)):
        step = stand_in("step", ceildiv(size(axis), width))
        within = stand_in("within", width) if width > 1 else UOp.const(0)
        if not is_fixed(axis):
            yield {axis: position * width + within}, axis // width
        for start in starts:
            yield {axis: step * width + within, start: position - step}, start + axis // width


def above(position: UOp) -> Reach:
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


def farthest(reaches: Collection[Reach]) -> Reach:
    """Returns a reach that covers them all."""
    integers = frozenset[str]().union(*(each.integers for each in reaches))
    return Reach(integers, max((each.more for each in reaches), default=0))

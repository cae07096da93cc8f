"""Finds the scores of attention among a run's kernels, and inlines them into their readers.

A scorer is a kernel that fills a large buffer with short dot products, such as Q @ K.T, or with an
elementwise function of such scores. If only reductions read the results of a group of scorers, each
of those readers can compute the scores that it needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad.codegen.simplify import pm_flatten_range
from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp, graph_rewrite

from uopd.backend.analysis.axes import halves_of, is_fixed, linear_form, reads_of, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.divisions import symbolic_divisions
from uopd.backend.analysis.kernel import UnsupportedError, is_buffer
from uopd.backend.regions.body import Body, body_of
from uopd.backend.regions.flow import Flow

LEAST_SCORES = 1 << 13
MOST_SCORE_TERMS = 256  # terms of the dot product that makes a score
LEAST_KEYS = 32
MOST_SCORERS = 8
OWN_AXES = 1000  # each scorer's reductions are numbered from a multiple of this

Member = tuple[UOp, tuple[int, ...]]  # a kernel, and which of the group's arguments it takes


class Group(NamedTuple):
    """A group is the calls that make some scores and those that reduce them, by their numbers."""

    scorers: list[int]
    readers: list[int]

    @property
    def calls(self) -> list[int]:
        return self.scorers + self.readers


def makes_scores(flow: Flow, number: int, count: int) -> bool:
    """Says whether a call could be a scorer, with a private result of `count` scores."""
    body = flow.body(number)
    if body is None or body.results != count:
        return False
    return (
        len(body.reductions) <= 1 and body.length <= MOST_SCORE_TERMS and bool(flow.readers(number))
    )


def groups_of(
    flow: Flow, large: set[UOp], has_plan: Callable[[Group], bool], chip: Chip
) -> Iterator[Group]:
    """Yields groups that share no call, each grown from a scorer among the `large` calls. One that
    has no plan leaves its calls to others: the projection before attention looks like a scorer."""
    taken: set[int] = set()
    for number, call in enumerate(flow.calls):
        body = flow.body(number) if call in large and number not in taken else None
        if body is None or not chip.pays(body.results, LEAST_SCORES):
            continue
        group = (
            grown(flow, number, body.results) if makes_scores(flow, number, body.results) else None
        )
        is_free = group and taken.isdisjoint(group.calls)
        if group and is_free and is_safe(flow, group) and has_plan(group):
            taken.update(*group)
            yield group


def grown(flow: Flow, first: int, count: int) -> Group | None:
    """Returns the group that a scorer belongs to, or None if anything but a scorer or a long
    reduction reads its scores."""
    scorers = {first}
    readers: set[int] = set()
    waiting = [first]
    while waiting:
        number = waiting.pop()
        found = set()
        for maker in map(flow.maker, flow.calls[number].src[1:]):
            if maker is not None and makes_scores(flow, maker, count) and reduces(flow, maker):
                found.add(maker)
        for reader in flow.readers(number) if number in scorers else ():
            body = flow.body(reader)
            if body is None or len(body.reductions) > 1:
                return None
            if not body.reductions and makes_scores(flow, reader, count):
                found.add(reader)
            elif body.length < LEAST_KEYS or body.results >= count:
                return None
            elif reader not in readers:
                readers.add(reader)
                waiting.append(reader)
        waiting += found - scorers
        scorers |= found
        if len(scorers) > MOST_SCORERS or scorers & readers:
            return None
    for reader in list(readers):  # a long reduction may have been made in two stages
        after = flow.readers(reader)
        if len(after) == 1 and is_second_stage(flow.body(reader), flow.body(after[0])):
            scorers.add(reader)
            readers ^= {reader, after[0]}
    return Group(sorted(scorers), sorted(readers))


def reduces(flow: Flow, number: int) -> bool:
    body = flow.body(number)
    return bool(body and body.reductions)


def is_second_stage(first: Body | None, second: Body | None) -> bool:
    """Says whether the second kernel only finishes a reduction that the first did in parts."""
    if not (first and second) or len(second.reductions) != 1 or first.reductions != [first.value]:
        return False
    last = second.reductions[0]
    whole = second.results * second.length == first.results
    return whole and last.arg == first.value.arg and last.src[0].op is Ops.INDEX


def is_safe(flow: Flow, group: Group) -> bool:
    """Says whether a group's scores may be computed again in its readers. What the group reads from
    outside must stay as it is until its last call, and a score that is compared must have only one
    reader."""
    bodies = filter(None, map(flow.body, group.scorers))
    is_compared = any(body.compares_own_sum for body in bodies)
    is_compared |= not flow.compared.isdisjoint(map(flow.result, group.scorers))
    if is_compared and len(group.readers) > 1:
        return False
    made = set(map(flow.result, group.calls))
    last = group.readers[-1]
    return not any(
        flow.changes(argument, number, last)
        for number in group.calls
        for argument in flow.calls[number].src[1:]
        if number in group.scorers or argument not in made
    )


def members_of(flow: Flow, numbers: Iterable[int], arguments: list[UOp]) -> tuple[Member, ...]:
    """Returns calls as members of a group, and adds their arguments to the group's `arguments`."""
    calls = [flow.calls[number] for number in numbers]
    arguments += dict.fromkeys(
        each for call in calls for each in call.src[1:] if each not in arguments
    )
    return tuple((call.src[0], tuple(map(arguments.index, call.src[1:]))) for call in calls)


class Inliner:
    """An inliner holds a group's kernels, with the group's slots in place of their own, and
    computes scores where they are read."""

    def __init__(self, scorers: Sequence[Member], readers: Sequence[Member]) -> None:
        self.buffers: dict[int, UOp] = {}
        self.scorers = list(map(self.moved, scorers))
        self.readers = list(map(self.moved, readers))

    def moved(self, member: Member) -> Body:
        ast, slots = member
        body = body_of(ast)
        assert body
        moves = {}
        for old in filter(is_buffer, body.nodes):
            new = old.replace(arg=replace(old.arg, slot=slots[old.arg.slot]))
            moves[old] = self.buffers.setdefault(new.arg.slot, new)
            if moves[old] is not new:
                raise UnsupportedError("a buffer is taken as two kinds")
        return Body(body.sink.substitute(moves, walk=True))

    def inlined(self, uop: UOp, wrap: Callable[[UOp], UOp] = lambda value: value) -> UOp:
        """Returns a UOp with each scorer's value, passed through `wrap`, in place of each read of
        its result."""
        for number, scorer in reversed(list(enumerate(self.scorers, 1))):
            reads = [read for read in reads_of(uop) if read.src[0] is scorer.target.src[0]]
            if any(read.src[1].get_idx() is not read.src[1] for read in reads):
                raise UnsupportedError("scores are padded")
            values = {read: scorer.value_at(read.src[1], {}, number * OWN_AXES) for read in reads}
            wrapped = {read: wrap(value) for read, value in values.items()}
            uop = with_plain_indices(uop.substitute(wrapped, walk=True))
        return uop

    def rejoined(self, body: Body) -> Body:
        """Returns a reader whose reduction is whole again, if tinygrad made it in two stages."""
        for stage in self.scorers:
            reads = [read for read in body.reads if read.src[0] is stage.target.src[0]]
            is_first_stage = stage.results < self.scorers[0].results
            if is_first_stage and reads == [body.reductions[0].src[0]]:
                value = stage.value_at(reads[0].src[1], {}, OWN_AXES // 2)
                body = Body.of(body.sink.substitute({reads[0]: value}, walk=True)) or body
        return body


def with_plain_indices(uop: UOp) -> UOp:
    """Simplifies only the indices in a UOp, to forms that are the same UOp if they are equal."""
    outer = uop.toposort(gate=lambda each: each.dtype is not dtypes.weakint)
    indices = {
        source
        for each in outer
        for source in each.src
        if source.dtype is dtypes.weakint and source.ranges
    }
    return uop.substitute({each: in_order(each) for each in indices}, walk=True)


@functools.lru_cache(maxsize=1024)
def in_order(index: UOp) -> UOp:
    """Returns an index as a sum whose terms are in a fixed order, with the constant last."""
    form = linear_form(graph_rewrite(index.simplify(), symbolic_divisions).simplify())
    constant = form.pop(UOp.const(1), 0)
    parts = sorted((part for part in form if form[part]), key=lambda part: part.key)
    terms = [part if form[part] == 1 else part * form[part] for part in parts]
    if constant or not terms:
        terms.append(UOp.const(constant))
    return UOp.usum(*terms)


def with_whole_axes(uop: UOp) -> UOp:
    """Splits each axis that is divided by a constant into two, so that heads and rows each have an
    axis of their own."""
    for each in uop.toposort():
        if each.op not in (Ops.FLOORDIV, Ops.FLOORMOD):
            continue
        axis, divisor = each.src
        if axis.op is not Ops.RANGE or divisor.op is not Ops.CONST:
            continue
        group = divisor.arg
        divides = 1 < group < size(axis) and size(axis) % group == 0
        if divides and is_fixed(axis) and axis.arg[0] < OWN_AXES:
            outer, inner = halves_of(axis, group)
            split = graph_rewrite(uop.substitute({axis: outer * group + inner}), pm_flatten_range)
            return with_whole_axes(with_plain_indices(split))
    return uop

"""Finds the scores of attention among a run's kernels, and writes them into their readers.

A square is a large buffer of short products, or an elementwise function of some. If only
reductions read a group of squares, each of those can compute the scores that it needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad.codegen.simplify import pm_flatten_range
from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp, graph_rewrite

from uopd.backend.analysis.axes import is_fixed, linear_form, reads_of, resized, size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.divisions import symbolic_divisions
from uopd.backend.analysis.kernel import UnsupportedError, is_buffer
from uopd.backend.regions.body import Body, body_of
from uopd.backend.regions.flow import Flow

LEAST_SCORES = 1 << 13
LONGEST = 256  # product that makes a score
LEAST_KEYS, MOST_SCORERS = 32, 8
OWN_AXES = 1000  # each square's reductions are numbered from a multiple of this

Member = tuple[UOp, tuple[int, ...]]  # a kernel, and which of the group's arguments it takes


class Group(NamedTuple):
    """Calls, by their numbers."""

    scorers: list[int]
    readers: list[int]


def makes_scores(flow: Flow, number: int, count: int) -> bool:
    body = flow.body(number)
    short = body and body.results == count and len(body.reductions) <= 1 and body.length <= LONGEST
    return bool(short and flow.readers(number))


def groups_of(flow: Flow, large: set[UOp], chip: Chip) -> Iterator[Group]:
    """Each has one of the `large` calls as its first square."""
    taken: set[int] = set()
    for number, call in enumerate(flow.calls):
        body = flow.body(number) if call in large and number not in taken else None
        if (
            body
            and chip.pays(body.results, LEAST_SCORES)
            and makes_scores(flow, number, body.results)
        ):
            group = grown(flow, number, body.results)
            if group and taken.isdisjoint(group.scorers + group.readers) and is_safe(flow, group):
                taken.update(*group)
                yield group


def grown(flow: Flow, first: int, count: int) -> Group | None:
    scorers, readers, waiting = {first}, set[int](), [first]
    while waiting:
        number, found = waiting.pop(), set()
        for maker in map(flow.maker, flow.calls[number].src[1:]):
            if maker is not None and makes_scores(flow, maker, count) and reduces(flow, maker):
                found.add(maker)
        for reader in flow.readers(number) if number in scorers else ():
            if (body := flow.body(reader)) is None or len(body.reductions) > 1:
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
    if not (first and second) or len(second.reductions) != 1 or first.reductions != [first.value]:
        return False
    last = second.reductions[0]
    whole = second.results * second.length == first.results
    return whole and last.arg == first.value.arg and last.src[0].op is Ops.INDEX


def is_safe(flow: Flow, group: Group) -> bool:
    """Whether what the group reads of others stays as it is, from each call to the last; and no
    score is compared, unless it is computed only once."""
    bodies = filter(None, map(flow.body, group.scorers))
    is_compared = any(body.compares_own_sum for body in bodies)
    is_compared |= not flow.compared.isdisjoint(map(flow.result, group.scorers))
    if is_compared and len(group.readers) > 1:
        return False
    made, last = set(map(flow.result, group.scorers + group.readers)), group.readers[-1]
    return not any(
        flow.changes(argument, number, last)
        for number in group.scorers + group.readers
        for argument in flow.calls[number].src[1:]
        if number in group.scorers or argument not in made
    )


def members_of(flow: Flow, numbers: Iterable[int], arguments: list[UOp]) -> tuple[Member, ...]:
    """Adds their arguments to the list."""
    calls = [flow.calls[number] for number in numbers]
    arguments += dict.fromkeys(a for call in calls for a in call.src[1:] if a not in arguments)
    return tuple((call.src[0], tuple(map(arguments.index, call.src[1:]))) for call in calls)


class Inliner:
    """Kernels, with the group's slots in place of their own."""

    def __init__(self, scorers: Sequence[Member], readers: Sequence[Member]) -> None:
        self.buffers: dict[int, UOp] = {}
        self.scorers, self.readers = list(map(self.moved, scorers)), list(map(self.moved, readers))

    def moved(self, member: Member) -> Body:
        body, slots = body_of(member[0]), member[1]
        assert body
        moves = {}
        for old in filter(is_buffer, body.nodes):
            new = old.replace(arg=replace(old.arg, slot=slots[old.arg.slot]))
            moves[old] = self.buffers.setdefault(new.arg.slot, new)
            if moves[old] is not new:
                raise UnsupportedError("a buffer is taken as two kinds")
        return Body(body.sink.substitute(moves, walk=True))

    def inlined(self, uop: UOp, wrap: Callable[[UOp], UOp] = lambda value: value) -> UOp:
        """Gives it with the value of each square, wrapped, in place of a read of it."""
        for number, scorer in reversed(list(enumerate(self.scorers, 1))):
            reads = [read for read in reads_of(uop) if read.src[0] is scorer.target.src[0]]
            if any(read.src[1].get_idx() is not read.src[1] for read in reads):
                raise UnsupportedError("scores are padded")
            values = {read: scorer.value_at(read.src[1], {}, number * OWN_AXES) for read in reads}
            wrapped = {read: wrap(value) for read, value in values.items()}
            uop = with_plain_indices(uop.substitute(wrapped, walk=True))
        return uop

    def rejoined(self, body: Body) -> Body:
        """With a reduction that was made in two stages as one."""
        for stage in self.scorers:
            reads = [read for read in body.reads if read.src[0] is stage.target.src[0]]
            first = stage.results < self.scorers[0].results
            if first and reads == [body.reductions[0].src[0]]:
                value = stage.value_at(reads[0].src[1], {}, OWN_AXES // 2)
                body = Body.of(body.sink.substitute({reads[0]: value}, walk=True)) or body
        return body


def with_plain_indices(uop: UOp) -> UOp:
    """Simplifies indices alone, to forms that are the same if they are equal."""
    outer = uop.toposort(gate=lambda each: each.dtype is not dtypes.weakint)
    indices = {s for each in outer for s in each.src if s.dtype is dtypes.weakint and s.ranges}
    return uop.substitute({each: in_order(each) for each in indices}, walk=True)


@functools.lru_cache(maxsize=1024)
def in_order(index: UOp) -> UOp:
    form = linear_form(graph_rewrite(index.simplify(), symbolic_divisions).simplify())
    constant = form.pop(UOp.const(1), 0)
    terms = [
        part * n if n != 1 else part
        for part, n in sorted(form.items(), key=lambda t: t[0].key)
        if n
    ]
    return UOp.usum(*terms, *[UOp.const(constant)] * bool(constant or not terms))


def with_whole_axes(uop: UOp) -> UOp:
    """Makes two of each axis that is divided, so that a head is apart from its rows."""
    for each in uop.toposort():
        if each.op in (Ops.FLOORDIV, Ops.FLOORMOD) and each.src[0].op is Ops.RANGE:
            axis, part = each.src[0], each.src[1].arg if each.src[1].op is Ops.CONST else 1
            if (
                is_fixed(axis)
                and axis.arg[0] < OWN_AXES
                and 1 < part < size(axis)
                and size(axis) % part == 0
            ):
                outer, inner = resized(axis, size(axis) // part), resized(axis, part, 1)
                split = graph_rewrite(
                    uop.substitute({axis: outer * part + inner}), pm_flatten_range
                )
                return with_whole_axes(with_plain_indices(split))
    return uop

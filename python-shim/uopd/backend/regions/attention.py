"""Keeps attention's scores out of memory, forward and backward, as FlashAttention does.

Each kernel that reads the scores becomes an attention pass, which computes them again. A softmax's
maximum, its total and the sum that it weights become one pass, with an online softmax:

    S = Q @ K.T
    m = max(S)
    t = sum(exp(S - m))          becomes        O = attention(Q, K, V)
    O = (exp(S - m) / t) @ V

Where a device has no schedule for attention, vast scores are computed a chunk at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import Attention, attention_of, with_scale_outside
from uopd.backend.analysis.axes import is_fixed, reads_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, read_kernel
from uopd.backend.analysis.numbers import FLOAT, uncast
from uopd.backend.regions import chunking, gradients
from uopd.backend.regions.attention_parts import Planner
from uopd.backend.regions.body import plain_strides
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.parts import (
    Callee,
    Part,
    Scratch,
    calls_of,
    cycles_of,
    planned_in,
    unless_refused,
    written,
)
from uopd.backend.regions.scores import (
    OWN_AXES,
    Group,
    Inliner,
    Member,
    members_of,
    with_whole_axes,
)
from uopd.backend.schedules import ranking
from uopd.backend.settings import applied
from uopd.backend.workers import Shared

STORED = "scores are stored"


class Plan(NamedTuple):
    """A plan replaces a group's kernels, by the rewrites that it `names`."""

    names: tuple[str, ...]
    parts: tuple[tuple[Part, ...], ...]  # those that replace each reader
    cycles: float


class Shape(NamedTuple):
    """All that a group's plan depends on. `private` says of each reader whether its result is used
    within the group alone."""

    scorers: tuple[Member, ...]
    readers: tuple[Member, ...]
    private: tuple[bool, ...]


def shape_of(flow: Flow, group: Group, arguments: list[UOp]) -> Shape:
    """Adds the group's buffers to `arguments`."""
    scorers, readers = (members_of(flow, numbers, arguments) for numbers in group)
    inside = {*group.scorers, *group.readers}
    users = map(flow.readers, group.readers)
    return Shape(scorers, readers, tuple(bool(each) and inside.issuperset(each) for each in users))


def plan_ahead(flow: Flow, groups: Iterable[Group], renderer: Renderer, chip: Chip) -> None:
    shapes = (shape_of(flow, group, []) for group in groups)
    callees_of.ahead(((shape, renderer, chip) for shape in shapes), "planning attention")


def has_plan(flow: Flow, group: Group, renderer: Renderer, chip: Chip) -> bool:
    return callees_of(shape_of(flow, group, []), renderer, chip) is not None


def fuse(flow: Flow, group: Group, renderer: Renderer, chip: Chip) -> dict[int, list[UOp]]:
    """Returns the calls that replace each of the group's, or nothing if its scores are stored."""
    arguments: list[UOp] = []
    names, callees = callees_of(shape_of(flow, group, arguments), renderer, chip) or ((), [])
    if not callees:
        return {}
    applied.update(names)
    replacements: dict[int, list[UOp]] = {number: [] for number in group.scorers}
    given = dict(enumerate(arguments))
    for number, own in zip(group.readers, callees, strict=True):
        replacements[number] = calls_of(own, flow.calls[number], given)
    return replacements


@Shared
def callees_of(
    shape: Shape, renderer: Renderer, chip: Chip
) -> tuple[Sequence[str], list[list[Callee]]] | None:
    """Returns the rewrites of a group's plan, and what to call in each reader's place."""
    if (plan := plan_of(*shape, chip)) is None:
        return None
    write = functools.cache(functools.partial(written, renderer=renderer))
    callees = unless_refused(lambda: [list(map(write, each)) for each in plan.parts], STORED)
    names = *plan.names, *planned_in(itertools.chain(*plan.parts))
    return (names, callees) if callees else None


def plan_of(
    scorers: tuple[Member, ...], readers: tuple[Member, ...], private: tuple[bool, ...], chip: Chip
) -> Plan | None:
    """Returns the cheapest plan, or None if that is to store the scores."""
    inliner = unless_refused(lambda: Inliner(scorers, readers), STORED)
    if inliner is None:
        return None

    def costed(parts: list[list[Part]] | None, *names: str) -> list[Plan]:
        if not parts:
            return []
        return [Plan(names, tuple(map(tuple, parts)), cycles_of(itertools.chain(*parts), chip))]

    fuser = Fuser(inliner, private, chip)
    passes = unless_refused(fuser.passes, STORED)
    plans = costed(passes, "flash", *fuser.names)
    is_vast = chunking.is_vast(inliner, chip)
    if (is_vast and not plans) or chip.force:
        plans += costed(unless_refused(lambda: chunking.parts_of(inliner, chip), STORED), "chunks")
    if plans and not is_vast:
        apart = filter(None, (read_kernel(ast) for ast, _ in scorers + readers))
        plans.insert(0, Plan((), (), cycles_of(apart, chip)))
    best = ranking.best(plans, chip) if plans else None
    return best if best and best.parts else None


class Fuser:
    """A fuser turns a group's readers into attention passes. It knows the readers by their places
    in the group."""

    def __init__(self, inliner: Inliner, private: tuple[bool, ...], chip: Chip) -> None:
        self.inliner, self.private, self.chip = inliner, private, chip
        self.bodies = list(map(inliner.rejoined, inliner.readers))
        self.scratch = Scratch(self.bodies[0].target.src[0])
        self.names: list[str] = []  # of the rewrites that it applies
        self.maxima: dict[UOp, UOp] = {}  # buffers in float32, in place of the script's

    def passes(self) -> list[list[Part]]:
        """Returns the parts that replace each reader. One that has become part of another's pass
        has none."""
        self.stores = [self.inliner.inlined(body.stores[0]) for body in self.bodies]
        passes: dict[int, Attention | None] = {}
        for number in range(len(self.bodies)):
            passes |= self.with_softmax(number)
        for number, store in enumerate(self.stores):
            if number not in passes:
                passes[number] = attention_of(with_whole_axes(store))
        kernels: dict[int, list[Kernel]] = {number: [] for number in passes}
        for first, later in itertools.combinations(sorted(passes), 2):
            forward, attention = passes[first], passes[later]
            if not (forward and attention):
                continue
            if found := gradients.from_results(attention, forward, self.scratch):
                passes[first], delta = found
                passes[later] = None
                kernels[later] = [delta]
                self.names.append("deltas")
        for number, attention in passes.items():
            if attention:
                passes[number] = self.with_wide_maxima(attention)
        self.refuse_narrow_maxima(*(kernel.sink for each in kernels.values() for kernel in each))
        made = {body.target.src[0] for body in self.bodies} | {*self.maxima.values()}
        planner = Planner(made, self.scratch, self.chip)
        parts: list[list[Part]] = [
            planner.parts(attention) if attention else [*kernels[number]]
            for number, attention in sorted(passes.items())
        ]
        self.names += planner.names
        return parts

    def with_softmax(self, number: int) -> dict[int, Attention | None]:
        """Returns one pass with an online softmax for this reader and two earlier ones, if those
        make a softmax's maximum and total, and this is the first to use them."""
        earlier = [each for each in range(number) if self.private[each]]
        for maximum, total in itertools.combinations(earlier, 2):
            users = {
                user
                for user in range(len(self.stores))
                if self.reads(user, maximum) or self.reads(user, total)
            }
            statistics = [self.statistic(number, each) for each in (maximum, total)]
            if min(users - {total}, default=None) != number or None in statistics:
                continue
            whole = UOp.sink(self.stores[number], *statistics)
            whole = with_whole_axes(self.inliner.inlined(whole))
            try:
                attention = attention_of(whole.src[0], whole.src[1:])
            except UnsupportedError:
                continue
            if max(users) == number:  # no later reader needs the maximum or the total
                attention = replace(attention, stores=attention.stores[:1])
                if plainer := with_scale_outside(attention):
                    attention = plainer
                    self.names.append("scales")
            elif all(map(self.fills, attention.stores[1:], (maximum, total))):
                attention = self.shared(attention)
            else:
                continue
            self.names.append("softmax")
            return {maximum: None, total: None, number: attention}
        return {}

    def fills(self, store: UOp, maker: int) -> bool:
        """Says whether a store reaches every element that the maker's own store did."""
        place = store.src[0]
        own, theirs = (
            {axis.src for axis in axes if not is_fixed(axis)}
            for axes in (place.ranges, self.bodies[maker].axes)
        )
        return own <= theirs and plain_strides(place, [*place.ranges]) is not None

    def shared(self, attention: Attention) -> Attention:
        """Prepares a pass whose maximum later passes use. They subtract it from scores that they
        compute again, so all must round those alike. Scores in half are small enough for none to
        round them, if the maximum is kept in float32. Any others are rounded as written."""
        assert attention.softmax
        if not (attention.softmax.in_half and self.chip.is_gpu):
            return replace(attention, unrounded=False)
        maxima = attention.stores[1].src[0].src[0]
        self.maxima[maxima] = self.scratch.buffer(FLOAT, maxima.max_numel())
        return attention

    def with_wide_maxima(self, attention: Attention) -> Attention:
        """Returns the pass with the float32 buffers of maxima in place of the script's."""

        def place_of(access: UOp) -> UOp:
            return self.maxima[access.src[0]].index(access.src[1])

        def widened(uop: UOp) -> UOp:
            if uop.op is Ops.STORE and uop.src[0].src[0] in self.maxima:
                return place_of(uop.src[0]).store(uncast(uop.src[1]))
            reads = (read for read in reads_of(uop) if read.src[0] in self.maxima)
            return uop.substitute(
                {read: place_of(read).cast(read.dtype) for read in reads}, walk=True
            )

        factors = tuple(map(widened, attention.factors))
        stores = tuple(map(widened, attention.stores))
        others = [score.node for score in attention.scores]
        if attention.softmax:
            others.append(attention.softmax.score)
        if attention.values is not None:
            others.append(attention.values)
        self.refuse_narrow_maxima(*others)
        unrounded = attention.unrounded or factors != attention.factors
        return replace(attention, factors=factors, stores=stores, unrounded=unrounded)

    def refuse_narrow_maxima(self, *readers: UOp) -> None:
        """Raises UnsupportedError if any of these reads one of the script's buffers of maxima that
        is no longer written."""
        if any(read.src[0] in self.maxima for read in reads_of(UOp.sink(*readers))):
            raise UnsupportedError("a softmax's maximum is used for more than its weights")

    def reads(self, user: int, maker: int) -> list[UOp]:
        made = self.bodies[maker].target.src[0]
        return [read for read in reads_of(self.stores[user].src[1]) if read.src[0] is made]

    def statistic(self, user: int, maker: int) -> UOp | None:
        """Returns the maker's store, at the user's row and along the user's keys; or None if the
        two do not match."""
        reads = self.reads(user, maker)
        body = self.bodies[maker]
        keys, own = self.bodies[user].reductions[0].src[1:], body.reductions[0].src[1:]
        if (
            len(reads) != 1
            or len(keys) != 1
            or body.strides is None
            or [axis.src for axis in own] != [keys[0].src]
        ):
            return None
        value = body.value_at(reads[0].src[1], {}, OWN_AXES // 4)
        renamed = own[0].replace(arg=(OWN_AXES // 4, own[0].arg[-1]))
        return reads[0].store(value.substitute({renamed: keys[0]}, walk=True))

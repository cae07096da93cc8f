"""Keeps attention's scores out of memory, forward and backward.

Each kernel that reads them becomes a sweep, which computes them again. A softmax's maximum, its
sum, and the sum that it weights become one. Where a device has no schedule for sweeps, scores that
would take very much memory are made a strip at a time.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.attention import Attention, attention_of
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

STORED = "scores are stored"


class Plan(NamedTuple):
    names: tuple[str, ...]
    parts: tuple[tuple[Part, ...], ...]  # those that replace each reader
    cycles: float


def plan(flow: Flow, group: Group, chip: Chip) -> tuple[Plan | None, list[UOp]]:
    """Gives the group's plan, unless its scores are best stored; and its arguments."""
    arguments: list[UOp] = []
    scorers, readers = (members_of(flow, numbers, arguments) for numbers in group)
    inside = {*group.scorers, *group.readers}
    private = tuple(set() < {*flow.readers(number)} <= inside for number in group.readers)
    return plan_of(scorers, readers, private, chip), arguments


def fuse(flow: Flow, group: Group, renderer: Renderer, chip: Chip) -> dict[int, list[UOp]]:
    """What replaces each of the group's calls, or nothing."""
    found, arguments = plan(flow, group, chip)
    if not (found and (callees := callees_of(found, renderer))):
        return {}
    applied.update(found.names)
    replacements: dict[int, list[UOp]] = {number: [] for number in group.scorers}
    given = dict(enumerate(arguments))
    for number, own in zip(group.readers, callees, strict=True):
        replacements[number] = calls_of(own, flow.calls[number], given)
    return replacements


@functools.lru_cache(maxsize=64)
def callees_of(found: Plan, renderer: Renderer) -> list[list[Callee]] | None:
    write = functools.cache(functools.partial(written, renderer=renderer))
    return unless_refused(lambda: [list(map(write, each)) for each in found.parts], STORED)


@functools.lru_cache(maxsize=64)
def plan_of(
    scorers: tuple[Member, ...], readers: tuple[Member, ...], private: tuple[bool, ...], chip: Chip
) -> Plan | None:
    """`private` says of each reader whether its result is used within the group alone."""
    inliner = unless_refused(lambda: Inliner(scorers, readers), STORED)
    if inliner is None:
        return None

    def costed(parts: list[list[Part]] | None, *names: str) -> list[Plan]:
        cycles = cycles_of(itertools.chain(*parts), chip) if parts else 0
        return [Plan(names, tuple(map(tuple, parts)), cycles)] if parts else []

    fuser, is_vast = Fuser(inliner, private, chip), chunking.is_vast(inliner, chip)
    swept = unless_refused(fuser.passes, STORED)
    plans = costed(swept, "flash", *fuser.names)
    if (is_vast and not plans) or chip.force:
        plans += costed(unless_refused(lambda: chunking.of(inliner, chip), STORED), "chunks")
    if plans and not is_vast:
        apart = (kernel for ast, _ in scorers + readers if (kernel := read_kernel(ast)))
        plans.insert(0, Plan((), (), cycles_of(apart, chip)))
    best = ranking.best(plans, chip) if plans else None
    return best if best and best.parts else None


class Fuser:
    def __init__(self, inliner: Inliner, private: tuple[bool, ...], chip: Chip) -> None:
        self.inliner, self.private, self.chip = inliner, private, chip
        self.bodies = list(map(inliner.rejoined, inliner.readers))
        self.scratch = Scratch(self.bodies[0].target.src[0])
        self.names: list[str] = []  # of the rewrites that it applies
        self.maxima: dict[UOp, UOp] = {}  # buffers in float32, in place of the script's

    def passes(self) -> list[list[Part]]:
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
            if (
                forward
                and attention
                and (found := gradients.from_results(attention, forward, self.scratch))
            ):
                passes[first], passes[later], kernels[later] = found[0], None, [found[1]]
                self.names.append("deltas")
        passes = {
            n: attention and self.with_wide_maxima(attention) for n, attention in passes.items()
        }
        self.refuse_narrow_maxima(*(kernel.sink for each in kernels.values() for kernel in each))
        made = {body.target.src[0] for body in self.bodies} | {*self.maxima.values()}
        planner = Planner(made, self.scratch, self.chip)
        parts: list[list[Part]] = [
            planner.parts(s) if s else [*kernels[n]] for n, s in sorted(passes.items())
        ]
        self.names += planner.names
        return parts

    def with_softmax(self, number: int) -> dict[int, Attention | None]:
        """One sweep for this reader and two earlier ones, if it is the first to use those."""
        for maximum, total in itertools.combinations(
            filter(self.private.__getitem__, range(number)), 2
        ):
            users = {
                n for n in range(len(self.stores)) if self.reads(n, maximum) + self.reads(n, total)
            }
            statistics = [self.statistic(number, each) for each in (maximum, total)]
            if min(users - {total}, default=None) == number and None not in statistics:
                whole = UOp.sink(self.stores[number], *statistics)
                whole = with_whole_axes(self.inliner.inlined(whole))
                try:
                    attention = attention_of(whole.src[0], whole.src[1:])
                except UnsupportedError:
                    continue
                is_alone = max(users) == number
                if not (is_alone or all(map(self.fills, attention.stores[1:], (maximum, total)))):
                    continue
                self.names.append("softmax")
                attention = (
                    replace(attention, stores=attention.stores[:1])
                    if is_alone
                    else self.shared(attention)
                )
                return {maximum: None, total: None, number: attention}
        return {}

    def fills(self, store: UOp, maker: int) -> bool:
        """Whether it reaches every element that the maker's own store did."""
        place = store.src[0]
        own, theirs = (
            {axis.src for axis in axes if not is_fixed(axis)}
            for axes in (place.ranges, self.bodies[maker].axes)
        )
        return own <= theirs and plain_strides(place, [*place.ranges]) is not None

    def shared(self, attention: Attention) -> Attention:
        """Later sweeps subtract its peak from scores that they compute again, so all must round
        those alike. Scores in half are small enough for none to round them, if the peak is kept in
        float32. Any others are rounded as written."""
        assert attention.softmax
        if not (attention.softmax.in_half and self.chip.is_gpu):
            return replace(attention, unrounded=False)
        maxima = attention.stores[1].src[0].src[0]
        self.maxima[maxima] = self.scratch.buffer(FLOAT, maxima.max_numel())
        return attention

    def with_wide_maxima(self, attention: Attention) -> Attention:
        def place_of(access: UOp) -> UOp:
            return self.maxima[access.src[0]].index(access.src[1])

        def widened(uop: UOp) -> UOp:
            if uop.op is Ops.STORE and uop.src[0].src[0] in self.maxima:
                return place_of(uop.src[0]).store(uncast(uop.src[1]))
            reads = (read for read in reads_of(uop) if read.src[0] in self.maxima)
            return uop.substitute({r: place_of(r).cast(r.dtype) for r in reads}, walk=True)

        factors, stores = (
            tuple(map(widened, each)) for each in (attention.factors, attention.stores)
        )
        others = [score.node for score in attention.scores] + [*(attention.softmax or ())[:1]]
        self.refuse_narrow_maxima(
            *others, *([] if attention.values is None else [attention.values])
        )
        unrounded = attention.unrounded or factors != attention.factors
        return replace(attention, factors=factors, stores=stores, unrounded=unrounded)

    def refuse_narrow_maxima(self, *readers: UOp) -> None:
        """Their buffers are no longer written."""
        if any(read.src[0] in self.maxima for read in reads_of(UOp.sink(*readers))):
            raise UnsupportedError("a softmax's peak is used for more than its weights")

    def reads(self, user: int, maker: int) -> list[UOp]:
        made = self.bodies[maker].target.src[0]
        return [read for read in reads_of(self.stores[user].src[1]) if read.src[0] is made]

    def statistic(self, user: int, maker: int) -> UOp | None:
        """The maker's store, at the user's row and along the user's keys."""
        reads, body = self.reads(user, maker), self.bodies[maker]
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

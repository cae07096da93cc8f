"""Keeps attention's scores out of memory, forward and backward.

Each kernel that reads them becomes a sweep, which computes them again. A softmax's maximum, its
sum, and the sum that it weights become one. Where a device has no schedule for sweeps, scores that
would take very much memory are made a strip at a time.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import reads_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError, read_kernel
from uopd.backend.analysis.sweeps import Sweep, sweep_of
from uopd.backend.regions import gradients, strips
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.pieces import (
    Part,
    Piece,
    Scratch,
    calls_of,
    cycles_of,
    unless_refused,
    written,
)
from uopd.backend.regions.squares import (
    OWN_AXES,
    Group,
    Inliner,
    Member,
    members_of,
    with_whole_axes,
)
from uopd.backend.regions.sweep_parts import Planner

Parts = tuple[tuple[Part, ...], ...]  # those that replace each reader
STORED = "scores are stored"


def plan(flow: Flow, group: Group, chip: Chip) -> tuple[Parts | None, list[UOp]]:
    """And the group's arguments."""
    arguments: list[UOp] = []
    squares, readers = (members_of(flow, numbers, arguments) for numbers in group)
    inside = {*group.squares, *group.readers}
    private = tuple(set() < {*flow.readers(number)} <= inside for number in group.readers)
    return parts_of(squares, readers, private, chip), arguments


def fuse(flow: Flow, group: Group, renderer: Renderer, chip: Chip) -> dict[int, list[UOp]]:
    """What replaces each of the group's calls, or nothing."""
    parts, arguments = plan(flow, group, chip)
    if not (pieces := parts and pieces_of(parts, renderer)):
        return {}
    replacements: dict[int, list[UOp]] = {number: [] for number in group.squares}
    given = dict(enumerate(arguments))
    for number, own in zip(group.readers, pieces, strict=True):
        replacements[number] = calls_of(own, flow.calls[number], given)
    return replacements


@functools.lru_cache(maxsize=64)
def pieces_of(parts: Parts, renderer: Renderer) -> list[list[Piece]] | None:
    write = functools.cache(functools.partial(written, renderer=renderer))
    return unless_refused(lambda: [list(map(write, each)) for each in parts], STORED)


@functools.lru_cache(maxsize=64)
def parts_of(
    squares: tuple[Member, ...], readers: tuple[Member, ...], private: tuple[bool, ...], chip: Chip
) -> Parts | None:
    """`private` says of each reader whether its result is used within the group alone."""
    inliner = unless_refused(lambda: Inliner(squares, readers), STORED)
    if inliner is None:
        return None
    parts = unless_refused(Sweeper(inliner, private, chip).sweeps, STORED)
    if strips.is_vast(inliner, chip):
        parts = parts or unless_refused(lambda: strips.of(inliner, chip), STORED)
    elif parts:
        apart = (kernel for ast, _ in squares + readers if (kernel := read_kernel(ast)))
        parts = parts if cycles_of(itertools.chain(*parts), chip) < cycles_of(apart, chip) else None
    return tuple(map(tuple, parts)) if parts else None


class Sweeper:
    def __init__(self, inliner: Inliner, private: tuple[bool, ...], chip: Chip) -> None:
        self.inliner, self.private, self.chip = inliner, private, chip
        self.bodies = list(map(inliner.rejoined, inliner.readers))
        self.scratch = Scratch(self.bodies[0].target.src[0])

    def sweeps(self) -> list[list[Part]]:
        self.stores = [self.inliner.inlined(body.stores[0]) for body in self.bodies]
        sweeps: dict[int, Sweep | None] = {}
        for number in range(len(self.bodies)):
            sweeps |= self.with_softmax(number)
        for number, store in enumerate(self.stores):
            if number not in sweeps:
                sweeps[number] = sweep_of(with_whole_axes(store))
        kernels: dict[int, list[Part]] = {number: [] for number in sweeps}
        for first, later in itertools.combinations(sorted(sweeps), 2):
            forward, sweep = sweeps[first], sweeps[later]
            if (
                forward
                and sweep
                and (found := gradients.from_results(sweep, forward, self.scratch))
            ):
                sweeps[first], sweeps[later], kernels[later] = found[0], None, [found[1]]
        planner = Planner({body.target.src[0] for body in self.bodies}, self.scratch, self.chip)
        return [
            planner.parts(sweep) if sweep else kernels[n] for n, sweep in sorted(sweeps.items())
        ]

    def with_softmax(self, number: int) -> dict[int, Sweep | None]:
        """One sweep for this reader and two earlier ones, if it is the first to use those."""
        for peak, total in itertools.combinations(
            filter(self.private.__getitem__, range(number)), 2
        ):
            users = {
                n for n in range(len(self.stores)) if self.reads(n, peak) + self.reads(n, total)
            }
            statistics = [self.statistic(number, each) for each in (peak, total)]
            if min(users - {total}, default=None) == number and None not in statistics:
                whole = UOp.sink(self.stores[number], *statistics)
                whole = with_whole_axes(self.inliner.inlined(whole))
                try:
                    sweep = sweep_of(whole.src[0], whole.src[1:])
                except UnsupportedError:
                    continue
                if max(users) == number:
                    sweep = replace(sweep, stores=sweep.stores[:1])
                return {peak: None, total: None, number: sweep}
        return {}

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

"""Reads a kernel as stores, axes, reductions and reads, after simplifying it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tinygrad.codegen.simplify import pm_flatten_range, pm_load_collapse, pm_split_ranges
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.multi import multi_pm
from tinygrad.schedule.rangeify import pm_mops
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.symbolic import sym

from uopd.backend.analysis.axes import footprint, is_window, points
from uopd.backend.analysis.divisions import symbolic_divisions
from uopd.backend.analysis.factors import invariant_factors
from uopd.backend.analysis.masked_sums import shortened
from uopd.backend.analysis.merging import SIMPLIFYING_AXES
from uopd.backend.analysis.wraps import idle_wraps
from uopd.backend.workers import Shared

NOT_A_VALUE = {Ops.STORE, Ops.END, Ops.AFTER, Ops.STAGE, Ops.SPECIAL, Ops.CUSTOM, Ops.CALL}
OUTPUT_AXES = AxisType.WEAK, AxisType.GLOBAL


class UnsupportedError(Exception):
    """The kernel holds something that an analysis or a schedule cannot take, and this says what."""


def is_buffer(uop: UOp) -> bool:
    return uop.op is Ops.PARAM and uop.arg.addrspace is not AddrSpace.ALU


@lru_cache(maxsize=4096)
def indexed(ast: UOp) -> UOp:
    """Returns one of tinygrad's kernels with indices in place of its views and its gathers."""
    sink = graph_rewrite(graph_rewrite(ast, multi_pm), pm_mops, bottom_up=True)
    result: UOp = graph_rewrite(sink, pm_load_collapse)
    return result


def joined(outer: UOp, inner: UOp) -> UOp | None:
    """Makes one reduction of two that are directly nested, if they have the same op and dtype."""
    same = outer.arg == inner.arg and outer.dtype is inner.dtype
    return outer.replace(src=(*inner.src, *outer.src[1:])) if same else None


INNER = UPat(Ops.REDUCE, name="inner")
joined_reductions = PatternMatcher(
    [(UPat(Ops.REDUCE, src=(INNER,), allow_any_len=True, name="outer"), joined)]
)


SIMPLIFYING = invariant_factors + sym + pm_flatten_range
SIMPLIFYING += symbolic_divisions + joined_reductions + idle_wraps


def simplified(sink: UOp, split_axes: bool = False) -> UOp:
    """Returns a kernel after the simplifications that every analysis counts on. With `split_axes`,
    an axis that is taken modulo a number first becomes two."""
    return simplify(with_axes_split(sink) if split_axes else sink)


@lru_cache(maxsize=4096)
def with_axes_split(sink: UOp) -> UOp:
    result: UOp = graph_rewrite(sink, pm_split_ranges + pm_flatten_range, ctx={})
    return result


def read_ahead(asts: Iterable[UOp], split_axes: Iterable[bool] = (False, True)) -> None:
    """Simplifies many of tinygrad's kernels at once, by default in both ways."""
    plain = filter(is_plain, dict.fromkeys(asts))
    plain_sink.ahead(itertools.product(plain, split_axes), "reading kernels")


@Shared
def plain_sink(ast: UOp, split_axes: bool) -> UOp:
    """Returns one of tinygrad's kernels, indexed and simplified."""
    return simplified(indexed(ast), split_axes)


@Shared
def simplify(sink: UOp) -> UOp:
    sink = graph_rewrite(sink, SIMPLIFYING)
    while (shorter := shortened(sink)) is not None:
        sink = graph_rewrite(shorter, SIMPLIFYING)
    result: UOp = graph_rewrite(sink, SIMPLIFYING_AXES, ctx={})
    return result


class Kernel:
    """A kernel stores a value to each of its targets at every point of its axes, and each point is
    independent of the rest. The constructor raises UnsupportedError for anything else."""

    def __init__(self, sink: UOp) -> None:
        last = sink.src[0] if len(sink.src) == 1 else sink
        effect = last.src[0] if last.op is Ops.END else last
        self.sink = sink
        self.stores: tuple[UOp, ...] = effect.src if effect.op is Ops.GROUP else (effect,)
        self.axes: list[UOp] = sorted(effect.ranges, key=lambda axis: axis.arg[:-1])
        for store in self.stores:
            if store.op is not Ops.STORE or len(store.src) != 2 or store.src[0].op is not Ops.INDEX:
                raise UnsupportedError("it is more than stores")
            if store.src[0].ranges.keys() != effect.ranges.keys():
                raise UnsupportedError("it stores to one element again and again")
        self.target, self.value = self.stores[-1].src
        self.nodes = [
            uop for uop in effect.toposort() if uop is not effect and uop not in self.stores
        ]
        for uop in self.nodes:
            self.admit(uop)
        self.results = points(self.axes)
        self.reductions = [uop for uop in self.nodes if uop.op is Ops.REDUCE]
        self.length = max((points(each.src[1:]) for each in self.reductions), default=1)
        self.accesses = [uop for uop in self.nodes if uop.op is Ops.INDEX]

    def admit(self, uop: UOp) -> None:
        if uop.op in NOT_A_VALUE:
            raise UnsupportedError(f"it has a {uop.op.name} within a value")
        if uop.op is Ops.INDEX and not (len(uop.src) == 2 and is_buffer(uop.src[0])):
            raise UnsupportedError("it indexes something that is no plain buffer")
        if uop.op is Ops.RANGE:
            kinds = OUTPUT_AXES if uop in self.axes else (AxisType.REDUCE,)
            if uop.arg[-1] not in kinds or uop.src[0].ranges:
                raise UnsupportedError("it has a loop that is no axis")

    @cached_property
    def reads(self) -> list[UOp]:
        values = UOp.sink(*(store.src[1] for store in self.stores)).backward_slice
        return [access for access in self.accesses if access in values]

    @cached_property
    def values(self) -> list[UOp]:
        """Lists what the kernel computes, apart from indices."""
        stored = UOp.sink(*(store.src[1] for store in self.stores))
        return list(stored.toposort(gate=lambda uop: uop.op not in (Ops.INDEX, Ops.RANGE)))[:-1]

    @cached_property
    def largest_read(self) -> UOp:
        """Returns the read of the most bytes, among those in a reduction if there are any."""
        terms = [read for read in self.reads if self.terms(read) > 1]
        return max(
            terms or self.reads,
            key=lambda read: (footprint(read), is_window(read)),
            default=self.target,
        )

    @cached_property
    def work(self) -> int:
        """Counts how many times the kernel computes the value that it needs most often."""
        return self.results * max(map(self.terms, self.accesses + self.reductions))

    def terms(self, uop: UOp) -> int:
        """Counts the values that a UOp takes on for one result."""
        return points(axis for axis in uop.ranges if axis.arg[-1] is AxisType.REDUCE)

    @property
    def reads_other_results(self) -> bool:
        """Says whether the kernel reads an element that it stores at another point. tinygrad's
        random counter does so for its carry, and counts on running in one thread."""
        targets = {store.src[0] for store in self.stores}
        written = {target.src[0] for target in targets}
        return any(each.src[0] in written and each not in targets for each in self.accesses)

    def new_numbers(self) -> Iterator[int]:
        """Yields numbers for new axes, which none of the kernel's own has."""
        last = max((uop.arg[0] for uop in self.nodes if uop.op is Ops.RANGE), default=0)
        return itertools.count(last + 1)


@dataclass(frozen=True)
class Sharing(KernelInfo):
    """This marks a kernel that takes only a share of the workgroups, and leaves the rest to kernels
    that run beside it."""

    share: float = 1


def is_plain(ast: UOp) -> bool:
    """Says whether a kernel is as tinygrad made it, with no name, options or tag of its own."""
    return ast.op is Ops.SINK and ast.arg == KernelInfo() and ast.tag is None


def read_kernel(ast: UOp) -> Kernel | None:
    """Returns a kernel as the schedules will see it, or None if they will not take it."""
    try:
        return Kernel(plain_sink(ast, True)) if is_plain(ast) else None
    except UnsupportedError:
        return None


def nests_safely(reduction: UOp) -> bool:
    """Says whether the reductions within this one are safe from tinygrad's simplifier.

    tinygrad simplifies an index by its gate, and a value that has no loads by the condition that
    selects it. A condition that holds for one thread must not reach an inner reduction in that way,
    since all threads share it."""

    def has(uop: UOp, op: Ops) -> bool:
        return bool(uop.op_in_backward_slice_with_self(op))

    def is_exposed(uop: UOp) -> bool:
        if uop.op is Ops.INDEX:
            return has(uop, Ops.REDUCE)
        return uop.op is Ops.REDUCE and not has(uop, Ops.INDEX)

    is_nested = has(reduction.src[0], Ops.REDUCE)
    return not (is_nested and any(map(is_exposed, reduction.backward_slice)))

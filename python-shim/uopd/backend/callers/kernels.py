"""Rewrites one kernel so that it does its work for each row of a run.

Each access goes to its own row's part of a home, and each integer becomes that row's. An axis whose
length follows the integers is *ragged*: it runs as far as the longest row needs, and the others
mask what lies past their own ends.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

from uopd.backend.analysis.axes import is_always_inside, is_fixed, size
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.callers.homes import Caller, Home, InPages, Row
from uopd.backend.callers.launches import has_integer, is_integer, sink_of
from uopd.backend.callers.positions import never_falls, place_of
from uopd.backend.regions.parts import Callee, callee_of


class View(NamedTuple):
    """A kernel's buffer is a caller's elements of a home, from `start` on."""

    home: Home
    start: int


def row_axis(rows: int) -> UOp:
    return UOp.range(rows, 0, AxisType.WEAK)


@functools.lru_cache(maxsize=4096)
def mapped(
    sink: UOp, views: tuple[tuple[int, View], ...], caller: Caller, may_overrun: bool
) -> Callee:
    """Returns a kernel whose slots that have `views` take whole homes. If it `may_overrun`, nothing
    reads what a row stores past its own end."""
    kernel = Kernel(sink)
    mapper = Mapper(kernel, dict(views), caller)
    target, value = mapper.mapped(kernel.target), mapper.mapped(kernel.value)
    if not may_overrun:
        target = gated(target, *mapper.masks_of(kernel.axes))
    rows = [caller.axis] if isinstance(caller, Row) else []
    return callee_of(sink_of(target.store(value), [*rows, *map(mapper.mapped, kernel.axes)]))


def gated(access: UOp, *gates: UOp) -> UOp:
    buffer, index = access.src
    if not gates:
        return access
    return buffer.index(index.get_idx().valid(index.get_valid().uprod(*gates)))


class Mapper:
    """A mapper rebuilds the parts of one kernel for a caller."""

    def __init__(self, kernel: Kernel, views: dict[int, View], caller: Caller) -> None:
        self.views, self.caller = views, caller
        self.new: dict[UOp, UOp] = {}
        self.masks: dict[UOp, UOp] = {}  # for each ragged axis, whether a row has this point of it
        axes = [uop for uop in kernel.nodes if uop.op is Ops.RANGE]
        axes.sort(key=lambda axis: axis.arg[:-1])
        self.numbers = {axis: number for number, axis in enumerate(axes, 1)}  # after the rows'

    def mapped(self, root: UOp) -> UOp:
        for uop in root.toposort(gate=lambda each: each not in self.new):
            self.new[uop] = self.rebuilt(uop, *(self.new[source] for source in uop.src))
        return self.new[root]

    def masks_of(self, axes: Sequence[UOp]) -> list[UOp]:
        return [self.masks[axis] for axis in axes if axis in self.masks]

    def rebuilt(self, uop: UOp, *sources: UOp) -> UOp:
        if is_integer(uop):
            return self.caller.integer(uop)
        if uop.op is Ops.RANGE:
            return self.axis(uop, sources[0])
        if uop.op is Ops.INDEX:
            return self.access(uop)
        if uop.op is Ops.REDUCE and (masks := self.masks_of(uop.src[1:])):
            nothing = sources[0].const_like(identity_element(uop.arg[0], uop.dtype))
            sources = UOp.uprod(*masks).where(sources[0], nothing), *sources[1:]
        return uop.replace(src=sources)

    def axis(self, axis: UOp, own_length: UOp) -> UOp:
        """A shared run is given the largest of each integer."""
        new = axis.replace(arg=(self.numbers[axis], axis.arg[-1]))
        if is_fixed(axis) or not isinstance(self.caller, Row):
            return new
        if not never_falls(axis.src[0]):
            new = new.replace(src=(UOp.const(size(axis)),))
        self.masks[axis] = new < own_length
        return new

    def access(self, access: UOp) -> UOp:
        buffer, index = access.src
        own = self.mapped(index.get_idx())
        gates = [self.mapped(index.get_valid())] if index.get_idx() is not index else []
        view = self.views.get(buffer.arg.slot)
        if has_integer(index) and not self.stays_inside(access, view):
            gates += [own > -1, own < buffer.max_numel()]  # one row's integers harm no other
        if view is None:
            return gated(buffer.index(own), *gates)
        if isinstance(view.home, InPages):
            place = place_of(index.get_idx(), view.home.shape)
            whole = view.home.index(self.caller, *map(self.mapped, place))
        else:
            whole = view.home.index(cast(Row, self.caller), own + view.start)
        return gated(buffer.replace(src=(UOp.const(view.home.size),)).index(whole), *gates)

    def stays_inside(self, access: UOp, view: View | None) -> bool:
        """Says whether an access is within the caller's own bytes, whatever its integers. Those of
        a lone caller that are not paged are the daemon's to check."""
        return is_always_inside(access) or (view is None and not isinstance(self.caller, Row))

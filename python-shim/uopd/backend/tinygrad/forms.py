"""Describes a graph apart from its buffers and the values bound to its variables.

Two graphs that differ only in those have one *form*. What a rewrite makes of one is kept as a
template: steps that build the result from the graph's own UOps, and so from any other's.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import Ops, UOp

Source = int | UOp  # the place of a UOp that varies, or one that never does
Step = tuple[Ops, Any, tuple[Source, ...], Any, Any]  # as UOp's own arguments


class Template(NamedTuple):
    steps: list[Step]
    results: list[Source]

    def fill(self, form: Form) -> list[UOp]:
        uops = list(form.places)

        def found(sources: Iterable[Source]) -> list[UOp]:
            return [uops[each] if isinstance(each, int) else each for each in sources]

        for op, dtype, sources, arg, tag in self.steps:
            own = replace(arg, slot=next(UOp.unique_num)) if op is Ops.BUFFER else arg
            uops.append(UOp(op, dtype, tuple(found(sources)), own, tag))
        return found(self.results)


class Form:
    """The UOps must come after their sources."""

    def __init__(self, uops: Iterable[UOp]) -> None:
        self.places: dict[UOp, int] = {}  # of those that vary
        self.steps = steps_of(uops, self.places)

    def source(self, uop: UOp) -> Source:
        return self.places.get(uop, uop)

    def template(self, uops: Iterable[UOp], results: Sequence[UOp]) -> Template:
        """`uops` are the results and their sources. Any new buffer among them must be empty."""
        places = dict(self.places)
        return Template(steps_of(uops, places), [places.get(each, each) for each in results])


def is_memory(uop: UOp) -> bool:
    return uop.op is Ops.BUFFER and getattr(uop.arg, "addrspace", None) is AddrSpace.GLOBAL


def is_binding(uop: UOp) -> bool:
    return uop.op is Ops.STORE and uop.src[1].op is Ops.CONST and uop.src[0].is_variable


def steps_of(uops: Iterable[UOp], places: dict[UOp, int]) -> list[Step]:
    """Gives a place to each UOp that varies and has none, and describes all else about it."""
    steps: list[Step] = []
    for uop in uops:
        memory, binding = is_memory(uop), is_binding(uop)
        if uop in places or not (memory or binding or any(each in places for each in uop.src)):
            continue
        sources = tuple(places.get(each, each) for each in (uop.src[:1] if binding else uop.src))
        arg = replace(uop.arg, slot=0) if memory else uop.arg
        steps.append((uop.op, uop.dtype, sources, arg, uop.tag))
        places[uop] = len(places)
    return steps

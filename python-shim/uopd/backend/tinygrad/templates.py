"""Schedules a small graph from a template, if one of the same form was scheduled before.

Outside a TinyJit, tinygrad rewrites a graph seven times on the way to its cached kernels and back,
which takes milliseconds. The outcome does not depend on which buffers the graph has, nor on the
values bound to its variables. So it is kept as steps that build it from the graph's own UOps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import capturing
from tinygrad.helpers import DEBUG, DEV, SCACHE, VIZ
from tinygrad.uop.ops import Ops, UOp, buffers

from uopd.backend.settings import switched_off
from uopd.backend.tinygrad.private import all_settings

LARGEST, MOST_TEMPLATES = 128, 512  # UOps in a graph, and forms that are remembered

Source = int | UOp  # the place of a UOp that varies, or one that never does
Step = tuple[Ops, Any, tuple[Source, ...], Any, Any]  # as UOp's own arguments


@dataclass
class Template:
    settings: dict[str, object] | None = None  # under which it was made, once it has been
    steps: list[Step] = field(default_factory=list)
    results: list[Source] = field(default_factory=list)

    def fill(self, varying: Iterable[UOp]) -> list[UOp]:
        uops = list(varying)

        def found(sources: Iterable[Source]) -> list[UOp]:
            return [uops[each] if isinstance(each, int) else each for each in sources]

        for op, dtype, sources, arg, tag in self.steps:
            own = replace(arg, slot=next(UOp.unique_num)) if op is Ops.BUFFER else arg
            uops.append(UOp(op, dtype, tuple(found(sources)), own, tag))
        return found(self.results)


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


def can_make(uop: UOp, first_new: int) -> bool:
    """A step can make an empty buffer, but knows no contents and no bound value."""
    if is_memory(uop):
        return uop.arg.slot > first_new and uop not in buffers
    return not is_binding(uop)


@functools.lru_cache(maxsize=MOST_TEMPLATES)
def template_for(*form: object) -> Template:
    return Template()


def rewritten(graph: UOp, name: str, rewrite: Callable[[], Sequence[UOp]]) -> Sequence[UOp]:
    """Whoever watches tinygrad at work, or has turned its own cache off, gets the real thing."""
    wanted = DEV.device == "UOPD" and SCACHE and not (DEBUG or VIZ)
    if not wanted or "templates" in switched_off() or len(uops := graph.toposort()) > LARGEST:
        return rewrite()
    places: dict[UOp, int] = {}
    template = template_for(name, *steps_of(uops, places), places.get(graph, graph))
    if template.settings == (current := all_settings()):
        return template.fill(places)
    first_new, results = next(UOp.unique_num), rewrite()
    new = [uop for uop in UOp.sink(*results).toposort() if uop not in places]
    if all(can_make(uop, first_new) for uop in new):
        template.steps = steps_of(new, places)
        template.results, template.settings = [places.get(each, each) for each in results], current
    return results


def call_from_template(
    original: Callable[[UOp], tuple[UOp, dict[UOp, UOp]]], big_sink: UOp
) -> tuple[UOp, dict[UOp, UOp]]:
    """Returns a call that computes the graph, and what each of its tensors then becomes."""

    def rewrite() -> list[UOp]:
        call, becomes = original(big_sink)
        return [call, *(uop for pair in becomes.items() for uop in pair)]

    call, *pairs = rewritten(big_sink, "call", rewrite)
    return call, dict(zip(pairs[::2], pairs[1::2], strict=True))


def kernels_from_template(
    original: Callable[[UOp], tuple[UOp, dict[str, int]]], big_sink: UOp
) -> tuple[UOp, dict[str, int]]:
    """Returns that call's kernels, and the values of the variables that they use."""
    bound = [each for each in big_sink.src[1:] if each.is_bound_var]
    by_name = {each.src[0].expr: each for each in bound}
    if capturing or len(by_name) < len(bound):  # tinygrad records them, or looks for a clash
        return original(big_sink)

    def rewrite() -> list[UOp]:
        kernels, values = original(big_sink)
        return [kernels, *(by_name[name] for name in values)]

    kernels, *used = rewritten(big_sink, "kernels", rewrite)
    return kernels, {variable.expr: value for variable, value in map(UOp.unbind, used)}

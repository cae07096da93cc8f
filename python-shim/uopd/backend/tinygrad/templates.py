"""Schedules a small graph from a template, if one of the same form was scheduled before.

Outside a TinyJit, tinygrad rewrites a graph seven times on the way to its cached kernels and back,
which takes milliseconds. The outcome does not depend on which buffers the graph has, nor on the
values bound to its variables. So it is kept as a template.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tinygrad.engine.realize import capturing
from tinygrad.helpers import DEBUG, DEV, SCACHE, VIZ
from tinygrad.uop.ops import UOp, buffers

from uopd.backend.settings import switched_off
from uopd.backend.tinygrad.forms import Form, Template, is_binding, is_memory
from uopd.backend.tinygrad.private import all_settings

LARGEST, MOST_TEMPLATES = 128, 512  # UOps in a graph, and forms that are remembered


def can_make(uop: UOp, first_new: int) -> bool:
    """A step can make an empty buffer, but knows no contents and no bound value."""
    if is_memory(uop):
        return uop.arg.slot > first_new and uop not in buffers
    return not is_binding(uop)


@dataclass
class Known:
    """The template for a form, once there is one, and the settings under which it was made."""

    template: Template | None = None
    settings: dict[str, object] | None = None


@functools.lru_cache(maxsize=MOST_TEMPLATES)
def known_of(*form: object) -> Known:
    return Known()


def rewritten(graph: UOp, name: str, rewrite: Callable[[], Sequence[UOp]]) -> Sequence[UOp]:
    """Whoever watches tinygrad at work, or has turned its own cache off, gets the real thing."""
    wanted = DEV.device == "UOPD" and SCACHE and not (DEBUG or VIZ)
    if not wanted or "templates" in switched_off() or len(uops := graph.toposort()) > LARGEST:
        return rewrite()
    form, settings = Form(uops), all_settings()
    known = known_of(name, *form.steps, form.source(graph))
    if known.template and known.settings == settings:
        return known.template.fill(form)
    first_new, results = next(UOp.unique_num), rewrite()
    new = [uop for uop in UOp.sink(*results).toposort() if uop not in form.places]
    if all(can_make(uop, first_new) for uop in new):
        known.template, known.settings = form.template(new, results), settings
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

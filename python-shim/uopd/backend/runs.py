"""Remembers what the compiler made of a whole run's calls, for this process and for later ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from tinygrad.uop.ops import Ops, UOp

from uopd.backend import disk
from uopd.backend.tinygrad.forms import Form, Template
from uopd.backend.tinygrad.private import all_settings
from uopd.backend.workers import key_of

LEAST_CALLS = 16  # fewer are rewritten about as quickly as they are recognised
MOST_REMEMBERED = 32


def remembered(
    calls: list[UOp], marked: Sequence[set[UOp]], rest: object, rewrite: Callable[[], list[UOp]]
) -> list[UOp]:
    """Returns what `rewrite` does. That may depend on the calls' form, on which of their buffers
    are in each `marked` set, on tinygrad's settings and on the `rest`."""
    if len(calls) < LEAST_CALLS or not disk.is_in_use():
        return rewrite()
    uops = outside_kernels(calls)
    form = Form(uops)
    marks = [[at for at, uop in enumerate(uops) if uop in each] for each in marked]
    parts = (*form.steps, *map(form.source, calls))
    entry = disk.entry_of((key_of(parts), marks, key_of(rest), all_settings()))

    def made() -> Template:
        new = rewrite()
        return form.template(outside_kernels(new), new)

    known = holder_of(entry) if entry else []
    if not known:
        known += disk.read(entry) or [disk.made_for(entry, made)]
    return known[0].fill(form)


@functools.lru_cache(maxsize=MOST_REMEMBERED)
def holder_of(entry: object) -> list[Template]:
    return []


def outside_kernels(calls: Iterable[UOp]) -> list[UOp]:
    """Lists calls after their arguments."""
    whole = UOp(Ops.LINEAR, src=tuple(calls))
    return list(whole.toposort(gate=lambda uop: uop.op not in (Ops.SINK, Ops.PROGRAM)))[:-1]

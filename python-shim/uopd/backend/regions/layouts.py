"""Has a kernel store its results straight in the layout to which their only reader copies them.

`a[i] = f(i)` and then `b[p(i)] = a[i]` is `b[p(i)] = f(i)`, if the copy takes each element of `a`
once and keeps its dtype, and both buffers are private.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import size
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import read_kernel
from uopd.backend.regions.body import body_of, plain_strides
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.parts import Callee, callee_of, calls_of, cycles_of, kernel_of
from uopd.backend.settings import applied


def forward_copies(flow: Flow, copies: set[UOp], chip: Chip) -> Flow:
    """Merges each copy into the kernel that wrote its source, where that pays. `copies` are the
    calls to try: they fill new scratch, and need not all be copies."""
    replacements: dict[int, list[UOp]] = {}
    for number, call in enumerate(flow.calls):
        body = flow.body(number) if call in copies else None
        if body is None or body.value.op is not Ops.INDEX:
            continue
        source = call.src[1 + body.value.src[0].arg.slot]
        target = flow.result(number)
        first = flow.maker(source)
        if first is None or first in replacements or flow.readers(first) != [number]:
            continue
        writer = flow.calls[first]
        if flow.maker(target) != number:
            continue
        if callee := joined(writer.src[0], call.src[0], chip):
            applied["layouts"] += 1
            arguments = [target if each is source else each for each in writer.src[1:]]
            replacements[first] = calls_of([callee], writer, dict(enumerate(arguments)))
            replacements[number] = []
    return flow.replaced(replacements)


@functools.lru_cache(maxsize=256)
def joined(writing: UOp, copying: UOp, chip: Chip) -> Callee | None:
    """Returns one kernel that does the work of both, or None if there is none that pays."""
    writer, copy = body_of(writing), body_of(copying)
    assert writer and copy
    strides = plain_strides(copy.value, copy.axes)
    if strides is None or copy.target.dtype is not writer.target.dtype:
        return None
    old, index = writer.target.src
    new = copy.target.src[0]
    moves = {axis: index // stride % size(axis) for axis, stride in strides.items()}
    moves[new] = new.replace(arg=replace(new.arg, slot=old.arg.slot))
    both = kernel_of(copy.target.substitute(moves, walk=True).store(writer.value).simplify())
    apart = filter(None, map(read_kernel, (writing, copying)))
    pays = chip.pays(cycles_of(apart, chip), cycles_of([both], chip))
    return callee_of(both.sink) if pays else None

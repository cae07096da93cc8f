"""Moves a copy of weights ahead of the call before it, so that the two run side by side.

Left where it is, its scratch could be memory that that call has just finished reading. The copy
would then wait for the call, and the matmul for the copy.
"""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from uopd.backend.regions.flow import Flow


def hoisted(flow: Flow, scratch: set[UOp]) -> Flow:
    """Moves the calls that fill new `scratch` from what the call before them leaves alone."""
    calls = list(flow.calls)
    for number, call in enumerate(flow.calls):
        body = flow.body(number)
        follows_the_same = number and calls[number - 1] is flow.calls[number - 1]
        if not follows_the_same or body is None or body.reductions:
            continue
        result = flow.result(number)
        is_fresh = result in scratch and flow.users[result][0] == number
        changed = (flow.changes(each, number - 2, number - 1) for each in call.src[1:])
        if is_fresh and not any(changed):
            calls[number - 1 : number + 1] = call, calls[number - 1]
    return flow.of(calls)

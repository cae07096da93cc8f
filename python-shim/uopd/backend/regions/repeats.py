"""Drops a kernel that only computes again what an earlier one did, such as a mask for each layer.

The same kernel gives the same result from the same arguments, if nothing has written those in
between. Both results must be private: no other call writes them, and they do not outlive the run.
"""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from uopd.backend.regions.flow import Flow
from uopd.backend.settings import applied

MOST_BYTES = 32 << 20  # of a result that is kept for longer


def without_repeats(flow: Flow) -> Flow:
    made: dict[tuple[UOp | None, ...], int] = {}
    same: dict[UOp, UOp] = {}
    replacements: dict[int, list[UOp]] = {}
    for number, call in enumerate(flow.calls):
        parts = tuple(same.get(each, each) for each in call.src)
        replacements[number] = [call.replace(src=parts)]
        if not flow.readers(number):
            continue
        result = flow.result(number)
        if result.nbytes() > MOST_BYTES:
            continue
        key = tuple(None if each is result else each for each in parts)
        earlier = made.get(key)
        inputs = (each for each in parts[1:] if each is not result)
        if earlier is None or any(flow.changes(each, earlier, number) for each in inputs):
            made[key] = number
        else:
            applied["repeats"] += 1
            same[result] = flow.result(earlier)
            replacements[number] = []
    return flow.replaced(replacements)

"""Drops a kernel that only makes again what an earlier one made: a mask for each layer, say."""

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
        if not flow.readers(number) or (result := flow.result(number)).nbytes() > MOST_BYTES:
            continue
        key = tuple(None if each is result else each for each in parts)
        earlier, inputs = made.get(key), (each for each in parts[1:] if each is not result)
        if earlier is None or any(flow.changes(each, earlier, number) for each in inputs):
            made[key] = number
        else:
            applied["repeats"] += 1
            same[result], replacements[number] = flow.result(earlier), []
    return flow.replaced(replacements)

"""Spares tinygrad work that it repeats at each call of a model, with the same outcome.

That work belongs to no device, so it is spared only while UOPD is the default one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tinygrad.dtype import dtypes
from tinygrad.helpers import DEV, VIZ
from tinygrad.uop.ops import UOp

SEARCHED = "searched_by_uopd"  # an attribute of a UOp, and so of all that are beneath it


def search_only_new(
    original: Callable[[dict[UOp, UOp], str], None], applied_map: dict[UOp, UOp], name: str
) -> None:
    """Each realize searches every live tensor for what it has computed, and a quantised model's
    weights are large graphs. None of it can be in a graph that was searched before it was made."""
    from tinygrad.tensor import all_tensors

    if DEV.device != "UOPD" or VIZ or any(SEARCHED in vars(uop) for uop in applied_map):
        return original(applied_map, name)
    tensors = (tensor for each in list(all_tensors) if (tensor := each()) is not None)
    fresh = [tensor for tensor in tensors if SEARCHED not in vars(tensor.uop)]
    affected, searched = set(applied_map), set[UOp]()
    pending = [(tensor.uop, False) for tensor in fresh]
    while pending:
        uop, after_sources = pending.pop()
        if not after_sources and uop not in searched and SEARCHED not in vars(uop):
            searched.add(uop)
            pending += [(uop, True), *((source, False) for source in uop.src)]
        elif after_sources and not affected.isdisjoint(uop.src):
            affected.add(uop)
    for uop in searched - affected:
        vars(uop)[SEARCHED] = True
    changed = [tensor for tensor in fresh if tensor.uop in affected]
    sink = UOp.sink(*(tensor.uop for tensor in changed))
    for tensor, uop in zip(changed, sink.substitute(applied_map, walk=True).src, strict=True):
        tensor.uop = uop
    return None


def simplify_once(original: Callable[[UOp, bool], UOp], self: UOp, tracked: bool = False) -> UOp:
    """Slicing by a variable simplifies the same few sizes again and again."""
    is_size = self.dtype in (dtypes.weakint, dtypes.bool) and self.device is None
    if is_size and not tracked and DEV.device == "UOPD":
        return remembered(original, self)
    return original(self, tracked)


@functools.lru_cache(maxsize=64)
def remembered(simplify: Callable[[UOp, bool], UOp], size: UOp) -> UOp:
    return simplify(size, False)

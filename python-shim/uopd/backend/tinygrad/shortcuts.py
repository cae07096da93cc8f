"""Spares tinygrad work that it repeats at each call or start of a model, with the same outcome.

That work belongs to no device, so it is spared only while UOPD is the default one.
"""

from __future__ import annotations

import contextlib
import functools
import math
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import DEV, SCACHE, VIZ, all_int
from tinygrad.uop.ops import Ops, UOp

USERS = "users_known_to_uopd"  # an attribute of a searched UOp, and so of all that are beneath it
LARGE_GRAPH = 256  # UOps; a smaller one is not worth looking for on disk

# The buffers, the variables' values, the tensors' names, and a description of each tensor.
JitInputs = tuple[list[UOp], dict[str, int], list[int | str], list[object]]


def search_only_new(
    original: Callable[[dict[UOp, UOp], str], None], applied_map: dict[UOp, UOp], name: str
) -> None:
    """Each realize searches every live tensor for what it has computed, and a model's weights can
    be large graphs. Here a graph is searched once, and after that its UOps know their users."""
    from tinygrad.tensor import all_tensors

    if DEV.device != "UOPD" or VIZ:
        return original(applied_map, name)
    tensors = [tensor for each in list(all_tensors) if (tensor := each()) is not None]
    affected, searched = with_known_users(applied_map), set[UOp]()
    pending = [(tensor.uop, False) for tensor in tensors if USERS not in vars(tensor.uop)]
    while pending:
        uop, after_sources = pending.pop()
        if not after_sources and uop not in searched and USERS not in vars(uop):
            searched.add(uop)
            pending += [(uop, True), *((source, False) for source in uop.src)]
        elif after_sources and not affected.isdisjoint(uop.src):
            affected.add(uop)
        elif after_sources and uop not in affected:
            vars(uop)[USERS] = weakref.WeakSet()
            for source in uop.src:
                vars(source)[USERS].add(uop)
    changed = [tensor for tensor in tensors if tensor.uop in affected]
    sink = UOp.sink(*(tensor.uop for tensor in changed))
    for tensor, uop in zip(changed, sink.substitute(applied_map, walk=True).src, strict=True):
        tensor.uop = uop
    return None


def with_known_users(uops: Iterable[UOp]) -> set[UOp]:
    """Adds those that use any of the UOps, however indirectly, in graphs that were searched."""
    found, pending = set[UOp](), list(uops)
    while pending:
        if (uop := pending.pop()) not in found:
            found.add(uop)
            pending += vars(uop).get(USERS, ())
    return found


def pack_at_once(original: Callable[..., UOp], x: Any, dtype: DType, device: Any = None) -> UOp:
    """tinygrad makes ten calls for each number of a list, and its LLM app pads each prompt to a
    whole context. What tinygrad would wrap, cut short or make its own NaN is left to it."""
    packable = DEV.device == "UOPD" and dtype.fmt and x and not isinstance(x, bytes)
    if packable and set(map(type, x)) <= {int, float}:
        with contextlib.suppress(struct.error, OverflowError):
            x = x if math.isnan(sum(x)) else struct.pack(f"{len(x)}{dtype.fmt}", *x)
    return original(x, dtype, device)


def recall_jit_inputs(
    original: Callable[..., JitInputs], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> JitInputs:
    """At each call a TinyJit rewrites every input twice, to describe how that views its buffer.
    Whole buffers of one shape, dtype and device all have the same description."""
    from tinygrad.tensor import Tensor

    given: list[tuple[int | str, Any]] = [*enumerate(args), *sorted(kwargs.items())]
    tensors = {name: each for name, each in given if type(each) is Tensor}
    rest = tuple(each for name, each in given if name not in tensors)
    buffers = [each.uop.base for each in tensors.values()]
    if (
        DEV.device != "UOPD"
        or not all(is_whole_buffer(each.uop) for each in tensors.values())
        or len(set(buffers)) < len(buffers)
        or any(isinstance(each, tuple | list | dict) for each in rest)
    ):
        return original(args, kwargs)
    descriptions = []
    for tensor in tensors.values():
        uop = tensor.uop
        known = description_of(uop.op, uop.shape, uop.dtype, uop.device)
        known[:] = known or original((tensor,), {})[3]
        descriptions += known
    return buffers, original(rest, {})[1] if rest else {}, list(tensors), descriptions


def is_whole_buffer(uop: UOp) -> bool:
    buffer = uop.src[0] if uop.op is Ops.RESHAPE else uop
    return buffer.op is Ops.BUFFER and all_int(uop.shape) and buffer.realized is not None


@functools.lru_cache(maxsize=512)
def description_of(*kind: object) -> list[object]:
    """Gives a list for the caller to keep it in."""
    return []


def renumber_if_any(original: Callable[[UOp], UOp], uret: UOp) -> UOp:
    """tinygrad searches a `@function`'s whole graph for such outputs once for each of its UOps."""
    from tinygrad.function import invalid_outputs

    return original(uret) if DEV.device != "UOPD" or invalid_outputs(uret) else uret


def kernels_from_disk(original: Callable[[UOp], UOp], sink: UOp) -> UOp:
    """tinygrad remembers how it cut a graph into kernels only until the process ends."""
    if DEV.device != "UOPD" or not SCACHE or len(sink.toposort()) < LARGE_GRAPH:
        return original(sink)
    from uopd.backend.disk import kept
    from uopd.backend.tinygrad.private import all_settings
    from uopd.backend.workers import start_early

    def cut() -> list[tuple[Any, ...]]:
        start_early()  # a new graph is likely to have new kernels
        return listed(original(sink))

    uops: list[UOp] = []
    key = "kernel graph", sink.key, all_settings()
    for op, dtype, sources, *rest in kept(key, cut):
        uops.append(UOp(op, dtype, tuple(uops[at] for at in sources), *rest))
    return uops[-1]


def listed(root: UOp) -> list[tuple[Any, ...]]:
    """Pickled as it is, a graph would recurse as deep as it goes, and take along the contents of
    any buffer that happens to equal one of its placeholders."""
    places = {uop: at for at, uop in enumerate(root.toposort())}
    return [
        (uop.op, uop.dtype, [places[each] for each in uop.src], uop.arg, uop.tag, uop.metadata)
        for uop in places
    ]


def simplify_once(original: Callable[[UOp, bool], UOp], self: UOp, tracked: bool = False) -> UOp:
    """Slicing by a variable simplifies the same few sizes and shapes again and again."""
    parts = self.src if self.op is Ops.SINK else (self,)
    if not tracked and DEV.device == "UOPD" and all(map(is_size, parts)):
        return remembered(original, self)
    return original(self, tracked)


def is_size(uop: UOp) -> bool:
    return uop.dtype in (dtypes.weakint, dtypes.bool) and uop.device is None


@functools.lru_cache(maxsize=512)  # a transformer's block has about 300
def remembered(simplify: Callable[[UOp, bool], UOp], size: UOp) -> UOp:
    return simplify(size, False)

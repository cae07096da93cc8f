"""Keeps a frozen model in step with the Tensors that it was frozen from.

A model runs on buffers, but a program changes Tensors. Before each use of the model:

    an assignment that tinygrad has put off    is run
    a Tensor that `replace` has moved          has its new values copied in, and is moved back
    a change that the model cannot follow      is an error
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence

from tinygrad import tensor as tensor_module
from tinygrad.device import Buffer
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import UOp, buffers

from uopd.backend.tinygrad import patches
from uopd.backend.tinygrad.tensors import (
    Layout,
    awaits_assignment,
    buffers_under,
    described,
    home_of,
    layout_of,
    live_tensors,
    without_assignments,
)
from uopd.library import UopdError

_read_by_steps: weakref.WeakSet[Source] = weakref.WeakSet()


def _place_of(uop: UOp) -> tuple[UOp | None, Layout | UOp]:
    return home_of(uop), layout_of(uop) or without_assignments(uop)


class Source:
    """A Tensor that a model took something from. `kept` is where the model keeps its values: the
    Tensor's own memory, a copy of it, or None if they are built into the model's programs."""

    def __init__(self, tensor: Tensor, kept: UOp | None, is_read: bool = False) -> None:
        self.tensor, self.original, self.kept = tensor, tensor.uop, kept
        if id(tensor) not in patches.change_counts:
            patches.change_counts[id(tensor)] = 0
            weakref.finalize(tensor, patches.change_counts.pop, id(tensor)).atexit = False
        self.changes = patches.change_counts[id(tensor)]
        if is_read:
            _read_by_steps.add(self)

    @property
    def is_copied(self) -> bool:
        return self.kept is not None and self.kept is not self.original

    @property
    def is_stale(self) -> bool:
        if patches.change_counts[id(self.tensor)] == self.changes:
            return False
        return self.kept is not self.original or _place_of(self.tensor.uop) != _place_of(self.kept)

    def obstacle(self, readers: Sequence[Source]) -> str | None:
        """Why its new values cannot be copied in. `readers` are those that read its buffer."""
        new = self.tensor.uop
        if self.kept is None:
            return "has no memory of its own on the device, which clone().realize() would give it"
        if new.dtype != self.kept.dtype:
            return f"is now {described(new)}"
        if self.is_copied:
            return None
        if new.device not in (None, self.kept.device):
            return f"is now on {new.device}"
        if layout_of(self.kept) is None:
            return "was a view that cannot be assigned to"
        if any(
            other.original is not self.original or other.tensor.uop is not new for other in readers
        ):
            return "shared its memory with another Tensor that a frozen step reads"
        return None


def _readers_by_home() -> dict[UOp, list[Source]]:
    readers: dict[UOp, list[Source]] = {}
    for source in list(_read_by_steps):
        for home in buffers_under([source.original]):
            readers.setdefault(home, []).append(source)
    return readers


def _vacate(homes: set[UOp]) -> None:
    """Gives every Tensor that still depends on these buffers a copy of them in their place."""
    used = homes & buffers_under(tensor.uop for tensor in live_tensors())
    copies = {home: Tensor(home).clone().realize().uop for home in used}
    if copies:
        tensor_module._apply_map_to_tensors(copies, name="vacate")


def _copy_in(stale: Sequence[Source]) -> None:
    moved = [source for source in stale if not source.is_copied]
    _vacate(buffers_under(source.original for source in moved))
    new_values = {source.kept: source.tensor for source in stale if source.kept is not None}
    Tensor.realize(*(Tensor(kept).assign(new.to(kept.device)) for kept, new in new_values.items()))
    for source in moved:
        source.tensor.uop = source.original
    for source in stale:
        source.changes = patches.change_counts[id(source.tensor)]


class Follower:
    """Call it before each use of a model. That costs nothing until some Tensor changes."""

    def __init__(
        self, borrowed: Iterable[Buffer], read: Iterable[Source], named: Mapping[str, Source]
    ) -> None:
        self.borrowed = set(borrowed)
        self.sources = [*read, *named.values()]
        self.names = {id(source.tensor): name for name, source in named.items()}
        homes = ((tensor, home_of(tensor.uop)) for tensor in live_tensors())
        self.tensors = [
            t for t, home in homes if home is not None and buffers.get(home) in self.borrowed
        ]
        self.tensors += [each.tensor for each in self.sources if each.kept is each.original]
        self.seen: object = None

    def __call__(self) -> None:
        if patches.last_change is self.seen:
            return
        if stale := [source for source in self.sources if source.is_stale]:
            self._check(stale)
            _copy_in(stale)
        if pending := {id(t): t for t in self.tensors if awaits_assignment(t.uop)}:
            Tensor.realize(*pending.values())
        self.seen = patches.last_change

    def _check(self, stale: Sequence[Source]) -> None:
        readers = _readers_by_home()
        for source in stale:
            others = (r for home in buffers_under([source.original]) for r in readers.get(home, ()))
            if obstacle := source.obstacle([r for r in others if r.tensor is not source.tensor]):
                name = self.names.get(id(source.tensor))
                label = f'"{name}"' if name else "a Tensor"
                raise UopdError(
                    f"{label} ({described(source.original)}) was changed after freezing, and the "
                    f"model cannot follow, since it {obstacle}; freeze again"
                )

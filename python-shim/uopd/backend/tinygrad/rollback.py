"""Undoes what a rehearsal of a step did to its state.

A write is the step's unless it gives a new buffer its first values, or was pending before the
rehearsal began. Before the step's first write to a buffer, the values are copied: at once if they
are there, and otherwise by the very schedule that computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tinygrad.device import Buffer
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops, UOp, buffers

from uopd.backend.tinygrad.tensors import home_of, live_tensors

Schedule = tuple[UOp, dict[str, int]]


def _graph_of(tensors: Iterable[Tensor]) -> list[UOp]:
    return list(UOp.sink(*(tensor.uop for tensor in tensors)).toposort(enter_calls=False))


def _assignments(graph: Iterable[UOp]) -> list[UOp]:
    writes = (uop for uop in graph if uop.op is Ops.AFTER and not uop.is_bound_var)
    return [write for write in writes if not isinstance(write.device, tuple)]


def _arguments_written(graph: Iterable[UOp]) -> Iterator[UOp]:
    """The arguments to which the bodies of `@function`s store."""
    for call in graph:
        if call.op is not Ops.FUNCTION:
            continue
        body = call.src[0].toposort(enter_calls=False)
        stored = [uop.src[0] for uop in body if uop.op is Ops.STORE]
        for target in (*stored, *_arguments_written(body)):
            while target.src and target.op not in (Ops.PARAM, Ops.BUFFER):
                target = target.src[0]
            if target.op is Ops.PARAM and 0 <= target.arg.slot < len(call.src) - 1:
                yield call.src[1 + target.arg.slot]
            elif target.op is Ops.BUFFER:
                yield target


def homes_written(tensors: Iterable[Tensor]) -> set[UOp]:
    """The buffers that realizing the Tensors would write to, besides those that it would make."""
    graph = _graph_of(tensors)
    homes = map(home_of, (*_assignments(graph), *_arguments_written(graph)))
    return {home for home in homes if home is not None}


def _memory_of(home: UOp | None) -> Buffer | None:
    buffer = None if home is None else buffers.get(home)
    return buffer if isinstance(buffer, Buffer) and buffer.is_allocated() else None


class Rollback:
    """It is made before the rehearsal, and is given each of the rehearsal's schedules to make."""

    def __init__(self) -> None:
        tensors = live_tensors()
        self.pending = set(_assignments(_graph_of(tensors)))
        self.earlier_homes = {home_of(tensor.uop) for tensor in tensors}
        self.backups: dict[UOp, memoryview | UOp] = {}  # by home: its bytes, or a buffer of them

    def schedule(self, schedule: Callable[..., Schedule], tensors: Sequence[Tensor]) -> Schedule:
        for argument in set(_arguments_written(_graph_of(tensors))):
            if (home := home_of(argument)) is not None and home not in self.backups:
                Tensor(argument.base).realize()  # no schedule could put a copy ahead of that write
                self._back_up(home)
        copies = self._copies(_assignments(_graph_of(tensors)))
        # Scheduling rewrites every Tensor's graph, so these follow their UOps through it.
        written = [(Tensor(write), copy) for write, copy in copies.items()]
        pending = [Tensor(write) for write in self.pending]
        scheduled = schedule(*tensors, *{id(copy): copy for copy in copies.values()}.values())
        self.pending = set(_assignments(tensor.uop for tensor in pending))
        for tensor, copy in written:
            if (home := home_of(tensor.uop)) is not None:
                self.backups.setdefault(home, copy.uop.base)
        return scheduled

    def _back_up(self, home: UOp) -> None:
        if (buffer := _memory_of(home)) is not None:
            self.backups[home] = buffer.as_memoryview()

    def _copies(self, writes: Sequence[UOp]) -> dict[UOp, Tensor]:
        """For each of the step's writes to what is not yet computed, a copy of that."""
        copies: dict[UOp, Tensor] = {}
        for write in writes:
            before, home = write.src[0].base, home_of(write)
            while before.op is Ops.BITCAST and home is not None:
                before = before.src[0].base
            if write in self.pending or home in self.backups:
                continue
            if before is home:
                self._back_up(home)
            elif before in copies:
                copies[write] = copies[before]
            elif home is None:
                copies[write] = Tensor(write.src[0]).clone()
            else:
                is_part = not before.has_buffer_identity(after_ok=True)
                copies[write] = Tensor(home.after(before) if is_part else before).clone()
        return copies

    def restore(self, state: Iterable[UOp | None]) -> None:
        """What else the rehearsal wrote, it wrote only once, as when it filled in a table."""
        for home in self.backups.keys() & state:
            buffer, backup = _memory_of(home), self.backups[home]
            if isinstance(backup, UOp) and (copy := _memory_of(backup)) is not None:
                backup = copy.as_memoryview()
            if buffer is not None and isinstance(backup, memoryview):
                buffer.allocator._copyin(buffer._buf, backup)

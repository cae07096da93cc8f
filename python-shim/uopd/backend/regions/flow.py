"""Which of a run's calls write and read each buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tinygrad.engine.realize import get_call_outs_ins
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.regions.body import body_of, storage


def accesses(call: UOp) -> tuple[Iterable[int], Iterable[int]]:
    """The slots that it may write, and those that it may read."""
    if call.src[0].op in (Ops.PROGRAM, Ops.COPY):
        slots: tuple[Iterable[int], Iterable[int]] = get_call_outs_ins(call)
        return slots
    if (body := body_of(call.src[0])) is None:
        return (range(len(call.src) - 1),) * 2
    return [body.target.src[0].arg.slot], {read.src[0].arg.slot for read in body.reads}


class Flow:
    """Calls are known by their numbers."""

    def __init__(self, calls: Sequence[UOp], kept: set[UOp]) -> None:
        self.calls, self.kept = calls, kept
        self.users: dict[UOp, list[int]] = defaultdict(list)
        for number, call in enumerate(calls):
            for argument in call.src[1:]:
                self.users[storage(argument)].append(number)

    def touches(self, number: int, buffer: UOp, writing: bool) -> bool:
        arguments = self.calls[number].src[1:]
        slots = accesses(self.calls[number])[not writing]
        return any(storage(arguments[slot]) is storage(buffer) for slot in slots)

    def writer(self, buffer: UOp) -> int | None:
        """The call that fills it in plain order, if it has only readers after that, all of which
        take it whole, and it does not outlive the run."""
        if buffer.op is not Ops.BUFFER or buffer in self.kept:
            return None
        first, *rest = self.users[buffer]
        body = body_of(self.calls[first].src[0])
        if not (body and body.strides is not None and self.result(first) is buffer):
            return None
        alone = all(self.calls[n].src[1:].count(buffer) == 1 for n in (first, *rest))
        return first if alone and not any(self.touches(n, buffer, True) for n in rest) else None

    def readers(self, buffer: UOp) -> list[int]:
        """Of one that has a `writer`."""
        return self.users[buffer][1:]

    def result(self, number: int) -> UOp | None:
        body = body_of(self.calls[number].src[0])
        return self.calls[number].src[1 + body.target.src[0].arg.slot] if body else None

    def changes(self, buffer: UOp, after: int, until: int) -> bool:
        """Whether a call after the one, up to the other, may write it."""
        between = (n for n in self.users[storage(buffer)] if after < n <= until)
        return any(self.touches(number, buffer, True) for number in between)

    def replaced(self, replacements: Mapping[int, Sequence[UOp]]) -> Flow:
        calls = [new for n, call in enumerate(self.calls) for new in replacements.get(n, [call])]
        return self if calls == self.calls else Flow(calls, self.kept)

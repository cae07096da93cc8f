"""Which of a run's calls write and read each buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tinygrad.engine.realize import get_call_outs_ins
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.regions.body import Body, body_of, storage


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

    def writes(self, number: int, buffer: UOp) -> bool:
        call = self.calls[number]
        return any(storage(call.src[1 + slot]) is storage(buffer) for slot in accesses(call)[0])

    def body(self, number: int) -> Body | None:
        return body_of(self.calls[number].src[0])

    def result(self, number: int) -> UOp:
        """Of a call that has a body."""
        (slot,) = accesses(self.calls[number])[0]
        return self.calls[number].src[1 + slot]

    def readers(self, number: int) -> list[int]:
        """Of its result, if that is private: the call fills it in plain order, only readers follow,
        all take it whole, and it does not outlive the run. Otherwise none."""
        if not (body := self.body(number)) or body.strides is None:
            return []
        buffer = self.result(number)
        first, *rest = self.users[storage(buffer)]
        if buffer.op is not Ops.BUFFER or buffer in self.kept or first != number:
            return []
        whole = all(self.calls[n].src[1:].count(buffer) == 1 for n in (first, *rest))
        return rest if whole and not any(self.writes(n, buffer) for n in rest) else []

    def maker(self, buffer: UOp) -> int | None:
        """The call whose private result it is."""
        first = self.users[storage(buffer)][0]
        return first if self.readers(first) and self.result(first) is buffer else None

    def changes(self, buffer: UOp, after: int, until: int) -> bool:
        """Whether a call after the one, up to the other, may write it."""
        between = (n for n in self.users[storage(buffer)] if after < n <= until)
        return any(self.writes(number, buffer) for number in between)

    def replaced(self, replacements: Mapping[int, Sequence[UOp]]) -> Flow:
        calls = [new for n, call in enumerate(self.calls) for new in replacements.get(n, [call])]
        return self if calls == self.calls else Flow(calls, self.kept)

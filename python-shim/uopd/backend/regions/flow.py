"""Tracks which of a run's calls write and read each buffer."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tinygrad.engine.realize import get_call_outs_ins
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.comparisons import compared_slots
from uopd.backend.analysis.kernel import read_ahead
from uopd.backend.regions.body import Body, body_of, storage, storages
from uopd.backend.regions.parts import device_of

Device = str | tuple[str, ...]  # the devices of a sharded call count as one


def accesses(call: UOp, body: Body | None) -> tuple[Iterable[int], Iterable[int]]:
    """Returns the slots that a call may write, and those that it may read."""
    if call.src[0].op in (Ops.PROGRAM, Ops.COPY):
        slots: tuple[Iterable[int], Iterable[int]] = get_call_outs_ins(call)
        return slots
    if body is None:
        every_slot = range(len(call.src) - 1)
        return every_slot, every_slot
    return [body.target.src[0].arg.slot], body.slots_read


class Flow:
    """A flow is a run's calls, which it knows by their numbers. Only those on the `device` are
    rewritten. `kept` buffers outlive the run, and a replay puts other buffers in place of those
    that are `inputs`."""

    def __init__(
        self, calls: Sequence[UOp], kept: set[UOp], inputs: set[UOp], device: Device
    ) -> None:
        self.calls, self.kept, self.inputs, self.device = calls, kept, inputs, device
        self.users: dict[UOp, list[int]] = defaultdict(list)
        self.viewed: set[UOp] = set()  # those that some call takes in part, or twice
        for number, call in enumerate(calls):
            for argument in call.src[1:]:
                for buffer in storages(argument):
                    if argument is not buffer or self.users[buffer][-1:] == [number]:
                        self.viewed.add(buffer)
                    self.users[buffer].append(number)

    def writes(self, number: int, buffer: UOp) -> bool:
        call = self.calls[number]
        written = (call.src[1 + slot] for slot in accesses(call, self.body(number))[0])
        return any(storage(buffer) in storages(each) for each in written)

    def reads(self, number: int, buffer: UOp) -> bool:
        call = self.calls[number]
        read = (call.src[1 + slot] for slot in accesses(call, self.body(number))[1])
        return any(buffer in storages(each) for each in read)

    def body(self, number: int) -> Body | None:
        return self.bodies[number]

    @functools.cached_property
    def bodies(self) -> list[Body | None]:
        read_ahead((call.src[0] for call in self.calls), split_axes=[False])
        return list(map(self.body_in, self.calls))

    def body_in(self, call: UOp) -> Body | None:
        """Returns a call's body, or None for a call that stays as it is: one that is on another
        device, takes a stack of buffers as one, or is no plain kernel."""
        is_plain = self.is_own(call) and all(len(storages(each)) == 1 for each in call.src[1:])
        return body_of(call.src[0]) if is_plain else None

    def is_own(self, call: UOp) -> bool:
        return device_of(call) == self.device

    @functools.cached_property
    def compared(self) -> set[UOp]:
        return self.reaching_comparisons(with_maxima=False)

    def reaching_comparisons(self, with_maxima: bool) -> set[UOp]:
        """Finds the buffers whose values some call compares, as they are or after elementwise work
        and copies. If `with_maxima` is set, a maximum over them counts as a comparison too."""
        found: set[UOp] = set()
        for number, call in reversed(list(enumerate(self.calls))):
            kernel = call.src[0]
            arguments = [storages(each) for each in call.src[1:]]
            wanted = frozenset(
                slot for slot, each in enumerate(arguments) if not found.isdisjoint(each)
            )
            slots: Iterable[int] = ()
            if kernel.op is Ops.SINK:
                body = self.body(number)
                slots = compared_slots(body.sink if body else kernel, wanted, with_maxima)
            elif kernel.op is Ops.COPY and wanted:
                slots = range(len(arguments))
            found.update(buffer for slot in slots for buffer in arguments[slot])
        return found

    def result(self, number: int) -> UOp:
        """Returns the argument that a call stores to. The call must have a body."""
        (slot,) = accesses(self.calls[number], self.body(number))[0]
        return self.calls[number].src[1 + slot]

    def readers(self, number: int) -> list[int]:
        """Returns the calls that read a call's result if that is private, and otherwise none.

        A result is private if it is internal, the call fills it in plain order, and only readers
        follow."""
        body = self.body(number)
        if body is None or body.strides is None or not self.is_internal(self.result(number)):
            return []
        buffer = self.result(number)
        first, *rest = self.users[buffer]
        return [] if first != number or any(self.writes(user, buffer) for user in rest) else rest

    def is_internal(self, buffer: UOp) -> bool:
        """Says whether a buffer does not outlive the run, and all calls take it whole and once."""
        return buffer.op is Ops.BUFFER and buffer not in self.kept and buffer not in self.viewed

    def maker(self, buffer: UOp) -> int | None:
        """Returns the call whose private result a buffer is, if there is one."""
        first = self.users[storage(buffer)][0]
        return first if self.readers(first) and self.result(first) is buffer else None

    def changes(self, buffer: UOp, after: int, until: int) -> bool:
        """Says whether a call later than `after`, up to and including `until`, may write a
        buffer."""
        users = (
            (user, each) for each in self.aliases(storage(buffer)) for user in self.users[each]
        )
        return any(self.writes(user, each) for user, each in users if after < user <= until)

    def aliases(self, buffer: UOp) -> list[UOp]:
        """Returns a buffer, and the buffers that a replay could make the same memory. A caller may
        pass the function's own state as an input, and tinygrad copies that only if it is
        overwritten unread."""
        return [buffer, *self.twins.get(buffer, ())]

    @functools.cached_property
    def twins(self) -> dict[UOp, list[UOp]]:
        found: dict[UOp, list[UOp]] = defaultdict(list)
        for given, own in itertools.product(self.inputs, self.kept - self.inputs):
            is_alike = given.dtype is own.dtype and given.max_numel() == own.max_numel()
            if is_alike and self.users.get(own) and self.reads(self.users[own][0], own):
                found[given].append(own)
                found[own].append(given)
        return found

    def replaced(self, replacements: Mapping[int, Sequence[UOp]]) -> Flow:
        calls = [
            new
            for number, call in enumerate(self.calls)
            for new in replacements.get(number, [call])
        ]
        return self.of(calls)

    def of(self, calls: Sequence[UOp]) -> Flow:
        return self if calls == self.calls else Flow(calls, self.kept, self.inputs, self.device)

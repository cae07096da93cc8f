"""Shortens a capture's chain of dependent kernels by computing small results where they are used.

A wait across the chip costs as much as a small kernel does. So when all that a kernel would wait
for last is cheap to compute again, it computes that itself: a norm inside each product that it
scales, a softmax inside the sum that it weights, a few steps of a stencil at once. A kernel whose
result is then never read is dropped, and that result never reaches memory.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.chip import VECTOR_BYTES
from uopd.backend.regions.body import Body, body_of, recomputed, storage
from uopd.backend.regions.flow import accesses
from uopd.backend.regions.pieces import calls_of, piece_of

MANY_USES = 4


def inline(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool
) -> Body | None:
    values = recomputed(consumer, slot, producer, slots, only_use)
    return None if values is None else Body.of(consumer.sink.substitute(values, walk=True))


@dataclass(eq=False)
class Step:
    """A call in the capture. With no `body` it is left alone."""

    call: UOp
    arguments: tuple[UOp, ...]
    body: Body | None
    number: int
    level: int = 0
    sources: dict[UOp, Step] = field(default_factory=dict)  # the last to write each that it reads

    @property
    def read(self) -> list[UOp]:
        if self.body is None:
            return [self.arguments[slot] for slot in accesses(self.call)[1]]
        return list(dict.fromkeys(self.arguments[read.src[0].arg.slot] for read in self.body.reads))

    @property
    def written(self) -> list[UOp]:
        slots = [self.body.target.src[0].arg.slot] if self.body else accesses(self.call)[0]
        return [self.arguments[slot] for slot in slots]


class Fusion:
    """Takes a capture's calls in order."""

    def __init__(self, linear: UOp, kept: set[UOp], chip: int) -> None:
        self.kept, self.chip = kept, chip
        self.writers: dict[UOp, Step] = {}
        self.uses = Counter(storage(argument) for call in linear.src for argument in call.src[1:])
        self.inlined: dict[tuple[object, ...], Body | None] = {}  # layers and steps repeat
        self.narrowed: dict[UOp, Body] = {}
        self.absorbed: set[Step] = set()

    def add(self, number: int, call: UOp) -> Step:
        kernel = self.place(self.narrow(Step(call, call.src[1:], body_of(call.src[0]), number)))
        while kernel.body and kernel.body.is_latent(self.chip) and (sooner := self.advance(kernel)):
            kernel = sooner
        self.writers |= dict.fromkeys(map(storage, kernel.written), kernel)
        return kernel

    def narrow(self, kernel: Step) -> Step:
        """Gives it just the part that it reads of a buffer that many read. The steps of a
        recurrence, which differ only in where they read their input, then have one body."""
        if (body := kernel.body) is None or not body.is_latent(self.chip):
            return kernel
        arguments = list(kernel.arguments)
        moved: dict[UOp, UOp] = {}
        for buffer in dict.fromkeys(read.src[0] for read in body.reads):
            whole = arguments[buffer.arg.slot]
            reads = [read for read in body.reads if read.src[0] is buffer]
            if (
                storage(whole) in self.writers
                or self.uses[whole] < MANY_USES
                or buffer is body.target.src[0]
                or any(read.src[1].get_idx() is not read.src[1] for read in reads)
            ):
                continue
            start, end = min(r.src[1].vmin for r in reads), max(r.src[1].vmax for r in reads) + 1
            if (
                start >= 0
                and 2 * (end - start) <= buffer.max_numel() >= end
                and start * buffer.dtype.itemsize % VECTOR_BYTES == 0
            ):
                arguments[buffer.arg.slot] = whole[start:end]
                part = buffer.replace(src=(UOp.const(end - start),))
                moved |= {read: part.index(read.src[1] - start) for read in reads}
        # Not in one walk, since a read's index may hold another read.
        narrowed = Body.of(body.sink.substitute(moved)) if moved else None
        if narrowed is None:
            return kernel
        return Step(
            kernel.call,
            tuple(arguments),
            self.narrowed.setdefault(narrowed.sink, narrowed),
            kernel.number,
        )

    def place(self, kernel: Step) -> Step:
        kernel.sources = {
            a: self.writers[storage(a)] for a in kernel.read if storage(a) in self.writers
        }
        kernel.level = max((source.level + 1 for source in kernel.sources.values()), default=0)
        return kernel

    def advance(self, kernel: Step) -> Step | None:
        """The kernel, a level sooner: with all that it waits for last computed within it."""
        last = {
            a: source for a, source in kernel.sources.items() if source.level == kernel.level - 1
        }
        fused: Step | None = kernel if last else None
        for argument, source in last.items():
            fused = fused and self.absorb(fused, argument, source)
        if (
            fused is None
            or fused.body is None
            or not (fused.body.is_wieldy() and fused.body.is_latent(self.chip))
        ):
            return None
        self.absorbed.update(last.values())
        return self.place(fused)

    def absorb(self, kernel: Step, argument: UOp, source: Step) -> Step | None:
        overwritten = set(map(storage, kernel.written))
        for each in map(storage, (argument, *source.read)):
            since = (
                each is not storage(argument)
                and each in self.writers
                and self.writers[each].number >= source.number
            )
            if since or each in overwritten:
                return None
        if (
            not (kernel.body and source.body and source.body.is_latent(self.chip))
            or source.written != [argument]
            or kernel.arguments.count(argument) != 1
        ):
            return None
        arguments = (*kernel.arguments, *(a for a in source.read if a not in kernel.arguments))
        slots = tuple(arguments.index(a) if a in arguments else -1 for a in source.arguments)
        only_use = self.uses[argument] == 2 and argument not in self.kept
        key = (kernel.body, arguments.index(argument), source.body, slots, only_use)
        if key not in self.inlined:
            self.inlined[key] = inline(*key)
        body = self.inlined[key]
        return Step(kernel.call, arguments, body, kernel.number) if body else None

    def call_of(self, kernel: Step) -> UOp:
        """A fused kernel takes only the buffers that it still uses."""
        if kernel.body is None or kernel.body is body_of(kernel.call.src[0]):
            return kernel.call
        given = dict(enumerate(kernel.arguments))
        return calls_of([piece_of(kernel.body.sink)], kernel.call, given)[0]


def fuse(linear: UOp, kept: set[UOp], chip: int) -> UOp:
    """`kept` are the buffers that outlive a run, and `chip` is how many threads run at once."""
    fusion = Fusion(linear, kept, chip)
    kernels = [fusion.add(number, call) for number, call in enumerate(linear.src)]
    # A buffer that is read before its writer carries a value from one run to the next.
    needed = kept | {
        storage(a) for kernel in kernels for a in kernel.read if a not in kernel.sources
    }
    calls = []
    for kernel in reversed(kernels):
        if kernel not in fusion.absorbed or storage(kernel.written[0]) in needed:
            needed.update(map(storage, kernel.read))
            calls.append(fusion.call_of(kernel))
    return linear.replace(src=tuple(reversed(calls)))

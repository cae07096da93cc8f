"""Shortens a capture's chain of dependent kernels by computing small results where they are used.

A wait across the chip costs as much as a small kernel does. So when all that a kernel would wait
for last is cheap to compute again, it computes that itself: a norm inside each product that it
scales, a softmax inside the sum that it weights, a few steps of a stencil at once. A kernel whose
result is then never read is dropped, and that result never reaches memory.

A sum of floats comes out differently in each kernel that computes it. So one that is compared is
only ever moved into its one reader, and never copied.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import is_fixed
from uopd.backend.analysis.chip import VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Sharing
from uopd.backend.regions.body import Body, body_of, recomputed, storage, storages
from uopd.backend.regions.flow import Flow, accesses
from uopd.backend.regions.parts import Callee, Scratch, callee_of, calls_of
from uopd.backend.regions.splitting import cut
from uopd.backend.schedules.gemv import takes
from uopd.backend.settings import applied

MANY_USES = 4


def inline(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool, chip: Chip
) -> Body | None:
    values = recomputed(consumer, slot, producer, slots, only_use, chip)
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
            return self.buffers_in(accesses(self.call, None)[1])
        return list(dict.fromkeys(self.arguments[read.src[0].arg.slot] for read in self.body.reads))

    @property
    def written(self) -> list[UOp]:
        if self.body is None:
            return self.buffers_in(accesses(self.call, None)[0])
        return [self.arguments[self.body.target.src[0].arg.slot]]

    def buffers_in(self, slots: Iterable[int]) -> list[UOp]:
        return [buffer for slot in slots for buffer in storages(self.arguments[slot])]


class Fusion:
    """Takes a capture's calls in order."""

    def __init__(self, flow: Flow, compared: set[UOp], chip: Chip) -> None:
        self.flow, self.compared, self.chip = flow, compared, chip
        self.writers: dict[UOp, Step] = {}
        self.uses = Counter({buffer: len(users) for buffer, users in flow.users.items()})
        self.inlined: dict[tuple[object, ...], Body | None] = {}  # layers and steps repeat
        self.narrowed: dict[UOp, Body] = {}
        self.absorbed: set[Step] = set()
        self.inherited: set[UOp] = set()  # buffers that have more readers than they had
        self.numbers = itertools.count()

    def add(self, call: UOp) -> list[Step]:
        step = Step(call, call.src[1:], self.flow.body_in(call), next(self.numbers))
        kernel = self.place(self.narrow(step))
        while kernel.body and kernel.body.is_latent(self.chip) and (found := self.advance(kernel)):
            sooner, sources = found
            bare = kernel.body.value in kernel.body.reductions or kernel.body is not step.body
            if not self.gemv(sooner) and self.gemv(kernel) and not bare:
                return [each for part in apart(call, self.chip) for each in self.add(part)]
            if not self.gemv(sooner) and any(map(self.gemv, (kernel, *sources))):
                break
            applied["fusion"] += 1
            self.absorbed.update(sources)
            kernel = self.place(sooner)
        self.writers |= dict.fromkeys(map(storage, kernel.written), kernel)
        return [kernel]

    def gemv(self, kernel: Step) -> bool:
        return takes(kernel.body, self.chip) is not None

    def is_private(self, buffer: UOp) -> bool:
        is_scratch = storage(buffer) not in self.flow.users
        return is_scratch or self.flow.maker(buffer) is not None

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

    def advance(self, kernel: Step) -> tuple[Step, list[Step]] | None:
        """The kernel with all that it waits for last computed within it, and those."""
        last = {
            a: source for a, source in kernel.sources.items() if source.level == kernel.level - 1
        }
        fused: Step | None = kernel if last else None
        for argument, source in last.items():
            fused = fused and self.absorb(fused, argument, source)
        if (
            fused is None
            or fused.body is None
            or not (fused.body.is_wieldy(self.chip) and fused.body.is_latent(self.chip))
        ):
            return None
        return fused, list(last.values())

    def absorb(self, kernel: Step, argument: UOp, source: Step) -> Step | None:
        read = {each for buffer in source.read for each in self.flow.aliases(storage(buffer))}
        if not {storage(argument), *read}.isdisjoint(map(storage, kernel.written)):
            return None
        writers = (
            self.writers[each] for each in read - {storage(argument)} if each in self.writers
        )
        if any(writer.number >= source.number for writer in writers):
            return None  # what it read has changed since
        if (
            not (kernel.body and source.body and source.body.is_latent(self.chip))
            or source.written != [argument]
            or kernel.arguments.count(argument) != 1
        ):
            return None
        if not (all(map(is_fixed, source.body.axes)) or self.is_private(argument)):
            return None  # past a symbolic length, its buffer keeps what it held before
        arguments = (*kernel.arguments, *(a for a in source.read if a not in kernel.arguments))
        slots = tuple(arguments.index(a) if a in arguments else -1 for a in source.arguments)
        only_use = self.uses[argument] == 2 and argument not in self.flow.kept
        slot = arguments.index(argument)
        is_compared = source.body.depends_on_order and storage(argument) in self.compared
        if is_compared or source.body.compares_own_sum:
            reads = sum(read.src[0].arg.slot == slot for read in kernel.body.reads)
            if not only_use or reads > 1 or argument in self.inherited:
                return None
        self.inherited.update(source.read if not only_use else ())
        key = (kernel.body, slot, source.body, slots, only_use, self.chip)
        if key not in self.inlined:
            self.inlined[key] = inline(*key)
        body = self.inlined[key]
        return Step(kernel.call, arguments, body, kernel.number) if body else None

    def call_of(self, kernel: Step, share: float) -> UOp:
        """A fused kernel takes only the buffers that it still uses."""
        if kernel.body is None or (kernel.body is body_of(kernel.call.src[0]) and share == 1):
            return kernel.call
        sink, used = callee_of(kernel.body.sink)
        callee = sink if share == 1 else sink.replace(arg=Sharing(share=share)), used
        return calls_of([callee], kernel.call, dict(enumerate(kernel.arguments)))[0]


def apart(call: UOp, chip: Chip) -> list[UOp]:
    """A stream's product, and then the rest, in which other work can be fused."""
    return calls_of(callees_apart(call.src[0], chip), call, dict(enumerate(call.src[1:])))


@functools.lru_cache(maxsize=64)
def callees_apart(ast: UOp, chip: Chip) -> list[Callee]:
    body = body_of(ast)
    gemv = takes(body, chip)
    assert body and gemv
    kernels = cut(body, gemv.projections[0].reduction, Scratch(body.target.src[0]))
    return [callee_of(each.sink) for each in kernels]


def shares_of(kernels: list[Step], chip: Chip) -> dict[Step, float]:
    """A stream takes all the workgroups that it is given, and takes long to start. So those that
    can run at once each get some, and do not follow one another."""
    levels: dict[int, dict[Step, int]] = defaultdict(dict)
    for kernel in kernels:
        if kernel.body and (gemv := takes(kernel.body, chip)) and not gemv.tokens:
            levels[kernel.level][kernel] = gemv.weights
    return {k: n / sum(level.values()) for level in levels.values() for k, n in level.items()}


def fuse(flow: Flow, compared: set[UOp], chip: Chip) -> list[UOp]:
    """`compared` are the buffers whose last bits matter."""
    fusion = Fusion(flow, compared, chip)
    kernels = [kernel for call in flow.calls for kernel in fusion.add(call)]
    # A buffer that is read before its writer carries a value from one run to the next.
    needed = flow.kept | {
        storage(a) for kernel in kernels for a in kernel.read if a not in kernel.sources
    }
    live = []
    for kernel in reversed(kernels):
        if kernel not in fusion.absorbed or storage(kernel.written[0]) in needed:
            needed.update(map(storage, kernel.read))
            live.append(kernel)
    shares = shares_of(live, chip)
    return [fusion.call_of(kernel, shares.get(kernel, 1)) for kernel in reversed(live)]

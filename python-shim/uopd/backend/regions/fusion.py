"""Shortens a capture's chain of dependent kernels by computing small results where they are used.

A wait across the chip costs as much as a small kernel does. So when all that a kernel would wait
for last is cheap to compute again, it computes that itself: a norm inside each matmul that it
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

MANY_USES = 4  # calls that take a buffer, from which on each is given only its own part


def inline(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool, chip: Chip
) -> Body | None:
    values = recomputed(consumer, slot, producer, slots, only_use, chip)
    return None if values is None else Body.of(consumer.sink.substitute(values, walk=True))


@dataclass(eq=False)
class Step:
    """A step is a call in the capture. One with no `body` is left alone."""

    call: UOp
    arguments: tuple[UOp, ...]
    body: Body | None
    number: int
    level: int = 0  # how many steps the longest chain before it has
    sources: dict[UOp, Step] = field(default_factory=dict)  # the last writer of each buffer read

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
    """The fusion takes a capture's calls in order, and inlines into each what it would wait for
    last."""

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
        """Returns the steps that replace the next call. No fusion may cost a GEMV its schedule."""
        step = Step(call, call.src[1:], self.flow.body_in(call), next(self.numbers))
        kernel = self.place(self.narrow(step))
        while kernel.body and kernel.body.is_latent(self.chip):
            found = self.advance(kernel)
            if found is None:
                break
            fused, sources = found
            if not self.is_gemv(fused):
                has_epilogue = kernel.body.value not in kernel.body.reductions
                if self.is_gemv(kernel) and has_epilogue and kernel.body is step.body:
                    return [each for part in apart(call, self.chip) for each in self.add(part)]
                if any(map(self.is_gemv, (kernel, *sources))):
                    break
            applied["fusion"] += 1
            self.absorbed.update(sources)
            kernel = self.place(fused)
        self.writers |= dict.fromkeys(map(storage, kernel.written), kernel)
        return [kernel]

    def is_gemv(self, kernel: Step) -> bool:
        return takes(kernel.body, self.chip) is not None

    def is_private(self, buffer: UOp) -> bool:
        is_scratch = storage(buffer) not in self.flow.users
        return is_scratch or self.flow.maker(buffer) is not None

    def narrow(self, kernel: Step) -> Step:
        """Passes a kernel just the part that it reads of a buffer that many read. The steps of a
        recurrence, which differ only in where they read their input, then have one body."""
        body = kernel.body
        if body is None or not body.is_latent(self.chip):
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
            start = min(read.src[1].vmin for read in reads)
            end = max(read.src[1].vmax for read in reads) + 1
            is_inside = start >= 0 and end <= buffer.max_numel()
            is_small = 2 * (end - start) <= buffer.max_numel()
            if is_inside and is_small and start * buffer.dtype.itemsize % VECTOR_BYTES == 0:
                arguments[buffer.arg.slot] = whole[start:end]
                part = buffer.replace(src=(UOp.const(end - start),))
                moved |= {read: part.index(read.src[1] - start) for read in reads}
        # Not in one walk, since a read's index may hold another read.
        narrowed = Body.of(body.sink.substitute(moved)) if moved else None
        if narrowed is None:
            return kernel
        shared = self.narrowed.setdefault(narrowed.sink, narrowed)
        return Step(kernel.call, tuple(arguments), shared, kernel.number)

    def place(self, kernel: Step) -> Step:
        """Sets a step's sources and its level, and returns it."""
        kernel.sources = {
            argument: self.writers[storage(argument)]
            for argument in kernel.read
            if storage(argument) in self.writers
        }
        kernel.level = max((source.level + 1 for source in kernel.sources.values()), default=0)
        return kernel

    def advance(self, kernel: Step) -> tuple[Step, list[Step]] | None:
        """Returns the kernel with all that it waits for last computed within it, and the steps that
        it took in. Returns None if any of them cannot be fused."""
        last = {
            argument: source
            for argument, source in kernel.sources.items()
            if source.level == kernel.level - 1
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
        """Returns the kernel with `source` computed in place of its reads of `argument`, or None.
        What the source read must be unchanged since, and the kernel must not write it. A sum that
        is compared moves only into its one read."""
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
        arguments = (
            *kernel.arguments,
            *(each for each in source.read if each not in kernel.arguments),
        )
        slots = tuple(
            arguments.index(each) if each in arguments else -1 for each in source.arguments
        )
        only_use = self.uses[argument] == 2 and argument not in self.flow.kept
        slot = arguments.index(argument)
        is_compared = source.body.depends_on_order and storage(argument) in self.compared
        if is_compared or source.body.compares_own_sum:
            reads = sum(read.src[0].arg.slot == slot for read in kernel.body.reads)
            if not only_use or reads > 1 or argument in self.inherited:
                return None
        if not only_use:
            self.inherited.update(source.read)
        key = (kernel.body, slot, source.body, slots, only_use, self.chip)
        if key not in self.inlined:
            self.inlined[key] = inline(*key)
        body = self.inlined[key]
        return Step(kernel.call, arguments, body, kernel.number) if body else None

    def call_of(self, kernel: Step, share: float) -> UOp:
        """Returns a step's call, which takes a `share` of the workgroups. A fused kernel is passed
        only the buffers that it still uses."""
        if kernel.body is None or (kernel.body is body_of(kernel.call.src[0]) and share == 1):
            return kernel.call
        sink, used = callee_of(kernel.body.sink)
        if share != 1:
            sink = sink.replace(arg=Sharing(share=share))
        return calls_of([(sink, used)], kernel.call, dict(enumerate(kernel.arguments)))[0]


def apart(call: UOp, chip: Chip) -> list[UOp]:
    """Splits a call into a GEMV and its epilogue, into which other work can then be fused."""
    return calls_of(callees_apart(call.src[0], chip), call, dict(enumerate(call.src[1:])))


@functools.lru_cache(maxsize=64)
def callees_apart(ast: UOp, chip: Chip) -> list[Callee]:
    body = body_of(ast)
    gemv = takes(body, chip)
    assert body and gemv
    kernels = cut(body, [gemv.projections[0].reduction], Scratch(body.target.src[0]))
    return [callee_of(each.sink) for each in kernels]


def shares_of(kernels: list[Step], chip: Chip) -> dict[Step, float]:
    """Returns each GEMV's share of the workgroups. A GEMV takes all the workgroups that it is
    given, and takes long to start. So those that can run at once divide them by their weights, and
    do not follow one another."""
    levels: dict[int, dict[Step, int]] = defaultdict(dict)
    for kernel in kernels:
        gemv = takes(kernel.body, chip)
        if gemv and not gemv.tokens:
            levels[kernel.level][kernel] = gemv.weights
    return {
        kernel: weights / sum(level.values())
        for level in levels.values()
        for kernel, weights in level.items()
    }


def fuse(flow: Flow, compared: set[UOp], chip: Chip) -> list[UOp]:
    """Returns a capture's calls after fusion. `compared` are the buffers whose last bits matter."""
    fusion = Fusion(flow, compared, chip)
    kernels = [kernel for call in flow.calls for kernel in fusion.add(call)]
    # A buffer that is read before its writer carries a value from one run to the next.
    needed = flow.kept | {
        storage(each) for kernel in kernels for each in kernel.read if each not in kernel.sources
    }
    live = []
    for kernel in reversed(kernels):
        if kernel not in fusion.absorbed or storage(kernel.written[0]) in needed:
            needed.update(map(storage, kernel.read))
            live.append(kernel)
    shares = shares_of(live, chip)
    return [fusion.call_of(kernel, shares.get(kernel, 1)) for kernel in reversed(live)]

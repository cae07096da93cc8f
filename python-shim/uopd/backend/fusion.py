"""Shortens a capture's chain of dependent kernels by computing small results where they are used.

A wait across the chip costs as much as a small kernel does. So when all that a kernel would wait
for last is cheap to compute again, it computes that itself: a norm inside each product that it
scales, a softmax inside the sum that it weights, a few steps of a stencil at once. A kernel whose
result is then never read is dropped, and that result never reaches memory.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from tinygrad.codegen.simplify import pm_flatten_range, pm_load_collapse, pm_simplify_ranges
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.rangeify import pm_mops
from tinygrad.uop.ops import KernelInfo, Ops, UOp, graph_rewrite
from tinygrad.uop.symbolic import sym

from uopd.backend.indices import symbolic_divisions
from uopd.backend.schedule_rows import (
    MOST_REUSE,
    SMALL_WORK,
    VECTOR_BYTES,
    WAVE,
    footprint,
    nests_safely,
    size,
    slope,
)

SPARE_BYTES = 8 << 20  # reading this much again from cache takes less than a wait
STATISTIC_BYTES = 32 << 10  # what a workgroup keeps in its nearest cache
MOST_UOPS = {False: 160, True: 500}  # in a fused kernel, by whether it has a reduction
MANY_USES = 4
FEWEST_CALLS = 16  # with fewer, the waits saved are lost in a step's Python
LONGEST_DEPENDENT = 32 * WAVE  # reductions that need one another share only a wave
NOT_A_VALUE = {Ops.STORE, Ops.END, Ops.AFTER, Ops.STAGE, Ops.SPECIAL, Ops.CUSTOM, Ops.CALL}


def is_buffer(uop: UOp) -> bool:
    return uop.op is Ops.PARAM and uop.arg.addrspace is not AddrSpace.ALU


class Body:
    """A kernel that is one store, apart from which buffers it is called with."""

    def __init__(self, sink: UOp, store: UOp) -> None:
        self.sink, self.target, self.value = sink, store.src[0], store.src[1]
        self.nodes = self.value.toposort()
        self.axes = list(self.target.ranges)
        self.results = prod(map(size, self.axes))
        self.reads = [u for u in self.nodes if u.op is Ops.INDEX]
        self.reduces = [u for u in self.nodes if u.op is Ops.REDUCE]
        self.length = max((prod(map(size, each.src[1:])) for each in self.reduces), default=1)

    @staticmethod
    def of(sink: UOp) -> Body | None:
        sink = graph_rewrite(sink, sym + pm_flatten_range + symbolic_divisions)
        sink = graph_rewrite(sink, pm_flatten_range + pm_simplify_ranges, ctx={})
        last = sink.src[0] if len(sink.src) == 1 else sink
        store = last.src[0] if last.op is Ops.END else last
        if store.op is not Ops.STORE or store.src[0].op is not Ops.INDEX:
            return None
        for u in store.backward_slice:
            if u.op in NOT_A_VALUE:
                return None
            if u.op is Ops.INDEX and not (len(u.src) == 2 and is_buffer(u.src[0])):
                return None
        return Body(sink, store)

    @cached_property
    def strides(self) -> dict[UOp, int] | None:
        """Of each axis, if the kernel fills its buffer in plain order."""
        index, target = self.target.src[1], self.target.src[0]
        strides, count = {}, 1
        for axis in sorted(self.axes, key=lambda axis: slope(index, axis)):
            strides[axis], count = count, count * size(axis)
        terms = {(axis * stride).simplify() for axis, stride in strides.items()} or {
            index.const_like(0)
        }
        plain = terms == set(index.split_uop(Ops.ADD)) and count == target.max_numel()
        return (
            strides
            if plain and target not in self.nodes and self.value.ranges.keys() <= strides.keys()
            else None
        )

    @cached_property
    def bytes_a_result(self) -> int:
        """What it reads for each result, leaving out what all of several results share."""
        return sum(
            prod(size(axis) for axis in read.ranges if axis not in self.axes) * read.dtype.itemsize
            for read in self.reads
            if not self.axes or any(axis in read.ranges for axis in self.axes)
        )

    def is_latent(self, chip: int) -> bool:
        """Whether it waits for memory, and does not reuse its reads as a matrix product does."""
        work = self.results * self.length
        if not self.reduces:
            return bool(work <= chip)
        stream = max(self.reads, key=footprint, default=self.target)
        reuse = prod(size(axis) for axis in self.axes if axis not in stream.ranges)
        return work <= SMALL_WORK * chip or reuse <= MOST_REUSE

    def is_wieldy(self) -> bool:
        dependent = any(u.op is Ops.REDUCE for each in self.reduces for u in each.backward_slice)
        return (
            len(self.nodes) <= MOST_UOPS[bool(self.reduces)]
            and not (dependent and self.length > LONGEST_DEPENDENT)
            and all(map(nests_safely, self.reduces))
        )

    def value_at(self, index: UOp, buffers: dict[UOp, UOp], first_axis: int) -> UOp:
        """What it stores at `index`, with new buffers and with reduction axes numbered anew."""
        assert self.strides is not None
        moved = buffers | {
            axis: index // stride % size(axis) for axis, stride in self.strides.items()
        }
        summed = [u for u in self.nodes if u.op is Ops.RANGE and u not in self.strides]
        moved |= {
            axis: axis.replace(arg=(first_axis + i, axis.arg[-1])) for i, axis in enumerate(summed)
        }
        result: UOp = self.value.substitute(moved, walk=True)
        return result


def inline(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool
) -> Body | None:
    """`consumer`, computing its buffer `slot` as `producer` does, whose buffers are its `slots`."""
    reads = [read for read in consumer.reads if read.src[0].arg.slot == slot]
    inputs = {read.src[0] for read in producer.reads}
    if producer.strides is None or any(
        read.dtype is not producer.value.dtype or read.src[1].get_idx() is not read.src[1]
        for read in reads
    ):
        return None
    if producer.reduces:
        if any(axis not in consumer.axes for read in reads for axis in read.ranges):
            return None
        own = {read.src[0].arg.slot for read in consumer.reads}
        statistic = (
            producer.length <= consumer.length
            and producer.bytes_a_result <= STATISTIC_BYTES
            and {slots[buffer.arg.slot] for buffer in inputs} <= own
        )
        again = consumer.results * len(reads) - producer.results * only_use
        if not statistic and again * producer.bytes_a_result > SPARE_BYTES:
            return None
    elif (
        consumer.results * consumer.length * len(reads) * producer.bytes_a_result > 2 * SPARE_BYTES
    ):
        return None
    known = {u.arg.slot: u for u in consumer.sink.backward_slice if is_buffer(u)}
    buffers = {
        u: known.get(new := slots[u.arg.slot], u.replace(arg=replace(u.arg, slot=new)))
        for u in inputs
    }
    if any(new.dtype is not old.dtype or new.src != old.src for old, new in buffers.items()):
        return None
    first = (
        max((u.arg[0] for u in consumer.sink.backward_slice if u.op is Ops.RANGE), default=0) + 1
    )
    values = {
        read: producer.value_at(read.src[1], buffers, first + i * len(producer.nodes))
        for i, read in enumerate(reads)
    }
    if any(inner in values for read in reads for inner in read.backward_slice):
        return None
    return Body.of(consumer.sink.substitute(values, walk=True))


@dataclass(eq=False)
class Kernel:
    """A call in the capture. With no `body` it is left alone, and may write all it is given."""

    call: UOp
    arguments: tuple[UOp, ...]
    body: Body | None
    number: int
    level: int = 0
    sources: dict[UOp, Kernel] = field(default_factory=dict)  # the last to write each that it reads

    @property
    def read(self) -> list[UOp]:
        if self.body is None:
            return list(self.arguments)
        return list(dict.fromkeys(self.arguments[read.src[0].arg.slot] for read in self.body.reads))

    @property
    def written(self) -> list[UOp]:
        return (
            [self.arguments[self.body.target.src[0].arg.slot]]
            if self.body
            else list(self.arguments)
        )


def storage(argument: UOp) -> UOp:
    while argument.op not in (Ops.BUFFER, Ops.PARAM) and argument.src:
        argument = argument.src[0]
    return argument


class Fusion:
    """Takes a capture's calls in order."""

    def __init__(self, linear: UOp, kept: set[UOp], chip: int) -> None:
        self.kept, self.chip = kept, chip
        self.writers: dict[UOp, Kernel] = {}
        self.uses = Counter(storage(argument) for call in linear.src for argument in call.src[1:])
        self.bodies: dict[UOp, Body | None] = {}
        self.inlined: dict[tuple[object, ...], Body | None] = {}  # layers and steps repeat
        self.narrowed: dict[UOp, Body] = {}
        self.absorbed: set[Kernel] = set()

    def body_of(self, ast: UOp) -> Body | None:
        if ast not in self.bodies:
            plain = ast.op is Ops.SINK and ast.arg == KernelInfo() and ast.tag is None
            self.bodies[ast] = None
            if plain:
                flat = graph_rewrite(graph_rewrite(ast, pm_mops, bottom_up=True), pm_load_collapse)
                self.bodies[ast] = Body.of(flat)
        return self.bodies[ast]

    def add(self, number: int, call: UOp) -> Kernel:
        kernel = self.place(
            self.narrow(Kernel(call, call.src[1:], self.body_of(call.src[0]), number))
        )
        while kernel.body and kernel.body.is_latent(self.chip) and (sooner := self.advance(kernel)):
            kernel = sooner
        self.writers |= dict.fromkeys(map(storage, kernel.written), kernel)
        return kernel

    def narrow(self, kernel: Kernel) -> Kernel:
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
        return Kernel(
            kernel.call,
            tuple(arguments),
            self.narrowed.setdefault(narrowed.sink, narrowed),
            kernel.number,
        )

    def place(self, kernel: Kernel) -> Kernel:
        kernel.sources = {
            a: self.writers[storage(a)] for a in kernel.read if storage(a) in self.writers
        }
        kernel.level = max((source.level + 1 for source in kernel.sources.values()), default=0)
        return kernel

    def advance(self, kernel: Kernel) -> Kernel | None:
        """The kernel, a level sooner: with all that it waits for last computed within it."""
        last = {
            a: source for a, source in kernel.sources.items() if source.level == kernel.level - 1
        }
        fused: Kernel | None = kernel if last else None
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

    def absorb(self, kernel: Kernel, argument: UOp, source: Kernel) -> Kernel | None:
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
        return Kernel(kernel.call, arguments, body, kernel.number) if body else None

    def call_of(self, kernel: Kernel) -> UOp:
        """A fused kernel takes only the buffers that it still uses."""
        if kernel.body is None or kernel.body is self.bodies[kernel.call.src[0]]:
            return kernel.call
        used = [u for u in kernel.body.sink.toposort() if is_buffer(u)]
        used.sort(key=lambda u: u.arg.slot)
        sink = kernel.body.sink.substitute(
            {u: u.replace(arg=replace(u.arg, slot=i)) for i, u in enumerate(used)}, walk=True
        )
        return kernel.call.replace(src=(sink, *(kernel.arguments[u.arg.slot] for u in used)))


def fuse(linear: UOp, kept: set[UOp], chip: int) -> UOp:
    """`kept` are the buffers that outlive a run, and `chip` is how many threads run at once."""
    if len(linear.src) < FEWEST_CALLS:
        return linear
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

"""Treats a kernel as an expression, so that one kernel can be computed inside another.

The producer is the kernel that stores a buffer, and the consumer is one that reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import points, size, spacing
from uopd.backend.analysis.chip import WAVE, Chip
from uopd.backend.analysis.comparisons import compares_own_sum, depends_on_order
from uopd.backend.analysis.kernel import (
    Kernel,
    UnsupportedError,
    is_buffer,
    is_plain,
    nests_safely,
    plain_sink,
    simplified,
)
from uopd.backend.analysis.numbers import fenced
from uopd.backend.schedules.gemv import takes
from uopd.backend.schedules.reduce import MOST_REUSE, SMALL_WORK

SPARE_BYTES = 8 << 20  # reading this much again from cache takes less than a wait
STATISTIC_BYTES = 32 << 10  # what a workgroup keeps in its nearest cache
INPUT_BYTES = 72 << 10  # what it reads in a third of a wait
DEQUANTISING_UOPS = 300  # more that a fused kernel may have, for each projection of a GEMV
MOST_UOPS = 500  # in a fused kernel that has a reduction
MOST_ELEMENTWISE_UOPS = 160  # in one that has none
LONGEST_DEPENDENT = 32 * WAVE  # reductions that need one another share only a wave


def storages(argument: UOp) -> list[UOp]:
    """Returns the buffer that an argument is a view of, or those that it stacks as its shards."""
    if argument.op in (Ops.BUFFER, Ops.PARAM) or not argument.src:
        return [argument]
    sources = argument.src if argument.op is Ops.MSTACK else argument.src[:1]
    return [buffer for source in sources for buffer in storages(source)]


def storage(argument: UOp) -> UOp:
    return storages(argument)[0]


class Body(Kernel):
    """A body is a kernel of one store, apart from the buffers that it is called with."""

    @staticmethod
    def of(sink: UOp) -> Body | None:
        return Body.of_simplified(simplified(sink))

    @staticmethod
    def of_simplified(sink: UOp) -> Body | None:
        try:
            body = Body(sink)
        except UnsupportedError:
            return None
        return body if len(body.stores) == 1 else None

    @cached_property
    def strides(self) -> dict[UOp, int] | None:
        """Returns the stride of each axis if the kernel fills its buffer in plain order, and does
        not read it. Returns None otherwise."""
        in_place = any(read.src[0] is self.target.src[0] for read in self.reads)
        return None if in_place else plain_strides(self.target, self.axes)

    @cached_property
    def slots_read(self) -> set[int]:
        return {read.src[0].arg.slot for read in self.reads}

    @cached_property
    def bytes_per_result(self) -> int:
        """Counts the bytes that the kernel reads for each result, leaving out reads that all
        results share. The several reads that dequantise a weight count once."""
        sizes: dict[UOp, int] = {}
        for read in self.reads:
            if self.axes and not any(axis in read.ranges for axis in self.axes):
                continue
            own = self.terms(read) * read.dtype.itemsize
            if self.reductions and read.dtype.itemsize == 1:
                buffer = read.src[0]
                own = min(own, buffer.max_numel() // self.results + 1)
                sizes[buffer] = max(sizes.get(buffer, 0), own)
            else:
                sizes[read] = own
        return sum(sizes.values())

    @cached_property
    def bytes_read(self) -> int:
        buffers = {read.src[0] for read in self.reads}
        return sum(each.max_numel() * each.dtype.itemsize for each in buffers)

    def is_latent(self, chip: Chip) -> bool:
        """Says whether the kernel spends its time waiting for memory: it is small, or it does not
        reuse its reads as a matmul does."""
        work = self.results * self.length
        if not self.reductions:
            return bool(work <= chip.threads)
        reuse = points(axis for axis in self.axes if axis not in self.largest_read.ranges)
        return work <= SMALL_WORK * chip.threads or reuse <= MOST_REUSE

    @cached_property
    def depends_on_order(self) -> bool:
        """Says whether another schedule could give the kernel's results other bits."""
        return any(map(depends_on_order, self.reductions))

    @cached_property
    def compares_own_sum(self) -> bool:
        return compares_own_sum(self.value)

    def is_wieldy(self, chip: Chip) -> bool:
        """Says whether a fused kernel is still simple enough for a schedule to run well."""
        is_nested = any(
            uop.op is Ops.REDUCE for each in self.reductions for uop in each.backward_slice
        )
        most_uops = MOST_UOPS if self.reductions else MOST_ELEMENTWISE_UOPS
        if gemv := takes(self, chip):
            most_uops += DEQUANTISING_UOPS * len(gemv.projections)
            is_nested = False  # a block works the statistics out first
        uops = sum(uop.op is not Ops.NEG for uop in self.value.backward_slice)  # fences are free
        return (
            uops < most_uops
            and not (is_nested and self.length > LONGEST_DEPENDENT)
            and all(map(nests_safely, self.reductions))
        )

    def value_at(self, index: UOp, buffers: dict[UOp, UOp], first_axis: int) -> UOp:
        """Returns what the kernel stores at `index`, reading new `buffers`, and with its reduction
        axes numbered from `first_axis`."""
        assert self.strides is not None
        moved = buffers | {
            axis: index // stride % size(axis) for axis, stride in self.strides.items()
        }
        summed = [uop for uop in self.nodes if uop.op is Ops.RANGE and uop not in self.strides]
        moved |= {
            axis: axis.replace(arg=(first_axis + at, axis.arg[-1]))
            for at, axis in enumerate(summed)
        }
        result: UOp = self.value.substitute(moved, walk=True)
        return result


@lru_cache(maxsize=4096)
def body_of(ast: UOp) -> Body | None:
    """Returns the body of a kernel as tinygrad made it, or None for any other kernel."""
    return Body.of_simplified(plain_sink(ast, False)) if is_plain(ast) else None


def plain_strides(access: UOp, axes: Sequence[UOp]) -> dict[UOp, int] | None:
    """Returns the stride of each axis if the axes take an access through its whole buffer once, and
    otherwise None."""
    buffer, index = access.src
    strides = {}
    count = 1
    for axis in sorted(axes, key=lambda axis: spacing(access, axis)):
        strides[axis] = count
        count *= size(axis)
    terms = {(axis * stride).simplify() for axis, stride in strides.items()}
    plain = (terms or {index.const_like(0)}) == set(index.split_uop(Ops.ADD))
    return strides if plain and count == buffer.max_numel() else None


def is_gemv_input(consumer: Body, reads: list[UOp], chip: Chip) -> bool:
    """Says whether the reads are of a GEMV's one input vector, which a block computes once in its
    prologue, and not for each result."""
    gemv = takes(consumer, chip)
    rows = {axis for read in reads for axis in read.ranges if axis in consumer.axes}
    return gemv is not None and not rows and points(gemv.tokens) == 1


def chooses_weights(consumer: Body, reads: list[UOp], chip: Chip) -> bool:
    """Says whether the reads choose a GEMV's expert. Every thread would have to compute that,
    before it could load any weight."""
    gemv = takes(consumer, chip)
    numbers = (
        (number for each in gemv.projections for number in each.choices.values()) if gemv else ()
    )
    return not {*reads}.isdisjoint(UOp.sink(*numbers).backward_slice)


def recomputed(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool, chip: Chip
) -> dict[UOp, UOp] | None:
    """Returns what `inlined` does, or None if that costs too much. `only_use` says that no other
    kernel reads the producer's result."""
    reads = [read for read in consumer.reads if read.src[0].arg.slot == slot]
    inputs = {read.src[0] for read in producer.reads}
    if chooses_weights(consumer, reads, chip):
        return None
    is_prologue = is_gemv_input(consumer, reads, chip) and producer.bytes_read <= INPUT_BYTES
    if is_prologue and not any(each.ranges for each in producer.reductions):
        return inlined(consumer, slot, producer, slots)
    if producer.reductions:
        if any(axis not in consumer.axes for read in reads for axis in read.ranges):
            return None
        own = {read.src[0].arg.slot for read in consumer.reads}
        is_statistic = (
            producer.length <= consumer.length
            and producer.bytes_per_result <= STATISTIC_BYTES
            and {slots[buffer.arg.slot] for buffer in inputs} <= own
        )
        again = consumer.results * len(reads)
        if only_use:
            again -= producer.results
        if not is_statistic and again * producer.bytes_per_result > SPARE_BYTES:
            return None
    else:
        uses = consumer.results * consumer.length * len(reads)
        if uses * producer.bytes_per_result > 2 * SPARE_BYTES:
            return None
    return inlined(consumer, slot, producer, slots)


def inlined(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...]
) -> dict[UOp, UOp] | None:
    """Returns, for each of the consumer's reads of `slot`, what the producer stores there; or None
    if that cannot be computed again. The producer's buffers are the consumer's `slots`. Each value
    is fenced, so that it is rounded, and wraps round, as if it had been stored."""
    reads = [read for read in consumer.reads if read.src[0].arg.slot == slot]
    if producer.strides is None or any(
        read.dtype is not producer.value.dtype or read.src[1].get_idx() is not read.src[1]
        for read in reads
    ):
        return None
    known = {uop.arg.slot: uop for uop in consumer.sink.backward_slice if is_buffer(uop)}
    buffers = {}
    for old in {read.src[0] for read in producer.reads}:
        new_slot = slots[old.arg.slot]
        buffers[old] = known.get(new_slot, old.replace(arg=replace(old.arg, slot=new_slot)))
    if any(new.dtype is not old.dtype or new.src != old.src for old, new in buffers.items()):
        return None
    numbers = (uop.arg[0] for uop in consumer.sink.backward_slice if uop.op is Ops.RANGE)
    first = max(numbers, default=0) + 1
    values = {
        read: fenced(producer.value_at(read.src[1], buffers, first + at * len(producer.nodes)))
        for at, read in enumerate(reads)
    }
    nested = any(inner in values for read in reads for inner in read.backward_slice)
    return None if nested else values

"""A captured kernel as an expression, and one such computed inside another."""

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
    indexed,
    is_buffer,
    is_plain,
    nests_safely,
    simplified,
)
from uopd.backend.analysis.numbers import fenced
from uopd.backend.schedules.gemv import takes
from uopd.backend.schedules.reduce import MOST_REUSE, SMALL_WORK

SPARE_BYTES = 8 << 20  # reading this much again from cache takes less than a wait
STATISTIC_BYTES = 32 << 10  # what a workgroup keeps in its nearest cache
INPUT_BYTES = 72 << 10  # what it reads in a third of a wait
DEQUANTISING_UOPS = 300  # more that a fused kernel may have, for each product of streamed weights
MOST_UOPS = {False: 160, True: 500}  # in a fused kernel, by whether it has a reduction
LONGEST_DEPENDENT = 32 * WAVE  # reductions that need one another share only a wave


def storages(argument: UOp) -> list[UOp]:
    """Gives the buffer that an argument is a view of, or those that it stacks as its shards."""
    if argument.op in (Ops.BUFFER, Ops.PARAM) or not argument.src:
        return [argument]
    sources = argument.src if argument.op is Ops.MSTACK else argument.src[:1]
    return [buffer for source in sources for buffer in storages(source)]


def storage(argument: UOp) -> UOp:
    return storages(argument)[0]


class Body(Kernel):
    """A kernel that is one store, apart from which buffers it is called with."""

    @staticmethod
    def of(sink: UOp) -> Body | None:
        try:
            body = Body(simplified(sink))
        except UnsupportedError:
            return None
        return body if len(body.stores) == 1 else None

    @cached_property
    def strides(self) -> dict[UOp, int] | None:
        """Of each axis, if the kernel fills its buffer in plain order."""
        in_place = any(read.src[0] is self.target.src[0] for read in self.reads)
        return None if in_place else plain_strides(self.target, self.axes)

    @cached_property
    def bytes_a_result(self) -> int:
        """What it reads for each result, leaving out what all of several results share. The reads
        that unpack a weight count once."""
        sizes: dict[UOp, int] = {}
        for read in self.reads:
            if not self.axes or any(axis in read.ranges for axis in self.axes):
                key = read.src[0] if self.reductions and read.dtype.itemsize == 1 else read
                own = self.terms(read) * read.dtype.itemsize
                own = own if key is read else min(own, key.max_numel() // self.results + 1)
                sizes[key] = max(sizes.get(key, 0), own)
        return sum(sizes.values())

    @cached_property
    def bytes_read(self) -> int:
        buffers = {read.src[0] for read in self.reads}
        return sum(each.max_numel() * each.dtype.itemsize for each in buffers)

    def is_latent(self, chip: Chip) -> bool:
        """Whether it waits for memory, and does not reuse its reads as a matrix product does."""
        work = self.results * self.length
        if not self.reductions:
            return bool(work <= chip.threads)
        reuse = points(axis for axis in self.axes if axis not in self.largest_read.ranges)
        return work <= SMALL_WORK * chip.threads or reuse <= MOST_REUSE

    @cached_property
    def depends_on_order(self) -> bool:
        """Whether another schedule could give its results other bits."""
        return any(map(depends_on_order, self.reductions))

    @cached_property
    def compares_own_sum(self) -> bool:
        return compares_own_sum(self.value)

    def is_wieldy(self, chip: Chip) -> bool:
        dependent = any(u.op is Ops.REDUCE for each in self.reductions for u in each.backward_slice)
        dequantising = (
            DEQUANTISING_UOPS * len(gemv.projections) if (gemv := takes(self, chip)) else 0
        )
        uops = sum(uop.op is not Ops.NEG for uop in self.value.backward_slice)
        return (
            uops < MOST_UOPS[bool(self.reductions)] + dequantising
            and not (dependent and self.length > LONGEST_DEPENDENT)
            and all(map(nests_safely, self.reductions))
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


@lru_cache(maxsize=1024)
def body_of(ast: UOp) -> Body | None:
    """Of a kernel as tinygrad made it."""
    return Body.of(indexed(ast)) if is_plain(ast) else None


def plain_strides(access: UOp, axes: Sequence[UOp]) -> dict[UOp, int] | None:
    """Of each axis, if they take it through its whole buffer once."""
    buffer, index = access.src
    strides, count = {}, 1
    for axis in sorted(axes, key=lambda axis: spacing(access, axis)):
        strides[axis], count = count, count * size(axis)
    terms = {(axis * stride).simplify() for axis, stride in strides.items()}
    plain = (terms or {index.const_like(0)}) == set(index.split_uop(Ops.ADD))
    return strides if plain and count == buffer.max_numel() else None


def is_gemv_input(consumer: Body, reads: list[UOp], chip: Chip) -> bool:
    """Then a block computes it once, and not for each result."""
    gemv = takes(consumer, chip)
    rows = {axis for read in reads for axis in read.ranges if axis in consumer.axes}
    return gemv is not None and not rows and points(gemv.tokens) == 1


def recomputed(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool, chip: Chip
) -> dict[UOp, UOp] | None:
    """For each of the consumer's reads of `slot`, what the producer stores there; None if that
    costs too much. The producer's buffers are the consumer's `slots`. Each value is fenced, so
    that it is rounded, and wraps round, as if it had been stored."""
    reads = [read for read in consumer.reads if read.src[0].arg.slot == slot]
    inputs = {read.src[0] for read in producer.reads}
    if producer.strides is None or any(
        read.dtype is not producer.value.dtype or read.src[1].get_idx() is not read.src[1]
        for read in reads
    ):
        return None
    if producer.reductions:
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
    elif not (is_gemv_input(consumer, reads, chip) and producer.bytes_read <= INPUT_BYTES):
        uses = consumer.results * consumer.length * len(reads)
        if uses * producer.bytes_a_result > 2 * SPARE_BYTES:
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
        read: fenced(producer.value_at(read.src[1], buffers, first + i * len(producer.nodes)))
        for i, read in enumerate(reads)
    }
    nested = any(inner in values for read in reads for inner in read.backward_slice)
    return None if nested else values

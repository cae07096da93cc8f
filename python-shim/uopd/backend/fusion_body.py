"""A captured kernel as an expression, and one such computed inside another."""

from __future__ import annotations

from dataclasses import replace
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
    WAVE,
    footprint,
    nests_safely,
    size,
    slope,
)

SPARE_BYTES = 8 << 20  # reading this much again from cache takes less than a wait
STATISTIC_BYTES = 32 << 10  # what a workgroup keeps in its nearest cache
MOST_UOPS = {False: 160, True: 500}  # in a fused kernel, by whether it has a reduction
LONGEST_DEPENDENT = 32 * WAVE  # reductions that need one another share only a wave
NOT_A_VALUE = {Ops.STORE, Ops.END, Ops.AFTER, Ops.STAGE, Ops.SPECIAL, Ops.CUSTOM, Ops.CALL}


def storage(argument: UOp) -> UOp:
    while argument.op not in (Ops.BUFFER, Ops.PARAM) and argument.src:
        argument = argument.src[0]
    return argument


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
    def stream(self) -> UOp:
        """Its largest read."""
        return max(self.reads, key=footprint, default=self.target)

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
        reuse = prod(size(axis) for axis in self.axes if axis not in self.stream.ranges)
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


class Bodies(dict[UOp, Body | None]):
    """Of each kernel, as tinygrad captured it."""

    def __missing__(self, ast: UOp) -> Body | None:
        self[ast] = None
        if ast.op is Ops.SINK and ast.arg == KernelInfo() and ast.tag is None:
            flat = graph_rewrite(graph_rewrite(ast, pm_mops, bottom_up=True), pm_load_collapse)
            self[ast] = Body.of(flat)
        return self[ast]


def recomputed(
    consumer: Body, slot: int, producer: Body, slots: tuple[int, ...], only_use: bool
) -> dict[UOp, UOp] | None:
    """For each of the consumer's reads of `slot`, what the producer stores there; None if that
    costs too much. The producer's buffers are the consumer's `slots`."""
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
    nested = any(inner in values for read in reads for inner in read.backward_slice)
    return None if nested else values

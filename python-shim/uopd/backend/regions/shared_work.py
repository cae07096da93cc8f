"""Stores first what many of a kernel's results would each work out, or read from far apart."""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import in_memory_order, is_window, points, reads_of, size
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import is_contraction
from uopd.backend.analysis.numbers import uncast
from uopd.backend.regions.parts import SPARE_BYTES, Scratch, kernel_of


def with_window_work_stored(kernel: Kernel, scratch: Scratch) -> Iterator[list[Kernel]]:
    """An activation that each of a window's taps would repeat is done once, over its buffer."""
    read, value = kernel.largest_read, kernel.largest_read
    for uop in kernel.values if is_window(read) else ():
        sources = uop.toposort(gate=lambda each: each is not read)
        if read in uop.backward_slice and all(
            u.op in {Ops.CONST, *GroupOp.Elementwise} for u in sources
        ):
            value = uop if uop.op is not Ops.CAST and uop.dtype is read.dtype else value
    if value is not read:
        (buffer, index), at = read.src, UOp.range(read.src[0].max_numel(), -1)
        room = scratch.buffer(read.dtype, size(at))
        outside = value.substitute({read: read.const_like(0)})
        stored = index.get_valid().where(read.replace(src=(room, index)), outside)
        storing = room.index(at).store(value.substitute({read: buffer.index(at)}))
        yield [kernel_of(storing), kernel_of(kernel.stores[0].substitute({value: stored}))]


def with_a_factor_stored(kernel: Kernel, scratch: Scratch) -> Iterator[list[Kernel]]:
    """One that many results share, laid out as the other is: in a depthwise weight's gradient."""
    term = uncast(kernel.reductions[0].src[0]) if len(kernel.reductions) == 1 else None
    if term is None or term.op is not Ops.MUL or is_contraction(kernel):
        return
    for shared, other in (term.src, term.src[::-1]):
        beside = reads_of(other) if shared.ranges.keys() < other.ranges.keys() else []
        if (
            beside
            and reads_of(shared)
            and points(shared.ranges) * shared.dtype.itemsize <= SPARE_BYTES
        ):
            place = scratch.array(shared.dtype, in_memory_order(shared.ranges, beside[-1]))
            yield [
                kernel_of(place.store(shared)),
                kernel_of(kernel.stores[0].substitute({shared: place})),
            ]

"""Stores first what many of a kernel's results would each work out, or read from far apart."""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import (
    clamped,
    in_memory_order,
    is_always_inside,
    is_window,
    points,
    reads_of,
    size,
)
from uopd.backend.analysis.gemv import has_reduction
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import is_contraction
from uopd.backend.analysis.numbers import bounds, uncast
from uopd.backend.regions.parts import SPARE_BYTES, Scratch, kernel_of

MANY_READS = 16


def with_window_work_stored(kernel: Kernel, scratch: Scratch) -> Iterator[list[Kernel]]:
    """Yields kernels that compute an activation once over its buffer, where each of a window's taps
    would repeat it. f(x[i]) = f(x)[i] if f is elementwise and depends on nothing but x. Where the
    read is padded, the value is f(0)."""
    read = kernel.largest_read
    if not is_window(read):
        return
    value = read
    for uop in kernel.values:
        if uop.op is Ops.CAST or uop.dtype is not read.dtype or read not in uop.backward_slice:
            continue
        steps = uop.toposort(gate=lambda each: each is not read)
        if all(step.op in {Ops.CONST, *GroupOp.Elementwise} for step in steps):
            value = uop
    if value is read:
        return
    buffer, index = read.src
    at = UOp.range(buffer.max_numel(), -1)
    activations = scratch.buffer(read.dtype, size(at))
    padding = value.substitute({read: read.const_like(0)})
    stored = index.get_valid().where(read.replace(src=(activations, index)), padding)
    storing = activations.index(at).store(value.substitute({read: buffer.index(at)}))
    yield [kernel_of(storing), kernel_of(kernel.stores[0].substitute({value: stored}))]


def with_a_factor_stored(kernel: Kernel, scratch: Scratch) -> Iterator[list[Kernel]]:
    """Yields kernels that first store a factor which many results share, in the layout of the other
    factor. This serves sums of products that are no matmul, such as the gradient of a depthwise
    convolution's weights."""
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


def with_an_index_stored(kernel: Kernel, scratch: Scratch) -> list[Kernel] | None:
    """Returns kernels that first store a part of an address which many reads pick, and which many
    results share, as tinygrad's `scatter` gives an expert. That is moved and not copied, and each
    of its reads must be safe at every point."""
    address = kernel.largest_read.src[1].get_idx()
    reads = set(reads_of(address))
    if len(reads) < MANY_READS or not all(map(is_always_inside, reads)) or has_reduction(address):
        return None
    picks = [uop for uop in address.toposort() if uop.op is Ops.WHERE and dtypes.is_int(uop.dtype)]
    if not picks or not reads <= picks[-1].backward_slice.keys():
        return None
    index, (least, most) = picks[-1], bounds(picks[-1])
    if not (index.ranges.keys() < {*kernel.axes} and 0 <= least <= most <= dtypes.int32.max):
        return None
    place = scratch.array(dtypes.int32, in_memory_order(index.ranges, kernel.target))
    stored = clamped(place, least, most).cast(index.dtype)
    storing = place.store(index.cast(dtypes.int32))
    return [kernel_of(storing), kernel_of(kernel.stores[0].substitute({index: stored}))]

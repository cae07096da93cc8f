"""Spares the passes of attention's gradients some work, by what small kernels can do first."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.attention import Attention, has_score, scaled
from uopd.backend.analysis.axes import in_memory_order, reads_of, size
from uopd.backend.analysis.factors import depends_on, factors_of
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.numbers import FLOAT, fenced, uncast
from uopd.backend.ir.scores import unrounded
from uopd.backend.regions.body import plain_strides
from uopd.backend.regions.parts import Scratch, kernel_of
from uopd.backend.regions.scores import with_plain_indices


def from_results(
    attention: Attention, forward: Attention, scratch: Scratch
) -> tuple[Attention, Kernel] | None:
    """Replaces the pass for a softmax's gradient by a dot product, as FlashAttention's delta does:

        sum over keys of P[key] * dot(dO, V[key]) = dot(dO, sum over keys of P[key] * V[key])

    The last sum is the forward pass's result, provided that P and V are the very weights and values
    of `forward`. Returns a forward pass that also stores that sum, and the kernel that replaces
    `attention`; or None if the two do not match."""
    softmax = forward.softmax
    if (
        not softmax
        or len(forward.stores) < 3
        or attention.columns
        or attention.softmax
        or attention.reduction.arg is not Ops.ADD
    ):
        return None
    maximum, total = (store.src[0] for store in forward.stores[1:3])
    if uncast(forward.stores[2].src[1]) is not softmax.total:
        return None
    strides = plain_strides(maximum, (forward.row, *forward.batch))
    reads = [
        read for read in reads_of(UOp.sink(*attention.factors)) if read.src[0] is maximum.src[0]
    ]
    written = factors_of(uncast(attention.factors[0]))
    outside = [each for each in written if not depends_on(each, attention.keys)]
    factors = [uncast(each) for each in written if each not in outside]
    with_values = next((score for score in attention.scores if score.node in factors), None)
    if not (strides and len(reads) == 1 and with_values and forward.values is not None):
        return None
    own, theirs = (with_values.depth, *attention.keys), (*forward.columns, *forward.keys)
    if [axis.src for axis in own] != [axis.src for axis in theirs]:
        return None
    moves = {axis: reads[0].src[1] // stride % size(axis) for axis, stride in strides.items()}
    moves |= dict(zip(theirs, own, strict=True))

    def moved(uop: UOp) -> UOp:
        return with_plain_indices(uop.substitute(moves, walk=True))

    weights = [uncast(moved(each)) for each in (softmax.power, *forward.factors)]
    same = len(factors) == len(weights) + 1 and {*factors} == {with_values.node, *weights}
    if not same or moved(forward.values) is not with_values.keys:
        return None
    means = scratch.array(FLOAT, (*forward.columns, forward.row, *forward.batch))
    means_store = means.store(
        forward.reduction * softmax.total.reciprocal() * 2.0**softmax.headroom
    )
    dot = (with_values.rows.cast(FLOAT) * moved(means)).reduce(with_values.depth, arg=Ops.ADD)
    store = attention.stores[0].substitute(
        {attention.reduction: fenced(scaled(dot, [moved(total), *outside]))}
    )
    if maximum.src[0] in store.backward_slice:
        return None
    return replace(forward, stores=(*forward.stores, means_store)), kernel_of(store)


def with_keys_prepared(
    attention: Attention, scratch: Scratch, statistics: set[UOp]
) -> tuple[Attention, list[Kernel]]:
    """Stores first what the weights compute from the `statistics` of their keys alone, which every
    row would work out again. Returns the pass that reads it, and the kernels that store it."""
    scored = UOp.sink(*attention.factors).toposort(gate=has_score)
    kernels = []
    places = {}
    for value in dict.fromkeys(source for uop in scored for source in uop.src):
        if has_score(value) or attention.row in value.ranges or not dtypes.is_float(value.dtype):
            continue
        is_per_key = depends_on(value, attention.keys) and value.op in GroupOp.Elementwise
        if is_per_key and {read.src[0] for read in reads_of(value)} & statistics:
            place = scratch.array(FLOAT, in_memory_order(value.ranges, reads_of(value)[0]), 2)
            stored = unrounded(value) if attention.unrounded else value.cast(FLOAT)
            kernels.append(kernel_of(place.store(stored)))
            places[value] = place.cast(value.dtype)
    factors = tuple(each.substitute(places) for each in attention.factors)
    return replace(attention, factors=factors), kernels

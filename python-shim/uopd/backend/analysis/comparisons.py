"""Finds the floats whose last bits matter, because they are compared or become integers.

tinygrad's sort, argmax and the gradient of a maximum look for a value by testing for equality. A
sum that is computed twice, in two orders, would not be found.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.kernel import is_buffer


def depends_on_order(uop: UOp) -> bool:
    """Says whether a UOp is a reduction whose bits change with the order of its terms."""
    return uop.op is Ops.REDUCE and uop.arg[0] is not Ops.MAX and dtypes.is_float(uop.dtype)


def compares(uop: UOp) -> bool:
    """Says whether a UOp compares a float or makes an integer of one. A test for a NaN or an
    infinity does not count, since it does not depend on the last bits."""
    if uop.op is Ops.TRUNC or (uop.op in (Ops.CAST, Ops.BITCAST) and not is_float(uop)):
        return is_float(uop.src[0])
    if uop.op not in GroupOp.Comparison or not any(map(is_float, uop.src)):
        return False
    is_special = any(each.op is Ops.CONST and not math.isfinite(each.arg) for each in uop.src)
    return not is_special and uop.src[0] is not uop.src[1]


def is_float(uop: UOp) -> bool:
    return dtypes.is_float(uop.dtype)


def is_maximum(uop: UOp) -> bool:
    return uop.op is Ops.REDUCE and uop.arg[0] is Ops.MAX and is_float(uop)


def is_clamp(uop: UOp) -> bool:
    """Says whether a UOp chooses one of the two values that it compares, so that its result has no
    jump."""
    if uop.op is not Ops.WHERE or uop.src[0].op is not Ops.CMPLT:
        return False
    return {*uop.src[0].src} == {*uop.src[1:]}


def compares_own_sum(value: UOp) -> bool:
    """Says whether another order of some sum within a value could change more than the value's last
    bits."""
    users = (uop for uop in value.sink().toposort() if not is_clamp(uop))
    tests = {source for uop in users for source in uop.src if compares(source)}
    return any(map(depends_on_order, UOp.sink(*tests).toposort()))


@functools.lru_cache(maxsize=4096)
def compared_slots(sink: UOp, stored: frozenset[int], with_maxima: bool) -> set[int]:
    """Returns the slots of the float buffers that a kernel compares, or passes on to one of the
    `stored` slots, which other kernels compare. A value is followed back as far as the kernel
    whose sum made it. That kernel is computed only once, so what else it reads may be copied."""
    nodes = sink.toposort()
    roots = [uop.src[0] for uop in nodes if with_maxima and is_maximum(uop)]
    roots += [source for uop in nodes if compares(uop) for source in uop.src]
    for store in (uop for uop in nodes if uop.op is Ops.STORE):
        target, value = store.src[:2]
        if slots_in([target]) & stored and not any(map(depends_on_order, value.toposort())):
            roots.append(value)
    return slots_in(roots)


def slots_in(values: Iterable[UOp]) -> set[int]:
    reached = UOp.sink(*values).toposort(gate=lambda uop: not depends_on_order(uop))
    return {uop.arg.slot for uop in reached if is_buffer(uop) and is_float(uop)}

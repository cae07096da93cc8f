"""Stores first a long sum that several kernels take alike, so that `repeats` can drop all but one.

A batch norm's gradient, for example, sums (x - mean) * dy once for its input and once for its
weights, and each time reads two whole images.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import reads_of
from uopd.backend.analysis.kernel import read_kernel
from uopd.backend.analysis.matmul import is_contraction
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.parts import Callee, Scratch, callee_of, calls_of
from uopd.backend.regions.splitting import LEAST_TERMS, cut
from uopd.backend.settings import applied
from uopd.backend.workers import Shared


def stored_first(flow: Flow, large: Collection[int]) -> Flow:
    sum_and_rest.ahead(((flow.calls[number].src[0],) for number in large), "finding common sums")
    alike: dict[tuple[UOp, ...], dict[int, list[UOp]]] = defaultdict(dict)
    for number in large:
        call = flow.calls[number]
        if callees := sum_and_rest(call.src[0]):
            summing, rest = calls_of(callees, call, dict(enumerate(call.src[1:])))
            alike[summing.src[:-1]][number] = [summing, rest]  # its last argument is the scratch
    replacements: dict[int, list[UOp]] = {}
    for group in alike.values():
        if len(group) > 1:
            applied["sums"] += 1
            replacements |= group
    return flow.replaced(replacements)


@Shared
def sum_and_rest(ast: UOp) -> list[Callee]:
    """Cuts a kernel in two, if it has one long reduction of data for each result and is no matmul.
    The first takes its buffers in the order in which it reads them, whatever their slots were."""
    kernel = read_kernel(ast)
    if kernel is None or len(kernel.stores) != 1 or len(kernel.reductions) != 1:
        return []
    (total,) = kernel.reductions
    is_own = total.ranges.keys() == {*kernel.axes} and not kernel.reads_other_results
    if not is_own or kernel.length < LEAST_TERMS or is_contraction(kernel) or not reads_of(total):
        return []
    first, rest = cut(kernel, [total], Scratch(kernel.target.src[0]))
    buffers = *dict.fromkeys(read.src[0] for read in first.reads), first.target.src[0]
    return [callee_of(first.sink, buffers), callee_of(rest.sink)]

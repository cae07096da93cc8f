"""Splits a kernel that no schedule runs well into several that they do.

A rule returns the kernels that replace one. `untangled` is the rule for the splits that always pay,
and costed_splits has the other. In (A @ B) @ C, for example, the inner matmul is stored first, so
that each kernel is a plain matmul.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    conjuncts,
    densest,
    in_memory_order,
    is_fixed,
    points,
    reads_of,
    resized,
    size,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, read_kernel
from uopd.backend.analysis.matmul import (
    is_contraction,
    matmul_of,
    outer_reductions,
)
from uopd.backend.analysis.scatters import scatter_of
from uopd.backend.regions.parts import (
    SPARE_BYTES,
    Callee,
    Scratch,
    Way,
    calls_of,
    kernel_of,
    planned_in,
    unless_refused,
    written,
)
from uopd.backend.settings import applied
from uopd.backend.workers import Shared

LEAST_WORK = 1 << 19  # below this, any schedule is quicker than another wait
LEAST_CONCATENATED_WORK = 1 << 24
LEAST_TERMS = 16  # a shorter sum is cheaper to compute again than to store

Rule = Callable[[Kernel, Scratch, Chip], Way]


class Split(NamedTuple):
    """What a rule makes of a kernel. It has no callees if the kernel is best left whole."""

    names: Sequence[str] = ()  # of the rewrites that it applies
    callees: Sequence[Callee] = ()
    cycles: float = math.inf


def split(
    calls: Mapping[int, UOp], rule: Rule, renderer: Renderer, chip: Chip
) -> dict[int, list[UOp]]:
    """Returns the calls that replace those that a rule splits."""
    replacements = {}
    found = splits_of([call.src[0] for call in calls.values()], rule, renderer, chip)
    for (number, call), (names, callees, _) in zip(calls.items(), found, strict=True):
        if callees:
            applied.update(names)
            replacements[number] = calls_of(callees, call, dict(enumerate(call.src[1:])))
    return replacements


def splits_of(asts: Sequence[UOp], rule: Rule, renderer: Renderer, chip: Chip) -> list[Split]:
    wanted = [(ast, rule, renderer, chip) for ast in asts]
    split_of.ahead(wanted, "planning kernels")
    return [split_of(*each) for each in wanted]


@Shared
def split_of(ast: UOp, rule: Rule, renderer: Renderer, chip: Chip) -> Split:
    def attempt() -> Split:
        kernel = read_kernel(ast)
        if kernel is None or len(kernel.stores) != 1 or kernel.reads_other_results:
            raise UnsupportedError("it is no plain kernel of one store")
        names, parts, cycles = rule(kernel, Scratch(kernel.target.src[0]), chip)
        callees = [written(each, renderer) for each in parts] if names else []
        return Split((*names, *planned_in(parts)), callees, cycles)

    return unless_refused(attempt, "not split") or Split()


def untangled(kernel: Kernel, scratch: Scratch, chip: Chip) -> Way:
    """Makes the splits that are always better, and so are not costed."""
    whole = Way((), [kernel], 0)
    if not (kernel.reductions and chip.pays(kernel.work, LEAST_WORK)):
        return whole
    stretches = by_masks(kernel) if chip.pays(kernel.work, LEAST_CONCATENATED_WORK) else []
    kernels = stretches or by_reductions(kernel, scratch)
    if not kernels:
        return whole
    ways = [untangled(each, scratch, chip) for each in kernels]
    names = [name for way in ways for name in way.names]
    names.append("concatenations" if stretches else "nests")
    return Way(tuple(names), [part for way in ways for part in way.parts], 0)


def by_masks(kernel: Kernel) -> list[Kernel]:
    """Returns a kernel for each stretch of an output whose stretches are different sums, as in a
    concatenation. Within one stretch the masks that choose among the sums are constant."""
    cuts: dict[UOp, set[int]] = {}
    for uop in kernel.values:
        if uop.op is Ops.WHERE and uop.op_in_backward_slice_with_self(Ops.REDUCE):
            for axis, at in thresholds(uop.src[0]):
                if axis in kernel.axes and is_fixed(axis) and 0 < at < size(axis):
                    cuts.setdefault(axis, set()).add(at)
    for axis, inner in cuts.items():
        stretches = list(itertools.pairwise([0, *sorted(inner), size(axis)]))
        if 8 * min(end - start for start, end in stretches) >= size(axis):  # not a mere border
            moves = ({axis: resized(axis, end - start) + start} for start, end in stretches)
            return [
                kernel_of(kernel.stores[0].substitute(move, walk=True).simplify()) for move in moves
            ]
    return []


def thresholds(condition: UOp) -> Iterator[tuple[UOp, int]]:
    """Yields each value that a condition compares with a constant, and a point at which the outcome
    changes."""
    for part in conjuncts(condition):
        if part.op is Ops.CMPNE and part.src[0].dtype is dtypes.bool:
            yield from thresholds(part.src[0])
        elif part.op in (Ops.CMPLT, Ops.CMPNE) and part.src[1].op is Ops.CONST:
            value, constant = part.src
            yield value, constant.arg
            if part.op is Ops.CMPNE:
                yield value, constant.arg + 1


def by_reductions(kernel: Kernel, scratch: Scratch) -> list[Kernel]:
    """Returns a kernel that stores a misplaced reduction and one that reads it, or none if there is
    no such reduction that fits in scratch."""
    largest = max(each.src[0].max_numel() * each.dtype.itemsize for each in kernel.accesses)
    for value in misplaced(kernel):
        fits = points(value.ranges) * value.dtype.itemsize <= max(SPARE_BYTES, 2 * largest)
        if fits and value.dtype not in dtypes.weaks and reads_of(value):
            return cut(kernel, [value], scratch)
    return []


def cut(kernel: Kernel, values: Sequence[UOp], scratch: Scratch) -> list[Kernel]:
    """Returns kernels that each store one of a kernel's values in scratch, and the rest of the
    kernel, which reads them. No value may lie within another."""
    places = {value: scratch.array(value.dtype, layout_of(value, kernel)) for value in values}
    first = [kernel_of(place.store(value)) for value, place in places.items()]
    return [*first, kernel_of(kernel.stores[0].substitute(places))]


def misplaced(kernel: Kernel) -> Iterator[UOp]:
    """Yields the reductions that are better stored first: a scatter with an epilogue, and a long
    reduction that is nested in another, is repeated for many results, or is a matmul beside
    others."""
    outer = outer_reductions(kernel.stores[0])
    long = [each for each in kernel.reductions if points(each.src[1:]) >= LEAST_TERMS]
    yield from (each for each in outer if each is not kernel.value and scatter_of(each))
    if is_contraction(kernel):
        return
    for each in long:
        repeats = points(axis for axis in kernel.axes if axis not in each.ranges)
        if each not in outer:
            yield with_its_epilogue(each, outer)
        elif repeats >= LEAST_TERMS or (len(outer) > 1 and is_matmul(each)):
            yield each


def is_matmul(reduction: UOp) -> bool:
    try:
        operands = matmul_of(reduction, set(reduction.ranges)).operands
    except UnsupportedError:
        return False
    left, right = (set(each.value.ranges) for each in operands)
    return min(points(left - right), points(right - left)) >= LEAST_TERMS


def with_its_epilogue(inner: UOp, outer: list[UOp]) -> UOp:
    """Returns the whole term of the outer reduction that holds `inner`, if that has no more values
    than `inner` does. Otherwise it returns `inner`."""
    for term in (each.src[0] for each in outer):
        term = term.src[0] if term.op is Ops.CAST else term
        if inner in term.backward_slice and term.ranges.keys() == inner.ranges.keys():
            return term
    return inner


def layout_of(value: UOp, kernel: Kernel) -> tuple[UOp, ...]:
    """Returns the order of axes in which to store a value: that of a buffer which is read beside
    it, or else one that starts with the output's innermost axis."""
    beside = [read for read in kernel.reads if read.ranges.keys() == value.ranges.keys()]
    reads = beside or reads_of(value) or [kernel.target]
    widest = max(reads, key=lambda read: points(read.ranges))
    first = None if beside else densest(kernel.target)
    return tuple(sorted(in_memory_order(value.ranges, widest), key=lambda axis: axis is not first))

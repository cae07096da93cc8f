"""Makes one axis of two, where that adds no division: `3 * i + j` becomes `n`, if j is below 3.

tinygrad finds such pairs by simplifying the whole kernel once for each pair of axes. Most pairs can
be ruled out at a glance, since some index has them at strides that do not fit together. It also
merges an axis a second time, which counts a sum's terms twice. Here both must still be looped over.
"""

from __future__ import annotations

import itertools

from tinygrad.codegen.simplify import (
    count_divmod,
    pm_flatten_range,
    pm_simplify_ranges,
    simplify_merge_adjacent,
)
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.symbolic import symbolic

from uopd.backend.analysis.axes import is_fixed, linear_form, size

REPLACING_AXES = PatternMatcher([(UPat(Ops.RANGE, name="axis"), lambda ctx, axis: ctx.get(axis))])
REPLACING_AXES += symbolic + pm_flatten_range


def merged(loops: UOp) -> UOp | None:
    """Merges what axes it can of an END or a REDUCE. A sum may take its terms in any order, but
    output axes merge only with their neighbours."""
    axes = loops.ended_ranges
    if any(axis.op is not Ops.RANGE for axis in axes):
        return None
    scopes = [uop.ranges for uop in loops.backward_slice_with_self if uop.op is Ops.REDUCE]
    pairs = itertools.pairwise(axes) if loops.op is Ops.END else itertools.permutations(axes, 2)
    for outer, inner in pairs:
        if outer not in loops.ended_ranges or inner not in loops.ended_ranges:
            continue
        is_together = all((outer in scope) == (inner in scope) for scope in scopes)
        if outer.arg[-1] is inner.arg[-1] and is_together and not lie_apart(outer, inner, loops):
            length = inner.src[0]
            both = outer.replace(src=(outer.src[0] * length,))
            tried = graph_rewrite(
                loops, REPLACING_AXES, {outer: both // length, inner: both % length}
            )
            loops = tried if count_divmod(tried) <= count_divmod(loops) else loops
    return loops


def lie_apart(outer: UOp, inner: UOp, loops: UOp) -> bool:
    """Says whether some index would need a division to tell two merged axes apart."""
    if not (is_fixed(outer) and is_fixed(inner)):
        return False
    for uop in loops.backward_slice:
        if uop.op is Ops.INDEX and len(uop.src) == 2:
            strides = linear_form(uop.src[1].get_idx())
            others = (part for part in strides if part is not outer and part is not inner)
            misfit = strides[outer] != strides[inner] * size(inner)
            if misfit and not any(outer in part.ranges or inner in part.ranges for part in others):
                return True
    return False


# This is tinygrad's pass, which also shortens axes to their gates, with that one rule replaced.
SIMPLIFYING_AXES = pm_flatten_range + PatternMatcher(
    [
        (UPat((Ops.END, Ops.REDUCE), name="loops"), merged),
        *(rule for rule in pm_simplify_ranges.patterns if rule[1] is not simplify_merge_adjacent),
    ]
)

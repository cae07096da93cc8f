"""Axes merge just as they do under tinygrad's own rule, which tries every pair."""

import random

import pytest
from tinygrad import dtypes
from tinygrad.codegen.simplify import pm_flatten_range, pm_simplify_ranges
from tinygrad.uop.ops import AxisType, Ops, UOp, graph_rewrite
from tinygrad.uop.symbolic import sym

from uopd.backend.analysis.merging import SIMPLIFYING_AXES
from uopd.backend.regions.parts import flat


def random_kernel(choose):
    """Each read leaves out, shuffles, overlaps, divides or gates some of the axes, or none."""
    kinds = [AxisType.WEAK] * 3 + [AxisType.REDUCE] * 3
    axes = [UOp.range(choose.choice((2, 3, 8)), *each) for each in enumerate(kinds)]

    def access(slot, index):
        return UOp.param(slot, dtypes.float, (1 << 20,)).index(index)

    def read(slot):
        own = [axis for axis in axes[::-1] if choose.random() < 0.9]
        index = flat(choose.sample(own, len(own)) if choose.random() < 0.3 else own)
        other = choose.choice(axes)
        ways = index, index, index + other, index // 2, index % 6, index.valid(other < 2)
        return access(slot, choose.choice(ways))

    total = (read(1) * read(2)).reduce(*axes[3:], arg=Ops.ADD)
    return graph_rewrite(access(0, flat(axes[2::-1])).store(total).end(*axes[:3]).sink(), sym)


@pytest.mark.parametrize("seed", range(4))
def test_the_same_axes_merge(seed):
    choose, changed = random.Random(seed), 0
    for sink in (random_kernel(choose) for _ in range(25)):
        ours = graph_rewrite(sink, SIMPLIFYING_AXES, ctx={})
        assert ours is graph_rewrite(sink, pm_flatten_range + pm_simplify_ranges, ctx={})
        changed += ours is not sink
    assert changed > 5

"""Axes merge wherever they can, and no sum changes."""

import math
import random

import numpy as np
import pytest
from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp, graph_rewrite
from tinygrad.uop.symbolic import sym

from uopd.backend.analysis.axes import points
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


def points_of(sink):
    return points(uop for uop in sink.backward_slice if uop.op is Ops.RANGE)


@pytest.mark.parametrize("seed", range(4))
def test_a_glance_rules_out_no_pair_that_would_merge(seed, monkeypatch):
    choose = random.Random(seed)
    sinks = [random_kernel(choose) for _ in range(25)]
    merged = [graph_rewrite(sink, SIMPLIFYING_AXES, ctx={}) for sink in sinks]
    assert len({*merged} - {*sinks}) > 5
    assert [*map(points_of, merged)] == [*map(points_of, sinks)]
    monkeypatch.setattr("uopd.backend.analysis.merging.lie_apart", lambda *_: False)
    assert merged == [graph_rewrite(sink, SIMPLIFYING_AXES, ctx={}) for sink in sinks]


def moved(choose, x, a):
    """Moves a Tensor's elements about, and an array's in the same way."""
    axis, count = choose.randrange(a.ndim), choose.choice((2, 3))
    counts = [count if each == axis else 1 for each in range(a.ndim)]
    ways = [
        lambda: (x.repeat(counts), np.tile(a, counts)),
        lambda: (x.repeat_interleave(count, axis), a.repeat(count, axis)),
        lambda: (x.roll(count, axis), np.roll(a, count, axis)),
        lambda: (x.flip(axis), np.flip(a, axis)),
        lambda: (x.transpose(0, axis), a.swapaxes(0, axis)),
        lambda: (x.reshape(a.shape[::-1]), a.reshape(a.shape[::-1])),
    ]
    return choose.choice(ways)()


@pytest.mark.parametrize("seed", range(2))
def test_sums_of_moved_integers_are_exact(devices, seed):
    choose, device = random.Random(seed), devices["cpu", "interpret"]
    for _ in range(30):
        shape = choose.choices((2, 3, 4), k=choose.choice((2, 3)))
        a = np.array(choose.choices(range(1000), k=math.prod(shape)), np.int32).reshape(shape)
        x = Tensor(a, device=device).realize()
        while a.ndim:
            for _ in range(choose.choice((0, 1, 2))):
                x, a = moved(choose, x, a)
            axis = choose.randrange(a.ndim)
            x, a = x.sum(axis), a.sum(axis)
        assert x.item() == a

"""A small graph that is scheduled from a template gives what tinygrad's own rewrites give."""

import random
import weakref
from unittest import mock

import numpy as np
import pytest
from tinygrad import Tensor, UOp
from tinygrad.helpers import Context, Target

from uopd.backend.tinygrad import templates

SIZE = 12
START, COUNT = UOp.variable("start", 0, 6), UOp.variable("count", 1, 6)


@pytest.fixture(autouse=True)
def filled(devices):
    """Counts the uses of templates."""
    templates.known_of.cache_clear()
    spy = mock.patch.object(
        templates.Template, "fill", autospec=True, side_effect=templates.Template.fill
    )
    with Context(DEV=Target(device="UOPD")), spy as fill:
        yield fill


def stored(values):
    return Tensor(np.asarray(values, np.float32)).realize()


STEPS = [
    lambda a, b, window: a + b,
    lambda a, b, window: a * 2 - b.flip(0),
    lambda a, b, window: (a * b).contiguous() + a,
    lambda a, b, window: a - b.reshape(3, 4).sum(0).contiguous().repeat(3),
    lambda a, b, window: a + b[window].sum(),
    lambda a, b, window: a * b[window].contiguous().max(),
    lambda a, b, window: a[4:].contiguous().cat(b[:4]),
    lambda a, b, window: a.bitcast("int32").bitcast("float32").clone().assign(b + 1),
    lambda a, b, window: a.to("UOPD:1").to("UOPD") + Tensor([3.0]),
]


def computed(form, seed):
    """`form` chooses the operations, and `seed` the data, its aliases and the bound values."""
    shape, data = random.Random(form), random.Random(seed)
    held = [stored([data.randint(-4, 4) for _ in range(SIZE)]) for _ in range(2)]
    tensors = [held[0], data.choice(held)]
    start = START.bind(data.randint(0, 6))
    window = slice(start, start + COUNT.bind(data.randint(1, 6)))
    for _ in range(shape.randint(1, 3)):
        tensors.append(shape.choice(STEPS)(tensors[-1], shape.choice(tensors), window))
    if shape.random() < 0.3:
        held[0].assign(tensors[-1].contiguous() * 2)
    Tensor.realize(tensors[-1], *held)
    return [each.tolist() for each in (tensors[-1], *held)]


@pytest.mark.parametrize("form", range(12))
def test_other_buffers_aliases_and_values_give_tinygrads_results(form, filled):
    ours = [computed(form, seed) for seed in range(6)]
    uses = filled.call_count
    with Context(UOPD_WITHOUT="templates"):
        assert ours == [computed(form, seed) for seed in range(6)]
    assert filled.call_count == uses > 0


def test_each_result_has_a_buffer_of_its_own_and_no_template_keeps_one(filled):
    x = stored(range(SIZE))
    filled.reset_mock()
    results = [(stored([n] * SIZE) + x).realize() for n in range(3)]
    assert filled.called and [each.tolist()[1] for each in results] == [1, 2, 3]
    buffers = [weakref.ref(each.uop.buffer) for each in (x, *results)]
    filled.reset_mock()
    del x, results
    assert [each() for each in buffers] == [None] * 4


def test_two_values_for_one_name_still_clash():
    x, namesake = stored(range(SIZE)), UOp.variable("count", 1, 5)

    def total(first, second):
        return (x[: COUNT.bind(first)].sum() + x[: namesake.bind(second)].sum()).item()

    assert [total(2, 2), total(3, 3)] == [2, 6]
    with pytest.raises(RuntimeError, match="bind mismatch"):
        total(2, 3)


def test_another_setting_gets_another_schedule():
    def buffers():
        result = stored(range(SIZE)).reshape(3, 4).softmax()
        return {each.op for call in result.schedule_linear().src for each in call.src[1:]}

    planned = buffers()
    with Context(NO_MEMORY_PLANNER=1):
        assert buffers() != planned

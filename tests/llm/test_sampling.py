"""Tokens are drawn on the device as often as their probabilities say."""

import numpy as np
import pytest
from tinygrad import Context, Tensor
from tinygrad.helpers import Target

import uopd
from uopd.llm.engine import NOT_FINITE
from uopd.llm.sampling import sampled

COUNT, LIKELY, CHANCES = 1500, [1400, 3, 700, 9], np.array([0.5, 0.3, 0.15, 0.05])
LOGITS = np.full(COUNT, -np.inf, np.float32)
LOGITS[LIKELY] = np.log(CHANCES) + 1000


@pytest.fixture(scope="module")
def draw(devices):
    with Context(DEV=Target(device=devices["cpu", "compile"])):
        Tensor.manual_seed(0)
        step = uopd.freeze(sampled, logits=LOGITS, temperature=[1.0], top_p=[1.0])
    return lambda logits, t, p: step(logits=logits, temperature=[t], top_p=[p]).item()


@pytest.mark.parametrize(
    ("temperature", "top_p", "kept"), [(1, 1, 4), (0.5, 1, 4), (1, 0.9, 3), (1, 0.6, 2), (1, 0, 1)]
)
def test_draws_follow_the_softmax_within_the_nucleus(draw, temperature, top_p, kept):
    counts = np.bincount([draw(LOGITS, temperature, top_p) for _ in range(2000)], minlength=COUNT)
    weights = CHANCES[:kept] ** (1 / temperature)
    assert counts[LIKELY[:kept]].sum() == 2000
    np.testing.assert_allclose(counts[LIKELY[:kept]] / 2000, weights / weights.sum(), atol=0.035)


def test_a_temperature_of_zero_gives_the_first_of_the_likeliest(draw):
    logits = np.zeros(COUNT, np.float32)
    logits[[800, 40]], logits[7] = 3, np.nextafter(np.float32(3), 0)
    assert {draw(logits, 0, top_p) for top_p in (0, 0.5, 1)} == {40}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(draw, value):
    assert draw(np.full(COUNT, value, np.float32), 1, 0.9) == NOT_FINITE

"""Kernels with more reductions than a schedule has registers or memory for, against NumPy."""

import numpy as np
import pytest
from forcing import forcing, random_tensor, run
from test_quantised_weights import Q8_0, quantised
from tinygrad import dtypes
from tinygrad.helpers import Context, Target

from uopd.backend.regions.costed_splits import MOST_MATMULS, MOST_REDUCTIONS


@pytest.fixture(params=["cpu", "cpu:gpu"])
def any_kind(devices, request):
    return devices[request.param, "interpret"]


def pairs(count, *shapes):
    random = np.random.default_rng(0)
    return [[random_tensor(random, dtypes.float, *each) for each in shapes] for _ in range(count)]


def check(terms):
    """Each term is a tensor and its value. Returns the schedules that their sum took."""
    tensors, values = zip(*terms, strict=True)
    (found,), schedules = run(sum(tensors))
    assert np.linalg.norm(found - sum(values)) < 1e-3 * np.linalg.norm(sum(values))
    return schedules


@pytest.mark.parametrize("count", [MOST_MATMULS + 1, 13])
def test_a_sum_of_matmuls(any_kind, count):
    with forcing(any_kind):
        terms = [(x @ w, a @ b) for (x, a), (w, b) in pairs(count, (24, 32), (32, 40))]
        assert len(check(terms)) > count - MOST_MATMULS


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_sum_of_quantised_projections(any_kind, tokens):
    with forcing(any_kind, "gemv"):
        w, b = quantised(Q8_0, 32, 256)
        terms = [(x @ w.T, a @ b.T) for ((x, a),) in pairs(7, (tokens, 256))]
        assert len(check(terms)) > 7 - MOST_MATMULS


def test_a_sum_of_maxima(any_kind):
    with forcing(any_kind):
        terms = [(x.max(1), a.max(1)) for ((x, a),) in pairs(MOST_REDUCTIONS + 3, (8, 40))]
        assert len(check(terms)) > 3


@pytest.mark.parametrize(("count", "schedule"), [(3, "gemv"), (7, "dequant")])
def test_a_schedule_that_would_not_fit_in_memory_gives_way(devices, count, schedule):
    device = devices["cpu", "interpret"]
    with forcing(device, "gemv", "gemv*", "dequant", without="splitting", simd_width=16):
        w, b = quantised(Q8_0, 32, 256)
        assert check((x @ w.T, a @ b.T) for ((x, a),) in pairs(count, (8, 256))) == [schedule]


def test_small_matmuls_stay_in_one_kernel(devices):
    with Context(DEV=Target(devices["cpu", "interpret"])):
        terms = [(x @ w, a @ b) for (x, a), (w, b) in pairs(40, (24, 16), (16, 32))]
        assert len(check(terms)) == 1

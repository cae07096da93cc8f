"""The figures that drivers report of a card's family and its compiler steer the shim's choices."""

import pytest
from forcing import forcing
from tinygrad import Device, Tensor
from tinygrad.codegen import to_program

HOPPER = {"workgroups": 132, "staging_bytes": 210 << 10}


@pytest.fixture
def programs_of(devices):
    device = devices["cpu:gpu", "interpret"]

    def texts(work, **figures):
        with forcing(device, **HOPPER, **figures):
            calls = work().schedule_linear().src
            return [to_program(call.src[0], Device[device].renderer).src[2].arg for call in calls]

    return texts


def attention():
    q, k, v = (Tensor.empty(1, 16, 1024, 64, dtype="half") for _ in range(3))
    return q.scaled_dot_product_attention(k, v)


def prompt():
    return Tensor.empty(256, 2048) @ Tensor.empty(4096, 2048, dtype="half").float().T


@pytest.mark.parametrize("work", [attention, prompt])
def test_stages_are_not_chosen_where_they_would_be_filled_an_element_at_a_time(programs_of, work):
    assert any(" stage " in text for text in programs_of(work))
    assert not any(" stage " in text for text in programs_of(work, lacks_tma=1))


def test_a_long_sum_is_split_only_where_the_wait_is_worth_it(programs_of):
    def matmul():
        return Tensor.empty(128, 8192, dtype="half") @ Tensor.empty(8192, 128, dtype="half")

    assert len(programs_of(matmul, wait_ns=1000)) > len(programs_of(matmul, wait_ns=13200))

"""A SIMD group's neighbouring accesses, from a start that is known only at run time."""

import numpy as np
import pytest
from device.translate.writing import run

from uopd.library import UopdError

THREADS, LENGTH = 8, 300


@pytest.fixture
def compiling(shared_daemons):
    return shared_daemons["cpu", "compile"]


def read_from(daemon, start, dtype):
    text = f"""
        %0 = buffer f32 {THREADS}
        %1 = buffer f32 {LENGTH}
        %2 = buffer {dtype} 1
        %3 = const i32 0
        %4 = load {dtype} %2 %3
        %5 = thread i32 0 {THREADS}
        %6 = cast {dtype} %5
        %7 = add {dtype} %4 %6
        %8 = load f32 %1 %7
        store %0 %5 %8
    """
    starts = np.array([start], {"u8": np.uint8, "i32": np.int32}[dtype])
    table = np.arange(LENGTH, dtype=np.float32)
    return run(daemon, text, np.empty(THREADS, np.float32), table, starts).tolist()


@pytest.mark.parametrize("start", [0, 248, 249, 255])
def test_an_index_wraps_round_within_a_group(compiling, start):
    assert read_from(compiling, start, "u8") == [(start + n) % 256 for n in range(THREADS)]


def test_a_group_reads_to_the_end_of_its_buffer(compiling):
    assert read_from(compiling, LENGTH - THREADS, "i32") == list(range(LENGTH - THREADS, LENGTH))


@pytest.mark.parametrize("start", [-1, LENGTH - THREADS + 1, 2**31 - 4])
def test_one_thread_out_of_bounds_is_a_fault(compiling, start):
    with pytest.raises(UopdError, match="out of bounds"):
        read_from(compiling, start, "i32")

"""Vectors of 16-bit lanes that are loaded under a gate, which compiled code holds as words."""

import numpy as np
import pytest
from device.translate.writing import run
from harness import DEVICE, Daemon


@pytest.mark.parametrize("lanes", [2, 4, 8])
def test_a_closed_gate_gives_each_lane_its_own_fallback(lanes):
    text = f"""
        %0 = buffer i16 {32 * lanes}
        %1 = buffer i16 {32 * lanes}
        %2 = thread i32 0 32
        %3 = const i32 {lanes}
        %4 = mul i32 %2 %3
        %5 = lt bool %2 %3
        %6 = const i16 -3
        %7 = const i16 7
        %8 = stack i16x{lanes} {"%6 %7 " * (lanes // 2)}
        %9 = load i16x{lanes} %1 %4 %5 %8
        store %0 %4 %9
    """
    values = np.arange(-9, 32 * lanes - 9, dtype=np.int16)
    with Daemon("cpu:gpu" if DEVICE == "cpu" else DEVICE, "compile") as daemon:
        found = run(daemon, text, np.empty_like(values), values)
    assert found.tolist() == [*values[: lanes**2], *[-3, 7] * ((32 - lanes) * lanes // 2)]

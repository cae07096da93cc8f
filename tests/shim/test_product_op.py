"""The `product` op. TEST_DEVICE=cuda tries a GPU's own schedule."""

import os

import numpy as np
import pytest
from harness import Daemon
from products import RUN, SHAPES, THREADS, check_product, eighths, program, run_program

DEVICE = os.environ.get("TEST_DEVICE", "cpu:gpu")
SCALE = 1 if DEVICE.startswith("cpu") else 8  # of the depth, and of the number of seeds


@pytest.fixture(scope="module")
def tiers():
    with Daemon(DEVICE, "interpret") as interpreting, Daemon(DEVICE, "compile") as compiling:
        yield interpreting, compiling


@pytest.mark.parametrize("seed", range(len(SHAPES) * SCALE))
def test_matrices_of_any_size_stride_and_alignment(tiers, seed):
    check_product(tiers, seed, 80 * SCALE)


@pytest.mark.parametrize("length, depth", [(0, 64), (24, 0)])
def test_an_empty_matrix_gives_zeros(tiers, length, depth):
    operand = np.ones(24 * 64, np.float16).tobytes(), 0, "64 1"
    text, _ = program(SHAPES[-1], "f16", [operand] * 2, (24, 24), depth)
    text = text.replace("%12 = const i32 24", f"%12 = const i32 {length}")
    for daemon in tiers:
        assert not run_program(daemon, text, [(operand[0], 0)] * 2, 64 * 128).any()


@pytest.mark.parametrize("strides", [(8, 1), (1, 8), (0, 1), (3, 2)])
def test_lines_may_overlap(tiers, strides):
    values, lines, depth = eighths(0, 1000), 40, 70
    matrix = np.lib.stride_tricks.as_strided(values, (lines, depth), np.multiply(strides, 8))
    operand = values.astype(np.float16).tobytes(), 0, "{} {}".format(*strides)
    text, _ = program(SHAPES[-1], "f16", [operand] * 2, (lines, lines), depth)
    for daemon in tiers:
        found = run_program(daemon, text, [(operand[0], 0)] * 2, 64 * 128)
        found = found.reshape(THREADS, -1, RUN).swapaxes(0, 1).reshape(64, 128)
        np.testing.assert_array_equal(found[:lines, :lines], matrix @ matrix.T)

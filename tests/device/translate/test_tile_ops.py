"""Stages, copies, wgmmas and broadcasts. TEST_DEVICE=cuda tries Hopper's own schedule."""

import os
import subprocess

import numpy as np
import pytest
from device.translate import attention, quantised
from device.translate.writing import WARPGROUPS, Program, bits_of, column_of, row_of, run
from harness import BINARY, Daemon

DEVICE = os.environ.get("TEST_DEVICE", "cpu:gpu")
SCALE = 1 if DEVICE.startswith("cpu") else 8
NO_COMPILER = 77


@pytest.fixture(scope="module")
def on_tiers():
    """Runs a program on both tiers, which must agree bit for bit."""
    with Daemon(DEVICE, "interpret") as interpreting, Daemon(DEVICE, "compile") as compiling:

        def on_both(*arguments, **keywords):
            first, second = (run(d, *arguments, **keywords) for d in (interpreting, compiling))
            assert first.tobytes() == second.tobytes()
            return first

        yield on_both


class Staged:
    """A random stage in a program, and in NumPy what its slots hold."""

    def __init__(self, p, random, dtype):
        self.p, self.random = p, random
        self.chunk = 4 if dtype == "f32" else 8
        self.unit = int(random.choice((self.chunk,) * 3 + (1,)))
        self.length, self.depth = (int(random.integers(1, 200)) for _ in range(2))
        self.stride = self.unit * int(random.integers(1, 200 // self.unit))
        self.slots = np.zeros(
            (random.integers(1, 3), 8 * random.integers(8, 17), 64 * random.integers(1, 3))
        )
        self.values = random.integers(-8, 9, self.length * self.stride + self.depth + 64) / 8
        buffer = p.add("buffer", dtype, self.values.size)
        self.stage = p.stage(buffer, self.length, self.depth, *self.slots.shape, self.stride)

    def copy(self):
        slot, gate = int(self.random.integers(len(self.slots))), self.random.random() < 0.8
        shift, row, column = (self.unit * int(self.random.integers(n, 8)) for n in (0, -2, -2))
        self.p.copy(self.stage, slot, shift, row, column, self.p.value(int(gate), "bool"))
        i, k = np.indices(self.slots.shape[1:]) + np.reshape((row, column), (2, 1, 1))
        inside = (i >= 0) & (i < self.length) & (k >= 0) & (k < self.depth)
        if gate:
            self.slots[slot] = inside * self.values[inside * (shift + i * self.stride + k)]

    def tile(self, warpgroup, lines, depth):
        """The uop, and each warpgroup's lines."""
        slot, transposed = int(self.random.integers(len(self.slots))), self.random.random() < 0.5
        transposed &= self.chunk == 8
        rows, columns = (depth, lines) if transposed else (lines, depth)
        step = (self.slots.shape[1] - rows) // 8 // (WARPGROUPS - 1) * 8
        unit = max(1 << (columns - 1).bit_length(), 2 * self.chunk)
        column = unit * int(self.random.integers(self.slots.shape[2] // unit))
        parts = [self.slots[slot, i * step :, column:][:rows, :columns] for i in range(WARPGROUPS)]
        tile = self.p.tile(self.stage, slot, warpgroup * step, column, transposed)
        return tile, np.array([part.T if transposed else part for part in parts])


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_random_copies_and_wgmmas_mean_what_they_would_in_order(on_tiers, seed):
    random, dtype, p = (
        np.random.default_rng(seed),
        ("f16", "bf16", "f32")[seed % 3],
        Program("random"),
    )
    columns = 8 * int(random.integers(1, 9))
    expected = np.zeros((WARPGROUPS, 64, columns))
    out, sums = p.add("buffer", "f32", expected.size), p.add("private", "f32", columns // 2)
    stages = [Staged(p, random, dtype) for _ in range(2)]
    warpgroup, row, column = p.warpgroups()
    for turn in range(3):
        for stage in stages:
            stage.copy(), stage.copy()
        depth, adds = 16 * int(random.integers(1, 5)), turn != seed % 2
        if turn == 1:
            a, left = p.add("private", dtype, depth // 2), np.indices((64, depth)).sum(0) % 5
            for i in range(depth // 2):
                at = row + row_of(i) + column + column_of(i)
                if dtype == "f32":
                    at = row + i % 2 * 8 + column // 2 + i // 2 * 4
                a[i] = (at % 5).cast(dtype)
        else:
            a, left = stages[0].tile(warpgroup, 64, depth)
        b, right = stages[1].tile(warpgroup, columns, depth)
        p.wgmma(sums, a, b, depth, adds)
        expected = adds * expected + left @ right.swapaxes(1, 2)
    for i in range(columns // 2):
        out[(warpgroup * 64 + row + row_of(i)) * columns + column + column_of(i)] = sums[i]
    inputs = (bits_of(stage.values, dtype) for stage in stages)
    found = on_tiers(p, np.empty(expected.shape, np.float32), *inputs, misaligned=seed % 4 == 2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("threads", [1, 32, 96])
def test_a_broadcast_lets_blocks_meet_as_often_as_their_data_says(on_tiers, threads):
    p, counts = Program("rounds"), np.arange(7 * threads, dtype=np.uint8).reshape(7, threads) % 5
    out, given = p.add("buffer", "i32", counts.size), p.add("buffer", "u8", counts.size)
    at = p.block(0, len(counts)) * threads + p.add("thread", "i32", 0, threads)
    with p.range(given[at].cast("i32").then("broadcast")):
        out[at] = out[at] + at.then("broadcast")
    expected = counts[:, :1] * np.arange(0, counts.size, threads)[:, None] + 0 * counts
    np.testing.assert_array_equal(on_tiers(p, np.zeros(counts.shape, np.int32), counts), expected)


@pytest.mark.parametrize("shape", [(1, 100, 16), (3, 700, 64), (2, 1000, 128)][:SCALE])
def test_attention_in_one_pass(on_tiers, shape):
    q, k, v = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float16)
    found = on_tiers(attention.attention(*shape), np.empty(shape, np.float32), q, k, v)
    np.testing.assert_allclose(found, attention.reference(q, k, v), atol=2e-3)


@pytest.mark.parametrize("tokens", [5, 64][:SCALE])
def test_weights_are_dequantised_into_fragments(on_tiers, tokens):
    random, rows, depth, expert, used = np.random.default_rng(0), 256, 1024, 1, 768
    blocks = quantised.random_blocks(random, 2, rows, depth // quantised.BLOCK)
    x = random.normal(size=(tokens, depth)).astype(np.float16)
    choice = np.array([expert, used // quantised.BLOCK], np.uint32)
    program = quantised.expert_matmul(2, rows, depth, tokens)
    found = on_tiers(program, np.empty((tokens, rows), np.float32), blocks, x, choice)
    expected = x[:, :used] @ quantised.reference(blocks[expert])[:, :used].T
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


PADDED_COPY = """
    %0 = buffer f16 524288
    %1 = buffer f16 524288
    %2 = const i32 256
    %3 = block i32 %2 0
    %4 = thread i32 0 512
    %5 = const i32 512
    %6 = mul i32 %3 %5
    %7 = add i32 %6 %4
    %8 = const i32 4
    %9 = mul i32 %7 %8
    %10 = const i32 500
    %11 = lt bool %4 %10
    %12 = const f16 0.0
    %13 = stack f16x4 %12 %12 %12 %12
    %14 = load f16x4 %0 %9 %11 %13
    store %1 %9 %14
"""
NORM = """program norm
    %0 = buffer f32 1
    %1 = const i32 0
    %2 = load f32 %0 %1
    %3 = sqrt f32 %2
    %4 = recip f32 %3
    store %0 %1 %4
"""


def compiled_for_hopper(program):
    command, text = [BINARY.with_name("hopper-code")], str(program).encode()
    done = subprocess.run(command, input=text, capture_output=True, timeout=60)
    if done.returncode == NO_COMPILER:
        pytest.skip(done.stderr.decode())
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize(
    "program",
    [attention.attention(2, 1024, 64), quantised.expert_matmul(2, 256, 1024, 32), PADDED_COPY],
    ids=["attention", "quantised", "a padded copy"],
)
def test_it_compiles_for_hopper(program):
    assert compiled_for_hopper(program).startswith(b"\x7fELF")


def test_a_reciprocal_and_a_root_make_no_call_that_would_hold_up_a_wgmma():
    assert b"slowpath" not in compiled_for_hopper(NORM)
    assert b"slowpath" in compiled_for_hopper(NORM.replace("recip f32 %3", "div f32 %2 %3"))
